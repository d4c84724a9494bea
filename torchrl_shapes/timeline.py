"""How a batch is laid out in time: which step follows which, and where each fragment ends.

Each candidate axis is read as if time ran along it, and the evidence says of every two neighbouring steps
whether the second continues the first. Steps that do not continue are never joined.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor

from .errors import ShapeError
from .evidence import DONE, TRAJ_IDS, Evidence


@dataclass(frozen=True)
class Timeline:
    """The steps of a batch as a list of fragments, each an unbroken run of one episode.

    Attributes:
        order: int64 ``[steps]``. Flat row-major indices into the batch, without padding. Each fragment's
            steps are consecutive and in time order.
        last: bool ``[steps]``, aligned with ``order``. The step ends its fragment.
        time_dim: The non-negative batch axis of time if ``order`` is only that axis moved last, else None.
    """

    order: Tensor
    last: Tensor
    time_dim: int | None


def find_timeline(batch: TensorDictBase, time_dim: int | None = None, done: Tensor | None = None) -> Timeline:
    """Find the fragments of ``batch``.

    Time runs along ``time_dim`` or the dim named "time"; else along the axis that ``("collector",
    "traj_ids")``, "step_count", "is_init" and "observation" point to; else along the last.

    Args:
        batch: Any batch size. Steps where ``("collector", "mask")`` is False are padding.
        time_dim: The batch axis of time, if known.
        done: bool ``[*batch]``, the steps that end an episode. By default ``("next", "done")``.

    Raises:
        ShapeError: The evidence conflicts, or the steps are visibly shuffled.
    """
    declared = _declared_axis(batch, time_dim)
    evidence = Evidence(batch, done)
    shape = tuple(batch.batch_size) or (1,)
    reading = _best_reading(evidence, shape, declared, named="time" in batch.names)
    reading.refuse_disorder()
    reading.refuse_doubt(named="time" in batch.names)
    last = torch.ones_like(reading.order, dtype=torch.bool)
    last[:-1] = ~reading.linked
    is_plain = batch.ndim > 0 and not reading.regrouped and len(last) == math.prod(shape)
    return Timeline(reading.order, last, reading.axis if is_plain else None)


def _declared_axis(batch: TensorDictBase, time_dim: int | None) -> int | None:
    named = batch.names.index("time") if "time" in batch.names else None
    if time_dim is None:
        return named
    size = list(batch.batch_size)
    if not -batch.ndim <= time_dim < batch.ndim:
        raise ShapeError(f"time_dim={time_dim} is not an axis of batch size {size}. Pass one that is.")
    if named not in (None, time_dim % batch.ndim):
        raise ShapeError(
            f'time_dim={time_dim}, but axis {named} of batch size {size} is named "time". '
            "Leave time_dim out, or correct batch.names."
        )
    return time_dim % batch.ndim


class _Reading:
    """The batch read with time along one axis. Pair ``i`` is the steps ``order[i]`` and ``order[i + 1]``."""

    def __init__(self, evidence: Evidence, shape: tuple[int, ...], axis: int) -> None:
        self.evidence, self.shape, self.axis = evidence, shape, axis
        self.regrouped = False
        grid = torch.arange(evidence.rows, device=evidence.device).reshape(shape).movedim(axis, -1).flatten()
        valid = evidence.valid[grid]
        place = valid.nonzero()[:, 0]
        lane = place // max(shape[axis], 1)
        self.order = grid[place]
        self.before_padding = ~valid.roll(-1)[place]
        self.neighbours = lane[1:] == lane[:-1]
        adjacent = self.neighbours & (place.diff() == 1)
        self.same, self.linked = evidence.compare(self.order[:-1], self.order[1:], adjacent)
        if evidence.ids is None or not self._join_by_id(evidence.ids, lane):
            self.neighbours = adjacent

        a, b = self.order[:-1], self.order[1:]
        begins = evidence.starts[b] if evidence.marks_starts else ~self.same | (evidence.ids is None)
        self.explained = self.linked | (self.neighbours & evidence.done[a] & begins)
        self.pairs = int(self.neighbours.sum())
        # The share of neighbours that neither continue nor meet at the end of an episode.
        self.misfit = 1 - int(self.explained.sum()) / self.pairs if self.pairs else 1.0

    def _join_by_id(self, ids: Tensor, lane: Tensor) -> bool:
        """Bring each trajectory's steps together if they are interleaved. Returns whether they were."""
        ids = ids[self.order]
        if bool((~self.neighbours | (ids[1:] >= ids[:-1])).all()):
            return False
        by_id = ids.argsort(stable=True)
        by_id = by_id[lane[by_id].argsort(stable=True)]
        order = self.order[by_id]
        same, linked = self.evidence.compare(order[:-1], order[1:], self.neighbours)
        if (linked & (by_id.diff() > 1)).any():
            self.order, self.same, self.linked, self.regrouped = order, same, linked, True
            self.before_padding = self.before_padding[by_id]
        return self.regrouped

    def refuse_disorder(self) -> None:
        """Raise if the breaks between steps are more than cuts, slices and gaps can account for."""
        evidence, a, b = self.evidence, self.order[:-1], self.order[1:]
        broken = self.same & ~self.linked & ~self.before_padding[:-1]
        done, starts = evidence.done[a], evidence.starts[b]
        if evidence.knows_successors:
            suspects = broken & ~done
            if evidence.ids is not None and evidence.count is not None:
                suspects &= evidence.count[b] <= evidence.count[a]  # A jump forward is only a gap.
            # A slice or a row has two steps or more, so it never strands one from both its neighbours.
            stranded = suspects & ~evidence.starts[a]
            stranded[1:] &= ~(self.linked | done)[:-1]
            suspects &= ~starts
            suspects = suspects | stranded if suspects.sum() >= self.explained.sum() else stranded
        elif evidence.ids is not None:
            # SliceSampler marks the end of a slice as truncated, and does not interleave.
            suspects = broken & (done ^ starts if self.regrouped else done & ~starts & ~evidence.truncated[a])
        elif evidence.marks_starts:
            # Either can happen where two rows were joined, so they must outnumber the sound episode ends.
            suspects = broken & torch.where(done, ~starts & ~evidence.truncated[a], evidence.starts[a])
            suspects &= suspects.sum() > (self.explained & done).sum().clamp(min=1)
        else:
            return
        if suspects.any():
            first, second = self._first_pair(suspects)
            fix = '\n  If environments are interleaved, keep ("collector", "traj_ids") in the batch.'
            edited = (
                "\n  If the observations were edited after collection, add a StepCounter to the environment."
            )
            raise ShapeError(
                f"The steps of batch size {list(self.shape)} look shuffled along axis {self.axis}: by "
                f"{evidence.names}, step {second} cannot follow step {first}.\n"
                "  Estimate values and call to_sequences on the batch as collected, and shuffle afterwards."
                + (fix if evidence.ids is None else "")
                + (edited if evidence.hashes is not None and evidence.count is None else "")
            )

    def refuse_doubt(self, named: bool) -> None:
        """Raise where an observation that does not lead on may be an edit as well as a break."""
        evidence, a, b = self.evidence, self.order[:-1], self.order[1:]
        if evidence.ids is None or evidence.hashes is None or (evidence.count is None and not named):
            return
        doubts = ~evidence.leads_to(a, b)
        if evidence.count is None:  # A collector's rows have no gaps, so a break is not the likely reading.
            doubts &= self.same & ~evidence.done[a] & ~evidence.starts[b] & ~self.before_padding[:-1]
            fix = "add a StepCounter to the environment"
        else:  # The counts of workers that use the same ids may line up by chance, but at few steps.
            doubts &= self.linked
            is_reused = (self.same & (evidence.count[b] <= evidence.count[a])).any()
            is_rare = doubts.sum() == 1 and not named
            doubts &= (is_reused | is_rare) & (2 * doubts.sum() <= self.linked.sum())
            fix = "write them under another name"
        if doubts.any():
            first, second = self._first_pair(doubts)
            raise ShapeError(
                f"In batch size {list(self.shape)}, step {second} has the id of step {first}, but not its "
                f"next observation.\n  If observations were edited, {fix}. If the steps are not consecutive, "
                f"set {DONE} at the first, or give each worker its own {TRAJ_IDS}."
            )

    def _first_pair(self, pairs: Tensor) -> list[list[int]]:
        """The batch indices of the two steps of the first pair that is True."""
        at = int(pairs.nonzero()[0])
        return torch.stack(torch.unravel_index(self.order[at : at + 2], self.shape), 1).tolist()


def _best_reading(evidence: Evidence, shape: tuple[int, ...], declared: int | None, named: bool) -> _Reading:
    """Keep the declared or conventional axis, unless another fits the evidence clearly better."""
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    # Without ids a last axis of size 1 may be one step from each of many environments.
    usual = long_axes[-1] if long_axes and evidence.ids is not None else len(shape) - 1
    first = _Reading(evidence, shape, usual if declared is None else declared)
    if not evidence.names or (first.misfit == 0 and first.linked.any()) or (named and not first.pairs):
        return first
    others = [_Reading(evidence, shape, axis) for axis in reversed(long_axes) if axis != first.axis]
    rivals = others
    if not first.pairs or first.misfit == 0:  # Nothing speaks against it: a rival needs steps that connect.
        has_links = evidence.ids is not None or evidence.knows_successors
        rivals = [r for r in others if (r.linked if has_links else r.explained & ~r.linked).any()]
        rivals = rivals if has_links or not first.pairs else []
    best = min(rivals, key=lambda reading: reading.misfit, default=first)
    if best is first or (best.misfit > 0 and best.misfit >= first.misfit / 2):
        if first.pairs and first.misfit > 0.5:  # Time may be shuffled along another axis.
            for reading in (first, *others):
                reading.refuse_disorder()
        return first
    if declared is not None:
        claim = f'axis {declared} is named "time"' if named else f"time_dim gives axis {declared}"
        raise ShapeError(
            f"In batch size {list(shape)}, {claim}, but by {evidence.names} time runs along axis {best.axis}."
            f"\n  {'Correct batch.names' if named else f'Pass time_dim={best.axis}, or leave it out'}."
        )
    return best
