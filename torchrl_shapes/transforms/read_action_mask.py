"""The transform that gets an environment's action mask into the data."""

from __future__ import annotations

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.data import Binary, Composite, MultiCategorical
from torchrl.envs import (
    AsyncEnvPool,
    EnvBase,
    GymLikeEnv,
    ParallelEnv,
    SerialEnv,
    Transform,
)

from ..errors import ShapeError
from ..values import read_mask
from .environments import base_env, gym_nvec, resets_itself
from .sources import InfoKeeper, find_method, from_info, from_spec, last_info, to_tensor
from .spaces import Target, find_target, fit_to_space, mask_shape, mask_spec


class ReadActionMask(Transform):
    """Write the mask of legal actions beside each observation, as bool, and keep the action spec masked.

    The mask is taken from the first of these that the environment has: an entry of its observation,
    Gymnasium's ``info``, an ``action_masks()`` method, the action spec. It is ``[*batch, n]``, or
    ``[*batch, sum(nvec)]`` for multi-discrete actions, and lies in the same group as the action.

    Args:
        key: The mask's name, in the observation or ``info`` and in the data.
        action_key: The action that it masks. By default every action, one in each group of agents.

    Example:
        >>> from torchrl.envs import GymEnv
        >>> env = GymEnv("Taxi-v4", categorical_action_encoding=True).append_transform(ReadActionMask())
    """

    def __init__(self, key: str = "action_mask", *, action_key: NestedKey | None = None) -> None:
        super().__init__()
        self.key, self.action_key = key, action_key
        self._targets: list[Target] = []
        self._has_stepped = False

    def set_container(self, container: Transform | EnvBase) -> None:
        super().set_container(container)
        self._targets = []

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise RuntimeError("ReadActionMask reads from an environment. Use env.append_transform(...).")

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for target in self._find_targets():
            shape = target.shape
            observation_spec[target.mask_key] = Binary(shape[-1], shape, observation_spec.device, torch.bool)
        return observation_spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        # A vector of multi-discrete spaces arrives as a box of integers, which cannot hold a mask.
        for target in self._find_targets():
            spec = action_spec[target.action_key]
            if mask_shape(spec) is None:
                nvec = gym_nvec(base_env(self.parent))
                action_spec[target.action_key] = MultiCategorical(nvec, spec.shape, spec.device, spec.dtype)
        return action_spec

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        base = base_env(self.container)
        if isinstance(base, GymLikeEnv) and last_info(base) is None:
            base.set_info_dict_reader(InfoKeeper())
        if self._has_stepped and resets_itself(base) and (tensordict is None or "_reset" not in tensordict):
            # Unless told that all are reset, TorchRL puts back the observations from before the reset.
            tensordict = TensorDict({}, base.batch_size) if tensordict is None else tensordict.copy()
            tensordict["_reset"] = torch.ones(*base.batch_size, 1, dtype=torch.bool)
        return tensordict

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        rows = tensordict.get("_reset", None)
        if rows is not None:
            rows = rows.reshape(*tensordict_reset.batch_size, -1).any(-1)
        return self._write(tensordict_reset, rows, is_step=False)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        self._has_stepped = True
        return self._write(next_tensordict, None, is_step=True)

    def _write(self, data: TensorDictBase, rows: Tensor | None, is_step: bool) -> TensorDictBase:
        """Write the masks. After a partial reset the environment only reports on ``rows`` ``[*batch]``."""
        env = self.container
        base = base_env(env)
        for target in self._find_targets():
            name, found = self._read(base, target, data, rows, is_step)
            mask = read_mask(fit_to_space(name, found, target), name)[0].to(data.device, copy=True)
            if rows is not None and target.last is not None:
                is_new = rows.reshape(rows.shape + (1,) * (mask.ndim - rows.ndim))
                mask = torch.where(is_new.to(mask.device), mask, target.last)
            target.last = mask.clone()
            data.set(target.mask_key, mask)
            mask_spec(env.full_action_spec.get(target.action_key, None), mask)
        return data

    def _read(
        self, base: EnvBase, target: Target, data: TensorDictBase, rows: Tensor | None, is_step: bool
    ) -> tuple[str, Tensor]:
        """The mask as the environment gives it, and its name for errors."""
        if target.entry is not None:
            return self.key, data.get(target.entry)
        if isinstance(base, SerialEnv | ParallelEnv | AsyncEnvPool):
            raise ShapeError(
                f"{type(base).__name__} passes on only the data of its environments, which has no "
                f"{self.key!r}.",
                fix="Append ReadActionMask inside the function that makes each of them.",
            )
        if len(self._targets) == 1:
            info = last_info(base) or {}
            target.is_in_info |= self.key in info
            if target.is_in_info:
                return f"info[{self.key!r}]", from_info(base, info, self.key, rows, is_step)
            target.method = target.method or find_method(base)
            if target.method is not None:
                return "action_masks()", to_tensor(target.method(base), bool(base.batch_size))
        return "the action spec's mask", from_spec(base, target)

    def _find_targets(self) -> list[Target]:
        if not self._targets:
            parent = self.parent
            keys = parent.action_keys if self.action_key is None else [self.action_key]
            targets = [find_target(parent, key, self.key) for key in keys]
            if len({target.mask_key for target in targets}) < len(targets):
                raise ShapeError(
                    f"The actions {keys} cannot share one {self.key!r}.",
                    fix="Use a ReadActionMask(key, action_key=...) for each.",
                )
            self._targets = targets
        return self._targets
