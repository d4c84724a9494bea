"""Updates the running statistics of a `ValueNorm` from the rows that count."""

from copy import copy
from math import nan
from typing import Any

import torch
from torch import Tensor

from .._tensors import keep, spread
from .._versions import PercentileValueNorm, PopArtValueNorm, RunningValueNorm
from ..values import is_free_to_read
from .maths import mean
from .processes import Group


def frozen(norm: Any) -> Any:
    """`norm`, with the same statistics and an `update` that does nothing."""
    other = copy(norm)
    other.update = lambda _: None
    return other


@torch.no_grad()
def update(norm: Any, target: Tensor, rows: Tensor | None, group: Group | None) -> None:
    """`norm.update(target[rows])`. Picking rows is a host sync, which TorchRL's own classes are spared."""
    if group is not None:
        picked = group.joined((target if rows is None else target[rows]).reshape(-1, *norm.shape))
        if len(picked):
            norm.update(picked)
        return
    if rows is None:
        return norm.update(target)
    masked = _MASKED_UPDATES.get(type(norm))
    if masked is None or is_free_to_read(rows) or target.shape[rows.ndim :][-len(norm.shape) :] != norm.shape:
        if len(picked := target[rows]):
            norm.update(picked)
        return
    used = spread(rows, target).expand(target.shape).reshape(-1, *norm.shape)
    before = [buffer.clone() for buffer in norm.buffers()]
    masked(norm, target.reshape(used.shape), used)
    for buffer, old in zip(norm.buffers(), before, strict=True):
        buffer.copy_(torch.where(rows.any(), buffer, old))


def _moments(table: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    centre = mean(used, table, [0])
    return centre[0], mean(used, (table - centre).square(), [0])[0]


def _pop_art(norm: Any, table: Tensor, used: Tensor) -> None:
    """It reads only the first two moments, which two points can have."""
    centre, variance = _moments(table, used)
    norm.update(torch.stack([centre - variance.sqrt(), centre + variance.sqrt()]))


def _running(norm: Any, table: Tensor, used: Tensor) -> None:
    """Chan's formula for joining the moments of two samples."""
    (centre, variance), count = _moments(table, used), used.flatten(1)[:, 0].sum()
    gap, share = centre - norm.mean, count / (norm.count + count)
    norm.m2 += count * variance + norm.count * share * gap.square()
    norm.mean += share * gap
    norm.count += count


def _percentile(norm: Any, table: Tensor, used: Tensor) -> None:
    kept = keep(used, table, nan).to(norm.low.dtype)
    for bound, share in zip((norm.low, norm.high), norm.quantiles, strict=True):
        bound.lerp_(kept.nanquantile(share, 0), norm.rate)


_MASKED_UPDATES = {PopArtValueNorm: _pop_art, RunningValueNorm: _running, PercentileValueNorm: _percentile}
