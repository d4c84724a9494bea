"""One reading of a batch: its steps in a given order, and what the evidence says of each two neighbours.

docs/sequences.md states the rule. Pair `i` is the steps at places `i` and `i + 1` of the order.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from . import doubts
from .evidence import Array, Evidence, is_among

_MIXER = 0x2545F4914F6CDD1D


class Reading:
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

    def __init__(
        self, evidence: Evidence, order: Array | None, neighbours: Array, named: bool = False
    ) -> None:
        self.evidence, self.order, self.neighbours = evidence, order, neighbours
        self._never = np.zeros_like(neighbours)
        self.valid, self.done = self.arrange(evidence.valid), self.arrange(evidence.done)
        self.real = neighbours & self.valid[:-1] & self.valid[1:]
        self.open = self.real & ~self.done[:-1]

        same_id, new_id = self._ids()
        counts_on, count_jumps = self._counts()
        leads_on, differs = self._observations()
        restarts = self._never if evidence.is_init is None else self.arrange(evidence.is_init)[1:]
        # Users also set "is_init" inside an episode, to cut a recurrent network's gradient.
        restarts = restarts & ~counts_on & ~(same_id & leads_on)

        by_bookkeeping = new_id | count_jumps | restarts
        only_id = self.open & leads_on & new_id & ~count_jumps & ~restarts
        proven = same_id & counts_on
        if (self.open & leads_on & by_bookkeeping).any() and evidence.observations_are_unique:
            proven |= leads_on
        elif only_id.any():
            # Dropped flags explain ids that change at every step, or in rows that were not flattened.
            proven |= only_id & (_beside(only_id) | (counts_on & (not neighbours.all())))

        self.broken = neighbours & (by_bookkeeping | differs) & ~proven
        self.linked = neighbours & (same_id | counts_on | leads_on) & ~self.broken
        # One trajectory along a dim named "time" is what a collector gives, and that has no gaps.
        collected = same_id & named
        self.cut = self.broken & (by_bookkeeping | ~collected)
        self.joined = self.open & ~self.cut

        self.ids_differ = self._never if evidence.ids is None else ~same_id
        self._observation_only = differs & ~by_bookkeeping & ~(proven & named)
        # In a flat batch, a count alone often goes on by chance where two rows meet.
        by_count = self.open & counts_on & ~restarts & (not self.observations_tell and not neighbours.all())
        self._id_only = new_id & (self.joined | (only_id & (counts_on | (not neighbours.all()))) | by_count)
        self._collected, self._leads_on, self._restarts = collected, leads_on, restarts

    def arrange(self, fact: Array) -> Array:
        return fact if self.order is None else fact[self.order]

    def step(self, place: int) -> int:
        """The flat index of the step at a place of the order."""
        return place if self.order is None else int(self.order[place])

    def _ids(self) -> tuple[Array, Array]:
        """Whether the ids are equal, and whether they show another trajectory."""
        if self.evidence.ids is None:
            return self._never, self._never
        ids, flagged = self.arrange(self.evidence.ids), self.arrange(self.evidence.flagged)[:-1]
        same = ids[1:] == ids[:-1]
        # After any flag the collector issues a higher id. Ids that outlast a flag are not the collector's.
        self.flags_renew_ids = not (same & flagged & self.open).any()
        return same, ~same & ~(flagged & (ids[1:] > ids[:-1]) & self.flags_renew_ids)

    def _counts(self) -> tuple[Array, Array]:
        """Whether the count goes on, and whether it jumps."""
        evidence = self.evidence
        if evidence.count is None or not evidence.count_runs:
            return self._never, self._never
        count = self.arrange(evidence.count)
        goes_on = count[1:] == count[:-1] + 1
        if evidence.next_count is not None:  # Under frame skipping a step counts more than one.
            goes_on |= count[1:] == self.arrange(evidence.next_count)[:-1]
        # An agent that is reset on its own starts its count again.
        is_reset = self.arrange(evidence.flagged)[:-1] & (count[1:] == 0) & evidence.counts_agents
        return goes_on, ~goes_on & ~is_reset

    def _observations(self) -> tuple[Array, Array]:
        """Whether the next observations lead on to the following step's, and whether they differ."""
        equal = unequal = self._never
        for entry in self.evidence.observations:
            found = entry.compare(self.order, self.neighbours & ~self.done[:-1])
            equal, unequal = equal | found[0], unequal | found[1]
        equal = equal & ~unequal
        self._static_change = self._never
        self.observations_tell = bool(self.evidence.observations) and self.evidence.observations_move
        if not self.observations_tell:
            self._static_change = unequal & (equal & self.open).any()
        elif not (equal & self.open).any():
            self.observations_tell = self.evidence.observations_recur
        return (equal, unequal) if self.observations_tell else (self._never, self._never)

    @cached_property
    def _starts(self) -> Array:
        """The steps that are marked as the first of an episode or slice."""
        evidence, starts = self.evidence, np.zeros(self.evidence.rows, bool)
        if evidence.is_init is not None:
            starts |= evidence.is_init
        if evidence.count_runs:
            starts |= evidence.count == 0
        return self.arrange(starts)

    @cached_property
    def _ends_without_start(self) -> Array:
        """Pairs where an episode ends and none begins. A slice or a collector's batch ends as truncated."""
        ends = self.real & self.done[:-1] & ~self.arrange(self.evidence.truncated)[:-1]
        return ends & ~self._starts[1:]

    @property
    def knows_successors(self) -> bool:
        return self.evidence.count_runs or self.observations_tell

    @property
    def has_witness(self) -> bool:
        """Whether any entry could link two steps."""
        return self.evidence.ids is not None or self.knows_successors

    @property
    def has_any_evidence(self) -> bool:
        return self.has_witness or self.evidence.is_init is not None

    @property
    def _has_only_is_init(self) -> bool:
        return self.evidence.is_init is not None and not self.has_witness

    @property
    def witnesses(self) -> str:
        """The entries that this reading goes by, for a message."""
        found = {
            '("collector", "traj_ids")': self.evidence.ids is not None,
            '"step_count"': self.evidence.count_runs,
            '"is_init"': self.evidence.is_init is not None,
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
        return self.evidence.ids is not None and bool((self.open & ~self.ids_differ).any())

    @property
    def is_unbroken(self) -> bool:
        """Whether nothing speaks against this order."""
        unsound = self._has_only_is_init and self._ends_without_start.any()
        return not unsound and not (self.broken & self.open).any()

    @property
    def carries_state(self) -> Array:
        """The pairs across which a recurrent network keeps its state."""
        before, after, done = self.valid[:-1], self.valid[1:], self.done[:-1]
        # A done flag may mark a lost life, or the end of a collector's batch, while the episode goes on.
        is_same_episode = self.linked & self.knows_successors & ~self._starts[1:] & ~self.ids_differ
        at_padding = self.linked | (~before & (~after | (not self.has_witness)))
        goes_on = np.where(self.real, ~self.cut, self.neighbours & at_padding)
        return goes_on & (~done | is_same_episode | ~(before | after))

    @property
    def carries_from_blank(self) -> Array:
        """The pairs across which a state runs into a real step, on no evidence but zeros."""
        pairs = self.linked & ~self.valid[:-1] & self.valid[1:]
        if self.evidence.is_init is not None:  # there the network restarts by itself
            pairs &= ~self.arrange(self.evidence.is_init)[1:]
        if not pairs.any():  # spares the hashes
            return pairs
        return pairs & self.carries_state & self.arrange(self.evidence.blank)[:-1]

    @property
    def is_beyond_chance(self) -> bool:
        """Whether the steps that follow each other here are more than lucky neighbours."""
        if self.evidence.ids is not None:
            return bool((self.linked & self.open & ~self.ids_differ).any()) or self._are_unique
        return not self.stranded.any() or self._are_unique

    @property
    def _are_unique(self) -> bool:
        return self.observations_tell and self.evidence.observations_are_unique

    @cached_property
    def stranded(self) -> Array:
        """Pairs whose first step belongs to neither neighbour. A row or a slice has two steps or more."""
        breaks = self.broken & self.open
        if not breaks.any():
            return breaks
        return breaks & np.concatenate([[True], (breaks | ~self.neighbours)[:-1]])

    def shuffled(self, gathered: bool) -> Array:
        """The pairs that show a shuffle. `gathered`: the order was made by sorting the ids."""
        if self.knows_successors:
            return self.stranded & self._has_successor()[:-1] if self.stranded.any() else self.stranded
        if gathered:  # Under one id, an episode can neither go on past its end nor begin half way.
            return self.real & (self.done[:-1] ^ self._starts[1:])
        if self._has_only_is_init and (self._restarts & self.open).any():
            return self._ends_without_start
        return self._never

    def _has_successor(self) -> Array:
        """Whether the step that follows each step is anywhere in the batch."""
        evidence = self.evidence
        parts: list[tuple[Array, Array]] = []
        if evidence.ids is not None and not (evidence.flagged & ~evidence.done & evidence.valid).any():
            parts.append((evidence.ids, evidence.ids))
        if evidence.count is not None and evidence.count_runs:
            parts.append(
                (evidence.count, evidence.count + 1 if evidence.next_count is None else evidence.next_count)
            )
        if self.observations_tell and len(parts) < 2:
            parts.append(evidence.hashes)
        keys = np.zeros((2, evidence.rows), np.int64)
        for part in parts:
            codes = np.unique(np.concatenate(part), return_inverse=True)[1]
            keys = keys * _MIXER + codes.reshape(2, -1)
        return self.arrange(is_among(keys[1], keys[0][evidence.valid]))

    def doubt(self) -> tuple[int, str] | None:
        """The first pair that has two honest readings, and what to tell the user about it."""
        stalls = self.evidence.count is not None and not self.evidence.count_runs
        unconfirmed = self.joined & ~self._leads_on & ~self._collected
        # Observations that never lead on to a neighbour lie further ahead, or were all edited.
        is_telling = self.cut | (self._leads_on & self.open).any()
        for pairs, text in (
            (self._observation_only & self.open & is_telling, doubts.EDITED),
            (self._id_only, doubts.FLAGS_DROPPED),
            (unconfirmed & stalls, doubts.COUNT_STALLS),
            (unconfirmed & self._static_change, doubts.PLACEHOLDERS),
        ):
            if pairs.any():
                at = int(pairs.argmax())
                return at, doubts.describe(text, bool(self.joined[at]))
        return None


def _beside(pairs: Array) -> Array:
    """Whether the pair before or after each pair is True."""
    padded = np.pad(pairs, 1)
    return padded[:-2] | padded[2:]
