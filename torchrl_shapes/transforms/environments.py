"""What kind of environment lies under the transforms."""

from __future__ import annotations

import math

from torchrl.envs import (
    EnvBase,
    GymWrapper,
    TransformedEnv,
)

USE_DISABLED = "Pass GymWrapper a vector environment built with autoreset_mode=AutoresetMode.DISABLED."


def base_env(env: EnvBase) -> EnvBase:
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def resets_itself(base: EnvBase) -> bool:
    mode = getattr(base, "autoreset_mode", None) if isinstance(base, GymWrapper) else None
    return mode is not None and mode.name != "DISABLED"


def gym_nvec(base: EnvBase) -> list[int]:
    """The heads of a MultiDiscrete or MultiBinary space, which TorchRL turns into specs of several kinds."""
    if not isinstance(base, GymWrapper):
        return []
    space = base.single_action_space if base.batch_size else base.action_space
    if type(space).__name__ == "MultiBinary":
        return [2] * math.prod(space.shape)
    return space.nvec.flatten().tolist() if hasattr(space, "nvec") else []
