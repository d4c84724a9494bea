"""Normalises the advantages of an actor-critic loss, over the rows that count."""

import warnings
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torchrl.objectives import PPOLoss

from .._private import NORMALIZE_ADVANTAGE, SCALE, STANDARDIZE
from .._tensors import has
from .._versions import SHIFTED_VALID
from . import maths, normalisers, processes
from .terms import Terms

_ACROSS_AGENTS = (
    "Advantages are normalised across agents. To normalise each agent's own, give the loss "
    "normalize_advantage_exclude_dims=(-2,)."
)


def normalized(terms: Terms) -> Tensor:
    """`[*S, 1]`, the advantage, normalised as the loss's settings say."""
    loss = terms.loss
    advantage = terms.stored(terms.keys.advantage, "Name it with set_keys(advantage=...).")
    if NORMALIZE_ADVANTAGE in terms.overridden:
        return terms.run(NORMALIZE_ADVANTAGE, advantage, terms.aligned(), update_norm=terms.is_estimated)
    if SCALE in loss._shapes_steps and loss.advantage_norm is not None:
        if SCALE in terms.overridden:
            return terms.run(SCALE, advantage, terms.aligned(), update=terms.is_estimated)
        return scaled(terms, advantage, terms.is_estimated)
    is_alone = advantage.numel() <= 1 and terms.tally is None
    if not isinstance(loss, PPOLoss) or not loss.normalize_advantage or is_alone:
        return advantage
    plan = terms.batch.plan
    is_across = prod(plan.agents) > 1 and terms.keys.advantage not in plan.team_wide
    if is_across and not len(loss.normalize_advantage_exclude_dims) and not is_compiling():
        warnings.warn(_ACROSS_AGENTS, stacklevel=2)
    if STANDARDIZE in terms.overridden:
        return terms.run(STANDARDIZE, advantage, terms.aligned())
    return standardized(terms, advantage)


def standardized(terms: Terms, advantage: Tensor) -> Tensor:
    loss, batch, plan = terms.loss, terms.batch, terms.batch.plan
    rows, exclude = batch.policy_mask, loss.normalize_advantage_exclude_dims
    if batch.on_turn is None and not exclude and plan.is_team_wide(terms.keys.advantage):
        return terms.for_each_agent(_scores(terms, terms.once(rows), terms.once(advantage), ()))
    # Under this mask alone, TorchRL divides by the number of rows and not by one less. That is as right.
    is_theirs = batch.on_turn is None and STANDARDIZE in loss._shapes_steps and has(terms.data, SHIFTED_VALID)
    is_theirs = is_theirs and (plan.masks == (SHIFTED_VALID,) or (rows is None and terms.tally is None))
    if is_theirs and terms.tally is None:
        return getattr(loss._shapes_base, STANDARDIZE)(loss, advantage, batch.tensordict())
    return _scores(terms, rows, advantage, exclude, is_theirs)


def _scores(
    terms: Terms, rows: Tensor | None, advantage: Tensor, exclude: Sequence[int], is_theirs: bool = False
) -> Tensor:
    dims = maths.other_dims(advantage, exclude)
    if terms.tally is None or 0 not in dims:  # the processes share out the first dim
        return maths.standardize_advantage(rows, advantage, dims)
    if is_theirs:
        return processes.standardize(terms.tally, rows, advantage, dims, 1e-4, less=0)[0]
    scores, count = processes.standardize(terms.tally, rows, advantage, dims, 1e-6)
    return torch.where(count > 1, scores, advantage)


def scaled(terms: Terms, advantage: Tensor, update: bool) -> Tensor:
    norm = terms.loss.advantage_norm
    if update and terms.loss.training:
        target = terms.stored(terms.keys.value_target, "advantage_norm takes its statistics from it.")
        normalisers.update(norm, target, terms.batch.policy_mask, terms.batch.group)
    return advantage / norm.scale()
