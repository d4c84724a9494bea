"""Decides which axes of a batch count agents, and so what shape each entry must have."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from ..._tensors import label, listed, regular
from ...errors import ShapeError
from ...shapes import Shape, agent_axes, squeezed
from .plan import Entry, Head, LoneAgent, Plan

USE_INDEPENDENT = (
    "For one log-prob over all cells of a grid, build torch.distributions.Independent(distribution, 1) in "
    "the actor."
)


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


def lay_out(plan: Plan, data: TensorDictBase, lone_agent: LoneAgent = "if every entry has it") -> Plan:
    """`plan` with the shapes of its actions, log-probs and `wanted` entries, as far as `data` has them."""
    batch, heads = tuple(data.batch_size), plan.heads
    for head in heads:
        if head.mask is not None:
            regular(data, head.mask)
    others = _found(data, plan.wanted)
    actions = {x.key: x for x in _found(data, [Entry(head.key, "action") for head in heads])}
    log_probs = {x.key: x for x in _found(data, [Entry(x.log_prob, "log_prob") for x in heads if x.log_prob])}
    stored = [(x, actions[x.key], log_probs.get(x.log_prob)) for x in heads if x.key in actions]
    scalars = tuple([entry.stored for entry in others if entry.event and entry.per_agent])
    own = [_own_axes(batch, *each, scalars) for each in stored]

    if len(own) == 1 and not plan.composite:
        axes = own[0]
    else:  # the heads' log-probs are summed over any axis that the advantage does not have
        axes = _longest([squeezed(rest) for rest in scalars if _starts_all(squeezed(rest), own)])
    groups = [action.declared for action in actions.values()]
    groups = [group for group in groups if _starts_all(group, groups)]
    declared = _longest(groups + [entry.declared for entry in others])
    agents = declared + axes[len(squeezed(declared)) :]

    def planned(agents: Shape) -> list[Entry]:
        found = []
        for each, axes in zip(stored, own, strict=True):
            found += _planned_head(*each, agents + axes[len(squeezed(agents)) :], plan.sums_log_probs)
        return found + [entry._replace(agents=agents if entry.per_agent else ()) for entry in others]

    if not agents and _has_lone_agent(batch, planned(agents), lone_agent):
        agents = (1,)
    entries = [x._replace(is_ready=_is_ready(plan, x, data.get(x.key).dtype)) for x in planned(agents)]
    turns = [entry for entry in entries if entry.role == "turn"]
    found = [entry.key for entry in entries]
    options = listed(plan.log_prob), [x.log_prob for x in heads]
    whole = [keys for keys in options if all([key in found for key in keys])]
    return plan._replace(
        batch=batch,
        agents=agents,
        entries=tuple(entries),
        masks=tuple([entry for entry in entries if entry.role == "mask"]),
        turn=turns[0] if turns else None,
        log_probs=tuple(whole[0]) if whole else (),
        team_wide=tuple([entry.key for entry in entries if comes_once(entry.stored, agents)]),
    )


def _is_ready(plan: Plan, entry: Entry, dtype: torch.dtype) -> bool:
    if entry.stored != entry.agents + entry.event:
        return False
    if entry.role == "action":
        return dtype == torch.int64 or plan.head(entry.key).kind != "index"
    if entry.role == "log_prob":
        return not (entry.event and plan.sums_log_probs)
    return dtype == torch.bool or entry.role not in ("flag", "mask")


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
    scored = None if log_prob is None else log_prob.stored
    return agent_axes(rest, head.kind != "index", joint, scored, scalars)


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
    has_scalar = any([entry.role not in ("action", "log_prob") for entry in entries])
    return has_scalar and spare == [1] * len(spare)


def signal_axes(
    data: TensorDictBase, keys: Sequence[NestedKey], tensors: list[Tensor], agent_dim: int | None, time: int
) -> tuple[Shape, Shape]:
    """The agent axes and the last axis for an estimator's `tensors`, of which the values come last.

    `agent_dim` is that of `MultiAgentGAE`. It must never fall on `time`, so a lone agent gets an axis.
    """
    ndim = data.ndim
    rests = [tuple(x.shape[ndim:]) for x in tensors]
    declared = _longest([declared_agents(data, key) for key in keys if not isinstance(key, str)])
    is_wide = rests[-1][-1:] > (1,)  # several objectives, or agents: as TorchRL has them
    if agent_dim is None:
        is_usual = rests[0] == (1, 1) or (not declared and (is_wide or rests[0] == (1,)))
        is_as_given = is_usual and rests == rests[:1] * len(rests)
    else:
        is_as_given = is_wide and (agent_dim % tensors[-1].ndim >= ndim)
    if is_as_given:
        return rests[-1][:-1], rests[-1][-1:]
    agents = declared + _longest([squeezed(rest) for rest in rests])[len(squeezed(declared)) :]
    is_lone = agent_dim is not None and (agent_dim % (ndim + 1) == time or len(_longest(rests)) > 1)
    return agents or (1,) * is_lone, (1,)


def _starts_all(start: Shape, shapes: list[Shape]) -> bool:
    return [shape[: len(start)] for shape in shapes] == [start] * len(shapes)


def _longest(shapes: list[Shape]) -> Shape:
    longest: Shape = ()
    for shape in shapes:
        longest = shape if len(shape) > len(longest) else longest
    return longest
