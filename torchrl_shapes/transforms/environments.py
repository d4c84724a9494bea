"""What kind of environment lies under the transforms."""

from collections.abc import Iterator

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import (
    AsyncEnvPool,
    EnvBase,
    GymWrapper,
    ParallelEnv,
    RenameTransform,
    SerialEnv,
    TransformedEnv,
)

from .._private import inner_env

USE_DISABLED = "Pass GymWrapper a vector environment built with autoreset_mode=AutoresetMode.DISABLED."


def base_env(env: EnvBase) -> EnvBase:
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def base_key(env: EnvBase, key: NestedKey) -> NestedKey:
    """What the environment under the transforms of `env` calls the action at `key`."""
    for rename in reversed([x for x in env.modules() if isinstance(x, RenameTransform)]):
        key = dict(zip(rename.out_keys_inv, rename.in_keys_inv, strict=True)).get(key, key)
    return key


def outer_key(env: EnvBase, inner: EnvBase, key: NestedKey) -> NestedKey:
    """What `env`, which has more transforms than `inner`, calls the action at `key` of `inner`."""
    return next((x for x in env.action_keys if base_key(env, x) == base_key(inner, key)), key)


def draws_its_own_actions(base: EnvBase) -> bool:
    return type(base).rand_action is not EnvBase.rand_action


def drawing_envs(env: EnvBase) -> Iterator[EnvBase]:
    """`env`, and those inside it that it asks for random actions. TorchRL needs their specs to be equal."""
    yield env
    if isinstance(env, TransformedEnv) and draws_its_own_actions(env.base_env):
        yield from drawing_envs(env.base_env)


def reset_rows(base: EnvBase, given: TensorDictBase, batch: torch.Size) -> Tensor | None:
    """Bool `[*batch]`, for the environments that `given` asks to reset. None if it does not say."""
    keys = ["_reset"] if "_reset" in given else base.reset_keys
    flags = [x.reshape(*batch, -1) for key in keys if (x := given.get(key, None)) is not None]
    return torch.cat(flags, -1).any(-1) if flags else None


def resets_itself(base: EnvBase) -> bool:
    mode = getattr(inner_env(base), "autoreset_mode", None) if isinstance(base, GymWrapper) else None
    return mode is not None and mode.name != "DISABLED"


def holds_others(base: EnvBase) -> bool:
    """Whether `base` runs other TorchRL environments, of which only the data and specs can be seen."""
    return isinstance(base, SerialEnv | ParallelEnv | AsyncEnvPool)
