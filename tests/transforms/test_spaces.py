"""Whatever the space, the mask's form and its source: every action is legal, or a ShapeError says why."""

import copy
import importlib
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, MultiOneHot, OneHot, Unbounded
from torchrl.envs import (
    Compose,
    EnvBase,
    FrameSkipTransform,
    PettingZooWrapper,
    RenameTransform,
    StepCounter,
    TicTacToeEnv,
    TransformedEnv,
    check_env_specs,
)

from torchrl_shapes import MaskedCategorical, ReadActionMask, ShapeError, check
from torchrl_shapes._versions import VERSION
from torchrl_shapes.transforms.spaces import SpecMasker, spec_mask_shape

from ..versions import slow_on_every_version
from .judges import STATE, Judge, grid
from .play import HOSTS, host, masked, play

sizes, starts = st.integers(1, 4), st.sampled_from([0, 0, -1, 2])
shapes = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)


@st.composite
def multi_discretes(draw):
    shape = draw(shapes)
    varies = draw(st.sampled_from([(), shape[-1:], shape]))
    nvec = np.reshape([draw(sizes) for _ in range(int(np.prod(varies)))], varies)
    return MultiDiscrete(np.broadcast_to(nvec, shape), start=np.full(shape, draw(starts)))


discretes = st.builds(Discrete, sizes, start=starts)
arrays = discretes | multi_discretes() | st.builds(MultiBinary, sizes | shapes)
tuples = st.one_of(
    st.lists(discretes, min_size=1, max_size=3), st.tuples(arrays, arrays), arrays.map(lambda x: [x, x])
).map(Tuple)
parts = arrays | tuples | st.just(Box(0, 1, (2,)))
dicts = st.builds(Dict, a=arrays, b=parts | st.builds(Dict, c=arrays, d=parts))


@slow_on_every_version
@settings(max_examples=settings().max_examples * 3)
@given(
    arrays | tuples | dicts,
    st.sampled_from(["gymnasium", "gymnasium", "flat", "grid", "bool", "list"]),
    st.sampled_from(["info", "observation", "method"]),
    st.sampled_from(HOSTS),
    st.integers(1, 3),
    st.sampled_from([True, True, False]),
    st.sampled_from(["action_mask", "legal"]),
)
def test_every_action_is_legal_or_an_error_says_why(space, form, source, kind, count, indices, name):
    assume(VERSION >= (0, 14) or count > 1 or kind == "single")  # its own wrapper fails on a vector of one
    judges = [Judge(space, form, source, name) for _ in range(count)]
    try:
        env = host(kind, judges, indices)
    except Exception:  # TorchRL's constructor fails, before there is anything to append a transform to
        assume(False)
    try:
        env = masked(env, name)
        batch = play(env, judges, name, steps=5)
    except ShapeError as error:
        event(f"refused: {str(error)[:24]}")
        return
    event("legal")
    # Some of the judges' masks are empty, which is worth a finding.
    assert [x for x in check(batch, env=env).findings if "no legal" not in x.found.lower()] == []


MUST_WORK = [
    (Discrete(3, start=-1), "gymnasium"),
    (Discrete(6), "grid"),
    (MultiDiscrete([2, 3], start=[1, -2]), "flat"),
    (MultiDiscrete([3, 3]), "flat"),
    (MultiDiscrete([3, 3]), "gymnasium"),
    (grid([3, 3, 3], 2, 3), "grid"),
    (grid([2, 3], 3), "grid"),
    (MultiBinary(3), "gymnasium"),
    (MultiBinary(3), "flat"),
]


@pytest.mark.parametrize("kind", ["single", "vector", "same step", "serial", "pettingzoo"])
@pytest.mark.parametrize(("space", "form"), MUST_WORK, ids=str)
def test_ordinary_spaces_work_everywhere(space, form, kind):
    # Under SAME_STEP, TorchRL's constructor takes a tuple in info only if it is as long as the vector.
    judges = [Judge(space, form) for _ in range(2 if kind == "same step" else 3)]
    play(masked(host(kind, judges)), judges, steps=8)


@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.parametrize("form", ["gymnasium", "flat"])
@pytest.mark.parametrize(
    ("space", "stored"),
    [
        (Tuple([Discrete(3)] * 2), (2, 3)),
        (Tuple([Discrete(2), Discrete(3, start=5)]), (5,)),
        (grid([2, 3], 2), (10,)),
        (MultiDiscrete([[2, 3], [4, 5]]), (14,)),
        (Tuple([MultiBinary(3)] * 2), (2, 3, 2)),
    ],
    ids=str,
)
def test_tuples_and_grids(space, stored, form, source):
    judges = [Judge(space, form, source)]
    assert play(masked(host("single", judges)), judges)["action_mask"].shape == (12, *stored)


@pytest.mark.parametrize("kind", ["single", "serial"])
@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_a_dict_of_masks_gets_nested_keys(source, kind):
    space = Dict(move=Discrete(3), speed=Box(0, 1), arm=Dict(grip=MultiBinary(2), joint=Discrete(4, start=1)))
    judges = [Judge(space, source=source) for _ in range(2)]
    masks = play(masked(host(kind, judges)), judges)["action_mask"]
    widths = {key: mask.shape[-1] for key, mask in masks.items(True, True)}
    assert widths == {"move": 3, ("arm", "grip"): 2, ("arm", "joint"): 4}


def test_none_leaves_a_part_free():
    class Partly(Judge):
        def observe(self):
            state, _ = super().observe()
            self.mask["b"][:] = self.mask["a"][1][:] = 1
            return state, {"action_mask": {"a": (self.mask["a"][0], None), "b": None}}

    judges = [Partly(Dict(a=Tuple([Discrete(2), Discrete(3)]), b=Discrete(4)))]
    masks = play(masked(host("single", judges)), judges)["action_mask"]
    assert masks["b"].all() and masks["a"][:, 2:].all() and not masks["a"].all()


class Board(Judge):
    """A move is a row and a column, and the mask is the board's."""

    def __init__(self, source, side=5):
        self.side = side
        super().__init__(Discrete(side * side), source=source)
        self.action_space = MultiDiscrete([side, side])

    def shown(self):
        return self.mask.reshape(self.side, self.side)

    def observe(self):
        self.mask = np.int8(self.rng.permutation(self.side**2) < 3)
        state, shown = np.zeros(1, np.float32), {"action_mask": self.shown()}
        return ({"seen": state} | shown, {}) if self.source == "observation" else (state, shown)

    def judge(self, action):
        assert self.action_space.contains(action) and self.shown()[action[0], action[1]]
        self.judged += 1


@pytest.mark.parametrize("indices", [True, False])
def test_a_joint_mask_that_torchrl_makes_one_head(indices):
    env = masked(host("single", [board := Board("observation")], indices))
    assert env.rollout(30, break_when_any_done=False)["action_mask"].shape == (30, 25)
    assert board.judged == 30


class Steady(Judge):
    def observe(self):
        return np.zeros(1, np.float32), {"action_mask": self.mask, "again": self.mask}


@pytest.mark.parametrize("space", [Discrete(3, start=-1), MultiDiscrete([[2, 3], [4, 5]])], ids=str)
def test_an_action_is_changed_once_and_only_for_the_environment(space):
    judges = [Steady(space)]
    env = masked(masked(host("single", judges)), "again").append_transform(FrameSkipTransform(2))
    for twin in (env, copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        batch = twin.rollout(10, break_when_any_done=False)
        assert env.full_action_spec.is_in(batch.select("action"))
        assert not [key for key in batch.keys(True, True) if "_sent" in str(key)]
    assert judges[0].judged == 20


class Stateful(EnvBase):
    """Its mask is a state: a board of int8, from which each move removes a cell."""

    def __init__(self, is_constant=False):
        super().__init__()
        self.is_constant = is_constant
        self.observation_spec = Composite(observation=Unbounded(1))
        self.state_spec = Composite(action_mask=Binary(3, (2, 3), dtype=torch.int8))
        self.action_spec, self.reward_spec = Categorical(6), Unbounded(1)

    def _reset(self, tensordict):
        board = torch.tensor([[1, 1, 0], [1, 1, 1]], dtype=torch.int8)
        return self.observation_spec.zero().set("action_mask", board)

    def _step(self, tensordict):
        board = tensordict["action_mask"].clone()
        assert board.dtype == torch.int8 and board[divmod(int(tensordict["action"]), 3)] == 1
        board.view(-1)[tensordict["action"]] = 0
        out = self.observation_spec.zero().update(
            {"reward": torch.zeros(1), "done": ~board.any().bool()[None]}
        )
        return out if self.is_constant else out.set("action_mask", board)

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("options", [{}, {"max_legal": 5}])
def test_a_mask_in_the_state_spec(options):
    env = Stateful().append_transform(ReadActionMask(**options))
    check_env_specs(env)
    assert sorted(env.rollout(9)["action"].tolist()) == [0, 1, 3, 4, 5]
    batch = Stateful(is_constant=True).append_transform(ReadActionMask(**options)).rollout(20)
    assert batch["next", "action_mask"].tolist() == [[True, True, False, True, True, True]] * 20


def test_a_mask_on_the_action_spec():
    class Masked(Stateful):
        def _reset(self, tensordict):
            self.action_spec.update_mask(torch.arange(6) > 3)
            return super()._reset(tensordict)

    env = Masked().append_transform(ReadActionMask("legal"))
    assert env.reset()["legal"].tolist() == [False] * 4 + [True] * 2


def test_in_a_compose_that_was_built_first():
    judges = [Judge(MultiDiscrete([3, 3]), "flat") for _ in range(2)]
    play(TransformedEnv(host("pettingzoo", judges), Compose(StepCounter(), ReadActionMask())), judges)


def test_a_transform_that_is_inserted_before_it_is_seen():
    judges = [Judge(Discrete(3, start=1))]
    env = masked(host("single", judges))
    env.rollout(2)
    play(env.insert_transform(0, StepCounter()), judges)


GAMES = """chess_v6 connect_four_v3 go_v6 hanabi_v5 leduc_holdem_v4 texas_holdem_no_limit_v6 texas_holdem_v4
tictactoe_v3""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.filterwarnings("ignore:.*precision lowered by casting")  # in poker's own space
def test_pettingzoos_classic_games(name):
    game = importlib.import_module(f"pettingzoo.classic.{name}").env()
    played, step = [], game.step

    def judged(action):
        played.append(game.observe(game.agent_selection)["action_mask"][action])
        step(action)

    def policy(tensordict):
        for group in env.group_map:
            mask = tensordict[group, "action_mask"]
            tensordict[group, "action"] = MaskedCategorical(torch.randn(mask.shape), mask=mask).sample()
        return tensordict

    game.step = judged
    env = PettingZooWrapper(game, use_mask=True, seed=0).append_transform(ReadActionMask())
    env.rollout(25, break_when_any_done=False)
    env.rollout(25, policy, break_when_any_done=False)
    assert played == [1] * 50


def test_the_classic_game_without_a_mask():
    from pettingzoo.classic import rps_v2

    with pytest.raises(ShapeError, match="Found no mask"):
        PettingZooWrapper(rps_v2.parallel_env()).append_transform(ReadActionMask()).reset()


def test_pettingzoo_survives_a_copy():
    judges = [Judge(MultiDiscrete([3, 3]), "flat", "observation") for _ in range(2)]
    twin = copy.deepcopy(masked(host("pettingzoo", judges)))
    assert twin.rollout(4)["agent", "action_mask"].shape == (4, 2, 2, 3)
    assert judges[0].judged == 0 and twin.judges["agent_0"].observation_space["seen"] == STATE


@pytest.mark.parametrize("order", [1, -1])
def test_an_action_that_is_renamed(order):
    judge = Judge(Discrete(5, start=1))
    transforms = [RenameTransform([], [], ["action"], ["move"]), ReadActionMask()][::order]
    env = TransformedEnv(host("single", [judge]), Compose(*transforms))
    batch = env.rollout(30, break_when_any_done=False)
    assert judge.judged == 30
    assert all("No legal action" in finding.found for finding in check(batch, env=env).findings)


def test_an_environment_that_draws_its_own_actions():
    batch = TicTacToeEnv().append_transform(ReadActionMask("mask")).rollout(5)
    assert batch["mask"].gather(-1, batch["action"].unsqueeze(-1)).all()


def test_an_attribute_called_action_masks_is_no_method():
    judge = Judge(Discrete(3), name="other")
    judge.action_masks = np.ones(3)
    with pytest.raises(ShapeError, match="Found no mask"):
        masked(host("single", [judge])).reset()


class Inverted(Categorical):
    def update_mask(self, mask):
        super().update_mask(None if mask is None else ~mask)


@pytest.mark.parametrize(
    "spec",
    [
        Categorical(3, (2,)),
        Categorical(3, (1,), device="cpu"),
        OneHot(3, (2, 3)),
        MultiCategorical([2, 3], (4, 2)),
        MultiOneHot([2, 3], (4, 5)),
        Binary(3, (2, 3)),
        Inverted(3, (2,)),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_a_spec_is_masked_as_by_its_own_method(spec):
    ours, theirs = copy.deepcopy(spec), copy.deepcopy(spec)
    mask = torch.ones(spec_mask_shape(spec), dtype=torch.bool)
    mask[..., -1] = False
    SpecMasker(ours)(mask)
    theirs.update_mask(mask)
    assert vars(ours).keys() == vars(theirs).keys() and ours.mask.equal(theirs.mask)
