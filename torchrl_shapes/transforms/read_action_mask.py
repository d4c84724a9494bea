"""The transform that gets an environment's action mask into the data."""

from __future__ import annotations

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, MultiOneHot
from torchrl.envs import (
    AsyncEnvPool,
    EnvBase,
    GymLikeEnv,
    OpenSpielWrapper,
    ParallelEnv,
    SerialEnv,
    Transform,
)

from ..errors import ShapeError
from ..keys import parts
from ..values import mask_of_indices, read_mask
from .environments import base_env, gym_nvec, resets_itself
from .indices import index_dtype, to_indices
from .sources import InfoKeeper, find_method, from_info, from_spec, last_info, to_tensor
from .spaces import Target, find_target, fit_to_space, mask_shape, mask_spec
from .turns import read_turn


class ReadActionMask(Transform):
    """Write the mask of legal actions beside each observation, as bool, and keep the action spec masked.

    The mask is taken from the first of these that the environment has: an entry of its observation,
    Gymnasium's ``info``, an ``action_masks()`` method, the action spec. It is ``[*batch, n]``, or
    ``[*batch, sum(nvec)]`` for multi-discrete actions, and lies in the same group as the action.

    Args:
        key: The mask's name, in the observation or ``info`` and in the data.
        action_key: The action that it masks. By default every action, one in each group of agents.
        turn_key: Also write this entry in each action's group, as bool ``[*batch]``: True for the player on
            turn. For OpenSpiel and PettingZoo. Give the same key to ``wrap``.
        max_legal: Write the legal actions in place of the mask, as ``[*batch, max_legal]`` in the narrowest
            integer dtype, padded with -1. A state with more is an error.
        indices_key: The name of that entry.

    Example:
        >>> from torchrl.envs import GymEnv
        >>> env = GymEnv("Taxi-v4", categorical_action_encoding=True).append_transform(ReadActionMask())
    """

    # Pickles of format 1 lack these.
    turn_key: NestedKey | None = None
    max_legal: int | None = None
    indices_key = "legal_actions"

    def __init__(
        self,
        key: str = "action_mask",
        *,
        action_key: NestedKey | None = None,
        turn_key: NestedKey | None = None,
        max_legal: int | None = None,
        indices_key: str = "legal_actions",
    ) -> None:
        super().__init__()
        if max_legal is not None and (not isinstance(max_legal, int) or max_legal < 1):
            raise ShapeError(
                f"max_legal is {max_legal!r}.", fix="Give a whole number from 1 up.", entry="max_legal"
            )
        self.turn_key, self.max_legal, self.indices_key = turn_key, max_legal, indices_key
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
            (*rows, n), device = target.shape, observation_spec.device
            observation_spec[target.mask_key] = Binary(n, target.shape, device, torch.bool)
            if self.max_legal is not None:
                del observation_spec[target.mask_key]
                indices = Bounded(-1, n - 1, (*rows, self.max_legal), device, index_dtype(n))
                observation_spec[_beside(target, self.indices_key)] = indices
            if self.turn_key is not None:
                key = _beside(target, self.turn_key)
                group = observation_spec[key[:-1]] if key[:-1] else observation_spec
                observation_spec[key] = Categorical(2, group.shape, device, torch.bool)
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
        if isinstance(base := base_env(self.container), OpenSpielWrapper):
            # Its rewards lack their spec's last axis, which a SerialEnv or ParallelEnv cannot take.
            for key, spec in base.full_reward_spec.items(True, True):
                if (reward := next_tensordict.get(key, None)) is not None and reward.shape == spec.shape[:-1]:
                    next_tensordict.set(key, reward.unsqueeze(-1))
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
            if self.max_legal is None:
                data.set(target.mask_key, mask)
            else:
                data.pop(target.mask_key, None)
                data.set(_beside(target, self.indices_key), to_indices(mask, self.max_legal))
            if self.turn_key is not None:
                key = _beside(target, self.turn_key)
                data.set(key, read_turn(base, data, key))
            mask_spec(env.full_action_spec.get(target.action_key, None), mask)
        return data

    def _read(
        self, base: EnvBase, target: Target, data: TensorDictBase, rows: Tensor | None, is_step: bool
    ) -> tuple[str, Tensor]:
        """The mask as the environment gives it, and its name for errors."""
        if target.entry is not None:
            return self.key, data.get(target.entry)
        if isinstance(base, SerialEnv | ParallelEnv | AsyncEnvPool):
            if (indices := data.get(_beside(target, self.indices_key), None)) is not None:
                return self.indices_key, mask_of_indices(indices, target.shape[-1])[0]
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
            specs = [parent.full_action_spec[target.action_key] for target in targets]
            has_heads = gym_nvec(base_env(parent)) or any(
                isinstance(x, MultiCategorical | MultiOneHot) for x in specs
            )
            if self.max_legal is not None and has_heads:
                raise ShapeError(
                    "max_legal lists the actions of one head, but the action has several.",
                    fix="Leave it out, and store the mask.",
                    entry="max_legal",
                )
            self._targets = targets
        return self._targets


def _beside(target: Target, key: NestedKey) -> tuple[str, ...]:
    """The entry of that name in the action's group."""
    group, path = target.mask_key[:-1], parts(key)
    if path[:-1] not in ((), group):
        raise ShapeError(
            f"{key!r} is not in the group of the action {target.action_key!r}.",
            fix=f"Pass only its name, {path[-1]!r}.",
        )
    return (*group, path[-1])
