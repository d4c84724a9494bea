"""The one place that decides how a mask fits an action. `ReadActionMask` and `check` both ask it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import EnvBase, GymWrapper

from .._private import is_users
from .._tensors import label, parts
from ..errors import ShapeError
from ..shapes import Shape, squeezed
from .environments import base_env, base_key, holds_others
from .gym_spaces import Heads, heads_of, kind_of, spaces_of, whole_space


@dataclass(frozen=True)
class Space:
    """A discrete action, as heads that each choose one of several values."""

    key: NestedKey
    rows: Shape  # the environments and agents, each of which has a mask of its own
    heads: Shape  # how the heads of one action are arranged; `()` for a single head
    nvec: Shape  # the size of each head, in row-major order
    mask_shape: Shape  # the shape in which the mask is stored
    spec: TensorSpec  # a spec of the action that can hold a mask
    is_binary: bool = False  # it is a `MultiBinary`, whose mask may also be Gymnasium's 0, 1 and 2
    start: Tensor | None = None  # the environment's number for each head's first value, unless all are 0
    joint: Shape = ()  # the `nvec` of a `MultiDiscrete` that TorchRL made one head of all combinations
    parent: Space | None = None  # the action that picks a row, if the mask is `[*rows, its values, ...]`

    @cached_property
    def ends(self) -> frozenset[int]:
        """Where each head ends, when they lie side by side."""
        return frozenset(accumulate(self.nvec))

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.nvec[:-1]])

    def within(self, axes: int) -> Space:
        """The space of one row along the first `axes` of `rows`."""
        parent = self.parent and self.parent.within(axes)
        return replace(self, rows=self.rows[axes:], mask_shape=self.mask_shape[axes:], parent=parent)

    def repeated(self, batch: Shape) -> Space:
        """The space of a batch of such steps."""
        parent = self.parent and self.parent.repeated(batch)
        return replace(self, rows=batch + self.rows, mask_shape=batch + self.mask_shape, parent=parent)

    def given(self, parent: Space | None) -> Space:
        """This action, with a mask for each value of `parent`. With None, with a single mask."""
        flags = self.mask_shape[len(self.rows) + (self.parent is not None) :]
        return replace(self, mask_shape=self.rows + (parent.nvec if parent else ()) + flags, parent=parent)

    def fits_table(self, shape: Shape, size: int) -> bool:
        """Whether `shape` is `rows` followed by `size` masks."""
        flags, first = self.after_rows(shape), squeezed((size,))
        return (
            flags is not None and flags[: len(first)] == first and self.fits(self.rows + flags[len(first) :])
        )

    def fits(self, shape: Shape) -> bool:
        """Whether `shape` is `rows` followed by one flag for each value of each head, in their order."""
        flags = self.after_rows(shape)
        if flags is None or prod(flags) != sum(self.nvec):
            return False
        heads = squeezed(self.heads)
        if len(flags) < 2 or (len(set(self.nvec)) == 1 and flags[: len(heads)] == heads):
            return True  # side by side, or a board for each head
        cuts = range(flags[-1], prod(flags), flags[-1])
        return self.ends.issuperset(cuts) and _same_order(flags[:-1], heads)  # a grid of cells

    def fits_heads(self, shape: Shape) -> bool:
        """Whether `shape` is `rows` followed by one number for each head."""
        rest = self.after_rows(shape)
        return rest is not None and prod(rest) == len(self.nvec) and _same_order(rest, squeezed(self.heads))

    def real_slots(self, shape: Shape) -> Tensor | None:
        """If `shape` is `rows` followed by heads that are padded to one width, bool `[heads, width]`."""
        flags, count = self.after_rows(shape), len(self.nvec)
        if not flags or count < 2 or prod(flags) % count or prod(flags) == sum(self.nvec):
            return None
        width = prod(flags) // count
        if width < max(self.nvec) or (len(flags) > 1 and flags[-1] != width):
            return None
        return torch.arange(width) < torch.tensor(self.nvec).unsqueeze(-1)

    def after_rows(self, shape: Shape) -> Shape | None:
        """What follows `rows` in `shape`, without size-1 axes."""
        rows, found = squeezed(self.rows), squeezed(shape)
        return found[len(rows) :] if found[: len(rows)] == rows else None


def _same_order(cells: Shape, heads: Shape) -> bool:
    """Whether `cells` only merges or only splits the first axes of `heads`, and so transposes none."""
    ours = set(accumulate(cells, mul))
    theirs = {size for size in accumulate(heads, mul) if size <= prod(cells)}
    return ours <= theirs or theirs <= ours


def find_space(env: EnvBase, key: NestedKey) -> Space | None:
    """The action at `key`, or None if it is not discrete."""
    actions, base = env.full_action_spec, base_env(env)
    spec = actions.get(key, None)
    if spec is None:
        return None
    group = parts(key)[:-1]
    rows = tuple((actions[group] if group else actions).shape)
    space = _of_spec(key, rows, spec)
    declared = _declared_heads(base, base_key(env, key), spec)
    if declared is None:
        return space
    start = torch.from_numpy(declared.start) if declared.start.any() else None
    if space is not None and len(space.nvec) < declared.nvec.size:
        return replace(space, start=start, joint=tuple(declared.nvec.tolist()))
    space = space or _of_spec(key, rows, _maskable(declared, rows, spec))
    assert space is not None
    is_flat = isinstance(base, GymWrapper) and kind_of(whole_space(base)) in ("MultiDiscrete", "MultiBinary")
    shape = (*rows, sum(space.nvec)) if is_flat else space.mask_shape
    is_binary = declared.kinds == {"MultiBinary"}
    return replace(space, heads=declared.nvec.shape, mask_shape=shape, is_binary=is_binary, start=start)


def as_stored_inside(space: Space, env: EnvBase, mask: TensorSpec) -> Space:
    """`space`, with the flat mask that the environments inside a `SerialEnv` or the like have settled on."""
    is_flat = tuple(mask.shape) == (*space.rows, sum(space.nvec))
    return replace(space, mask_shape=tuple(mask.shape)) if is_flat and holds_others(base_env(env)) else space


def expanded(spec: TensorSpec, batch: Shape) -> TensorSpec:
    """A copy of `spec` for a batch of actions, with no mask: TorchRL cannot expand that of several heads."""
    spec = spec.clone()
    if getattr(spec, "mask", None) is not None:
        spec.update_mask(None)
    return spec.expand((*batch, *spec.shape))


def spec_mask_shape(spec: Any) -> Shape | None:
    """The shape that `spec.update_mask` takes, or None if it takes no mask."""
    if isinstance(spec, OneHot):
        return tuple(spec.shape)
    if isinstance(spec, Categorical) and (nvec := _last_heads(spec)) is not None:
        return (*spec.shape[: -1 if isinstance(spec, MultiCategorical) else None], sum(nvec))
    return None


def _last_heads(spec: Any) -> Shape | None:
    """The heads that lie along the last axis of the mask of `spec`. None if they differ between rows."""
    if not isinstance(spec, MultiCategorical | MultiOneHot):
        return (int(spec.space.n),)
    nvec = torch.atleast_1d(torch.as_tensor(spec.nvec))
    table = nvec.reshape(-1, nvec.shape[-1])
    return tuple(table[0].tolist()) if (table == table[0]).all() else None


def _of_spec(key: NestedKey, rows: Shape, spec: Any) -> Space | None:
    shape = spec_mask_shape(spec)
    if shape is None or (last := _last_heads(spec)) is None:
        return None
    cells = shape[len(rows) : -1]
    heads = (*cells, len(last)) if isinstance(spec, MultiCategorical | MultiOneHot) else cells
    return Space(key, rows, heads, last * prod(cells), shape, spec, isinstance(spec, Binary))


def _declared_heads(base: EnvBase, key: NestedKey, spec: Any) -> Heads | None:
    """What Gymnasium's space says, unless a transform has changed the action. `start` is by agent."""
    original, spaces = base.full_action_spec.get(key, None), spaces_of(base, key)
    found = [x for x in map(heads_of, spaces) if x is not None]
    if not found or type(original) is not type(spec) or original.shape != spec.shape:
        return None
    if len(found) < len(spaces) or not all(np.array_equal(x.nvec, found[0].nvec) for x in found):
        raise ShapeError(
            f"The agents that share {label(key)} have different spaces: {spaces}.",
            fix="Give each kind of agent a group of its own, with group_map=.",
            entry=label(key),
        )
    start = found[0].start if isinstance(base, GymWrapper) else np.stack([x.start for x in found])
    return found[0]._replace(start=start)


def _maskable(declared: Heads, rows: Shape, spec: Any) -> MultiCategorical:
    """For TorchRL's box of integers or stack of unequal specs, neither of which holds a mask."""
    table = declared.nvec.reshape(-1, declared.nvec.shape[-1])
    # A spec can be masked only if all its cells have the same heads. Otherwise the action is flat.
    nvec = declared.nvec if (table == table[0]).all() else table.flatten()
    dtype = spec.dtype if isinstance(spec, Bounded) else torch.long
    return MultiCategorical(nvec.tolist(), (*rows, *nvec.shape), spec.device, dtype)


class SpecMasker:
    """Makes a spec's random actions legal, as TorchRL's `ActionMask` does.

    Later transforms may have added size-1 axes to the spec. If they changed more, or if the mask is that of
    a larger batch, the spec is left with no mask. With `narrows`, what the spec forbids stays forbidden,
    unless that would leave a head nothing.
    """

    def __init__(self, spec: Any, narrows: bool = False) -> None:
        self.spec, self.shape, self.narrows = spec, spec_mask_shape(spec), narrows
        self.has_masked = False
        widths = self.shape and _last_heads(spec)
        self.firsts = np.cumsum([0, *widths[:-1]]) if widths else None
        self.has_own_method = bool(self.shape) and is_users(type(spec).update_mask)

    def __call__(self, mask: Tensor) -> None:
        if not self.shape or self.firsts is None or prod(self.shape) != mask.numel():
            if self.has_masked:
                self.spec.update_mask(None)
            return
        self.has_masked = True
        mask = mask if mask.is_cpu else mask.cpu()
        flags = mask.numpy().reshape(self.shape).copy()  # NumPy is quicker on so few numbers
        if self.narrows and self.spec.mask is not None:
            both = flags & self.spec.mask.cpu().numpy()
            is_met = np.logical_or.reduceat(both, self.firsts, -1)
            flags = np.where(is_met.repeat(np.diff([*self.firsts, self.shape[-1]]), -1), both, flags)
        # A spec cannot draw from a head with no legal value. Gymnasium and our distributions play 0 there.
        is_open = np.logical_or.reduceat(flags, self.firsts, -1)
        if b"\0" in is_open.tobytes():
            flags[..., self.firsts] |= ~is_open
        mask, device = torch.from_numpy(flags), self.spec.device
        mask = mask if device is None or device == mask.device else mask.to(device)
        if self.has_own_method:
            self.spec.update_mask(mask)
        else:  # TorchRL's method only converts and expands it, at the cost of three ops
            self.spec.mask = mask
