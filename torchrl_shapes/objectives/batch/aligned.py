"""A batch whose entries have their planned shapes, and are harmless in the rows that a loss mask excludes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.compiler import is_compiling

from ... import values
from ..._compat import version
from ..._tensors import any_agent, keep, label, spread
from ...errors import ShapeError
from ...shapes import Shape, squeezed, width
from .junk import Cleaning, without_junk
from .layout import Entry, Layout


class Change(NamedTuple):
    """An entry that aligning changed."""

    key: NestedKey
    aligned: Tensor
    given: Tensor
    version: int


class AlignedBatch(NamedTuple):
    """It never changes. A loss gets its own shallow copy, from `tensordict`.

    Attributes:
        inputs: the caller's batch in its own shapes, less the junk in excluded rows. Networks read this.
        entries: each entry of the layout, aligned.
        masks: the keys of the loss masks.
        valid: bool `[*S]`, or None if no row is excluded.
        intact: the same, but None also if each excluded row is now a copy of a valid one.
        on_turn: the valid rows in which a player decides, or None if there are no turns.
        team_wide: the keys of the entries that came once for the whole team.
        doubts: True for bad values that could not be checked.
    """

    layout: Layout
    inputs: TensorDictBase
    entries: Mapping[NestedKey, Tensor]
    masks: tuple[NestedKey, ...]
    valid: Tensor | None
    intact: Tensor | None
    on_turn: Tensor | None
    cleaning: Cleaning
    team_wide: tuple[NestedKey, ...]
    doubts: tuple[Tensor, ...]
    changes: tuple[Change, ...]

    @property
    def scored(self) -> Tensor | None:
        """Bool `[*S]`: the rows of the policy's terms. None for all."""
        return self.valid if self.on_turn is None else self.on_turn

    def tensordict(self) -> TensorDictBase:
        """The batch as the loss is to see it."""
        data = self.inputs.copy()
        for change in self.changes:
            data.set(change.key, change.aligned)
        return data

    def owns(self, data: TensorDictBase) -> bool:
        """Whether `data` is `tensordict()`, or a shallow copy of it."""
        return any(data.get(key, None) is tensor for key, tensor in self.entries.items())

    def restore(self, data: TensorDictBase, keys: list[NestedKey] | None = None) -> TensorDictBase:
        """`data`, or a shallow copy in which the aligned entries among `keys` are the caller's again."""
        restored = data
        for key in (keys or list(self.entries)) if self.changes else []:
            tensor = data.get(key, None)
            for change in self.changes:
                if tensor is change.aligned and _version(tensor) == change.version:  # else the loss edited it
                    restored = (data.copy() if restored is data else restored).set(key, change.given)
        return restored

    def intact_in(self, batch: Shape) -> Tensor | None:
        """`intact`, if `batch` is this one's. A loss may also run a network on some of the rows."""
        return self.intact if batch == self.layout.batch else None

    def is_team_wide(self, key: NestedKey | None) -> bool:
        """Whether an entry came once for the whole team, and no loss mask tells the agents apart."""
        return all([name in self.team_wide for name in (key, *self.masks)])  # noqa: C419

    def blanked(self, tensor: Tensor) -> Tensor:
        """A result `[*S, ...]` or `[*batch, ...]`, with 0 in the excluded rows."""
        return keep(rows_of(self.valid, tensor, self.layout.batch), tensor)

    def with_scalar(self, key: NestedKey, tensor: Tensor) -> "AlignedBatch":
        """The batch with one more entry of the shape `S + [1]`."""
        entry = Entry(tensor, key, "scalar", self.layout.agents, (1,))
        aligned = self.layout.conformed(entry, tensor)
        aligned = self.blanked(aligned) if self.cleaning.blank else aligned
        return self._replace(
            entries={**self.entries, key: aligned},
            team_wide=self.team_wide + (key,) * comes_once(self.layout, tensor),
            changes=(*self.changes, Change(key, aligned, tensor, _version(aligned))),
        )


def align(data: TensorDictBase, layout: Layout, cleaning: Cleaning) -> AlignedBatch:
    masks, doubts, valid = {}, [], None
    for entry in layout.entries:
        if entry.role == "mask":
            masks[entry.key], odd = values.read_mask(layout.conformed(entry, entry.tensor), label(entry.key))
            doubts += [] if odd is None else [odd]
            valid = masks[entry.key] if valid is None else valid & masks[entry.key]
    if valid is not None and values.is_free_to_read(valid) and valid.all():
        valid = None
    inputs, intact = data, None
    cleaned: dict[NestedKey, Tensor] = {}
    if valid is not None:
        read = [entry.key for entry in layout.entries]
        cleaned, intact = without_junk(data, masks, valid, cleaning, read)
        inputs = data.copy().update(cleaned)

    on_turn = None
    for entry in layout.entries:
        if entry.role == "turn":
            _require_each_player(layout, entry)
            given = layout.conformed(entry, entry.tensor)
            on_turn, odd = values.read_mask(keep(valid, given), label(entry.key))
            doubts += [] if odd is None else [odd]

    entries, changes = {}, []
    for entry in layout.entries:
        given = cleaned.get(entry.key, entry.tensor)
        aligned = masks[entry.key] if entry.role == "mask" else _converted(layout, entry, given)
        if on_turn is not None and cleaning.blank and entry.role in ("action", "log_prob"):
            aligned = blank(layout, entry, aligned, on_turn)  # a move that was never played may be anything
        elif intact is not None and entry.role in ("action", "log_prob", "scalar"):
            aligned = (
                blank(layout, entry, aligned, intact)
                if cleaning.blank
                else _in_range(layout, entry, aligned, intact, data)
            )
        entries[entry.key] = aligned
        if aligned is not given:
            changes.append(Change(entry.key, aligned, given, _version(aligned)))
    team_wide = tuple([entry.key for entry in layout.entries if comes_once(layout, entry.tensor)])
    return AlignedBatch(
        layout,
        inputs,
        entries,
        tuple(masks),
        valid,
        intact,
        on_turn,
        cleaning,
        team_wide,
        tuple(doubts),
        tuple(changes),
    )


def _require_each_player(layout: Layout, entry: Entry) -> None:
    if comes_once(layout, entry.tensor):
        raise ShapeError(
            f"turn_key names {label(entry.key)} {list(entry.tensor.shape)}, with no flag for each player.",
            fix=f"Give it the shape {list(layout.batch + layout.agents)}, True where that player decides. "
            "ReadActionMask(turn_key=...) writes such an entry.",
            entry="turn_key",
        )


def _version(tensor: Tensor) -> int:
    return 0 if is_compiling() else version(tensor)


def comes_once(layout: Layout, tensor: Tensor) -> bool:
    """Whether `tensor` has one number for a whole team of several agents."""
    return bool(layout.agents and squeezed(layout.agents) and not squeezed(tensor.shape[len(layout.batch) :]))


def rows_of(valid: Tensor | None, tensor: Tensor, batch: Shape) -> Tensor | None:
    """`valid [*S]`, or `[*batch]` for a tensor that has no agent axes."""
    return valid if valid is None or tensor.shape[: valid.ndim] == valid.shape else any_agent(valid, batch)


def _converted(layout: Layout, entry: Entry, tensor: Tensor) -> Tensor:
    tensor = layout.conformed(entry, tensor)
    if entry.role == "flag":
        return tensor.bool()
    if entry.role == "log_prob" and entry.event and layout.joins:
        return tensor.flatten(-len(entry.event)).sum(-1)
    is_index = entry.role == "action" and layout.head(entry.key).kind == "index"
    return values.read_index(tensor) if is_index else tensor


def blank(layout: Layout, entry: Entry, tensor: Tensor, intact: Tensor) -> Tensor:
    """An aligned entry with 0, or the first action, in the excluded rows."""
    if entry.role == "action" and layout.head(entry.key).kind == "one-hot":
        first = torch.arange(tensor.shape[-1], device=tensor.device) == 0
        return torch.where(spread(intact, tensor), tensor, first)
    return keep(rows_of(intact, tensor, layout.batch), tensor)


def _in_range(layout: Layout, entry: Entry, tensor: Tensor, intact: Tensor, data: TensorDictBase) -> Tensor:
    """An aligned entry in which, of the excluded rows, only an index that names no action becomes 0."""
    head = layout.head(entry.key) if entry.role == "action" else None
    if head is None or head.kind != "index":
        return tensor
    mask = None if head.mask is None else data.get(head.mask, None)
    is_real = (
        tensor >= 0
        if mask is None
        else (tensor >= 0) & (tensor < width(mask.shape, layout.batch, entry.agents))
    )
    return torch.where(spread(intact, tensor) | is_real, tensor, 0)
