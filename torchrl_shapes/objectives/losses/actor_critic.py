"""Adapters for PPO, A2C and REINFORCE.

Excluded rows must not count in statistics, and the agents' copies of a team-wide entry must count once.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution, composite_lp_aggregate, set_composite_lp_aggregate
from torch import Tensor
from torchrl.objectives import A2CLoss

from ... import _compat
from ..._tensors import any_agent, join, keep, parts
from ...errors import ShapeError
from ..batch.call import Call
from ..batch.plan import Request, Wanted
from ..batch.statistics import mean, standardize
from ..spec import LossSpec
from ..swap import Hook, twin
from . import metrics, normalisers
from .actor_critic_metrics import critic_metrics, policy_metrics
from .adapter import Adapter, missing


def _with_exclusions(loss: Any) -> Any:
    call = loss._shapes_scope.call
    return call if call is not None and call.batch.scored is not None else None


def _see_log_ratio(loss: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    log_ratio, _, kl_approx, *further = out = method(loss, *args, **kwargs)
    if call := _with_exclusions(loss):
        call.record.log_ratio, call.record.kl_approx = log_ratio, kl_approx
        call.record.log_behaviour_ratio = sum([x for x in further if x is not None], log_ratio)
    return out


def _see_entropy(loss: Any, method: Any, dist: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        entropy = method(loss, dist, *args, **kwargs)
    except NotImplementedError:
        if not isinstance(dist, CompositeDistribution):
            raise
        # A2C estimates a composite's entropy with `rsample`, which discrete heads lack.
        with set_composite_lp_aggregate(True):
            entropy = _compat.composite_entropy(dist, loss.samples_mc_entropy).unsqueeze(-1)
    if call := _with_exclusions(loss):
        call.record.entropy = entropy.detach()
    return entropy


def _critic_inputs(loss: Any, method: Any, *inputs: Any) -> Any:
    call = _with_exclusions(loss)
    if call is None or call.batch.valid is None:
        return method(loss, *inputs)
    batch = call.batch
    if (norm := getattr(loss, "value_norm", None)) is not None:
        team = all([key in batch.team_wide for key in batch.masks])  # noqa: C419
        normalisers.update(
            norm, inputs[0], any_agent(batch.valid, call.layout.batch) if team else batch.valid
        )
        loss = twin(loss, value_norm=normalisers.frozen(norm))
    inputs = method(loss, *inputs)
    call.record.critic_inputs = inputs
    return inputs


def _standardize(loss: Any, method: Any, advantage: Tensor, data: TensorDictBase) -> Tensor:
    call, exclude = loss._shapes_scope.call, loss.normalize_advantage_exclude_dims
    if call is not None and call.batch.on_turn is not None:
        return standardize(call.batch.on_turn, advantage, exclude)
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
    target = data.get(loss.tensor_keys.value_target, None)
    if call is None or not update or not loss.training or target is None:
        return method(loss, advantage, data, update=update)
    normalisers.update(loss.advantage_norm, target, call.batch.scored)
    return method(loss, advantage, data, update=False)


def _reduce(loss: Any, method: Any, terms: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Every term but the critic's is the policy's, and counts only on turn."""
    call = loss._shapes_scope.call
    if call is None or not call.is_stock or call.batch.on_turn is None or terms is call.record.critic_terms:
        return method(loss, terms, *args, **kwargs)
    if loss.reduction == "none":  # a mask would make TorchRL drop the rows
        return method(loss, keep(call.batch.on_turn, terms), *args, **kwargs)
    return method(loss, terms, *args, **kwargs, mask=call.batch.on_turn)


def _forward_with_masks(loss: Any, call: Call, method: Any, data: TensorDictBase) -> TensorDictBase:
    if call.layout.composite and composite_lp_aggregate():
        _compat.require(
            (0, 14), "PPO with summed log-probs of a composite", "use set_composite_lp_aggregate(False)"
        )
    if loss.critic_network is not None and loss.tensor_keys.advantage not in data:
        _ = loss.value_estimator  # made on first use, which must not be the twin's
    return _compat.forward_with_masks(
        twin(loss),
        method,
        data,
        lambda advantage: _standardize(loss, _compat.standardized, advantage, data),
        lambda name: call.batch.valid if name == "loss_critic" else call.batch.scored,
    )


class ActorCritic(Adapter):
    joins = True
    spec = LossSpec(
        policy="actor_network",
        value_networks=["critic_network"],
        scalars=["advantage", "value_target", "value"],
        log_probs=["sample_log_prob"],
    )
    methods = ("loss_critic",)
    hooks: dict[str, Hook] = {_compat.REDUCE: _reduce}  # noqa: RUF012
    takes_turn_key = True
    masks_since = (0, 11)

    def request(self, loss: Any, batch: TensorDictBase) -> Request:
        request, key = super().request(loss, batch), vars(loss).get("_shapes_turn_key")
        if key is None:
            return request
        places = [join(key), join(*parts(request.heads[0].key)[:-1], key)]
        if not (found := [place for place in places if batch.get(place, None) is not None]):
            raise missing("turn_key", key, batch, "ReadActionMask(turn_key=...) writes it.")
        return request._replace(entries=(*request.entries, Wanted(found[0], "turn")))

    def run(self, loss: Any, call: Call, method: Callable[..., Any], data: TensorDictBase) -> Any:
        is_ours_to_mask = not _compat.HAS_LOSS_MASKS and call.is_stock and method.__name__ == "forward"
        out = _forward_with_masks(loss, call, method, data) if is_ours_to_mask else method(loss, data)
        if method.__name__ == "loss_critic":
            call.record.critic_terms = out[0] if isinstance(out, tuple) else out
        elif call.batch.on_turn is not None and not call.is_stock and not call.record.ran_inner_forward:
            raise ShapeError(
                f"turn_key acts in TorchRL's forward, which that of {type(loss).__name__} never calls.",
                fix="Call super().forward, or wrap the loss without turn_key and mask the policy's terms.",
                entry="turn_key",
            )
        return out

    def needs_steps(self, loss: Any, batch: TensorDictBase) -> bool:
        keys = loss.tensor_keys
        needed = [keys.advantage] + [keys.value_target] * (loss.critic_network is not None)
        return any([batch.get(key, None) is None for key in needed])  # noqa: C419

    def reads_next(self, loss: Any, batch: TensorDictBase) -> bool:
        return self.needs_steps(loss, batch)

    def mend(self, loss: Any, call: Call, data: TensorDictBase, out: TensorDictBase) -> None:
        if (scored := call.batch.scored) is not None:
            with torch.no_grad():
                found = {} if call.batch.valid is None else critic_metrics(loss, call, call.batch.valid, out)
                metrics.replace(out, found | policy_metrics(loss, call, scored, out))
        is_team = metrics.count_team_once(loss, call, out, "loss_critic", loss.tensor_keys.value_target)
        if is_team and call.layout.batch and "explained_variance" in out:
            out["explained_variance"] = out["explained_variance"][
                (..., *[0] * len(call.layout.agents), slice(None))
            ]


class A2C(ActorCritic):
    hooks = ActorCritic.hooks | {"get_entropy_bonus": _see_entropy, _compat.SCALE: _scale}

    def attributes(self, cls: Any) -> dict[str, Any]:
        return {"in_keys": property(_a2c_in_keys)} if cls.in_keys is A2CLoss.in_keys else {}


def _a2c_in_keys(loss: Any) -> list[Any]:
    """A2C takes a list of action keys from a composite policy, and then cannot list its inputs."""
    action = loss.tensor_keys.action
    first, *others = action if isinstance(action, list) else [action]
    return A2CLoss.in_keys.fget(twin(loss, {"action": first})) + others


class PPO(ActorCritic):
    hooks = ActorCritic.hooks | {
        _compat.LOG_WEIGHT: _see_log_ratio,
        _compat.ENTROPY: _see_entropy,
        _compat.CRITIC_INPUTS: _critic_inputs,
        _compat.STANDARDIZE: _standardize,
        _compat.SCALE: _scale,
    }


class MultiAgentPPO(PPO):
    # It normalises advantages along an agent axis, so there is one even for a single agent.
    lone_agent = "if any entry has it"


class KLPenaltyPPO(PPO):
    def inputs(self, loss: Any) -> list[NestedKey]:
        """It also reads the parameters of the distribution that collected the batch."""
        return [*super().inputs(loss), *getattr(loss.actor_network, "out_keys", ())]

    def run(self, loss: Any, call: Call, method: Callable[..., Any], data: TensorDictBase) -> Any:
        """TorchRL adapts `beta` to the KL of all rows, so adapt it again."""
        valid = call.batch.scored
        beta = loss.beta if valid is None else loss.beta.clone()
        out = super().run(loss, call, method, data)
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
