"""The fragments of a batch: its unbroken runs of steps from one episode."""

from typing import Literal, NamedTuple, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from .. import errors
from .._tensors import PADDING, has, take, to_device
from ..errors import ShapeError
from . import complaints
from .links import read_links, restarts
from .reading import Reading, in_place, regrouped
from .step_info import DONE, INDEX, StepInfo, time_axis

_Data = TypeVar("_Data", Tensor, TensorDictBase)
Needs = Literal["returns", "runs", "steps"]


class Fragments(NamedTuple):
    """Which steps follow each other. `valid` is in the batch's order, and the others are `arrange`d."""

    axis: int  # the batch axis of time
    valid: Tensor | None = None  # bool `[*batch]`: the step is not padding. None if there is no padding
    cuts: Tensor | None = None  # the next step is real but does not go on from this one, with no flag
    order: Tensor | None = None  # if trajectories take turns, the flat index of the step for each place
    starts: Tensor | None = None  # no recurrent state runs into this step. None unless asked for
    is_interleaved: bool = False  # trajectories take turns at every step, and do not just resume
    is_on_device: bool = False  # all this was found without a host sync, which is worth keeping so

    def arrange(self, data: _Data) -> _Data:
        """`data [*batch, ...]` with each fragment's steps side by side along `axis`."""
        return data if self.order is None else take(data, self.order.ndim, self.order)

    def restore(self, data: _Data) -> _Data:
        """The inverse of `arrange`."""
        if self.order is None:
            return data
        return take(data, self.order.ndim, self.order.flatten().argsort().view(self.order.shape))

    def ends(self, done: Tensor) -> Tensor:
        """Arranged as `done [*batch]` is: the last real step of each fragment."""
        valid = torch.ones_like(done) if self.valid is None else self.arrange(self.valid)
        has_next = valid.roll(-1, self.axis)
        has_next.movedim(self.axis, -1)[..., -1:].fill_(False)
        return valid & (done | ~has_next if self.cuts is None else done | ~has_next | self.cuts)

    def steps(self, done: Tensor) -> tuple[Tensor, Tensor]:
        """The flat indices of the real steps, fragment by fragment, and whether each is the last of one."""
        index = self.arrange(torch.arange(done.numel(), device=done.device).view(done.shape))
        index, ends = (x.movedim(self.axis, -1).flatten() for x in (index, self.ends(self.arrange(done))))
        real = slice(None) if self.valid is None else self.valid.flatten()[index]
        return index[real], ends[real]

    def to(self, device: torch.device) -> "Fragments":
        return Fragments._make([to_device(x, device) if isinstance(x, Tensor) else x for x in self])


def are_sequences(batch: TensorDictBase) -> bool:
    """Whether `batch` has the entries that `to_sequences` adds, and its last axis is still their time."""
    return has(batch, INDEX) and has(batch, PADDING) and has(batch, DONE) and batch.names[1:][-1:] == ["time"]


def of_sequences(steps: StepInfo) -> Fragments:
    """What `find_fragments` gives for the result of `to_sequences`, with no host sync and no message."""
    links = read_links(steps, True)
    cuts = _for_steps(~(links.goes_on | steps.done[..., :-1]))
    return Fragments(len(steps.size) - 1, steps.valid, cuts, None, restarts(steps, links), False, True)


def find_fragments(
    batch: object,
    steps: StepInfo,
    time_dim: int | None = None,
    *,
    needs: Needs = "runs",
    with_starts: bool = False,
    warn: bool = True,
) -> Fragments:
    """The fragments of `batch`, from its `steps` on the host.

    Args:
        needs: With "steps", any order will do. With "runs", the batch must be in order. With "returns", no
            excluded steps may lie inside an episode either.
        warn: Give a `ShapeWarning` if the batch has two honest readings.
    """
    axis, is_named = time_axis(batch, steps.size, time_dim)
    is_declared, ndim = is_named or time_dim is not None, len(steps.size)
    valid = None if steps.valid is None or steps.valid.all() else steps.valid
    if not ndim or 0 in steps.size:
        return Fragments(axis, valid)
    found = first = in_place(steps, axis, is_named, reads_all=with_starts)
    if first.links.is_settled and not first.resumes and (is_declared or first.open.any()):
        return Fragments(axis, valid)

    if steps.source is None or not is_named:  # `of_sequences` regroups nothing
        found = regrouped(steps, first)
    by_any = steps.ids is None and not first.cut.any()  # with no ids, any other sign will do
    is_settled = is_declared or first.support()[0] or (by_any and first.support()[1])
    other = None if is_settled else _other_axis(steps, found)
    by_ids = other is not None and other.support()[0] > 0
    if other is not None and by_ids and (first.cut.any() or not first.open.any()):  # it is time-major
        found, first, axis = other, in_place(steps, other.axis), other.axis
    elif other is not None and warn:
        message = f"Steps follow each other along axis {other.axis} of batch size {list(steps.size)}."
        fix, warn = f'Pass time_dim={other.axis}, or name the dim of time "time".', False
        if needs != "steps" and steps.size[axis] > 1 and not by_ids:
            raise ShapeError(message, fix=fix)
        errors.warn(f"{message} {fix}")
    if needs == "returns" and first.resumes and first.steps.valid is not None:
        complaints.refuse_gap(first, first.steps.valid, is_declared)
    if needs != "steps":
        complaints.refuse_disorder(found)
    if warn:
        complaints.warn_of_doubts(first if is_declared else found, is_declared)
    starts = restarts(found.steps, found.links) if with_starts else None
    if warn and starts is not None and found.resumes and found.steps.valid is not None:
        complaints.warn_of_blanks(found, found.steps.valid, starts)
    cuts = found.cut if found.order is None else ~(found.open & found.links.goes_on)
    moved = [None if x is None else x.movedim(-1, axis) for x in (_for_steps(cuts), found.order, starts)]
    is_interleaved = found is not first and bool(first.alone().any())
    return Fragments(axis, valid, moved[0], moved[1], moved[2], is_interleaved)


def _other_axis(steps: StepInfo, usual: Reading) -> Reading | None:
    """One along which more steps are seen to go on than along the `usual` one."""
    axes = [at for at, length in enumerate(steps.size) if at != usual.axis and length > 1]
    readings = [usual, *[regrouped(steps, in_place(steps, at)) for at in axes]]
    best = max([x for x in readings if not x.is_shuffled()], key=Reading.support, default=usual)
    return None if best is usual or not any(best.support()) else best


def _for_steps(pairs: Tensor) -> Tensor:
    """A flag of each pair as one of its first step."""
    return torch.cat([pairs, pairs.new_zeros(*pairs.shape[:-1], 1)], -1)
