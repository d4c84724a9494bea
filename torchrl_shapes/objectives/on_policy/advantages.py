"""Normalises the advantages of an on-policy loss, over the rows that count."""

import warnings
from math import prod

from torch import Tensor
from torch.compiler import is_compiling
from torchrl.objectives import LossModule, PPOLoss

from ... import kernels
from ..._private import NORMALIZE_ADVANTAGE, SCALE, STANDARDIZE
from ..._tensors import any_agent, keep
from ..._versions import SHIFTED_VALID
from ...errors import ShapeError
from ...kernels.loss_reference import standardize
from ..batch.align import Batch, conform
from . import normalisers
from .call import handed_over, once, stored

_ACROSS_AGENTS = (
    "Advantages are normalised across agents. To normalise each agent's own, give the loss "
    "normalize_advantage_exclude_dims=(-2,)."
)


def normalized(loss: LossModule, batch: Batch, is_estimated: bool) -> Tensor:
    """`[*S, 1]`, the advantage, normalised as the loss's settings say."""
    plan, advantage = batch.plan, stored(batch, "advantage", "Name it with set_keys(advantage=...).")
    if NORMALIZE_ADVANTAGE in plan.overridden:
        given = advantage, handed_over(batch)
        return loss._shapes_run_step(batch, NORMALIZE_ADVANTAGE, *given, update_norm=is_estimated)
    if SCALE in loss._shapes_steps and loss.advantage_norm is not None:
        if SCALE in plan.overridden:
            return loss._shapes_run_step(batch, SCALE, advantage, handed_over(batch), update=is_estimated)
        return scaled(loss, batch, advantage, is_estimated)
    if not isinstance(loss, PPOLoss) or not loss.normalize_advantage:
        return advantage
    # Players who take turns are meant to be normalised together.
    is_across = prod(plan.agents) > 1 and plan.keys["advantage"] not in plan.team_wide and plan.turn is None
    if is_across and not len(loss.normalize_advantage_exclude_dims) and not is_compiling():
        warnings.warn(_ACROSS_AGENTS, stacklevel=2)
    if STANDARDIZE in plan.overridden and (advantage.numel() > 1 or batch.group is not None):
        return loss._shapes_run_step(batch, STANDARDIZE, advantage, handed_over(batch))
    return standardized(loss, batch, advantage)


def standardized(loss: LossModule, batch: Batch, advantage: Tensor) -> Tensor:
    plan, rows, shape, (floor, less) = batch.plan, batch.policy_rows, advantage.shape, (1e-6, 1)
    if STANDARDIZE in loss._shapes_steps and (marks := batch.data.get(SHIFTED_VALID, None)) is not None:
        floor, less = 1e-4, 0  # beside that entry, TorchRL divides by the count and not by one less
        if SHIFTED_VALID not in batch.entries:
            rows = keep(rows, conform(SHIFTED_VALID, marks.bool(), plan.batch, plan.agents, ()))
    exclude, key = loss.normalize_advantage_exclude_dims, plan.keys["advantage"]
    if key in plan.team_wide:
        ones = (1,) * len(plan.agents)
        advantage = once(batch, advantage).reshape(*plan.batch, *ones, 1)
        rows = None if rows is None else any_agent(rows, plan.batch).reshape(plan.batch + ones)
    ndim = advantage.ndim
    if len(exclude) and not plan.agents:  # the setting counts the axis of a lone agent, if only this has it
        ndim = max([ndim, *[len(plan.shape(entry)) for entry in plan.entries if entry.key == key]])
    if len(exclude) and not -ndim <= min(exclude) <= max(exclude) < ndim:
        raise ShapeError(
            f"normalize_advantage_exclude_dims={tuple(exclude)} is out of bounds for the advantage "
            f"{list(shape)}.",
            fix="Name its axes. The agents' is -2.",
            entry="normalize_advantage_exclude_dims",
        )
    dims = [dim for dim in range(advantage.ndim) if dim not in exclude and dim - ndim not in exclude]
    if advantage.requires_grad:
        advantage = keep(rows, advantage)
    if batch.group is not None and 0 in dims:  # the processes share out the first dim
        total = batch.group.total
        scores = standardize(rows, advantage, dims, floor, less, keeps_lone=True, over_processes=total)
    elif advantage.numel() > 1:
        scores = kernels.normalized_advantage(rows, advantage, dims, floor, less)
    else:
        scores = advantage
    return scores if scores.shape == shape else scores.expand(shape)


def scaled(loss: LossModule, batch: Batch, advantage: Tensor, update: bool) -> Tensor:
    if update and loss.training:
        target = stored(batch, "value_target", "advantage_norm takes its statistics from it.")
        normalisers.update(loss.advantage_norm, target, batch.policy_rows, batch.group)
    return advantage / loss.advantage_norm.scale()
