"""The order of a batch's steps, in the form that value estimators and recurrent networks use."""

from functools import reduce
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from .._tensors import PADDING, any_agent, lookup, take, to_device, to_host
from ..values import may_check
from .evidence import DONE, TRAJ_IDS
from .timeline import Timeline, find_timeline

# Where `to_sequences` took each step from. Every step holds it, so it survives shuffling and replay buffers.
SOURCE = ("collector", "source")
_INDEX = (*SOURCE, "index")

_Data = TypeVar("_Data", Tensor, TensorDictBase)


class Fragments(NamedTuple):
    """Which steps follow each other. Each tensor is `[*batch]`, and all but `order` are in the batch's order.

    Attributes:
        axis: the batch axis of time.
        valid: the step is not padding. None if there is no padding.
        done: the episode ends here.
        ends: the fragment ends here.
        order: if trajectories take turns along `axis`, the flat index of the step that belongs in each place.
        follows: a recurrent state may run on into this step from the one before it. None unless asked for.
        is_interleaved: trajectories take turns at every step.
        is_on_device: all this was found without a host sync, which is worth keeping so.
    """

    axis: int
    valid: Tensor | None
    done: Tensor
    ends: Tensor
    order: Tensor | None = None
    follows: Tensor | None = None
    is_interleaved: bool = False
    is_on_device: bool = False

    def arrange(self, data: _Data) -> _Data:
        """`data [*batch, ...]` with each fragment's steps side by side along `axis`."""
        return data if self.order is None else take(data, self.order.ndim, self.order)

    def restore(self, data: _Data) -> _Data:
        """The inverse of `arrange`."""
        if self.order is None:
            return data
        return take(data, self.order.ndim, self.order.flatten().argsort().view(self.order.shape))

    def is_last(self) -> Tensor:
        """Whether each place is the last along `axis`."""
        return _along(self.axis, self.ends) == self.ends.shape[self.axis] - 1

    def is_first(self) -> Tensor:
        return _along(self.axis, self.ends) == 0


def _along(axis: int, like: Tensor) -> Tensor:
    places = torch.arange(like.shape[axis], device=like.device)
    return places.view(-1, *[1] * (like.ndim - axis - 1)).expand(like.shape)


def are_sequences(batch: TensorDictBase) -> bool:
    """Whether `batch` has the entries that `to_sequences` adds, and its last axis is still their time."""
    has_entries = all([batch.get(key, None) is not None for key in (_INDEX, PADDING, DONE)])  # noqa: C419
    return has_entries and batch.ndim > 1 and batch.names[-1] == "time"


def unordered(batch: TensorDictBase, device: torch.device) -> Fragments:
    """For a result that depends on one step at a time, which may then come in any order."""
    never, mask = torch.zeros(batch.batch_size, dtype=torch.bool, device=device), batch.get(PADDING, None)
    valid = None if mask is None else any_agent(mask.bool(), tuple(batch.batch_size))
    return Fragments(batch.ndim - 1, valid, never, never)


def fragments_of(
    batch: TensorDictBase,
    device: torch.device,
    time_dim: int | None = None,
    done_key: NestedKey = DONE,
    with_follows: bool = False,
) -> Fragments:
    """The fragments that `find_timeline` finds, on `device`. Two kinds of batch show them more cheaply."""
    is_usual = time_dim in (None, -1, batch.ndim - 1) and done_key == DONE
    if is_usual and are_sequences(batch) and not may_check(batch[DONE]):
        return _of_sequences(batch)
    found = None if with_follows or done_key != DONE else _as_collected(batch, time_dim)
    if found is None:
        found = _of_timeline(find_timeline(batch, time_dim, done_key=done_key), with_follows)
    if device.type == "cpu":
        return found
    return Fragments._make([to_device(x, device) if isinstance(x, Tensor) else x for x in found])


def _of_sequences(batch: TensorDictBase) -> Fragments:
    """A row is one fragment, unless rows were joined: then an episode ends, or the source goes back."""
    index = batch[_INDEX]
    valid = any_agent(batch[PADDING].bool(), tuple(batch.batch_size))
    done = batch[DONE].reshape(*index.shape, -1).bool().all(-1)
    before, after, never = index[..., :-1], index[..., 1:], torch.zeros_like(done[..., :1])
    joined = (before >= 0) & (after > before) & ~done[..., :-1]
    # A state may run on into padding, and a restart there would make a recurrent module split the row.
    follows = torch.cat([never, joined | (after < 0)], -1)
    ends = valid & ~torch.cat([joined & valid[..., 1:], never], -1)
    return Fragments(batch.ndim - 1, valid, done, ends, follows=follows, is_on_device=True)


@torch.compiler.disable
def _as_collected(batch: TensorDictBase, time_dim: int | None) -> Fragments | None:
    """If the ids, the counts and the name "time" all agree, no observation could change the result."""
    names, size = batch.names, tuple(batch.batch_size)
    if "time" not in names or time_dim not in (None, axis := names.index("time"), axis - len(size)):
        return None
    entries = [lookup(batch, key) for key in (TRAJ_IDS, "step_count", DONE, PADDING)]
    entries = entries[:3] if entries[3] is None else entries
    if not all(isinstance(x, Tensor) and x.numel() and not x.is_floating_point() for x in entries):
        return None
    # Flat, since NumPy is slow along a short axis. A step's successor lies `stride` places on.
    ids, count, flags, *masks = (x.numpy().reshape(prod(size), -1).T for x in to_host(entries))
    stride, done = prod(size[axis + 1 :]), reduce(np.logical_and, flags).astype(bool)
    valid = reduce(np.logical_or, masks[0]).astype(bool) if masks else None
    has_next = np.ones(size, bool)
    has_next[(slice(None),) * axis + (-1,)] = False
    now, after, has_next = slice(-stride), slice(stride, None), has_next.reshape(-1)
    is_open = has_next & ~done
    if valid is not None:
        if (has_next[now] & valid[after] & ~valid[now]).any():  # after padding, a trajectory may resume
            return None
        is_open[now] &= valid[after]
    differ = (ids[0, after] != ids[0, now]) | (count[0, after] - count[0, now] != 1)
    if not is_open.any() or (is_open[now] & differ).any():
        return None
    ends = ~is_open if valid is None else valid & ~is_open
    real = None if valid is None or valid.all() else torch.from_numpy(valid.reshape(size))
    return Fragments(axis, real, torch.from_numpy(done.reshape(size)), torch.from_numpy(ends.reshape(size)))


def _of_timeline(timeline: Timeline, with_follows: bool) -> Fragments:
    found = Fragments(timeline.axis, timeline.valid, timeline.done, timeline.ends)
    if timeline.time_dim is None and found.ends.ndim:
        found = found._replace(order=_gathered(timeline))
    if with_follows:
        found = found._replace(follows=timeline.follows, is_interleaved=timeline.is_interleaved)
    return found


def _gathered(timeline: Timeline) -> Tensor:
    """Steps are gathered within their own row, so the batch keeps its shape. Padding goes last."""
    size = timeline.done.shape
    order = torch.arange(size.numel(), device="cpu").view(size).movedim(timeline.axis, -1)
    if timeline.valid is None:
        return timeline.order.view(order.shape).movedim(-1, timeline.axis)
    is_padding, places = (~timeline.valid).movedim(timeline.axis, -1).sort(stable=True, dim=-1)
    return order.gather(-1, places).masked_scatter(~is_padding, timeline.order).movedim(-1, timeline.axis)
