"""Gathers the entries that a loss computes with, each with the shape that is planned for it."""

from typing import Any, NamedTuple

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from ..._tensors import label
from ...errors import ShapeError
from ...shapes import Shape, fit
from .plan import Head, Request, Role, Stored, Wanted, plan


class Entry(NamedTuple):
    """A stored tensor and its `plan.Slot`."""

    tensor: Tensor
    key: NestedKey
    role: Role
    agents: Shape
    event: Shape


class Layout(NamedTuple):
    """The shapes of one batch.

    Attributes:
        batch: the TensorDict's batch dims.
        agents: the further axes that every row has. `S` is `[*batch, *agents]`.
        entries: every stored tensor that the loss computes with.
        joins: see `plan.Request`.
        mask_keys: where the loss looks for loss masks, whether or not the batch has them.
    """

    batch: Shape
    agents: Shape
    heads: tuple[Head, ...]
    composite: bool
    entries: tuple[Entry, ...]
    joins: bool
    mask_keys: tuple[NestedKey, ...]

    def head(self, key: NestedKey) -> Head:
        for head in self.heads:
            if head.key == key:
                return head
        known = [head.key for head in self.heads]
        raise ShapeError(
            f"The policy has a head {label(key)}, but the loss scores {known}.",
            fix="Use set_keys(action=...).",
        )

    def action(self, key: NestedKey) -> Entry | None:
        """The stored action of a head, if the batch has it."""
        for entry in self.entries:
            if entry.role == "action" and entry.key == key:
                return entry
        return None

    def conformed(self, entry: Entry, tensor: Tensor) -> Tensor:
        share = entry.role not in ("action", "log_prob")
        return conform(entry.key, tensor, self.batch, entry.agents, entry.event, share)


def layout_of(data: TensorDictBase, request: Request) -> Layout:
    """Plan the shapes of `data`. It reads no values and changes nothing."""
    batch = tuple(data.batch_size)
    keys = [key for head in request.heads for key in (head.key, head.log_prob)]
    tensors, stored = {}, []
    for key in keys + [entry.key for entry in request.entries]:
        tensor = None if key is None else data.get(key, None)
        if isinstance(tensor, Tensor):
            tensors[key], rest = tensor, tuple(tensor.shape)[len(batch) :]
            stored.append(Stored(key, rest, declared_agents(data, key), tensor.is_floating_point()))
    agents, slots = plan(batch, tuple(stored), request)
    entries = tuple([Entry(tensors[slot.key], *slot) for slot in slots])
    masks = tuple([entry.key for entry in request.entries if entry.role == "mask"])
    return Layout(batch, agents, request.heads, request.composite, entries, request.joins, masks)


def conform(
    key: NestedKey, tensor: Tensor, batch: Shape, agents: Shape, event: Shape, share: bool = True
) -> Tensor:
    """Return `tensor` as `[*batch, *agents, *event]`. With `share`, a team-wide one is expanded."""
    target = (*batch, *agents, *event)
    if tensor.shape == target:
        return tensor
    view = fit(label(key), tensor.shape, batch, agents, event, share)
    return tensor.reshape(view) if view == target else tensor.reshape(view).expand(target)


def declared_agents(data: TensorDictBase, key: NestedKey) -> Shape:
    """The batch dims that the TensorDict holding `key` has beyond those of `data`."""
    is_at_root = isinstance(key, str) or key[:-1] == ("next",)
    parent = None if is_at_root else data.get(key[:-1], None)
    return () if parent is None else tuple(parent.batch_size)[data.ndim :]


def summed_log_probs(heads: tuple[Head, ...], keys: list[Any]) -> list[Wanted]:
    """Those of the stored log-probs `keys` that belong to no single head, such as a composite's sum."""
    own = [head.log_prob for head in heads]
    return [Wanted(key, "log_prob") for key in keys if not isinstance(key, list) and key not in own]
