"""What the entries of a batch say about the order of its steps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from .errors import ShapeError
from .nested import as_tensor, lookup

TRAJ_IDS = ("collector", "traj_ids")
MASK = ("collector", "mask")
DONE = ("next", "done")

_OTHER_EVIDENCE: tuple[NestedKey, ...] = (
    MASK,
    "is_init",
    "step_count",
    "steps_to_next_obs",
    *(("next", name) for name in ("terminated", "truncated", "step_count")),
)
_HASHED_FEATURES = 256  # Of each observation entry, so that images cost little.
_PROBED_STEPS = 1 << 15


def time_evidence(
    data: Any, size: tuple[int, ...], traj_key: NestedKey = TRAJ_IDS, done_key: NestedKey = DONE
) -> TensorDictBase:
    """The entries that :class:`Evidence` reads, from a TensorDict or plain dicts ``[*size, ...]``."""
    sources = {TRAJ_IDS: traj_key, DONE: done_key} | {key: key for key in _OTHER_EVIDENCE}
    sources |= {at: at for key in _observation_keys(data) for at in (key, ("next", *key))}
    evidence = TensorDict({}, size, names=data.names if isinstance(data, TensorDictBase) else None)
    for key, source in sources.items():
        entry = lookup(data, source)
        # Ids may be strings; other text says nothing about order.
        is_text = isinstance(entry, np.ndarray) and entry.dtype.kind not in "biuf"
        if isinstance(entry, Tensor | np.ndarray) and (key == TRAJ_IDS or not is_text):
            evidence[key] = as_tensor(entry)
    if done_key != DONE and (ended := lookup(data, DONE)) is not None:  # The caller's flag only adds ends.
        flags = (x.reshape(*size, -1).bool().all(-1) for x in (evidence[DONE], as_tensor(ended)))
        evidence[DONE] = torch.logical_or(*flags)
    return evidence


def _observation_keys(data: Any, path: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
    """The entries of a step that are named "observation" or "obs", or lie in a group that is."""
    if not isinstance(data, Mapping | TensorDictBase):
        return [path] if {"observation", "obs"} & set(path) else []
    names = [name for name in data.keys() if isinstance(name, str) and name != "next"]  # noqa: SIM118
    return [key for name in names for key in _observation_keys(lookup(data, name), (*path, name))]


class Evidence:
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
            'the observations against those in "next"': self.hashes is not None,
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
        # Ids and counts prove the order of observations that were edited.
        if self.hashes is not None and (self.ids is None or self.count is None):
            linked &= self.leads_to(a, b)
        return same, linked

    def leads_to(self, a: Tensor, b: Tensor) -> Tensor:
        """Whether the next observations of steps ``a`` are the observations of steps ``b``."""
        assert self.hashes is not None
        return self.hashes[1][a] == self.hashes[0][b]

    def _columns(self, key: NestedKey) -> Tensor | None:
        value = lookup(self._batch, key)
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
        here, after = torch.zeros(2, self.rows, dtype=torch.int64, device=self.device)
        generator, found = torch.Generator().manual_seed(0), False
        for key in _observation_keys(self._batch):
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
