"""Batches and critics on which an estimator can easily go wrong in silence, and the fixes that we advise."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, SerialEnv, StepCounter
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss, ValueEstimators
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

from torchrl_shapes import ShapeError, ShapeWarning, check, to_sequences, wrap
from torchrl_shapes._versions import MultiAgentGAE
from torchrl_shapes.demo import COLLECTOR_OPTIONS

from ..episodes import IDS, MASK
from ..versions import since, slow_on_every_version
from .cases import Case
from .test_estimators import assert_estimates, by_definition, make, networks, rollout

LOOKING_AHEAD = [GAE, TD1Estimator, TDLambdaEstimator]


class Walk(gymnasium.Env):
    """Ends after `length` steps."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, length):
        self.length, self.rng = length, np.random.default_rng(length)

    def reset(self, seed=None, options=None):
        self.left = self.length
        return self.rng.normal(size=3).astype("float32"), {}

    def step(self, action):
        self.left -= 1
        return self.rng.normal(size=3).astype("float32"), self.rng.normal(), self.left <= 0, False, {}


def walks(lengths):
    makers = [lambda n=n: GymWrapper(Walk(n), categorical_action_encoding=True) for n in lengths]
    return SerialEnv(len(makers), makers)


def actor():
    torch.manual_seed(0)
    net = TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"])
    return ProbabilisticActor(
        net, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )


@torch.no_grad()
def to_the_end(lengths):
    """A rollout that lasts until every environment is done, and which of its steps are real."""
    batch = walks(lengths).rollout(99, actor(), break_when_any_done=False, break_when_all_done=True)
    return batch, torch.arange(max(lengths)) < torch.tensor(lengths).unsqueeze(-1)


def collected(frames=40):
    env = walks([5, 7]).append_transform(StepCounter())
    return next(iter(Collector(env, actor(), frames_per_batch=frames, **COLLECTOR_OPTIONS)))


@pytest.mark.parametrize("cls", [*LOOKING_AHEAD, TD0Estimator])
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.reshape(-1)], ids=["rows", "flat"])
def test_the_repeats_of_a_rollout_are_padding(cls, layout):
    batch, real = to_the_end(range(1, 17))
    found = wrap(make(cls))(layout(batch.clone())).reshape(16, 16)
    assert found[MASK].equal(real)
    assert_estimates(found[real], by_definition(cls, batch)[real])
    assert not found["advantage"][~real].any()
    assert to_sequences(layout(batch), 4)[MASK].sum() == 136


def test_the_loss_that_follows_leaves_the_repeats_out():
    batch, real = to_the_end(range(1, 17))
    loss = ClipPPOLoss(actor(), networks()[1])
    assert "repeat" in str(check(batch, wrap(copy.deepcopy(loss))))
    batch = wrap(make(GAE))(batch)
    expected, steps = loss(batch[real].exclude(MASK)), batch.reshape(-1)[torch.randperm(256)]
    found = wrap(loss)(steps)
    for key in "loss_objective", "loss_critic", "loss_entropy":
        assert_close(found[key], expected[key])


def test_real_episodes_of_one_step_count():
    batch = walks([1, 1, 3]).rollout(6, actor(), break_when_any_done=False).detach()
    assert wrap(make(GAE))(batch).get(MASK, None) is None
    assert to_sequences(batch, 4)[MASK].sum() == 18


def test_copies_that_may_be_episodes_count_and_warn():
    batch, real = to_the_end([1, 4])
    with pytest.warns(ShapeWarning, match=r"exact copies.*set \('collector', 'mask'\)"):
        assert wrap(make(GAE))(batch.clone()).get(MASK, None) is None
    assert not wrap(make(GAE))(batch.set(MASK, real))["advantage"][~real].any()


def dialogue(real):
    """Six tokens with a final reward of 5, and values of 0.1."""
    last, value = (torch.arange(6) == 5).view(1, 6, 1), torch.full((1, 6, 1), 0.1)
    after = {"done": last, "terminated": last, "reward": 5.0 * last, "state_value": value}
    entries = {"state_value": value, "next": after, MASK: torch.tensor([real]).bool()}
    return TensorDict(entries, [1, 6], names=[None, "time"])


def first_advantage(batch, at=0, **options):
    return wrap(GAE(gamma=1, lmbda=1, value_network=None), **options)(batch)["advantage"][0, at].item()


def test_a_gap_inside_an_episode_is_refused():
    batch = dialogue([1, 1, 0, 0, 1, 1])
    with pytest.raises(ShapeError, match=r"(?s)inside an episode.*turn_key.*find_order=False"):
        first_advantage(batch)
    assert first_advantage(batch.clone(), find_order=False) == pytest.approx(0)
    assert first_advantage(batch.rename_key_(MASK, "own_token")) == pytest.approx(4.9)


def test_padding_at_either_end_is_no_gap():
    assert first_advantage(dialogue([0, 0, 1, 1, 1, 1]), at=2) == pytest.approx(4.9)
    assert first_advantage(dialogue([0, 1, 1, 1, 0, 0]), at=1) == pytest.approx(0)


@since(0, 14, why="loss_mask_key")
def test_a_gap_in_a_losss_own_mask_is_refused():
    batch = collected().set("used", (torch.arange(20) % 5 != 2).expand(2, 20))
    loss = wrap(ClipPPOLoss(actor(), networks()[1]))
    loss.loss_mask_key = "used"
    with pytest.raises(ShapeError, match="turn_key"):
        loss(batch)


@pytest.mark.parametrize("cls", LOOKING_AHEAD)
@pytest.mark.parametrize("named_by", ["the collector", "time_dim"])
def test_cleared_flags_have_two_readings(cls, named_by):
    batch, options = collected(), {"time_dim": 1} if named_by == "time_dim" else {}
    batch.names = None if options else batch.names
    for name in "done", "terminated", "truncated":
        batch["next", name] = torch.zeros_like(batch["next", name])
    with pytest.warns(ShapeWarning, match="id changes.*we cut.*find_order=False") as caught:
        cut = wrap(make(cls, **options))(batch.clone())
    expected = make(cls)(batch.clone())
    assert len(caught) == 1 and not cut["advantage"].allclose(expected["advantage"])
    assert_estimates(wrap(make(cls, **options), find_order=False)(batch), expected)


@pytest.mark.parametrize("cls", LOOKING_AHEAD)
def test_every_other_step_with_next_patched_to_match(cls):
    env = walks([50]).append_transform(StepCounter())
    whole = next(iter(Collector(env, actor(), frames_per_batch=20, **COLLECTOR_OPTIONS)))[0]
    batch = whole[::2].clone().set("next", whole["next"][1::2].clone())
    for count in batch["next", "step_count"], whole["next", "step_count"][::2]:
        batch["next", "step_count"] = count
        assert_estimates(wrap(make(cls))(batch.clone()), make(cls)(batch.clone()))


def called_state(batch):
    for steps in batch, batch["next"]:
        steps.rename_key_("observation", "state")
    return batch, TensorDictModule(networks()[1][0].module, ["state"], ["state_value"])


def test_an_id_that_changes_while_count_and_state_go_on():
    batch, critic = called_state(rollout(1, 12, ending=0)[0].set(IDS, torch.arange(12) // 6))
    expected = make(GAE, value_network=critic)(batch.clone())
    assert_estimates(wrap(make(GAE, value_network=critic))(batch), expected)


@pytest.mark.parametrize("name", ["state", "board"])
def test_time_major_steps_with_nothing_but_the_critics_entry(name):
    rows = rollout(4, 16).exclude("collector", "step_count")
    batch, expected = rows.transpose(0, 1).clone(), by_definition(GAE, rows).transpose(0, 1)
    for steps in batch, batch["next"]:
        steps.rename_key_("observation", name)
    gae = wrap(make(GAE, value_network=TensorDictModule(networks()[1][0].module, [name], ["state_value"])))
    with pytest.raises(ShapeError, match="time_dim=0"):
        gae(batch)
    assert_estimates(gae(batch, time_dim=0), expected)


def test_a_minibatch_of_a_large_buffer_is_refused_unless_no_successor_is_needed():
    torch.manual_seed(0)
    batch = rollout(20, 1000, ending=0.01).reshape(-1)[torch.randperm(20000)[:64]]
    with pytest.raises(ShapeError, match="minibatch of a buffer"):
        wrap(make(GAE))(batch)
    for estimator in GAE(gamma=0.9, lmbda=0.0, value_network=networks()[1]), make(TD0Estimator):
        assert_estimates(wrap(copy.deepcopy(estimator))(batch.clone()), estimator(batch.clone()))


def test_a_missing_next_entry_is_not_left_to_a_default():
    def value(observation, goal=None):
        return observation[..., :1] + (0 if goal is None else goal)

    batch = rollout().set("goal", torch.full((4, 22, 1), 10.0))
    critic = TensorDictModule(value, ["observation", "goal"], ["state_value"])
    with pytest.raises(ShapeError, match=r"(?s)\('next', 'goal'\).*shifted=True"):
        wrap(make(GAE, value_network=critic))(batch)
    shifted = wrap(make(GAE, value_network=critic, shifted=True))(batch.clone())
    assert_estimates(shifted, make(GAE, value_network=critic)(batch.set(("next", "goal"), batch["goal"])))


@since(0, 13, why="MultiAgentGAE")
@pytest.mark.parametrize(("shape", "agent_dim"), [((3, 6, 3, 2), -2), ((3, 6, 2), -1)])
def test_multi_agent_gae_with_other_shapes_of_values(shape, agent_dim):
    flags = torch.zeros(shape, dtype=torch.bool)
    value, reward = torch.randn(2, *shape)
    after = {"state_value": value, "reward": reward, "done": flags, "terminated": flags}
    batch = TensorDict({"state_value": torch.randn(shape), "next": after}, [3, 6], names=[None, "time"])
    gae = MultiAgentGAE(gamma=0.9, lmbda=0.8, value_network=None, average_gae=True, agent_dim=agent_dim)
    assert_estimates(wrap(copy.deepcopy(gae))(batch.clone()), gae(batch))


@since(0, 13, why="MultiAgentGAE")
@pytest.mark.parametrize("names", [None, [None, "time"]])
def test_multi_agent_gae_does_not_take_time_for_the_agents(names):
    batch = rollout(3, 6)
    batch.names = names
    found = wrap(make(MultiAgentGAE, average_gae=True))(batch.clone())["advantage"].view(3, 6, 1)
    expected = by_definition(GAE, batch)["advantage"]
    assert_close(found, (expected - expected.mean()) / expected.std(), atol=0.08, rtol=0.04)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("find_order", [False, True])
def test_a_critic_that_works_in_place_leaves_the_batch_alone(shifted, find_order):
    critic = TensorDictModule(nn.Sequential(nn.ReLU(True), nn.Linear(3, 1)), ["observation"], ["state_value"])
    before, batch = (batch := rollout()).clone(), batch
    wrap(make(GAE, value_network=critic, shifted=shifted), find_order=find_order)(batch)
    assert all(batch[key].equal(before[key]) for key in ("observation", ("next", "observation")))


def test_bfloat16_observations_under_autocast():
    batch = rollout()
    for steps in batch, batch["next"]:
        steps["observation"] = steps["observation"].bfloat16()
    with torch.autocast("cpu"):
        found, expected = wrap(make(GAE))(batch.clone()), make(GAE)(batch)
    assert_close(found["advantage"], expected["advantage"], atol=0.03, rtol=0.03)


@pytest.mark.parametrize("find_order", [False, True])
def test_a_functional_gradient(find_order):
    batch = rollout().refine_names(None, "time").set(("next", "state_value"), torch.randn(4, 22, 1))

    def gradient(gae):
        def total(value):
            return gae(batch.copy().set("state_value", value))["advantage"].square().sum()

        return torch.func.grad(total)(torch.ones(4, 22, 1))

    gae = make(GAE, value_network=None, differentiable=True, vectorized=False)
    assert_close(gradient(wrap(copy.deepcopy(gae), find_order=find_order)), gradient(gae))


@pytest.mark.parametrize("is_made_later", [False, True])
def test_a_loss_passes_find_order_to_its_own_estimator(is_made_later):
    batch, plain = collected().reshape(-1)[torch.randperm(40)], ClipPPOLoss(actor(), networks()[1])
    with pytest.raises(ShapeError, match="shuffled"):
        wrap(copy.deepcopy(plain))(batch)
    loss = wrap(copy.deepcopy(plain), find_order=False)
    for each in (loss, plain) if is_made_later else ():
        each.make_value_estimator(ValueEstimators.TDLambda)
    assert_close(loss(batch.clone())["loss_critic"], plain(batch)["loss_critic"])


@slow_on_every_version
@pytest.mark.parametrize("cls", [*LOOKING_AHEAD, TD0Estimator])
@pytest.mark.parametrize("has_critic", [False, True])
def test_steps_as_stored_compile_as_one_graph(cls, has_critic):
    batch = make(GAE)(rollout()).exclude("advantage", "value_target")
    batch[MASK] = (torch.arange(22) < 20).expand(4, 22)
    estimator = wrap(make(cls, **{} if has_critic else {"value_network": None}), find_order=False)
    torch.compiler.reset()
    compiled = torch.compile(estimator, fullgraph=True, backend="aot_eager")
    assert_estimates(compiled(batch.clone())[:, :20], by_definition(cls, batch[:, :20]))


@slow_on_every_version
@pytest.mark.parametrize("agents", [(), (3,)])
def test_a_padded_loss_that_estimates_compiles_as_one_graph(agents):
    case = Case("ClipPPO", (2, 4), agents, nested=bool(agents))
    batch = case.batch.exclude(case.key("advantage"), case.key("value_target"))
    batch[MASK] = (torch.arange(4) < 3).expand(2, 4)
    loss = wrap(case.loss(), find_order=False)
    expected = loss(batch.clone())  # which makes the estimator
    assert_close(dict(torch.compile(loss, fullgraph=True, backend="aot_eager")(batch)), dict(expected))
