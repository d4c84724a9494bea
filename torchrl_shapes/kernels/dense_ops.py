"""The ops that read or write a whole row: `softmax`, `cross_entropy` and `kl_divergence`.

The last two are one kernel, `divergence`: the sum over slots of `weight * (own - log q)`. For cross-entropy
the weights are given and `own` is 0. For KL they are `p` and `log p`. They are not composed from a
log-sum-exp, since with large logits that would lose most of their digits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._tensors import wide_dtype
from . import backends, pointers, reference
from .library import define
from .operands import Operands, savable, unflat

STATS = 6  # what `divergence` saves of a head: top and log total of q and of p, the weights' sum, the result


def softmax(given: Operands, floor: float | None = None) -> Tensor:
    """Probabilities `[rows, n]`, with 0 in dead slots. With `floor`, log-probs with that in dead slots.

    They are float32, or float64 for float64 logits. No gradient comes from or goes to a dead slot.
    """
    name = backends.serving(given, other=given)
    if name == "reference":
        return reference.softmax(given, floor)
    if torch.compiler.is_compiling() or (given.logits.requires_grad and torch.is_grad_enabled()):
        return softmax_op(*given.flat(), floor, name)
    return backends.load(name).softmax(given, floor)


def cross_entropy(given: Operands, weights: Tensor) -> Tensor:
    """`[rows]`: minus the sum of `weights [rows, n]` times the log-probs. Differentiable in both.

    Any weight but 0 on a dead slot makes it `+inf`, and adds nothing to the gradient.
    """
    weights = weights.to(wide_dtype(given.logits))
    return _divergence(given, given._replace(logits=savable(weights)), False)


def kl_divergence(p: Operands, q: Operands) -> Tensor:
    """`[rows]`, summed over the heads: `+inf` where a slot that `p` may take is dead in `q`."""
    return _divergence(q, p, True)


def _divergence(q: Operands, p: Operands, is_kl: bool) -> Tensor:
    name = backends.serving(q, other=p)
    if name == "reference":
        return reference.divergence(q, p, is_kl)
    return divergence_op(*q.flat(), *p.flat(), is_kl, name)[0]


def _fake_softmax(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape, dtype=torch.float32)


def _fake_backward(q: Tensor, q_mask: Tensor, q_sizes: Any, p: Tensor, *rest: Any) -> Tensor:
    return (p if rest[-2] else q).new_empty(q.shape)


def _fake_divergence(q: Tensor, q_mask: Tensor, q_sizes: Sequence[int], *_: Any) -> Any:
    result = q.new_empty(q.shape[0], dtype=torch.float32)
    return result, result.new_empty((q.shape[0], len(q_sizes) - 2, STATS))


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, mask, *ctx.options = inputs
    pointers.save(ctx, logits, mask)  # not the output, which the caller may edit


def _softmax_gradient(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
    """Weighing the log-probs by `d_result` is a cross-entropy, so that kernel gives the gradient."""
    (logits, mask), (sizes, floor, name) = pointers.saved(ctx, "logits", "mask"), ctx.options
    q, is_recorded = unflat(logits, mask, sizes), torch.is_grad_enabled()  # create_graph=True
    if floor is None:
        probs = reference.softmax(q, None) if is_recorded else softmax_op(logits, mask, sizes, None, name)
        d_result = probs * d_result
    sign = -d_result.new_ones(d_result.shape[0])
    if is_recorded:
        grad = reference.divergence_gradients(q, q._replace(logits=d_result), False, sign)[0]
    else:
        inputs = logits, mask, sizes, d_result, mask, sizes, False
        grad = divergence_backward_op(*inputs, divergence_op(*inputs, name)[1], sign, False, name)
    return grad, None, None, None, None


def _save_divergence(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, q_mask, q_sizes, p, p_mask, p_sizes, is_kl, name = inputs
    pointers.save(ctx, q, q_mask, p, p_mask, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.options = q_sizes, p_sizes, is_kl, name


def _divergence_gradient(ctx: Any, d_result: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    q, q_mask, p, p_mask, stats = pointers.saved(ctx, "logits", "mask", "target", "mask", "statistics")
    q_sizes, p_sizes, is_kl, name = ctx.options
    d_q: Tensor | None
    d_p: Tensor | None
    if torch.is_grad_enabled():
        operands = unflat(q, q_mask, q_sizes), unflat(p, p_mask, p_sizes)
        d_q, d_p = reference.divergence_gradients(*operands, is_kl, d_result)
    else:
        inputs = q, q_mask, q_sizes, p, p_mask, p_sizes, is_kl, stats, d_result
        d_q = divergence_backward_op(*inputs, False, name) if ctx.needs_input_grad[0] else None
        d_p = divergence_backward_op(*inputs, True, name) if ctx.needs_input_grad[3] else None
    return d_q, None, None, d_p, None, None, None, None


_FORWARD = "bool is_kl, str name) -> (Tensor, Tensor)"  # the result `[rows]`, and `[rows, heads, STATS]`
_BACKWARD = "bool is_kl, Tensor stats, Tensor d_result, bool of_p, str name) -> Tensor"  # of `q`, or of `p`
softmax_op = define("softmax", "softmax", 1, "float? floor, str name) -> Tensor", _fake_softmax)
divergence_op = define("divergence", "divergence", 2, _FORWARD, _fake_divergence)
divergence_backward_op = define("divergence_backward", "divergence_backward", 2, _BACKWARD, _fake_backward)
softmax_op.register_autograd(_softmax_gradient, setup_context=_save_softmax)
divergence_op.register_autograd(_divergence_gradient, setup_context=_save_divergence)
