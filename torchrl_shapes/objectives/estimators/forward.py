"""The `forward` and `value_estimate` of GAE, the TD estimators and V-trace.

A call finds the order of the steps, gets the values, aligns the signals with them, and runs one reverse scan.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from tensordict.nn import dispatch, set_skip_existing
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

from ... import _private, _versions, kernels
from ..._tensors import PADDING, has, keep, listed, spread, written
from ..._versions import SHIFTED_VALID, MultiAgentGAE
from ...errors import ShapeError
from ...rows import quietly
from .. import failures
from ..batch import networks, recurrent
from ..batch.align import align, blank, flagged
from ..batch.kind import LossKind, other_entries, turn_keys
from ..batch.networks import plain
from ..batch.plan import Entry, Plan
from ..batch.planning import plan_for
from ..policy import run as policy
from ..spec import LossSpec, joined
from ..subclass import Wrapped, beneath, builder, dispatching, finds_order, is_torchrls, subclass
from . import critic, maths
from .critic import Estimator, Params
from .order import looks_ahead
from .signals import Steps, overrides

SUPPORTED = (GAE, MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace)
# The actors whose last V-trace had no `turn_key`. `check` sees no estimator, and a batch does not show it.
WITHOUT_TURNS: WeakSet[torch.nn.Module] = WeakSet()


def _gae(steps: Steps, auto_resets: bool) -> tuple[Tensor, Tensor]:
    tables = *steps.transitions(auto_resets), steps.arranged(steps.estimator.lmbda)
    advantage, target = kernels.generalized_advantage(tables, steps.fragments.axis)
    return steps.restored(advantage), steps.restored(target)


def _td_return(steps: Steps) -> Tensor:
    estimator, transitions = steps.estimator, steps.transitions()
    if isinstance(estimator, TD0Estimator):
        return steps.restored(maths.one_step_return(transitions))
    lmbda = steps.arranged(estimator.lmbda) if isinstance(estimator, TDLambdaEstimator) else 1.0
    return steps.restored(maths.lambda_return(transitions, lmbda, steps.fragments.axis))


def _v_trace(steps: Steps, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    estimator, ratio = steps.estimator, steps.arranged(keep(steps.valid, log_ratio)).exp()
    rho, trace = (ratio.clamp_max(steps.arranged(x)) for x in (estimator.rho_thresh, estimator.c_thresh))
    advantage, target = maths.v_trace(steps.transitions(), rho, trace, steps.fragments.axis)
    return steps.restored(advantage), steps.restored(target)


def _refuse_unclear_agents(steps: Steps, value: Tensor) -> None:
    """With no trace to follow, nothing shows that the last batch dim is time."""
    estimator, batch = steps.estimator, steps.batch
    if isinstance(estimator, MultiAgentGAE) and value.ndim == batch.ndim + 1 > 2 and value.shape[-1] == 1:
        is_declared = "time" in batch.names or steps.time_dim is not None or estimator.agent_dim != -2
        if not is_declared and finds_order(estimator) and not looks_ahead(estimator):
            raise ShapeError(
                f"The last axis of batch size {list(batch.shape)} may be time or the agents, and average_gae "
                "normalises each agent's advantages.",
                fix='Name the dim of time "time". If it has none, add one so named with batch.unsqueeze(0).',
            )


class _Behaviour(LossKind):
    """What V-trace reads of the policy that collected a batch."""

    spec = LossSpec(policy="actor_network")

    def reads(self, loss: VTrace, data: TensorDictBase) -> Plan:
        stored = joined(loss.tensor_keys.sample_log_prob)
        own = getattr(loss.actor_network, "log_prob_keys", [])
        log_prob = own[0] if not isinstance(stored, list) and stored not in data and len(own) == 1 else stored
        heads, composite = networks.policy_heads(loss.actor_network, _actions(loss), log_prob)
        wanted = Entry(PADDING, "mask"), *other_entries(loss, data, heads, [stored])
        return Plan(heads, composite, wanted, log_prob)


def _actions(estimator: VTrace) -> list[NestedKey]:
    return list(getattr(estimator.actor_network, "dist_sample_keys", ["action"]))


_BEHAVIOUR = _Behaviour()


@torch.no_grad()
def _log_ratio(steps: Steps) -> Tensor:
    """`[*S, 1]`: for the stored action, and 0 for a player who waits. TorchRL's scores a fresh action."""
    estimator, inputs, restore = steps.estimator, steps.batch, None
    actor = plain(estimator.actor_network)
    if not torch.compiler.is_compiling():
        (WITHOUT_TURNS.discard if turn_keys(estimator, _actions(estimator)) else WITHOUT_TURNS.add)(actor)
    if networks.memories(actor):
        inputs, _, _, restore = recurrent.in_time_order(actor, inputs, steps.fragments)
    plan = plan_for(_BEHAVIOUR, estimator, inputs)._replace(inputs=None)
    batch = blank(align(plan, inputs, restarts=False))
    with set_recurrent_mode(True):
        dist = quietly(policy.distribution, batch, actor, batch.inputs.copy())
    log_ratio = flagged(batch.flags, keep(batch.policy_rows, policy.log_ratio(batch, dist)))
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
        if estimator.average_gae and overrides(estimator, _private.NORMALIZE):
            advantage = _versions.normalized(estimator, advantage, steps.valid, steps.batch)
            advantage = keep(steps.valid, advantage)
        elif estimator.average_gae:
            _refuse_unclear_agents(steps, values[keys.value])
            advantage = steps.standardized(advantage, 1e-4, _versions.bessel(estimator))
    else:
        steps.align(values)
        if overrides(estimator, "value_estimate"):
            data = steps.batch.copy().update(steps.zeroed())
            target = estimator.value_estimate(data, next_value=data[steps.next_value_key])
        else:
            target = _td_return(steps)
        advantage = keep(steps.valid, target - steps.signals[keys.value])
    found = {} if estimator.value_network is None else values
    found = {key: keep(steps.fragments.valid, steps.signals[key]).contiguous() for key in found}
    return found | {keys.advantage: advantage, keys.value_target: target}


class OwnEstimates:
    """The methods that replace TorchRL's. They sit below a user's subclass, so `super()` reaches them."""

    @dispatching
    def forward(
        self: Estimator,
        tensordict: TensorDictBase,
        *,
        params: Params = None,
        target_params: Params = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        if not tensordict.ndim:
            step = tensordict.unsqueeze(0)
            out = OwnEstimates.forward(self, step.copy(), params=params, target_params=target_params)
            return tensordict.update({key: x[0] for key, x in written(step, out).items()})
        steps, keys = Steps(self, tensordict, time_dim, self.shifted, finds_repeats=True), self.tensor_keys
        if 0 in tensordict.batch_size:
            names = [] if self.value_network is None else [keys.value, steps.next_value_key]
            names += [keys.advantage, keys.value_target]
            return tensordict.update(dict.fromkeys(names, steps.zeros()))
        skipping = nullcontext() if self.skip_existing is None else set_skip_existing(self.skip_existing)
        with torch.set_grad_enabled(self.differentiable), skipping, failures.explaining():
            results = _results(steps, params, target_params)
        # Every step has a value now, whichever steps an earlier estimate dropped.
        is_marked = (self.shifted and _versions.HAS_SHIFTED_BUDGET) or SHIFTED_VALID in steps.batch
        valid, like = steps.fragments.valid, results[keys.advantage]
        if self.value_network is not None and is_marked:
            results[SHIFTED_VALID] = keep(valid, like.new_ones(tensordict.batch_size, dtype=torch.bool))
        if valid is not None and steps.batch.get(PADDING, None) is None:  # the repeats of a rollout
            results[PADDING] = valid
        for key, result in results.items():
            tensordict.set(key, result)
        return tensordict

    def _call_value_nets(
        self: Estimator, data: TensorDictBase, params: Params, next_params: Params, *_: object, **__: object
    ) -> tuple[Tensor | None, ...]:
        """For a subclass that runs the critic itself."""
        steps = Steps(self, data, None, self.shifted)
        value, after = critic.values(self, steps.batch, steps.fragments, params, next_params)
        steps.align({self.tensor_keys.value: value, steps.next_value_key: after.detach()})
        data.update(steps.zeroed())
        return _versions.value_results(data[self.tensor_keys.value], data[steps.next_value_key])


class _OwnTD(OwnEstimates):
    def value_estimate(
        self: Estimator,
        tensordict: TensorDictBase,
        target_params: Params = None,
        next_value: Tensor | None = None,
        time_dim: int | None = None,
        **kwargs: object,
    ) -> Tensor:
        steps = Steps(self, tensordict, time_dim, shifted=False)
        if 0 in tensordict.batch_size:
            return steps.zeros()
        if next_value is None and overrides(self, _private.NEXT_VALUE):
            next_value = getattr(self, _private.NEXT_VALUE)(steps.batch, target_params, kwargs=kwargs)
        elif next_value is None and self.value_network is None:
            next_value = steps.stored(steps.next_value_key)
        elif next_value is None:
            with failures.explaining():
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
        with failures.explaining():
            steps.align(steps.values(params, target_params))
        return _gae(steps, auto_resets=False)[1]  # TorchRL's applies `auto_reset_env` in `forward` alone


class _OwnVTrace(OwnEstimates):
    @property
    def in_keys(self: VTrace) -> list[NestedKey]:
        given = [*super().in_keys, *self.actor_network.in_keys]  # type: ignore[misc]
        given += _actions(self) + turn_keys(self, _actions(self))
        return list(dict.fromkeys(key for some in given for key in listed(some)))


def _as_torchrl_reads(estimator: Estimator, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Around a user's own `forward` or `value_estimate`, which may run a recursion of its own.

    The batch changes only where TorchRL would misread it: signals are aligned, time is named, interleaved
    steps are gathered, and a step is done where its fragment ends inside a row.
    """
    args = args or ((kwargs.pop("tensordict"),) if "tensordict" in kwargs else ())
    if not args or not is_tensor_collection(batch := args[0]):
        if method.__name__ == "forward" and any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
            return _from_tensors(estimator, *args, method=method, **kwargs)
        return method(estimator, *args, **kwargs)
    steps = Steps(estimator, batch, kwargs.get("time_dim"), False, finds_repeats=method.__name__ == "forward")
    keys = estimator.tensor_keys
    if steps.fragments.valid is not None and not has(batch, PADDING):
        steps.batch = steps.batch.copy().set(PADDING, batch.set(PADDING, steps.fragments.valid).get(PADDING))
    stored = (keys.value, steps.next_value_key) if estimator.value_network is None else ()
    values = {key: batch[key] for key in stored if key in batch}
    if (after := kwargs.get("next_value")) is not None:
        values["next_value"] = after
    steps.align(values)
    fragments, signals = steps.fragments, dict(steps.zeroed())
    if after is not None:
        kwargs["next_value"] = fragments.arrange(signals.pop("next_value"))
    data = fragments.arrange(steps.batch.copy().update(signals))
    # A cut is done but not terminated, which these two settings cannot express.
    if keys.terminated != keys.done and not getattr(estimator, "auto_reset_env", False) and batch.ndim:
        cuts = fragments.ends(data[steps.done_key].new_zeros(batch.batch_size))
        cuts.movedim(fragments.axis, -1)[..., -1:] = False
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


@dispatch
def _from_tensors(self: Any, tensordict: TensorDictBase, *, method: Any, **kwargs: object) -> Any:
    return _as_torchrl_reads(self, method, tensordict, **kwargs)


@builder.register(Estimator)
def _wrapped_estimator(cls: type) -> type:
    if names := [name for name in _private.ESTIMATOR_HELPERS if not is_torchrls(getattr(cls, name, GAE))]:
        raise ShapeError(
            f"{cls.__name__} overrides {', '.join(names)}, which a wrapped estimator does not call.",
            fix="Make the change in `forward`, around a call of `super().forward`.",
        )
    base = next(base for base in cls.__mro__ if base in SUPPORTED)
    own = _OwnGAE if issubclass(cls, GAE) else _OwnVTrace if base is VTrace else _OwnTD
    users = [name for name in ("forward", "value_estimate") if not is_torchrls(getattr(cls, name))]
    hooks = dict.fromkeys(users, _as_torchrl_reads)
    return subclass(beneath(cls, base, own), (Wrapped,), hooks, _plain_class=cls)
