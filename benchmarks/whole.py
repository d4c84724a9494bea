"""A whole masked PPO training, in ours, TorchRL and sb3-contrib, with the same networks and settings."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
import torchrl.modules
from sb3_contrib import MaskablePPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, GymWrapper
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import torchrl_shapes

FEATURES, STEPS, EPOCHS = 32, 128, 4
GAMMA, LAMBDA, ENTROPY, CRITIC, MAX_NORM = 0.99, 0.95, 0.01, 0.5, 0.5
SB3, BARE, PARTS = "MaskablePPO", "a bare Collector", ("collection", "loss and backward", "the rest")
_READ = "observation", "action_mask", "action", "action_log_prob", "advantage", "value_target"
MakeEnv = Callable[[], gymnasium.Env]


class Settings(NamedTuple):
    make_env: MakeEnv
    environments: int
    minibatch: int
    steps: int = STEPS
    lr: float = 3e-4
    seed: int = 0


class NearlyFree(gymnasium.Env):
    """Cycles through stored observations and masks, in episodes of 100 steps. It pays for a low action."""

    def __init__(self, actions: int, legal: float) -> None:
        rng = np.random.default_rng(0)
        self.seen = rng.standard_normal((101, FEATURES), np.float32)
        self.masks = rng.random((101, actions)) < legal
        self.masks[np.arange(101), rng.integers(actions, size=101)] = True
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (FEATURES,), np.float32)
        self.action_space, self.at = gymnasium.spaces.Discrete(actions), 0

    def action_masks(self) -> np.ndarray:
        return self.masks[self.at]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.at = 0
        return self.seen[0], {}

    def step(self, action: int) -> Any:
        if not self.masks[self.at, action]:
            raise AssertionError("An illegal action was played.")
        self.at += 1
        return self.seen[self.at], -float(action) / len(self.masks[0]), self.at == 100, False, {}


def _network(inputs: int, outputs: int, gain: float) -> nn.Module:
    """As sb3-contrib builds and initialises it."""
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, scale in zip(layers, (2**0.5, 2**0.5, gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class _MaskInObservation(gymnasium.ObservationWrapper):
    """Plain TorchRL's way to get a mask into the data."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        mask = gymnasium.spaces.Box(0, 1, (env.action_space.n,), bool)
        self.observation_space = gymnasium.spaces.Dict(observation=env.observation_space, action_mask=mask)

    def observation(self, observation: Any) -> Any:
        return {"observation": observation, "action_mask": self.env.action_masks()}


def _environment(make: MakeEnv, count: int) -> EnvBase:
    games = gymnasium.vector.SyncVectorEnv(
        [make] * count, autoreset_mode=gymnasium.vector.AutoresetMode.DISABLED
    )
    return GymWrapper(games, categorical_action_encoding=True)


def _batches(env: EnvBase, policy: nn.Module, settings: Settings) -> Iterator[TensorDictBase]:
    frames = settings.steps * settings.environments
    return iter(Collector(env, policy, frames_per_batch=frames, auto_register_policy_transforms=False))


def bare_collector(settings: Settings, actions: int) -> Callable[[], Any]:
    """TorchRL's own share: it steps the environments and runs the network, with no mask and no draw."""
    network, first = _network(FEATURES, actions, 0.01), torch.zeros(settings.environments, dtype=torch.int64)
    policy = TensorDictModule(lambda seen: (network(seen), first), ["observation"], ["logits", "action"])
    env = _environment(lambda: NearlyFree(actions, legal=1), settings.environments)
    return _batches(env, policy, settings).__next__


class WithTorchRL:
    """An ordinary `Collector` and loop. `spent` holds the seconds of each part so far."""

    def __init__(self, settings: Settings, is_ours: bool = True) -> None:
        torch.manual_seed(settings.seed)
        self.settings, self.spent = settings, defaultdict(float)
        make = settings.make_env if is_ours else lambda: _MaskInObservation(settings.make_env())
        env, one = _environment(make, settings.environments), settings.make_env()
        env = env.append_transform(torchrl_shapes.ReadActionMask()) if is_ours else env
        env.set_seed(settings.seed)
        inputs, library = one.observation_space.shape[0], torchrl_shapes if is_ours else torchrl.modules
        self.logits = _network(inputs, int(one.action_space.n), 0.01)
        actor = torchrl.modules.ProbabilisticActor(
            TensorDictModule(self.logits, ["observation"], ["logits"]),
            in_keys={"logits": "logits", "mask": "action_mask"},
            distribution_class=library.MaskedCategorical,
            return_log_prob=True,
        )
        critic = TensorDictModule(_network(inputs, 1, 1), ["observation"], ["state_value"])
        wrap = torchrl_shapes.wrap if is_ours else lambda module: module
        options = {"entropy_coeff": ENTROPY, "critic_coeff": CRITIC, "loss_critic_type": "l2"}
        self.loss = wrap(ClipPPOLoss(actor, critic, normalize_advantage=True, **options))
        self.gae = wrap(GAE(gamma=GAMMA, lmbda=LAMBDA, value_network=critic))
        self.optimizer = torch.optim.Adam(self.loss.parameters(), settings.lr, eps=1e-5)
        self.batches = _batches(env, actor, settings)

    @contextmanager
    def _timing(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.spent[part] += time.perf_counter() - start

    def __call__(self) -> None:
        """Collect one batch, and learn from it."""
        with self._timing("collection"):
            batch = next(self.batches)
        with self._timing("the rest"), torch.no_grad():
            rows = self.gae(batch).select(*_READ).reshape(-1)
        parameters = self.optimizer.param_groups[0]["params"]
        for _ in range(EPOCHS):
            for index in torch.randperm(len(rows)).split(self.settings.minibatch):
                with self._timing("the rest"):
                    minibatch = rows[index]
                    self.optimizer.zero_grad()
                with self._timing("loss and backward"):
                    terms = self.loss(minibatch)
                    (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                with self._timing("the rest"):
                    nn.utils.clip_grad_norm_(parameters, MAX_NORM)
                    self.optimizer.step()


class WithSB3:
    def __init__(self, settings: Settings) -> None:
        self.model = MaskablePPO(
            "MlpPolicy",
            DummyVecEnv([settings.make_env] * settings.environments),
            learning_rate=settings.lr,
            n_steps=settings.steps,
            batch_size=settings.minibatch,
            n_epochs=EPOCHS,
            gamma=GAMMA,
            gae_lambda=LAMBDA,
            ent_coef=ENTROPY,
            vf_coef=CRITIC,
            max_grad_norm=MAX_NORM,
            seed=settings.seed,
            device="cpu",
        )
        policy = self.model.policy
        self.logits = nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net)
        self.model.set_logger(Logger(None, []))

    def __call__(self) -> None:
        self.model.learn(1, reset_num_timesteps=False)  # it rounds up to one batch
