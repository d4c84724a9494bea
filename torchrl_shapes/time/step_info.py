"""What the entries of a batch say about each of its steps."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from itertools import chain
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from .._tensors import PADDING, as_tensor, is_group, parts, readable_items, rows_with, to_host
from ..errors import ShapeError
from ..shapes import Shape

TRAJ_IDS = ("collector", "traj_ids")
DONE = ("next", "done")
# Where `to_sequences` took each step from. Every step holds it, so it survives shuffling and replay buffers.
SOURCE = ("collector", "source")
INDEX = (*SOURCE, "index")

_FLAG_NAMES = ("done", "terminated", "truncated")
Path = tuple[str, ...]


class StepInfo(NamedTuple):
    """The facts about the steps of a batch. Each is `[*size]`, or None if the batch lacks it."""

    done: Tensor  # the episode ends here, for every agent
    flagged: Tensor | None  # a flag of some agent, or one that ends nothing, is set
    valid: Tensor | None  # the step is not padding
    ids: Tensor | None
    step_count: Tensor | None  # these two have a last axis, of the agents
    next_count: Tensor | None
    is_init: Tensor | None
    source: Tensor | None

    size: Shape
    entries: Mapping[Path, Any]
    observed: Iterable[NestedKey] = ()  # the entries that a critic reads
    arrange: Callable[[Tensor], Tensor] = Tensor.detach  # how the facts were moved from the batch's layout

    def _with(self, change: Callable[[Tensor], Tensor]) -> "StepInfo":
        return StepInfo._make([change(x) if isinstance(x, Tensor) else x for x in self])

    def arranged(self, arrange: Callable[[Tensor], Tensor]) -> "StepInfo":
        return self._with(arrange)._replace(arrange=arrange)

    def on_host(self) -> "StepInfo":
        if self.done.is_cpu:
            return self
        found = iter(to_host([x for x in self if isinstance(x, Tensor)]))
        return self._with(lambda _: next(found))

    def table(self, path: Path) -> Tensor:
        """An entry as `[*size, features]`."""
        return self.arrange(_table(self.entries[path], self.size))


def read_steps(
    data: Any,
    size: Shape,
    traj_key: NestedKey = TRAJ_IDS,
    done_key: NestedKey = DONE,
    observed: Iterable[NestedKey] = (),
) -> StepInfo:
    """For a TensorDict or plain dicts with the leading dims `size`. `done_key` ends an episode too."""
    entries: dict[Path, Any] = {}
    if is_group(data):
        _collect(data, (), entries)
    traj_key, done_key = parts(traj_key), parts(done_key)
    flags = [path for path in entries if path[-1] in _FLAG_NAMES and path[0] == "next"]
    named = PADDING, traj_key, ("step_count",), ("next", "step_count"), ("is_init",), INDEX
    tables = {path: _table(entries[path], size) for path in (*flags, done_key, *named) if path in entries}
    mask, ids, count, next_count, is_init, source = map(tables.get, named)

    # With no flag at the root, an episode is over once every group is done, or else at any flag.
    ends = [path for path in dict.fromkeys((DONE, done_key)) if path in tables]
    groups = [] if ends else [path for path in flags if path[-1] == "done"]
    if ends == [DONE] and tables[DONE].shape[-1] == 1:
        done = tables[DONE][..., 0].bool()
    elif found := [tables[path].bool().all(-1) for path in ends or groups or flags]:
        done = torch.stack(found).all(0) if groups else torch.stack(found).any(0)
    else:
        done = torch.zeros(size, dtype=torch.bool, device=next((x.device for x in tables.values()), "cpu"))
    each_flag = [] if ids is None else [tables[x].bool().unbind(-1) for x in flags]
    return StepInfo(
        done,
        reduce(or_, chain(*each_flag)) if each_flag else None,
        None if mask is None else rows_with(mask.bool(), len(size)),
        None if ids is None else ids[..., 0],
        count,
        None if count is None or ("steps_to_next_obs",) in entries else next_count,
        None if is_init is None else ~rows_with(~is_init.bool(), len(size)),
        None if source is None else source[..., 0],
        size,
        entries,
        observed,
    )


def time_axis(batch: object, size: Shape, time_dim: int | None) -> tuple[int, bool]:
    """`time_dim`, or the dim named "time", or the last. And whether it has that name."""
    names = batch.names if isinstance(batch, TensorDictBase) else []
    named = names.index("time") if "time" in names else None
    if time_dim is None:
        return max(len(size) - 1, 0) if named is None else named, named is not None
    if not -len(size) <= time_dim < len(size):
        raise ShapeError(
            f"time_dim={time_dim} is not an axis of batch size {list(size)}.", fix="Pass one that is."
        )
    if named not in (None, time_dim % len(size)):
        raise ShapeError(
            f'time_dim={time_dim}, but axis {named} of batch size {list(size)} is named "time".',
            fix="Leave time_dim out, or correct batch.names.",
        )
    return time_dim % len(size), named is not None


def _collect(data: Any, path: Path, entries: dict[Path, Any]) -> None:
    """Add each tensor or array of `data` that has the same number of elements for each step."""
    for name, entry in data.items() if type(data) is TensorDict else readable_items(data):
        if isinstance(entry, Tensor | np.ndarray):
            if not getattr(entry, "is_nested", False) and 0 not in entry.shape:
                entries[(*path, name)] = entry
        elif is_group(entry):
            _collect(entry, (*path, name), entries)


def _table(entry: Tensor | np.ndarray, size: Shape) -> Tensor:
    return (entry.detach() if isinstance(entry, Tensor) else as_tensor(entry)).reshape(*size, -1)
