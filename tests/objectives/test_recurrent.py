"""Wrapped losses with recurrent networks, against the same networks run one step at a time."""

import copy
import warnings
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymEnv, InitTracker, SerialEnv
from torchrl.modules import GRUModule, LSTMModule, ProbabilisticActor, QValueModule

from torchrl_shapes import ShapeError, ShapeWarning, check, to_sequences, wrap

from ..versions import since, slow_on_every_version

pytestmark = pytest.mark.filterwarnings(
    "ignore:No target network updater",
    "ignore:SliceSampler returned a short flat batch",  # slices of unequal length are wanted
    "ignore:.*reduction='none' cannot include scalar values",  # only the terms of each row are read
)


def linear(width, source, key, features=8):
    return TensorDictModule(nn.Linear(features, width), [source], [key])


def make(name, module=LSTMModule):
    """A loss, and a batch `[3, 20]` of its policy that starts inside episodes."""
    torch.manual_seed(0)
    memory = module(input_size=4, hidden_size=8, in_key="observation", out_key="features")
    for parameter in memory.parameters():
        nn.init.normal_(parameter)
    if name in ("PPO", "SAC", "IQL"):
        net = TensorDictSequential(memory, linear(2, "features", "logits"))
        policy = ProbabilisticActor(
            net, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
        )
    else:
        head = linear(2, "features", "action_value")
        policy = TensorDictSequential(memory, head, QValueModule("categorical"))
    env = SerialEnv(3, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True, max_episode_steps=7))
    env = env.append_transform(InitTracker()).append_transform(memory.make_tensordict_primer())
    env.set_seed(0)
    *_, batch = Collector(env, policy, frames_per_batch=60, total_frames=120)
    batch["advantage"], batch["value_target"] = torch.randn(2, 3, 20, 1)

    options = {"action_space": "categorical", "reduction": "none"}
    if name == "PPO":
        loss = objectives.ClipPPOLoss(policy, linear(1, "observation", "state_value", 4), reduction="none")
    elif name == "SAC":
        q = linear(2, "observation", "action_value", 4)
        loss = objectives.DiscreteSACLoss(policy, q, num_actions=2, skip_done_states=False, **options)
    elif name == "IQL":
        value = TensorDictSequential(memory, linear(1, "features", "state_value"))
        q = linear(2, "observation", "state_action_value", 4)
        loss = objectives.DiscreteIQLLoss(policy, q, value, **options)
    elif name == "CQL":
        loss = objectives.DiscreteCQLLoss(policy, **options)
    else:
        loss = objectives.DQNLoss(policy, double_dqn=name == "double DQN", **options)
    return loss, batch


def each_step_alone(loss, batch):
    """Plain TorchRL on sequences of one step, each from its stored state, with no state overwritten."""
    data = batch.reshape(-1, 1).clone()
    if isinstance(loss, (objectives.DQNLoss, objectives.DiscreteCQLLoss)):
        q, after = (loss.value_network(x.clone())["action_value"] for x in (data, data["next"]))
        target = data["next", "reward"][..., 0] + 0.99 * after.amax(-1) * ~data["next", "terminated"][..., 0]
        return (q.gather(-1, data["action"].unsqueeze(-1))[..., 0] - target).square().flatten()
    return errors(loss, data).flatten()


def errors(loss, batch):
    """A number for each step that depends on the recurrent network."""
    batch = batch.clone()
    out = loss(batch)
    return (batch["td_error"] if "td_error" in batch else out["loss_objective"]).reshape(batch.shape).detach()


def slices(batch):
    sampler = SliceSampler(slice_len=3, traj_key=("collector", "traj_ids"), strict_length=False)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(60), sampler=sampler, batch_size=30)
    buffer.extend(batch.reshape(-1))
    return buffer.sample()


LAYOUTS = {
    "as collected": lambda batch: batch,
    "flat": lambda batch: batch.reshape(-1),
    "sequences": lambda batch: to_sequences(batch, 4)[[5, 0, 3, 2]],
    "slices": slices,
    "single steps": lambda batch: batch.reshape(-1)[torch.randperm(60)].unsqueeze(-1),
}


@slow_on_every_version
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["PPO", "DQN", "double DQN", "CQL", "SAC", "IQL"])
def test_each_fragment_runs_from_its_stored_state(name, layout):
    loss, batch = make(name, GRUModule if layout == "flat" else LSTMModule)
    batch["expected"] = each_step_alone(loss, batch).detach().reshape(3, 20)
    batch = LAYOUTS[layout](batch)
    assert_close(errors(wrap(loss), batch), batch["expected"], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@since(0, 14, why="a recurrent back end that compiles")
def test_flattened_rows_restart_when_compiled():
    loss, batch = make("PPO", partial(GRUModule, recurrent_backend="scan"))
    flat = batch[:2, 3:9].reshape(-1)
    found = errors(torch.compile(wrap(copy.deepcopy(loss)), backend="eager"), flat)
    assert_close(found, each_step_alone(loss, flat), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_steps_out_of_order_are_refused(name):
    loss, batch = make(name)
    for wrong in batch.transpose(0, 1), batch.transpose(0, 1).reshape(-1):
        with pytest.raises(ShapeError, match=r"time along the last axis.*to_sequences"):
            wrap(loss)(wrong)
    with pytest.raises(ShapeError, match="shuffled"):
        loss(batch.reshape(-1)[torch.randperm(60)])


def test_missing_next_states_are_refused():
    loss, batch = make("double DQN")
    with pytest.raises(ShapeError, match=r"no \('next', 'recurrent_state_c'\).*during collection"):
        wrap(loss)(batch.exclude(("next", "recurrent_state_c")))


def test_burn_in_steps_still_feed_the_state():
    loss, batch = make("PPO")
    batch["recurrent_state_h"][:, 1:] = 0  # so that a restart would show
    batch["collector", "mask"] = (torch.arange(20) >= 3).expand(3, 20)
    expected = errors(loss, batch)[:, 3:]
    assert_close(errors(wrap(loss), batch)[:, 3:], expected)


def after_zeros():
    """A loss, and two sequences `[2, 4]` of two steps and two of padding. The second is trajectory 0's."""
    loss, batch = make("PPO")
    rows = batch[:2, :4].clone()
    rows["is_init"][:], rows["next", "done"][:] = False, False
    rows["collector", "traj_ids"][:] = torch.tensor([[1], [0]])
    rows["observation"][1, 0] = 0
    rows["collector", "mask"] = torch.ones(2, 4, dtype=torch.bool)
    for entry in rows.values(True, True):
        entry[:, 2:] = 0
    return loss, rows


def test_zeros_that_may_be_padding_or_a_burn_in_give_a_warning():
    loss, rows = after_zeros()
    with pytest.warns(ShapeWarning, match="readings") as caught:
        flat = errors(wrap(loss), rows.reshape(-1))
    assert "steps [3] and [4]" in str(caught[-1].message)
    assert "add a StepCounter" in str(caught[-1].message)
    assert not flat[4:6].allclose(errors(loss, rows)[1, :2])  # the reading matters


def test_either_fix_for_such_zeros_settles_them():
    loss, rows = after_zeros()
    burnt_in = rows.reshape(-1)[2:6].clone()
    burnt_in["step_count"] = torch.arange(4).unsqueeze(-1)
    burnt_in["next", "step_count"] = burnt_in["step_count"] + 1
    expected = errors(loss, rows)[:, :2], errors(loss, burnt_in)[2:]
    with warnings.catch_warnings():
        warnings.simplefilter("error", ShapeWarning)
        assert_close((errors(wrap(loss), rows)[:, :2], errors(wrap(loss), burnt_in)[2:]), expected)


def test_check_knows_that_wrap_mends_flat_rows():
    loss, batch = make("PPO")
    assert "log-prob" in [finding.kind for finding in check(batch.reshape(-1), loss).findings]
    assert check(batch.reshape(-1), wrap(loss)).ok
    report = check(batch.reshape(-1)[torch.randperm(60)], loss)
    assert "shuffled recurrent data" in str(report)
