"""What kind of environment lies under the transforms."""

from torchrl.envs import AsyncEnvPool, EnvBase, GymWrapper, ParallelEnv, SerialEnv, TransformedEnv

USE_DISABLED = "Pass GymWrapper a vector environment built with autoreset_mode=AutoresetMode.DISABLED."


def base_env(env: EnvBase) -> EnvBase:
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def resets_itself(base: EnvBase) -> bool:
    mode = getattr(base, "autoreset_mode", None) if isinstance(base, GymWrapper) else None
    return mode is not None and mode.name != "DISABLED"


def holds_others(base: EnvBase) -> bool:
    """Whether `base` runs other TorchRL environments, of which only the data and specs can be seen."""
    return isinstance(base, SerialEnv | ParallelEnv | AsyncEnvPool)
