"""How a batch is laid out in time: which step follows which, and where each fragment ends.

Each candidate axis is read as if time ran along it, and the evidence says of every two neighbouring steps
whether the second continues the first. Steps that do not continue are never joined.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from .errors import ShapeError
from .nested import as_tensor, leaves, lookup

TRAJ_IDS = ("collector", "traj_ids")
MASK = ("collector", "mask")
DONE = ("next", "done")

_OTHER_EVIDENCE: tuple[NestedKey, ...] = (
    MASK,
    "is_init",
    "step_count",
    "steps_to_next_obs",
    "observation",
    *(("next", name) for name in ("terminated", "truncated", "step_count", "observation")),
)
_HASHED_FEATURES = 256  # Of each observation entry, so that images cost little.
_PROBED_STEPS = 1 << 15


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
    evidence = _Evidence(batch, done)
    shape = tuple(batch.batch_size) or (1,)
    reading = _best_reading(evidence, shape, declared, named="time" in batch.names)
    reading.refuse_disorder()
    last = torch.ones_like(reading.order, dtype=torch.bool)
    last[:-1] = ~reading.linked
    is_plain = batch.ndim > 0 and not reading.regrouped and len(last) == math.prod(shape)
    return Timeline(reading.order, last, reading.axis if is_plain else None)


def time_evidence(
    data: Any, size: tuple[int, ...], traj_key: NestedKey = TRAJ_IDS, done_key: NestedKey = DONE
) -> TensorDictBase:
    """The entries that :func:`find_timeline` reads, from a TensorDict or plain dicts ``[*size, ...]``."""
    sources = {TRAJ_IDS: traj_key, DONE: done_key} | {key: key for key in _OTHER_EVIDENCE}
    evidence = TensorDict({}, size, names=data.names if isinstance(data, TensorDictBase) else None)
    for key, source in sources.items():
        entry = lookup(data, source)
        is_readable = isinstance(entry, Tensor | np.ndarray | Mapping | TensorDictBase)
        for path, leaf in leaves(entry) if is_readable else ():
            if key != TRAJ_IDS and isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biuf":
                continue  # Ids may be strings; other text says nothing about order.
            evidence[(key, *map(str, path))] = leaf if isinstance(leaf, TensorDictBase) else as_tensor(leaf)
    return evidence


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


class _Evidence:
    """What the batch says about each step, as flat ``[rows]`` tensors. None where it says nothing."""

    def __init__(self, batch: TensorDictBase, done: Tensor | None) -> None:
        self.rows = math.prod(batch.batch_size)
        self._batch = batch
        if done is not None and done.shape != batch.batch_size:
            raise ShapeError(
                f"done {list(done.shape)} must have the batch size {list(batch.batch_size)}. "
                "Give one flag a step."
            )
        tensors = (v for v in batch.values(True, True) if isinstance(v, Tensor))
        self.device = next(tensors, torch.empty(0)).device if done is None else done.device
        never = torch.zeros(self.rows, dtype=torch.bool, device=self.device)
        self.truncated = self._flag(("next", "truncated"), never)
        ended = self._flag(DONE, self._flag(("next", "terminated"), never) | self.truncated)
        self.done = ended if done is None else done.reshape(-1).bool()
        mask = self._columns(MASK)
        self.valid = ~never if mask is None else mask.bool().any(-1)
        self.ids = self._first_column(TRAJ_IDS)
        self.count = self._first_column("step_count")
        self.next_count = self._first_column(("next", "step_count"))
        self.is_init = self._flag("is_init", never)
        self.starts = self.is_init if self.count is None else self.is_init | (self.count == 0)
        self.marks_starts = self.count is not None or "is_init" in batch
        self.hashes = self._observation_hashes()

    @property
    def knows_successors(self) -> bool:
        return self.count is not None or self.hashes is not None

    @property
    def names(self) -> str:
        found = {
            '("collector", "traj_ids")': self.ids is not None,
            '"step_count"': self.count is not None,
            '"is_init"': "is_init" in self._batch,
            '"observation" against ("next", "observation")': self.hashes is not None,
        }
        return ", ".join(name for name, is_there in found.items() if is_there)

    def compare(self, a: Tensor, b: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        """Whether steps ``b`` may share a trajectory with steps ``a``, and whether they continue them."""
        same = neighbours if self.ids is None else neighbours & (self.ids[a] == self.ids[b])
        linked = same & ~self.done[a] & ~self.is_init[b]
        if self.count is not None:
            counts_on = self.count[b] == self.count[a] + 1
            if self.next_count is not None:  # Under frame skipping a step counts more than one.
                counts_on |= self.count[b] == self.next_count[a]
            linked &= counts_on
        if self.hashes is not None:
            confirmed = linked & (self.hashes[1][a] == self.hashes[0][b])
            # Ids and counts prove the order of rewritten observations, such as n-step ones.
            if self.ids is None or self.count is None or 2 * confirmed.sum() > linked.sum():
                linked = confirmed
        return same, linked

    def _columns(self, key: NestedKey) -> Tensor | None:
        value = self._batch.get(key, None)
        if not isinstance(value, Tensor) or not value.numel():
            return None
        return value.detach().reshape(self.rows, -1).to(self.device)

    def _first_column(self, key: NestedKey) -> Tensor | None:
        value = self._columns(key)
        return None if value is None else value[:, 0]

    def _flag(self, key: NestedKey, default: Tensor) -> Tensor:
        value = self._columns(key)
        return default if value is None else value.bool().all(-1)

    def _observation_hashes(self) -> tuple[Tensor, Tensor] | None:
        """Hashes of each step's observation and next observation, if the one is ever a copy of the other."""
        if "steps_to_next_obs" in self._batch:  # MultiStep's next observations lie several steps ahead.
            return None
        observation = self._batch.get("observation", None)
        is_nested = isinstance(observation, TensorDictBase)
        names = observation.keys(True, True) if is_nested else [()]
        here, after = torch.zeros(2, self.rows, dtype=torch.int64, device=self.device)
        generator, found = torch.Generator().manual_seed(0), False
        for leaf in names:
            key = ("observation", *((leaf,) if isinstance(leaf, str) else leaf))
            now, then = self._columns(key), self._columns(("next", *key))
            if now is None or then is None or now.shape != then.shape:
                continue
            found, stride = True, math.ceil(now.shape[1] / _HASHED_FEATURES)
            weights = torch.randint(1 << 62, now[0, ::stride].shape, generator=generator, device="cpu")
            for total, value in ((here, now), (after, then)):
                total += (value[:, ::stride].float().view(torch.int32) * weights.to(self.device)).sum(-1)
        if not found:
            return None
        # Augmented or made-up observations never match, and so say nothing about order.
        probe = self.valid.nonzero()[:_PROBED_STEPS, 0]
        return (here, after) if torch.isin(after[probe], here[probe]).any() else None


class _Reading:
    """The batch read with time along one axis. Pair ``i`` is the steps ``order[i]`` and ``order[i + 1]``."""

    def __init__(self, evidence: _Evidence, shape: tuple[int, ...], axis: int) -> None:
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
            stranded[1:] &= ~self.linked[:-1]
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
            pair = int(suspects.nonzero()[0])
            first, second = ([int(i) for i in torch.unravel_index(s[pair], self.shape)] for s in (a, b))
            fix = '\n  If environments are interleaved, keep ("collector", "traj_ids") in the batch.'
            edited = (
                "\n  If the observations were edited after collection, add a StepCounter to the environment."
            )
            raise ShapeError(
                f"The steps of batch size {list(self.shape)} look shuffled along axis {self.axis}: by "
                f"{evidence.names}, step {second} cannot follow step {first}.\n"
                "  Estimate values and cut sequences on the batch as collected, and shuffle afterwards."
                + (fix if evidence.ids is None else "")
                + (edited if evidence.hashes is not None and evidence.count is None else "")
            )


def _best_reading(evidence: _Evidence, shape: tuple[int, ...], declared: int | None, named: bool) -> _Reading:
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
