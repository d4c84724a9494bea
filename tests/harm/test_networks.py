"""Networks that mix rows along time get the caller's rows, in the caller's layout."""

import copy

import pytest
import torch
import torchrl.modules
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import Compose, InitTracker, SerialEnv, StepCounter
from torchrl.modules import ProbabilisticActor, set_recurrent_mode
from torchrl.objectives import A2CLoss, ClipPPOLoss
from torchrl.objectives.value import GAE, TD0Estimator, TDLambdaEstimator

from torchrl_shapes import ShapeError, ShapeWarning, to_sequences, wrap

from ..objectives.cases import Case, assert_same, results, unrelated_steps
from ..objectives.test_estimators import rollout
from ..objectives.test_recurrent import each_step_alone, errors, make
from ..versions import since
from .environments import gym

MASK = ("collector", "mask")


class Mixing(nn.Linear):
    def __init__(self, width, mix):
        super().__init__(3, width)
        self.mix = mix

    def forward(self, x):
        return self.mix(super().forward(x))


class BareLSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def critic(net):
    return TensorDictModule(net, ["observation"], ["state_value"])


def gae(network, **options):
    return GAE(gamma=0.9, lmbda=0.8, value_network=network, **options)


MIXERS = {
    "running sum": lambda x: x.cumsum(-2),
    "reads ahead": lambda x: x.flip(-2).cumsum(-2).flip(-2),
    "mean": lambda x: x + x.mean(-2, keepdim=True),
}


@since(0, 13, why="a shifted pass that keeps rows")
@pytest.mark.parametrize("ending", [0, 0.3])
def test_sequences_reach_a_shifted_critic_unjoined(ending):
    batch, network = rollout(3, 6, ending=ending), critic(Mixing(1, MIXERS["running sum"]))
    sequences = to_sequences(batch, 8)
    found = wrap(gae(network, shifted=True))(sequences.clone())
    for row, real in zip(found, sequences[MASK], strict=True):
        expected = gae(network, shifted=True)(row[real].exclude("state_value", "shifted_valid"))
        assert_close(row["advantage"][real], expected["advantage"])


@since(0, 13, why="shifted_budget")
@pytest.mark.parametrize("mix", MIXERS)
@pytest.mark.parametrize("options", [{}, {"shifted": True, "shifted_budget": 9}])
def test_a_critic_that_mixes_gives_plain_torchrls_values(mix, options):
    batch, network = rollout(3, 8, ending=0.3), critic(Mixing(1, MIXERS[mix]))
    expected = gae(network, **options)(batch.clone())
    assert_close(wrap(gae(network, **options))(batch.clone()).to_dict(), expected.to_dict())
    if not options:  # a burn-in
        batch[MASK] = (torch.arange(8) > 1).expand(3, 8)
        assert_close(wrap(gae(network))(batch)["advantage"][:, 2:], expected["advantage"][:, 2:])


@pytest.mark.parametrize("mix", MIXERS)
@pytest.mark.parametrize("shape", [(6,), (2, 6)])
def test_a_loss_leaves_excluded_rows_to_networks_that_mix(mix, shape):
    net = TensorDictModule(Mixing(4, MIXERS[mix]), ["observation"], ["logits"])
    actor = ProbabilisticActor(net, ["logits"], distribution_class=torch.distributions.Categorical)
    loss = A2CLoss(actor, critic(Mixing(1, MIXERS[mix])))
    batch = Case("A2C", shape).batch.set(MASK, torch.tensor([1, 0, 1, 1, 0, 0]).bool().expand(shape))
    found, expected = results(wrap(copy.deepcopy(loss)), batch), results(loss, batch)
    del found["entropy"], expected["entropy"]  # TorchRL's metric counts the excluded rows
    assert_same(found, expected)


class Table(nn.Embedding):
    """A class that we know nothing of."""


@pytest.mark.parametrize("cls", [nn.Embedding, Table])
def test_padding_that_a_network_cannot_run_on(cls):
    batch = rollout(1, 6).exclude("step_count").set("value_target", torch.randn(1, 6, 1))
    batch["observation"], batch["next", "observation"] = torch.tensor(
        [[[0, 1, 2, 3, -1, -1]], [[1, 2, 3, 4, -1, -1]]]
    )
    batch[MASK] = batch["observation"] >= 0
    net = TensorDictModule(cls(5, 4), ["observation"], ["logits"])
    actor = ProbabilisticActor(net, ["logits"], distribution_class=torch.distributions.Categorical)
    network = critic(cls(5, 1))
    expected = gae(network)(batch[:, :4].clone())
    assert_close(wrap(gae(network))(batch)["advantage"][:, :4], expected["advantage"])
    loss = A2CLoss(actor, network)
    assert_same(results(wrap(copy.deepcopy(loss)), batch), results(loss, expected))


@pytest.mark.parametrize("cls", [GAE, TD0Estimator, TDLambdaEstimator])
def test_a_bare_lstm_as_critic(cls):
    batch, options = rollout(3, 5), {"gamma": 0.9} | ({} if cls is TD0Estimator else {"lmbda": 0.8})
    options["value_network"] = critic(BareLSTM(3, 1, batch_first=True))
    expected = cls(**options, deactivate_vmap=True)(batch.clone())
    assert_close(wrap(cls(**options))(batch).to_dict(), expected.to_dict())


@pytest.fixture
def transformer():
    """An actor and a critic over one transformer, and two rows of whole episodes."""
    if not hasattr(torchrl.modules, "TransformerModule"):
        pytest.skip("TorchRL 0.14 has no TransformerModule")
    trunk = torchrl.modules.TransformerModule(
        4, 8, num_heads=2, max_seq_len=16, in_key="observation", out_key="x"
    )
    net = TensorDictSequential(trunk, TensorDictModule(nn.Linear(8, 2), ["x"], ["logits"]))
    actor = ProbabilisticActor(
        net, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    value = TensorDictSequential(trunk, TensorDictModule(nn.Linear(8, 1), ["x"], ["state_value"]))
    env = SerialEnv(2, lambda: gym("CartPole-v1", 5)).append_transform(Compose(InitTracker(), StepCounter()))
    batch = next(iter(Collector(env, actor, frames_per_batch=22)))
    return (
        actor,
        value,
        batch.update(dict(zip(("advantage", "value_target"), torch.randn(2, 2, 11, 1), strict=True))),
    )


def test_a_transformer_as_actor(transformer):
    actor, value, batch = transformer
    loss = wrap(ClipPPOLoss(actor, value))
    for sound in (batch, batch.reshape(-1), to_sequences(batch, 5)):
        assert loss(sound)["kl_approx"].abs() < 1e-5
    flat = batch.reshape(-1)
    with pytest.raises(ShapeError, match="shuffle whole"), pytest.warns(ShapeWarning, match="count jumps"):
        loss(flat[[0, *(torch.randperm(21) + 1)]])
    for cut in (flat[[0, 1, 13, 14]], to_sequences(batch, 3)):
        with pytest.raises(ShapeError, match=r"stores no state.*whole episodes"):
            loss(cut)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(22), sampler=SliceSampler(slice_len=3), batch_size=24
    )
    buffer.extend(flat)
    with pytest.warns(ShapeWarning, match="they are slices"):
        loss(buffer.sample())


@pytest.mark.parametrize("shifted", [False, True])
def test_a_transformer_as_critic(transformer, shifted):
    _, value, batch = transformer
    found = wrap(gae(value, shifted=shifted))(batch.transpose(0, 1).clone()).transpose(0, 1)
    for start, stop in ((0, 5), (5, 10), (10, 11)):
        seen = torch.cat(
            [batch["observation"][:, start:stop], batch["next", "observation"][:, stop - 1 : stop]], 1
        )
        whole = TensorDict(
            observation=seen, is_init=torch.zeros(*seen.shape[:2], 1).bool(), batch_size=seen.shape[:2]
        )
        whole["is_init"][:, 0] = True
        with set_recurrent_mode(True):
            values = value(whole)["state_value"]
        assert_close(found["state_value"][:, start:stop], values[:, :-1])
        assert_close(found["next", "state_value"][:, start:stop], values[:, 1:])


def test_a_recurrent_loss_restarts_after_padding():
    loss, batch = make("PPO")
    batch["expected"] = each_step_alone(loss, batch).detach().reshape(3, 20)
    sequences = to_sequences(batch, 5)
    flat = sequences[torch.arange(len(sequences) - 1, -1, -1)].reshape(-1)
    assert_close(errors(wrap(loss), flat), flat["expected"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bias", [-torch.inf, -1e9])
def test_an_attention_bias_in_the_padding_stays(bias):
    class Attending(nn.Linear):
        def forward(self, x, bias):
            return super().forward(x + (bias.softmax(-2) * x).sum(-2, keepdim=True))

    network, valid = (
        TensorDictModule(Attending(3, 1), ["observation", "bias"], ["state_value"]),
        torch.arange(6) < 4,
    )
    case = Case("A2C", (2, 6))
    batch = case.batch.set(MASK, valid.expand(2, 6)).set(
        "bias", torch.where(valid, 0, bias).expand(2, 6).unsqueeze(-1)
    )
    loss = A2CLoss(case.actor({}), network)
    assert_close(wrap(copy.deepcopy(loss))(batch)["loss_critic"], loss(batch)["loss_critic"])


class Own(nn.Module):
    """Layers inside a class that we know nothing of. It counts its calls."""

    def __init__(self, *layers):
        super().__init__()
        self.layers, self.calls = nn.Sequential(*layers), 0

    def forward(self, x):
        self.calls += 1
        return self.layers(x)


def ppo_over(make):
    torch.manual_seed(1)
    net = TensorDictModule(make(4), ["observation"], ["logits"])
    actor = ProbabilisticActor(net, ["logits"], distribution_class=torch.distributions.Categorical)
    return wrap(ClipPPOLoss(actor, critic(make(1))))


def with_padding(number, features):
    batch = Case("ClipPPO", (12,)).batch.set(MASK, torch.arange(12) < 9)
    batch["observation"][9:, :features] = number
    return batch


UNREAL = [-torch.inf, torch.inf, torch.nan, torch.finfo().min, 1e30]


@pytest.mark.parametrize("number", UNREAL)
def test_a_saturating_layer_hides_nothing_from_the_gradient(number):
    loss = ppo_over(lambda n: Own(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, n)))
    found = results(loss, batch := with_padding(number, 1))
    assert loss.critic_network.module.calls == 1
    assert_same(found, results(loss, batch[:9]))


def with_batch_norm(**options):
    return ppo_over(lambda n: Own(nn.Linear(3, 3), nn.BatchNorm1d(3, **options), nn.Linear(3, n)))


def test_batch_norm_runs_once_and_sees_zeros_for_nan():
    losses = with_batch_norm(), with_batch_norm()
    assert_same(results(losses[0], with_padding(torch.nan, 3)), results(losses[1], with_padding(0, 3)))
    assert losses[0].critic_network.module.layers[1].num_batches_tracked == 1


@pytest.mark.parametrize("number", [-torch.inf, torch.inf, torch.finfo().min, 1e30, -1e9])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.01}, {"track_running_stats": False}])
@unrelated_steps
def test_padding_that_would_swamp_batch_norm_is_refused(number, options):
    loss, batch = with_batch_norm(**options), with_padding(number, 1)
    before = copy.deepcopy(loss.actor_network.state_dict())
    with pytest.raises(ShapeError, match=r"observation is infinite or huge in excluded rows.*Store 0"):
        loss(batch)
    assert_close(loss.actor_network.state_dict(), before)
    with pytest.raises(ShapeError, match="infinite or huge"):
        wrap(gae(loss.critic_network))(batch)
    batch["observation"][9:] = 0
    assert all(x.isfinite().all() for x in results(loss, batch).values())


@pytest.mark.parametrize("hidden", [-torch.inf, -1e9])
@since(0, 14, why="a loss mask in plain TorchRL")
def test_an_attention_bias_beside_batch_norm_gives_plain_torchrls_numbers(hidden):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.last = nn.BatchNorm1d(3), nn.Linear(3, 1)

        def forward(self, x, bias):
            x = self.norm(x)
            return self.last(x + (bias.softmax(0) * x).sum(0))

    batch = with_padding(0, 3).set("bias", torch.where(torch.arange(12) < 9, 0, hidden).unsqueeze(-1))
    loss = ClipPPOLoss(
        Case("ClipPPO").actor({}), TensorDictModule(Attending(), ["observation", "bias"], ["state_value"])
    )
    found, expected = results(wrap(copy.deepcopy(loss)), batch), results(loss, batch)
    assert_same(*({key: x for key, x in side.items() if "critic" in key} for side in (found, expected)))


@pytest.mark.parametrize("pooled_only", [False, True])
def test_a_network_that_finds_its_padding_with_isinf(pooled_only):
    class Pooling(nn.Linear):
        def forward(self, x):
            is_real = ~x.isinf().any(-1, keepdim=True)
            pooled = torch.where(is_real, x, 0).sum(0) / is_real.sum()
            return super().forward((torch.where(is_real, x, 0) if pooled_only else x) + pooled)

    loss, batch = ppo_over(lambda n: Pooling(3, n)), with_padding(-torch.inf, 2)
    assert_same(results(loss, batch), results(loss, batch[:9].exclude(MASK)))


def test_hooks_that_the_caller_set_on_saved_tensors_still_run():
    loss, batch, packed = (
        ppo_over(lambda n: Own(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, n))),
        with_padding(-torch.inf, 1),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: packed.append(x.shape) or x.detach(), lambda x: x
    ):
        found = results(loss, batch)
    assert (12, 5) in packed
    assert_same(found, results(loss, batch[:9]))


def test_an_input_that_is_overwritten_before_backward_is_still_an_error():
    loss, batch = ppo_over(lambda n: Own(nn.Linear(3, n))), with_padding(0, 3)
    out = loss(batch)
    batch["observation"].add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        out["loss_critic"].backward()


class Direction(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True)


class Counting(nn.Dropout):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def test_a_run_that_the_padding_spoils_leaves_no_trace():
    losses = [
        ppo_over(lambda n: Own(Direction(), nn.Linear(3, 3), Counting(), nn.Linear(3, n))) for _ in range(2)
    ]
    zeros, found = with_padding(0, 3), []
    for loss, batch in zip(
        losses,
        (zeros, zeros.copy().set("observation", zeros["observation"] + ~zeros[MASK][:, None])),
        strict=True,
    ):
        torch.manual_seed(0)
        found.append(results(loss, batch))
    assert_same(*found)
    assert losses[0].critic_network.module.layers[2].calls == 1


def test_a_second_run_does_not_hide_nan_in_a_valid_row():
    """Copies of a valid row would give a number, in which that row counts four times."""
    loss = ppo_over(lambda n: Own(Direction(), Mixing(n, MIXERS["mean"])))
    loss.entropy_bonus = False  # TorchRL would sample from the NaN, and raise
    out = loss(with_padding(0, 3))
    assert out["loss_critic"].isnan() and out["loss_objective"].isnan()


def test_attention_between_padded_steps_that_all_see_nothing():
    class Attending(nn.Linear):
        def forward(self, x, bias):
            return super().forward((x @ x.mT + bias).softmax(-1) @ x)

    valid, case = torch.arange(6) < 4, Case("A2C", (2, 6))
    bias = torch.where(valid & valid.unsqueeze(-1), torch.rand(2, 6, 6), -torch.inf)
    loss = ClipPPOLoss(
        case.actor({}), TensorDictModule(Attending(3, 1), ["observation", "bias"], ["state_value"])
    )
    expected = results(loss, case.batch[:, :4].set("bias", bias[:, :4, :4]))
    found = results(wrap(loss), case.batch.update({MASK: valid.expand(2, 6), "bias": bias}))
    assert_same(*({key: x for key, x in side.items() if "critic" in key} for side in (found, expected)))


@pytest.mark.parametrize("change", ["norm", "forward"])
def test_known_layers_that_mix_along_time(change):
    net = nn.Sequential(nn.LayerNorm([8, 3] if change == "norm" else 3), nn.Linear(3, 1))
    if change == "forward":
        net.forward = lambda x: net[1](x - x.mean(-2, keepdim=True))
    batch = rollout(3, 8)
    assert_close(wrap(gae(critic(net)))(batch.clone()).to_dict(), gae(critic(net))(batch).to_dict())


@pytest.mark.parametrize("number", [*UNREAL, 0.0])
@pytest.mark.parametrize("shifted", [False, True])
def test_a_differentiable_estimator_over_a_users_critic(number, shifted):
    network, batch = critic(Own(Direction(), nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))), rollout(2, 6)
    estimator, found = wrap(gae(network, differentiable=True, shifted=shifted)), []
    padded = batch.clone().set(MASK, (torch.arange(6) < 4).expand(2, 6))
    for key in "observation", ("next", "observation"):
        padded[key][:, 4:] = number
    for data in padded, batch[:, :4].clone():
        data["observation"].requires_grad_()
        advantage = estimator(data)["advantage"]
        found.append([advantage[:, :4], torch.autograd.grad(advantage.sum(), data["observation"])[0][:, :4]])
    assert_close(*found)


@pytest.mark.parametrize("hidden", [-torch.inf, -1e9, torch.inf, 1e9])
def test_a_bias_of_either_sign_still_hides_dead_agents(hidden):
    class Pooling(nn.Linear):
        def forward(self, x, bias):
            weights = (bias if hidden < 0 else -bias).softmax(-1).unsqueeze(-1)
            return super().forward(x + (weights * x).sum(-2, keepdim=True))

    case, alive = Case("ClipPPO", (5,), (3,)), torch.arange(3).expand(5, 3) < 2
    network = TensorDictModule(Pooling(3, 1), ["observation", "bias"], ["state_value"])
    loss, batch = ClipPPOLoss(case.actor({}), network), case.batch.set("bias", torch.rand(5, 3))
    expected = loss(batch.apply(lambda x: x[:, :2]))["loss_critic"]
    batch.update({"bias": batch["bias"].masked_fill(~alive, hidden), MASK: alive})
    assert_close(wrap(loss)(batch)["loss_critic"], expected)
