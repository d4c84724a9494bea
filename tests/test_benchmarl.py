"""BenchMARL's MAPPO with a wrapped loss, as docs/versions.md shows it. It needs TorchRL 0.11."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import PettingZooWrapper

from torchrl_shapes.diagnostics.inspection import is_wrapped

pytest.importorskip("benchmarl")

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import PettingZooClass
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig

N, LENGTH = 5, 10


class Prizes(pettingzoo.ParallelEnv):
    """Each of three agents sees the prize of each action, and may take only some of them."""

    metadata, possible_agents = {"name": "prizes"}, [f"agent_{i}" for i in range(3)]

    def observation_space(self, agent):
        return gym.spaces.Box(0, 1, (N,))

    def action_space(self, agent):
        return gym.spaces.Discrete(N)

    def observe(self):
        self.prizes = {x: self.rng.random(N, np.float32) for x in self.possible_agents}
        self.masks = {x: self.rng.permutation(N) < 3 for x in self.possible_agents}
        return dict(self.prizes), {x: {"action_mask": mask} for x, mask in self.masks.items()}

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed or 0)
        self.agents, self.steps = list(self.possible_agents), 0
        return self.observe()

    def step(self, actions):
        assert all(self.masks[x][action] for x, action in actions.items())
        rewards = {x: float(self.prizes[x][action]) for x, action in actions.items()}
        self.steps += 1
        observations, infos = self.observe()
        return (
            observations,
            rewards,
            dict.fromkeys(actions, self.steps == LENGTH),
            dict.fromkeys(actions, False),
            infos,
        )


class PrizesTask(PettingZooClass):
    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        return lambda: PettingZooWrapper(Prizes(), categorical_actions=True, seed=seed)

    def supports_discrete_actions(self):
        return True


class Record(Callback):
    def __init__(self):
        super().__init__()
        self.losses, self.rewards = [], []

    def on_batch_collected(self, batch):
        self.rewards.append(batch["next", "agent", "reward"].mean())

    def on_train_end(self, training_td, group):
        self.losses.append(torch.stack([training_td["loss_objective"], training_td["loss_critic"]]))


def train(folder, *callbacks):
    config = ExperimentConfig.get_from_yaml()
    config.on_policy_collected_frames_per_batch, config.on_policy_n_envs_per_worker = 250, 2
    config.on_policy_minibatch_size, config.on_policy_n_minibatch_iters = 125, 5
    config.max_n_iters, config.max_n_frames, config.lr, config.gamma = 8, None, 1e-2, 0.1
    config.evaluation, config.loggers, config.create_json, config.save_folder = False, [], False, str(folder)
    model, record = MlpConfig([32], torch.nn.Linear, torch.nn.Tanh), Record()
    task = PrizesTask("PRIZES", {"max_cycles": LENGTH})
    experiment = Experiment(
        task, MappoConfig.get_from_yaml(), model, 0, config, callbacks=[record, *callbacks]
    )
    experiment.run()
    return record, experiment.losses["agent"]


def test_mappo_gives_the_same_losses_when_wrapped(tmp_path):
    page = (Path(__file__).parents[1] / "docs/versions.md").read_text()
    exec(re.search(r"(?s)```py\n(.*?)```", page)[1], globals())  # BenchMARL pickles the callback
    (plain, _), (wrapped, loss) = train(tmp_path), train(tmp_path, globals()["WrapLosses"]())
    assert is_wrapped(loss)
    print("largest difference:", (torch.stack(wrapped.losses) - torch.stack(plain.losses)).abs().max().item())
    assert_close(wrapped.losses, plain.losses, rtol=1e-4, atol=1e-4)
    assert wrapped.rewards[-1] > wrapped.rewards[0] + 0.1
