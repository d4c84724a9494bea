"""The `forward` and `value_estimate` of GAE, the TD estimators and V-trace.

A call finds the order of the steps, gets the values, aligns the signals with them, and runs one reverse scan.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from tensordict.nn import set_skip_existing
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.objectives.value import (
    GAE,
    TD0Estimator,
    TD1Estimator,
    TDLambdaEstimator,
    ValueEstimatorBase,
    VTrace,
)

from .. import _compat
from .._compat import SHIFTED_VALID, MultiAgentGAE
from .._tensors import PADDING, dense, join, keep, label, spread, written
from ..errors import ShapeError
from ..rows import quietly
from ..shapes import Shape, squeezed
from ..time.evidence import DONE
from ..time.fragments import Fragments, fragments_of, unordered
from . import critic, maths, networks, policy, recurrent
from .adapter import Adapter
from .align import conform
from .critic import Params
from .networks import plain
from .plan import declared_agents
from .spec import LossSpec
from .subclass import Wrapped, beneath, builder, dispatching, is_torchrls, subclass

SUPPORTED = (GAE, MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace)
_TRUNCATED = ("next", "truncated")


class Steps:
    """A batch as one estimator reads it. Its tensors are in the caller's layout.

    Attributes:
        cuts: bool `[*batch]`: the return stops here, even if the step is not done.
        signals: after `align`, the reward, the flags and the values in one shape, with zeros for padding.
        valid: after `align`, False for padding and for steps that the user's masks leave out.
        marked: the same, but None if the user has no masks.
    """

    def __init__(
        self, estimator: ValueEstimatorBase, batch: TensorDictBase, time_dim: int | None, shifted: bool
    ) -> None:
        _compat.refuse_unknown_arguments(estimator)
        self.estimator, self.batch, keys = estimator, dense(batch), estimator.tensor_keys
        self.reward_key, self.done_key = join("next", keys.reward), join("next", keys.done)
        self.terminated_key, self.next_value_key = join("next", keys.terminated), join("next", keys.value)
        for name, key in ("reward", self.reward_key), ("done", self.done_key):
            if not isinstance(self.batch.get(key, None), Tensor):
                raise ShapeError(
                    f"The batch has no {label(key)}.", fix=f"Name the entry with set_keys({name}=...)."
                )
        if hasattr(type(estimator), _compat.VALIDATE_RECURRENT):  # we find the axis of time ourselves
            getattr(estimator, _compat.VALIDATE_RECURRENT)(self.batch, -1)
        device = self.batch[self.reward_key].device
        is_recurrent = critic.needs_order(estimator.value_network)
        is_recurrent |= isinstance(estimator, VTrace) and bool(networks.memories(estimator.actor_network))
        if not batch.numel() or not (shifted or is_recurrent or _looks_ahead(estimator)):
            self.fragments = unordered(self.batch, device)
            self.cuts = self.fragments.ends
            return
        # The estimator's own flag may mark a lost life, or never be set.
        has_own_flag = self.done_key[-1] != "done" and isinstance(self.batch.get(DONE, None), Tensor)
        time_dim = getattr(estimator, "time_dim", None) if time_dim is None else time_dim
        self.fragments = fragments_of(
            self.batch, device, time_dim, DONE if has_own_flag else self.done_key, is_recurrent
        )
        self.cuts = _cuts_within_episodes(self.fragments) if has_own_flag else self.fragments.ends

    def values(self, params: Params, target_params: Params) -> dict[NestedKey, Tensor]:
        """The values of the observations and of the next ones, from the critic or else from the batch."""
        estimator, keys = self.estimator, (self.estimator.tensor_keys.value, self.next_value_key)
        if estimator.value_network is None:
            return {key: self.stored(key) for key in keys}
        params = None if params is None else params.detach()
        if _overrides(estimator, _compat.VALUES):
            found = _compat.call_value_nets(estimator, self.batch.copy(), params, target_params)
        else:
            found = critic.values(estimator, self.batch, self.fragments, self.cuts, params, target_params)
        return {keys[0]: found[0], keys[1]: found[1].detach()}

    def stored(self, key: NestedKey) -> Tensor:
        if (value := self.batch.get(key, None)) is None:
            raise ShapeError(f"With no value_network, the batch must hold {label(key)}.", entry=label(key))
        return value

    def align(self, values: dict[NestedKey, Tensor]) -> None:
        """Give the signals and `values` one shape. Only the values may show that there are agents."""
        estimator, batch, size = self.estimator, self.batch, tuple(self.batch.batch_size)
        keys, done = estimator.tensor_keys, batch[self.done_key].bool()
        signals = batch[self.reward_key], done, batch.get(self.terminated_key, done).bool()
        if values and _overrides(estimator, _compat.SIGNALS):
            signals = getattr(estimator, _compat.SIGNALS)(*signals, next(iter(values.values())))
        found = dict(zip((self.reward_key, self.done_key, self.terminated_key), signals, strict=True))
        optional = [keys.steps_to_next_obs] + [_TRUNCATED] * getattr(estimator, "auto_reset_env", False)
        found |= {key: x for key in optional if (x := batch.get(key, None)) is not None}

        rests = [tuple(x.shape[len(size) :]) for x in (*signals[:2], *values.values())]
        named = self.reward_key, self.done_key, keys.advantage, *values
        declared = max((declared_agents(batch, key) for key in named), key=len)
        agents: Shape = declared + max(map(squeezed, rests), key=len)[len(squeezed(declared)) :]
        event: Shape = (1,)
        if isinstance(estimator, MultiAgentGAE):
            agents = agents or (1,) * bool(values)
        elif len(set(rests)) == 1 and (rests[0] == (1, 1) or (not declared and rests[0][-1:] > (1,))):
            # A lone agent, or several objectives: as TorchRL has them.
            agents, event = rests[0][:-1], rests[0][-1:]

        self.valid = self.fragments.valid
        self.signals = {
            key: keep(self.valid, conform(key, x, size, agents, event)) for key, x in (found | values).items()
        }
        self.marked = None
        for key in _mask_keys(estimator, batch):
            mask = conform(key, batch[key], size, agents, (1,)).expand(size + agents + event)
            self.marked = self.valid = keep(self.valid, mask.bool())

    def transitions(self, auto_resets: bool = False) -> maths.Transitions:
        """The aligned signals in time order. With `auto_resets`, no return bootstraps past a done step."""
        estimator, signals, fragments = self.estimator, self.signals, self.fragments
        reward, done = keep(self.marked, maths.widened(signals[self.reward_key])), signals[self.done_key]
        if getattr(estimator, "average_rewards", False):
            reward = self.standardized(reward, 1e-4 if isinstance(estimator, TDLambdaEstimator) else 1e-5)
        discount = estimator.gamma.to(reward.device)
        if (lengths := signals.get(estimator.tensor_keys.steps_to_next_obs)) is not None:
            discount = discount**lengths
        if auto_resets:
            value = signals[estimator.tensor_keys.value]
            reward = reward + discount * keep(self.marked, value) * signals[_TRUNCATED]
        ends = done if auto_resets else signals[self.terminated_key]
        bootstrap = keep(self.marked, maths.widened(signals[self.next_value_key]).masked_fill(ends, 0))
        stops = self.arranged(done | spread(self.cuts, done))
        if self.marked is not None:
            marked = self.arranged(self.marked)
            stops = stops | ~(marked & marked.roll(-1, fragments.axis))
        reward, bootstrap, discount = map(self.arranged, (reward, bootstrap, discount))
        return maths.Transitions(reward, bootstrap, discount, stops, fragments.axis)

    def arranged(self, tensor: Tensor) -> Tensor:
        """A signal, or a setting that may have one number for each step, in time order."""
        like = self.signals[self.reward_key]
        tensor = tensor.to(like.device)
        if self.fragments.order is None or not tensor.ndim:
            return tensor
        return self.fragments.arrange(tensor.expand(like.shape))

    def restored(self, result: Tensor) -> Tensor:
        """A result of the scan in the caller's layout, and in the dtype that TorchRL gives it."""
        result = keep(self.valid, self.fragments.restore(result))
        is_looped = isinstance(self.estimator, GAE | TDLambdaEstimator) and not self.estimator.vectorized
        return result.to(self.signals[self.next_value_key].dtype) if is_looped else result

    def standardized(self, tensor: Tensor, floor: float) -> Tensor:
        """Standard scores over the valid steps: within any groups, and in `MultiAgentGAE` for each agent."""
        dims, groups = list(range(tensor.ndim)), _compat.group_ids(self.estimator, self.batch)
        own = dims.pop(self.estimator.agent_dim) if isinstance(self.estimator, MultiAgentGAE) else None
        if groups is None:
            return maths.standardize(self.valid, tensor, dims, floor)
        groups = spread(groups, tensor)
        if own is not None:
            agent = torch.arange(tensor.shape[own], device=tensor.device)
            groups = groups * len(agent) + agent.view(-1, *[1] * (tensor.ndim - own - 1))
        return maths.standardize_groups(self.valid, tensor, groups, floor)

    def zeros(self) -> Tensor:
        """The result for a batch with no steps."""
        reward, size = self.batch[self.reward_key], self.batch.batch_size
        return reward.new_zeros((*size, *squeezed(reward.shape[len(size) :]), 1))


def _looks_ahead(estimator: ValueEstimatorBase) -> bool:
    """Whether a result depends on later steps. If not, the steps may come in any order."""
    if isinstance(estimator, GAE | TDLambdaEstimator):
        return bool((estimator.gamma * estimator.lmbda).any())
    return not isinstance(estimator, TD0Estimator)


def _cuts_within_episodes(fragments: Fragments) -> Tensor:
    """A flag such as a lost life decides for itself whether returns run on past an episode's end."""
    if fragments.order is not None:
        return fragments.ends
    has_next = ~fragments.is_last()
    if fragments.valid is not None:
        has_next = has_next & fragments.valid.roll(-1, fragments.axis)
    return fragments.ends & ~(fragments.done & has_next)


def _mask_keys(estimator: ValueEstimatorBase, batch: TensorDictBase) -> list[NestedKey]:
    """GAE's own mask, and the steps that an earlier estimate gave no value."""
    keys = [] if (own := getattr(estimator.tensor_keys, "valid", None)) is None else [own]
    if keys and (mask := batch.get(own, None)) is not None and mask.dtype != torch.bool:
        raise TypeError(f"The valid mask {label(own)} is {mask.dtype}, and must have dtype torch.bool.")
    return keys + [SHIFTED_VALID] * (estimator.value_network is None and SHIFTED_VALID in batch)


def _overrides(estimator: ValueEstimatorBase, name: str) -> bool:
    return name in vars(estimator) or not is_torchrls(getattr(estimator._plain_class, name, GAE))


def _gae(steps: Steps, auto_resets: bool) -> tuple[Tensor, Tensor]:
    value = keep(steps.marked, steps.signals[steps.estimator.tensor_keys.value])
    lmbda = steps.arranged(steps.estimator.lmbda)
    advantage = maths.generalized_advantage(steps.transitions(auto_resets), steps.arranged(value), lmbda)
    advantage = steps.restored(advantage)
    return advantage, advantage + value


def _td_return(steps: Steps) -> Tensor:
    estimator, transitions = steps.estimator, steps.transitions()
    if isinstance(estimator, TD0Estimator):
        return steps.restored(transitions.one_step_return())
    lmbda = steps.arranged(estimator.lmbda) if isinstance(estimator, TDLambdaEstimator) else 1.0
    return steps.restored(maths.lambda_return(transitions, lmbda))


def _v_trace(steps: Steps, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    estimator, ratio = steps.estimator, steps.arranged(log_ratio).exp()
    rho, trace = (
        ratio.clamp_max(bound.to(ratio.device)) for bound in (estimator.rho_thresh, estimator.c_thresh)
    )
    value = steps.arranged(steps.signals[estimator.tensor_keys.value])
    advantage, target = maths.v_trace(steps.transitions(), value, rho, trace)
    return steps.restored(advantage), steps.restored(target)


class _Behaviour(Adapter):
    """What V-trace reads of the policy that collected a batch."""

    spec = LossSpec(policy="actor_network", log_probs=["sample_log_prob"])

    def action(self, loss: VTrace) -> list[NestedKey]:
        return list(getattr(loss.actor_network, "dist_sample_keys", ["action"]))

    def log_prob(self, loss: VTrace, data: TensorDictBase) -> NestedKey | list[NestedKey]:
        stored, own = loss.tensor_keys.sample_log_prob, getattr(loss.actor_network, "log_prob_keys", [])
        return own[0] if not isinstance(stored, list) and stored not in data and len(own) == 1 else stored

    def mask_keys(self, loss: VTrace, batch: TensorDictBase) -> list[NestedKey]:
        return [PADDING]

    def sums_log_probs(self, composite: bool) -> bool:
        return True


_BEHAVIOUR = _Behaviour()


@torch.no_grad()
def _log_ratio(steps: Steps) -> Tensor:
    """`[*S, 1]`: for the stored action. TorchRL's V-trace scores a fresh one."""
    estimator, inputs, restore = steps.estimator, steps.batch, None
    actor = plain(estimator.actor_network)
    if networks.memories(actor):
        inputs, _, _, restore = recurrent.in_time_order(actor, inputs, steps.fragments)
    batch = _BEHAVIOUR.align(estimator, inputs, reads_any=True)
    with set_recurrent_mode(True):
        dist = quietly(policy.distribution, batch, actor, batch.inputs.copy())
    log_ratio = policy.log_ratio(batch, dist, _BEHAVIOUR.log_prob(estimator, inputs))
    return (log_ratio if restore is None else restore(log_ratio)).unsqueeze(-1)


def _results(steps: Steps, params: Params, target_params: Params) -> dict[NestedKey, Tensor]:
    """The entries that `forward` writes."""
    estimator, keys = steps.estimator, steps.estimator.tensor_keys
    values = steps.values(params, target_params)
    if isinstance(estimator, VTrace):
        steps.align(values | {"the stored log-prob": _log_ratio(steps)})
        advantage, target = _v_trace(steps, steps.signals["the stored log-prob"])
        advantage = steps.standardized(advantage, 1e-5) if estimator.average_adv else advantage
    elif isinstance(estimator, GAE):
        steps.align(values)
        advantage, target = _gae(steps, estimator.auto_reset_env)
        if estimator.average_gae and _overrides(estimator, _compat.NORMALIZE):
            advantage = keep(steps.valid, _compat.normalized(estimator, advantage, steps.valid, steps.batch))
        elif estimator.average_gae:
            advantage = steps.standardized(advantage, 1e-4)
    else:
        steps.align(values)
        if _overrides(estimator, "value_estimate"):
            data = steps.batch.copy().update(steps.signals)
            target = estimator.value_estimate(data, next_value=steps.signals[steps.next_value_key])
        else:
            target = _td_return(steps)
        advantage = keep(steps.valid, target - steps.signals[keys.value])
    found = (
        {} if estimator.value_network is None else {key: steps.signals[key].contiguous() for key in values}
    )
    return found | {keys.advantage: advantage, keys.value_target: target}


class OwnEstimates:
    """The methods that replace TorchRL's. They sit below a user's subclass, so `super()` reaches them."""

    @dispatching
    def forward(
        self: ValueEstimatorBase,
        tensordict: TensorDictBase,
        *,
        params: Params = None,
        target_params: Params = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        if not tensordict.ndim:
            raise RuntimeError("An estimator needs a batch of steps, but the batch size is [].")
        steps, keys = Steps(self, tensordict, time_dim, self.shifted), self.tensor_keys
        if 0 in tensordict.batch_size:
            names = [] if self.value_network is None else [keys.value, steps.next_value_key]
            return tensordict.update(
                {key: steps.zeros() for key in (*names, keys.advantage, keys.value_target)}
            )
        skipping = nullcontext() if self.skip_existing is None else set_skip_existing(self.skip_existing)
        with torch.set_grad_enabled(self.differentiable), skipping, recurrent.explaining():
            results = _results(steps, params, target_params)
        # Every step has a value now, whichever steps an earlier estimate dropped.
        is_marked = (self.shifted and _compat.HAS_SHIFTED_BUDGET) or SHIFTED_VALID in tensordict
        if self.value_network is not None and is_marked:
            results[SHIFTED_VALID] = keep(steps.fragments.valid, torch.ones_like(steps.cuts))
        for key, result in results.items():
            tensordict.set(key, result)
        return tensordict

    def _call_value_nets(
        self: ValueEstimatorBase,
        data: TensorDictBase,
        params: Params,
        next_params: Params,
        *_: object,
        **__: object,
    ) -> tuple[Tensor | None, ...]:
        """For a subclass that runs the critic itself."""
        steps = Steps(self, data, None, self.shifted)
        value, after = critic.values(self, steps.batch, steps.fragments, steps.cuts, params, next_params)
        steps.align({self.tensor_keys.value: value, steps.next_value_key: after.detach()})
        data.update(steps.signals)
        return _compat.value_results(
            steps.signals[self.tensor_keys.value], steps.signals[steps.next_value_key]
        )


class _OwnTD(OwnEstimates):
    def value_estimate(
        self: ValueEstimatorBase,
        tensordict: TensorDictBase,
        target_params: Params = None,
        next_value: Tensor | None = None,
        time_dim: int | None = None,
        **kwargs: object,
    ) -> Tensor:
        steps = Steps(self, tensordict, time_dim, shifted=False)
        if 0 in tensordict.batch_size:
            return steps.zeros()
        if next_value is None and _overrides(self, _compat.NEXT_VALUE):
            next_value = getattr(self, _compat.NEXT_VALUE)(steps.batch, target_params, kwargs=kwargs)
        elif next_value is None and self.value_network is None:
            next_value = steps.stored(steps.next_value_key)
        elif next_value is None:
            with recurrent.explaining():
                next_value = critic.next_values(self, steps.batch, steps.fragments, target_params)
        steps.align({steps.next_value_key: next_value})
        return _td_return(steps)


class _OwnGAE(OwnEstimates):
    def value_estimate(
        self: GAE,
        tensordict: TensorDictBase,
        params: Params = None,
        target_params: Params = None,
        time_dim: int | None = None,
        **_: object,
    ) -> Tensor:
        steps = Steps(self, tensordict, time_dim, self.shifted)
        if 0 in tensordict.batch_size:
            return steps.zeros()
        with recurrent.explaining():
            steps.align(steps.values(params, target_params))
        return _gae(steps, auto_resets=False)[1]  # TorchRL's applies `auto_reset_env` in `forward` alone


class _OwnVTrace(OwnEstimates):
    @property
    def in_keys(self: VTrace) -> list[NestedKey]:
        actor = self.actor_network
        given = [*super().in_keys, *actor.in_keys, *getattr(actor, "dist_sample_keys", ["action"])]  # type: ignore[misc]
        return list(
            dict.fromkeys(key for some in given for key in (some if isinstance(some, list) else [some]))
        )


def _as_torchrl_reads(
    estimator: ValueEstimatorBase, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Around a user's own `forward` or `value_estimate`, which may run a recursion of its own.

    The batch changes only where TorchRL would misread it: signals are aligned, time is named, interleaved
    steps are gathered, and a step is done where its fragment ends inside a row.
    """
    args = args or ((kwargs.pop("tensordict"),) if "tensordict" in kwargs else ())
    if not args or not is_tensor_collection(batch := args[0]):
        return method(estimator, *args, **kwargs)
    steps, keys = Steps(estimator, batch, kwargs.get("time_dim"), shifted=False), estimator.tensor_keys
    stored = (keys.value, steps.next_value_key) if estimator.value_network is None else ()
    values = {key: batch[key] for key in stored if key in batch}
    if (after := kwargs.get("next_value")) is not None:
        values["next_value"] = after
    steps.align(values)
    fragments, signals = steps.fragments, steps.signals
    if after is not None:
        kwargs["next_value"] = fragments.arrange(signals.pop("next_value"))
    data = fragments.arrange(steps.batch.copy().update(signals))
    # A cut is done but not terminated, which these two settings cannot express.
    if keys.terminated != keys.done and not getattr(estimator, "auto_reset_env", False) and batch.ndim:
        cuts = fragments.arrange(steps.cuts & ~fragments.done) & ~fragments.is_last()
        data[steps.done_key] = data[steps.done_key] | spread(cuts, data[steps.done_key])
    if fragments.axis != batch.ndim - 1:
        data.names = ["time" if axis == fragments.axis else name for axis, name in enumerate(batch.names)]

    before, out = data.copy(), method(estimator, data, *args[1:], **kwargs)
    if isinstance(out, Tensor):
        return keep(fragments.valid, fragments.restore(out))
    changed = written(before, out if is_tensor_collection(out) else data)
    for key, tensor in changed.items():
        if key not in (steps.done_key, steps.terminated_key):
            is_result = key in (keys.advantage, keys.value_target)
            batch.set(key, keep(fragments.valid if is_result else None, fragments.restore(tensor)))
    return batch if out is None or is_tensor_collection(out) else out


@builder.register(ValueEstimatorBase)
def _wrapped_estimator(cls: type) -> type:
    if names := [name for name in _compat.ESTIMATOR_HELPERS if not is_torchrls(getattr(cls, name, GAE))]:
        raise ShapeError(
            f"{cls.__name__} overrides {', '.join(names)}, which a wrapped estimator does not call.",
            fix="Make the change in `forward`, around a call of `super().forward`.",
        )
    base = next(base for base in cls.__mro__ if base in SUPPORTED)
    own = _OwnGAE if issubclass(cls, GAE) else _OwnVTrace if base is VTrace else _OwnTD
    users = [name for name in ("forward", "value_estimate") if not is_torchrls(getattr(cls, name))]
    return subclass(
        beneath(cls, base, own),
        (Wrapped,),
        dict.fromkeys(users, _as_torchrl_reads),
        _plain_class=cls,
    )
