"""Gathers the entries that a loss computes with, and gives each the shape that is planned for it."""

from difflib import get_close_matches
from typing import Any, NamedTuple

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.objectives.common import AUTO_LOSS_MASK_KEYS

from ..errors import ShapeError
from ..shapes import Shape, fit
from .agents import Other, Stored, plan
from .heads import Head, join, label, policy_heads, q_head
from .table import STEP, Needs


class Entry(NamedTuple):
    """A stored tensor and its `agents.Slot`."""

    tensor: Tensor
    key: NestedKey
    role: str
    agents: Shape
    event: Shape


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
    parent = None if isinstance(key, str) or key[:-1] == ("next",) else data.get(key[:-1], None)
    return () if parent is None else tuple(parent.batch_size)[data.ndim :]


def loss_mask_keys(loss: Any, data: TensorDictBase) -> list[NestedKey]:
    key = loss.loss_mask_key
    if key is None or key == "auto":
        return [] if key is None else list(AUTO_LOSS_MASK_KEYS)
    if data.get(key, None) is None:
        names = [label(name) for name in data.keys(True, True)]
        near = get_close_matches(label(join(key)), names, cutoff=0.5) or names
        raise ShapeError(
            f"loss_mask_key is {key!r}, but the batch has no such entry. Nearest names: {', '.join(near)}. "
            "Correct the key, or set it to None."
        )
    return [join(key)]


def summed_log_prob(heads: list[Head], key: Any) -> list[Other]:
    """The entry for a composite that stores only the sum of its heads' log-probs, if `key` is that."""
    is_sum = key is not None and not isinstance(key, list) and key not in [head.log_prob for head in heads]
    return [(key, "log_prob", ())] if is_sum else []


class Layout:
    """The shapes of one batch. It reads no values and changes nothing.

    Attributes:
        batch: the TensorDict's batch dims.
        agents: the further axes that every row has. `S` is `[*batch, *agents]`.
        actions: for each head whose action is stored, its entry.
        entries: every stored tensor that the loss computes with.
    """

    def __init__(
        self,
        data: TensorDictBase,
        heads: list[Head],
        composite: bool,
        others: list[Other],
        multi_agent: bool = False,
    ) -> None:
        self.batch = tuple(data.batch_size)
        self.heads, self.composite = heads, composite
        keys = [key for head in heads for key in (head.key, head.log_prob)] + [other[0] for other in others]
        tensors, stored = {}, []
        for key in keys:
            tensor = None if key is None else data.get(key, None)
            if isinstance(tensor, Tensor):
                tensors[key], rest = tensor, tuple(tensor.shape)[len(self.batch) :]
                stored.append(Stored(key, rest, declared_agents(data, key), tensor.is_floating_point()))
        self.agents, slots = plan(
            self.batch, tuple(stored), tuple(heads), tuple(others), composite, multi_agent
        )
        self.entries = [Entry(tensors[slot.key], *slot) for slot in slots]
        self.actions = {entry.key: entry for entry in self.entries if entry.role == "action"}

    @staticmethod
    def of_loss(loss: Any, needs: Needs, data: TensorDictBase, masks: list[NestedKey]) -> "Layout":
        keys = loss.tensor_keys
        log_prob = getattr(keys, "sample_log_prob", None)
        if needs.networks[0][1] == "policy":
            heads, composite = policy_heads(loss.actor_network, keys.action, log_prob)
        else:
            heads, composite = [q_head(loss.value_network, keys.action, loss.action_space)], False
        others: list[Other] = [(key, "mask", ()) for key in masks]
        others += [(getattr(keys, name), "column", (1,)) for name in needs.columns]
        others += [(join("next", getattr(keys, name)), STEP[name], (1,)) for name in needs.next_columns]
        if hasattr(keys, "priority_weight") and loss.use_prioritized_weights:
            others.append((keys.priority_weight, "column", ()))
        return Layout(data, heads, composite, others + summed_log_prob(heads, log_prob), needs.multi_agent)

    def align(self, entry: Entry) -> Tensor:
        share = entry.role not in ("action", "log_prob")
        return conform(entry.key, entry.tensor, self.batch, entry.agents, entry.event, share)
