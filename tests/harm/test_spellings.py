"""What TorchRL takes, we take."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torchrl.modules
import torchrl.objectives
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential, WrapModule
from torch import distributions
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor
from torchrl.objectives.value import GAE, TD1Estimator, TDLambdaEstimator, VTrace

import torchrl_shapes
from torchrl_shapes import wrap

from ..objectives.cases import Case, assert_same, results, unrelated_steps
from ..objectives.test_estimators import by_definition, make, rollout
from ..objectives.test_layouts import contract_case
from ..objectives.test_policies import collect, layer
from ..objectives.test_unusual_networks import assert_unchanged_by_wrap
from ..versions import since

MASK = ("collector", "mask")
HEADS = {"a": distributions.Categorical, "b": partial(distributions.Categorical, validate_args=False)}


def composite(cls):
    net = TensorDictSequential(*(layer(3, ("params", name, "logits")) for name in "ab"))
    return ProbabilisticActor(net, ["params"], ["a", "b"], distribution_class=cls, return_log_prob=True)


@pytest.mark.parametrize("loss", [torchrl.objectives.ClipPPOLoss, torchrl.objectives.KLPENPPOLoss])
@pytest.mark.parametrize(
    "cls",
    [
        partial(CompositeDistribution, distribution_map=HEADS),
        lambda params: CompositeDistribution(params, HEADS),
    ],
    ids=["partial", "function"],
)
def test_a_composite_from_a_callable(cls, loss):
    policy = composite(cls)
    assert_unchanged_by_wrap(loss(policy, layer(1, "state_value")), collect(policy))


def test_a_partial_of_torchrls_masked_class_is_aligned():
    case, batch = contract_case()
    loss = case.loss()
    loss.actor_network[-1].distribution_class = partial(
        torchrl.modules.MaskedCategorical, padding_side="left"
    )
    assert_same(results(wrap(loss), batch), results(case.loss(), case.batch))


def test_a_mixture_over_single_numbers():
    def mixture(logits, loc):
        return distributions.MixtureSameFamily(
            distributions.Categorical(logits=logits), distributions.Normal(loc, 1)
        )

    net = TensorDictSequential(layer(4, "logits"), layer(4, "loc"))
    policy = ProbabilisticActor(net, ["logits", "loc"], distribution_class=mixture, return_log_prob=True)
    assert_unchanged_by_wrap(torchrl.objectives.ClipPPOLoss(policy, layer(1, "state_value")), collect(policy))


def test_vtrace_with_a_list_of_log_probs():
    policy = composite(partial(CompositeDistribution, distribution_map=HEADS))
    with torch.no_grad():
        batch = policy(rollout())
    options = {"gamma": 0.9, "value_network": layer(1, "state_value")}
    estimator = wrap(VTrace(actor_network=policy, **options))
    estimator.set_keys(sample_log_prob=["a_log_prob", "b_log_prob"])
    assert {"a_log_prob", "b_log_prob"} <= set(estimator.in_keys)
    # On policy, V-trace's target is TD(1)'s.
    assert_close(estimator(batch.clone())["value_target"], TD1Estimator(**options)(batch)["value_target"])


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.reshape(-1)], ids=["rows", "flat"])
def test_flags_nested_under_their_usual_names(layout):
    batch, estimator = rollout(), wrap(make(GAE))
    expected = by_definition(GAE, batch)
    for name in ("done", "terminated"):
        batch["next", name, "test"] = batch.pop(("next", name))
    estimator.set_keys(done=("done", "test"), terminated=("terminated", "test"))
    assert_close(estimator(layout(batch))["advantage"], layout(expected)["advantage"])


@unrelated_steps
def test_a_critic_with_no_in_keys():
    case = Case("ClipPPO")
    critic = WrapModule(
        lambda data: data.set("state_value", torch.ones(*data.shape, 1)), out_keys=["state_value"]
    )
    loss = torchrl.objectives.ClipPPOLoss(case.actor({}), TensorDictSequential(critic))
    assert_unchanged_by_wrap(loss, case.batch.exclude("advantage", "state_value"))


@pytest.mark.parametrize("shifted", [False, True])
def test_skip_existing(shifted):
    ones = torch.ones(3, 1)
    after = {"observation": ones, "state_value": ones, "reward": 0 * ones, "done": ones < 0}
    batch = TensorDict({"observation": ones, "state_value": ones, "next": after}, [3])
    critic = TensorDictModule(torch.zeros_like, ["observation"], ["state_value"])
    wrap(GAE(gamma=0.5, lmbda=1, value_network=critic, shifted=shifted, skip_existing=True))(batch)
    assert batch["advantage"].flatten().tolist() == [-0.875, -0.75, -0.5]
    assert batch["state_value"].all()


@since(0, 13, why="shifted_valid")
@pytest.mark.parametrize("options", [{"shifted": True, "shifted_budget": 2}, {}])
@pytest.mark.parametrize("cls", [GAE, TDLambdaEstimator])
def test_an_earlier_estimates_shifted_valid_is_rewritten(cls, options):
    batch = make(GAE, shifted=True)(rollout(ending=0.3))
    assert not batch["shifted_valid"].all()
    wrap(make(cls, **options))(batch)
    assert batch["shifted_valid"].all()
    assert_close(batch["advantage"], by_definition(cls, batch)["advantage"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_advantages_in_half_precision(dtype):
    case = Case("ClipPPO", (1024,))
    batch = case.batch.set(MASK, torch.arange(1024) > 0).set(
        "advantage", (10 * torch.randn(1024, 1)).to(dtype)
    )
    loss = wrap(case.loss(normalize_advantage=True))
    expected = results(loss, batch.copy().set("advantage", batch["advantage"].float()))
    assert_close(results(loss, batch), expected, atol=1e-3, rtol=1e-2)


class OwnForward(torchrl_shapes.ClipPPOLoss):
    def forward(self, tensordict):
        log_prob = self.actor_network.get_dist(tensordict).log_prob(tensordict["action"])
        return TensorDict(ratio=(log_prob - tensordict["action_log_prob"]).exp())


class Extended(torchrl_shapes.ClipPPOLoss):
    def forward(self, tensordict):
        return super().forward(tensordict).set("stored", tensordict["action_log_prob"])


@pytest.mark.parametrize("cls", [OwnForward, Extended])
def test_a_subclass_of_the_ready_made_loss_sees_aligned_entries(cls):
    case = Case("ClipPPO")
    loss = pickle.loads(pickle.dumps(cls(case.actor({}), case.net(1, "state_value", {}))))
    assert type(wrap(loss)) is cls
    stray = case.batch.copy().set("action_log_prob", case.batch["action_log_prob"].unsqueeze(-1))
    assert_close(loss(stray).to_dict(), loss(case.batch).to_dict())
    assert loss(stray)["ratio" if cls is OwnForward else "stored"].shape == (6,)


@pytest.mark.parametrize("name", ["dtarg", "double_dqn", "beta"])
def test_an_attribute_that_another_loss_has(name):
    case = Case("ClipPPO")
    loss, batch = wrap(case.loss()), case.batch.copy().set(MASK, torch.arange(6) < 4)
    setattr(loss, name, 0.01)
    assert_same(results(loss, batch), results(case.loss(), case.batch[:4]))


def test_slices_of_a_wrapped_losss_networks():
    case = Case("DQN")
    loss, plain = wrap(case.loss()), case.loss()
    assert type(loss.value_network[:1]) is TensorDictSequential
    for part in (
        lambda net: net[:1],
        lambda net: net.select_subsequence(out_keys=["action_value"]),
        copy.copy,
    ):
        assert_close(*(part(each.value_network)(case.batch.copy()).to_dict() for each in (loss, plain)))
    actor = wrap(Case("ClipPPO").loss()).actor_network
    assert "logits" in actor[:1](case.batch.copy())
