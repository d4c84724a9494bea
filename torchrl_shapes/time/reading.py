"""The steps of a batch in one order: where they lie along an axis, or regrouped by their ids."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import keep, take
from .links import Links, read_links, renewed
from .step_info import StepInfo


class Reading(NamedTuple):
    """Time is the last axis of `steps`, which are on the host."""

    axis: int
    steps: StepInfo
    links: Links
    open: Tensor  # the pairs that TorchRL joins: both steps are real, and the first is not done
    cut: Tensor  # those of them that do not go on
    resumes: bool = False  # some real step comes after padding
    order: Tensor | None = None  # if regrouped, the flat index of the step in each place

    def support(self) -> tuple[int, int]:
        """How many pairs the ids join, and how many any entry does, each less its cuts."""
        links = self.links
        joined = self.open & links.goes_on & (links.matches | ~(links.stalls & self._is_counted()))
        shown = joined & (links.same_id | links.counts_on | links.matches)
        shown = shown if shown.any() else self.steps.done[..., :-1] & self.firsts()[..., 1:] & self.open.any()
        by_ids = (joined & links.same_id).sum() - (self.cut & links.same_id).sum()
        return max(int(by_ids), 0), max(int(shown.sum() - self.cut.sum()), 0)

    def _is_counted(self) -> bool:
        """A count of zeros may be a placeholder."""
        return any(x is not None and x.any() for x in (self.steps.step_count, self.steps.next_count))

    def firsts(self) -> Tensor:
        """The steps that are marked as the first of an episode."""
        count, is_init = self.steps.step_count, self.steps.is_init
        found = torch.zeros_like(self.steps.done) if is_init is None else is_init
        return found if count is None else found | ((count == 0).all(-1) & self._is_counted())

    def alone(self) -> Tensor:
        """The pairs whose first step belongs to neither neighbour. A row or a slice has two steps or more."""
        return self.cut & torch.cat([torch.ones_like(self.cut[..., :1]), self.cut[..., :-1]], -1)

    def distinct_ids(self) -> Tensor | None:
        """The sorted ids, if each real step has its own, as in one step from each environment."""
        ids, valid = self.steps.ids, self.steps.valid
        ids = ids if ids is None or valid is None else ids[valid]
        return found if ids is not None and len(found := ids.unique()) == ids.numel() else None

    def is_shuffled(self) -> bool:
        steps, links, firsts = self.steps, self.links, self.firsts()
        # With only ids to go by: an episode can neither go on past its end, nor begin half way.
        is_odd = keep(steps.valid, steps.done.roll(1, -1) != firsts)[..., 1:] & links.same_id
        if self.order is not None and not (links.counts_on | links.matches).any() and is_odd.any():
            return True
        return bool(3 * (self.alone() & ~firsts[..., :-1]).sum() > self.open.sum())


def in_place(steps: StepInfo, axis: int, is_named: bool = False, reads_all: bool = False) -> Reading:
    if axis != (last := len(steps.size) - 1):
        steps = steps.arranged(lambda x: x.movedim(axis, last))
    is_open = not_done = ~steps.done[..., :-1]
    resumes = steps.valid is not None and bool((steps.valid[..., 1:] > steps.valid[..., :-1]).any())
    if steps.valid is not None:
        is_open = not_done & steps.valid[..., 1:] & steps.valid[..., :-1]
    links = read_links(steps, is_named, True, None if reads_all else not_done if resumes else is_open)
    return Reading(axis, steps, links, is_open, is_open & ~links.goes_on, resumes)


def regrouped(steps: StepInfo, first: Reading) -> Reading:
    """Each row's steps sorted by id with the padding last, if that joins more of them. Otherwise `first`."""
    ids, valid = first.steps.ids, keep(first.steps.valid, torch.ones_like(first.steps.done))
    if ids is None or not (valid & (ids < ids.where(valid, ids.min()).cummax(-1).values)).any():
        return first
    places = ids.argsort(stable=True)
    places = places.gather(-1, (~valid).gather(-1, places).argsort(stable=True))
    order = torch.arange(ids.numel()).view(steps.size).movedim(first.axis, -1).gather(-1, places)
    steps = steps._replace(source=None).arranged(lambda x: take(x, order.ndim, order))
    links = read_links(steps, False, True)
    is_open = links.same_id & ~steps.done[..., :-1] & valid.gather(-1, places)[..., 1:]
    if renewed(steps).any() or (is_open & links.goes_on).sum() <= (first.open & ~first.cut).sum():
        return first
    links = links._replace(goes_on=links.goes_on & links.same_id)
    return Reading(first.axis, steps, links, is_open, is_open & ~links.goes_on, order=order)
