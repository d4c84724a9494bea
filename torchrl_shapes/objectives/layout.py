"""Finds a batch's agent axes, and from them the shape that each entry must have."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.objectives.common import AUTO_LOSS_MASK_KEYS

from ..errors import ShapeError
from ..shapes import Shape, agent_axes, fit, solid
from .heads import Head, join, policy_heads, q_head
from .table import Needs


class Entry(NamedTuple):
    """A stored tensor that must become `[*batch, *agents, *event]`."""

    key: NestedKey
    tensor: Tensor
    # "action", "log_prob", "mask" (of the loss), "column", or "signal" (a column that an estimator reads).
    role: str
    agents: Shape
    event: Shape


def label(key: NestedKey) -> str:
    return key if isinstance(key, str) else repr(tuple(key))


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
    parent = None if isinstance(key, str) else data.get(key[:-1], None)
    return () if parent is None else tuple(parent.batch_size[data.ndim :])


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


def not_an_index(key: NestedKey, shape: Sequence[int], evidence: str) -> ShapeError:
    return ShapeError(
        f"{label(key)} {list(shape)} has an axis that {evidence} lacks, so it is not one index for each row. "
        'For one-hot actions use MaskedOneHotCategorical (action_space="one-hot" for Q-values), and for one '
        "index in each of several heads MaskedMultiCategorical."
    )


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
        others: list[tuple[NestedKey, str, Shape]],
        multi_agent: bool = False,
    ) -> None:
        self.batch = tuple(data.batch_size)
        self.heads, self.composite = heads, composite
        keys = [key for head in heads for key in (head.key, head.log_prob)] + [key for key, _, _ in others]
        found = {key: data.get(key, None) for key in keys if key is not None}
        self._found = {key: value for key, value in found.items() if isinstance(value, Tensor)}
        self._rest = {key: tuple(value.shape[len(self.batch) :]) for key, value in self._found.items()}
        heads = [head for head in heads if head.key in self._found]
        others = [other for other in others if other[0] in self._found]
        columns = tuple([self._rest[key] for key, _, event in others if event])

        own = [self._own_axes(head, columns) for head in heads]
        self.agents = self._agents(data, heads, own, others, columns)
        self.actions: dict[NestedKey, Entry] = {}
        self.entries: list[Entry] = []
        self._list(heads, own, others)
        if not self.agents and self._has_lone_agent(multi_agent):
            self.agents = (1,)
            self._list(heads, own, others)

    @staticmethod
    def of_loss(loss: Any, needs: Needs, data: TensorDictBase, masks: list[NestedKey]) -> "Layout":
        keys = loss.tensor_keys
        log_prob = getattr(keys, "sample_log_prob", None)
        if needs.networks[0][1] == "policy":
            heads, composite = policy_heads(loss.actor_network, keys.action, log_prob)
        else:
            heads, composite = [q_head(loss.value_network, keys.action, loss.action_space)], False
        others: list[tuple[NestedKey, str, Shape]] = [(key, "mask", ()) for key in masks]
        others += [(getattr(keys, name), "column", (1,)) for name in needs.columns]
        others += [(join("next", getattr(keys, name)), "signal", (1,)) for name in needs.next_columns]
        if hasattr(keys, "priority_weight") and loss.use_prioritized_weights:
            others.append((keys.priority_weight, "column", ()))
        if log_prob is None:
            heads = [head._replace(log_prob=None) for head in heads]
        elif (
            composite and not isinstance(log_prob, list) and log_prob not in [head.log_prob for head in heads]
        ):
            others.append((log_prob, "log_prob", ()))
        return Layout(data, heads, composite, others, needs.multi_agent)

    def _own_axes(self, head: Head, columns: tuple[Shape, ...]) -> Shape:
        action, log_prob = self._rest[head.key], self._rest.get(head.log_prob)
        if head.kind == "index" and log_prob is not None and len(solid(log_prob)) < len(solid(action)):
            evidence = f"{label(head.log_prob)} {list(self._found[head.log_prob].shape)}"
            raise not_an_index(head.key, self._found[head.key].shape, evidence)
        joint = head.kind != "other" or not self._found[head.key].is_floating_point()
        if head.kind == "one-hot" and log_prob is None and action[-1:] != (1,):
            columns = ()
        return agent_axes(action, head.kind != "index", joint, log_prob, columns)

    def _agents(
        self,
        data: TensorDictBase,
        heads: list[Head],
        own: list[Shape],
        others: list[tuple[NestedKey, str, Shape]],
        columns: tuple[Shape, ...],
    ) -> Shape:
        if len(own) == 1 and not self.composite:
            axes = own[0]
        else:
            # The heads' log-probs are summed over any axis that the advantage does not have.
            shared = [solid(c) for c in columns if all([solid(c) == o[: len(solid(c))] for o in own])]  # noqa: C419
            axes = _longest(shared)
        groups = [declared_agents(data, head.key) for head in heads]
        common = groups[:1] if all([group == groups[0] for group in groups]) else []  # noqa: C419
        declared = _longest(common + [declared_agents(data, key) for key, _, _ in others])
        return declared + axes[len(solid(declared)) :]

    def _list(self, heads: list[Head], own: list[Shape], others: list[tuple[NestedKey, str, Shape]]) -> None:
        self.entries = []
        for head, axes in zip(heads, own, strict=True):
            action, rest = self._found[head.key], solid(self._rest[head.key])
            agents = self.agents + axes[len(solid(self.agents)) :]
            event = rest[len(solid(agents)) :]
            is_index = head.kind == "index" or (head.kind == "other" and not action.is_floating_point())
            event = event if event or is_index else (1,)
            self.actions[head.key] = Entry(head.key, action, "action", agents, event)
            self.entries.append(self.actions[head.key])
            if head.log_prob in self._found:
                # A plain Normal stores one log-prob for each component.
                parts = event if solid(event) and solid(self._rest[head.log_prob]) == rest else ()
                self.entries.append(
                    Entry(head.log_prob, self._found[head.log_prob], "log_prob", agents, parts)
                )
        self.entries += [
            Entry(key, self._found[key], role, self.agents, event) for key, role, event in others
        ]

    def _has_lone_agent(self, multi_agent: bool) -> bool:
        """Whether a size-1 axis that no nested TensorDict declares is an agent axis all the same."""
        entries = [entry for entry in self.entries if entry.role in ("action", "log_prob") or entry.event]
        spare = [len(self._rest[entry.key]) - len(entry.agents) - len(entry.event) for entry in entries]
        if multi_agent:
            return len(self.batch) < 2 or max([0, *spare]) > 0
        return len(entries) > 2 and all([count == 1 for count in spare])  # noqa: C419

    def align(self, entry: Entry) -> Tensor:
        share = entry.role not in ("action", "log_prob")
        return conform(entry.key, entry.tensor, self.batch, entry.agents, entry.event, share)


def _longest(shapes: list[Shape]) -> Shape:
    longest: Shape = ()
    for shape in shapes:
        longest = shape if len(shape) > len(longest) else longest
    return longest
