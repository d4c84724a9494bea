"""Batches whose order of steps plain TorchRL reads rightly, though their entries might suggest otherwise."""

import itertools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import ConditionalSkip, InitTracker, SerialEnv, StepCounter
from torchrl.objectives.value import GAE

from torchrl_shapes import ShapeError, ShapeWarning, to_sequences, wrap
from torchrl_shapes.demo import COLLECTOR_OPTIONS

from ..versions import since
from .environments import gym, mortals

IDS = ("collector", "traj_ids")
TO_THE_END = [8, 7, 6, 5, 4, 3, 2, 1]


def collect(env, frames):
    env.set_seed(0)
    return next(iter(Collector(env, frames_per_batch=frames, **COLLECTOR_OPTIONS)))


def returns(batch, **options):
    """The number of steps left in each step's fragment."""
    zeros = torch.zeros(*batch.shape, 1)
    batch = batch.copy().update({"state_value": zeros, "next": {"state_value": zeros, "reward": zeros + 1}})
    gae = wrap(GAE(gamma=1.0, lmbda=1.0, value_network=None), **options)
    return gae(batch)["advantage"].flatten().tolist()


def episode(**entries):
    """Eight steps whose observations lead on, along a dim named "time"."""
    seen = torch.randn(9, 2)
    after = {"observation": seen[1:].clone(), "done": torch.zeros(8, 1, dtype=torch.bool)}
    return TensorDict({"observation": seen[:8], "next": after, **entries}, [8], names=["time"])


def per_agent_gae():
    torch.manual_seed(0)
    critic = TensorDictModule(nn.Linear(3, 1), [("agent", "observation")], [("agent", "value")])
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=critic)
    gae.set_keys(**{name: ("agent", name) for name in ("value", "reward", "done", "terminated")})
    return gae


def test_agents_that_die():
    batch = collect(mortals([2, 4, 6]), 12)
    assert batch[IDS][:6].tolist() == [0, 0, 1, 2, 3, 4]
    assert_close(wrap(per_agent_gae())(batch.clone())["advantage"], per_agent_gae()(batch)["advantage"])
    assert to_sequences(batch, 6).shape == (2, 6)


def test_agents_that_die_cannot_be_interleaved():
    batch = collect(SerialEnv(3, lambda: mortals([3, 4, 6])), 36)
    with pytest.raises(ShapeError, match=r"(?s)interleaved.*as collected"):
        wrap(per_agent_gae())(batch.transpose(0, 1).reshape(-1))
    expected = per_agent_gae()(batch.clone())["advantage"]
    assert_close(wrap(per_agent_gae())(batch.reshape(-1))["advantage"], expected.flatten(0, 1))


def test_an_agent_that_is_reset_on_its_own():
    seen, done = torch.randn(9, 2, 3), torch.zeros(8, 2, 1, dtype=torch.bool)
    after, done[3, 0] = seen[1:].clone(), True
    after[3, 0] = 7
    ahead = {"observation": after, "done": done, "terminated": done, "reward": torch.randn(8, 2, 1)}
    entries = {"agent": {"observation": seen[:8]}, "next": {"agent": ahead}, IDS: torch.arange(8) // 4}
    batch = TensorDict(entries, [8])
    assert_close(wrap(per_agent_gae())(batch.clone())["advantage"], per_agent_gae()(batch)["advantage"])


def test_a_truncation_that_ends_nothing():
    batch = collect(gym("MountainCar-v0", 50).append_transform(StepCounter(4, update_done=False)), 8)
    assert returns(batch) == TO_THE_END


@since(0, 14, why="a collector that changes ids at any flag")
@pytest.mark.parametrize("name", ["MountainCar-v0", "CliffWalking-v1"])
def test_ids_whose_flags_were_dropped(name):
    batch = collect(gym(name, 50).append_transform(StepCounter(4, update_done=False)), 8)
    assert returns(batch.exclude(("next", "truncated"))) == TO_THE_END
    assert returns(batch.exclude(("next", "truncated"), IDS)) == TO_THE_END


@pytest.mark.parametrize("counts", [[0] * 8, [5] * 8, [0, 1, 2, 2, 2, 2, 2, 2], [0, 1, 2, 0, 1, 2, 0, 1]])
def test_a_count_that_the_observations_contradict(counts):
    batch = episode(step_count=torch.tensor(counts).unsqueeze(-1)).set(IDS, torch.zeros(8).long())
    assert returns(batch) == TO_THE_END


def test_a_count_that_stalls_with_nothing_to_confirm_the_order():
    batch = episode(step_count=torch.zeros(8, 1).long()).exclude("observation")
    with pytest.warns(ShapeWarning, match="stands still.*we join"):
        assert returns(batch) == TO_THE_END
    assert returns(batch.exclude("step_count")) == TO_THE_END


def with_skipped_steps(transforms, skipped):
    """One episode of eight steps as `compact_obs` stores it, with no next observations or counts."""
    env, calls = gym("MountainCar-v0", 50), itertools.count()
    for make in transforms:
        env = env.append_transform(make())
    env = env.append_transform(ConditionalSkip(lambda _: torch.tensor(next(calls) in skipped)))
    env.set_seed(0)
    return next(iter(Collector(env, frames_per_batch=8, compact_obs=True, **COLLECTOR_OPTIONS)))


@since(0, 14, why="compact_obs")
@pytest.mark.parametrize(
    ("transforms", "skipped"),
    [
        ([StepCounter], [3]),
        ([StepCounter], [3, 4]),
        ([InitTracker], [0]),
        ([StepCounter, InitTracker], [0, 1, 5]),
    ],
)
def test_skipped_steps(transforms, skipped):
    batch = with_skipped_steps(transforms, skipped)
    critic = TensorDictModule(nn.Linear(2, 1), ["observation"], ["state_value"])
    plain, gae = (GAE(gamma=0.9, lmbda=0.9, value_network=critic, shifted=True) for _ in range(2))
    assert_close(wrap(gae)(batch.clone())["advantage"], plain(batch.clone())["advantage"])
    assert to_sequences(batch, 8).shape == (1, 8)

    batch.names = None
    with pytest.warns(ShapeWarning, match="stands still.*we join"):
        assert returns(batch) == TO_THE_END
    assert returns(batch.refine_names("time")) == TO_THE_END


@since(0, 14, why="compact_obs")
def test_a_skipped_step_without_ids_looks_like_two_rollouts():
    with pytest.warns(ShapeWarning, match="stands still.*we join"):
        assert returns(with_skipped_steps([StepCounter], [3]).exclude(IDS)) == TO_THE_END


def test_a_step_that_is_drawn_twice_is_not_a_skipped_one():
    batch = collect(gym("MountainCar-v0", 50).append_transform(StepCounter()), 8)
    with pytest.warns(ShapeWarning, match="count jumps.*we cut"):
        assert returns(batch[[0, 1, 2, 2, 3]].exclude("observation")) == [3, 2, 1, 2, 1]


def test_a_critic_gets_the_batchs_axes_when_steps_are_gathered():
    rows = collect(SerialEnv(2, lambda: gym("CartPole-v1", 50).append_transform(StepCounter())), 12)
    batch = rows.reshape(2, 2, 3).permute(1, 2, 0).reshape(2, 6)  # in each row, two environments take turns
    critic = TensorDictModule(lambda x: x[:, :, :1] * 0, ["observation"], ["state_value"])
    found = wrap(GAE(gamma=1.0, lmbda=1.0, value_network=critic, shifted=True))(batch)
    assert found["advantage"][..., 0].tolist() == [[3, 3, 2, 2, 1, 1]] * 2


def test_a_flattened_rollout_with_is_init():
    rows = SerialEnv(4, lambda: gym("Taxi-v4", 50).append_transform(InitTracker())).rollout(8)
    assert returns(rows.reshape(-1)) == TO_THE_END * 4


def test_a_row_that_ends_on_a_first_step_in_the_first_state():
    seen, is_init = torch.tensor([[0, 1, 0, 0], [0, 0, 1, 0]]), torch.tensor([[1, 0, 1], [1, 0, 0]]).bool()
    after = {"observation": seen[:, 1:], "done": is_init.roll(-1, 1) & (torch.arange(3) < 2)}
    batch = TensorDict({"observation": seen[:, :3], "is_init": is_init, "next": after}, [2, 3])
    with pytest.warns(ShapeWarning, match="we cut"):
        assert returns(batch.reshape(-1)) == [2, 1, 1, 3, 2, 1]


def test_slices_of_one_episode_that_may_meet_by_chance():
    batch = episode(is_init=(torch.arange(8) % 4 == 0).unsqueeze(-1)).set(IDS, torch.zeros(8).long())
    with pytest.warns(ShapeWarning, match='"is_init" is set.*we join'):
        assert returns(batch.rename(None)) == TO_THE_END


def test_is_init_inside_an_episode():
    assert returns(episode(is_init=(torch.arange(8) % 4 == 0).unsqueeze(-1))) == TO_THE_END


@pytest.mark.parametrize("names", [["time"], None])
def test_an_edited_observation_looks_like_two_rollouts(names):
    batch = episode()
    batch["observation"][5], batch.names = 0, names
    with pytest.warns(ShapeWarning, match=r"steps \[4\] and \[5\].*observation is not.*we cut") as caught:
        assert returns(batch) == [5, 4, 3, 2, 1, 3, 2, 1]
    assert len(caught) == 1

    # Each fix that the warning advises.
    assert returns(batch, find_order=False) == TO_THE_END
    counted = batch.copy().update({"step_count": torch.arange(8), IDS: torch.zeros(8).long()})
    assert returns(counted.refine_names("time")) == TO_THE_END
    batch["next", "done"][4] = True
    batch["next", "terminated"] = torch.zeros(8, 1, dtype=torch.bool)
    assert returns(batch) == [5, 4, 3, 2, 1, 3, 2, 1]


def test_next_observations_that_are_not_stored():
    batch = episode()
    batch["next", "observation"][[2, 5]] = torch.nan
    assert returns(batch) == TO_THE_END


def test_next_observations_that_repeat_the_steps_own():
    batch = episode()
    batch["next", "observation"] = batch["observation"]
    with pytest.warns(ShapeWarning, match="no next observation is the following step's.*we join"):
        assert returns(batch) == TO_THE_END


@pytest.mark.parametrize("width", [2, 5000])
def test_a_break_shows_in_any_feature(width):
    batch, seen = episode(), torch.zeros(9, width)
    seen[:, 1] = torch.arange(9)
    batch["observation"], batch["next", "observation"] = seen[:8].clone(), seen[1:]
    batch["observation"][4, 1] = -1
    with pytest.warns(ShapeWarning):
        assert returns(batch) == [4, 3, 2, 1] * 2


def test_flattened_rows_that_meet_by_chance():
    """With few states, a row often ends on the observation that starts the next."""
    seen = torch.tensor([[0, 1, 0, 1, 0], [0, 1, 1, 0, 1]]).unsqueeze(-1)
    after = {"observation": seen[:, 1:], "done": torch.zeros(2, 4, 1, dtype=torch.bool)}
    batch = TensorDict({"observation": seen[:, :4], "next": after, IDS: [[0] * 4, [1] * 4]}, [2, 4])
    assert returns(batch.reshape(-1)) == [4, 3, 2, 1] * 2


def test_a_higher_id_after_a_death_does_not_hide_that_observations_differ():
    env = mortals([2, 6, 6]).append_transform(StepCounter())
    whole = collect(env, 12)
    joined = torch.cat([whole[:3], whole[9:]])  # The counts run from 0 to 5.
    with pytest.warns(ShapeWarning, match="observation is not.*we join"):
        assert returns(joined) == [6, 5, 4, 3, 2, 1]
    with pytest.warns(ShapeWarning, match="we cut"):
        assert returns(joined.rename(None)) == [3, 2, 1] * 2


def test_an_entry_whose_name_only_resembles_a_flag():
    batch = collect(mortals([2, 4, 6]), 6)
    batch["next", "tasks_done"] = torch.ones(6, 1)
    assert returns(batch) == [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("vectorized", [False, True])
def test_with_no_decay_order_does_not_matter(vectorized):
    batch, network = (
        collect(gym("CartPole-v1", 9), 30),
        TensorDictModule(nn.Linear(4, 1), ["observation"], ["state_value"]),
    )
    batch = batch[torch.randperm(30)]
    expected = GAE(gamma=0.9, lmbda=0, value_network=network)(batch.clone())
    gae = wrap(GAE(gamma=0.9, lmbda=0, value_network=network, vectorized=vectorized))
    assert_close(gae.value_estimate(batch), expected["value_target"])
    assert_close(gae(batch)["advantage"], expected["advantage"])
