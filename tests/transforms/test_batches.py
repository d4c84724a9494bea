"""Environments that take a batch of any size, and those that run others."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, OneHot, Unbounded
from torchrl.envs import (
    BatchSizeTransform,
    Compose,
    EnvBase,
    ExcludeTransform,
    ParallelEnv,
    RenameTransform,
    SerialEnv,
    StepCounter,
    TicTacToeEnv,
    TransformedEnv,
    check_env_specs,
)

from torchrl_shapes import MaskedCategorical, ReadActionMask, ShapeError, ShapeWarning, check

from ..versions import slow_on_every_version
from .judges import Judge
from .play import host, masked

BATCHES = [(), (1,), (2,), (4,), (5,), (4, 4), (2, 3)]


def states(*batch):
    return TensorDict(batch_size=batch)


def sample(mask):
    return MaskedCategorical(torch.zeros(mask.shape), mask=mask).sample()


def index_policy(name="action_mask"):
    return TensorDictModule(sample, [name], ["action"])


class Cells(EnvBase):
    """Stateless. Its mask is a board `[2, 2]` of int8, drawn anew at each step, and it judges each action."""

    batch_locked = False

    def __init__(self, kind="index", batch=()):
        super().__init__(batch_size=batch)
        self.kind, self.judged = kind, 0
        self.group = ("team",) if kind == "agents" else ()
        self.rows = (*batch, 4) if self.group else batch
        specs = {"one-hot": OneHot(4, (*batch, 4)), "heads": MultiCategorical([2, 2], (*batch, 2))}
        self.full_action_spec = self.spec_of("action", specs.get(kind, Categorical(4, self.rows)))
        self.observation_spec = self.spec_of("action_mask", Binary(2, (*self.rows, 2, 2), dtype=torch.int8))
        self.state_spec, self.reward_spec = self.observation_spec.clone(), Unbounded((*batch, 1))

    def spec_of(self, name, spec):
        inner = Composite({name: spec}, shape=self.rows)
        return Composite(team=inner, shape=self.batch_size) if self.group else inner

    def draw(self, batch):
        rows = (*batch, *self.rows[self.ndim :])
        board = torch.nn.functional.one_hot(torch.randint(2, (*rows, 2)), 2).to(torch.int8)
        inner = TensorDict(action_mask=board, batch_size=rows)
        return TensorDict(team=inner, batch_size=batch) if self.group else inner

    def _reset(self, tensordict):
        batch = self.batch_size if tensordict is None else tensordict.batch_size
        return self.draw(batch).set("done", torch.zeros(*batch, 1, dtype=torch.bool))

    def _step(self, tensordict):
        batch, own = tensordict.batch_size, tensordict[self.group] if self.group else tensordict
        board, action = own["action_mask"], own["action"]
        assert board.dtype == torch.int8 and board.shape == (*own.batch_size, 2, 2)
        index = action.long().argmax(-1) if self.kind == "one-hot" else action
        assert (board if self.kind == "heads" else board.flatten(-2)).gather(-1, index[..., None]).all()
        self.judged += batch.numel()
        return self.draw(batch).update(
            {"reward": torch.zeros(*batch, 1), "done": torch.rand(*batch, 1) < 0.3}
        )

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("options", [{}, {"max_legal": 9}], ids=str)
@pytest.mark.parametrize("policy", [None, index_policy("mask")], ids=["random", "policy"])
@pytest.mark.parametrize("size", [(5,), (1,), (2,), (9,), (3, 3)], ids=str)
def test_tic_tac_toe_in_a_batch(size, policy, options):
    env = TicTacToeEnv().append_transform(ReadActionMask("mask", **options))
    for batch_size in ((), size, ()):
        start = env.reset(states(*batch_size))
        batch = env.rollout(20, policy, auto_reset=False, tensordict=start, break_when_any_done=False)
        assert batch["next", "done"].any() and batch["mask"].shape == (*batch_size, 20, 9)
        assert torch.equal(batch["mask"], batch["board"].flatten(-2) == -1)
        assert batch["mask"].gather(-1, batch["action"].unsqueeze(-1)).all()
        assert not [x for x in check(batch, env=env).findings if x.kind in ("action", "spec")]


@pytest.mark.parametrize("kind", ["index", "one-hot", "heads", "agents"])
def test_random_actions_in_batches_of_any_size(kind):
    env = Cells(kind).append_transform(ReadActionMask())
    for batch in BATCHES * 2:
        before = env.judged
        env.rollout(8, tensordict=states(*batch), break_when_any_done=False)
        assert env.judged - before == 8 * np.prod(batch)


@pytest.mark.parametrize(
    "build",
    [
        lambda: TransformedEnv(Cells(), Compose(StepCounter(), Compose(ReadActionMask()))),
        lambda: TransformedEnv(Cells(), ReadActionMask(), cache_specs=False),
        lambda: masked(Cells(), max_legal=2),
        lambda: masked(masked(Cells())),
        lambda: masked(Cells()).append_transform(RenameTransform([], [], ["action"], ["move"])),
        lambda: TransformedEnv(masked(Cells()), StepCounter(), auto_unwrap=True),
        lambda: TransformedEnv(masked(Cells()), StepCounter(), auto_unwrap=False),
        lambda: TransformedEnv(Cells().append_transform(StepCounter()), ReadActionMask(), auto_unwrap=False),
        lambda: copy.deepcopy(masked(Cells())),
        lambda: pickle.loads(pickle.dumps(masked(Cells()))),
    ],
)
def test_a_stateless_environment_among_other_transforms(build):
    env = build()
    env.rollout(10, tensordict=states(4), break_when_any_done=False)
    assert env.judged == 40


@pytest.mark.parametrize(
    "build",
    [
        lambda: masked(Cells(batch=(4,))),
        lambda: masked(Cells("one-hot", (4,))),
        lambda: masked(Cells()).append_transform(BatchSizeTransform(batch_size=[4])),
        lambda: masked(Cells().append_transform(BatchSizeTransform(batch_size=[4]))),
        lambda: masked(SerialEnv(4, lambda: masked(Cells()))),
    ],
)
def test_a_stateless_environment_in_a_collector(build):
    batch = next(iter(Collector(build(), None, frames_per_batch=80, init_random_frames=80)))
    assert batch["action_mask"].shape == (4, 20, 4) and batch["next", "done"].any()


def test_an_older_state_is_played_under_its_own_mask():
    env = masked(Cells())
    for state in [env.reset() for _ in range(20)]:
        env.rand_step(state)
    assert env.judged == 20


@pytest.mark.parametrize("build", [lambda: masked(Cells()), lambda: masked(TicTacToeEnv(), "mask")])
def test_the_specs_of_a_stateless_environment(build):
    for _ in range(20):  # It draws an action for an earlier state, which the spec must allow.
        check_env_specs(build())


@pytest.mark.parametrize("kind", ["index", "one-hot"])
def test_a_step_of_some_states(kind):
    env = masked(Cells(kind))
    data = env.rand_action(env.reset(states(4))).set("_step", torch.tensor([True, False, True, False]))
    after = env.step(data)["next", "action_mask"]
    assert env.judged == 2 and after.shape == (4, 4)


def test_as_many_index_actions_as_a_one_hot_action_is_wide():
    env = masked(Cells("one-hot"))
    with pytest.raises(ShapeError, match=r"is \[4\], but .* one-hot actions \[4, 4\]"):
        env.rollout(1, index_policy(), tensordict=states(4))


def test_states_without_their_masks_get_no_random_action():
    env = masked(Cells()).append_transform(ExcludeTransform("action_mask"))
    with pytest.raises(ShapeError, match=r"(?s)have no action_mask.*do not exclude"):
        env.rand_action(env.reset(states(3)))
    assert masked(Cells()).rollout(1, tensordict=states(3)).shape == (3, 1)


class Lenient(Judge):
    """Allows one action at least. It survives an illegal one, so that the transform's error is the first."""

    def observe(self):
        state, _ = super().observe()
        self.mask[self.rng.integers(len(self.mask))] = 1
        return state, {"action_mask": self.mask}

    def judge(self, action):
        pass


def worker(n, indices, seed, cls):
    env = host("single", [judge := cls(Discrete(n))], indices)
    judge.rng = np.random.default_rng(seed)
    return masked(env)


def in_parallel(n, indices, policy, outer=False, cls=Lenient):
    env = ParallelEnv(n, [partial(worker, n, indices, at, cls) for at in range(n)], mp_start_method="fork")
    try:
        return (masked(env) if outer else env).rollout(40, policy, break_when_any_done=False)
    finally:
        env.close(raise_if_closed=False)


@slow_on_every_version
@pytest.mark.parametrize("n", [2, 3])
def test_indices_for_as_many_one_hot_workers_as_actions(n, capfd):
    with pytest.raises((RuntimeError, EOFError, OSError)):  # how TorchRL reports the end of a worker
        in_parallel(n, False, index_policy())
    assert "categorical_action_encoding=True" in capfd.readouterr().err.split("ShapeError:")[1]
    with pytest.raises(ShapeError, match="categorical_action_encoding=True"):
        in_parallel(n, False, index_policy(), outer=True)
    assert in_parallel(n, True, index_policy(), cls=Judge).shape == (n, 40)


@slow_on_every_version
def test_ties_of_q_values_are_still_played_in_a_worker():
    all_legal = TensorDictModule(lambda mask: mask.long(), ["action_mask"], ["action"])
    assert in_parallel(2, False, all_legal, cls=Judge).shape == (2, 40)


def test_the_first_sign_of_indices_in_a_buffer_is_a_warning():
    class Free(Judge):
        def shown(self):
            self.mask[:] = 1
            return self.mask

    env = masked(host("single", [Free(Discrete(2))], indices=False))
    with pytest.warns(ShapeWarning, match=r"was \[1, 1\].*categorical_action_encoding=True"):
        env.step(env.reset().set("action", torch.ones(2, dtype=torch.long).share_memory_()))


class NestedDone(Cells):
    """Stateful, with its done flags in the agents' group alone."""

    batch_locked = True

    def __init__(self):
        super().__init__("agents")
        self.full_done_spec = self.spec_of("done", Categorical(2, (4, 1), dtype=torch.bool))
        self.state_spec = Composite()

    def _reset(self, tensordict):
        self.last = self.draw(())
        return self.last.clone()

    def _step(self, tensordict):
        out = super()._step(tensordict.clone().update(self.last))
        self.last = out.select(("team", "action_mask")).clone()
        return out.set(("team", "done"), out.pop("done").expand(4, 1))


@pytest.mark.parametrize("use_buffers", [True, False])
@pytest.mark.parametrize("name", ["gym", "pettingzoo", "nested done"])
def test_partial_resets_of_a_serial_env(name, use_buffers):
    def make(at):
        if name == "nested done":
            return masked(NestedDone())
        env = host("single" if name == "gym" else name, judges := [Judge(Discrete(3)) for _ in range(3)])
        judges[0].rng = np.random.default_rng(at)
        return masked(env).append_transform(StepCounter(at + 2))

    env = masked(SerialEnv(3, [partial(make, at) for at in range(3)], use_buffers=use_buffers))
    done = env.rollout(30, break_when_any_done=False)["next", env.done_keys[0]].reshape(3, 30, -1).any(-1)
    assert (done.any(0) & ~done.all(0)).any()
