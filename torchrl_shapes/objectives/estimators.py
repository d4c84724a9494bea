"""What a wrapped value estimator does around TorchRL's own maths."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl.envs import step_mdp
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import hold_out_net
from torchrl.objectives.value import GAE, MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

from .. import _upstream
from ..errors import ShapeError
from ..shapes import Shape, solid
from . import excluded
from .call import dense
from .heads import join, label
from .layout import conform, declared_agents
from .steps import Steps, reset_keys
from .subclass import Wrapped, overriding, subclass
from .vtrace import StoredActionVTrace

SUPPORTED = (GAE, MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace)


class AlignedEstimator(Wrapped):
    """Puts the steps in time order, lets the estimator below it run, and puts the results back."""

    _steps: Steps | None = None  # set during a call

    @dispatch
    def forward(
        self: Any, tensordict: TensorDictBase, *args: Any, time_dim: int | None = None, **kwargs: Any
    ) -> Any:
        keys, source = self.tensor_keys, dense(tensordict)
        steps = self._find_steps(source, time_dim)
        values = [] if self.value_network is None else [keys.value, join("next", keys.value)]
        if _is_all_padding(steps):
            zeros = self._zeros(source)
            return tensordict.update(
                {key: zeros.clone() for key in (keys.advantage, keys.value_target, *values)}
            )
        data = self._arrange(steps, source)
        given = {*data.keys(True, True), join("next", keys.terminated)}
        out = self._run(steps, data, super().forward, args, kwargs)  # type: ignore[misc]
        for key, tensor in out.items(True, True):
            if key in (keys.advantage, keys.value_target, *values) or key not in given:
                tensordict.set(key, steps.restore(tensor).contiguous())
        return tensordict

    def value_estimate(self: Any, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        method = super().value_estimate  # type: ignore[misc]
        if self._steps is not None:
            return method(tensordict, *args, **kwargs)
        source = dense(tensordict)
        steps = self._find_steps(source, kwargs.pop("time_dim", None))
        if _is_all_padding(steps):
            return self._zeros(source)
        data = self._arrange(steps, source)
        if isinstance(self, GAE):
            return steps.restore(self._run(steps, data, method, args, kwargs))
        kwargs |= zip(("target_params", "next_value"), args, strict=False)
        next_value = kwargs.get("next_value")
        if next_value is None:
            next_value = _next_value(self, source, kwargs.get("target_params"))
        (kwargs["next_value"],) = self._align(
            steps, data, {join("next", self.tensor_keys.value): steps.arrange(next_value)}
        )
        return steps.restore(self._run(steps, data, method, (), kwargs, aligned=True))

    def _find_steps(self: Any, data: TensorDictBase, time_dim: int | None) -> Steps:
        for name in ("reward", "done"):
            if (key := join("next", getattr(self.tensor_keys, name))) not in data:
                raise ShapeError(f"The batch has no {label(key)}. Name the entry with set_keys({name}=...).")
        if isinstance(self, TD0Estimator) and not self.shifted and not reset_keys(self.value_network):
            return Steps(data, None, None, ordered=False)
        done = data["next", self.tensor_keys.done].bool()
        time_dim = getattr(self, "time_dim", None) if time_dim is None else time_dim
        return Steps(data, time_dim, ~excluded.any_agent(~done, tuple(data.batch_size)), ordered=True)

    def _zeros(self: Any, data: TensorDictBase) -> Tensor:
        reward = data["next", self.tensor_keys.reward]
        return reward.new_zeros((*data.batch_size, *solid(reward.shape[data.ndim :]), 1))

    def _arrange(self, steps: Steps, source: TensorDictBase) -> TensorDictBase:
        data = steps.arrange(source).copy()
        if steps.last is not None:
            data.names = None
            data.names = [None] * (data.ndim - 1) + ["time"]
        return data

    def _run(
        self: Any,
        steps: Steps,
        data: TensorDictBase,
        method: Callable[..., Any],
        args: Any,
        kwargs: Any,
        aligned: bool = False,
    ) -> Any:
        keys = self.tensor_keys
        settings: dict[str, Any] = {"time_dim": None} if hasattr(self, "time_dim") else {}
        n_step = keys.steps_to_next_obs in data
        if isinstance(self, GAE) and steps.order is not None and not n_step and steps.grid() is not None:
            settings["vectorized"] = True  # its loop would now take one turn for each step of the whole batch
        if isinstance(self, MultiAgentGAE) and self.agent_dim >= 0:
            settings["agent_dim"] = self.agent_dim + data.ndim - len(steps.batch)
        if self.value_network is None and not aligned:
            stored = {key: data.get(key, None) for key in (keys.value, join("next", keys.value))}
            if any(tensor is None for tensor in stored.values()):
                raise ShapeError(
                    f"With no value_network, the batch must hold {' and '.join(map(label, stored))}."
                )
            data.update(dict(zip(stored, self._align(steps, data, stored), strict=True)))
        elif n_step and not aligned:
            self._align(
                steps, data, {}, cut=False
            )  # the discount is shaped after the reward, before any value
        with overriding(self, _steps=steps, **settings):
            return method(data, *args, **kwargs)

    def _align(
        self: Any, steps: Steps, data: TensorDictBase, values: dict[Any, Tensor], cut: bool = True
    ) -> list[Tensor]:
        """Give the signals in `data` and `values` one shape, and end each fragment. Returns the values."""
        keys, batch = self.tensor_keys, tuple(data.batch_size)
        reward, done, terminated = (join("next", key) for key in (keys.reward, keys.done, keys.terminated))
        found = {
            reward: data[reward],
            done: data[done].bool(),
            terminated: data.get(terminated, data[done]).bool(),
        }
        optional = [keys.steps_to_next_obs] + [("next", "truncated")] * getattr(self, "auto_reset_env", False)
        found |= {key: data[key] for key in optional if key in data}
        rests = [
            tuple(tensor.shape[len(batch) :]) for tensor in (found[reward], found[done], *values.values())
        ]
        declared = max(
            (declared_agents(data, key) for key in (reward, done, keys.advantage, *values)), key=len
        )
        agents: Shape = declared + max(map(solid, rests), key=len)[len(solid(declared)) :]
        event: Shape = (1,)
        if isinstance(self, MultiAgentGAE):
            agents = agents or (1,)
        elif len(set(rests)) == 1 and (rests[0] == (1, 1) or (not declared and rests[0][-1:] > (1,))):
            agents, event = (
                rests[0][:-1],
                rests[0][-1:],
            )  # a lone agent, or several objectives: as TorchRL has them
        aligned = {key: conform(key, x, batch, agents, event) for key, x in (found | values).items()}
        if (
            cut
            and keys.steps_to_next_obs in found
            and isinstance(self, GAE)
            and self.value_network is not None
        ):
            conform(reward, found[reward], batch, agents, event, share=False)
        if cut and steps.last is not None:
            ends = excluded.spread(steps.last, aligned[done]) & ~aligned[done]
            if getattr(self, "auto_reset_env", False):  # TorchRL then never bootstraps past a done step
                aligned[reward] = aligned[reward] + torch.where(
                    ends, self.gamma * aligned[join("next", keys.value)], 0
                )
            aligned[done] = aligned[done] | ends
        for key in found:
            data.set(key, aligned[key].contiguous() if keys.steps_to_next_obs in found else aligned[key])
        return [aligned[key] for key in values]


def _is_all_padding(steps: Steps) -> bool:
    return 0 in steps.batch or (steps.order is not None and not len(steps.order))


def _with(params: Any, network: Any) -> Any:
    return nullcontext() if params is None else params.to_module(network, preserve_module_state=False)


def _next_value(estimator: Any, data: TensorDictBase, params: Any) -> Tensor:
    network, after = estimator.value_network, step_mdp(data, keep_other=False)
    if network is not None:
        with hold_out_net(network) if params is None else _with(params, network):
            network(after)
    return after[estimator.tensor_keys.value]


def _values(self: Any, method: Any, *, data: TensorDictBase, **kwargs: Any) -> Any:
    """Around TorchRL's evaluation of the critic, which is when the agent axes become known."""
    steps, keys, network = self._steps, self.tensor_keys, self.value_network
    if steps is None:
        return method(self, data=data, **kwargs)
    valid = None
    if reset_keys(network):
        value, next_value = _recurrent_values(network, steps, data, keys.value, kwargs["params"])
        if kwargs["next_params"] is not None and kwargs["next_params"] is not kwargs["params"]:
            next_value = _recurrent_values(network, steps, data, keys.value, kwargs["next_params"])[1]
    elif self.shifted:
        # One more slot for each fragment, so that no step is dropped for want of a next value.
        ends = steps.last.unsqueeze(-1)
        inputs = data.select(*network.in_keys, *(join("next", key) for key in network.in_keys), strict=False)
        inputs["next", keys.done], inputs["next", keys.terminated] = ends, torch.zeros_like(ends)
        with overriding(self, shifted_budget=int(steps.last.sum(-1).max())):
            value, next_value, valid = method(self, data=inputs, **kwargs)
    else:
        # The critic sees the caller's layout, as it does in the loss.
        wanted = [*network.in_keys] + [keys.value] * (join("next", keys.value) in data and keys.value in data)
        wanted += [join("next", key) for key in wanted]
        inputs = steps.restore(data.select(*wanted, strict=False)).copy()
        inputs.names = None
        value, next_value = (steps.arrange(x) for x in method(self, data=inputs, **kwargs)[:2])
    names = keys.value, join("next", keys.value)
    value, next_value = self._align(steps, data, dict(zip(names, (value, next_value.detach()), strict=True)))
    data.update(dict(zip(names, (value, next_value), strict=True)))
    return value, next_value, valid


def _recurrent_values(
    network: Any, steps: Steps, data: TensorDictBase, key: Any, params: Any
) -> tuple[Tensor, Tensor]:
    """Run a recurrent critic once over each fragment, followed by that fragment's last next observation."""
    assert steps.last is not None
    flat, last = data.reshape(-1), steps.last.flatten()
    root = flat.select(*network.in_keys, strict=False)
    ends = root[last]
    after = ends.copy().update(flat["next"].select(*root.keys(True, True), strict=False)[last])
    after = after.apply(lambda new, old: torch.where(new != new, old, new), ends)  # NaN marks a missing one
    place = torch.arange(len(last), device=last.device) + last.cumsum(0) - last.long()
    inputs: Any = torch.cat([root, after])[torch.cat([place, place[last] + 1]).argsort()]
    starts = last.new_zeros(len(inputs), 1).index_put((place,), steps.first().unsqueeze(-1))
    inputs.update(dict.fromkeys(reset_keys(network), starts))
    with set_recurrent_mode(True), _with(params, network):
        values = network(inputs)[key]
    shape = (*data.batch_size, *values.shape[1:])
    return values[place].reshape(shape), values[place + 1].reshape(shape)


@cache
def aligned_class(cls: type) -> type:
    base = cls
    if issubclass(cls, VTrace):  # below the user's subclass, so that its `super().forward` is the right one
        base = StoredActionVTrace if cls is VTrace else type(cls.__name__, (cls, StoredActionVTrace), {})
    new = subclass(base, AlignedEstimator, {_upstream.VALUES: _values}, _plain_class=cls)
    new.__name__ = new.__qualname__ = cls.__name__
    return new
