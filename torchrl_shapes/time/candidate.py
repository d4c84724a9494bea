"""A candidate order of a batch's steps, and what the entries say of each two neighbours in it.

We join what TorchRL joins, and cut where an entry shows a break and no other proves it false. Where both are
honest readings, we warn. Pair `i` is the steps at places `i` and `i + 1` of the order.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from . import ambiguities
from .step_info import Array, StepInfo, is_among

_MIXER = 0x2545F4914F6CDD1D


class Candidate:
    """The steps of a batch, read in one order.

    Args:
        order: flat indices into the batch, or None for row-major order.
        neighbours: bool `[pairs]`, False where a row ends.
        named: the order runs along a dim named "time".

    Attributes:
        open: the pairs that TorchRL joins: real neighbours, of which the first is not done.
        broken: neighbours that an entry parts and nothing proves to belong together.
        linked: neighbours that an entry shows to belong together, and that are not broken.
        cut: the broken pairs that we part.
        joined: the open pairs that are not cut.
    """

    def __init__(self, info: StepInfo, order: Array | None, neighbours: Array, named: bool = False) -> None:
        self.info, self.order, self.neighbours = info, order, neighbours
        self._never = np.zeros_like(neighbours)
        self.valid, self.done = self.arrange(info.valid), self.arrange(info.done)
        self.real = neighbours & self.valid[:-1] & self.valid[1:]
        self.open = self.real & ~self.done[:-1]

        same_id, new_id = self._ids()
        count_continues, count_jumps = self._counts()
        matches, differs = self._observations()
        restarts = self._never if info.is_init is None else self.arrange(info.is_init)[1:]
        # Users also set "is_init" inside an episode, to cut a recurrent network's gradient.
        restarts = restarts & ~count_continues & ~(same_id & matches)

        by_bookkeeping, has_rows = new_id | count_jumps | restarts, not neighbours.all()
        only_id = self.open & matches & new_id & ~count_jumps & ~restarts
        # A skipped step repeats the count and "is_init". So, far more rarely, do two slices that overlap.
        self._repeats = self.open & (count_jumps | restarts) & self._stands_still() & ~(new_id | differs)
        proven = same_id & (count_continues | self._repeats)
        if (self.open & matches & by_bookkeeping).any() and info.observations_are_unique:
            proven |= matches  # it cannot be chance, as it can among few states
        elif only_id.any():
            # Dropped flags explain ids that change at every step, or in rows that were not flattened.
            ends_slice = neighbours & (self.done & self.arrange(info.truncated))[:-1]
            proven |= only_id & (_beside(only_id, ~ends_slice) | (count_continues & has_rows))

        self.broken = neighbours & (by_bookkeeping | differs) & ~proven
        self.linked = neighbours & (same_id | count_continues | matches) & ~self.broken
        # One trajectory along a dim named "time" is what a collector gives, and that has no gaps.
        collected = same_id & named
        self.cut = self.broken & (by_bookkeeping | ~collected)
        self.joined = self.open & ~self.cut

        self.ids_differ = self._never if info.ids is None else ~same_id
        self._observation_only = differs & ~by_bookkeeping & ~(proven & named)
        # In a flat batch, a count alone often continues by chance where two rows meet.
        by_count = self.open & count_continues & (has_rows and not self.observations_tell)
        self._id_only = new_id & (self.joined | (only_id & (count_continues | has_rows)) | by_count)
        self._collected, self._matches, self._restarts = collected, matches, restarts

    def arrange(self, fact: Array) -> Array:
        return fact if self.order is None else fact[self.order]

    def in_batch(self, fact: Array) -> Array:
        """The inverse of `arrange`, with False for the steps that the order leaves out."""
        if self.order is None:
            return fact[: self.info.rows]
        found = np.zeros(self.info.rows, bool)
        found[self.order] = fact[: len(self.order)]
        return found

    def steps_of(self, pair: int) -> list[list[int]]:
        """The batch indices of the two steps of a pair, for a message."""
        steps = self.arrange(np.arange(self.info.rows))[pair : pair + 2]
        return np.transpose(np.unravel_index(steps, self.info.size)).tolist()

    def _ids(self) -> tuple[Array, Array]:
        """Whether the ids are equal, and whether they show another trajectory."""
        if self.info.ids is None:
            return self._never, self._never
        ids, flagged = self.arrange(self.info.ids), self.arrange(self.info.flagged)[:-1]
        same = ids[1:] == ids[:-1]
        # After any flag the collector issues a higher id. Ids that outlast a flag are not the collector's.
        self.flags_renew_ids = not (same & flagged & self.open).any()
        return same, ~same & ~(flagged & (ids[1:] > ids[:-1]) & self.flags_renew_ids)

    def _counts(self) -> tuple[Array, Array]:
        """Whether the count continues, and whether it jumps."""
        info = self.info
        if info.count is None or not info.count_runs:
            return self._never, self._never
        count = self.arrange(info.count)
        continues = count[1:] == count[:-1] + 1
        if info.next_count is not None:  # Under frame skipping a step counts more than one.
            continues |= count[1:] == self.arrange(info.next_count)[:-1]
        # An agent that is reset on its own starts its count again.
        is_reset = self.arrange(info.flagged)[:-1] & (count[1:] == 0) & info.counts_agents
        return continues, ~continues & ~is_reset

    def _stands_still(self) -> Array:
        """Whether the count is as the first step left it, and "is_init" is not newly set."""
        info, still = self.info, ~self._never
        if info.count is not None:
            left = info.count if info.next_count is None else info.next_count
            still &= self.arrange(left)[:-1] == self.arrange(info.count)[1:]
        if info.is_init is not None:
            still &= self.arrange(info.is_init)[:-1] >= self.arrange(info.is_init)[1:]
        return still

    def _observations(self) -> tuple[Array, Array]:
        """Whether the next observations match the following step's, and whether they differ."""
        equal = unequal = self._never
        for entry in self.info.observations:
            found = entry.compare(self.order, self.neighbours & ~self.done[:-1])
            equal, unequal = equal | found[0], unequal | found[1]
        equal = equal & ~unequal
        self._static_change = self._never
        self.observations_tell = bool(self.info.observations) and self.info.observations_move
        if not self.observations_tell:
            self._static_change = unequal & (equal & self.open).any()
        elif not (equal & self.open).any():
            self.observations_tell = self.info.observations_recur
        return (equal, unequal) if self.observations_tell else (self._never, self._never)

    @cached_property
    def _starts(self) -> Array:
        """The steps that are marked as the first of an episode or slice."""
        info, starts = self.info, np.zeros(self.info.rows, bool)
        if info.is_init is not None:
            starts |= info.is_init
        if info.count_runs:
            starts |= info.count == 0
        return self.arrange(starts)

    @cached_property
    def _ends_without_start(self) -> Array:
        """Pairs where an episode ends and none begins. A slice or a collector's batch ends as truncated."""
        ends = self.real & self.done[:-1] & ~self.arrange(self.info.truncated)[:-1]
        return ends & ~self._starts[1:]

    @property
    def knows_successors(self) -> bool:
        return self.info.count_runs or self.observations_tell

    @property
    def can_link(self) -> bool:
        """Whether any entry could link two steps."""
        return self.info.ids is not None or self.knows_successors

    @property
    def has_any_info(self) -> bool:
        return self.can_link or self.info.is_init is not None

    @property
    def _has_only_is_init(self) -> bool:
        return self.info.is_init is not None and not self.can_link

    @property
    def entries(self) -> str:
        """The entries that this order goes by, for a message."""
        found = {
            '("collector", "traj_ids")': self.info.ids is not None,
            '"step_count"': self.info.count_runs,
            '"is_init"': self.info.is_init is not None,
            'the observations against those in "next"': self.observations_tell,
        }
        return ", ".join(name for name, is_there in found.items() if is_there)

    @property
    def is_confirmed(self) -> bool:
        """Whether any step is seen to follow its neighbour."""
        if self._has_only_is_init:
            return bool((self.real & self.done[:-1] & self._starts[1:]).any())
        return bool((self.linked & self.open).any())

    @property
    def keeps_ids(self) -> bool:
        """Whether any two steps that TorchRL would join have one id."""
        return self.info.ids is not None and bool((self.open & ~self.ids_differ).any())

    @property
    def is_unbroken(self) -> bool:
        """Whether nothing speaks against this order."""
        unsound = self._has_only_is_init and self._ends_without_start.any()
        return not unsound and not (self.cut & self.open).any()

    @property
    def carries_state(self) -> Array:
        """The pairs across which a recurrent network keeps its state."""
        before, after, done = self.valid[:-1], self.valid[1:], self.done[:-1]
        # A done flag may mark a lost life, or the end of a collector's batch, while the episode goes on.
        is_same_episode = self.linked & self.knows_successors & ~self._starts[1:] & ~self.ids_differ
        at_padding = self.linked | (~before & (~after | (not self.can_link)))
        continues = np.where(self.real, ~self.cut, self.neighbours & at_padding)
        return continues & (~done | is_same_episode | ~(before | after))

    @property
    def carries_from_blank(self) -> Array:
        """The pairs across which a state runs into a real step, on nothing but zeros."""
        pairs = self.linked & ~self.valid[:-1] & self.valid[1:]
        if self.info.is_init is not None:  # there the network restarts by itself
            pairs &= ~self.arrange(self.info.is_init)[1:]
        if not pairs.any():  # spares the hashes
            return pairs
        return pairs & self.carries_state & self.arrange(self.info.blank)[:-1]

    @property
    def is_beyond_chance(self) -> bool:
        """Whether the steps that follow each other here are more than lucky neighbours."""
        if self.info.ids is not None:
            return bool((self.linked & self.open & ~self.ids_differ).any()) or self._are_unique
        return not self.isolated.any() or self._are_unique

    @property
    def _are_unique(self) -> bool:
        return self.observations_tell and self.info.observations_are_unique

    @cached_property
    def isolated(self) -> Array:
        """Pairs whose first step belongs to neither neighbour. A row or a slice has two steps or more."""
        breaks = self.broken & self.open
        if not breaks.any():
            return breaks
        return breaks & np.concatenate([[True], (breaks | ~self.neighbours)[:-1]])

    def shuffled(self, gathered: bool) -> Array:
        """The pairs that show a shuffle. `gathered`: the order was made by sorting the ids."""
        if self.knows_successors:
            return self.isolated & self._has_successor()[:-1] if self.isolated.any() else self.isolated
        if gathered:  # Under one id, an episode can neither go on past its end nor begin half way.
            return self.real & (self.done[:-1] ^ self._starts[1:])
        if self._has_only_is_init and (self._restarts & self.open).any():
            return self._ends_without_start
        return self._never

    def _has_successor(self) -> Array:
        """Whether the step that follows each step is anywhere in the batch."""
        info = self.info
        parts: list[tuple[Array, Array]] = []
        if info.ids is not None and not (info.flagged & ~info.done & info.valid).any():
            parts.append((info.ids, info.ids))
        if info.count is not None and info.count_runs:
            parts.append((info.count, info.count + 1 if info.next_count is None else info.next_count))
        if self.observations_tell and len(parts) < 2:
            parts.append(info.hashes)
        keys = np.zeros((2, info.rows), np.int64)
        for part in parts:
            codes = np.unique(np.concatenate(part), return_inverse=True)[1]
            keys = keys * _MIXER + codes.reshape(2, -1)
        return self.arrange(is_among(keys[1], keys[0][info.valid]))

    def ambiguity(self) -> tuple[int, str] | None:
        """The first pair that has two honest readings, and what to tell the user about it."""
        stalls = self._repeats | (self.joined & (self.info.count is not None and not self.info.count_runs))
        unconfirmed = self.open & ~(self.joined & (self._matches | self._collected))
        # Observations that never match a neighbour's lie further ahead, or were all edited.
        is_telling = self.cut | (self._matches & self.open).any()
        for pairs, text in (
            (self._observation_only & self.open & is_telling, ambiguities.EDITED),
            (self._id_only, ambiguities.FLAGS_DROPPED),
            (unconfirmed & stalls, ambiguities.COUNT_STALLS),
            (unconfirmed & self.joined & self._static_change, ambiguities.PLACEHOLDERS),
        ):
            if pairs.any():
                at = int(pairs.argmax())
                return at, ambiguities.describe(text, bool(self.joined[at]))
        return None


def _beside(pairs: Array, among: Array) -> Array:
    """Whether the pair before or after each pair is True, passing over those that are not `among`."""
    padded, found = np.pad(pairs[among], 1), np.zeros_like(pairs)
    found[among] = padded[:-2] | padded[2:]
    return found
