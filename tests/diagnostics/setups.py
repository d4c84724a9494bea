"""Sound PPO, DQN and multi-agent set-ups on small environments, with a knob for each fault."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import torchrl.modules
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import MultiStep
from torchrl.envs import ExplorationType, GymWrapper, PettingZooWrapper, set_exploration_type
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, QValueModule
from torchrl.objectives import ClipPPOLoss, DQNLoss
from torchrl.objectives.value import GAE

from torchrl_shapes import ReadActionMask, check, wrap

from ..transforms.judges import Team

FAMILIES = ("PPO", "DQN", "multi-agent")
FEATURES = 6


class Game(gym.Env):
    """Episodes of 7 steps. One action at least is legal, and one at least is not."""

    observation_space = gym.spaces.Box(0, 1, (FEATURES,))

    def __init__(self, n, start=0, seed=0):
        self.action_space, self.rng = gym.spaces.Discrete(n, start=start), np.random.default_rng(seed)

    def observe(self):
        n = self.action_space.n
        mask = self.rng.permutation(n) < self.rng.integers(1, n)
        return self.rng.random(FEATURES, np.float32), {"action_mask": mask}

    def judge(self, action):
        pass

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.observe()

    def step(self, action):
        self.steps += 1
        observation, info = self.observe()
        return observation, self.rng.random(), self.steps == 7, False, info


@dataclass
class Setup:
    family: str
    steps: int = 24
    agents: int = 3
    n: int = 5
    one_hot: bool = False
    wrapped: bool = False
    # What follows plants a fault.
    start: int = 0
    spec_is_one_hot: bool = False
    adds_start: bool = True
    masked: bool = True
    layer: nn.Module | None = None
    multi_step: MultiStep | None = None

    def __post_init__(self):
        torch.manual_seed(0)
        self.group = ("agent",) if self.family == "multi-agent" else ()
        self.env, self.actor = self.make_env(), self.make_actor()
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            self.batch = self.env.rollout(self.steps, self.actor, break_when_any_done=False)
        if self.multi_step is not None:
            self.batch = self.multi_step(self.batch)
        self.loss = self.make_loss()
        self.loss = wrap(self.loss) if self.wrapped else self.loss

    def key(self, *names):
        return (*self.group, *names) if self.group or len(names) > 1 else names[0]

    def next(self, name):
        return ("next", *self.group, name)

    def check(self):
        return check(self.batch, self.loss, self.env)

    def make_env(self):
        indices = not (self.one_hot or self.spec_is_one_hot)
        if self.group:
            games = [Game(self.n, self.start, seed) for seed in range(self.agents)]
            env = PettingZooWrapper(Team(games), categorical_actions=indices)
        else:
            game = Game(self.n, self.start)
            if self.spec_is_one_hot or not self.adds_start:
                game = MaskInObservation(game)
            env = GymWrapper(game, categorical_action_encoding=indices)
        return env.append_transform(ReadActionMask()) if self.adds_start and not self.spec_is_one_hot else env

    def net(self, outputs, name, layer=None):
        net = nn.Linear(FEATURES, outputs)
        if self.group:
            net = MultiAgentMLP(
                FEATURES, outputs, self.agents, centralized=False, share_params=False, depth=0
            )
        return TensorDictModule(nn.Sequential(net, layer or nn.Identity()), [self.key("observation")], [name])

    def make_actor(self):
        mask = self.key("action_mask") if self.masked else None
        if self.family == "DQN":
            pick = QValueModule("one-hot" if self.one_hot else "categorical", action_mask_key=mask)
            return TensorDictSequential(self.net(self.n, "action_value", self.layer), pick)
        name = "Masked" * self.masked + "OneHot" * self.one_hot + "Categorical"
        return ProbabilisticActor(
            self.net(self.n, self.key("logits"), self.layer),
            {"logits": self.key("logits")} | ({"mask": mask} if mask else {}),
            [self.key("action")],
            distribution_class=getattr(torchrl.modules if self.masked else torch.distributions, name),
            return_log_prob=True,
            log_prob_key=self.key("action_log_prob"),
        )

    def make_loss(self):
        if self.family == "DQN":
            return DQNLoss(
                self.actor, action_space="one-hot" if self.one_hot else "categorical", delay_value=False
            )
        critic = self.net(1, self.key("state_value"))
        keys = {
            name: self.key(name) for name in ("advantage", "value_target", "reward", "done", "terminated")
        }
        keys["value"] = self.key("state_value")
        gae = GAE(gamma=0.9, lmbda=0.9, value_network=critic)
        gae.set_keys(**keys)
        wrap(gae)(self.batch)
        loss = ClipPPOLoss(self.actor, critic)
        loss.set_keys(**keys, action=self.key("action"), sample_log_prob=self.key("action_log_prob"))
        return loss


class MaskInObservation(gym.Wrapper):
    """So that the data has the mask without `ReadActionMask`."""

    def __init__(self, env):
        super().__init__(env)
        mask = gym.spaces.Box(0, 1, (env.action_space.n,), bool)
        self.observation_space = gym.spaces.Dict(observation=env.observation_space, action_mask=mask)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return {"observation": observation} | info, {}

    def step(self, action):
        observation, *rest, info = self.env.step(action)
        return {"observation": observation} | info, *rest, {}
