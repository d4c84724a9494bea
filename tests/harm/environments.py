"""Small real environments, and the ways in which TorchRL collects from them."""

from functools import partial

import gymnasium
import numpy as np
import torch
from pettingzoo import ParallelEnv
from pettingzoo.classic import tictactoe_v3
from torchrl.envs import GymEnv, GymWrapper, PettingZooWrapper, SerialEnv


class Mortals(ParallelEnv):
    """Three agents that die after `lives` steps, or after a random number of them."""

    metadata = {"name": "mortals"}  # noqa: RUF012
    possible_agents = ("agent_0", "agent_1", "agent_2")

    def __init__(self, lives=None):
        self.lives, self.rng = lives, np.random.default_rng(0)
        self.possible_agents = list(self.possible_agents)

    def observation_space(self, agent):
        return gymnasium.spaces.Box(-np.inf, np.inf, (3,))

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.deaths = dict(zip(self.agents, self.lives or self.rng.integers(1, 8, 3), strict=True))
        return self._observe(), {agent: {} for agent in self.agents}

    def _observe(self):
        return {agent: self.rng.normal(size=3).astype("float32") for agent in self.agents}

    def step(self, actions):
        self.time += 1
        seen, rewards = self._observe(), {agent: self.rng.normal() for agent in self.agents}
        dead = {agent: bool(self.time >= self.deaths[agent]) for agent in self.agents}
        self.agents = [agent for agent in self.agents if not dead[agent]]
        return seen, rewards, dead, dict.fromkeys(dead, False), {agent: {} for agent in dead}


def mortals(lives=None, done_on_any=False):
    return PettingZooWrapper(Mortals(lives), use_mask=True, done_on_any=done_on_any, categorical_actions=True)


def gym(name, steps):
    return GymEnv(name, categorical_action_encoding=True, max_episode_steps=steps)


def vector(name, count, steps):
    makers = [partial(gymnasium.make, name, max_episode_steps=steps)] * count
    env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)
    return GymWrapper(env, categorical_action_encoding=True)


def tic_tac_toe():
    players = {"agent": ["player_1", "player_2"]}
    return PettingZooWrapper(tictactoe_v3.env(), use_mask=True, group_map=players, categorical_actions=True)


# For each kind: how to make it from a count and a time limit, and the group that holds the agents' entries.
KINDS = {
    "single": (lambda count, steps: gym("CartPole-v1", steps), ()),
    "serial": (lambda count, steps: SerialEnv(count, partial(gym, "CartPole-v1", steps)), ()),
    "serial, few states": (lambda count, steps: SerialEnv(count, partial(gym, "FrozenLake-v1", steps)), ()),
    "vector": (lambda count, steps: vector("CartPole-v1", count, steps), ()),
    "deaths": (lambda count, steps: mortals(), ("agent",)),
    "deaths, serial": (lambda count, steps: SerialEnv(count, mortals), ("agent",)),
    "first death ends": (lambda count, steps: SerialEnv(count, partial(mortals, None, True)), ("agent",)),
    "turns": (lambda count, steps: tic_tac_toe(), ("agent",)),
}


def features(observation, ndim):
    """Three floats for each row of an observation with `ndim` leading dims."""
    flat = observation.float().reshape(*observation.shape[:ndim], -1)
    return flat @ torch.arange(1.0, 3 * flat.shape[-1] + 1).reshape(-1, 3).sin()
