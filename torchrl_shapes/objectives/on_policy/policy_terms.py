"""Runs the actor of an on-policy loss, and gives its log-probs, importance ratios and entropies.

Where a subclass overrides one of TorchRL's methods, that method runs in place of ours.
"""

from functools import partial
from math import prod

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, composite_lp_aggregate, set_composite_lp_aggregate
from torch import Tensor
from torch.distributions import Distribution
from torchrl.objectives import LossModule, PPOLoss

from ..._private import CURRENT_LOG_PROB, ENTROPY, ENTROPY_BONUS, ENTROPY_COEFFS, LOG_WEIGHT, WEIGH_ENTROPY
from ..._tensors import has, keep, label, suffixed
from ..._versions import HAS_DELAYED_ACTOR, composite_entropy, with_params
from ...distributions.base import MaskedDistribution
from ...distributions.composite import MaskedComposite
from ...errors import ShapeError
from ...kernels.loss_reference import Ratio, mean
from ..batch.align import Batch, restored
from ..batch.networks import steps
from ..policy import run as policy
from .call import apart, handed_over, reduced


def distribution(
    loss: LossModule, batch: Batch, params: TensorDictBase | None = None, is_apart: bool = False
) -> Distribution:
    """The policy's distribution, under `params` or else those that it trains.

    With `is_apart`, the critic does not see what the actor writes.
    """
    actor = batch.plan.networks[0]
    if batch.plan.overridden:  # a user's method may have left aligned entries
        batch.data = restored(batch, batch.data)
    with with_params(loss.actor_network_params if params is None and loss.functional else params, actor):
        return policy.distribution(batch, actor, apart(actor, batch.data) if is_apart else batch.data)


def previous_distribution(loss: LossModule, batch: Batch) -> Distribution:
    """The distribution that KLPEN stays close to."""
    if HAS_DELAYED_ACTOR and loss.delay_actor:
        with torch.no_grad():
            return distribution(loss, batch, loss.target_actor_network_params)
    actor = batch.plan.networks[0]
    if absent := [key for key in getattr(steps(actor)[-1], "in_keys", ()) if not has(batch.data, key)]:
        raise KeyError(
            f"The batch has no {', '.join(map(label, absent))}, from which {type(loss).__name__} builds the "
            "distribution that collected it. Keep the actor's outputs in the batch."
        )
    return policy.stored_distribution(batch, actor, batch.data)


def log_prob(batch: Batch, dist: Distribution) -> Tensor:
    """`[*S]`, of the stored action."""
    for head in batch.plan.heads:
        constant(head.key, batch.entries[batch.plan.action(head.key).key])
    return policy.log_prob(batch, dist)


def constant(key: object, tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        raise RuntimeError(f"The stored {key!r} requires grad. Collect under torch.no_grad(), or detach it.")
    return tensor


def importance_ratio(loss: LossModule, batch: Batch, advantage: Tensor) -> tuple[Ratio, Distribution]:
    """PPO's ratio for `advantage`, and the policy's distribution."""
    if LOG_WEIGHT in batch.plan.overridden or CURRENT_LOG_PROB in batch.plan.overridden:
        found = loss._shapes_run_step(batch, LOG_WEIGHT, handed_over(batch), adv_shape=advantage.shape[:-1])
        log_ratio, dist, kl, *weight = found
        return Ratio(*paired(log_ratio, advantage), weight[0] if weight else None, kl), dist
    proximal = stored = constant(batch.plan.log_prob, policy.stored_log_prob(batch))
    current, log_weight = log_prob(batch, dist := distribution(loss, batch)), None
    if HAS_DELAYED_ACTOR and loss.delay_actor:  # the clipped ratio is then to the target actor
        with torch.no_grad():
            proximal = log_prob(batch, distribution(loss, batch, loss.target_actor_network_params))
        log_weight = (proximal - stored).unsqueeze(-1)
    log_ratio = (current - proximal).unsqueeze(-1)
    if HAS_DELAYED_ACTOR and (limit := loss.max_importance_ratio) is not None:
        room = limit.log() - log_ratio.detach()
        log_weight = room.clamp(max=0) if log_weight is None else torch.minimum(log_weight, room)
    return Ratio(*paired(log_ratio, advantage), log_weight), dist


def paired(term: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
    """The two in one shape. A user's method may give either of them further axes, or fewer."""
    if term.shape == advantage.shape:
        return term, advantage
    ndim = max(term.ndim, advantage.ndim)
    first, second = (x.reshape(*x.shape[:-1], *[1] * (ndim - max(x.ndim, 1)), -1) for x in (term, advantage))
    if prod(map(max, first.shape, second.shape)) > max(term.numel(), advantage.numel()):
        raise ShapeError(
            f"A method that the subclass overrides gave log-probs {list(term.shape)} for the advantage "
            f"{list(advantage.shape)}, and their product would pair rows that do not belong together.",
            fix="Give both one number for each row, with a last axis of size 1.",
        )
    first, second = torch.broadcast_tensors(first, second)
    return first, second


def entropy_outputs(loss: LossModule, batch: Batch, dist: Distribution) -> dict[str, Tensor]:
    if not loss.entropy_bonus:
        return {}
    total, out = summed(batch, each := entropies(loss, batch, dist))
    if WEIGH_ENTROPY in batch.plan.overridden:
        bonus = loss._shapes_run_step(batch, WEIGH_ENTROPY, each)
    elif isinstance(loss, PPOLoss) and getattr(loss, ENTROPY_COEFFS) is not None:
        bonus = getattr(loss, WEIGH_ENTROPY)(each)
    else:
        bonus = -loss.entropy_coeff * total
    entropy = mean(batch.policy_rows, total.detach())
    return out | {"entropy": entropy, "loss_entropy": reduced(loss, batch, bonus)}


def summed(batch: Batch, each: Tensor | TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
    """The entropy `[*S, 1]` of all heads, and what is logged of each."""
    if isinstance(each, Tensor):
        return each, {}
    logged = each.detach().apply(lambda head: keep(batch.policy_rows, head))
    heads = [head[..., None].flatten(each.ndim) for head in each.values(True, True)]
    return torch.cat(heads, -1).sum(-1), {"composite_entropy": logged}  # TensorDict's sum may not compile


def entropies(loss: LossModule, batch: Batch, dist: Distribution) -> Tensor | TensorDictBase:
    """`[*S, 1]`, or that for each head. TorchRL's method estimates it where there is no formula."""
    is_ppo, rows = isinstance(loss, PPOLoss), torch.Size(batch.plan.batch + batch.plan.agents)
    name, options = (ENTROPY, {"adv_shape": rows}) if is_ppo else (ENTROPY_BONUS, {})
    is_users = name in batch.plan.overridden
    if not is_users and isinstance(dist, MaskedDistribution):
        return dist.entropy().unsqueeze(-1)
    if not is_users and isinstance(dist, MaskedComposite):
        if not is_ppo or (composite_lp_aggregate() and getattr(loss, ENTROPY_COEFFS) is None):
            return dist.entropy(loss.samples_mc_entropy).unsqueeze(-1)
        each = dist._entropies(loss.samples_mc_entropy)
        return TensorDict({suffixed(key, "_entropy"): x for key, x in each.items()}, rows).unsqueeze(-1)
    try:
        step = partial(loss._shapes_run_step, batch, name) if is_users else getattr(loss, name)
        return step(dist, **options)
    except NotImplementedError:
        if not isinstance(dist, CompositeDistribution):
            raise
    # A2C estimates a composite's entropy with `rsample`, which discrete heads lack.
    with set_composite_lp_aggregate(True):
        return composite_entropy(dist, loss.samples_mc_entropy).unsqueeze(-1)
