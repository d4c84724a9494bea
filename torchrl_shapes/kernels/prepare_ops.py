"""`prepare`: divides logits by a temperature, before any other kernel reads them.

Each head's largest logit is subtracted first wherever dividing alone could overflow or lose digits.
"""

from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from . import backends, pointers
from .operands import LARGEST_SCALE, Operands, Origin, scaled
from .score_ops import fast_apply

Temperature = Tensor | float
_SMALL = 1 << 17  # logits; below this, a node of our own costs more than the pass that it saves
_LARGEST_QUOTIENT = 256  # below this, float32 rounds a divided logit by less than 1e-5


def is_learned(temperature: Temperature | None) -> bool:
    """Whether it gets a gradient. That is a sum which cancels, so it needs shifted logits, in float32."""
    return isinstance(temperature, Tensor) and temperature.requires_grad


def preparer(
    logits: Tensor, mask: Tensor, nvec: tuple[int, ...], temperature: Temperature | None
) -> str | None:
    """Name the back end for `prepare`. None if it cannot serve these, and `tempered` must."""
    heat = temperature if isinstance(temperature, Tensor) else None
    if torch.compiler.is_compiling() or not backends.is_plain(logits, mask, heat):
        return None
    name = backends.choose(backends.state.forced, logits.device, logits.dtype, True, nvec=nvec)
    return name if name == "triton" or logits.is_cpu else None


def prepare(
    given: Operands, temperature: Temperature | None, dtype: torch.dtype, name: str
) -> tuple[Tensor, Tensor | None, Origin | None]:
    """Return logits `[rows, n]` of `dtype` with the softmax of `tempered`, a new mask, and their `Origin`.

    `temperature` is a number or `[rows, 1]`. Only "triton" gives a mask `[m, n]`: it is a private copy, made
    in the same launch. There the given mask may hold bytes, and there need be no temperature. A row whose
    mask has other bytes than 0 and 1 becomes NaN, with no empty head and no gradient.
    """
    logits, learns = given.logits, is_learned(temperature)
    if isinstance(temperature, Tensor):
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        # Autograd may save it, and the caller's may be annealed before backward, or be an inference tensor.
        is_saved = torch.is_grad_enabled() and (learns or name != "triton")
        temperature = temperature.to(logits.device, wide, copy=is_saved)
    if name != "triton" and logits.numel() < _SMALL and (out := _divided(logits, temperature)) is not None:
        return out, None, None
    if not (torch.is_grad_enabled() and (logits.requires_grad or learns)):
        return *_run(given, temperature, dtype, name)[:2], None
    out, (mask, scale) = _apply(logits, temperature, (given, dtype, name))
    return out, mask, None if learns else Origin(logits, scale)


def tempered(logits: Tensor, mask: Tensor, nvec: tuple[int, ...], temperature: Temperature) -> Tensor:
    """The reference, on `[*batch, n]` with a number or `[*batch, 1]`. At 0, all mass is on the mode."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    if not isinstance(temperature, Tensor):
        temperature = logits.new_full((), temperature, dtype=wide)
    is_greedy = temperature == 0
    divisor = torch.where(is_greedy, 1, torch.where(temperature > 0, temperature, nan)).to(wide)
    heads = []
    for head, legal in zip(logits.split(list(nvec), -1), mask.split(list(nvec), -1), strict=True):
        # Dead slots stay out of the division, or the temperature's gradient would be `0 * inf`.
        live = legal & (head != -inf)
        top, best = torch.where(live, head.detach(), -inf).max(-1, keepdim=True)
        shifted = torch.where(live, head.to(wide) - top, 0)
        # Far enough down, the probability is 0 and the derivative by the temperature overflows.
        is_near = ~((shifted / divisor.square()).detach() == -inf) & (shifted != -inf) | (shifted == 0)
        is_best = torch.arange(head.shape[-1], device=head.device) == best
        is_kept = live & is_near & (is_best | ~is_greedy | top.isnan())
        heads.append(torch.where(is_kept, torch.where(is_kept, shifted, 0) / divisor, -inf))
    return torch.cat(heads, -1)


def _run(
    given: Operands, temperature: Temperature | None, dtype: torch.dtype, name: str
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The logits, the mask and the scale, where this back end computes them."""
    if name != "triton":
        assert temperature is not None
        return _on_host(given, temperature, name).to(dtype), None, None
    return backends.load(name).prepare(given, temperature, dtype)


def _divided(logits: Tensor, divisor: Any) -> Tensor | None:
    """Plain division on the CPU, or None if it could lose digits, or it or its gradient could overflow."""
    if logits.dtype.itemsize < 4 or not logits.numel() or is_learned(divisor):
        return None
    seen = logits.detach()
    if isinstance(divisor, Tensor):
        coldest = min(1, divisor.detach().min().item())
    elif 1 <= divisor < inf:
        return logits / divisor
    else:  # with a finite number, what is not finite stays as it is
        coldest = min(1, divisor)
        seen = seen.nan_to_num(0, 0, 0) if divisor < inf and seen.numel() < _SMALL else seen
    largest = max(abs(x.item()) for x in seen.aminmax())
    return logits / divisor if 1 + largest < _LARGEST_QUOTIENT * coldest else None


def _on_host(given: Operands, divisor: Temperature, name: str) -> Tensor:
    """`tempered` in as few passes as the values allow, since they are free to read."""
    logits, nvec = given.logits, given.nvec
    if (out := _divided(logits, divisor)) is not None:
        return out
    if name == "reference":
        return tempered(logits, given.row_masks(), nvec, divisor)
    top = backends.load(name).forward(given, None)[2][..., 0]
    if len(nvec) > 1:
        top = top.repeat_interleave(torch.tensor(nvec, device="cpu"), 1)
    out = torch.sub(logits, top, out=top if len(nvec) > 1 else None).div_(divisor)
    divisor = torch.as_tensor(divisor, dtype=out.dtype, device="cpu").expand(len(out), 1)
    (limits,) = ((divisor == 0) | (divisor == inf))[:, 0].nonzero(as_tuple=True)
    if len(limits):
        out[limits] = tempered(logits[limits], given.row_masks()[limits], nvec, divisor[limits])
    return out


def _scale(temperature: Temperature) -> Temperature:
    """What the gradient is multiplied by. A greedy row has none."""
    if not isinstance(temperature, Tensor):
        return min(1 / temperature, LARGEST_SCALE) if temperature else 0.0
    return (temperature != 0) / temperature.clamp_min(1 / LARGEST_SCALE)


class _Prepare(torch.autograd.Function):
    """Subtracting the largest logit adds no gradient, since no softmax depends on it."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperature: Any, rest: tuple[Any, ...]) -> Any:
        given, dtype, name = rest
        out, mask, scale = _run(given, temperature, dtype, name)
        ctx.scale = _scale(temperature) if scale is None else scale
        if ctx.needs_input_grad[1]:
            pointers.save(ctx, out, temperature)
        ctx.set_materialize_grads(False)
        # In a tuple, autograd does not take them for results that have a gradient.
        return out, (mask, ctx.scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        scale, d_temperature = ctx.scale, None
        if ctx.needs_input_grad[1]:
            out, temperature = pointers.saved(ctx, "logits", "temperature")
            if torch.is_grad_enabled():  # again, for second derivatives
                scale = torch.where(scale == 0, 0, _scale(temperature))
            moment = (grad * out.nan_to_num(0, 0, 0)).sum(1, keepdim=True, dtype=scale.dtype)
            d_temperature = torch.where(scale == 0, 0, -moment * scale)
        return scaled(grad, scale) if ctx.needs_input_grad[0] else None, d_temperature, None


_apply = fast_apply(_Prepare)
