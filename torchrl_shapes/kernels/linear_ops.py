"""`linear`: a linear layer that gives 0 in masked slots. Only the CPU has a kernel for it.

Compiled code calls the `torch.library` ops. Eager code goes around them, and so lists the legal slots once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._private import are_plain
from . import backends, pointers, reference
from .operands import savable

_WORTH_A_KERNEL = 1 << 18  # multiplications; fewer take less time than the call


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
    """`hidden [rows, h]` times `weight [n, h]` plus `bias [n]`, with 0 where bool `mask [rows, n]` is False.

    No gradient comes from a masked slot, and none reaches or comes from a row with no legal slot.
    """
    tensors = [x for x in (hidden, weight, bias) if x is not None]
    if not _has_kernel(tensors, mask):
        return reference.linear(hidden, weight, bias, savable(mask))
    if is_compiling():
        return linear_op(hidden, weight, bias, mask)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        # As in nn.Linear, a view is saved. It keeps these weights if the layer is converted before backward.
        return _EagerLinear.apply(savable(hidden), weight[...], bias, savable(mask))
    return _forward(hidden, weight, bias, mask)


def _has_kernel(tensors: list[Tensor], mask: Tensor) -> bool:
    is_served = all([x.is_cpu and x.dtype == torch.float32 for x in tensors])
    if not is_served or not mask.is_cpu or mask.dtype != torch.bool or torch.is_autocast_enabled("cpu"):
        return False
    if not backends.is_plain(*tensors, mask):  # before any test of sizes, which would pin them in an export
        return False
    (rows, width), n, forced = tensors[0].shape, tensors[1].shape[0], backends.state.forced
    fits = [x.shape for x in (mask, *tensors[1:])] == [(rows, n), (n, width), (n,)][: len(tensors)]
    is_wanted = forced == "numba" or (forced == "auto" and rows * width * n >= _WORTH_A_KERNEL)
    return fits and is_wanted and backends.choose(forced, mask.device, torch.float32, True) == "numba"


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
        cpu = backends.load("numba")
        pointers.save(ctx, hidden, weight, mask)
        ctx.slots = cpu.legal_slots(mask)
        return cpu.linear(hidden, weight, bias, mask, ctx.slots)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        def fused(hidden: Tensor, weight: Tensor, mask: Tensor, *rest: Any) -> Any:
            return backends.load("numba").linear_backward(hidden, weight, mask, ctx.slots, *rest)

        kernel = linear_backward_op if is_compiling() else fused if are_plain(d_logits) else None
        return _gradients(ctx, d_logits, kernel)


def _gradients(ctx: Any, d_logits: Tensor, fused: Any) -> tuple[Tensor | None, ...]:
    (hidden, weight, mask), needs = pointers.saved(ctx, "hidden", "weight", "mask"), ctx.needs_input_grad[:3]
    if fused is None or torch.is_grad_enabled():  # create_graph=True: the gradient must be differentiable
        kept, hidden = torch.where(mask, d_logits, 0), torch.where(mask.any(-1, keepdim=True), hidden, 0)
        grads = kept @ weight, kept.T @ hidden, kept.sum(0)
    else:
        grads = fused(hidden, weight, mask, d_logits, needs[0], needs[1] or needs[2])
    return *(grad if is_needed else None for grad, is_needed in zip(grads, needs, strict=True)), None


def _forward(hidden: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
    cpu = backends.load("numba")
    return cpu.linear(hidden, weight, bias, mask, cpu.legal_slots(mask))


linear_op = torch.library.custom_op("torchrl_shapes::linear", _forward, mutates_args=())


@torch.library.custom_op("torchrl_shapes::linear_backward", mutates_args=())
def linear_backward_op(
    hidden: Tensor, weight: Tensor, mask: Tensor, d_logits: Tensor, of_hidden: bool, of_layer: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `hidden`, `weight` and the bias. One that is not asked for has no rows."""
    cpu = backends.load("numba")
    return cpu.linear_backward(hidden, weight, mask, cpu.legal_slots(mask), d_logits, of_hidden, of_layer)


@linear_op.register_fake
def _fake_linear(hidden: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty((hidden.shape[0], weight.shape[0]))


@linear_backward_op.register_fake
def _fake_linear_backward(
    hidden: Tensor, weight: Tensor, _: Any, __: Any, of_hidden: bool, of_layer: bool
) -> Any:
    rows, n, width = hidden.shape[0] * int(of_hidden), weight.shape[0] * int(of_layer), weight.shape[1]
    return hidden.new_empty((rows, width)), hidden.new_empty((n, width)), hidden.new_empty(n)


linear_op.register_autograd(
    lambda ctx, d_logits: _gradients(ctx, d_logits, linear_backward_op),
    setup_context=lambda ctx, inputs, output: pointers.save(ctx, inputs[0], inputs[1], inputs[3]),
)
