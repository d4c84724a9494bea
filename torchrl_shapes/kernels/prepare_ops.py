"""`prepare`: divides logits by a temperature, before any other kernel reads them.

`reference.prepare` defines the numbers. Compiled code traces it, so it needs no `torch.library` op.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._tensors import wide_dtype
from . import backends, pointers, reference
from .bits import Bits, in_words, private_copy
from .operands import Operands
from .score_ops import fast_apply

Temperature = Tensor | float | None


def preparer(logits: Tensor, mask: Tensor | Bits, nvec: tuple[int, ...], temperature: Temperature) -> str:
    """Name the back end for `prepare`."""
    if is_compiling():
        return "reference"
    is_plain = backends.is_plain(*[x for x in (logits, mask, temperature) if isinstance(x, Tensor)])
    forced = backends.state.forced
    return backends.choose(forced, logits.device, logits.dtype, is_plain, None, nvec, in_words(mask))


def prepare(given: Operands, temperature: Temperature, name: str) -> tuple[Tensor, Tensor | Bits]:
    """Return new logits `[rows, n]`, in float32 or wider, and a private copy of the mask `[m, n]`.

    `temperature` is a number or `[rows, 1]`, and may need a gradient.

    "triton" also takes a mask of bytes, with or without a temperature, as checking it takes no launch there.
    A row whose mask has other bytes than 0 and 1 becomes NaN, with no empty head and no gradient.
    """
    if isinstance(temperature, Tensor):
        temperature = temperature.to(given.logits.device, wide_dtype(given.logits))
    if name == "reference":
        assert temperature is not None
        return reference.prepare(given, temperature)[0], private_copy(given.mask)
    is_learned = isinstance(temperature, Tensor) and temperature.requires_grad
    if torch.is_grad_enabled() and (given.logits.requires_grad or is_learned):
        out, _, (mask,) = _apply(given.logits, temperature, (given, name))
    else:
        out, _, mask = backends.load(name).prepare(given, temperature)
    return out, mask


class _Prepare(torch.autograd.Function):
    """Subtracting the largest logit adds no gradient, since no softmax depends on it.

    The scale `1 / temperature` is a result, so that second derivatives reach the temperature through it.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperature: Temperature, rest: tuple[Operands, str]) -> Any:
        given, ctx.backend = rest
        out, scale, mask = backends.load(ctx.backend).prepare(given, temperature)
        pointers.save(ctx, out if ctx.needs_input_grad[1] else None, scale)
        if not ctx.needs_input_grad[1]:
            ctx.mark_non_differentiable(scale)
        ctx.n, ctx.dtype = logits.shape[1], logits.dtype
        ctx.set_materialize_grads(False)
        return out, scale, (mask,)  # in a tuple, autograd does not take the mask for a result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, d_scale: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        out, scale = pointers.saved(ctx, "logits", "temperature")
        d_logits = d_temperature = None
        if grad is not None and ctx.needs_input_grad[0]:
            if is_compiling() or torch.is_grad_enabled() or not backends.is_plain(grad):
                d_logits = reference.prepare_backward(grad, scale, ctx.dtype)
            else:
                d_logits = backends.load(ctx.backend).prepare_backward(grad, scale, ctx.n, ctx.dtype)
        if ctx.needs_input_grad[1]:
            moment = 0 if grad is None else (grad * out.nan_to_num(0, 0, 0)).sum(1, keepdim=True)
            moment = moment if d_scale is None else moment + d_scale * scale
            is_fixed = (scale == 0) | (scale == 1 / torch.finfo(scale.dtype).tiny)
            d_temperature = torch.where(is_fixed, 0, -moment * scale)
        return d_logits, d_temperature, None


_apply = fast_apply(_Prepare)
