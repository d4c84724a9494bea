"""What a user's `forward` may do with its batch and its policy, and still get the unwrapped numbers."""

from math import nan

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution, kl_divergence
from torch.testing import assert_close
from torchrl.envs import ExplorationType, GymEnv, InitTracker, SerialEnv, StepCounter, set_exploration_type
from torchrl.modules import GRUModule, ProbabilisticActor, QValueModule, set_recurrent_mode

from torchrl_shapes import LossSpec, ShapeWarning, check, valid_mean, wrap

from .cases import Case
from .test_layouts import spoil

MASK = ("collector", "mask")


class Own(nn.Module):
    def __init__(self, function, **networks):
        super().__init__()
        self.function = function
        for name, network in networks.items():
            self.add_module(name, network)

    def forward(self, batch):
        return self.function(self, batch)


def with_gradients(loss, batch):
    value = loss(batch.copy())
    return value, *torch.autograd.grad(value, list(loss.parameters()), materialize_grads=True)


def likelihood(loss, batch):
    return valid_mean(-loss.policy.get_dist(batch).log_prob(batch["action"]), batch)


def q_squared(loss, batch):
    return valid_mean(loss.q(batch)["action_value"].gather(-1, batch["action"].unsqueeze(-1)).square(), batch)


@pytest.mark.parametrize("function", [likelihood, q_squared])
@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.transpose(0, 1),
        lambda x: x[torch.tensor([2, 0, 3, 1])],
        lambda x: x.reshape(-1),
        lambda x: x.clone(),
        lambda x: torch.cat([x, x], 1),
        lambda x: x.select("observation", "action", "action_mask"),
    ],
)
def test_rows_may_be_moved(move, function):
    case, valid = Case("DQN", (4, 4)), torch.arange(4) < torch.tensor([[4], [1], [2], [3]])
    pick = QValueModule("categorical", action_mask_key="action_mask")
    if function is likelihood:
        networks, spec = {"policy": case.actor({})}, LossSpec(policy="policy")
    else:
        networks, spec = (
            {"q": TensorDictSequential(case.net(4, "action_value", {}), pick)},
            LossSpec(q_networks="q"),
        )
    expected = with_gradients(Own(function, **networks), case.batch[valid])
    loss = wrap(Own(lambda loss, batch: function(loss, move(batch)), **networks), spec)
    assert_close(with_gradients(loss, spoil(case.batch, valid, nan, -1).set(MASK, valid)), expected)


def test_valid_mean_on_the_next_steps_or_a_group():
    case, valid = Case("DQN", (4,), (4,), nested=True), torch.arange(4) < 3
    critic = TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"])

    def function(loss, batch):
        groups = batch["agents"], batch["next", "agents"]
        values = [loss.critic(group)["state_value"] for group in groups]
        assert values[0].shape == (len(batch), 4, 1)
        return valid_mean(values[0], groups[0]) + valid_mean(values[1].square(), batch["next"])

    expected = with_gradients(Own(function, critic=critic), case.batch[:3])
    spec = LossSpec(value_networks="critic", scalars=[("next", "agents", "reward")])
    batch = spoil(case.batch, valid, nan, -1).set(MASK, valid)
    assert_close(with_gradients(wrap(Own(function, critic=critic), spec), batch), expected)


def test_valid_mean_warns_of_a_copy_that_lost_the_mask():
    batch = TensorDict({"x": torch.arange(4.0), MASK: torch.arange(4) < 2}, [4])
    loss = wrap(Own(lambda _, batch: valid_mean(batch["x"], batch.select("x").clone())), LossSpec())
    assert loss(batch.exclude(MASK)) == 1.5
    with pytest.warns(ShapeWarning, match=r"pass the batch that they came from.*all True"):
        assert loss(batch) == 1.5
    loss.function = lambda _, batch: valid_mean(batch["x"], batch)
    assert loss(batch) == 0.5
    loss.function = lambda _, batch: valid_mean(batch["x"], batch.clone().set(MASK, torch.ones(4).bool()))
    assert loss(batch) == 1.5


def joined(loss, batch):
    return likelihood(loss, torch.cat([batch, loss.demos]))


def burnt_in(loss, batch):
    return likelihood(loss, batch.set(MASK, batch[MASK] & (torch.arange(4) > 0)))


def looking_ahead(loss, batch):
    dist = loss.policy.get_dist(batch)
    return valid_mean((dist.log_prob(batch["action"]) + dist.entropy())[:, 1:], batch[:, :-1])


def scoring_another_action(loss, batch):
    return valid_mean(loss.policy.get_dist(batch).log_prob((batch["action"] + 1) % 4).exp(), batch)


@pytest.mark.parametrize("function", [joined, burnt_in, looking_ahead, scoring_another_action])
def test_real_rows_that_are_excluded_keep_their_numbers(function):
    case = Case("DQN", (4, 4))
    batch, loss = (
        case.batch.set(MASK, (torch.arange(4) < 3).expand(4, 4)),
        Own(function, policy=case.actor({})),
    )
    loss.demos = batch.clone()
    expected = with_gradients(loss, batch)
    assert_close(with_gradients(wrap(loss, LossSpec(policy="policy")), batch), expected)


@pytest.mark.parametrize(
    "output",
    [
        lambda loss, x: loss.critic(x["next"].clone())["state_value"],
        lambda loss, x: loss.critic(x.reshape(-1)["next"])["state_value"].reshape(*x.shape, 1),
        lambda loss, x: loss.policy(x.copy())["logits"][..., :1],
        lambda loss, x: loss.policy.get_dist(x).entropy().unsqueeze(-1),
    ],
)
def test_a_division_by_padding_reaches_no_gradient(output):
    case, valid = Case("DQN", (2, 3)), torch.arange(3) < torch.tensor([[3], [1]])
    loss = Own(
        lambda loss, x: valid_mean(output(loss, x) / x["p"], x),
        policy=case.actor({}),
        critic=case.net(1, "state_value", {}),
    )
    batch = case.batch.update({"p": valid.unsqueeze(-1) / 2, MASK: valid})
    expected = with_gradients(loss, batch[valid])
    assert_close(
        with_gradients(wrap(loss, LossSpec(policy="policy", value_networks="critic")), batch), expected
    )


def test_a_squashed_sample_still_finds_its_cache():
    def squashed(loc):
        return TransformedDistribution(Normal(loc, 0.1), TanhTransform(cache_size=1))

    def function(loss, batch):
        torch.manual_seed(0)
        dist = loss.policy.get_dist(batch)
        return valid_mean(dist.log_prob(dist.rsample()).sum(-1), batch)

    net = TensorDictModule(nn.Linear(1, 2), ["x"], ["loc"])
    loss = Own(function, policy=ProbabilisticActor(net, ["loc"], distribution_class=squashed))
    batch = TensorDict(
        {"x": torch.full((4, 1), 99.0), "action": torch.zeros(4, 2), MASK: torch.arange(4) < 3}, [4]
    )
    expected = with_gradients(loss, batch)
    assert_close(with_gradients(wrap(loss, LossSpec(policy="policy")), batch), expected)


@pytest.mark.parametrize("pick", [lambda x: x["agents"].reshape(-1), lambda x: x["agents"][..., 0]])
def test_some_rows_of_a_group_and_a_central_critic(pick):
    def function(loss, batch):
        group, team = pick(batch), loss.critic(batch)["state_value"] - batch["target"]
        return valid_mean(loss.local(group)["state_value"], group) + valid_mean(team.square(), batch)

    batch = Case("DQN", (3,), (3,), nested=True).batch.update(
        {"state": torch.randn(3, 2), "target": torch.randn(3, 1)}
    )
    loss = Own(
        function,
        policy=Case("DQN", (3,), (3,), nested=True).actor({}),
        critic=TensorDictModule(nn.Linear(2, 1), ["state"], ["state_value"]),
        local=TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"]),
    )
    expected = with_gradients(loss, batch)
    wrap(loss, LossSpec(policy="policy", action=("agents", "action"), value_networks=["critic", "local"]))
    assert_close(with_gradients(loss, batch), expected)


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_memory_restarts_only_when_it_reads_sequences(is_recurrent):
    def function(loss, batch):
        with set_recurrent_mode(is_recurrent):
            return valid_mean(loss.critic(batch)["state_value"], batch)

    memory = GRUModule(4, 3, in_key="observation", out_key="h")
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1")).append_transform(InitTracker())
    env = env.append_transform(StepCounter()).append_transform(memory.make_tensordict_primer())
    with torch.no_grad():
        rows = env.rollout(6, lambda x: env.rand_action(memory(x)), trust_policy=True)[:, 2:].exclude("h")
    loss = Own(
        function,
        critic=TensorDictSequential(memory, TensorDictModule(nn.Linear(3, 1), ["h"], ["state_value"])),
    )
    expected = with_gradients(loss, rows)
    assert_close(with_gradients(wrap(loss, LossSpec(value_networks="critic")), rows.reshape(-1)), expected)


@pytest.mark.parametrize("event", [(), (1,), (3,), (6,)])
def test_a_plain_normal_keeps_its_components(event):
    def parameters(x):
        return x[:, 0].reshape(-1, *event), x[:, 1].exp().reshape(-1, *event)

    def function(loss, batch):
        dist = loss.policy.get_dist(batch)
        log_ratio = dist.log_prob(batch["action"]) - batch["action_log_prob"]
        terms = log_ratio.exp() + dist.entropy() + kl_divergence(dist, Normal(0, 1)) + dist.scale
        assert terms.shape[1:] == event
        return valid_mean(terms.sum(-1) if event else terms, batch)

    width = sum(event) or 1
    net = TensorDictModule(nn.Sequential(nn.Linear(3, 2 * width), nn.Unflatten(-1, (2, width))), ["x"], ["h"])
    policy = ProbabilisticActor(
        TensorDictSequential(net, TensorDictModule(parameters, ["h"], ["loc", "scale"])),
        ["loc", "scale"],
        distribution_class=Normal,
        return_log_prob=True,
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = policy(TensorDict(x=torch.randn(6, 3), batch_size=[6])).select(
            "x", "action", "action_log_prob"
        )
    valid = torch.arange(6) < 4
    loss = wrap(Own(function, policy=policy), LossSpec(policy="policy", log_probs=["action_log_prob"]))
    found = with_gradients(loss, spoil(batch, valid, nan, 0).set(MASK, valid))
    assert_close(found, with_gradients(Own(function, policy=policy), batch[:4]))
    assert check(batch, loss).ok
    assert not check(batch.set("action_log_prob", batch["action_log_prob"] - 1), loss).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_flags_keep_their_dtype(dtype):
    loss = wrap(Own(lambda _, batch: batch["next", "done"]), LossSpec(scalars=[("next", "done")]))
    assert_close(
        loss(TensorDict({("next", "done"): torch.ones(3, dtype=dtype)}, [3])), torch.ones(3, 1).to(dtype)
    )
