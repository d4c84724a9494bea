"""Rewards, last masks and illegal actions, where TorchRL's wrappers alone would store something wrong."""

import copy
import pickle
import warnings

import gymnasium
import numpy as np
import pyspiel
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from pettingzoo import ParallelEnv
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import (
    GymEnv,
    GymWrapper,
    MarlGroupMapType,
    OpenSpielEnv,
    PettingZooWrapper,
    RewardSum,
    SerialEnv,
    TransformedEnv,
)
from torchrl.modules import ProbabilisticActor

from torchrl_shapes import MaskedCategorical, ReadActionMask, ShapeWarning, check
from torchrl_shapes.demo import COLLECTOR_OPTIONS

KINDS = pyspiel.GameType
WITH_REWARDS = sorted(
    f"turn_based_simultaneous_game(game={x.short_name}())"
    if x.dynamics == KINDS.Dynamics.SIMULTANEOUS
    else x.short_name
    for x in pyspiel.registered_games()
    if x.reward_model == KINDS.RewardModel.REWARDS
    and x.default_loadable
    and x.dynamics != KINDS.Dynamics.MEAN_FIELD
)


def game(name, cls=OpenSpielEnv, **options):
    return cls(name, categorical_actions=True, **options).append_transform(ReadActionMask())


@pytest.mark.parametrize("name", WITH_REWARDS)
def test_the_rewards_of_an_episode_sum_to_its_return(name):
    try:
        plain = OpenSpielEnv(name, categorical_actions=True)
        plain.rollout(2)
    except (pyspiel.SpielError, RuntimeError, NotImplementedError) as error:
        pytest.skip(f"TorchRL cannot run it: {error}")
    env = game(name)
    for _ in range(2):
        total = env.rollout(300)["next", "agents", "reward"].double().sum(0)
        assert total.flatten().tolist() == pytest.approx(env.base_env._env.returns(), rel=1e-4, abs=1e-4)


def walk(env, key=("agents", "reward")):
    """Up, and then right along the cliff."""
    moves = iter([1, 0, 0])

    def policy(tensordict):
        return tensordict.update(env.full_action_spec.zero() + next(moves))

    batch = env.rollout(3, policy)
    return batch["next"][key].flatten().tolist()


@pytest.mark.parametrize("again", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_each_step_of_cliff_walking_costs_one(again):
    env = game("cliff_walking")
    env.reset()
    assert walk(again(env)) == [-1, -1, -1]


def test_other_layouts_and_earlier_transforms_get_those_rewards():
    each = MarlGroupMapType.ONE_GROUP_PER_AGENT
    assert walk(game("cliff_walking", group_map=each), ("player_0", "reward")) == [-1] * 3
    assert walk(SerialEnv(2, lambda: game("cliff_walking"))) == [-1] * 6
    env = OpenSpielEnv("cliff_walking", categorical_actions=True).append_transform(RewardSum())
    assert walk(env.append_transform(ReadActionMask()), ("agents", "episode_reward")) == [-1, -2, -3]


def test_a_wrapper_that_has_the_right_rewards_keeps_them():
    class Corrected(OpenSpielEnv):
        def _step(self, tensordict):
            return super()._step(tensordict).set(("agents", "reward"), torch.tensor(self._env.rewards()))

    assert walk(game("cliff_walking", Corrected)) == [-1, -1, -1]


def test_check_finds_returns_that_are_stored_as_rewards():
    env = OpenSpielEnv("cliff_walking", categorical_actions=True)
    assert "return so far" in str(check(env.rollout(3), env=env))
    env = env.append_transform(ReadActionMask())
    assert "return so far" not in str(check(env.rollout(3), env=env))


class TwoSteps(ParallelEnv):
    """Is truncated at its second step."""

    metadata = {"name": "two_steps"}  # noqa: RUF012
    possible_agents = ("agent_0", "agent_1")

    def __init__(self, is_in_info, last):
        self.is_in_info, self.last, self.possible_agents = is_in_info, last, list(self.possible_agents)

    def observation_space(self, agent):
        return (
            Box(0, 1, (1,))
            if self.is_in_info
            else Dict(observation=Box(0, 1, (1,)), action_mask=MultiBinary(3))
        )

    def action_space(self, agent):
        return Discrete(3)

    def report(self, mask):
        seen, masks = np.zeros(1, np.float32), {"action_mask": np.array(mask, np.int8)}
        both = (seen, masks) if self.is_in_info else ({"observation": seen} | masks, {})
        return [dict.fromkeys(self.possible_agents, x) for x in both]

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.report([0, 1, 1])

    def step(self, actions):
        self.time += 1
        self.agents = self.agents if self.time < 2 else []
        seen, info = self.report([1, 1, 0] if self.agents else self.last)
        return seen, *(dict.fromkeys(seen, x) for x in (0.0, False, not self.agents)), info


@pytest.mark.parametrize("is_in_info", [False, True])
@pytest.mark.parametrize(("last", "stored"), [([1, 0, 0], [1, 0, 0]), ([0, 0, 0], [1, 1, 1])])
def test_the_mask_of_a_truncated_step(is_in_info, last, stored):
    env = PettingZooWrapper(TwoSteps(is_in_info, last), categorical_actions=True)
    batch = env.append_transform(ReadActionMask()).rollout(4, break_when_any_done=False)
    assert batch["next", "agent", "action_mask"][:, 0].int().tolist() == [[1, 1, 0], stored] * 2


def taxi(**options):
    env = TransformedEnv(GymEnv("Taxi-v4", categorical_action_encoding=True), ReadActionMask(), **options)
    env.set_seed(0)
    return env


def actor(env, **options):
    net = TensorDictModule(torch.nn.Embedding(500, 6), ["observation"], ["logits"])
    keys = {"logits": "logits", "mask": "action_mask"}
    return ProbabilisticActor(
        net, keys, distribution_class=MaskedCategorical, spec=env.action_spec, **options
    )


def collected(env, policy, **options):
    return next(iter(Collector(env, policy, frames_per_batch=300, **COLLECTOR_OPTIONS, **options)))


def with_a_stale_spec(safe):
    (env := taxi()).reset()
    return collected(env, actor(env, safe=safe))


WAYS = {
    "no policy": (
        lambda: collected(taxi(), None),
        lambda: collected(env := taxi(), actor(env), init_random_frames=300),
    ),
    "no cache": (lambda: taxi(cache_specs=False).rollout(100), lambda: taxi().rollout(100)),
    "safe": (lambda: with_a_stale_spec(True), lambda: with_a_stale_spec(False)),
}


@pytest.mark.parametrize("way", WAYS)
def test_actions_are_legal_or_one_warning_says_how_to_make_them(way):
    def play(run):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batch = run()
        is_legal = batch["action_mask"].gather(-1, batch["action"].unsqueeze(-1)).all()
        return bool(is_legal), sum(issubclass(x.category, ShapeWarning) for x in caught)

    assert [play(run) for run in WAYS[way]] == [(False, 1), (True, 0)]


@pytest.mark.parametrize("indices", [True, False])
def test_the_warning_comes_at_the_first_illegal_action(indices):
    env = GymEnv("Taxi-v4", categorical_action_encoding=indices).append_transform(ReadActionMask())
    for action in range(6):
        data = env.reset(seed=1)
        data["action"] = torch.tensor(action) if indices else torch.eye(6, dtype=torch.long)[action]
        if not data["action_mask"][action]:
            break
        env.step(data)
    with pytest.warns(ShapeWarning, match="The mask forbids action"):
        env.step(data)


class Mixed(gymnasium.Env):
    observation_space = Box(0, 1, (1,))

    def __init__(self, space):
        self.action_space = space

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {"action_mask": {"kind": [0, 1, 0]}}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, self.reset()[1]


def test_a_dict_works_where_a_tuple_of_two_kinds_fails_in_torchrl():
    with pytest.raises(RuntimeError, match="Stacking specs cannot occur"):
        GymWrapper(Mixed(Tuple([Discrete(3), Box(0, 1)])), categorical_action_encoding=True)
    env = GymWrapper(Mixed(Dict(kind=Discrete(3), power=Box(0, 1))), categorical_action_encoding=True)
    assert env.append_transform(ReadActionMask()).rollout(5)["kind"].tolist() == [1] * 5
