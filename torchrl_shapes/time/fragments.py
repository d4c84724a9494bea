"""The fragments of a batch: its unbroken runs of steps from one episode."""

from collections.abc import Mapping
from functools import reduce
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from .._tensors import PADDING, any_agent, lookup, take, to_device, to_host
from ..shapes import Shape
from ..values import may_check
from .candidate import Candidate
from .search import choose_order
from .starts import fragment_starts
from .step_info import DONE, SOURCE, TRAJ_IDS, Array, StepInfo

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
        follows: a recurrent state may run on into this step from the one before it. Unlike a return, a
            state runs through padding that holds real steps, such as a burn-in. None unless asked for.
        is_interleaved: trajectories take turns at every step and do not just resume. Set with `follows`.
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

    def steps(self) -> tuple[Tensor, Tensor]:
        """The flat indices of the real steps, fragment by fragment, and whether each is the last of one."""
        index = self.order
        if index is None:
            index = torch.arange(self.ends.numel(), device=self.ends.device).view(self.ends.shape)
        index = index.movedim(self.axis, -1).flatten()
        index = index if self.valid is None else index[self.valid.flatten()[index]]
        return index, self.ends.flatten()[index]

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


def find_fragments(
    batch: TensorDictBase | Mapping[str, object],
    time_dim: int | None = None,
    *,
    device: torch.device | None = None,
    size: Shape = (),
    traj_key: NestedKey = TRAJ_IDS,
    done_key: NestedKey = DONE,
    with_follows: bool = False,
    warn: bool = True,
) -> Fragments:
    """The fragments of a TensorDict, or of plain dicts with the leading dims `size`.

    Args:
        time_dim: The batch axis of time, if known.
        device: Where the result is wanted, if that is where the batch is. Otherwise it is on the CPU.
        done_key: A flag that ends an episode, besides `("next", "done")`.
        warn: Give a `ShapeWarning` if the batch has two honest readings.

    Raises:
        ShapeError: Time runs along another axis than the declared one, or the steps are visibly shuffled.
    """
    found = None
    if isinstance(batch, TensorDictBase):
        size = tuple(batch.batch_size)
        if (traj_key, done_key) == (TRAJ_IDS, DONE):  # two kinds of batch show their order more cheaply
            is_usual = device is not None and time_dim in (None, -1, batch.ndim - 1)
            if is_usual and are_sequences(batch) and not may_check(batch[DONE]):
                return _of_sequences(batch)
            found = None if with_follows else _as_collected(batch, time_dim)
    if found is None:
        found = _searched(batch, size, time_dim, traj_key, done_key, with_follows, warn)
    if device is None or device.type == "cpu":
        return found
    return Fragments._make([to_device(x, device) if isinstance(x, Tensor) else x for x in found])


def _of_sequences(batch: TensorDictBase) -> Fragments:
    """A row is one fragment, unless rows were joined."""
    valid = any_agent(batch[PADDING].bool(), tuple(batch.batch_size))
    done = batch[DONE].reshape(*valid.shape, -1).bool().all(-1)
    # A state may run on into padding, and a restart there would make a recurrent module split the row.
    follows = ~fragment_starts(batch) & (torch.arange(valid.shape[-1], device=valid.device) > 0)
    ends = valid & (done | ~(follows & valid).roll(-1, -1))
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


@torch.compiler.disable
def _searched(
    batch: object,
    size: Shape,
    time_dim: int | None,
    traj_key: NestedKey,
    done_key: NestedKey,
    with_follows: bool,
    warn: bool,
) -> Fragments:
    def tensor(fact: Array) -> Tensor:
        return torch.from_numpy(fact.reshape(size))

    names = batch.names if isinstance(batch, TensorDictBase) else []
    info, named = StepInfo(batch, size, traj_key, done_key), names.index("time") if "time" in names else None
    axis, in_place, chosen = choose_order(info, time_dim, named, warn=warn, with_follows=with_follows)
    ends = chosen.in_batch(np.append(~chosen.joined, True)) & info.valid
    found = Fragments(axis, None if info.valid.all() else tensor(info.valid), tensor(info.done), tensor(ends))
    if with_follows:
        follows = in_place.in_batch(np.append(False, in_place.carries_state))
        found = found._replace(follows=tensor(follows))
    if chosen is in_place:
        return found
    if with_follows:
        apart = chosen.joined & ~chosen.arrange(follows)[1:]
        is_interleaved = (apart[1:] & apart[:-1]).any() or (apart == chosen.joined).all()
        found = found._replace(is_interleaved=bool(is_interleaved))
    return found._replace(order=_within_rows(chosen, axis))


def _within_rows(gathered: Candidate, axis: int) -> Tensor:
    """Steps are gathered within their own row, so a critic gets the batch's shape. Padding goes last."""
    assert gathered.order is not None
    info = gathered.info
    order = np.moveaxis(np.arange(info.rows).reshape(info.size), axis, -1)
    is_padding = ~info.valid[order]
    if is_padding.any():
        order = np.take_along_axis(order, is_padding.argsort(-1, kind="stable"), -1)
    order[info.valid[order]] = gathered.order
    return torch.from_numpy(order).movedim(-1, axis)
