"""Gives each step of an OpenSpiel game its own reward. TorchRL's wrapper stores the return so far."""

import torch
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
        returns = torch.tensor([before, inner_env(base).returns()], dtype=torch.float64).unsqueeze(-1)
        for group, names in base.group_map.items():
            old, new = returns[:, [base.agent_names_to_indices_map[name] for name in names]]
            reward = data[group, "reward"].reshape(-1, 1)  # a SerialEnv needs the last axis of the spec
            is_return = reward.equal(new.to(reward))  # or else a subclass has rewards of its own
            data.set((group, "reward"), (new - old).to(reward) if is_return else reward)
        return data


def stores_returns(base: EnvBase) -> bool:
    """Whether TorchRL's wrapper is left as it is, in a game that has rewards before its end."""
    is_plain = isinstance(base, OpenSpielWrapper) and not is_users(type(base)) and ENV_STEP not in vars(base)
    return is_plain and inner_env(base).get_game().get_type().reward_model.name == "REWARDS"
