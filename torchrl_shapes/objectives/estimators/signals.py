"""Reads from a batch what a value estimator needs: the order of its steps, its rewards, flags and values."""

import torch
from tensordict import NestedKey, TensorDictBase, is_tensorclass
from torch import Tensor
from torchrl.objectives.value import GAE, TD0Estimator, TDLambdaEstimator, ValueEstimatorBase, VTrace

from ... import _private, _versions
from ..._tensors import PADDING, any_agent, dense, join, keep, label, spread
from ..._versions import SHIFTED_VALID, MultiAgentGAE
from ...errors import ShapeError
from ...kernels.loss_reference import standardize, widened
from ...shapes import Shape, squeezed
from ...time import DONE, Fragments, find_fragments
from .. import processes
from ..batch import networks
from ..batch.align import conform
from ..batch.layout import declared_agents
from ..subclass import is_torchrls
from . import critic, maths
from .critic import Params

_TRUNCATED = ("next", "truncated")


class Steps:
    """A batch as one estimator reads it. Its tensors are in the caller's layout.

    Attributes:
        cuts: bool `[*batch]`: the return stops here, even if the step is not done.
        ends_in_time: the last batch dim is known to be time.
        signals: after `align`, the reward, the flags and the values in one shape, with zeros for padding.
        valid: after `align`, False for padding and for steps that the user's masks leave out.
        marked: the same, but None if the user has no masks.
    """

    def __init__(
        self, estimator: ValueEstimatorBase, batch: TensorDictBase, time_dim: int | None, shifted: bool
    ) -> None:
        _versions.refuse_unknown_arguments(estimator)
        batch = batch.to_tensordict(retain_none=False) if is_tensorclass(batch) else batch
        self.estimator, self.batch, keys = estimator, dense(batch), estimator.tensor_keys
        self.reward_key, self.done_key = join("next", keys.reward), join("next", keys.done)
        self.terminated_key, self.next_value_key = join("next", keys.terminated), join("next", keys.value)
        for name, key in ("reward", self.reward_key), ("done", self.done_key):
            if not isinstance(self.batch.get(key, None), Tensor):
                raise ShapeError(
                    f"The batch has no {label(key)}.", fix=f"Name the entry with set_keys({name}=...)."
                )
        if hasattr(type(estimator), _private.VALIDATE_RECURRENT):  # we find the axis of time ourselves
            getattr(estimator, _private.VALIDATE_RECURRENT)(self.batch, -1)
        device = self.batch[self.reward_key].device
        is_recurrent = critic.needs_order(estimator.value_network)
        is_recurrent |= isinstance(estimator, VTrace) and bool(networks.memories(estimator.actor_network))
        if not batch.numel() or not (shifted or is_recurrent or _looks_ahead(estimator)):
            self.fragments = _unordered(self.batch, device)
            self.cuts, self.ends_in_time = self.fragments.ends, batch.ndim < 2 or batch.names[-1] == "time"
            return
        # The estimator's own flag may mark a lost life, or never be set.
        has_own_flag = self.done_key[-1] != "done" and isinstance(self.batch.get(DONE, None), Tensor)
        time_dim = getattr(estimator, "time_dim", None) if time_dim is None else time_dim
        done_key = DONE if has_own_flag else self.done_key
        self.fragments = find_fragments(
            self.batch, time_dim, device=device, done_key=done_key, with_follows=is_recurrent
        )
        self.cuts = _cuts_within_episodes(self.fragments) if has_own_flag else self.fragments.ends
        self.ends_in_time = self.fragments.axis == max(batch.ndim - 1, 0)

    def values(self, params: Params, target_params: Params) -> dict[NestedKey, Tensor]:
        """The values of the observations and of the next ones, from the critic or else from the batch."""
        estimator, keys = self.estimator, (self.estimator.tensor_keys.value, self.next_value_key)
        if estimator.value_network is None:
            return {key: self.stored(key) for key in keys}
        params = None if params is None else params.detach()
        if overrides(estimator, _private.VALUES):
            found = _private.call_value_nets(estimator, self.batch.copy(), params, target_params)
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
        if values and overrides(estimator, _private.SIGNALS):
            signals = getattr(estimator, _private.SIGNALS)(*signals, next(iter(values.values())))
        found = dict(zip((self.reward_key, self.done_key, self.terminated_key), signals, strict=True))
        optional = [keys.steps_to_next_obs] + [_TRUNCATED] * getattr(estimator, "auto_reset_env", False)
        found |= {key: x for key in optional if (x := batch.get(key, None)) is not None}

        rests = [tuple(x.shape[len(size) :]) for x in (*signals[:2], *values.values())]
        named = self.reward_key, self.done_key, keys.advantage, *values
        declared = max((declared_agents(batch, key) for key in named), key=len)
        agents: Shape = declared + max(map(squeezed, rests), key=len)[len(squeezed(declared)) :]
        event: Shape = (1,)
        if isinstance(estimator, MultiAgentGAE):
            # With no spare axis, TorchRL's agents are the last batch dim. That is right unless it is time.
            is_lone = self.ends_in_time or max(map(len, rests)) > 1
            agents = agents or (1,) * (bool(values) and is_lone)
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
        reward, done = keep(self.marked, widened(signals[self.reward_key])), signals[self.done_key]
        if getattr(estimator, "average_rewards", False):
            reward = self.standardized(reward, 1e-4 if isinstance(estimator, TDLambdaEstimator) else 1e-5)
        discount = estimator.gamma.to(reward.device)
        if (lengths := signals.get(estimator.tensor_keys.steps_to_next_obs)) is not None:
            discount = discount**lengths
        if auto_resets:
            value = signals[estimator.tensor_keys.value]
            reward = reward + discount * keep(self.marked, value) * signals[_TRUNCATED]
        ends = done if auto_resets else signals[self.terminated_key]
        bootstrap = keep(self.marked, widened(signals[self.next_value_key]).masked_fill(ends, 0))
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

    def standardized(self, tensor: Tensor, floor: float, less: int = 1) -> Tensor:
        """Standard scores over the valid steps: within any groups, and in `MultiAgentGAE` for each agent."""
        dims, groups = list(range(tensor.ndim)), _versions.group_ids(self.estimator, self.batch)
        own = dims.pop(self.estimator.agent_dim) if isinstance(self.estimator, MultiAgentGAE) else None
        if groups is None:
            total = getattr(processes.group_of(self.estimator), "total", None)
            scores = standardize(self.valid, tensor, dims, floor, less, over_processes=total)
            return keep(self.valid, scores)
        groups = spread(groups, tensor)
        if own is not None:
            agent = torch.arange(tensor.shape[own], device=tensor.device)
            groups = groups * len(agent) + agent.view(-1, *[1] * (tensor.ndim - own - 1))
        return keep(self.valid, standardize(self.valid, tensor, groups, floor))

    def zeros(self) -> Tensor:
        """The result for a batch with no steps."""
        reward, size = self.batch[self.reward_key], self.batch.batch_size
        return reward.new_zeros((*size, *squeezed(reward.shape[len(size) :]), 1))


def _looks_ahead(estimator: ValueEstimatorBase) -> bool:
    """Whether a result depends on later steps. If not, the steps may come in any order."""
    if isinstance(estimator, GAE | TDLambdaEstimator):
        return bool((trace := estimator.gamma * estimator.lmbda).any()) or trace.requires_grad
    return not isinstance(estimator, TD0Estimator)


def _unordered(batch: TensorDictBase, device: torch.device) -> Fragments:
    """For a result that depends on one step at a time, which may then come in any order."""
    never, mask = torch.zeros(batch.batch_size, dtype=torch.bool, device=device), batch.get(PADDING, None)
    valid = None if mask is None else any_agent(mask.bool(), tuple(batch.batch_size))
    return Fragments(batch.ndim - 1, valid, never, never)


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


def overrides(estimator: ValueEstimatorBase, name: str) -> bool:
    return name in vars(estimator) or not is_torchrls(getattr(estimator._plain_class, name, GAE))
