"""Makes the rows that a loss mask excludes safe to run networks on: `0 * NaN` would reach the weights."""

from collections.abc import Iterator
from math import inf, prod

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from ..shapes import solid
from ..values import is_free_to_read
from .excluded import PADDING, any_agent, keep, spread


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
    data: TensorDictBase, masks: dict[NestedKey, Tensor], valid: Tensor, needs_steps: bool, replace: bool
) -> TensorDictBase:
    """A shallow copy of `data` in which the rows that `valid [*S]` excludes are harmless.

    An excluded row may be a real input, as a burn-in step or a dead agent's observation is, so only numbers
    that cannot be real become 0. With `replace`, a row that can affect a valid one only through a network
    that reads ahead or across rows becomes a copy of a valid one. With `needs_steps`, returns are still to be
    computed through the excluded rows.
    """
    batch, clean = tuple(data.batch_size), data.copy()
    team = any_agent(valid, batch)
    real = any_agent(masks[PADDING], batch) if PADDING in masks else torch.ones_like(team)
    if not replace:
        real = torch.ones_like(team)
    elif len(batch) == 1 and data.get("is_init", None) is None:  # single steps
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
        if replace:
            tensor = keep(
                any_real, tensor.reshape(len(rows), -1).index_select(0, source).reshape(tensor.shape)
            )
        clean.set(key, tensor)
    return clean


def without_padding_junk(data: TensorDictBase, valid: Tensor, blank_integers: bool) -> TensorDictBase:
    """A shallow copy of `data` with 0 for what is not finite in the rows that `valid [*batch]` excludes."""
    clean = data.copy()
    for key, tensor in stacked(data):
        if not tensor.is_floating_point():
            if blank_integers and tensor.dtype != torch.bool:
                clean.set(key, keep(valid, tensor))
        elif not is_free_to_read(tensor) or not tensor.detach().sum().isfinite():
            clean.set(key, torch.where(spread(valid, tensor) | tensor.isfinite(), tensor, 0))
    return clean


def is_sound(before: TensorDictBase, after: TensorDictBase) -> bool:
    """Whether what a network wrote is free of NaN and `+inf`. Logits and Q-values may hold `-inf`."""
    return all(bool((x < inf).all()) for x in written(before, after).values() if x.is_floating_point())


def written(before: TensorDictBase, after: TensorDictBase) -> dict[NestedKey, Tensor]:
    """The tensors of `after` that `before` does not have."""
    old = dict(stacked(before))
    return {key: tensor for key, tensor in stacked(after) if tensor is not old.get(key)}


def _plausible(tensor: Tensor, valid: Tensor) -> Tensor:
    table, used = tensor.reshape(valid.numel(), -1), valid.reshape(-1, 1)
    size = table.detach().abs().float()
    limit = 1e6 * (1 + torch.where(used & (size < inf), size, 0).max())
    return torch.where(used | (size < limit), table, 0).reshape(tensor.shape)
