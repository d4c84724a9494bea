"""What the entries of a batch say about each of its steps.

Facts with one number a step are NumPy arrays `[rows]`, in row-major order. From another
device, they come in one copy, with a digest in place of each observation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict.utils import NestedKey
from torch import Tensor

from .._tensors import PADDING, as_tensor, is_group, lookup, rows_differ, rows_with, to_device, to_host
from ..shapes import Shape, squeezed

TRAJ_IDS = ("collector", "traj_ids")
DONE = ("next", "done")
# Where `to_sequences` took each step from. Every step holds it, so it survives shuffling and replay buffers.
SOURCE = ("collector", "source")

Array = NDArray[Any]

FLAG_NAMES = ("done", "terminated", "truncated")
OBSERVATION_NAMES = {"observation", "obs", "pixels"}
_CHUNK = 1 << 19  # Elements handled at once, which bounds the memory that images take.


class Carried(NamedTuple):
    """An entry that TorchRL copies from a step's "next" into the following step."""

    now: Tensor  # [rows, agents, features]
    after: Tensor  # the same, from "next"
    ended: Tensor | None  # bool [rows, agents]: the agent is done, and may be reset on its own

    def compare(self, order: Array | None, wanted: Array) -> tuple[Array, Array]:
        """For each step of `order` but the last: whether its `after` is the following `now`, and whether not.

        For the `wanted` pairs, both are False where that cannot be told: for agents that are done, and for
        NaN, which marks a value that was not stored.
        """
        unequal = np.empty(len(wanted), bool)
        for part in _chunks(len(wanted), self.now):
            a, b = part, slice(part.start + 1, part.stop + 1)
            after, now = (
                (self.after[a], self.now[b]) if order is None else (self.after[order[a]], self.now[order[b]])
            )
            unequal[part] = rows_differ(after, now).numpy()
        equal, suspects = ~unequal, np.flatnonzero(unequal & wanted)
        for part in _chunks(len(suspects), self.now):
            pairs = suspects[part]
            first, second = (pairs, pairs + 1) if order is None else (order[pairs], order[pairs + 1])
            after = self.after[first]
            known = after == after
            known = known if self.ended is None else known & ~self.ended[first].unsqueeze(-1)
            unequal[pairs] = rows_with(known & (after != self.now[second])).numpy()
            equal[pairs] = rows_with(known).numpy() & ~unequal[pairs]
        return equal, unequal

    def digests(self) -> tuple[Tensor, ...]:
        """`now` and `after` as three numbers an agent, `ended`, and whether any is only partly NaN."""
        weights = to_device(_weights(np.random.default_rng(0), _bits(self.now[0, 0])), self.now.device)

        def digest(table: Tensor) -> Tensor:
            total = torch.cat([(_bits(table[part]) * weights).sum(-1) for part in _chunks(len(table), table)])
            # In three pieces that float32 holds exactly, so that NaN can be kept.
            return torch.stack([total >> shift & 0x1FFFFF for shift in (1, 22, 43)], -1).float()

        now, after = digest(self.now), digest(self.after)
        is_nan = self.after.isnan()
        some, every = is_nan.any(-1, keepdim=True), is_nan.all(-1, keepdim=True)
        ended = torch.zeros_like(some[..., 0]) if self.ended is None else self.ended
        return now, after.masked_fill(every, math.nan), ended, (some & ~every).any()


class StepInfo:
    """The facts about each step of `data`: a TensorDict or plain dicts with leading dims `size`.

    Attributes:
        valid: the step is not padding.
        done: the episode ends here, for every agent.
        flagged: some flag is set, for some agent. TorchRL's collector then issues a new id.
        ids, count, is_init: the entries, or None.
    """

    def __init__(
        self,
        data: Any,
        size: Shape,
        traj_key: NestedKey = TRAJ_IDS,
        done_key: NestedKey = DONE,
    ) -> None:
        self._data, self.size, self._ndim, self.rows = data, size, len(size), math.prod(size)
        # MultiStep's next entries lie several steps ahead.
        is_one_step = lookup(data, "steps_to_next_obs") is None
        named = [("next", *key) for key in _keys(lookup(data, "next")) if key[-1] in FLAG_NAMES]
        keys = [*named, done_key, traj_key, PADDING, "is_init", "step_count", ("next", "step_count")]
        facts = {key: self._tensor(key) for key in keys}
        self._facts, self.observations = _fetched(facts, list(self._observations()) if is_one_step else [])
        flags = {key[1:]: columns for key in named if (columns := self._columns(key)) is not None}
        never = np.zeros(self.rows, bool)
        self.flagged = np.logical_or.reduce([never, *(_some(flag) for flag in flags.values())])
        ends = {key: _every(flag) for key, flag in flags.items()}
        self.truncated = ends.get(("truncated",), never)
        groups = [flag for key, flag in ends.items() if key[-1] == "done"]
        fallback = (
            np.logical_and.reduce(groups) if groups else ends.get(("terminated",), never) | self.truncated
        )
        self.done: Array = ends.get(("done",), fallback)
        if done_key != DONE and (own := self._columns(done_key)) is not None:
            self.done = _every(own) | ends.get(("done",), never)

        mask, is_init = self._columns(PADDING), self._columns("is_init")
        self.valid = ~never if mask is None else _some(mask)
        self.is_init = None if is_init is None else _every(is_init)
        self.ids = self._first_column(traj_key)
        counts = self._columns("step_count")
        self.count = None if counts is None else counts[:, 0]
        self.counts_agents = counts is not None and counts.shape[1] > 1
        self.next_count = self._first_column(("next", "step_count")) if is_one_step else None

    @cached_property
    def count_runs(self) -> bool:
        """Whether "step_count" counts these steps. One that never goes up says nothing of their order."""
        if self.count is None or not len(count := self.count[self.valid]) or count.min() == count.max():
            return False
        return self.next_count is not None or bool(np.isin(count + 1, count).any())

    @cached_property
    def observations_move(self) -> bool:
        """Whether "next" holds anything but a copy of each step's own observation."""
        return not all(entry.now.equal(entry.after) for entry in self.observations)

    @cached_property
    def observations_recur(self) -> bool:
        """Whether a next observation is ever another step's. After augmentation, none is."""
        now, after = self.hashes
        return bool(is_among(after[self.valid & (after != now)], now[self.valid]).any())

    @cached_property
    def observations_are_unique(self) -> bool:
        """Whether no next observation occurs twice, so that a match cannot be chance."""
        after = np.sort(self.hashes[1][self.valid & ~self.done])
        return bool((after[1:] != after[:-1]).all())

    @cached_property
    def blank(self) -> Array:
        """The steps whose id, counts and observations are all 0, as in padding."""
        facts = self.ids, self.count, self.next_count, *self.hashes
        return np.all([fact == 0 for fact in facts if fact is not None], 0)

    @cached_property
    def hashes(self) -> tuple[Array, Array]:
        """A hash of each step's observations, and of its next ones."""
        totals, generator = np.zeros((2, self.rows), np.int64), np.random.default_rng(0)
        for entry in self.observations:
            weights = _weights(generator, _bits(entry.now[0].flatten()))
            for total, table in zip(totals, entry[:2], strict=True):
                for part in _chunks(self.rows, table):
                    total[part] += (_bits(table[part].flatten(1)) @ weights).numpy()
        return totals[0], totals[1]

    def _observations(self) -> Iterator[Carried]:
        for key in _keys(self._data):
            if not OBSERVATION_NAMES.intersection(key):
                continue
            now, after = self._tensor(key), self._tensor(("next", *key))
            if now is None or after is None or now.numel() != after.numel():
                continue
            ended = self._agents_done(key, squeezed(now.shape[self._ndim :]))
            shape = self.rows, 1 if ended is None else ended.shape[1], -1
            yield Carried(now.reshape(shape), after.to(now).reshape(shape), ended)

    def _agents_done(self, key: tuple[str, ...], rest: Shape) -> Tensor | None:
        """The done flags `[rows, agents]` nearest to the entry `key`, unless they are the whole team's."""
        for depth in reversed(range(len(key))):
            if (done := self._tensor(("next", *key[:depth], "done"))) is not None:
                agents = squeezed(done.shape[self._ndim :])
                fits = (depth or agents) and rest[: len(agents)] == agents
                return done.reshape(self.rows, -1).bool() if fits else None
        return None

    def _tensor(self, key: NestedKey) -> Tensor | None:
        entry = lookup(self._data, key)
        entry = as_tensor(entry) if isinstance(entry, np.ndarray) else entry
        is_usable = isinstance(entry, Tensor) and not entry.is_nested and entry.numel()
        return entry.detach() if is_usable else None

    def _columns(self, key: NestedKey) -> Array | None:
        if (entry := self._facts.get(key)) is None:
            return None
        entry = entry.float() if entry.dtype == torch.bfloat16 else entry
        return entry.numpy().reshape(self.rows, -1)

    def _first_column(self, key: NestedKey) -> Array | None:
        columns = self._columns(key)
        return None if columns is None else columns[:, 0]


def _fetched(
    entries: dict[Any, Tensor | None], observations: list[Carried]
) -> tuple[dict[Any, Tensor], list[Carried]]:
    """Both on the CPU."""
    facts = {key: tensor for key, tensor in entries.items() if tensor is not None}
    digests = {at: x.digests() for at, x in enumerate(observations) if not x.now.is_cpu}
    found = iter(to_host([*facts.values(), *(x for group in digests.values() for x in group)]))
    facts = {key: next(found) for key in facts}
    for at in digests:
        now, after, ended, is_partly_nan = (next(found) for _ in range(4))
        if is_partly_nan:  # only the numbers themselves can be compared around NaN
            now, after = to_host(observations[at][:2])
        observations[at] = Carried(now, after, ended)
    return facts, observations


def is_among(values: Array, others: Array) -> Array:
    """`np.isin`, which is several times slower on hashes."""
    if not len(others):
        return np.zeros(len(values), bool)
    others, order = np.sort(others), np.argsort(values)
    found = np.empty(len(values), bool)
    found[order] = others.take(others.searchsorted(values[order]), mode="clip") == values[order]
    return found


def _some(columns: Array) -> Array:
    return np.asarray(columns.any(-1))


def _every(columns: Array) -> Array:
    return np.asarray(columns.all(-1))


def _keys(data: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The keys of the entries of `data`, outside "next"."""
    if not is_group(data):
        yield from [path] * bool(path)
        return
    for name in data.keys():  # noqa: SIM118
        if isinstance(name, str) and name != "next":
            yield from _keys(lookup(data, name), (*path, name))


def _chunks(rows: int, table: Tensor) -> Iterator[slice]:
    step = max(_CHUNK // table[0].numel(), 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _bits(table: Tensor) -> Tensor:
    """Integers that are equal where the numbers are. A float64 gives two."""
    if not table.is_floating_point():
        return table.long()
    wide = table.to(torch.promote_types(table.dtype, torch.float32))
    return (wide + 0.0).contiguous().view(torch.int32).long()  # -0.0 becomes 0.0


def _weights(generator: np.random.Generator, like: Tensor) -> Tensor:
    return torch.from_numpy(generator.integers(1 << 62, size=len(like)) | 1)
