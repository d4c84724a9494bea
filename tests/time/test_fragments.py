from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, MultiStep, ReplayBuffer, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import Compose, GymEnv, InitTracker, SerialEnv, StepCounter, TransformedEnv

from torchrl_shapes import ShapeError, ShapeWarning, to_sequences
from torchrl_shapes.demo import COLLECTOR_OPTIONS

from ..episodes import EVIDENCE, IDS, LAYOUTS, MASK, four_fragments, make_rollout, rollouts, true_fragments

WITH_IDS = [("ids",), ("ids", "counts"), ("ids", "is_init"), ("ids", "observation"), tuple(EVIDENCE)]
WITHOUT_IDS = [("counts",), ("observation",), ("counts", "is_init", "observation")]


def fragments(batch, **kwargs):
    """The serial numbers of each run of steps that `to_sequences` keeps together."""
    sequences = to_sequences(batch, max(batch.numel(), 1), **kwargs)
    serials = sequences["serial"].reshape(sequences.shape)
    return sorted(row[real].tolist() for row, real in zip(serials, sequences[MASK], strict=True))


def cut_with_a_warning(expected=True):
    """An edited observation or a skipped step would look the same."""
    return pytest.warns(ShapeWarning, match="two readings we cut") if expected else nullcontext()


def permutation(n, seed=0):
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("layout", LAYOUTS)
@given(data=st.data())
def test_ids_give_the_same_fragments_in_any_layout(layout, data):
    rollout = data.draw(rollouts(data.draw(st.sampled_from(WITH_IDS))))
    assert fragments(LAYOUTS[layout](rollout)) == true_fragments(rollout)


@given(data=st.data())
def test_environments_may_be_merged_in_any_order(data):
    rollout = data.draw(rollouts(data.draw(st.sampled_from(WITH_IDS))))
    envs, time = rollout.batch_size
    turns = torch.tensor(data.draw(st.permutations(list(range(envs)) * time)))
    merged = rollout.reshape(-1)[turns.argsort(stable=True).argsort()]
    assert fragments(merged) == true_fragments(rollout)


@pytest.mark.parametrize("keep", WITHOUT_IDS)
def test_counts_or_observations_stand_in_for_ids(keep):
    rollout = make_rollout(four_fragments()["next", "done"][..., 0], [0, 40, 20, 0], keep)
    assert fragments(rollout) == true_fragments(rollout)
    with cut_with_a_warning(keep == ("observation",)):
        assert fragments(rollout.reshape(-1)) == true_fragments(rollout)


def test_rows_that_meet_on_one_count_look_like_a_skipped_step():
    rollout = four_fragments(["counts", "observation"])
    with cut_with_a_warning():
        assert fragments(rollout.reshape(-1)) == true_fragments(rollout)
    with pytest.warns(ShapeWarning, match=r"\[43\] and \[44\].*stands still.*we join"):
        assert list(range(38, 66)) in fragments(rollout.exclude("observation").reshape(-1))


@pytest.mark.parametrize("keep", [*WITHOUT_IDS, ("is_init",)])
def test_another_axis_without_ids_is_refused(keep):
    rollout = make_rollout(four_fragments()["next", "done"][..., 0], keep=keep)
    batch = rollout.transpose(0, 1)
    with pytest.raises(ShapeError, match=r"(?s)along axis 0 of batch size \[22, 4\].*time_dim=0"):
        fragments(batch)
    assert fragments(batch, time_dim=0) == true_fragments(rollout)
    assert fragments(batch.refine_names("time", None)) == true_fragments(rollout)


@pytest.mark.parametrize("keep", WITHOUT_IDS)
def test_an_axis_of_length_one_is_never_refused(keep):
    rollout = make_rollout(torch.zeros(1, 9), keep=keep)
    with pytest.warns(ShapeWarning, match="time_dim=0"):
        assert fragments(rollout.reshape(-1, 1)) == [[step] for step in range(9)]
    assert fragments(rollout.reshape(-1, 1), time_dim=0) == true_fragments(rollout)


def test_is_init_alone_shows_where_rows_meet():
    rollout = make_rollout(four_fragments()["next", "done"][..., 0], keep=["is_init"])
    with cut_with_a_warning():
        assert fragments(rollout.reshape(-1)) == true_fragments(rollout)


@pytest.mark.parametrize("keep", WITH_IDS)
def test_time_between_two_other_axes(keep):
    rollout = four_fragments(keep)
    assert fragments(rollout.reshape(2, 2, 22).transpose(1, 2)) == true_fragments(rollout)


def test_an_agent_axis_is_not_taken_for_time():
    rollout = four_fragments()
    assert fragments(rollout.unsqueeze(-1).expand(4, 22, 3)) == sorted(true_fragments(rollout) * 3)


@pytest.mark.parametrize("shape", [(4, 3), (3, 3), (4, 1), (5,)])
def test_without_evidence_time_is_the_last_axis(shape):
    serial = torch.arange(torch.Size(shape).numel()).view(shape)
    batch = TensorDict({"serial": serial, ("next", "done"): serial.unsqueeze(-1) < 0}, shape)
    assert fragments(batch) == serial.view(-1, shape[-1]).tolist()


@pytest.mark.parametrize("keep", [("ids",), ("ids", "counts"), tuple(EVIDENCE)])
def test_one_step_from_each_environment_is_neither_joined_nor_refused(keep):
    assert fragments(make_rollout([[0]] * 4, [3, 9, 2, 7], keep)[:, 0]) == [[0], [1], [2], [3]]


def test_episodes_of_one_step_are_not_refused():
    assert fragments(make_rollout(torch.ones(1, 5))[0]) == [[step] for step in range(5)]


def test_one_step_episodes_do_not_hide_the_axis():
    rollout = make_rollout([[1, 1], [0, 0]], keep=["ids"])
    assert fragments(rollout.transpose(0, 1)) == [[0], [1], [2, 3]]


def test_a_declared_axis_is_used():
    rollout = four_fragments(keep=())
    batch = rollout.transpose(0, 1)
    assert fragments(batch, time_dim=-2) == true_fragments(rollout)
    assert fragments(batch.refine_names("time", None)) == true_fragments(rollout)


def test_conflicts_are_refused():
    batch = four_fragments().transpose(0, 1)
    with pytest.raises(ShapeError, match=r"(?s)along axis 1.*transposed.*\[22, 4\].*time_dim"):
        fragments(batch, time_dim=-1)
    with pytest.raises(ShapeError, match=r"time_dim=2 is not an axis of batch size \[22, 4\]"):
        fragments(batch, time_dim=2)
    batch.names = [None, "time"]
    with pytest.raises(ShapeError, match=r"along axis 1.*transposed"):
        fragments(batch)
    with pytest.raises(ShapeError, match=r'time_dim=0, but axis 1 .* is named "time"'):
        fragments(batch, time_dim=0)


@pytest.mark.parametrize("keep", [*WITH_IDS[1:], *WITHOUT_IDS])
@pytest.mark.parametrize("seed", range(3))
def test_shuffled_steps_are_refused(keep, seed):
    rollout = four_fragments(keep)
    with pytest.raises(ShapeError, match=r"(?s)shuffled.*shuffle afterwards"):
        fragments(rollout.reshape(-1)[permutation(88, seed)])


@pytest.mark.parametrize("seed", range(3))
def test_a_shuffle_that_only_the_flags_show(seed):
    with pytest.raises(ShapeError, match="shuffled"):
        fragments(four_fragments(["ids"]).reshape(-1)[permutation(88, seed)])
    with cut_with_a_warning():
        fragments(four_fragments(["is_init"]).reshape(-1)[permutation(88, seed)])


@pytest.mark.parametrize("keep", [("ids", "counts"), ("ids", "observation"), *WITHOUT_IDS])
def test_other_kinds_of_disorder_are_refused(keep):
    rollout = four_fragments(keep)
    for batch in (
        rollout.reshape(-1)[permutation(88)[:24]],
        rollout[:, permutation(22)],
        rollout[:, permutation(22)].transpose(0, 1),
        rollout[:, torch.arange(21, -1, -1)],
    ):
        with pytest.raises(ShapeError, match="shuffled"):
            fragments(batch)


@pytest.mark.parametrize("keep", [("ids", "counts"), ("ids", "observation"), tuple(EVIDENCE)])
def test_two_swapped_steps_are_cut_out_with_a_warning(keep):
    with cut_with_a_warning():
        found = fragments(make_rollout(torch.zeros(1, 12), keep=keep)[0, [*range(5), 6, 5, *range(7, 12)]])
    assert found == [[0, 1, 2, 3, 4], [5], [6], [7, 8, 9, 10, 11]]


@pytest.mark.parametrize("keep", WITHOUT_IDS)
def test_interleaved_steps_without_ids_are_refused(keep):
    rollout = make_rollout(torch.zeros(4, 9), [0, 20, 40, 60], keep)
    batch = LAYOUTS["interleaved"](rollout)
    with pytest.raises(ShapeError, match=r"(?s)interleaved.*reshape\(-1, envs\).transpose"):
        fragments(batch)
    assert fragments(batch.reshape(-1, 4).transpose(0, 1)) == true_fragments(rollout)


def test_interleaved_counts_look_like_skipped_steps():
    with pytest.warns(ShapeWarning, match="stands still"):
        fragments(LAYOUTS["interleaved"](make_rollout(torch.zeros(2, 9), keep=["counts"])))


@pytest.mark.parametrize("keep", [(), *WITH_IDS, *WITHOUT_IDS])
def test_padding_is_left_out_and_cuts(keep):
    batch = make_rollout(torch.zeros(2, 6), keep=keep)
    batch[MASK] = torch.tensor([[1, 1, 0, 1, 1, 0], [0, 1, 1, 1, 1, 1]]).bool()
    assert fragments(batch) == [[0, 1], [3, 4], [7, 8, 9, 10, 11]]


def test_missing_steps_cut():
    batch = make_rollout(torch.zeros(1, 9))[0, [0, 1, 3, 4, 6, 7]]
    assert fragments(batch) == [[0, 1], [3, 4], [6, 7]]
    with cut_with_a_warning():
        assert fragments(batch.refine_names("time")) == [[0, 1], [3, 4], [6, 7]]


def test_done_can_be_given():
    batch = make_rollout(torch.zeros(1, 4))
    assert fragments(batch.set("life", batch["serial"] == 1), done_key="life") == [[0, 1], [2, 3]]


def test_stray_axes_on_the_evidence_change_nothing():
    rollout = four_fragments()
    batch = rollout.transpose(0, 1).apply(lambda x: x.unsqueeze(2))
    batch[MASK] = torch.ones(22, 4, 1, 1, dtype=torch.bool)
    assert fragments(batch) == true_fragments(rollout)


@pytest.mark.parametrize("keep", [("ids", "counts"), ("ids", "observation"), tuple(EVIDENCE)])
@pytest.mark.parametrize("layout", ["env-major", "time-major", "flat"])
def test_workers_may_use_the_same_ids(layout, keep):
    rollout = four_fragments(keep)
    rollout[IDS] = rollout[IDS] - rollout[IDS][:, :1]
    with cut_with_a_warning(keep == ("ids", "observation") and layout == "flat"):
        assert fragments(LAYOUTS[layout](rollout)) == true_fragments(rollout)


@pytest.mark.parametrize("edited", [[5], [5, 9, 10]])
def test_edited_observations_cut_nothing_if_two_other_entries_agree(edited):
    rollout = four_fragments().refine_names(None, "time")
    rollout["observation"][2, edited] = -1
    for batch in (rollout, rollout.reshape(-1), rollout.exclude("step_count"), rollout.exclude(IDS)):
        assert fragments(batch) == true_fragments(rollout)


@pytest.mark.parametrize("key", [("obs",), ("state",), ("agents", "observation"), ("observation", "own")])
def test_observations_under_other_names_part_workers(key):
    rollout = four_fragments(("ids", "observation"))
    rollout[IDS] = rollout[IDS] - rollout[IDS][:, :1]
    for data in rollout, rollout["next"]:
        data[key] = data.pop("observation")
    with cut_with_a_warning():
        assert fragments(rollout.reshape(-1)) == true_fragments(rollout)


def test_an_episode_may_start_at_the_last_step_of_a_flattened_row():
    rollout = make_rollout([[0, 0, 1, 0], [0, 0, 0, 0]], keep=["observation"])
    with cut_with_a_warning():
        assert fragments(rollout.reshape(-1)) == true_fragments(rollout)


def test_ids_and_counts_outrank_n_step_observations():
    rollout = four_fragments()
    rollout["next", "observation"] = rollout["observation"].roll(-3, 1)
    assert fragments(rollout) == true_fragments(rollout)


@pytest.mark.parametrize("shape", [(0,), (3, 0), (1,)])
def test_degenerate_batches(shape):
    batch = TensorDict({IDS: torch.zeros(shape).long(), "serial": torch.zeros(shape).long()}, shape)
    assert fragments(batch) == [[0]] * torch.Size(shape).numel()


@pytest.fixture(scope="module")
def collected():
    def make_env():
        env = GymEnv("CartPole-v1", categorical_action_encoding=True)
        return TransformedEnv(env, Compose(StepCounter(17), InitTracker()))

    torch.manual_seed(0)
    env = SerialEnv(4, make_env)
    env.set_seed(0)
    *_, batch = Collector(env, None, frames_per_batch=88, total_frames=176, **COLLECTOR_OPTIONS)
    return batch.set("serial", torch.arange(88).reshape(4, 22))


@pytest.mark.parametrize("dropped", [(), ("step_count", "is_init")])
def test_collector_output(collected, dropped):
    batch = collected.exclude(*dropped)
    for layout in LAYOUTS.values():
        assert fragments(layout(batch)) == true_fragments(collected)
    shuffled = batch[:, permutation(22)]
    shuffled.names = None if dropped else batch.names  # ids and the name would settle it
    with pytest.raises(ShapeError, match="shuffled"):
        fragments(shuffled)


@pytest.mark.parametrize("buffer_class", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize("dropped", [(), ("step_count", "is_init")])
def test_overlapping_slices_join_only_true_successors(collected, buffer_class, dropped):
    torch.manual_seed(0)
    sampler = SliceSampler(slice_len=4, traj_key=IDS)
    buffer = buffer_class(storage=LazyTensorStorage(88), sampler=sampler, batch_size=120)
    buffer.extend(collected.reshape(-1).exclude(*dropped))
    sample = buffer.sample()
    for batch in (sample, sample.reshape(30, 4), sample.reshape(30, 4).transpose(0, 1)):
        with cut_with_a_warning(bool(dropped) and buffer_class is ReplayBuffer and batch.ndim == 1):
            found = fragments(batch)
        assert sum(map(len, found)) == 120
        for fragment in found:
            assert len(fragment) % 4 == 0
            assert fragment == list(range(fragment[0], fragment[-1] + 1))
            assert len(collected[IDS].flatten()[fragment].unique()) == 1


def test_multi_step_data_is_in_order():
    batch = next(iter(Collector(GymEnv("CartPole-v1"), frames_per_batch=64, postproc=MultiStep(0.9, 3))))
    batch["serial"] = torch.arange(64)
    assert fragments(batch) == true_fragments(batch.unsqueeze(0))
