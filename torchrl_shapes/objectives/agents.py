"""Decides from shapes alone which axes of a batch count agents, and so what shape each entry must have."""

from typing import NamedTuple

from tensordict import NestedKey

from ..errors import ShapeError
from ..shapes import Shape, agent_axes, cached, solid
from .heads import Head, label

# An entry besides the heads': its key, its role (see `Slot`) and its axes after `S`.
Other = tuple[NestedKey, str, Shape]


class Stored(NamedTuple):
    """What is known of a stored tensor."""

    key: NestedKey
    rest: Shape  # its shape after the batch dims
    declared: Shape  # the batch dims that its nested TensorDict adds
    is_float: bool


class Slot(NamedTuple):
    """An entry must become `[*batch, *agents, *event]`."""

    key: NestedKey
    # "action", "log_prob", "mask" (of the loss), "column", or what an estimator reads: "reward" or "flag".
    role: str
    agents: Shape
    event: Shape


def not_an_index(key: NestedKey, shape: Shape, evidence: str) -> ShapeError:
    return ShapeError(
        f"{label(key)} {list(shape)} has an axis that {evidence} lacks, so it is not one index for each row. "
        'For one-hot actions use MaskedOneHotCategorical (action_space="one-hot" for Q-values), and for one '
        "index in each of several heads MaskedMultiCategorical."
    )


@cached
def plan(
    batch: Shape,
    stored: tuple[Stored, ...],
    all_heads: tuple[Head, ...],
    all_others: tuple[Other, ...],
    composite: bool,
    multi_agent: bool,
) -> tuple[Shape, tuple[Slot, ...]]:
    """Return the agent axes, and a slot for each head and other entry that is stored."""
    found = {entry.key: entry for entry in stored}
    heads = [head for head in all_heads if head.key in found]
    others = [other for other in all_others if other[0] in found]
    columns = tuple([found[key].rest for key, _, event in others if event])
    own = [_own_axes(batch, head, found, columns) for head in heads]

    if len(own) == 1 and not composite:
        axes = own[0]
    else:  # the heads' log-probs are summed over any axis that the advantage does not have
        axes = _longest([solid(rest) for rest in columns if _starts_all(solid(rest), own)])
    groups = [found[head.key].declared for head in heads]
    groups = [group for group in groups if _starts_all(group, groups)]
    declared = _longest(groups + [found[key].declared for key, _, _ in others])
    agents = declared + axes[len(solid(declared)) :]

    def slots(agents: Shape) -> list[Slot]:
        of_heads = [
            slot for head, axes in zip(heads, own, strict=True) for slot in _slots(head, axes, agents, found)
        ]
        return of_heads + [Slot(key, role, agents, event) for key, role, event in others]

    if not agents and _has_lone_agent(batch, slots(agents), found, multi_agent):
        agents = (1,)
    return agents, tuple(slots(agents))


def _own_axes(batch: Shape, head: Head, found: dict[NestedKey, Stored], columns: tuple[Shape, ...]) -> Shape:
    action = found[head.key]
    log_prob = found[head.log_prob].rest if head.log_prob in found else None
    if head.kind == "index" and log_prob is not None and len(solid(log_prob)) < len(solid(action.rest)):
        raise not_an_index(head.key, batch + action.rest, f"{label(head.log_prob)} {list(batch + log_prob)}")
    if head.kind == "one-hot" and log_prob is None and action.rest[-1:] != (1,):
        columns = ()
    if 1 < head.event_ndim <= len(action.rest) and log_prob is None:
        return solid(action.rest[: -head.event_ndim])
    joint = head.kind != "other" or not action.is_float
    return agent_axes(action.rest, head.kind != "index", joint, log_prob, columns)


def _slots(head: Head, own: Shape, agents: Shape, found: dict[NestedKey, Stored]) -> list[Slot]:
    action = found[head.key]
    agents = agents + own[len(solid(agents)) :]
    event = solid(action.rest)[len(solid(agents)) :]
    if 1 < head.event_ndim == len(action.rest) - len(agents):  # it counts size-1 axes too
        event = action.rest[len(agents) :]
    is_index = head.kind == "index" or (head.kind == "other" and not action.is_float)
    slots = [Slot(head.key, "action", agents, event if event or is_index else (1,))]
    if head.log_prob in found:
        # A plain Normal stores one log-prob for each component.
        per_component = solid(found[head.log_prob].rest) == solid(action.rest)
        slots.append(Slot(head.log_prob, "log_prob", agents, event if per_component else ()))
    return slots


def _has_lone_agent(
    batch: Shape, slots: list[Slot], found: dict[NestedKey, Stored], multi_agent: bool
) -> bool:
    """Whether a size-1 axis that no nested TensorDict declares is an agent axis all the same."""
    slots = [slot for slot in slots if slot.role in ("action", "log_prob") or slot.event]
    spare = [len(found[slot.key].rest) - len(slot.agents) - len(slot.event) for slot in slots]
    if multi_agent:
        return len(batch) < 2 or max([0, *spare]) > 0
    return len(spare) > 2 and spare == [1] * len(spare)


def _starts_all(start: Shape, shapes: list[Shape]) -> bool:
    return [shape[: len(start)] for shape in shapes] == [start] * len(shapes)


def _longest(shapes: list[Shape]) -> Shape:
    longest: Shape = ()
    for shape in shapes:
        longest = shape if len(shape) > len(longest) else longest
    return longest
