"""How a batch is laid out in time: which step follows which, and where each fragment ends.

TorchRL's reading is the baseline. We depart from it only where the batch shows that it is wrong.
"""

from __future__ import annotations

import math
import warnings
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from ..errors import ShapeError, ShapeWarning
from ..shapes import Shape
from .doubts import BLANK
from .evidence import DONE, TRAJ_IDS, Array, Evidence
from .reading import Reading

_SHUFFLE_FIX = "Estimate values and call to_sequences on the batch as collected, and shuffle afterwards."


class Timeline:
    """The steps of a batch as fragments, each an unbroken run of one episode. Its tensors are on the CPU.

    Attributes:
        time_dim: The non-negative batch axis of time, or None if trajectories had to be gathered by id.
        doubt: What to warn of, if the batch has two honest readings.
    """

    def __init__(self, size: Shape, axis: int, in_place: Reading, gathered: Reading | None) -> None:
        self._size, self._in_place, self._reading = size, in_place, gathered or in_place
        self.axis = axis
        self.time_dim = axis if size and gathered is None else None
        found = self._reading.doubt()
        self.doubt = None if found is None else _two_readings(self._reading, *found, size)

    @cached_property
    def order(self) -> Tensor:
        """int64 `[steps]`: flat indices without padding, one fragment after another."""
        reading = self._reading
        return torch.from_numpy(
            np.flatnonzero(reading.valid) if reading.order is None else reading.order[reading.valid]
        )

    @cached_property
    def last(self) -> Tensor:
        """bool `[steps]`, aligned with `order`: the step ends its fragment."""
        return torch.from_numpy(self._last[self._reading.valid])

    @cached_property
    def _last(self) -> Array:
        return np.append(~self._reading.joined, True)[: len(self._reading.valid)]

    @property
    def valid(self) -> Tensor | None:
        """bool `[*batch]`: the step is not padding. None if there is no padding."""
        valid = self._reading.evidence.valid
        return None if valid.all() else torch.from_numpy(valid.reshape(self._size))

    @property
    def done(self) -> Tensor:
        """bool `[*batch]`: the episode ends here."""
        return torch.from_numpy(self._reading.evidence.done.reshape(self._size))

    @property
    def ends(self) -> Tensor:
        """bool `[*batch]`: the step ends its fragment."""
        return self._in_batch(self._reading, self._last & self._reading.valid)

    @property
    def follows(self) -> Tensor:
        """bool `[*batch]`: a recurrent state may run on into this step from the one before it on the axis.

        Unlike a return, a state runs through padding that holds real steps, such as a burn-in.
        Warns if padding could be either, which matters only to those who ask for this.
        """
        if (pairs := self._in_place.carries_from_blank).any():
            doubt = _two_readings(self._in_place, int(pairs.argmax()), BLANK, self._size)
            warnings.warn(doubt, ShapeWarning, stacklevel=2)
        return self._follows

    @property
    def _follows(self) -> Tensor:
        return self._in_batch(
            self._in_place, np.append(False, self._in_place.carries_state)[: math.prod(self._size)]
        )

    @property
    def is_interleaved(self) -> bool:
        """Whether trajectories take turns step by step, and do not just resume in a later run of steps."""
        reading = self._reading
        if reading is self._in_place or reading.order is None:
            return False
        apart = reading.joined & ~self._follows.numpy().reshape(-1)[reading.order[1:]]
        return bool((apart[1:] & apart[:-1]).any() or (apart == reading.joined).all())

    @property
    def is_confirmed(self) -> bool:
        """Whether any step is seen to follow another."""
        return self._reading.is_confirmed

    def warn(self) -> None:
        if self.doubt:
            warnings.warn(self.doubt, ShapeWarning, stacklevel=2)

    def _in_batch(self, reading: Reading, fact: Array) -> Tensor:
        if reading.order is not None:
            fact, arranged = np.zeros(reading.evidence.rows, bool), fact
            fact[reading.order] = arranged
        return torch.from_numpy(fact.reshape(self._size))


@torch.compiler.disable
def find_timeline(
    batch: Any,
    time_dim: int | None = None,
    *,
    size: Shape | None = None,
    traj_key: NestedKey = TRAJ_IDS,
    done_key: NestedKey = DONE,
    warn: bool = True,
) -> Timeline:
    """Find the fragments of `batch`, by the rule in docs/sequences.md.

    Args:
        batch: A TensorDict, or plain dicts with the leading dims `size`.
        time_dim: The batch axis of time, if known.
        traj_key: The entry with the trajectory ids.
        done_key: A flag that ends an episode, besides `("next", "done")`.
        warn: Give a `ShapeWarning` if the batch has two honest readings.

    Raises:
        ShapeError: Time runs along another axis than the declared one, or the steps are visibly shuffled.
    """
    size = tuple(batch.batch_size) if size is None else size
    names = batch.names if isinstance(batch, TensorDictBase) else []
    named = names.index("time") if "time" in names else None
    evidence = Evidence(batch, size, traj_key, done_key)
    axis, in_place, gathered = _choose_axis(
        evidence, size or (1,), _declared_axis(size, time_dim, named), named
    )
    _refuse_shuffle(gathered or in_place, gathered is not None, size, axis)
    timeline = Timeline(size, axis, in_place, gathered)
    if time_dim is None and named is None and timeline.doubt is None:
        timeline.doubt = _doubt_of_axis(gathered or in_place, size, axis)
    if warn:
        timeline.warn()
    return timeline


def _declared_axis(size: Shape, time_dim: int | None, named: int | None) -> int | None:
    if time_dim is None:
        return named
    if not -len(size) <= time_dim < len(size):
        raise ShapeError(
            f"time_dim={time_dim} is not an axis of batch size {list(size)}.", fix="Pass one that is."
        )
    if named not in (None, time_dim % len(size)):
        raise ShapeError(
            f'time_dim={time_dim}, but axis {named} of batch size {list(size)} is named "time".',
            fix="Leave time_dim out, or correct batch.names.",
        )
    return time_dim % len(size)


def _choose_axis(
    evidence: Evidence, size: Shape, declared: int | None, named: int | None
) -> tuple[int, Reading, Reading | None]:
    """The declared or last axis, unless steps follow each other along another and not along that one."""
    usual = len(size) - 1 if declared is None else declared
    in_place, gathered = _read_along(evidence, size, usual, named is not None)
    first = gathered or in_place
    is_settled = first.is_confirmed and first.is_unbroken
    if is_settled or not first.has_any_evidence or (named is not None and size[usual] == 1):
        return usual, in_place, gathered
    for axis in reversed(range(len(size))):
        if axis == usual or size[axis] < 2:
            continue
        readings = _read_along(evidence, size, axis, False)
        rival = readings[1] or readings[0]
        is_sound = rival.is_beyond_chance and not rival.shuffled(readings[1] is not None).any()
        has_sequence = rival.is_confirmed and rival.joined.any()
        if not (has_sequence and is_sound and (rival.is_unbroken or not first.is_confirmed)):
            continue
        if first.keeps_ids and (not rival.keeps_ids or (first.is_confirmed and readings[1] is not None)):
            continue  # ids last along the usual axis, and along this one at most once they are gathered
        if first.is_unbroken and first.open.any() and not rival.knows_successors:
            continue  # slices that were drawn twice, or that all end as done, look the same across rows
        if declared is None:
            return axis, *readings
        claim = f"time_dim gives axis {declared}" if named is None else f'axis {declared} is named "time"'
        fix = f"Pass time_dim={axis}, or leave it out" if named is None else "Correct batch.names"
        raise ShapeError(
            f"In batch size {list(size)}, {claim}, but by {rival.witnesses} time runs along axis {axis}.",
            fix=f"{fix}.",
        )
    return usual, in_place, gathered


def _doubt_of_axis(reading: Reading, size: Shape, axis: int) -> str | None:
    """The pieces that `split_trajs` makes of one episode lead into each other too, under new ids."""
    if reading.evidence.ids is None or reading.keeps_ids or not reading.joined.any():
        return None
    for other in range(len(size)):
        rival = _read_along(reading.evidence, size, other, False)[0]
        if other != axis and (rival.linked & rival.open & ~rival.ids_differ).any():
            return (
                f"The axes of batch size {list(size)} have two readings: steps may follow each other along "
                f'axis {axis}, which we take, but ids last along axis {other}. Name the dim of time "time".'
            )
    return None


def _read_along(evidence: Evidence, size: Shape, axis: int, named: bool) -> tuple[Reading, Reading | None]:
    """The steps as they lie along `axis`; and gathered by id, if that joins steps that lie apart."""
    order = None
    if math.prod(size[axis + 1 :]) > 1:
        order = np.moveaxis(np.arange(evidence.rows).reshape(size), axis, -1).reshape(-1)
    neighbours = np.ones(max(evidence.rows - 1, 0), bool)
    neighbours[size[axis] - 1 :: max(size[axis], 1)] = False
    in_place = Reading(evidence, order, neighbours, named)
    if (
        evidence.ids is None
        or not (in_place.neighbours & in_place.valid[:-1] & ~in_place.done[:-1] & ~in_place.joined).any()
    ):
        return in_place, None

    places = np.flatnonzero(in_place.valid)
    ids, row = in_place.arrange(evidence.ids)[places], places // size[axis]
    if not ((ids[1:] < ids[:-1]) & (row[1:] == row[:-1])).any():
        return in_place, None
    by_id = np.lexsort((ids, row))
    ids, places = ids[by_id], places[by_id]
    together = (ids[1:] == ids[:-1]) & (row[1:] == row[:-1])
    # The steps that have no successor where they lie, but may have one further on.
    apart = together & (np.diff(by_id) > 1) & ~np.append(in_place.joined, False)[places[:-1]]
    if not apart.any():
        return in_place, None
    gathered = Reading(evidence, places if order is None else order[places], together)
    if not (gathered.joined & apart).any():
        return in_place, None
    if gathered.flags_renew_ids and (evidence.flagged & ~evidence.done & evidence.valid).any():
        # Such a trajectory goes on under an id that nothing ties to its old one.
        if in_place.stranded.any():
            raise ShapeError(
                f"The steps of batch size {list(size)} are interleaved or shuffled, and the collector "
                f"changed {TRAJ_IDS} inside episodes, as it does while an agent is done.",
                fix=f"{_SHUFFLE_FIX}",
            )
        return in_place, None
    return in_place, gathered


def _refuse_shuffle(reading: Reading, gathered: bool, size: Shape, axis: int) -> None:
    if not (pairs := reading.shuffled(gathered)).any():
        return
    first, second = _steps_of(reading, int(pairs.argmax()), size)
    evidence, fixes = reading.evidence, [_SHUFFLE_FIX]
    if evidence.ids is None:
        fixes.append(f"If environments are interleaved, keep {TRAJ_IDS} in the batch.")
    if reading.observations_tell and not evidence.count_runs:
        fixes.append("If observations were edited, add a StepCounter and keep the collector's ids.")
    raise ShapeError(
        f"The steps of batch size {list(size)} look shuffled along axis {axis}: by {reading.witnesses}, "
        f"step {second} cannot follow step {first}.",
        fix="\n  ".join(fixes),
    )


def _two_readings(reading: Reading, pair: int, doubt: str, size: Shape) -> str:
    first, second = _steps_of(reading, pair, size)
    return f"Steps {first} and {second} of batch size {list(size)} have two readings: {doubt}"


def _steps_of(reading: Reading, pair: int, size: Shape) -> list[list[int]]:
    """The batch indices of the two steps of a pair."""
    return [[int(i) for i in np.unravel_index(reading.step(place), size)] for place in (pair, pair + 1)]
