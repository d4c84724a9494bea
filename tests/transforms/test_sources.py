import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo.classic import tictactoe_v3
from sb3_contrib.common.envs import InvalidActionEnvMultiBinary, InvalidActionEnvMultiDiscrete
from sb3_contrib.common.wrappers import ActionMasker
from torchrl.collectors import Collector
from torchrl.envs import (
    FrameSkipTransform,
    GymEnv,
    GymWrapper,
    OpenSpielEnv,
    ParallelEnv,
    PettingZooWrapper,
    SerialEnv,
    StepCounter,
    check_env_specs,
    default_info_dict_reader,
)

from torchrl_shapes import ShapeError
from torchrl_shapes.transforms import ReadActionMask

from ..versions import since, slow_on_every_version


def legal(state):
    """The mask of a state from 1 to 15 is its four bits, so a stale or zero mask shows."""
    return (torch.as_tensor(state).long() >> torch.arange(4)) % 2 == 1


class Bits(gym.Env):
    """Gives its mask by way of ``source``. Episodes end at random."""

    def __init__(self, source, name="action_mask", convert=lambda mask: mask):
        self.source, self.name, self.convert = source, name, convert
        self.action_space = gym.spaces.Discrete(4)
        self.observation_space = gym.spaces.Box(0, 15, (1,))
        self.mask = np.zeros(4, np.int8)  # Written in place, as some environments do.
        if source == "dict":
            spaces = {"observation": self.observation_space, name: gym.spaces.MultiBinary(4)}
            self.observation_space = gym.spaces.Dict(spaces)
        if source == "method":
            self.action_masks = self.give_mask

    def give_mask(self):
        return self.convert(self.mask)

    def observe(self):
        state = np.float32([self.np_random.integers(1, 16)])
        self.mask[:] = legal(state).numpy()
        if self.source == "dict":
            return {"observation": state, self.name: self.mask.copy()}, {}
        return state, {self.name: self.give_mask()} if self.source == "info" else {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        observation, info = self.observe()
        return observation, 0.0, self.np_random.random() < 0.2, self.np_random.random() < 0.1, info


def single(env, *args, categorical=True):
    return GymWrapper(env, categorical_action_encoding=categorical).append_transform(ReadActionMask(*args))


def vector(make, mode=AutoresetMode.DISABLED, **kwargs):
    return single(SyncVectorEnv([make] * 3, autoreset_mode=mode), **kwargs)


def collect(env):
    env.set_seed(0)
    frames = 60 * env.batch_size.numel()
    return next(iter(Collector(env, None, frames_per_batch=frames, init_random_frames=frames)))


def assert_right(batch, key="action_mask"):
    assert batch["next", "done"].any()
    for data in (batch, batch["next"]):
        assert data[key].dtype == torch.bool
        assert torch.equal(data[key], legal(data["observation"]))
    action = batch["action"]
    index = action.argmax(-1) if action.ndim > batch.ndim else action
    assert batch[key].gather(-1, index[..., None]).all()


@slow_on_every_version
@pytest.mark.parametrize("source", ["info", "dict", "method"])
@pytest.mark.parametrize(
    "build",
    [
        lambda source: single(Bits(source)),
        lambda source: single(Bits(source), categorical=False),
        lambda source: single(gym.wrappers.TimeLimit(Bits(source), 3)).append_transform(StepCounter(2)),
        lambda source: vector(lambda: Bits(source)),
        lambda source: vector(lambda: Bits(source), categorical=False),
        lambda source: SerialEnv(3, lambda: single(Bits(source))).append_transform(ReadActionMask()),
        lambda source: copy.deepcopy(single(Bits(source))),
        lambda source: single(Bits(source)).append_transform(FrameSkipTransform(1)),
    ],
    ids=["single", "one-hot", "wrapped", "vector", "one-hot vector", "serial", "copied", "frame skip"],
)
def test_the_mask_belongs_to_the_observation_beside_it(build, source):
    env = build(source)
    check_env_specs(env)
    assert_right(collect(env))
    assert_right(env.rollout(40, break_when_any_done=False))


def test_a_vector_environment_that_resets_itself():
    env = vector(lambda: Bits("info"), AutoresetMode.SAME_STEP)
    check_env_specs(env)
    assert_right(collect(env))
    for _ in range(10):  # Some of these resets come just after one of the environments reset itself.
        start = env.rollout(3, break_when_any_done=False)[:, 0]
        assert torch.equal(start["action_mask"], legal(start["observation"]))


@slow_on_every_version
def test_parallel_env():
    env = ParallelEnv(2, partial(single, Bits("info")), mp_start_method="fork").append_transform(
        ReadActionMask()
    )
    try:
        check_env_specs(env)
        assert_right(collect(env))
    finally:
        env.close(raise_if_closed=False)


@pytest.mark.parametrize("convert", [np.float32, np.bool_, list, tuple, lambda mask: mask[None]])
@pytest.mark.parametrize("source", ["info", "method"])
def test_masks_of_any_kind(source, convert):
    assert_right(collect(single(Bits(source, convert=convert))))
    assert_right(collect(vector(lambda: Bits(source, convert=convert))))


@pytest.mark.parametrize("source", ["info", "dict"])
def test_another_name(source):
    assert_right(collect(single(Bits(source, "legal"), "legal")), "legal")


def test_sb3_action_masker():
    assert_right(collect(single(gym.wrappers.TimeLimit(ActionMasker(Bits(None), Bits.give_mask), 9))))


def test_it_corrects_torchrls_info_reader():
    env = GymWrapper(Bits("info"), categorical_action_encoding=True)
    env = env.set_info_dict_reader(default_info_dict_reader(["action_mask"])).append_transform(
        ReadActionMask()
    )
    check_env_specs(env)
    assert_right(collect(env))


def test_taxi():
    env = GymEnv("Taxi-v4", categorical_action_encoding=True).append_transform(ReadActionMask())
    check_env_specs(env)
    batch = env.rollout(50)
    expected = np.stack([env.unwrapped.action_mask(int(state)) for state in batch["observation"]])
    assert batch["action_mask"].tolist() == expected.astype(bool).tolist()


class ByHead(InvalidActionEnvMultiDiscrete):
    def action_masks(self):
        return tuple(np.split(np.array(super().action_masks()), [3]))


@pytest.mark.parametrize("build", [lambda make: single(make()), vector], ids=["single", "vector"])
@pytest.mark.parametrize(
    ("make", "nvec"),
    [
        (lambda: InvalidActionEnvMultiDiscrete([3, 5], 7, 4), [3, 5]),
        (lambda: InvalidActionEnvMultiDiscrete([3, 3], 7, 4), [3, 3]),
        (lambda: InvalidActionEnvMultiBinary(4, 7, 4), [2, 2, 2, 2]),
        (lambda: ByHead([3, 5], 7, 4), [3, 5]),
    ],
)
def test_multi_discrete_masks_are_flat(build, make, nvec):
    env = build(make)
    check_env_specs(env)
    batch = collect(env)
    offsets = torch.tensor([0, *nvec[:-1]]).cumsum(0)
    assert batch["action_mask"].shape == (*batch.batch_size, sum(nvec))
    assert (~batch["action_mask"]).sum(-1).eq(4).all()
    for key in ("observation", "action"):  # In these environments the observation is the best action.
        assert batch["action_mask"].gather(-1, batch[key] + offsets).all()


@pytest.mark.parametrize("envs", [0, 2])
def test_open_spiel(envs):
    def make():
        return OpenSpielEnv("tic_tac_toe", categorical_actions=True).append_transform(ReadActionMask())

    # TorchRL's OpenSpiel reward does not fit its own spec, which a buffer would need.
    env = SerialEnv(envs, make, use_buffers=False).append_transform(ReadActionMask()) if envs else make()
    check_env_specs(env)
    batch = env.rollout(30, break_when_any_done=False).reshape(-1)
    for step in batch:
        player = step["agents"][int(step["current_player"])]
        assert torch.equal(player["action_mask"], player["observation"][0].flatten().bool())  # Empty cells.


def test_pettingzoo_groups():
    env = PettingZooWrapper(tictactoe_v3.env(), use_mask=True, categorical_actions=True)
    env = env.append_transform(ReadActionMask())
    check_env_specs(env)
    player = env.rollout(9)["player_1"]
    on_turn = player[player["mask"]]
    assert torch.equal(on_turn["action_mask"], on_turn["observation", "observation"].sum(-1).flatten(1) == 0)


class Forgetful(Bits):
    """Leaves the mask out of the last step's info."""

    def step(self, action):
        *result, terminated, truncated, info = super().step(action)
        return *result, terminated, truncated, {} if terminated else info


def plain(source):
    return GymWrapper(Bits(source), categorical_action_encoding=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: single(Bits("info", "legal")), r"no 'action_mask' in the observation .* info \['legal'\]"),
        (lambda: vector(lambda: Bits(None)), "Found no mask"),
        (lambda: single(Forgetful("info")), "info lacks 'action_mask' after a step"),
        (lambda: vector(lambda: Forgetful("info")), "info lacks 'action_mask' after a step"),
        (lambda: vector(lambda: Forgetful("info"), AutoresetMode.SAME_STEP), "info lacks 'action_mask'"),
        (lambda: vector(lambda: Bits("method"), AutoresetMode.SAME_STEP), "AutoresetMode.DISABLED"),
        (lambda: single(Bits("method", convert=lambda m: m[:3])), r"action_masks\(\) is \[3\].*needs \[4\]"),
        (lambda: single(Bits("info", convert=lambda m: (m - 1) * 1e9)), "additive mask"),
        (lambda: single(gym.make("Pendulum-v1")), "only a discrete action has a mask"),
        (
            lambda: SerialEnv(2, lambda: plain("info")).append_transform(ReadActionMask()),
            "inside the function",
        ),
        pytest.param(
            lambda: SerialEnv(2, lambda: OpenSpielEnv("tic_tac_toe")).append_transform(ReadActionMask()),
            "inside the function",
            marks=since(0, 14, why="a seed for OpenSpiel"),
        ),
        pytest.param(
            lambda: OpenSpielEnv("goofspiel").append_transform(ReadActionMask()),
            "turn_based_simultaneous_game",
            marks=since(0, 14, why="games with chance nodes"),
        ),
    ],
)
def test_errors(build, message):
    with pytest.raises(ShapeError, match=message):
        env = build()
        env.set_seed(0)
        env.rollout(60, break_when_any_done=False)


@since(0, 14, why="games with chance nodes")
def test_the_advice_on_simultaneous_games_works():
    env = OpenSpielEnv("turn_based_simultaneous_game(game=goofspiel())").append_transform(ReadActionMask())
    assert env.reset()["agents", "action_mask"][0].all()


def test_a_dict_observation_that_torchrl_would_lose_is_refused():
    def make():
        space = gym.spaces.Dict(board=gym.spaces.Box(0, 15, (1,)), action_mask=gym.spaces.MultiBinary(4))
        return gym.wrappers.TransformObservation(
            Bits("dict"), lambda o: {"board": o["observation"], "action_mask": o["action_mask"]}, space
        )

    with pytest.raises(ShapeError, match=r"loses the last dict observation.*DISABLED"):
        vector(make, AutoresetMode.SAME_STEP).reset()


class TwoHands(Bits):
    """Two actions in one group, each with its own mask in the info."""

    def __init__(self):
        super().__init__("info", "left_mask")
        self.action_space = gym.spaces.Dict(left=gym.spaces.Discrete(4), right=gym.spaces.Discrete(2))

    def observe(self):
        state, info = super().observe()
        return state, info | {"right_mask": [self.mask[0], 1 - self.mask[0]]}


def test_one_transform_for_each_action():
    env = single(TwoHands())
    with pytest.raises(ShapeError, match=r"\['left', 'right'\] cannot share one 'action_mask'"):
        env.reset()
    env = GymWrapper(TwoHands(), categorical_action_encoding=True)
    for hand in ("left", "right"):
        env = env.append_transform(ReadActionMask(f"{hand}_mask", action_key=hand))
    check_env_specs(env)
    batch = collect(env)
    assert torch.equal(batch["left_mask"], legal(batch["observation"]))
    assert batch["left_mask"].gather(-1, batch["left"][:, None]).all()
    assert torch.equal(batch["right"] == 0, batch["left_mask"][:, 0])


def test_next_step_auto_reset_is_refused():
    env = GymEnv("Taxi-v4", num_envs=2, categorical_action_encoding=True)
    try:
        with pytest.raises(ShapeError, match=r"NEXT_STEP.*GymEnv\(num_envs=.*DISABLED"):
            env.append_transform(ReadActionMask()).reset()
    finally:
        env.close()


@pytest.mark.parametrize("source", ["info", "method"])
def test_async_vector_env(source):
    makers = [lambda: Bits(source)] * 2
    env = single(AsyncVectorEnv(makers, context="fork", autoreset_mode=AutoresetMode.DISABLED))
    try:
        assert_right(collect(env))
    finally:
        env.close(raise_if_closed=False)
