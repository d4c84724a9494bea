"""Adapters for PPO, A2C and REINFORCE.

Excluded rows must not count in statistics, and the agents' copies of a team-wide entry must count once.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import CompositeDistribution, set_composite_lp_aggregate
from torch import Tensor
from torchrl.modules.distributions.utils import composite_entropy
from torchrl.objectives import A2CLoss

from ... import _upstream
from ...excluded import any_agent, keep, spread
from ..batch.call import Call
from ..batch.statistics import mean, standardize, widened
from ..spec import LossSpec
from ..swap import twin
from . import metrics
from .adapter import Adapter


def _with_exclusions(loss: Any) -> Any:
    call = loss._shapes_scope.call
    return call if call is not None and call.batch.valid is not None else None


def _see_log_ratio(loss: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    log_ratio, _, kl_approx, log_further_weight = out = method(loss, *args, **kwargs)
    if call := _with_exclusions(loss):
        call.record.log_ratio, call.record.kl_approx = log_ratio, kl_approx
        call.record.log_behaviour_ratio = (
            log_ratio if log_further_weight is None else log_ratio + log_further_weight
        )
    return out


def _see_entropy(loss: Any, method: Any, dist: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        entropy = method(loss, dist, *args, **kwargs)
    except NotImplementedError:
        if not isinstance(dist, CompositeDistribution):
            raise
        # A2C estimates a composite's entropy with `rsample`, which discrete heads lack.
        with set_composite_lp_aggregate(True):
            entropy = composite_entropy(dist, loss.samples_mc_entropy).unsqueeze(-1)
    if call := _with_exclusions(loss):
        call.record.entropy = entropy.detach()
    return entropy


def _critic_inputs(loss: Any, method: Any, *inputs: Any) -> Any:
    call = _with_exclusions(loss)
    if call is None:
        return method(loss, *inputs)
    batch = call.batch
    if getattr(loss, "value_norm", None) is None:
        inputs = method(loss, *inputs)
    elif batch.valid.any():
        # Its running statistics must see the valid rows alone.
        team = all(key in batch.team_wide for key in batch.masks)
        rows = any_agent(batch.valid, call.layout.batch) if team else batch.valid
        kept = method(loss, *(None if x is None else x[rows] for x in inputs))
        inputs = tuple(
            None if x is None else x.index_put((rows,), y) for x, y in zip(inputs, kept, strict=True)
        )
    call.record.critic_inputs = inputs
    return inputs


def _standardize(loss: Any, method: Any, advantage: Tensor, data: TensorDictBase) -> Tensor:
    call, exclude = loss._shapes_scope.call, loss.normalize_advantage_exclude_dims
    # Under "shifted_valid" alone, TorchRL leaves out the excluded rows itself. It then divides by their
    # number and not by one less, and that is as right as our way.
    if call is None or (call.batch.masks == ("shifted_valid",) and not call.batch.team_wide):
        return method(loss, advantage, data)
    valid = call.batch.valid
    if not exclude and call.batch.is_team_wide(loss.tensor_keys.advantage):
        first = (*[slice(None)] * len(call.layout.batch), *[slice(1)] * len(call.layout.agents))
        team = advantage[first]
        team = method(loss, team, data.empty()) if valid is None else standardize(valid[first], team, ())
        return team.expand(advantage.shape)
    return method(loss, advantage, data) if valid is None else standardize(valid, advantage, exclude)


def _scale(loss: Any, method: Any, advantage: Tensor, data: TensorDictBase, *, update: bool) -> Tensor:
    call = _with_exclusions(loss)
    return method(loss, advantage, data, update=update and (call is None or bool(call.batch.valid.any())))


class ActorCritic(Adapter):
    joins = True
    spec = LossSpec(
        policy="actor_network",
        value_networks=["critic_network"],
        scalars=["advantage", "value_target", "value"],
        log_probs=["sample_log_prob"],
    )
    methods = ("loss_critic",)

    def needs_steps(self, loss: Any, batch: TensorDictBase) -> bool:
        return batch.get(loss.tensor_keys.advantage, None) is None

    def mend(self, loss: Any, call: Call, data: TensorDictBase, out: TensorDictBase) -> None:
        if call.batch.valid is not None:
            with torch.no_grad():
                metrics.replace(out, self._metrics(loss, call, call.batch.valid, out))
        is_team = metrics.count_team_once(loss, call, out, "loss_critic", loss.tensor_keys.value_target)
        if is_team and call.layout.batch and "explained_variance" in out:
            out["explained_variance"] = out["explained_variance"][
                (..., *[0] * len(call.layout.agents), slice(None))
            ]

    def _metrics(self, loss: Any, call: Call, valid: Tensor, out: TensorDictBase) -> dict[str, Any]:
        """TorchRL's logged metrics, by its own definitions."""
        record, entries, keys = call.record, call.batch.entries, loss.tensor_keys
        found, entropy = {}, record.entropy
        if isinstance(entropy, TensorDictBase):
            found["composite_entropy"] = entropy.apply(lambda head: keep(valid, head))
            entropy = entropy.sum(dim="feature", reduce=True)
        per_row = {"entropy": entropy, "kl_approx": record.kl_approx}
        if record.log_ratio is not None and record.log_behaviour_ratio is not None and "ESS" in out:
            log_ratio, live = record.log_ratio, keep(valid, record.log_behaviour_ratio, -inf)
            per_row["mean_ratio"] = ratio = live.exp()
            per_row["clip_fraction"] = (
                log_ratio.clamp(*getattr(loss, _upstream.CLIP_BOUNDS)) != log_ratio
            ).to(ratio.dtype)
            found |= {"ESS": _effective_share(valid, live.squeeze(-1)), "max_ratio": ratio.max()}
        target, value, old = record.critic_inputs or (
            entries.get(keys.value_target),
            record.value,
            entries.get(keys.value),
        )
        if isinstance(target, Tensor) and value is not None and value.shape == target.shape:
            if "explained_variance" in out:
                found["explained_variance"] = _explained_variance(valid, target, value)
            if old is not None and loss.clip_value is not None:
                per_row["value_clip_fraction"] = ((value - old).abs() > loss.clip_value).to(value.dtype)
        return found | metrics.means(valid, per_row)


def _effective_share(valid: Tensor, log_ratio: Tensor) -> Tensor:
    """The effective sample size along the first axis, as a share. Excluded rows hold `-inf`."""
    weight = widened(log_ratio).softmax(0)
    return (1 / (weight.square().sum(0) * valid.sum(0))).nan_to_num(0).to(log_ratio.dtype)


def _explained_variance(valid: Tensor, target: Tensor, value: Tensor) -> Tensor:
    """Along the first axis, and 0 where no row counts."""
    error = target - value
    both, used = widened(torch.cat([error, target], -1)), spread(valid, target)
    count = used.sum(0)
    centred = torch.where(used, both - torch.where(used, both, 0).sum(0) / count, 0)
    residual, total = (centred.square().sum(0) / count).split(1, -1)
    return torch.where(count > 0, 1 - residual / (total + torch.finfo(target.dtype).eps), 0).to(error.dtype)


class A2C(ActorCritic):
    hooks = {"get_entropy_bonus": _see_entropy, _upstream.SCALE: _scale}  # noqa: RUF012

    def attributes(self, cls: Any) -> dict[str, Any]:
        return {"in_keys": property(_a2c_in_keys)} if cls.in_keys is A2CLoss.in_keys else {}


def _a2c_in_keys(loss: Any) -> list[Any]:
    """A2C takes a list of action keys from a composite policy, and then cannot list its inputs."""
    action = loss.tensor_keys.action
    first, *others = action if isinstance(action, list) else [action]
    return A2CLoss.in_keys.fget(twin(loss, {"action": first})) + others


class PPO(ActorCritic):
    hooks = {  # noqa: RUF012
        _upstream.LOG_WEIGHT: _see_log_ratio,
        _upstream.ENTROPY: _see_entropy,
        _upstream.CRITIC_INPUTS: _critic_inputs,
        _upstream.STANDARDIZE: _standardize,
        _upstream.SCALE: _scale,
    }


class MultiAgentPPO(PPO):
    # It normalises advantages along an agent axis, so there is one even for a single agent.
    lone_agent = "if any entry has it"


class KLPenaltyPPO(PPO):
    def run(self, loss: Any, call: Call, method: Callable[..., Any], data: TensorDictBase) -> Any:
        """TorchRL adapts `beta` to the KL of all rows, so adapt it again."""
        valid = call.batch.valid
        beta = loss.beta if valid is None else loss.beta.clone()
        out = method(loss, data)
        if (
            valid is not None
            and isinstance(out, TensorDictBase)
            and "kl" in out
            and not call.record.ran_inner_forward
        ):
            out["kl"] = keep(valid, out["kl"])
            kl = mean(valid, out["kl"])
            factor = torch.where(kl < loss.dtarg / 1.5, loss.decrement, 1.0)
            factor = torch.where(kl > loss.dtarg * 1.5, loss.increment, factor)
            loss.beta.data.copy_(torch.where(valid.any(), beta * factor, beta))
        return out
