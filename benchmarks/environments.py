"""Steps of real environments, with `ReadActionMask` and with TorchRL's simplest transform."""

from collections.abc import Callable
from typing import Any

import gymnasium
from torchrl.envs import EnvBase, GymEnv, GymWrapper, OpenSpielEnv, StepCounter

from torchrl_shapes import ReadActionMask

from .contenders import Calls


class _WithMethod(gymnasium.Wrapper):
    """Gives its mask as sb3-contrib expects it, and not in `info`."""

    def reset(self, **options: Any) -> Any:
        observation, self.info = self.env.reset(**options)
        return observation, {}

    def step(self, action: Any) -> Any:
        *result, self.info = self.env.step(action)
        return *result, {}

    def action_masks(self) -> Any:
        return self.info["action_mask"]


GAMES: dict[str, Callable[[], EnvBase]] = {
    "Taxi": lambda: GymEnv("Taxi-v4", categorical_action_encoding=True),
    "Taxi, from `action_masks()`": lambda: GymWrapper(
        _WithMethod(gymnasium.make("Taxi-v4")), categorical_action_encoding=True
    ),
    "OpenSpiel's connect four": lambda: OpenSpielEnv("connect_four", categorical_actions=True),
}


def stepping(game: str, steps: int) -> Calls:
    """Every contender replays the same actions, so that no policy's time is counted."""
    recorder = GAMES[game]().append_transform(ReadActionMask())
    key = recorder.action_key
    recorder.set_seed(0)
    actions = recorder.rollout(steps, break_when_any_done=False)[key].unbind()

    def make_call(env: EnvBase) -> Callable[[], Any]:
        def call() -> None:
            env.set_seed(0)  # so that the actions are legal, and each is checked
            data = env.reset()
            for action in actions:
                _, data = env.step_and_maybe_reset(data.set(key, action))

        return call

    return {
        "ours": make_call(GAMES[game]().append_transform(ReadActionMask())),
        "StepCounter": make_call(GAMES[game]().append_transform(StepCounter())),
    }
