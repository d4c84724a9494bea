"""Updates the running statistics of a `ValueNorm` from the rows that count."""

from math import nan
from typing import Any

import torch
from torch import Tensor

from ..._tensors import keep, spread
from ..._versions import PercentileValueNorm, PopArtValueNorm, RunningValueNorm
from ...errors import ShapeError
from ...kernels.loss_reference import mean
from ..processes import Group


@torch.no_grad()
def update(norm: Any, target: Tensor, rows: Tensor | None, group: Group | None) -> None:
    """`norm.update(target[rows])`. Picking rows is a host sync, which TorchRL's own classes are spared."""
    if (rows is None and group is None) or target.shape[-len(norm.shape) :] != norm.shape:
        return norm.update(target)  # which refuses another shape
    table = target.reshape(-1, *norm.shape)
    used = keep(rows, torch.ones_like(target, dtype=torch.bool)).reshape(table.shape)
    if group is not None:
        table, used = group.joined(torch.stack([table, used.to(table.dtype)], 1)).unbind(1)
    used = used.bool()
    steps, masked = used.flatten(1).any(1), _MASKED_UPDATES.get(type(norm))
    if masked is not None and len(table):
        before = [buffer.clone() for buffer in norm.buffers()]
        masked(norm, table, used, steps.sum())
        for buffer, old in zip(norm.buffers(), before, strict=True):
            buffer.copy_(torch.where(steps.any(), buffer, old))
    elif len(picked := keep(used, table, nan)[steps]):
        if picked[0].numel() > 1 and (spread(steps, used) & ~used).any():
            raise ShapeError(
                f"A loss mask excludes single agents, but {type(norm).__name__} updates all at once.",
                fix="Give it shape=1, or use one of TorchRL's ValueNorm classes.",
            )
        norm.update(picked)


def _moments(norm: Any, table: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of each agent's valid rows. One that has none keeps those that `norm` has."""
    centre, is_seen = mean(used, table, [0]), used.any(0)
    zero, one = (norm.denormalize(x) for x in (torch.zeros_like(centre[0]), torch.ones_like(centre[0])))
    variance = mean(used, (table - centre).square(), [0])[0]
    return torch.where(is_seen, centre[0], zero), torch.where(is_seen, variance, (one - zero).square())


def _pop_art(norm: Any, table: Tensor, used: Tensor, count: Tensor) -> None:
    """It reads only the first two moments, which two points can have."""
    centre, variance = _moments(norm, table, used)
    norm.update(torch.stack([centre - variance.sqrt(), centre + variance.sqrt()]))


def _running(norm: Any, table: Tensor, used: Tensor, count: Tensor) -> None:
    """Chan's formula for joining the moments of two samples. All agents share its one count."""
    centre, variance = _moments(norm, table, used)
    gap, share = centre - norm.mean, count / (norm.count + count)
    norm.m2 += count * variance + norm.count * share * gap.square()
    norm.mean += share * gap
    norm.count += count


def _percentile(norm: Any, table: Tensor, used: Tensor, count: Tensor) -> None:
    kept = keep(used, table, nan).to(norm.low.dtype)
    for bound, share in zip((norm.low, norm.high), norm.quantiles, strict=True):
        bound.lerp_(torch.where(used.any(0), kept.nanquantile(share, 0), bound), norm.rate)


_MASKED_UPDATES = {PopArtValueNorm: _pop_art, RunningValueNorm: _running, PercentileValueNorm: _percentile}
