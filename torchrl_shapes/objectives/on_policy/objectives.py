"""The policy's part of each on-policy loss, from the batch and its normalised `advantage [*S, 1]`."""

from math import isnan

import torch
from torch import Tensor
from torchrl.objectives import LossModule

from ... import kernels
from ..._private import ENTROPY_COEFFS, LOG_PROBS, clip_epsilons
from ..._tensors import keep
from ..._versions import HAS_DELAYED_ACTOR, as_logged, with_params
from ...kernels.loss_reference import Ratio, clipped, kl_approx, mean, widened
from ...values import may_check
from ..batch.align import Batch, blank
from ..policy import run as policy
from . import policy_terms as terms
from .call import POLICY_ROWS, handed_over, in_group, reduced

Outputs = dict[str, Tensor]


def reinforce(loss: LossModule, batch: Batch, advantage: Tensor) -> Outputs:
    log_prob = terms.log_prob(batch, terms.distribution(loss, batch)).unsqueeze(-1)
    return {"loss_actor": reduced(loss, batch, -log_prob * advantage.detach())}


def a2c(loss: LossModule, batch: Batch, advantage: Tensor) -> Outputs:
    if LOG_PROBS in batch.plan.overridden:
        log_prob, dist = loss._shapes_run_step(batch, LOG_PROBS, handed_over(batch))
    else:
        dist = terms.distribution(loss, batch, is_apart=True)
        log_prob = terms.log_prob(batch, dist).unsqueeze(-1)
    log_prob, advantage = terms.paired(log_prob, advantage)
    objective = reduced(loss, batch, -log_prob * advantage)
    return {"loss_objective": objective} | terms.entropy_outputs(loss, batch, dist)


def _surrogate(ratio: Ratio) -> Tensor:
    return ratio.weighted(ratio.log_ratio).exp() * ratio.advantage


def ppo(loss: LossModule, batch: Batch, advantage: Tensor) -> Outputs:
    ratio, dist = terms.importance_ratio(loss, batch, advantage)
    objective, kl = reduced(loss, batch, -_surrogate(ratio)), kl_approx(batch.policy_rows, ratio)
    return {"loss_objective": objective, "kl_approx": kl} | terms.entropy_outputs(loss, batch, dist)


def kl_penalty(loss: LossModule, batch: Batch, advantage: Tensor) -> Outputs:
    """Schulman et al., 2017, section 4."""
    rows, previous = batch.policy_rows, terms.previous_distribution(loss, batch)
    ratio, dist = terms.importance_ratio(loss, batch, advantage)
    # As in TorchRL, the actor runs again, which dropout and running statistics show.
    kl = policy.divergence(batch, previous, terms.distribution(loss, batch), loss.samples_mc_kl).unsqueeze(-1)
    seen = keep(rows, kl.detach())
    sums = torch.stack([widened(seen).sum(), keep(rows, torch.ones_like(widened(seen))).sum()])
    found = torch.div(*(sums if batch.group is None else batch.group.total(sums)))  # NaN if no row counts
    objective = reduced(loss, batch, loss.beta * kl - _surrogate(ratio))
    factor = torch.ones_like(found).masked_fill(found < loss.dtarg / 1.5, loss.decrement)
    # Through `data`, as in TorchRL: the gradient then has the new `beta`.
    loss.beta.data.mul_(factor.masked_fill(found > loss.dtarg * 1.5, loss.increment))
    out = {"loss_objective": objective, "kl": seen, "kl_approx": kl_approx(rows, ratio)}
    return out | terms.entropy_outputs(loss, batch, dist)


def clip_ppo(loss: LossModule, batch: Batch, advantage: Tensor) -> Outputs:
    plan, rows = batch.plan, batch.policy_rows
    is_weighted = HAS_DELAYED_ACTOR and (loss.delay_actor or loss.max_importance_ratio is not None)
    if plan.overridden or is_weighted or getattr(loss, ENTROPY_COEFFS) is not None:
        advantage = advantage if plan.overridden else keep(rows, advantage)
        ratio, dist = terms.importance_ratio(loss, blank(batch), advantage)
        each, out = clipped(rows, ratio, clip_epsilons(loss))
        out |= {"loss_objective": reduced(loss, batch, each)} | terms.entropy_outputs(loss, batch, dist)
    else:
        out = _fused(loss, batch, advantage)
    if plan.turn is not None and rows is not None:
        # In games that start together, a player has no row at every other step.
        out["ESS"] = torch.where(rows.any(0), out["ESS"], mean(rows.any(0), out["ESS"]))
    return as_logged(out, loss)


def _fused(loss: LossModule, batch: Batch, advantage: Tensor) -> Outputs:
    plan, is_usual = batch.plan, batch.plan.actor is not None
    stored = terms.constant(plan.log_prob, policy.stored_log_prob(batch))
    logged: Outputs = {}
    if is_usual:
        with with_params(loss.actor_network_params if loss.functional else None, plan.networks[0]):
            log_prob, entropy = policy.scores(batch, batch.data)
    else:
        log_prob = terms.log_prob(batch, dist := terms.distribution(loss, batch))
        if loss.entropy_bonus:
            entropy, logged = terms.summed(batch, terms.entropies(loss, batch, dist))
            entropy = entropy.squeeze(-1)
    tables = batch.policy_rows, log_prob, entropy if loss.entropy_bonus else None, stored, advantage
    settings = *clip_epsilons(loss), loss.entropy_coeff if loss.entropy_bonus else None
    out = kernels.clipped_objective(tables, settings, loss.reduction, is_usual)
    if is_usual and may_check(log_prob) and isnan(out["kl_approx"].item()):
        terms.log_prob(blank(batch), terms.distribution(loss, batch))  # which names a bad action
    for name in ("loss_objective", "loss_entropy")[: 1 + bool(loss.entropy_bonus)] if batch.group else ():
        out[name] = in_group(loss, batch, out[name], POLICY_ROWS)
    return out | logged
