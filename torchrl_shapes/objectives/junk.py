"""Makes the rows that a loss mask excludes safe to run networks on: `0 * NaN` would reach the weights."""

from collections.abc import Iterator
from math import inf, prod

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from ..shapes import solid
from ..values import is_free_to_read
from .excluded import PADDING, any_agent, keep


def stacked(data: TensorDictBase) -> Iterator[tuple[NestedKey, Tensor]]:
    """Each tensor of `data`. Ragged entries of a lazy stack are none."""
    for key in data.keys(True, True):
        try:
            tensor = data.get(key)
        except RuntimeError:
            continue
        if isinstance(tensor, Tensor):
            yield key, tensor


def without_junk(
    data: TensorDictBase, masks: dict[NestedKey, Tensor], valid: Tensor, needs_steps: bool
) -> TensorDictBase:
    """A shallow copy of `data` in which the rows that `valid [*S]` excludes are harmless.

    A row that cannot affect a valid one becomes a copy of a valid one. Others may be real inputs, as a
    burn-in step or a dead agent's observation is, so there only numbers that cannot be real become 0.
    With `needs_steps`, returns are still to be computed through the excluded rows.
    """
    batch, clean = tuple(data.batch_size), data.copy()
    team = any_agent(valid, batch)
    real = any_agent(masks[PADDING], batch) if PADDING in masks else torch.ones_like(team)
    if len(batch) == 1 and data.get("is_init", None) is None:  # single steps
        real = real if needs_steps else team
    elif batch:  # only what comes after the last real step
        time = data.names.index("time") if "time" in data.names else -1
        real = real.flip(time).cumsum(time).flip(time) > 0
    rows = torch.arange(prod(batch), device=valid.device)
    source = torch.where(real.flatten(), rows, (2 * team.flatten() + real.flatten()).argmax())
    free = is_free_to_read(valid)
    any_left = not free or bool(keep(real, ~valid).any())
    any_real = None if free and real.any() else real.any()
    for key, tensor in stacked(data):
        if key in masks or not tensor.numel():
            continue
        if any_left and tensor.is_floating_point():
            per_agent = solid(tensor.shape)[: len(solid(valid.shape))] == solid(valid.shape)
            tensor = _plausible(tensor, valid if per_agent else team)
        tensor = tensor.reshape(len(rows), -1).index_select(0, source).reshape(tensor.shape)
        clean.set(key, keep(any_real, tensor))
    return clean


def _plausible(tensor: Tensor, valid: Tensor) -> Tensor:
    table, used = tensor.reshape(valid.numel(), -1), valid.reshape(-1, 1)
    size = table.detach().abs().float()
    limit = 1e6 * (1 + torch.where(used & (size < inf), size, 0).max())
    return torch.where(used | (size < limit), table, 0).reshape(tensor.shape)
