"""What the terms of an on-policy loss share: the batch of a call, a user's methods, and the reduction."""

import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, skip_existing
from torch import Tensor
from torchrl.objectives import LossModule

from ..._private import CURRENT_LOG_PROB, LOG_WEIGHT, REDUCE
from ..._tensors import any_agent, dense, keep, label, listed, parts
from ..._versions import HAS_LOSS_MASKS
from ...errors import ShapeError
from ...kernels.loss_reference import reduce
from ..batch.align import Batch, align, blank
from ..batch.planning import plan_for
from ..processes import Tally, group_of

POLICY_ROWS, CRITIC_ROWS, TEAM_ROWS = range(3)


def begin(loss: LossModule, data: TensorDictBase, outer: Batch | None, blanks: bool = True) -> Batch:
    """Plan and align `data`. `outer` is the batch of a method that made this call."""
    plan = plan_for(loss._shapes_kind, loss, data := dense(data))
    if plan.overridden and (LOG_WEIGHT in plan.overridden or CURRENT_LOG_PROB in plan.overridden):
        data = _with_dense_groups(data, plan.keys["action"])
    # Our own `forward` has marked the starts, and the actor may since have edited the observations.
    marked = None if outer is None or outer.for_user else outer.inputs.get("is_init", None)
    batch = align(plan, data, restarts=marked is None or data.get("is_init", None) is not marked)
    batch.data = batch.inputs.copy() if batch.inputs is data or plan.overridden else batch.inputs
    if outer is not None:
        batch.met = outer.met
    if (group := group_of(loss)) is not None:
        every = next(iter(batch.entries.values())).new_ones(plan.batch + plan.agents, dtype=torch.bool)
        policy, critic = keep(batch.policy_rows, every), keep(batch.critic_rows, every)
        counts = torch.stack([policy.sum(), critic.sum(), any_agent(critic, plan.batch).sum()])
        batch.group = Tally(group, counts)
    return blank(batch) if blanks or plan.actor is None or plan.overridden else batch


def _with_dense_groups(data: TensorDictBase, actions: NestedKey | list[NestedKey]) -> TensorDictBase:
    """TorchRL's methods read a lazy stack with its stacked axis first, so they would transpose the rows."""
    if isinstance(data, LazyStackedTensorDict) and data.stack_dim:
        data = dense(data, must=True)
    for path in map(parts, listed(actions)):
        for group in [path[:depth] for depth in range(1, len(path))]:
            if isinstance(found := data.get(group, None), LazyStackedTensorDict):
                data = data.copy().set(group, dense(found, must=True))
    return data


def stored(batch: Batch, name: str, fix: str) -> Tensor:
    """The aligned entry that a field of the loss's `tensor_keys` names."""
    if (tensor := batch.entries.get(key := batch.plan.keys[name])) is not None:
        return tensor
    if (found := batch.data.get(key, None)) is None:
        raise KeyError(f"The batch has no {label(key)}. {fix}")
    raise ShapeError(
        f"{label(key)} is a {type(found).__name__}, and not a tensor with one number for each row.",
        fix="If it holds several objectives, give each a loss of its own, or sum them.",
        entry=label(key),
    )


def handed_over(batch: Batch) -> TensorDictBase:
    """The batch for a user's method. What that method writes to it, later ones can read."""
    for change in batch.changes:
        if batch.data.get(change.key, None) is change.given:
            batch.data.set(change.key, change.aligned)
    return batch.data


def apart(network: TensorDictModuleBase, data: TensorDictBase) -> TensorDictBase:
    """A shallow copy, without the stored outputs that `network` would reuse under `set_skip_existing`."""
    stale = [key for key in network.out_keys if key not in network.in_keys] if skip_existing() else ()
    return data.exclude(*stale).copy() if stale else data.copy()


def once(batch: Batch, tensor: Tensor) -> Tensor:
    """A team's number, from `[*S, 1]` to `[*batch, 1]`."""
    ndim = len(batch.plan.batch)
    return tensor.flatten(ndim, -2).select(ndim, 0) if tensor.ndim > ndim + 1 else tensor


def rows_of(batch: Batch, which: int) -> Tensor | None:
    rows = batch.policy_rows if which == POLICY_ROWS else batch.critic_rows
    return any_agent(rows, batch.plan.batch) if which == TEAM_ROWS and rows is not None else rows


def reduced(loss: LossModule, batch: Batch, terms: Tensor, which: int = POLICY_ROWS) -> Tensor:
    """A loss from its `terms`, `[*S, 1]` or for `TEAM_ROWS` `[*batch, 1]`."""
    rows, plan = rows_of(batch, which), batch.plan
    if REDUCE not in plan.overridden:
        return in_group(loss, batch, reduce(rows, terms, loss.reduction), which)
    # TorchRL's finds the loss masks in the batch. With no reduction, a `mask` would make it drop rows.
    data, options = handed_over(batch), {}
    if which == TEAM_ROWS:
        data = data.exclude(*[entry.key for entry in plan.masks])
    if rows is not None and (which == TEAM_ROWS or rows is not batch.critic_rows or not HAS_LOSS_MASKS):
        terms, options = keep(rows, terms), {} if loss.reduction == "none" else {"mask": rows}
    return loss._shapes_run_step(batch, REDUCE, terms, data, **options).squeeze(-1)


def in_group(loss: LossModule, batch: Batch, own: Tensor, which: int) -> Tensor:
    """A loss that was reduced over this process's rows, as its part of the group's."""
    return batch.group.share(own, loss.reduction, which) if isinstance(batch.group, Tally) else own
