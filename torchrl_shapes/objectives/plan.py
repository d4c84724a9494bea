"""Decides which axes of a batch count agents, and so what shape each entry must have.

A plan depends on keys, shapes and dtypes alone, and holds no tensor.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Literal, NamedTuple

from tensordict import NestedKey, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch.compiler import is_compiling

from .._private import is_tracing
from .._tensors import label, regular
from ..errors import ShapeError
from ..shapes import Shape, agent_axes, squeezed

# A "mask" is a loss mask, and a "turn" excludes rows from the policy's terms alone. Returns run through a
# "signal" or "flag", so these are kept in excluded rows.
Role = Literal["action", "log_prob", "mask", "turn", "scalar", "signal", "flag"]
# When a size-1 axis that no nested TensorDict declares is the axis of a lone agent.
LoneAgent = Literal["if every entry has it", "if any entry has it", "always"]


USE_INDEPENDENT = (
    "For one log-prob over all cells of a grid, build torch.distributions.Independent(distribution, 1) in "
    "the actor."
)


class Head(NamedTuple):
    """One stored action, and what is known of the distribution behind it."""

    key: NestedKey
    log_prob: NestedKey | None
    # "index", "one-hot", "joint" (a vector with one log-prob) or "other".
    kind: str
    mask: NestedKey | None = None
    # The number of the action's own axes, if the distribution was told it.
    event_ndim: int = 1
    # Set for the usual actor: networks, and then a masked categorical of this entry and `mask` alone.
    logits: NestedKey | None = None
    # To a user's code, an argument called `mask` may be additive, or True where an action is forbidden.
    is_mask_known: bool = True


class Entry(NamedTuple):
    """An entry that the loss reads. It must become `[*batch, *agents, *event]`.

    An adapter gives the first four fields, and `make_plan` fills in the rest.
    """

    key: NestedKey
    role: Role
    event: Shape = ()
    per_agent: bool = True  # else it has one value for the whole team, and gets no agent axes
    agents: Shape = ()
    stored: Shape = ()  # its shape after the batch dims, as the user stored it
    declared: Shape = ()  # the batch dims that its nested TensorDict adds
    is_float: bool = False


class Plan(NamedTuple):
    """What a loss reads from a batch, and in which shapes.

    Attributes:
        batch: the TensorDict's batch dims.
        agents: the further axes that every row has. `S` is `[*batch, *agents]`.
        composite: the policy's distribution is a composite of the heads.
        entries: each stored tensor that the loss computes with.
        sums_log_probs: where each component of an action has a log-prob, as under a Normal, they are summed.
        mask_keys: where the loss looks for loss masks, whether or not the batch has them.
        masks: the loss masks that it has.
        team_wide: the entries that came once for a whole team of several agents.
    """

    batch: Shape
    agents: Shape
    heads: tuple[Head, ...]
    composite: bool
    entries: tuple[Entry, ...]
    sums_log_probs: bool
    mask_keys: tuple[NestedKey, ...]
    masks: tuple[NestedKey, ...]
    team_wide: tuple[NestedKey, ...]

    def head(self, key: NestedKey) -> Head:
        for head in self.heads:
            if head.key == key:
                return head
        known = [head.key for head in self.heads]
        raise ShapeError(
            f"The policy has a head {label(key)}, but the loss scores {known}.",
            fix="Use set_keys(action=...).",
        )

    def action(self, key: NestedKey) -> Entry:
        """The stored action of a head."""
        for entry in self.entries:
            if entry.role == "action" and entry.key == key:
                return entry
        raise ShapeError(
            f"The batch has no tensor {label(key)}.",
            fix="Name the stored action with set_keys(action=...), or in LossSpec.action.",
        )

    def shape(self, entry: Entry) -> Shape:
        """The whole shape of `entry` as stored."""
        return self.batch + entry.stored

    def is_team_wide(self, key: NestedKey) -> bool:
        """Whether an entry came once for the whole team, and no loss mask tells the agents apart."""
        return key in self.team_wide and all([name in self.team_wide for name in self.masks])  # noqa: C419


def comes_once(stored: Shape, agents: Shape) -> bool:
    """Whether a tensor whose shape after the batch dims is `stored` has one number for several agents."""
    return bool(agents and squeezed(agents) and not squeezed(stored))


def declared_agents(data: TensorDictBase, key: NestedKey) -> Shape:
    """The batch dims that the TensorDict holding `key` has beyond those of `data`."""
    is_at_root = isinstance(key, str) or key[:-1] == ("next",)
    parent = None if is_at_root else data.get(key[:-1], None)
    return () if parent is None else tuple(parent.batch_size)[data.ndim :]


def not_an_index(key: NestedKey, shape: Shape, other: str) -> ShapeError:
    return ShapeError(
        f"{label(key)} {list(shape)} has an axis that {other} lacks, so it is not one index for each row.",
        fix='For one-hot actions use MaskedOneHotCategorical (action_space="one-hot" for Q-values), and '
        f"for one index in each of several heads MaskedMultiCategorical. {USE_INDEPENDENT}",
        entry=label(key),
    )


def remembered(data: TensorDictBase, settings: Callable[[], Hashable]) -> list[Plan]:
    """A list that holds the plan of the last batch like `data` under `settings`, or else is to get it."""
    # Hashing a symbolic size would pin it, and recompile for each batch size.
    if not (is_compiling() or is_tracing()):
        with suppress(RuntimeError, TypeError):  # a ragged or symbolic shape
            return _plans(settings(), _structure(data))
    return []


@lru_cache(256)
def _plans(*key: Hashable) -> list[Plan]:
    return []


def _structure(data: TensorDictBase) -> tuple[Hashable, ...]:
    found: list[Hashable] = [data.batch_size]
    for key, value in data.items():
        if isinstance(value, Tensor):
            found += key, value.shape, value.dtype
        else:
            found += key, None if is_non_tensor(value) else _structure(value)
    return tuple(found)


def make_plan(
    data: TensorDictBase,
    heads: tuple[Head, ...],
    composite: bool,
    wanted: Sequence[Entry],
    lone_agent: LoneAgent = "if every entry has it",
    sums_log_probs: bool = True,
) -> Plan:
    """Plan the actions and log-probs of `heads`, and the entries `wanted`, as far as `data` has them."""
    batch = tuple(data.batch_size)
    for head in heads:
        if head.mask is not None:
            regular(data, head.mask)
    others = _found(data, wanted)
    actions = {x.key: x for x in _found(data, [Entry(head.key, "action") for head in heads])}
    log_probs = {x.key: x for x in _found(data, [Entry(x.log_prob, "log_prob") for x in heads if x.log_prob])}
    stored = [
        (head, actions[head.key], log_probs.get(head.log_prob)) for head in heads if head.key in actions
    ]
    scalars = tuple([entry.stored for entry in others if entry.event and entry.per_agent])
    own = [_own_axes(batch, *each, scalars) for each in stored]

    if len(own) == 1 and not composite:
        axes = own[0]
    else:  # the heads' log-probs are summed over any axis that the advantage does not have
        axes = _longest([squeezed(rest) for rest in scalars if _starts_all(squeezed(rest), own)])
    groups = [action.declared for action in actions.values()]
    groups = [group for group in groups if _starts_all(group, groups)]
    declared = _longest(groups + [entry.declared for entry in others])
    agents = declared + axes[len(squeezed(declared)) :]

    def planned(agents: Shape) -> list[Entry]:
        of_heads = [
            entry
            for each, axes in zip(stored, own, strict=True)
            for entry in _planned_head(*each, agents + axes[len(squeezed(agents)) :], sums_log_probs)
        ]
        return of_heads + [entry._replace(agents=agents if entry.per_agent else ()) for entry in others]

    if not agents and _has_lone_agent(batch, planned(agents), lone_agent):
        agents = (1,)
    entries = planned(agents)
    return Plan(
        batch,
        agents,
        heads,
        composite,
        tuple(entries),
        sums_log_probs,
        mask_keys=tuple([entry.key for entry in wanted if entry.role == "mask"]),
        masks=tuple([entry.key for entry in entries if entry.role == "mask"]),
        team_wide=tuple([entry.key for entry in entries if comes_once(entry.stored, agents)]),
    )


def _found(data: TensorDictBase, wanted: Sequence[Entry]) -> list[Entry]:
    return [
        entry._replace(
            stored=tuple(tensor.shape)[data.ndim :],
            declared=declared_agents(data, entry.key),
            is_float=tensor.is_floating_point(),
        )
        for entry in wanted
        if isinstance(tensor := regular(data, entry.key), Tensor)
    ]


def _own_axes(
    batch: Shape, head: Head, action: Entry, log_prob: Entry | None, scalars: tuple[Shape, ...]
) -> Shape:
    """The agent axes of one head."""
    rest = action.stored
    if head.kind == "index" and log_prob is not None and len(squeezed(log_prob.stored)) < len(squeezed(rest)):
        raise not_an_index(head.key, batch + rest, f"{label(log_prob.key)} {list(batch + log_prob.stored)}")
    if head.kind == "one-hot" and log_prob is None and rest[-1:] != (1,):
        scalars = ()
    if 1 < head.event_ndim <= len(rest) and log_prob is None:
        return squeezed(rest[: -head.event_ndim])
    joint = head.kind != "other" or not action.is_float
    return agent_axes(
        rest, head.kind != "index", joint, None if log_prob is None else log_prob.stored, scalars
    )


def _planned_head(
    head: Head, action: Entry, log_prob: Entry | None, agents: Shape, sums: bool
) -> list[Entry]:
    event = squeezed(action.stored)[len(squeezed(agents)) :]
    if 1 < head.event_ndim == len(action.stored) - len(agents):  # it counts size-1 axes too
        event = action.stored[len(agents) :]
    is_index = head.kind == "index" or (head.kind == "other" and not action.is_float)
    action = action._replace(agents=agents, event=event if event or is_index else (1,))
    if log_prob is None:
        return [action]
    # A plain Normal stores one log-prob for each component.
    rest = log_prob.stored
    per_component = squeezed(rest) == squeezed(action.stored)
    if not sums and head.kind == "other" and rest == action.stored and len(rest) > len(agents):
        event = action.event  # also where there is one component
    return [action, log_prob._replace(agents=agents, event=event if per_component else ())]


def _has_lone_agent(batch: Shape, entries: list[Entry], rule: LoneAgent) -> bool:
    """A lone agent's axis must stay, since settings such as `normalize_advantage_exclude_dims` count it."""
    entries = [entry for entry in entries if entry.role in ("action", "log_prob") or entry.event]
    spare = [len(entry.stored) - len(entry.agents) - len(entry.event) for entry in entries]
    if rule != "if every entry has it":
        return rule == "always" or len(batch) < 2 or max([0, *spare]) > 0
    # An action `[B, 1]` alone is too common to mean an agent, so a scalar must have the axis too.
    has_scalar = any([entry.role not in ("action", "log_prob") for entry in entries])  # noqa: C419
    return has_scalar and spare == [1] * len(spare)


def _starts_all(start: Shape, shapes: list[Shape]) -> bool:
    return [shape[: len(start)] for shape in shapes] == [start] * len(shapes)


def _longest(shapes: list[Shape]) -> Shape:
    longest: Shape = ()
    for shape in shapes:
        longest = shape if len(shape) > len(longest) else longest
    return longest
