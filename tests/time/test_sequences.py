import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.overrides import TorchFunctionMode
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import Compose, GymEnv, InitTracker, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import GRUModule, LSTMModule, ProbabilisticActor, set_recurrent_mode

from torchrl_shapes import ShapeError, ShapeWarning
from torchrl_shapes.time import from_sequences, initial_state, to_sequences

from ..episodes import IDS, LAYOUTS, MASK, four_fragments, make_rollout, rollouts, true_fragments
from ..versions import slow_on_every_version


def three_episodes():
    """Three episodes of 50 steps, flat, with nested observations and the states of a real LSTM."""
    torch.manual_seed(0)
    lstm = nn.LSTM(13, 64, batch_first=True)
    own, state, steps = torch.randn(3, 50, 13), (torch.zeros(1, 3, 64),) * 2, []
    with torch.no_grad():
        for t in range(50):
            output, next_state = lstm(own[:, t : t + 1], state)
            steps.append(TensorDict(h=state[0][0], c=state[1][0], output=output[:, 0], batch_size=[3]))
            state = next_state
    batch = torch.stack(steps, 1)
    batch["obs"] = {"own": own, "prev_action": torch.rand(3, 50, 1, 6), "prev_reward": torch.rand(3, 50)}
    batch["next", "done"] = (torch.arange(50) == 49).expand(3, 50)[..., None]
    return batch.reshape(-1), lstm


def assert_same(found, expected):
    assert found.batch_size == expected.batch_size
    assert found.names == expected.names
    torch.testing.assert_close(found.to_dict(), expected.to_dict(), rtol=0, atol=0)


def serials(sequences):
    return sorted(row["serial"][row[MASK]].tolist() for row in sequences)


def test_three_episodes_of_50_give_9_sequences_of_20():
    batch, lstm = three_episodes()
    sequences = to_sequences(batch, 20)
    assert sequences.batch_size == (9, 20)
    assert sequences.names == [None, "time"]
    assert sequences["obs", "prev_action"].shape == (9, 20, 1, 6)
    assert sequences[MASK].sum(1).tolist() == [20, 20, 10] * 3
    assert not sequences["obs", "own"][~sequences[MASK]].any()

    h, c = initial_state(sequences, "h"), initial_state(sequences, "c")
    assert h.shape == (9, 64)
    sequences["replayed"], _ = lstm(sequences["obs", "own"], (h[None], c[None]))
    replayed = from_sequences(sequences)["replayed"]
    torch.testing.assert_close(replayed, batch["output"])
    assert replayed.requires_grad


@pytest.mark.parametrize("layout", LAYOUTS)
@given(rollout=rollouts(), length=st.integers(1, 10))
def test_any_layout_gives_the_same_sequences_and_comes_back(layout, rollout, length):
    batch = LAYOUTS[layout](rollout)
    before = batch.clone()
    with warnings.catch_warnings():
        if len(true_fragments(rollout)) == rollout.numel():  # lone steps may line up by chance
            warnings.simplefilter("ignore", ShapeWarning)
        sequences = to_sequences(batch, length)
    expected = [f[i : i + length] for f in true_fragments(rollout) for i in range(0, len(f), length)]
    assert serials(sequences) == expected
    assert sequences[MASK].int().diff().le(0).all()
    assert_same(batch, before)

    shuffled = sequences[torch.randperm(len(sequences))]
    assert_same(from_sequences(shuffled), batch)
    assert len(to_sequences(shuffled, 100)) == len(expected)
    assert serials(to_sequences(shuffled, length)) == expected


def test_a_dim_name_and_padding_come_back():
    batch = four_fragments(keep=()).transpose(0, 1).refine_names("time", None)
    batch[MASK] = (torch.arange(22) < 20)[:, None].expand(22, 4)
    sequences = to_sequences(batch, 8)
    assert sequences[MASK].sum() == 80
    expected = batch.clone()
    expected[20:].zero_()
    assert_same(from_sequences(sequences), expected)


def test_a_minibatch_comes_back_with_a_mask():
    sequences = to_sequences(four_fragments(), 5)[[1, 4]]
    batch = from_sequences(sequences)
    assert batch.batch_size == (4, 22)
    assert batch[MASK].flatten().nonzero().flatten().tolist() == sequences["serial"][sequences[MASK]].tolist()


def test_lazy_locked_and_multi_agent_batches():
    batch = four_fragments()
    batch["agents"] = TensorDict(x=torch.rand(4, 22, 3, 2), batch_size=[4, 22, 3])
    expected = to_sequences(batch, 6)
    assert expected["agents"].batch_size == (*expected.batch_size, 3)
    for variant in (lazy_stack(batch.clone().unbind(0)), batch.clone().lock_()):
        assert_same(to_sequences(variant, 6), expected)
        assert (variant == batch).all()


def test_a_mask_for_each_agent_is_kept():
    batch = make_rollout(torch.zeros(2, 4)).set("h", torch.rand(2, 4, 5))
    batch[MASK] = torch.ones(2, 4, 3, dtype=torch.bool)
    batch[MASK][:, 2:, 0] = False
    sequences = to_sequences(batch, 3)
    assert sequences[MASK].sum(-1).tolist() == [[3, 3, 2], [2, 0, 0]] * 2
    assert initial_state(sequences, "h").shape == (4, 5)
    assert_same(from_sequences(sequences), batch)


@pytest.mark.parametrize(("key", "width", "found"), [("lidar", 3, "absent"), ("x", 5, r"\[5\]")])
def test_unlike_agents_in_a_lazy_stack_are_refused(key, width, found):
    batch = four_fragments()
    parts = [{"x": torch.rand(4, 22, 3)}, {key: torch.rand(4, 22, width)}]
    batch["agents"] = lazy_stack([TensorDict(part, [4, 22]) for part in parts], 2)
    with pytest.raises(ShapeError, match=rf"\('agents', 'x'\) is \[3\] and {found}.*its own group"):
        to_sequences(batch, 6)


def test_a_done_key_of_ones_own_adds_to_the_episode_ends():
    batch = make_rollout([[0, 1, 0, 0, 0]], keep=())[0]
    batch["life"], batch["depth"] = batch["serial"] == 3, batch["serial"].to(torch.uint16)
    sequences = to_sequences(batch, 3, done_key="life")
    assert serials(sequences) == [[0, 1], [2, 3], [4]]
    assert sequences["depth"].tolist() == [[0, 1, 0], [2, 3, 0], [4, 0, 0]]


def test_strings_travel_with_their_steps():
    batch = make_rollout([[0, 0, 1, 0]])[0]
    batch["note"] = NonTensorStack(*"abcd")
    assert from_sequences(to_sequences(batch, 2)).get("note").tolist() == list("abcd")


@pytest.mark.parametrize("layout", ["env-major", "flat", "time-major", "interleaved"])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_plain_dicts_match_tensordicts(layout, convert):
    def plain(td):
        return {k: convert(v) if isinstance(v, torch.Tensor) else plain(v) for k, v in td.items()}

    batch = LAYOUTS[layout](four_fragments())
    sequences = to_sequences(plain(batch), 6)
    assert type(sequences["collector"]["mask"]) is type(sequences["serial"]) is type(convert(torch.ones(1)))
    torch.testing.assert_close(sequences, plain(to_sequences(batch, 6)))
    torch.testing.assert_close(from_sequences(sequences), plain(batch))


@pytest.mark.parametrize("keys", [{"traj_key": "eps_id"}, {"done_key": "dones"}])
def test_a_dict_with_its_own_names(keys):
    batch = {
        "eps_id": np.repeat(["c", "a", "b"], 50),
        "dones": np.arange(150) % 50 == 49,
        "obs": (np.ones((150, 13), np.float32), {"prev_action": np.ones((150, 1, 6), np.uint16)}),
        "state": np.arange(150.0)[:, None].repeat(64, 1),
    }
    sequences = to_sequences(batch, 20, **keys)
    assert sequences["obs"][1]["prev_action"].shape == (9, 20, 1, 6)
    assert initial_state(sequences, "state")[:, 0].tolist() == [0, 20, 40, 50, 70, 90, 100, 120, 140]
    np.testing.assert_equal(from_sequences(sequences), batch)


@pytest.mark.parametrize(("stored", "expected"), [((1, 8), (3, 8)), ((2, 8), (3, 2, 8)), ((1,), (3, 1))])
def test_initial_state_keeps_only_real_layers(stored, expected):
    batch = make_rollout(torch.zeros(1, 5))[0].set("h", torch.rand(5, *stored))
    assert torch.equal(initial_state(to_sequences(batch, 2), "h"), batch["h"][::2].reshape(expected))


def test_errors_name_the_entries_and_sizes():
    done = torch.zeros(150, 1, dtype=torch.bool)
    batch = {"obs": {"own": torch.zeros(3, 69, 13)}, "h": torch.zeros(9, 64), "next": {"done": done}}
    with pytest.raises(ShapeError, match=r"(?s)\('obs', 'own'\) \[3, 69, 13\].*'h' \[9, 64\].*\[150, 1\]"):
        to_sequences(batch, 20)
    with pytest.raises(ShapeError, match=r"traj_key='eps_id' is not in the batch.*'h' \[9, 64\]"):
        to_sequences(batch, 20, traj_key="eps_id")
    with pytest.raises(ShapeError, match="'step' is of type int"):
        to_sequences({"step": 3, "next": {"done": done}}, 20)
    with pytest.raises(ShapeError, match="Give a tensor or an array"):
        to_sequences({"id": [7, 7, 8]}, 20, traj_key="id")
    with pytest.raises(ShapeError, match=r"batch size \[\]"):
        to_sequences(TensorDict(batch), 20)
    for unmarked in (TensorDict(x=done, batch_size=[150]), {"x": done}, done):
        with pytest.raises(ShapeError, match=r"Nothing tells episodes apart.*\[150, 1\]"):
            to_sequences(unmarked, 20)

    rollout = four_fragments()
    with pytest.raises(ShapeError, match="length=0"):
        to_sequences(rollout, 0)
    with pytest.raises(ShapeError, match="shuffled"):
        to_sequences(rollout[:, torch.arange(21, -1, -1)], 5)
    with pytest.raises(ShapeError, match=r"'source'\) is missing"):
        from_sequences(rollout)
    sequences = to_sequences(rollout, 5)
    for mixed in (sequences[[0, 0]], torch.cat([sequences[:1], to_sequences(rollout[:2], 5)[1:]])):
        with pytest.raises(ShapeError, match="a step twice, or come from several batches"):
            from_sequences(mixed)
    with pytest.raises(ShapeError, match="'h' is missing"):
        initial_state(sequences, "h")
    with pytest.raises(ShapeError, match=r"'observation' \[4, 22, 2\] is not \[sequences"):
        initial_state(rollout, "observation")


class CountCalls(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def test_a_million_steps_take_as_many_operations_as_a_thousand():
    def operations(time):
        step = torch.arange(time)[:, None].expand(time, 10)
        ids = step // 50 * 10 + torch.arange(10)
        batch = TensorDict({IDS: ids, "step_count": step % 50, ("next", "done"): step % 50 == 49}, [time, 10])
        batch = batch.reshape(-1)
        with CountCalls() as counter:
            sequences = to_sequences(batch, 20)
            back = from_sequences(sequences)
        assert sequences.batch_size == (time * 10 // 50 * 3, 20)
        assert_same(back, batch)
        return counter.calls

    assert operations(100_000) == operations(100)


@slow_on_every_version
@pytest.mark.parametrize("layout", ["env-major", "flat", "time-major", "interleaved"])
@pytest.mark.parametrize(("module", "layers"), [(LSTMModule, 1), (LSTMModule, 2), (GRUModule, 1)])
def test_an_unchanged_policy_replays_its_log_probs_on_shuffled_sequences(module, layers, layout):
    def make_env():
        env = GymEnv("CartPole-v1", categorical_action_encoding=True)
        return TransformedEnv(env, Compose(StepCounter(23), InitTracker(), rnn.make_tensordict_primer()))

    torch.manual_seed(0)
    rnn = module(input_size=4, hidden_size=8, num_layers=layers, in_key="observation", out_key="features")
    head = nn.Linear(8, 2)
    nn.init.normal_(head.weight, std=3)
    actor = ProbabilisticActor(
        TensorDictSequential(rnn, TensorDictModule(head, ["features"], ["logits"])),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    env = SerialEnv(3, make_env)
    env.set_seed(0)
    *_, batch = Collector(env, actor, frames_per_batch=90, total_frames=180)  # It starts inside episodes.

    def error(minibatch):
        with set_recurrent_mode(True):
            log_prob = actor.get_dist(minibatch.clone()).log_prob(minibatch["action"])
        return (log_prob - minibatch["action_log_prob"]).abs()

    sequences = to_sequences(LAYOUTS[layout](batch), 7)
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(len(sequences)), sampler=SamplerWithoutReplacement(), batch_size=4
    )
    buffer.extend(sequences)
    errors = torch.cat([error(minibatch)[minibatch[MASK]] for minibatch in buffer])
    assert len(errors) == 90
    assert errors.max() < 1e-5
    assert error(batch.reshape(-1)[torch.randperm(90)]).max() > 0.01  # The policy does use its memory.


def test_flattened_rows_that_meet_by_chance_around_the_end_of_an_episode():
    """Three environments, two steps each. The second ends its episode, and few states make rows match."""
    batch = TensorDict(
        {
            "observation": torch.tensor([0, 1, 0, 0, 0, 1]),
            ("next", "observation"): torch.tensor([1, 0, 2, 0, 1, 0]),
            ("next", "done"): torch.arange(6) == 2,
            IDS: torch.tensor([0, 0, 1, 3, 2, 2]),
            "step": torch.arange(1, 7),
        },
        [6],
    )
    assert to_sequences(batch, 3)["step"].tolist() == [[1, 2, 0], [3, 0, 0], [4, 0, 0], [5, 6, 0]]
