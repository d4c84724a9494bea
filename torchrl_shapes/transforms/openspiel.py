"""Gives each step of an OpenSpiel game its own reward. TorchRL's wrapper stores the return so far."""

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, OpenSpielWrapper

from .._private import ENV_STEP, inner_env, is_users


class StepRewards:
    """Stands in for the step of one wrapper, so that every transform sees these rewards.

    They are the change in the game's returns, since its `rewards()` forget a move once chance has played.
    """

    def __init__(self, base: OpenSpielWrapper) -> None:
        self.base = base

    def __call__(self, given: TensorDictBase) -> TensorDictBase:
        base, before = self.base, inner_env(self.base).returns()
        data = getattr(type(base), ENV_STEP)(base, given)
        returns = np.array([before, inner_env(base).returns()])
        for group, names in base.group_map.items():
            old, new = returns[:, [base.agent_names_to_indices_map[name] for name in names], None]
            reward = (own := data.get(group)).get("reward").reshape(-1, 1)  # the spec has that last axis
            is_return = reward.tolist() == new.astype(np.float32).tolist()  # or a subclass has its own
            own.set("reward", reward.new_tensor(new - old) if is_return else reward)
        return data


def stores_returns(base: EnvBase) -> bool:
    """Whether TorchRL's wrapper is left as it is, in a game that has rewards before its end."""
    is_plain = isinstance(base, OpenSpielWrapper) and not is_users(type(base)) and ENV_STEP not in vars(base)
    return is_plain and inner_env(base).get_game().get_type().reward_model.name == "REWARDS"
