"""Gets what an actor-critic loss computes with: log-probs, entropies and values.

Where a subclass overrides one of TorchRL's steps, that step runs in place of ours.
"""

from functools import partial
from math import prod
from typing import Any, TypeVar

import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDict, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    TensorDictModuleBase,
    set_composite_lp_aggregate,
    skip_existing,
)
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution
from torchrl.objectives import A2CLoss, LossModule, PPOLoss

from .. import kernels
from .._private import (
    CRITIC_INPUTS,
    CURRENT_LOG_PROB,
    ENTROPY,
    ENTROPY_BONUS,
    ENTROPY_COEFFS,
    HAS_CRITIC,
    LOG_WEIGHT,
    REDUCE,
    WEIGH_ENTROPY,
    constant_clip_bounds,
    estimator_params,
)
from .._tensors import any_agent, dense, has, join, keep, label, parts, regular, suffixed
from .._versions import HAS_DELAYED_ACTOR, HAS_LOSS_MASKS, composite_entropy, with_params
from ..distributions.base import MaskedDistribution
from ..distributions.composite import MaskedComposite
from ..errors import ShapeError
from . import maths, normalisers, policy, processes
from .align import POLICY_ROWS, TEAM_ROWS, VALID_ROWS, AlignedBatch, conform
from .masking import rows_of
from .networks import plain, steps
from .plan import comes_once
from .subclass import shallow_copy

Outputs = dict[str, Tensor]
_Optional = TypeVar("_Optional", Tensor, Tensor | None)


class Terms:
    """One call of `loss` on `data`. `outer` is the batch of a user's method that made the call.

    Attributes:
        data: the batch in the caller's shapes, which the networks read and write to.
        overridden: the names of TorchRL's steps that a user replaced.
        tally: sums over the loss's process group, or None if it has none.
    """

    def __init__(self, loss: LossModule, data: TensorDictBase, outer: AlignedBatch | None) -> None:
        cls, own, adapter = type(loss), vars(loss), loss._shapes_adapter
        self.loss, self.keys, self.is_estimated = loss, loss.tensor_keys, False
        self.overridden = [
            name for name, step in cls._shapes_steps.items() if name in own or getattr(cls, name) is not step
        ]
        if LOG_WEIGHT in self.overridden or CURRENT_LOG_PROB in self.overridden:
            data = _with_dense_groups(data, self.keys.action)
        # Our own `forward` has marked the starts, and the actor may since have edited the observations.
        marked = None if outer is None or outer.for_user else outer.inputs.get("is_init", None)
        is_marked = marked is not None and data.get("is_init", None) is marked
        self._align(adapter.prepared(loss, data, restarts=not is_marked))
        if outer is not None:
            self.batch.met = outer.met

    def _align(self, data: TensorDictBase) -> None:
        adapter = self.loss._shapes_adapter
        self.batch: AlignedBatch = adapter.align(self.loss, data, reads_any=bool(self.overridden))
        is_ours = self.batch.inputs is not data and not self.overridden
        self.data = self.batch.inputs if is_ours else self.batch.inputs.copy()
        group = self.batch.group
        self.tally = None if group is None else processes.Tally(group, self.batch.counts())

    def aligned(self) -> TensorDictBase:
        """The batch for a user's step. What that step writes to it, later steps can read."""
        for change in self.batch.changes:
            if self.data.get(change.key, None) is change.given:
                self.data.set(change.key, change.aligned)
        return self.data

    def run(self, step: str, *args: object, **kwargs: object) -> Any:
        """Run a user's step."""
        return self.loss._shapes_run_step(self.batch, step, *args, **kwargs)

    def stored(self, key: NestedKey, fix: str) -> Tensor:
        if (tensor := self.batch.entries.get(join(key))) is not None:
            return tensor
        if (found := self.data.get(key, None)) is None:
            raise KeyError(f"The batch has no {label(key)}. {fix}")
        raise ShapeError(
            f"{label(key)} is a {type(found).__name__}, and not a tensor with one number for each row.",
            fix="If it holds several objectives, give each a loss of its own, or sum them.",
            entry=label(key),
        )

    def reduced(self, terms: Tensor, is_critics: bool = False) -> Tensor:
        """A loss from its `terms [*S, 1]`. The critic's count off turn too."""
        batch, reduction = self.batch, self.loss.reduction
        rows = rows_of(batch.valid, terms, batch.plan.batch) if is_critics else batch.policy_mask
        if REDUCE not in self.overridden:
            is_by_team = terms.shape[: len(size := batch.plan.batch + batch.plan.agents)] != size
            which = POLICY_ROWS if not is_critics else TEAM_ROWS if is_by_team else VALID_ROWS
            return self._in_group(maths.reduce(rows, terms, reduction), which)
        # TorchRL's finds the loss masks in the batch. With no reduction, a `mask` would make it drop rows.
        is_told = rows is not None and (rows is batch.on_turn or not HAS_LOSS_MASKS)
        options = {"mask": rows} if is_told and reduction != "none" else {}
        terms = self.for_each_agent(terms) if is_critics and rows is not None else terms
        terms = keep(rows, terms) if is_told else terms
        return self.run(REDUCE, terms, self.aligned(), **options).squeeze(-1)

    def _in_group(self, own: Tensor, which: int) -> Tensor:
        """A loss that was reduced over this process's rows, as its part of the group's."""
        return own if self.tally is None else self.tally.weighted(own, self.loss.reduction, which)

    def estimate_missing_advantage(self) -> None:
        loss = self.loss
        if self.data.get(self.keys.advantage, None) is not None:
            return
        if loss.critic_network is None:
            raise RuntimeError(
                f"The batch has no {label(self.keys.advantage)}, and the loss has no critic "
                "to estimate it with. Run a value estimator first."
            )
        target_params = loss.target_critic_network_params if loss.functional else None
        loss.value_estimator(self.data, params=estimator_params(loss), target_params=target_params)
        self._align(self.data)
        self.is_estimated = True

    # The policy

    def distribution(self, params: TensorDictBase | None = None, is_apart: bool = False) -> Distribution:
        """The policy's distribution, under `params` or else those that it trains.

        With `is_apart`, the critic does not see what the actor writes.
        """
        loss, actor = self.loss, plain(self.loss.actor_network)
        if params is None and loss.functional:
            params = loss.actor_network_params
        if self.overridden:  # a user's step may have left aligned entries
            self.data = self.batch.restore(self.data)
        with with_params(params, actor):
            return policy.distribution(self.batch, actor, _apart(actor, self.data) if is_apart else self.data)

    def previous_distribution(self) -> Distribution:
        """The distribution that KLPEN stays close to."""
        if HAS_DELAYED_ACTOR and self.loss.delay_actor:
            with torch.no_grad():
                return self.distribution(self.loss.target_actor_network_params)
        actor = plain(self.loss.actor_network)
        if absent := [key for key in getattr(steps(actor)[-1], "in_keys", ()) if not has(self.data, key)]:
            raise KeyError(
                f"The batch has no {', '.join(map(label, absent))}, from which "
                f"{type(self.loss).__name__} builds the distribution that collected it. Keep the actor's "
                "outputs in the batch."
            )
        return policy.stored_distribution(self.batch, actor, self.data)

    def log_prob(self, dist: Distribution) -> Tensor:
        """`[*S]`, of the stored action."""
        for head in self.batch.plan.heads:
            _require_constant(head.key, self.batch.entries.get(head.key))
        return policy.log_prob(self.batch, dist)

    def _stored_log_prob(self) -> Tensor:
        key = self.keys.sample_log_prob
        if (stored := policy.stored_log_prob(self.batch, key)) is None:
            raise KeyError(f"{policy.missing_log_prob(self.batch, key)} {policy.STORE_LOG_PROB}")
        _require_constant(key, stored)
        return stored

    def ratio(self, advantage: Tensor, dist: Distribution | None = None) -> tuple[maths.Ratio, Distribution]:
        """PPO's importance ratio for `advantage`, and the policy's distribution, which may be given."""
        loss = self.loss
        if LOG_WEIGHT in self.overridden or CURRENT_LOG_PROB in self.overridden:
            log_ratio, own, kl, *weight = self.run(LOG_WEIGHT, self.aligned(), adv_shape=advantage.shape[:-1])
            return maths.Ratio(*paired(log_ratio, advantage), weight[0] if weight else None, kl), own
        stored = self._stored_log_prob()
        dist = self.distribution() if dist is None else dist
        log_prob, proximal, log_weight = self.log_prob(dist), stored, None
        if HAS_DELAYED_ACTOR and loss.delay_actor:  # the clipped ratio is then to the target actor
            with torch.no_grad():
                proximal = self.log_prob(self.distribution(loss.target_actor_network_params))
            log_weight = (proximal - stored).unsqueeze(-1)
        log_ratio = (log_prob - proximal).unsqueeze(-1)
        if HAS_DELAYED_ACTOR and (limit := loss.max_importance_ratio) is not None:
            room = limit.log() - log_ratio.detach()
            log_weight = room.clamp(max=0) if log_weight is None else torch.minimum(log_weight, room)
        return maths.Ratio(*paired(log_ratio, advantage), log_weight), dist

    def fused_objective(self, advantage: Tensor) -> tuple[Outputs | None, Distribution | None]:
        """ClipPPO's outputs for its policy, if a kernel can give them. Else any distribution built so far."""
        loss, batch = self.loss, self.batch
        is_weighted = HAS_DELAYED_ACTOR and (loss.delay_actor or loss.max_importance_ratio is not None)
        if self.overridden or is_weighted or getattr(loss, ENTROPY_COEFFS) is not None or is_compiling():
            return None, None
        stored, actor = self._stored_log_prob(), plain(loss.actor_network)
        with with_params(loss.actor_network_params if loss.functional else None, actor):
            found, build = policy.operands(batch, actor, self.data)
        if found is not None and (bounds := constant_clip_bounds(loss)) is not None:
            coeff = loss.entropy_coeff if loss.entropy_bonus else None
            given = batch.policy_mask, *found, stored, advantage, bounds, coeff
            if out := kernels.clipped_objective(*given, loss.reduction):
                for name in ("loss_objective", "loss_entropy")[: 1 + bool(loss.entropy_bonus)]:
                    out[name] = self._in_group(out[name], POLICY_ROWS)
                return out, None
        return None, build()

    def mean_divergence(self, kl: Tensor) -> tuple[Tensor | None, Tensor]:
        """The rows and the `kl [*S, 1]` whose mean steers KLPEN's penalty. A process group is one row."""
        rows = self.batch.policy_mask
        if self.tally is None:
            return rows, kl
        count, mean, _ = processes.moments(self.tally, rows, kl, range(kl.ndim))
        return count.flatten() > 0, mean.flatten().to(kl.dtype)

    def entropy_outputs(self, dist: Distribution) -> Outputs:
        loss, rows = self.loss, self.batch.policy_mask
        if not loss.entropy_bonus:
            return {}
        entropy = each = self._entropy(dist)
        out = {}
        if not isinstance(each, Tensor):
            out["composite_entropy"] = each.detach().apply(lambda head: keep(rows, head))
            entropy = each.sum(dim="feature", reduce=True)
        if WEIGH_ENTROPY in self.overridden:
            bonus = self.run(WEIGH_ENTROPY, each)
        elif isinstance(loss, PPOLoss) and getattr(loss, ENTROPY_COEFFS) is not None:
            bonus = getattr(loss, WEIGH_ENTROPY)(each)
        else:
            bonus = -loss.entropy_coeff * entropy
        return out | {"entropy": maths.mean(rows, entropy.detach()), "loss_entropy": self.reduced(bonus)}

    def _entropy(self, dist: Distribution) -> Tensor | TensorDictBase:
        """`[*S, 1]`, or that for each head. TorchRL's step estimates it where there is no formula."""
        loss, plan = self.loss, self.batch.plan
        is_ppo, rows = isinstance(loss, PPOLoss), torch.Size(plan.batch + plan.agents)
        step, options = (ENTROPY, {"adv_shape": rows}) if is_ppo else (ENTROPY_BONUS, {})
        if step not in self.overridden and isinstance(dist, MaskedDistribution):
            return dist.entropy().unsqueeze(-1)
        if step not in self.overridden and isinstance(dist, MaskedComposite):
            if not is_ppo or getattr(loss, ENTROPY_COEFFS) is None:
                return dist.entropy(loss.samples_mc_entropy).unsqueeze(-1)
            each = dist._entropies(loss.samples_mc_entropy)
            return TensorDict({suffixed(key, "_entropy"): x for key, x in each.items()}, rows).unsqueeze(-1)
        method = partial(self.run, step) if step in self.overridden else getattr(loss, step)
        try:
            return method(dist, **options)
        except NotImplementedError:
            if not isinstance(dist, CompositeDistribution):
                raise
        # A2C estimates a composite's entropy with `rsample`, which discrete heads lack.
        with set_composite_lp_aggregate(True):
            return composite_entropy(dist, loss.samples_mc_entropy).unsqueeze(-1)

    # The critic

    def critic_outputs(self, name: str) -> Outputs:
        if self.overridden:  # any of them may have edited the batch
            terms, *metrics = self.run("loss_critic", self.aligned())
            loss = self.reduced(self.once(terms) if self._is_for_team() else terms, is_critics=True)
        else:
            loss, *metrics = self.critic(is_reduced=True)
        named = zip((name, "value_clip_fraction", "explained_variance"), (loss, *metrics), strict=False)
        return {key: x for key, x in named if x is not None}

    def critic(self, is_reduced: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The value loss, the share of clipped values, and the explained variance."""
        loss, is_ppo = self.loss, isinstance(self.loss, PPOLoss)
        valid, target, value, old = self._critic_values()
        has_coeff = getattr(loss, HAS_CRITIC) if is_ppo else isinstance(loss, A2CLoss)
        coeff, is_logged = loss.critic_coeff if has_coeff else None, is_ppo and loss.log_explained_variance
        given = valid, target, value, loss.loss_critic_type, old, None if old is None else loss.clip_value
        if is_reduced and (found := kernels.value_loss(*given, coeff, loss.reduction)) is not None:
            return self._in_group(found[0], VALID_ROWS), found[1], found[2] if is_logged else None
        terms, clip_fraction = maths.value_loss(*given)
        terms = terms if coeff is None else coeff * terms
        explained = maths.explained_variance(valid, target, value) if is_logged else None
        return self.reduced(terms, is_critics=True) if is_reduced else terms, clip_fraction, explained

    def _critic_values(self) -> tuple[Tensor | None, Tensor, Tensor, Tensor | None]:
        """The valid rows, the target, the critic's value, and the stored value if that is clipped to."""
        loss, batch, plan, key = self.loss, self.batch, self.batch.plan, self.keys.value
        target = self.stored(self.keys.value_target, "Run a value estimator, which writes it.")
        if loss.clip_value and not has(self.data, key):  # callers know this error by TorchRL's words
            loss._shapes_base.loss_critic(loss, self.data)
        old = self.stored(key, "clip_value needs the collected values.") if loss.clip_value else None
        if isinstance(loss, PPOLoss) and loss.separate_losses:
            self.data, target = self.data.detach(), target.detach()
            old = None if old is None else old.detach()
        network = plain(loss.critic_network)
        with with_params(loss.critic_network_params if loss.functional else None, network):
            inputs = self.data if isinstance(loss, PPOLoss) else _apart(network, self.data)
            out = batch.run(network, inputs)
        if (value := regular(out, key)) is None:
            raise KeyError(f"The critic wrote no {label(key)}. Name its output with set_keys(value=...).")
        valid, value = batch.valid, batch.conform(key, value, plan.batch, plan.agents, (1,))
        self.data.set(key, value)
        if self._is_for_team():
            valid, old = self.once(valid), self.once(old)
            target, value = self.once(target), self.once(value)
        if CRITIC_INPUTS not in loss._shapes_steps:
            return valid, target, value, old
        norm, group = getattr(loss, "value_norm", None), batch.group
        if norm is not None and (valid is not None or group is not None):
            is_by_team = all([key in plan.team_wide for key in plan.masks])  # noqa: C419
            rows = any_agent(valid, plan.batch) if valid is not None and is_by_team else valid
            normalisers.update(norm, target, rows, group)
            loss = shallow_copy(loss, value_norm=normalisers.frozen(norm))
        target, value, old = getattr(loss, CRITIC_INPUTS)(target, value, old)
        return valid, target, value, old

    # Entries that came once for the whole team count once.

    def _is_for_team(self) -> bool:
        plan, value = self.batch.plan, self.batch.met.get(self.keys.value)
        is_central = value is not None and comes_once(value.stored, plan.agents)
        return is_central and plan.is_team_wide(self.keys.value_target)

    def once(self, tensor: _Optional) -> _Optional:
        """From `[*S, ...]` to `[*batch, ...]`."""
        plan = self.batch.plan
        if tensor is None or tensor.shape[: len(plan.batch + plan.agents)] != plan.batch + plan.agents:
            return tensor
        ndim = len(plan.batch)
        return tensor.flatten(ndim, ndim + len(plan.agents) - 1).select(ndim, 0)

    def for_each_agent(self, tensor: Tensor) -> Tensor:
        plan = self.batch.plan
        return conform("a term of the loss", tensor, plan.batch, plan.agents, (1,))


def paired(term: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
    """The two in one shape. A user's step may give either of them further axes, or fewer."""
    if term.shape == advantage.shape:
        return term, advantage
    ndim = max(term.ndim, advantage.ndim)
    first, second = (x.reshape(*x.shape[:-1], *[1] * (ndim - max(x.ndim, 1)), -1) for x in (term, advantage))
    if prod(map(max, first.shape, second.shape)) > max(term.numel(), advantage.numel()):
        raise ShapeError(
            f"A step that the subclass overrides gave log-probs {list(term.shape)} for the advantage "
            f"{list(advantage.shape)}, and their product would pair rows that do not belong together.",
            fix="Give both one number for each row, with a last axis of size 1.",
        )
    first, second = torch.broadcast_tensors(first, second)
    return first, second


def _with_dense_groups(data: TensorDictBase, actions: NestedKey | list[NestedKey]) -> TensorDictBase:
    """TorchRL's steps read a lazy stack with its stacked axis first, so they would transpose the rows."""
    if isinstance(data, LazyStackedTensorDict) and data.stack_dim:
        data = dense(data, must=True)
    for path in map(parts, actions if isinstance(actions, list) else [actions]):
        for group in [path[:depth] for depth in range(1, len(path))]:
            if isinstance(found := data.get(group, None), LazyStackedTensorDict):
                data = data.copy().set(group, dense(found, must=True))
    return data


def _apart(network: TensorDictModuleBase, data: TensorDictBase) -> TensorDictBase:
    """A shallow copy, without the stored outputs that `network` would reuse under `set_skip_existing`."""
    stale = [key for key in network.out_keys if key not in network.in_keys] if skip_existing() else ()
    return data.exclude(*stale).copy() if stale else data.copy()


def _require_constant(key: NestedKey, tensor: Tensor | None) -> None:
    if tensor is not None and tensor.requires_grad:
        raise RuntimeError(f"The stored {key!r} requires grad. Collect under torch.no_grad(), or detach it.")
