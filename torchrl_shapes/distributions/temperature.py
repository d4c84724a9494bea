"""Divides logits by a temperature, above the kernels."""

from math import inf, nan
from numbers import Real

import torch
from torch import Tensor

from .. import values
from ..errors import ShapeError
from ..rows import Rows
from ..shapes import Shape, pair, squeezed

_SAFE_DIVISOR = 1e-6  # from here up, real float32 logits can be divided without overflow


def apply_temperature(rows: Rows, temperature: float | Tensor) -> None:
    """Make `rows` the softmax of its logits over `temperature`. At 0, all mass is on the mode."""
    if type(temperature) is float and temperature == 1:  # the default, on every call
        return
    if not isinstance(temperature, Tensor):
        if not isinstance(temperature, Real) or not temperature >= 0:
            raise _negative(temperature)
        temperature = float(temperature)
        if _SAFE_DIVISOR <= temperature < inf and rows.source.dtype in (torch.float32, torch.float64):
            return rows.replace_logits(rows.logits / temperature)
        temperature = rows.source.new_full(
            (), temperature, dtype=torch.promote_types(rows.source.dtype, torch.float32)
        )
    elif values.may_check(temperature, rows.validate) and not (temperature >= 0).all():
        raise _negative(temperature[~(temperature >= 0)][0].item())
    per_row = temperature.reshape(*_view(tuple(temperature.shape), rows), 1)
    heads = zip(rows.logits.split(rows.nvec, -1), rows.mask.split(rows.nvec, -1), strict=True)
    rows.replace_logits(rows.cast(torch.cat([_scaled(logits, mask, per_row) for logits, mask in heads], -1)))


def _negative(found: object) -> ShapeError:
    return ShapeError(
        f"temperature holds {found!r}.",
        fix="Give a number or a tensor that is 0 or more. To learn it, learn its logarithm.",
        entry="temperature",
    )


def _view(shape: Shape, rows: Rows) -> Shape:
    """How a temperature lines up with the rows. It may be shared among them, but adds none."""
    own = shape[:-1] if len(shape) > len(rows.batch) and shape[-1] == 1 else shape
    if squeezed(own) == squeezed(rows.batch):
        return rows.batch
    if len(squeezed(own)) >= len(squeezed(rows.batch)):
        raise ShapeError(
            f"temperature {list(shape)} does not fit a distribution of batch shape {list(rows.batch)}.",
            fix="Give one number, or one for each row.",
            entry="temperature",
        )
    return pair((*rows.batch, rows.n), (*own, 1), "logits", "temperature", False).mask


def _scaled(logits: Tensor, mask: Tensor, temperature: Tensor) -> Tensor:
    """One head. Dead slots stay out of the division, or the temperature's gradient would be `0 * inf`."""
    live = mask & (logits != -inf)
    top, best = torch.where(live, logits.detach(), -inf).max(-1, keepdim=True)
    wide = torch.promote_types(logits.dtype, torch.float32)
    shifted, is_greedy = torch.where(live, logits.to(wide) - top, 0), temperature == 0
    divisor = torch.where(is_greedy, 1, torch.where(temperature > 0, temperature, nan)).to(wide)
    # Far enough down, the probability is 0 and the derivative by the temperature overflows.
    is_near = ~((shifted / divisor.square()).detach() == -inf) | (shifted == 0)
    is_best = torch.arange(logits.shape[-1], device=logits.device) == best
    is_kept = live & is_near & (is_best | ~is_greedy)
    return torch.where(is_kept, torch.where(is_kept, shifted, 0) / divisor, -inf)
