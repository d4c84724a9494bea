"""Chooses among the candidate orders of a batch: the axis of time, and whether to gather steps by id.

TorchRL's order is the baseline. We depart from it only where the batch shows that it is wrong.
"""

import math
import warnings

import numpy as np

from ..errors import ShapeError, ShapeWarning
from ..shapes import Shape
from .ambiguities import BLANK
from .candidate import Candidate
from .step_info import TRAJ_IDS, StepInfo

_SHUFFLE_FIX = "Estimate values and call to_sequences on the batch as collected, and shuffle afterwards."


def choose_order(
    info: StepInfo, time_dim: int | None, named: int | None, *, warn: bool, with_follows: bool
) -> tuple[int, Candidate, Candidate]:
    """The axis of time, the steps as they lie along it, and the order that we take: that one, or by id."""
    declared = _declared_axis(info.size, time_dim, named)
    axis, in_place, chosen = _choose_axis(info, declared, named)
    _refuse_shuffle(chosen, chosen is not in_place, axis)
    if not warn:
        return axis, in_place, chosen
    if found := chosen.ambiguity():
        _warn_of_pair(chosen, *found)
    elif declared is None:
        _warn_of_axis(chosen, axis)
    if with_follows and (pairs := in_place.carries_from_blank).any():  # only a recurrent state runs there
        _warn_of_pair(in_place, int(pairs.argmax()), BLANK)
    return axis, in_place, chosen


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


def _choose_axis(info: StepInfo, declared: int | None, named: int | None) -> tuple[int, Candidate, Candidate]:
    """The declared or last axis, unless steps follow each other along another and not along that one."""
    size = info.size or (1,)
    usual = len(size) - 1 if declared is None else declared
    first = _gathered(in_place := _along(info, usual, named is not None), usual)
    default = usual, in_place, first
    # Pieces of one episode in several rows can be gathered across them, which says nothing for that axis.
    is_unbroken = (in_place if declared is None else first).is_unbroken
    is_settled = first.is_confirmed and is_unbroken
    if is_settled or not first.has_any_info or (named is not None and size[usual] == 1):
        return default
    for axis in reversed(range(len(size))):
        if axis == usual or size[axis] < 2:
            continue
        other = _gathered(in_place := _along(info, axis), axis)
        is_sound = other.is_beyond_chance and not other.shuffled(other is not in_place).any()
        has_sequence = other.is_confirmed and other.joined.any()
        if not (has_sequence and is_sound and (other.is_unbroken or not first.is_confirmed)):
            continue
        if first.keeps_ids and (not other.keeps_ids or (first.is_confirmed and other is not in_place)):
            continue  # ids last along the usual axis, and along this one at most once they are gathered
        if is_unbroken and first.open.any() and not other.knows_successors:
            continue  # slices that were drawn twice, or that all end as done, look the same across rows
        if declared is None:
            return axis, in_place, other
        claim = f"time_dim gives axis {declared}" if named is None else f'axis {declared} is named "time"'
        fix = f"Pass time_dim={axis}, or leave it out" if named is None else "Correct batch.names"
        raise ShapeError(
            f"In batch size {list(size)}, {claim}, but by {other.entries} time runs along axis {axis}.",
            fix=f"{fix}.",
        )
    return default


def _along(info: StepInfo, axis: int, named: bool = False) -> Candidate:
    """The steps as they lie along `axis`."""
    size, order = info.size or (1,), None
    if math.prod(size[axis + 1 :]) > 1:
        order = np.moveaxis(np.arange(info.rows).reshape(size), axis, -1).reshape(-1)
    neighbours = np.ones(max(info.rows - 1, 0), bool)
    neighbours[size[axis] - 1 :: max(size[axis], 1)] = False
    return Candidate(info, order, neighbours, named)


def _gathered(in_place: Candidate, axis: int) -> Candidate:
    """Each row's steps sorted by id, if that joins steps that lie apart. Otherwise `in_place`."""
    info, stops = in_place.info, in_place.neighbours & ~in_place.joined
    if info.ids is None or not (stops & in_place.valid[:-1] & ~in_place.done[:-1]).any():
        return in_place
    places = np.flatnonzero(in_place.valid)
    ids, row = in_place.arrange(info.ids)[places], places // info.size[axis]
    if not ((ids[1:] < ids[:-1]) & (row[1:] == row[:-1])).any():
        return in_place
    by_id = np.lexsort((ids, row))
    ids, places = ids[by_id], places[by_id]
    together = (ids[1:] == ids[:-1]) & (row[1:] == row[:-1])
    # The steps that have no successor where they lie, but may have one further on.
    apart = together & (np.diff(by_id) > 1) & ~np.append(in_place.joined, False)[places[:-1]]
    if not apart.any():
        return in_place
    gathered = Candidate(info, places if in_place.order is None else in_place.order[places], together)
    if not (gathered.joined & apart).any():
        return in_place
    if not gathered.flags_renew_ids or not (info.flagged & ~info.done & info.valid).any():
        return gathered
    # A trajectory continues under an id that nothing ties to its old one.
    if in_place.isolated.any():
        raise ShapeError(
            f"The steps of batch size {list(info.size)} are interleaved or shuffled, and the collector "
            f"changed {TRAJ_IDS} inside episodes, as it does while an agent is done.",
            fix=_SHUFFLE_FIX,
        )
    return in_place


def _refuse_shuffle(chosen: Candidate, is_gathered: bool, axis: int) -> None:
    if not (pairs := chosen.shuffled(is_gathered)).any():
        return
    first, second = chosen.steps_of(int(pairs.argmax()))
    info, fixes = chosen.info, [_SHUFFLE_FIX]
    if info.ids is None:
        fixes.append(f"If environments are interleaved, keep {TRAJ_IDS} in the batch.")
    if chosen.observations_tell and not info.count_runs:
        fixes.append("If observations were edited, add a StepCounter and keep the collector's ids.")
    raise ShapeError(
        f"The steps of batch size {list(info.size)} look shuffled along axis {axis}: by {chosen.entries}, "
        f"step {second} cannot follow step {first}.",
        fix="\n  ".join(fixes),
    )


def _warn_of_pair(candidate: Candidate, pair: int, ambiguity: str) -> None:
    (first, second), size = candidate.steps_of(pair), list(candidate.info.size)
    message = f"Steps {first} and {second} of batch size {size} have two readings: {ambiguity}"
    warnings.warn(message, ShapeWarning, stacklevel=2)


def _warn_of_axis(chosen: Candidate, axis: int) -> None:
    """Warn if ids last along another axis, unless we take TorchRL's and they last along that too.

    The pieces that `split_trajs` makes of one episode lead into each other, and so may steps drawn twice.
    """
    info, is_torchrls = chosen.info, axis == len(chosen.info.size) - 1
    if info.ids is None or (is_torchrls and chosen.keeps_ids) or not chosen.joined.any():
        return
    for at in range(len(info.size)):
        if at != axis and ((other := _along(info, at)).linked & other.open & ~other.ids_differ).any():
            message = (
                f"The axes of batch size {list(info.size)} have two readings: steps may follow each other "
                f"along axis {axis}, which we take, but ids last along axis {at}."
            )
            return warnings.warn(f'{message} Name the dim of time "time".', ShapeWarning, stacklevel=2)
