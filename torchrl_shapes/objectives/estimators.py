"""What a wrapped value estimator does around TorchRL's own maths."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl.objectives.value import GAE, MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

from .. import _upstream
from ..errors import ShapeError
from ..shapes import Shape, solid
from . import critic, excluded
from .call import dense
from .heads import join, label
from .layout import conform, declared_agents
from .recurrent import reset_keys
from .steps import Steps
from .subclass import Wrapped, overriding, subclass
from .vtrace import StoredActionVTrace

_TERMINATED = "_terminated"
SUPPORTED = (GAE, MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace)


class AlignedEstimator(Wrapped):
    """Puts the steps in time order, lets the estimator below it run, and puts the results back."""

    _steps: Steps | None = None  # set during a call

    @dispatch
    def forward(
        self: Any, tensordict: TensorDictBase, *args: Any, time_dim: int | None = None, **kwargs: Any
    ) -> Any:
        keys, source = self.tensor_keys, dense(tensordict)
        steps = self._find_steps(source, time_dim, self.shifted or bool(reset_keys(self.value_network)))
        values = [] if self.value_network is None else [keys.value, join("next", keys.value)]
        if _is_all_padding(steps):
            zeros = self._zeros(source)
            return tensordict.update(
                {key: zeros.clone() for key in (keys.advantage, keys.value_target, *values)}
            )
        data = self._arrange(steps, source)
        given = {*data.keys(True, True), join("next", keys.terminated), join("next", _TERMINATED)}
        out = self._run(steps, data, super().forward, args, kwargs)  # type: ignore[misc]
        for key in out.keys(True, True):
            if key in (keys.advantage, keys.value_target, *values) or key not in given:
                tensordict.set(key, steps.restore(out[key]).contiguous())
        return tensordict

    def value_estimate(self: Any, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        method = super().value_estimate  # type: ignore[misc]
        if self._steps is not None:
            return method(tensordict, *args, **kwargs)
        source = dense(tensordict)
        steps = self._find_steps(source, kwargs.pop("time_dim", None), bool(reset_keys(self.value_network)))
        if _is_all_padding(steps):
            return self._zeros(source)
        data = self._arrange(steps, source)
        if isinstance(self, GAE):
            return steps.restore(self._run(steps, data, method, args, kwargs))
        kwargs |= zip(("target_params", "next_value"), args, strict=False)
        if kwargs.get("next_value") is None:
            next_value = critic.next_value_of(self, steps, source, kwargs.get("target_params"))
        else:
            next_value = steps.arrange(kwargs["next_value"])
        return steps.restore(self._run(steps, data, method, (), kwargs, next_value))

    def _find_steps(self: Any, data: TensorDictBase, time_dim: int | None, critic_needs_order: bool) -> Steps:
        for name in ("reward", "done"):
            if (key := join("next", getattr(self.tensor_keys, name))) not in data:
                raise ShapeError(f"The batch has no {label(key)}. Name the entry with set_keys({name}=...).")
        if isinstance(self, TD0Estimator) and not critic_needs_order:
            return Steps(data, None, None, ordered=False)
        done = data[_episode_ends(self, data)].bool()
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
        next_value: Tensor | None = None,
    ) -> Any:
        keys = self.tensor_keys
        if keys.terminated == keys.done:  # a cut is done but not terminated, which takes two entries
            data["next", _TERMINATED] = data["next", keys.done]
            with overriding(keys, terminated=_TERMINATED):
                return self._run(steps, data, method, args, kwargs, next_value)
        settings: dict[str, Any] = {"time_dim": None} if hasattr(self, "time_dim") else {}
        n_step = keys.steps_to_next_obs in data
        if isinstance(self, GAE) and steps.order is not None and not n_step and steps.grid() is not None:
            # Its loop would now take a turn for each step of the batch. The other form fails on a decay of 0.
            settings["vectorized"] = bool(self.gamma * self.lmbda > 1e-3)
        if isinstance(self, MultiAgentGAE) and self.agent_dim >= 0:
            settings["agent_dim"] = self.agent_dim + data.ndim - len(steps.batch)
        if next_value is not None:
            (kwargs["next_value"],) = self._align(steps, data, {join("next", keys.value): next_value})
        elif self.value_network is None:
            stored = {key: data.get(key, None) for key in (keys.value, join("next", keys.value))}
            if any(tensor is None for tensor in stored.values()):
                raise ShapeError(
                    f"With no value_network, the batch must hold {' and '.join(map(label, stored))}."
                )
            data.update(dict(zip(stored, self._align(steps, data, stored), strict=True)))
        elif n_step:  # the discount is shaped after the reward, before any value is known
            self._align(steps, data, {}, cut=False)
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
            # A lone agent, or several objectives: as TorchRL has them.
            agents, event = rests[0][:-1], rests[0][-1:]
        aligned = {key: conform(key, x, batch, agents, event) for key, x in (found | values).items()}
        if (
            cut
            and keys.steps_to_next_obs in found
            and isinstance(self, GAE)
            and self.value_network is not None
        ):
            conform(reward, found[reward], batch, agents, event, share=False)
        if cut and steps.last is not None:
            last = steps.last
            if steps.order is None and (episodes := _episode_ends(self, data)) != done:
                last = last & excluded.any_agent(
                    ~data[episodes].bool(), batch
                )  # there the user's flag decides
            ends = excluded.spread(last, aligned[done]) & ~aligned[done]
            if getattr(self, "auto_reset_env", False):  # TorchRL then never bootstraps past a done step
                aligned[reward] = aligned[reward] + torch.where(
                    ends, self.gamma * aligned[join("next", keys.value)], 0
                )
            aligned[done] = aligned[done] | ends
        for key in found:
            data.set(key, aligned[key].contiguous() if keys.steps_to_next_obs in found else aligned[key])
        return [aligned[key] for key in values]


def _episode_ends(estimator: Any, data: TensorDictBase) -> Any:
    """The key of the environment's flag. The estimator's own may mark a lost life, or never be set."""
    own = join("next", estimator.tensor_keys.done)
    return ("next", "done") if own[-1] != "done" and ("next", "done") in data else own


def _is_all_padding(steps: Steps) -> bool:
    return 0 in steps.batch or (steps.order is not None and not len(steps.order))


@cache
def aligned_class(cls: type) -> type:
    base = cls
    if issubclass(cls, VTrace):  # below the user's subclass, so that its `super().forward` is the right one
        base = StoredActionVTrace if cls is VTrace else type(cls.__name__, (cls, StoredActionVTrace), {})
    return subclass(base, AlignedEstimator, {_upstream.VALUES: critic.values}, _plain_class=cls)
