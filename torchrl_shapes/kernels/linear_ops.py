"""`linear`: a linear layer that gives 0 in masked slots. Only the CPU has a kernel for it."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import backends, pointers, reference
from .library import define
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
        return linear_op(hidden, weight, bias, mask, "numba")
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        # As in nn.Linear, a view is saved. It keeps these weights if the layer is converted before backward.
        return _EagerLinear.apply(savable(hidden), weight[...], bias, savable(mask))
    return backends.load("numba").linear(hidden, weight, bias, mask)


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
    """Cheaper to call than the op, and lists the legal slots once for both passes."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
        pointers.save(ctx, hidden, weight, mask)
        ctx.slots = (cpu := backends.load("numba")).legal_slots(mask)
        return cpu.linear(hidden, weight, bias, mask, ctx.slots)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, d_logits, None if is_compiling() else ctx.slots)[:4]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    pointers.save(ctx, inputs[0], inputs[1], inputs[3])


def _gradients(ctx: Any, d_logits: Tensor, slots: Any = None) -> tuple[Tensor | None, ...]:
    (hidden, weight, mask), needs = pointers.saved(ctx, "hidden", "weight", "mask"), ctx.needs_input_grad[:3]
    if torch.is_grad_enabled() or (slots and not backends.is_plain(d_logits)):  # create_graph=True, or vmap
        kept, hidden = torch.where(mask, d_logits, 0), torch.where(mask.any(-1, keepdim=True), hidden, 0)
        grads = kept @ weight, kept.T @ hidden, kept.sum(0)
    else:
        fused = backends.load("numba").linear_backward if slots else linear_backward_op
        grads = fused(hidden, weight, mask, d_logits, needs, slots or "numba")
    return *(grad if is_needed else None for grad, is_needed in zip(grads, needs, strict=True)), None, None


def _fake_linear(hidden: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty((hidden.shape[0], weight.shape[0]))


def _fake_backward(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    needs, width = rest[2], weight.shape[1]
    rows, n = hidden.shape[0] * int(needs[0]), weight.shape[0] * int(needs[1] or needs[2])
    return hidden.new_empty((rows, width)), hidden.new_empty((n, width)), hidden.new_empty(n)


_FORWARD = "Tensor hidden, Tensor weight, Tensor? bias, Tensor mask, str name) -> Tensor"
_BACKWARD = "Tensor hidden, Tensor weight, Tensor mask, Tensor d_logits, bool[] needs, str name)"
_BACKWARD += " -> (Tensor, Tensor, Tensor)"
linear_op = define("linear", "linear", 0, _FORWARD, _fake_linear)
linear_op.register_autograd(_gradients, setup_context=_save)
linear_backward_op = define("linear_backward", "linear_backward", 0, _BACKWARD, _fake_backward)
