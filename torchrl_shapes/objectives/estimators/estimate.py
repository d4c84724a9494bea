"""One call of a wrapped value estimator: its batch in time order, with the fragments marked."""

from functools import cached_property
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.objectives.value import GAE, TD0Estimator, TDLambdaEstimator

from ..._versions import HAS_LOSS_MASKS, MultiAgentGAE, group_ids, require
from ...errors import ShapeError
from ...excluded import any_agent, keep, spread
from ...keys import PADDING, join, label
from ...nested import stacked
from ...shapes import Shape, squeezed
from ...time.evidence import DONE
from ...time.timeline import Timeline, timeline_of
from ...transfers import to_device
from ..batch.layout import conform, declared_agents
from ..batch.statistics import standardize_groups
from ..swap import is_torchrls
from . import critic
from .steps import Steps

_TERMINATED = "_terminated"


def _decay(estimator: Any) -> Tensor | None:
    return estimator.gamma * estimator.lmbda if isinstance(estimator, GAE | TDLambdaEstimator) else None


class Estimate:
    """The state of one call.

    Attributes:
        estimator: the user's estimator.
        timeline: the order of the steps, or None if nothing depends on it.
        valid: bool `[*batch]`, False for padding. None if there is none.
        steps: the layout in which the recursion runs.
        data: the batch in that layout.
        real: `valid` in that layout.
        is_evaluated: the critic's values are in `data` before the estimator asks for them.
    """

    is_evaluated = False

    def __init__(self, estimator: Any, source: TensorDictBase, time_dim: int | None, shifted: bool) -> None:
        self.estimator, keys, batch = estimator, estimator.tensor_keys, tuple(source.batch_size)
        for name in ("reward", "done"):
            if not isinstance(source.get(key := join("next", getattr(keys, name)), None), Tensor):
                raise ShapeError(
                    f"The batch has no {label(key)}.", fix=f"Name the entry with set_keys({name}=...)."
                )
        self.device, self._names = source["next", keys.reward].device, source.names
        self.timeline: Timeline | None = None
        self.steps = Steps(batch, len(batch) - 1)
        self._decay = _decay(estimator)
        if (
            not shifted
            and not critic.needs_order(estimator.value_network)
            and (isinstance(estimator, TD0Estimator) or self.has_no_decay)
        ):
            mask = source.get(PADDING, None)
            valid = None if mask is None else any_agent(mask.bool(), batch)
        else:
            time_dim = getattr(estimator, "time_dim", None) if time_dim is None else time_dim
            self.timeline = timeline = timeline_of(
                source, time_dim, _episode_ends(keys.done, source), self._decay
            )
            self._decay = timeline.also
            self.steps = (
                Steps.packed(batch, timeline) if timeline.time_dim is None else Steps(batch, timeline.axis)
            )
            valid = timeline.valid
        real = self.steps.real(valid)
        self.valid, self.real = (None if x is None else to_device(x, self.device) for x in (valid, real))
        self.host_cuts = None if self.timeline is None else self._cuts(self.timeline, source)
        self.cuts = None if self.host_cuts is None else to_device(self.host_cuts, self.device)

        data = self.steps.arrange(source)
        self.data = data.copy() if self.timeline is None else critic.named(data, data.ndim - 1)
        if estimator.value_network is not None:
            self.data.pop("shifted_valid", None)  # it speaks of values that are now replaced
        if self.renamed_keys():
            self.data["next", _TERMINATED] = self.data["next", keys.done]
        self.signals = [join("next", key) for key in (keys.reward, keys.done, keys.terminated)]
        # What we put in `data`, and what a user's subclass put there before we replaced it.
        self._ours = dict(stacked(self.data))
        self._users: dict[NestedKey, Tensor] = {}
        self._given = set(self.data.keys(True, True))

    @cached_property
    def has_no_decay(self) -> bool:
        """Whether each result depends on its own step alone, since `gamma * lmbda` is 0."""
        return self._decay is not None and not self._decay.any()

    def _cuts(self, timeline: Timeline, source: TensorDictBase) -> Tensor:
        """Bool `[*batch]`: the return stops here, whatever the estimator's own flag says."""
        own = self.estimator.tensor_keys.done
        if timeline.time_dim is None or _episode_ends(own, source) == join("next", own):
            return timeline.ends
        # A flag such as a lost life decides for itself whether returns run on past an episode's end.
        runs_on = timeline.done
        if timeline.valid is not None:
            runs_on = runs_on & timeline.valid.roll(-1, timeline.axis)
        return timeline.ends & ~runs_on

    def renamed_keys(self) -> dict[str, NestedKey]:
        """A cut is done but not terminated, which takes two entries."""
        keys = self.estimator.tensor_keys
        return {"terminated": _TERMINATED} if keys.terminated == keys.done else {}

    def settings(self) -> dict[str, Any]:
        """The attributes that the estimator must have to run on `data`."""
        estimator = self.estimator
        settings: dict[str, Any] = {} if isinstance(estimator, TD0Estimator) else {"time_dim": None}
        if isinstance(estimator, MultiAgentGAE) and estimator.agent_dim >= 0:
            settings["agent_dim"] = estimator.agent_dim + self.data.ndim - len(self.steps.batch)
        if self._averages_rewards:
            settings["average_rewards"] = False
        if self.averages_advantages:
            if isinstance(estimator, MultiAgentGAE):
                require((0, 14), "average_gae in MultiAgentGAE with padding", "pass average_gae=False")
            settings["average_gae"] = False
        if self.has_no_decay:
            settings["vectorized"] = False  # that form would give zeros
        return settings

    @property
    def _averages_rewards(self) -> bool:
        """Whether we standardise the rewards: TorchRL would count the padding, and 0.13 may skip it."""
        return (self.real is not None or not HAS_LOSS_MASKS) and getattr(
            self.estimator, "average_rewards", False
        )

    @property
    def averages_advantages(self) -> bool:
        """The same for the advantages, which a later TorchRL can standardise over the valid rows."""
        return not HAS_LOSS_MASKS and self.real is not None and getattr(self.estimator, "average_gae", False)

    def owns(self, data: TensorDictBase) -> bool:
        """Whether `data` is this call's batch, or a shallow copy of it."""
        tensors = [(data.get(key, None), self.data.get(key, None)) for key in self.signals]
        return any(given is own is not None for given, own in tensors)

    def written(self, out: TensorDictBase, results: list[NestedKey]) -> dict[NestedKey, Any]:
        """The entries of `out` that the caller is to get: `results`, and what a user's subclass wrote."""
        found = {
            key: out.get(key) for key in out.keys(True, True) if key in results or key not in self._given
        }
        if not is_torchrls(self.estimator._plain_class.forward):
            found = self._users | {key: x for key, x in stacked(out) if x is not self._ours.get(key)} | found
        return found

    def _put(self, data: TensorDictBase, key: NestedKey, tensor: Tensor) -> None:
        if (old := data.get(key, None)) is not None and old is not self._ours.get(key):
            self._users[key] = old
        self._ours[key] = data.set(key, tensor).get(key)
        self._given.add(key)

    def zeros(self) -> Tensor:
        """The result for a batch with no steps."""
        reward = self.data[self.signals[0]]
        return reward.new_zeros((*self.steps.batch, *squeezed(reward.shape[self.data.ndim :]), 1))

    def restore(self, result: Any) -> Any:
        """A result in the caller's layout, with zeros for padding."""
        if not isinstance(result, Tensor):
            return self.steps.restore(result)
        return self.steps.restore(keep(self.real, result)).contiguous()

    def in_callers_layout(self, data: TensorDictBase) -> TensorDictBase:
        data = self.steps.restore(data).copy()
        data.names = None
        if any(self._names):
            data.names = self._names
        return data

    def prepare(self, running: Any) -> None:
        """Align what `running`, the estimator's twin, reads before it evaluates the critic."""
        keys, data = running.tensor_keys, self.data
        if running.value_network is None:
            stored = {key: data.get(key, None) for key in (keys.value, join("next", keys.value))}
            if any(tensor is None for tensor in stored.values()):
                raise ShapeError(
                    f"With no value_network, the batch must hold {' and '.join(map(label, stored))}."
                )
            for key, tensor in zip(stored, self.align(running, data, stored), strict=True):
                self._put(data, key, tensor)
        elif keys.steps_to_next_obs in data:  # the discount is shaped after the reward
            for key, tensor in self._conformed(running, data, {}).items():
                self._put(data, key, tensor.contiguous())

    def align(self, running: Any, data: TensorDictBase, values: dict[Any, Tensor]) -> list[Tensor]:
        """Give the signals in `data` and `values` one shape, and end each fragment. Returns the values."""
        keys = running.tensor_keys
        reward, done, terminated = (join("next", key) for key in (keys.reward, keys.done, keys.terminated))
        aligned, after = self._conformed(running, data, values), join("next", keys.value)
        is_n_step = keys.steps_to_next_obs in aligned
        if is_n_step and isinstance(running, GAE) and running.value_network is not None:
            # GAE has shaped its discount after the reward already, so the reward cannot be shared.
            rest = tuple(aligned[reward].shape[data.ndim :])
            conform(reward, data[reward], tuple(data.batch_size), rest[:-1], rest[-1:], share=False)
        if self.real is not None:
            # In a shifted pass, the next value of a terminal step is that of the padding after it.
            unused = aligned[terminated] & ~aligned[after].isfinite()
            aligned[after] = aligned[after].masked_fill(unused, 0)
        if self._averages_rewards:
            aligned[reward] = standardize_groups(self.real, aligned[reward], group_ids(running, data))
        if self.cuts is not None:
            cuts = spread(self.steps.arrange(self.cuts), aligned[done]) & ~aligned[done]
            if isinstance(running, GAE) and running.auto_reset_env:  # it never bootstraps past a done step
                bootstraps = cuts & ~aligned[terminated]
                aligned[reward] = aligned[reward] + torch.where(bootstraps, running.gamma * aligned[after], 0)
            aligned[done] = aligned[done] | cuts
        for key, tensor in aligned.items():
            if key not in values:
                self._put(data, key, tensor.contiguous() if is_n_step else tensor)
        return [aligned[key] for key in values]

    def _conformed(self, running: Any, data: TensorDictBase, values: dict[Any, Tensor]) -> dict[Any, Tensor]:
        """The signals and `values` in one shape, with zeros for padding."""
        keys, batch = running.tensor_keys, tuple(data.batch_size)
        reward, done, terminated = (join("next", key) for key in (keys.reward, keys.done, keys.terminated))
        found = {
            reward: data[reward],
            done: data[done].bool(),
            terminated: data.get(terminated, data[done]).bool(),
        }
        optional = [keys.steps_to_next_obs]
        optional += [("next", "truncated")] * (isinstance(running, GAE) and running.auto_reset_env)
        found |= {key: data[key] for key in optional if key in data}
        rests = [tuple(x.shape[len(batch) :]) for x in (found[reward], found[done], *values.values())]
        declared = max(
            (declared_agents(data, key) for key in (reward, done, keys.advantage, *values)), key=len
        )
        agents: Shape = declared + max(map(squeezed, rests), key=len)[len(squeezed(declared)) :]
        event: Shape = (1,)
        if isinstance(running, MultiAgentGAE):
            agents = agents or (1,)
        elif len(set(rests)) == 1 and (rests[0] == (1, 1) or (not declared and rests[0][-1:] > (1,))):
            # A lone agent, or several objectives: as TorchRL has them.
            agents, event = rests[0][:-1], rests[0][-1:]
        return {
            key: keep(self.real, conform(key, tensor, batch, agents, event))
            for key, tensor in (found | values).items()
        }


def _episode_ends(own: NestedKey, data: TensorDictBase) -> NestedKey:
    """The flag that ends episodes. The estimator's own may mark a lost life, or never be set."""
    key = join("next", own)
    return DONE if key[-1] != "done" and isinstance(data.get(DONE, None), Tensor) else key
