"""How a mask fits an action space."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict.utils import NestedKey, unravel_key
from torch import Tensor
from torchrl.data import Categorical, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import (
    EnvBase,
    GymLikeEnv,
)

from ..errors import ShapeError
from .environments import USE_DISABLED, base_env, gym_nvec, resets_itself


@dataclass
class Target:
    """One action and its mask."""

    action_key: NestedKey
    mask_key: tuple[str, ...]
    shape: tuple[int, ...]
    heads: tuple[int, ...]  # [heads, n] if the mask may also come as one row for each equal head.
    entry: NestedKey | None  # Where the observation already has it.
    is_in_info: bool = False
    method: Callable[[EnvBase], Any] | None = None
    last: Tensor | None = None


def find_target(env: EnvBase, action_key: NestedKey, name: str) -> Target:
    spec, base = env.full_action_spec.get(action_key, None), base_env(env)
    if resets_itself(base) and base.autoreset_mode.name != "SAME_STEP":
        raise ShapeError(
            f"Under {base.autoreset_mode}, which GymEnv(num_envs=...) uses, TorchRL stores the wrong "
            "observations around the end of an episode, so no mask fits them.",
            fix=f"{USE_DISABLED}",
        )
    nvec = gym_nvec(base)
    shape = (*base.batch_size, sum(nvec)) if nvec and spec is not None else mask_shape(spec)
    if shape is None:
        found = "missing" if spec is None else type(spec).__name__
        raise ShapeError(
            f"The spec of {action_key!r} is {found}, but only a discrete action has a mask.",
            fix=f"Pass a discrete one of {env.action_keys} as action_key=.",
        )
    group = () if isinstance(action_key, str) else action_key[:-1]
    readers = base.info_dict_reader if isinstance(base, GymLikeEnv) else []
    is_in_info = any(name in (getattr(reader, "info_spec", None) or ()) for reader in readers)
    places = [] if is_in_info else [(*group, name), (*group, "observation", name)]
    entry = next((key for key in places if _is_observed(env, key)), None)
    if entry is not None and resets_itself(base) and _is_observed(base, entry):
        raise ShapeError(
            f"TorchRL loses the last dict observation of an episode, and {name!r} with it, when a vector "
            "environment resets itself.",
            fix=f"{USE_DISABLED}",
        )
    heads = (len(nvec), nvec[0]) if len(set(nvec)) == 1 else ()
    return Target(action_key, (*group, name), shape, heads, entry)


def _is_observed(env: EnvBase, key: NestedKey) -> bool:
    return unravel_key(key) in list(env.observation_spec.keys(True, True))


def mask_shape(spec: TensorSpec | None) -> tuple[int, ...] | None:
    """The shape of the mask that ``spec`` takes, or None if it takes none."""
    if isinstance(spec, OneHot | MultiOneHot):
        return tuple(spec.shape)
    if isinstance(spec, MultiCategorical):
        nvec = torch.atleast_1d(spec.nvec)
        return (*spec.shape[:-1], int(nvec.reshape(-1, nvec.shape[-1])[0].sum()))
    return (*spec.shape, int(spec.space.n)) if isinstance(spec, Categorical) else None


def mask_spec(spec: TensorSpec | None, mask: Tensor) -> None:
    """Make random actions legal, as TorchRL's ActionMask does, even if later transforms add size-1 axes."""
    shape = mask_shape(spec)
    if spec is not None and shape is not None and math.prod(shape) == mask.numel():
        mask = mask.reshape(shape).to(spec.device)
        spec.update_mask(mask | ~mask.any(-1, keepdim=True))  # A spec cannot draw from an empty row.


def fit_to_space(name: str, mask: Tensor, target: Target) -> Tensor:
    readings = (target.shape, target.shape[:-1] + (target.heads or target.shape[-1:]))
    if not any([n for n in shape if n != 1] == [n for n in mask.shape if n != 1] for shape in readings):
        raise ShapeError(
            f"{name} is {list(mask.shape)}, but the spec of {target.action_key!r} needs "
            f"{list(target.shape)}.",
            fix="Give one flag for each action, with multi-discrete heads side by side.",
        )
    return mask.reshape(target.shape)
