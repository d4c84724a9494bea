"""Sound set-ups off the beaten path give plain TorchRL's numbers when wrapped."""

import copy

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torch.distributions import Categorical, Independent, MultivariateNormal, Normal
from torch.testing import assert_close
from torchrl.modules import IndependentNormal, ProbabilisticActor, TanhNormal
from torchrl.objectives import A2CLoss, ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_shapes import ShapeError, wrap

from ..versions import since
from .cases import Case, assert_same, results, unrelated_steps
from .test_policies import collect, gaussian, layer


def assert_unchanged_by_wrap(loss, batch):
    found = []
    for each in (wrap(copy.deepcopy(loss)), loss):
        torch.manual_seed(0)
        found.append(results(each, batch))
    assert_same(*found)


def actor(net, keys, cls, **kwargs):
    return ProbabilisticActor(
        net, keys, distribution_class=cls, distribution_kwargs=kwargs, return_log_prob=True
    )


def normal_head(width, *layers, outputs=("loc", "scale")):
    net = nn.Sequential(nn.Linear(3, 2 * width), *layers, NormalParamExtractor())
    return TensorDictModule(net, ["observation"], list(outputs))


class Tempered(ProbabilisticActor):
    def get_dist_params(self, tensordict, *args, **kwargs):
        return super().get_dist_params(tensordict, *args, **kwargs).set("logits", tensordict["logits"] * 3)


def covariance():
    to_matrix = TensorDictModule(torch.diag_embed, ["scale"], ["scale_tril"])
    return actor(TensorDictSequential(normal_head(1), to_matrix), ["loc", "scale_tril"], MultivariateNormal)


def latent():
    encoder = normal_head(3, outputs=("z_loc", "z_scale"))
    draw = ProbabilisticTensorDictModule(
        {"loc": "z_loc", "scale": "z_scale"}, ["z"], distribution_class=Normal
    )
    return actor(TensorDictSequential(encoder, draw, layer(4, "logits", "z")), ["logits"], Categorical)


ACTORS = {
    "overrides": lambda: Tempered(
        layer(4, "logits"), ["logits"], distribution_class=Categorical, return_log_prob=True
    ),
    "1 by 1 covariance": covariance,
    "latent": latent,
    "chunk of one": lambda: actor(
        normal_head(3, nn.Unflatten(-1, (1, 6))), ["loc", "scale"], TanhNormal, event_dims=2
    ),
    "independent heads": lambda: actor(
        TensorDictModule(
            nn.Sequential(nn.Linear(3, 8), nn.Unflatten(-1, (2, 4))), ["observation"], ["logits"]
        ),
        ["logits"],
        lambda logits: Independent(Categorical(logits=logits), 1),
    ),
}


@pytest.mark.parametrize("name", ACTORS)
def test_policies(name):
    policy = ACTORS[name]()
    assert_unchanged_by_wrap(ClipPPOLoss(policy, layer(1, "state_value")), collect(policy))


def test_networks_that_do_not_work_in_place():
    nets = [
        TensorDictModule(nn.Linear(3, n), ["observation"], [key], inplace=False)
        for n, key in ((4, "logits"), (1, "state_value"))
    ]
    loss = ClipPPOLoss(actor(nets[0], ["logits"], Categorical), nets[1])
    assert_unchanged_by_wrap(loss, Case("ClipPPO").batch)


def test_a_critic_reads_the_fresh_output_of_a_composite_policys_trunk():
    heads = [layer(3, ("params", name, "logits"), "hidden") for name in "ab"]
    net = TensorDictSequential(layer(3, "hidden"), *heads)
    policy = actor(net, ["params"], CompositeDistribution, distribution_map=dict.fromkeys("ab", Categorical))
    assert_unchanged_by_wrap(ClipPPOLoss(policy, layer(1, "state_value", "hidden")), collect(policy))


def test_hooks_on_a_q_network_run():
    case = Case("DQN")
    loss = case.loss()
    loss.value_network.register_forward_pre_hook(
        lambda _, args: args[0].set("observation", args[0]["observation"] * 3)
    )
    assert_unchanged_by_wrap(loss, case.batch)


class Picky(ClipPPOLoss):
    def forward(self, tensordict):
        tensordict["td_error"] = tensordict["advantage"].abs()
        return super().forward(tensordict[torch.tensor([5, 3, 1, 0])]).set("entropy", torch.tensor(7.0))


def test_a_subclass_that_picks_rows_and_writes_entries():
    case = Case("ClipPPO")
    loss = Picky(case.actor({}), case.net(1, "state_value", {}))
    batch = case.batch.copy().set(("collector", "mask"), torch.arange(6) != 3)
    expected = ClipPPOLoss.forward(loss, case.batch[torch.tensor([5, 1, 0])]).set(
        "entropy", torch.tensor(7.0)
    )
    assert_close(wrap(loss)(batch).to_dict(), expected.to_dict())
    assert batch["td_error"].shape == (6, 1)


class Fragile(nn.Linear):
    """Zeros give NaN, and large numbers overflow."""

    def forward(self, x):
        return super().forward(x / x.norm(dim=-1, keepdim=True) + x.exp())


@pytest.mark.parametrize("junk", [0.0, 9999.0])
@pytest.mark.parametrize(("shape", "key"), [((6,), "alive"), ((2, 6), ("collector", "mask"))])
def test_junk_that_only_some_networks_mind(junk, shape, key):
    batch = Case("A2C", shape).batch
    policy = actor(TensorDictModule(Fragile(3, 4), ["observation"], ["logits"]), ["logits"], Categorical)
    loss = A2CLoss(policy, layer(1, "state_value"))
    expected = results(loss, batch[..., :4])
    batch["observation"][..., 4:, :] = junk
    wrap(loss).loss_mask_key = key
    assert_same(results(loss, batch.set(key, (torch.arange(6) < 4).expand(shape))), expected)


def test_burn_in_steps_still_reach_the_network():
    net = TensorDictSequential(
        TensorDictModule(lambda x: x.cumsum(1), ["observation"], ["sum"]), layer(4, "logits", "sum")
    )
    loss = A2CLoss(actor(net, ["logits"], Categorical), layer(1, "state_value"))
    batch = Case("A2C", (2, 6)).batch.set(("collector", "mask"), (torch.arange(6) > 1).expand(2, 6))
    assert_close(*(each(batch)["loss_objective"] for each in (wrap(copy.deepcopy(loss)), loss)))


@unrelated_steps
def test_ragged_entries_pass_through():
    case = Case("ClipPPO")
    ragged = lazy_stack([TensorDict({"x": torch.zeros(6, width)}, [6]) for width in (3, 5)], 1)
    batch = case.batch.copy().set("others", ragged).set(("collector", "mask"), torch.arange(6) < 4)
    assert_same(results(wrap(case.loss()), batch), results(case.loss(), case.batch[:4]))
    gae = wrap(GAE(gamma=0.9, lmbda=0.9, value_network=layer(1, "state_value")))
    assert_close(gae(batch)["advantage"][:4], gae(case.batch[:4])["advantage"])


@since(0, 14, why="A2C")
@pytest.mark.parametrize("cls", [Normal, IndependentNormal])
def test_agents_or_components_is_refused(cls):
    policy, critic = gaussian(cls, 1)
    batch = collect(policy, (5, 3)).exclude("action_log_prob")
    batch.update({key: batch[key][:, 0] for key in ("advantage", "value_target")})
    with pytest.raises(ShapeError, match="one action of width 3, or as many agents"):
        wrap(A2CLoss(policy, critic))(batch)
