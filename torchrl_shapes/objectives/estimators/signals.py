"""Reads from a batch what a value estimator needs: the order of its steps, its rewards, flags and values."""

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_tensorclass, unravel_key
from torch import Tensor
from torchrl.objectives.value import GAE, TDLambdaEstimator

from ... import _private, _versions
from ..._tensors import dense, keep, label, spread
from ..._versions import SHIFTED_VALID, MultiAgentGAE
from ...errors import ShapeError
from ...kernels.loss_reference import standardize, widened
from ...shapes import squeezed
from .. import processes
from ..batch.align import conform
from ..batch.layout import signal_axes
from ..subclass import finds_order, is_torchrls
from . import critic, order
from .critic import Estimator, Params
from .maths import Transitions

_TRUNCATED = ("next", "truncated")


class Steps:
    """A batch as one estimator reads it. Its tensors are in the caller's layout.

    Attributes:
        signals: after `align`, the reward, the flags and the values in one shape.
        valid: after `align`, False for padding and for steps that the user's masks leave out.
    """

    def __init__(
        self,
        estimator: Estimator,
        batch: TensorDictBase,
        time_dim: int | None,
        shifted: bool,
        finds_repeats: bool = False,
    ) -> None:
        _versions.refuse_unknown_arguments(estimator)
        if type(batch) is not TensorDict:
            batch = dense(batch.to_tensordict(retain_none=False) if is_tensorclass(batch) else batch)
        self.estimator, self.batch, keys = estimator, batch, estimator.tensor_keys
        self.reward_key, self.done_key, self.terminated_key, self.next_value_key = [
            unravel_key(("next", key)) for key in (keys.reward, keys.done, keys.terminated, keys.value)
        ]
        for name, key in ("reward", self.reward_key), ("done", self.done_key):
            if not isinstance(batch.get(key, None), Tensor):
                too = " If terminated has another key too, pass terminated=... with it." * (name == "done")
                raise ShapeError(
                    f"The batch has no {label(key)}.", fix=f"Name the entry with set_keys({name}=...).{too}"
                )
        if hasattr(type(estimator), _private.VALIDATE_RECURRENT):  # we move time to the last axis ourselves
            getattr(estimator, _private.VALIDATE_RECURRENT)(batch, -1)
        self.time_dim = time_dim = getattr(estimator, "time_dim", None) if time_dim is None else time_dim
        if 0 in batch.batch_size or not batch.ndim:
            self.fragments = order.as_stored(batch, None, self.done_key, False)
        elif finds_order(estimator):
            self.fragments = order.found(estimator, batch, time_dim, self.done_key, shifted, finds_repeats)
        else:
            self.fragments = order.as_stored(batch, time_dim, self.done_key, order.has_memory(estimator))

    def values(self, params: Params, target_params: Params) -> dict[NestedKey, Tensor]:
        """The values of the observations and of the next ones, from the critic or else from the batch."""
        estimator, keys = self.estimator, (self.estimator.tensor_keys.value, self.next_value_key)
        if estimator.value_network is None:
            return {key: self.stored(key) for key in keys}
        params = None if params is None else params.detach()
        if overrides(estimator, _private.VALUES):
            found = _private.call_value_nets(estimator, self.batch.copy(), params, target_params)
        else:
            found = critic.values(estimator, self.batch, self.fragments, params, target_params)
        return {keys[0]: found[0], keys[1]: found[1].detach()}

    def stored(self, key: NestedKey) -> Tensor:
        if (value := self.batch.get(key, None)) is None:
            raise ShapeError(f"With no value_network, the batch must hold {label(key)}.", entry=label(key))
        return value

    def align(self, values: dict[NestedKey, Tensor]) -> None:
        """Give the signals and `values` one shape. Only the values may show that there are agents."""
        estimator, batch, size = self.estimator, self.batch, tuple(self.batch.batch_size)
        keys, done = estimator.tensor_keys, batch.get(self.done_key).bool()
        signals = batch.get(self.reward_key), done, batch.get(self.terminated_key, done).bool()
        if values and overrides(estimator, _private.SIGNALS):
            signals = getattr(estimator, _private.SIGNALS)(*signals, next(iter(values.values())))
        found = dict(zip((self.reward_key, self.done_key, self.terminated_key), signals, strict=True))
        for key in [keys.steps_to_next_obs] + [_TRUNCATED] * getattr(estimator, "auto_reset_env", False):
            found |= {} if (tensor := batch.get(key, None)) is None else {key: tensor}

        own = estimator.agent_dim if isinstance(estimator, MultiAgentGAE) and values else None
        named = self.reward_key, self.done_key, keys.advantage, *values
        agents, event = signal_axes(batch, named, [*signals[:2], *values.values()], own, self.fragments.axis)
        shape, self.signals = size + agents + event, {}
        for key, x in (found | values).items():
            if own is not None and event != (1,) and x.ndim >= len(shape) - 1:  # the team's, as in TorchRL
                x = x if x.ndim == len(shape) else x.unsqueeze(own)
                x = x.expand(shape) if all([n in (1, m) for n, m in zip(x.shape, shape, strict=False)]) else x
            self.signals[key] = x if x.shape == shape else conform(key, x, size, agents, event)
        valid = self.fragments.valid
        self.valid = None if valid is None else spread(valid, self.signals[self.done_key])
        for key in _mask_keys(estimator, batch):
            mask = batch[key] if batch[key].shape == shape else conform(key, batch[key], size, agents, (1,))
            self.valid = keep(self.valid, mask.bool().expand(shape))

    def zeroed(self) -> dict[NestedKey, Tensor]:
        """The signals, with zeros for padding."""
        valid = self.fragments.valid
        return self.signals if valid is None else {key: keep(valid, x) for key, x in self.signals.items()}

    def transitions(self, auto_resets: bool = False) -> Transitions:
        """The aligned signals in time order. With `auto_resets`, no return bootstraps past a done step."""
        estimator, signals, fragments = self.estimator, self.signals, self.fragments
        reward, done, after = signals[self.reward_key], signals[self.done_key], signals[self.next_value_key]
        value, discount = signals.get(estimator.tensor_keys.value, after), estimator.gamma
        if getattr(estimator, "average_rewards", False):
            floor = 1e-4 if isinstance(estimator, TDLambdaEstimator) else 1e-5
            reward = self.standardized(keep(self.valid, widened(reward)), floor)
        discount = discount.to(reward.device) if discount.ndim or not discount.is_cpu else discount
        if (lengths := signals.get(estimator.tensor_keys.steps_to_next_obs)) is not None:
            discount = discount ** keep(self.valid, lengths)
        if auto_resets:
            reward = reward + discount * keep(self.valid, value) * signals[_TRUNCATED]
        ends = done if auto_resets else signals[self.terminated_key]
        found = Transitions(reward, value, after, ends, done, None, self.valid, discount)
        if fragments.order is not None:
            found = Transitions._make([None if x is None else self.arranged(x) for x in found])
        return found if fragments.cuts is None else found._replace(cuts=spread(fragments.cuts, done))

    def arranged(self, tensor: Tensor) -> Tensor:
        """A signal, or a setting that may have one number for each step, in time order."""
        if not tensor.ndim and tensor.is_cpu:
            return tensor
        tensor = tensor.to((like := self.signals[self.reward_key]).device)
        return tensor if self.fragments.order is None else self.fragments.arrange(tensor.expand(like.shape))

    def restored(self, result: Tensor) -> Tensor:
        """A result of the scan in the caller's layout, and in the dtype that TorchRL gives it."""
        result = result if self.fragments.order is None else self.fragments.restore(result)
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
        """The result for a batch with no steps. It still takes part in the other processes' sums."""
        estimator, reward, size = self.estimator, self.batch[self.reward_key], self.batch.batch_size
        self.valid, zeros = None, reward.new_zeros((*size, *squeezed(reward.shape[len(size) :]), 1))
        names = "average_gae", "average_adv", "average_rewards"
        if processes.group_of(estimator) is None or not any(getattr(estimator, x, False) for x in names):
            return zeros
        if isinstance(estimator, MultiAgentGAE):
            self.align(self.values(None, None))
            zeros = self.signals[self.reward_key]
        return self.standardized(zeros, 1)


def _mask_keys(estimator: Estimator, batch: TensorDictBase) -> list[NestedKey]:
    """GAE's own mask, and the steps that an earlier estimate gave no value."""
    keys = [] if (own := getattr(estimator.tensor_keys, "valid", None)) is None else [own]
    if keys and (mask := batch.get(own, None)) is not None and mask.dtype != torch.bool:
        raise TypeError(f"The valid mask {label(own)} is {mask.dtype}, and must have dtype torch.bool.")
    return keys + [SHIFTED_VALID] * (estimator.value_network is None and SHIFTED_VALID in batch)


def overrides(estimator: Estimator, name: str) -> bool:
    return name in vars(estimator) or not is_torchrls(getattr(estimator._plain_class, name, GAE))
