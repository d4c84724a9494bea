"""Getting an environment's action mask into the data."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey, unravel_key
from torch import Tensor
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import (
    AsyncEnvPool,
    EnvBase,
    GymLikeEnv,
    GymWrapper,
    OpenSpielWrapper,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
)

from .errors import ShapeError
from .values import read_mask

_USE_DISABLED = "Pass GymWrapper a vector environment built with autoreset_mode=AutoresetMode.DISABLED."


class ReadActionMask(Transform):
    """Write the mask of legal actions beside each observation, as bool, and keep the action spec masked.

    The mask is taken from the first of these that the environment has: an entry of its observation,
    Gymnasium's ``info``, an ``action_masks()`` method, the action spec. It is ``[*batch, n]``, or
    ``[*batch, sum(nvec)]`` for multi-discrete actions, and lies in the same group as the action.

    Args:
        key: The mask's name, in the observation or ``info`` and in the data.
        action_key: The action that it masks. By default every action, one in each group of agents.

    Example:
        >>> env = GymEnv("Taxi-v4", categorical_action_encoding=True).append_transform(ReadActionMask())
    """

    def __init__(self, key: str = "action_mask", *, action_key: NestedKey | None = None) -> None:
        super().__init__()
        self.key, self.action_key = key, action_key
        self._targets: list[_Target] = []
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
            if _mask_shape(spec) is None:
                nvec = _gym_nvec(_base_env(self.parent))
                action_spec[target.action_key] = MultiCategorical(nvec, spec.shape, spec.device, spec.dtype)
        return action_spec

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        base = _base_env(self.container)
        if isinstance(base, GymLikeEnv) and _last_info(base) is None:
            base.set_info_dict_reader(_InfoKeeper())
        if self._has_stepped and _resets_itself(base) and (tensordict is None or "_reset" not in tensordict):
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
        base = _base_env(env)
        for target in self._find_targets():
            name, found = self._read(base, target, data, rows, is_step)
            mask = read_mask(_fit(name, found, target), name)[0].to(data.device, copy=True)
            if rows is not None and target.last is not None:
                is_new = rows.reshape(rows.shape + (1,) * (mask.ndim - rows.ndim))
                mask = torch.where(is_new.to(mask.device), mask, target.last)
            target.last = mask.clone()
            data.set(target.mask_key, mask)
            _mask_spec(env.full_action_spec.get(target.action_key, None), mask)
        return data

    def _read(
        self, base: EnvBase, target: _Target, data: TensorDictBase, rows: Tensor | None, is_step: bool
    ) -> tuple[str, Tensor]:
        """The mask as the environment gives it, and its name for errors."""
        if target.entry is not None:
            return self.key, data.get(target.entry)
        if isinstance(base, SerialEnv | ParallelEnv | AsyncEnvPool):
            raise ShapeError(
                f"{type(base).__name__} passes on only the data of its environments, which has no "
                f"{self.key!r}. Append ReadActionMask inside the function that makes each of them."
            )
        if len(self._targets) == 1:
            info = _last_info(base) or {}
            target.is_in_info |= self.key in info
            if target.is_in_info:
                return f"info[{self.key!r}]", _from_info(base, info, self.key, rows, is_step)
            target.method = target.method or _find_method(base)
            if target.method is not None:
                return "action_masks()", _to_tensor(target.method(base), bool(base.batch_size))
        return "the action spec's mask", _from_spec(base, target)

    def _find_targets(self) -> list[_Target]:
        if not self._targets:
            parent = self.parent
            keys = parent.action_keys if self.action_key is None else [self.action_key]
            targets = [_target(parent, key, self.key) for key in keys]
            if len({target.mask_key for target in targets}) < len(targets):
                raise ShapeError(
                    f"The actions {keys} cannot share one {self.key!r}. "
                    "Use a ReadActionMask(key, action_key=...) for each."
                )
            self._targets = targets
        return self._targets


@dataclass
class _Target:
    """One action and its mask."""

    action_key: NestedKey
    mask_key: tuple[str, ...]
    shape: tuple[int, ...]
    heads: tuple[int, ...]  # [heads, n] if the mask may also come as one row for each equal head.
    entry: NestedKey | None  # Where the observation already has it.
    is_in_info: bool = False
    method: Callable[[EnvBase], Any] | None = None
    last: Tensor | None = None


class _InfoKeeper:
    """An info reader that only keeps the info. TorchRL's own fills a missing entry with zeros."""

    def __init__(self) -> None:
        self.info: dict[str, Any] = {}

    def __call__(self, info: dict[str, Any], tensordict: TensorDictBase) -> None:
        # At the end of an episode, TorchRL goes on to write the final info into these very arrays.
        self.info = {key: copy(value) for key, value in info.items()} if "final_info" in info else info


def _target(env: EnvBase, action_key: NestedKey, name: str) -> _Target:
    spec, base = env.full_action_spec.get(action_key, None), _base_env(env)
    if _resets_itself(base) and base.autoreset_mode.name != "SAME_STEP":
        raise ShapeError(
            f"Under {base.autoreset_mode}, which GymEnv(num_envs=...) uses, TorchRL stores the wrong "
            f"observations around the end of an episode, so no mask fits them. {_USE_DISABLED}"
        )
    nvec = _gym_nvec(base)
    shape = (*base.batch_size, sum(nvec)) if nvec and spec is not None else _mask_shape(spec)
    if shape is None:
        found = "missing" if spec is None else type(spec).__name__
        raise ShapeError(
            f"The spec of {action_key!r} is {found}, but only a discrete action has a mask. "
            f"Pass a discrete one of {env.action_keys} as action_key=."
        )
    group = () if isinstance(action_key, str) else action_key[:-1]
    readers = base.info_dict_reader if isinstance(base, GymLikeEnv) else []
    from_info = any(name in (getattr(reader, "info_spec", None) or ()) for reader in readers)
    places = [] if from_info else [(*group, name), (*group, "observation", name)]
    entry = next((key for key in places if _is_observed(env, key)), None)
    if entry is not None and _resets_itself(base) and _is_observed(base, entry):
        raise ShapeError(
            f"TorchRL loses the last dict observation of an episode, and {name!r} with it, when a vector "
            f"environment resets itself. {_USE_DISABLED}"
        )
    heads = (len(nvec), nvec[0]) if len(set(nvec)) == 1 else ()
    return _Target(action_key, (*group, name), shape, heads, entry)


def _is_observed(env: EnvBase, key: NestedKey) -> bool:
    return unravel_key(key) in list(env.observation_spec.keys(True, True))


def _mask_shape(spec: TensorSpec | None) -> tuple[int, ...] | None:
    """The shape of the mask that ``spec`` takes, or None if it takes none."""
    if isinstance(spec, OneHot | MultiOneHot):
        return tuple(spec.shape)
    if isinstance(spec, MultiCategorical):
        nvec = torch.atleast_1d(spec.nvec)
        return (*spec.shape[:-1], int(nvec.reshape(-1, nvec.shape[-1])[0].sum()))
    return (*spec.shape, int(spec.space.n)) if isinstance(spec, Categorical) else None


def _mask_spec(spec: TensorSpec | None, mask: Tensor) -> None:
    """Make random actions legal, as TorchRL's ActionMask does, even if later transforms add size-1 axes."""
    shape = _mask_shape(spec)
    if spec is not None and shape is not None and math.prod(shape) == mask.numel():
        mask = mask.reshape(shape).to(spec.device)
        spec.update_mask(mask | ~mask.any(-1, keepdim=True))  # A spec cannot draw from an empty row.


def _fit(name: str, mask: Tensor, target: _Target) -> Tensor:
    readings = (target.shape, target.shape[:-1] + (target.heads or target.shape[-1:]))
    if not any([n for n in shape if n != 1] == [n for n in mask.shape if n != 1] for shape in readings):
        raise ShapeError(
            f"{name} is {list(mask.shape)}, but the spec of {target.action_key!r} needs "
            f"{list(target.shape)}. Give one flag for each action, with multi-discrete heads side by side."
        )
    return mask.reshape(target.shape)


def _from_info(base: EnvBase, info: dict[str, Any], key: str, rows: Tensor | None, is_step: bool) -> Tensor:
    missing = ShapeError(
        f"info lacks {key!r} after a {'step' if is_step else 'reset'}. "
        "Return it from reset() and from every step(), the last of an episode too."
    )
    if key not in info:
        raise missing
    if not base.batch_size:
        return _to_tensor(info[key], False)
    # Gymnasium says in "_key" which of the environments gave "key".
    values, is_given = info[key].copy(), info[f"_{key}"].copy()
    if is_step and _resets_itself(base) and (ended := info.get("_final_obs")) is not None:
        final = info.get("final_info", {})  # For these, the info itself describes the next episode.
        if key not in final:
            raise missing
        values[ended], is_given[ended] = final[key][ended], final[f"_{key}"][ended]
    if not is_given[slice(None) if rows is None else rows.cpu().numpy()].all():
        raise missing
    return _to_tensor(values[np.where(is_given, np.arange(len(values)), is_given.argmax())], True)


def _find_method(base: EnvBase) -> Callable[[EnvBase], Any] | None:
    """How to call ``action_masks()``, through Gymnasium's wrappers, which do not pass attributes on."""
    if not isinstance(base, GymWrapper):
        return _call_directly if hasattr(base, "action_masks") else None
    if not base.batch_size:
        return _call_through_wrappers if base.has_wrapper_attr("action_masks") else None
    if not hasattr(base.unwrapped, "call") or not all(
        base.unwrapped.call("has_wrapper_attr", "action_masks")
    ):
        return None
    if _resets_itself(base):
        raise ShapeError(
            "action_masks() cannot give the last mask of an episode in a vector environment that resets "
            f"itself. {_USE_DISABLED}"
        )
    return _call_each


def _call_directly(base: EnvBase) -> Any:
    return base.action_masks()


def _call_through_wrappers(base: EnvBase) -> Any:
    return base.get_wrapper_attr("action_masks")()


def _call_each(base: EnvBase) -> Any:
    return base.unwrapped.call("action_masks")


def _from_spec(base: EnvBase, target: _Target) -> Tensor:
    if isinstance(base, OpenSpielWrapper) and base.parallel:
        raise ShapeError(
            "In a game of simultaneous moves, TorchRL's OpenSpiel wrapper allows only action 0. "
            'Load it as "turn_based_simultaneous_game(game=...())".'
        )
    mask = getattr(base.full_action_spec.get(target.action_key, None), "mask", None)
    if mask is None:
        raise ShapeError(
            f"Found no mask for {target.action_key!r}: no {target.mask_key[-1]!r} in the observation "
            f"{list(base.observation_spec.keys(True, True))} or the info {list(_last_info(base) or ())}, no "
            "action_masks() method, and none on the action spec. Pass its name: ReadActionMask(key)."
        )
    return mask


def _to_tensor(value: Any, is_batched: bool) -> Tensor:
    """A mask, or one for each environment. A multi-discrete mask may be a tuple with one for each head."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return torch.from_numpy(value.copy())
    if is_batched:
        return torch.stack([_to_tensor(row, False) for row in value])
    is_by_head = isinstance(value, tuple | list) and len(value) and np.ndim(value[0])
    return torch.from_numpy(np.concatenate(value) if is_by_head else np.array(value))


def _base_env(env: EnvBase) -> EnvBase:
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def _last_info(base: EnvBase) -> dict[str, Any] | None:
    readers = base.info_dict_reader if isinstance(base, GymLikeEnv) else []
    return next((reader.info for reader in readers if isinstance(reader, _InfoKeeper)), None)


def _resets_itself(base: EnvBase) -> bool:
    mode = getattr(base, "autoreset_mode", None) if isinstance(base, GymWrapper) else None
    return mode is not None and mode.name != "DISABLED"


def _gym_nvec(base: EnvBase) -> list[int]:
    """The heads of a MultiDiscrete or MultiBinary space, which TorchRL turns into specs of several kinds."""
    if not isinstance(base, GymWrapper):
        return []
    space = base.single_action_space if base.batch_size else base.action_space
    if type(space).__name__ == "MultiBinary":
        return [2] * math.prod(space.shape)
    return space.nvec.flatten().tolist() if hasattr(space, "nvec") else []
