"""Tables of masks, with a row for each value of a parent action."""

import random
import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import (
    EnvBase,
    GymWrapper,
    ParallelEnv,
    RenameTransform,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

from torchrl_shapes import ReadActionMask, ShapeError, ShapeWarning, check

from ..versions import slow_on_every_version
from .judges import Judge, is_legal
from .play import host, masked
from .test_several import collect, copies

GIVEN = {"target": "kind"}
CHAIN = {"target": "kind", "extra": "target"}
SOURCES = ["info", "observation", "method"]
SHARED = np.random.default_rng(0)


class Game(Judge):
    """Judges each action by the row of its parent. The first row of each table is empty."""

    def __init__(self, source="info", parents=GIVEN, name="action_mask", **sizes):
        self.sizes, self.parents, self.played = {"kind": 3, "target": 5} | sizes, parents, set()
        heads = {key: MultiDiscrete(n) if np.ndim(n) else Discrete(n) for key, n in self.sizes.items()}
        super().__init__(Dict(**heads, power=Box(0, 1)), source=source, name=name)

    def shown(self):
        if self.mask.keys() != self.sizes.keys():  # Judge has drawn new masks, with no tables
            self.mask = {key: self.draw(key) for key in self.sizes}
        return self.mask

    def draw(self, key):
        rows = [self.sizes[self.parents[key]]] if key in self.parents else []
        mask = (self.rng.random([*rows, np.sum(self.sizes[key])]) < 0.5).astype(np.int8)
        mask[0 if rows else self.rng.integers(len(mask))] = not rows
        return mask

    def judge(self, action):
        for key, size in self.sizes.items():
            row = self.shown()[key][action[self.parents[key]]] if key in self.parents else self.shown()[key]
            row = tuple(np.split(row, np.cumsum(size)[:-1])) if np.ndim(size) else row
            assert is_legal(self.action_space[key], row, action[key]), f"{action} breaks {self.mask}"
        self.played.add(str((int(action["kind"]), np.asarray(action["target"]).tolist())))
        self.judged += 1


def needed(game):
    """The `given` for tables that no spec shows."""
    return None if game.source == "observation" else getattr(game, "parents", None)


def single(game, indices=True, **options):
    options.setdefault("given", needed(game))
    return masked(host("single", [game], indices), **options)


@slow_on_every_version
@pytest.mark.parametrize("indices", [True, False])
@pytest.mark.parametrize("kind", ["single", "serial"])
@pytest.mark.parametrize(("source", "targets"), [*((x, 5) for x in SOURCES), ("info", 3), ("observation", 3)])
def test_a_table_is_stored_and_obeyed(source, targets, kind, indices):
    games = [Game(source, target=targets) for _ in range(3)]
    env = masked(host(kind, games, indices), given=needed(games[0]))
    assert env.observation_spec["action_mask", "target"].shape == (*env.batch_size, 3, targets)
    check_env_specs(env, seed=0)
    batch = collect(env)
    assert batch["action_mask", "target"].shape == (*batch.shape, 3, targets)
    assert games[0].judged > 40 and not check(batch, env=env).findings


@pytest.mark.parametrize("source", SOURCES)
def test_the_first_rollout_plays_every_legal_pair(source):
    torch.manual_seed(0)
    env = single(game := Game(source))
    batch = env.rollout(200, break_when_any_done=False)
    assert game.played == {"(0, 0)", *(str((kind, x)) for kind in (1, 2) for x in range(5))}
    data = env.reset()
    assert np.array_equal(data["action_mask", "target"], game.mask["target"]) and check(batch, env=env).ok


def make_worker():
    return single(Game())


@slow_on_every_version
def test_a_parallel_environment():
    env = masked(ParallelEnv(2, make_worker, mp_start_method="fork"))
    try:
        batch = env.rollout(30, break_when_any_done=False)
        assert batch["action_mask", "target"].shape == (2, 30, 3, 5) and batch["next", "done"].any()
        assert check(batch, env=env).ok
    finally:
        env.close()


@slow_on_every_version
@pytest.mark.parametrize("indices", [True, False])
@pytest.mark.parametrize("given", [None, GIVEN])
@pytest.mark.parametrize("kind", ["pettingzoo", "pettingzoo, a group each"])
def test_agents(kind, given, indices):
    games = [Game("observation", name="legal", target=3) for _ in range(3)]
    env = masked(host(kind, games, indices), "legal", given=given)
    check_env_specs(env, seed=0)
    assert check(collect(env), env=env).ok and games[2].judged > 70


@pytest.mark.parametrize("kind", ["single", "serial"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_chain(source, kind):
    games = [Game(source, CHAIN, extra=2) for _ in range(2)]
    env = masked(host(kind, games), given=needed(games[0]))
    batch = collect(env)
    assert batch["action_mask", "extra"].shape[-2:] == (5, 2) and check(batch, env=env).ok


def test_an_illegal_pair_gives_a_warning():
    data = (env := single(game := Game())).reset()
    target = int(np.flatnonzero(game.mask["target"][1:, 1:].any(0))[0]) + 1  # legal for another kind than 0
    data.update(env.full_action_spec.zero()).set("target", torch.tensor(target))
    with pytest.warns(ShapeWarning, match="forbids target"), pytest.raises(AssertionError, match="breaks"):
        env.step(data)


def test_a_table_for_several_heads():
    env = single(Game(target=[2, 4]))
    batch = collect(env)
    assert batch["action_mask", "target"].shape == (40, 3, 6) and check(batch, env=env).ok


@pytest.mark.parametrize("source", SOURCES)
def test_an_ambiguous_parent_must_be_named(source):
    game = partial(Game, source, CHAIN, target=3, extra=3)
    with pytest.raises(ShapeError, match=r"given=\{.*'target': <'(extra|kind)' or '(extra|kind)'>"):
        single(game(), given=None).reset()
    assert check(collect(env := single(game(), given=CHAIN)), env=env).ok


@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.parametrize("parents", [GIVEN, CHAIN])
def test_the_first_reset_gives_the_line_for_tables_that_no_spec_shows(source, parents):
    sizes = {"extra": 4} if "extra" in parents else {}
    with pytest.raises(ShapeError, match="No spec shows it") as caught:
        single(Game(source, parents, **sizes), given=None).reset()
    advised = eval(re.search(r"ReadActionMask\(.*?\)", caught.value.fix)[0])
    env = host("single", [game := Game(source, parents, **sizes)]).append_transform(advised)
    assert advised.given == parents and check(collect(env), env=env).ok and game.judged >= 40


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("kind", "Map each action"),
        ({"target": ["kind"]}, "Map each action"),
        ({"aim": "kind"}, "is no action"),
        ({"target": "power"}, r"Name one of \['kind'\]"),
        ({"target": "target"}, r"Name one of \['kind'\]"),
        ({"target": "kind", "kind": "target"}, "none comes first"),
        ({"kind": "target"}, "needs a table"),
        ({}, "is a table"),
    ],
    ids=str,
)
def test_a_wrong_given(given, message):
    with pytest.raises(ShapeError, match=message):
        single(Game(), given=given).reset()


def test_tables_that_wait_for_each_other():
    with pytest.raises(ShapeError, match="none comes first"):
        single(Game(parents=GIVEN | {"kind": "target"})).reset()


def test_a_transposed_table_is_refused():
    class Transposed(Game):
        def shown(self):
            return super().shown() | {"target": self.mask["target"].T}

    for given in (None, GIVEN):
        with pytest.raises(ShapeError, match=r"is \[5, 3\]"):
            single(Transposed(), given=given).reset()


@pytest.mark.parametrize("source", SOURCES)
def test_a_board_is_no_table(source):
    judge = Judge(Dict(kind=Discrete(2), target=Discrete(10)), form="grid", source=source)
    assert judge.shown()["target"].shape == (2, 5)
    env = single(judge)
    assert collect(env)["action_mask", "target"].shape == (40, 10)
    assert "rand_action" not in vars(env)


class Noisy(gym.Wrapper):
    def __init__(self, env, draw):
        super().__init__(env)
        self.draw, self.resets = draw, 0

    def reset(self, **options):
        self.resets += 1
        draws = (self.draw(), SHARED.random(), random.random(), np.random.random(), torch.rand(()).item())
        return np.float32([np.mean(draws)]), self.env.reset(**options)[1]


@pytest.mark.parametrize("source", ["info", "method"])
def test_the_episodes_are_those_of_the_bare_environment(source):
    def episodes(transform):
        rng, SHARED.bit_generator.state = (
            np.random.default_rng(1),
            np.random.default_rng(2).bit_generator.state,
        )
        noisy = Noisy(Game(source), lambda scale=1: scale * rng.random())
        env = GymWrapper(noisy, categorical_action_encoding=True)
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        env = transform(env)
        return [(env.reset()["observation"].item(), str(noisy.env.shown())) for _ in range(3)], noisy.resets

    assert episodes(partial(masked, given=GIVEN)) == episodes(lambda env: env)


@copies
@pytest.mark.parametrize("indices", [True, False])
def test_a_copy_goes_on_in_the_middle_of_an_episode(again, indices):
    env = again(single(Game(), indices))
    env.rand_step(env.reset())
    env = again(env)
    for _ in range(30):
        env.rand_step()
    assert env.base_env.unwrapped.judged == 31


@pytest.mark.parametrize("indices", [True, False])
def test_the_spec_accepts_exactly_what_some_row_allows(indices):
    env = single(game := Game(), indices)
    for _ in range(20):
        env.reset()
        spec = env.full_action_spec["target"]
        values = torch.arange(5) if indices else torch.eye(5, dtype=spec.dtype)
        assert [bool(spec.is_in(x)) for x in values] == [True, *game.mask["target"].any(0)[1:]]


@slow_on_every_version
@pytest.mark.parametrize(("inner", "outer"), [(5, 5), (5, None), (None, 5)])
def test_lists_of_legal_actions(inner, outer):
    env = masked(SerialEnv(3, lambda: single(Game(), max_legal=inner)), max_legal=outer)
    check_env_specs(env, seed=0)
    batch = collect(env)
    assert (batch["legal_actions", "target"][..., 0, :] == -1).all() and check(batch, env=env).ok
    assert batch["legal_actions", "target"].shape == (*batch.shape, 3, 5)


@pytest.mark.parametrize(
    "later",
    [
        lambda env: env.append_transform(RenameTransform([], [], ["kind"], ["verb"])),
        lambda env: env.append_transform(RenameTransform(["action_mask"], ["legal"])),
        lambda env: TransformedEnv(env, StepCounter(), auto_unwrap=True),
    ],
)
def test_later_transforms(later):
    env = single(game := Game())
    env.rollout(2)
    env = later(env)
    assert not check(collect(env), env=env).findings and game.judged > 70


def test_a_transform_around_a_nested_environment():
    inner = host("single", [game := Game()]).append_transform(StepCounter())
    collect(TransformedEnv(inner, ReadActionMask(given=GIVEN), auto_unwrap=False))
    assert game.judged == 70


@pytest.mark.parametrize("source", SOURCES)
def test_a_partial_reset_keeps_the_tables_of_the_others(source):
    games = [Game(source) for _ in range(3)]
    data = (env := masked(host("serial", games), given=needed(games[0]))).reset()
    for at in range(12):
        data = env.reset(data.set("_reset", (torch.arange(3) == at % 3).unsqueeze(-1)))
        assert np.array_equal(data["action_mask", "target"], [x.mask["target"] for x in games])
        data = env.step_mdp(env.rand_step(data))
    assert [x.judged for x in games] == [12, 12, 12]


@pytest.mark.parametrize("given", [GIVEN, None], ids=str)
def test_no_copy_is_reset(given):
    class Counted(Game):
        resets = 0

        def reset(self, **options):
            Counted.resets += 1
            return super().reset(**options)

    single(Counted(parents=given or {}), given=given).reset()
    assert Counted.resets == 1


def test_random_actions_obey_a_table_and_another_mask():
    class Guarded(Game):
        def observe(self):
            state, info = super().observe()
            self.mask["target"][1:, 1] = 1
            return state, info | {"safe": np.int8([1, 1, 1, 0, 0])}

    batch = collect(masked(single(Guarded()), "safe", action_key="target"))
    assert batch["target"].max() <= 2 and batch["action_mask", "target"][..., 3:].any()


@pytest.mark.parametrize("order", [1, -1])
def test_one_transform_for_each_action(order):
    env = host("single", [game := Game("observation")])
    for key in ["kind", "target"][::order]:
        env = masked(env, action_key=key)
    assert check(collect(env), env=env).ok and game.judged == 70


@pytest.mark.parametrize("max_legal", [None, 5])
@pytest.mark.parametrize("targets", [3, 5])
@pytest.mark.parametrize("indices", [True, False])
def test_check_judges_a_target_by_the_row_of_its_kind(indices, targets, max_legal):
    torch.manual_seed(0)
    env = single(Game(target=targets), indices, max_legal=max_legal)
    batch = env.rollout(targets, break_when_any_done=False)
    table = torch.zeros(3, targets, dtype=torch.bool)
    table[1, 1] = table[2, 2] = True
    if max_legal:
        batch["legal_actions", "kind"][:] = torch.tensor([0, 1, 2, -1, -1])
        batch["legal_actions", "target"][:] = -1
        batch["legal_actions", "target"][:, 1:, 0] = torch.tensor([1, 2])
    else:
        batch["action_mask", "kind"][:], batch["action_mask", "target"][:] = True, table

    def faults(kind, target):
        for key, value in (("kind", kind), ("target", target)):
            batch[key][:] = value if indices else torch.eye(batch[key].shape[-1])[value]
        return [(x.entry, x.found[:9]) for x in check(batch, env=env).findings]

    assert faults(1, 1) == faults(2, 2) == faults(0, 0) == faults(0, 2) == []
    assert faults(1, 2) == faults(2, 0) == [("target", "Forbidden")]


class Stateless(EnvBase):
    batch_locked = False

    def __init__(self):
        super().__init__()
        self.action_spec = Composite(kind=Categorical(3), target=Categorical(3))
        masks = Composite(kind=Binary(3, dtype=torch.bool), target=Binary(3, (3, 3), dtype=torch.bool))
        self.observation_spec, self.reward_spec = Composite(action_mask=masks), Unbounded((1,))

    def _reset(self, data):
        batch = () if data is None else data.batch_size
        masks = {"kind": torch.rand(*batch, 3) < 0.7, "target": torch.rand(*batch, 3, 3) < 0.4}
        return TensorDict(action_mask=masks, batch_size=batch).update(self.full_done_spec.zero(batch))

    def _step(self, data):
        return self._reset(data).set("reward", torch.zeros(*data.batch_size, 1))

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("states", [(), (3,), (2, 3)])
def test_a_stateless_environment(states):
    batch = masked(Stateless()).rollout(20, tensordict=TensorDict(batch_size=states)).reshape(-1)
    for step in batch:
        row = step["action_mask", "target"][step["kind"]]
        assert row[step["target"]] if row.any() else step["target"] == 0
