"""Decides from shapes alone which axes of a batch count agents, and so what shape each entry must have."""

from typing import Literal, NamedTuple

from tensordict import NestedKey

from ..._tensors import label
from ...errors import ShapeError
from ...shapes import Shape, agent_axes, cached, squeezed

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


class Wanted(NamedTuple):
    """An entry that the loss reads, besides those of the heads."""

    key: NestedKey
    role: Role
    event: Shape = ()  # its axes after `S`
    per_agent: bool = True  # else it has one value for the whole team, and gets no agent axes


class Request(NamedTuple):
    """All that a loss reads from a batch."""

    heads: tuple[Head, ...]
    composite: bool
    entries: tuple[Wanted, ...]
    lone_agent: LoneAgent = "if every entry has it"
    # Where each component of an action has its own log-prob, as under a plain Normal, they are summed.
    joins: bool = True


class Stored(NamedTuple):
    """What is known of a stored tensor."""

    key: NestedKey
    rest: Shape  # its shape after the batch dims
    declared: Shape  # the batch dims that its nested TensorDict adds
    is_float: bool


class Slot(NamedTuple):
    """An entry must become `[*batch, *agents, *event]`."""

    key: NestedKey
    role: Role
    agents: Shape
    event: Shape


def not_an_index(key: NestedKey, shape: Shape, witness: str) -> ShapeError:
    return ShapeError(
        f"{label(key)} {list(shape)} has an axis that {witness} lacks, so it is not one index for each row.",
        fix='For one-hot actions use MaskedOneHotCategorical (action_space="one-hot" for Q-values), and '
        f"for one index in each of several heads MaskedMultiCategorical. {USE_INDEPENDENT}",
        entry=label(key),
    )


@cached
def plan(batch: Shape, stored: tuple[Stored, ...], request: Request) -> tuple[Shape, tuple[Slot, ...]]:
    """Return the agent axes, and a slot for each head and other entry that is stored."""
    found = {entry.key: entry for entry in stored}
    heads = [head for head in request.heads if head.key in found]
    others = [entry for entry in request.entries if entry.key in found]
    scalars = tuple([found[entry.key].rest for entry in others if entry.event and entry.per_agent])
    own = [_own_axes(batch, head, found, scalars) for head in heads]

    if len(own) == 1 and not request.composite:
        axes = own[0]
    else:  # the heads' log-probs are summed over any axis that the advantage does not have
        axes = _longest([squeezed(rest) for rest in scalars if _starts_all(squeezed(rest), own)])
    groups = [found[head.key].declared for head in heads]
    groups = [group for group in groups if _starts_all(group, groups)]
    declared = _longest(groups + [found[entry.key].declared for entry in others])
    agents = declared + axes[len(squeezed(declared)) :]

    def slots(agents: Shape) -> list[Slot]:
        of_heads = [
            slot
            for head, axes in zip(heads, own, strict=True)
            for slot in _slots(head, axes, agents, found, request.joins)
        ]
        return of_heads + [Slot(x.key, x.role, agents if x.per_agent else (), x.event) for x in others]

    if not agents and _has_lone_agent(batch, slots(agents), found, request.lone_agent):
        agents = (1,)
    return agents, tuple(slots(agents))


def _own_axes(batch: Shape, head: Head, found: dict[NestedKey, Stored], scalars: tuple[Shape, ...]) -> Shape:
    action = found[head.key]
    log_prob = found[head.log_prob].rest if head.log_prob in found else None
    if head.kind == "index" and log_prob is not None and len(squeezed(log_prob)) < len(squeezed(action.rest)):
        raise not_an_index(head.key, batch + action.rest, f"{label(head.log_prob)} {list(batch + log_prob)}")
    if head.kind == "one-hot" and log_prob is None and action.rest[-1:] != (1,):
        scalars = ()
    if 1 < head.event_ndim <= len(action.rest) and log_prob is None:
        return squeezed(action.rest[: -head.event_ndim])
    joint = head.kind != "other" or not action.is_float
    return agent_axes(action.rest, head.kind != "index", joint, log_prob, scalars)


def _slots(head: Head, own: Shape, agents: Shape, found: dict[NestedKey, Stored], joins: bool) -> list[Slot]:
    action = found[head.key]
    agents = agents + own[len(squeezed(agents)) :]
    event = squeezed(action.rest)[len(squeezed(agents)) :]
    if 1 < head.event_ndim == len(action.rest) - len(agents):  # it counts size-1 axes too
        event = action.rest[len(agents) :]
    is_index = head.kind == "index" or (head.kind == "other" and not action.is_float)
    slots = [Slot(head.key, "action", agents, event if event or is_index else (1,))]
    if head.log_prob in found:
        # A plain Normal stores one log-prob for each component.
        rest = found[head.log_prob].rest
        per_component = squeezed(rest) == squeezed(action.rest)
        if not joins and head.kind == "other" and rest == action.rest and len(rest) > len(agents):
            event = slots[0].event  # also where there is one component
        slots.append(Slot(head.log_prob, "log_prob", agents, event if per_component else ()))
    return slots


def _has_lone_agent(batch: Shape, slots: list[Slot], found: dict[NestedKey, Stored], rule: LoneAgent) -> bool:
    """A lone agent's axis must stay, since settings such as `normalize_advantage_exclude_dims` count it."""
    slots = [slot for slot in slots if slot.role in ("action", "log_prob") or slot.event]
    spare = [len(found[slot.key].rest) - len(slot.agents) - len(slot.event) for slot in slots]
    if rule != "if every entry has it":
        return rule == "always" or len(batch) < 2 or max([0, *spare]) > 0
    # An action `[B, 1]` alone is too common to mean an agent, so a scalar must have the axis too.
    has_scalar = any([slot.role not in ("action", "log_prob") for slot in slots])  # noqa: C419
    return has_scalar and spare == [1] * len(spare)


def _starts_all(start: Shape, shapes: list[Shape]) -> bool:
    return [shape[: len(start)] for shape in shapes] == [start] * len(shapes)


def _longest(shapes: list[Shape]) -> Shape:
    longest: Shape = ()
    for shape in shapes:
        longest = shape if len(shape) > len(longest) else longest
    return longest
