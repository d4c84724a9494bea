"""Advice from wrapped losses is followed, and the result is compared with plain TorchRL on clean shapes."""

import copy
import re

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.modules import (
    DistributionalQValueModule,
    IndependentNormal,
    ProbabilisticActor,
)

from torchrl_shapes import ShapeError, wrap

from ..episodes import MASK
from ..objectives.cases import Case, assert_same, results
from ..versions import since

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def test_normalise_each_agents_own_advantages():
    case = Case("ClipPPO", (16,), (3,), nested=True)
    with pytest.warns(UserWarning, match=r"normalize_advantage_exclude_dims=\(-2,\)"):
        wrap(case.loss(normalize_advantage=True))(case.batch.copy())
    with pytest.raises(ShapeError, match="The agents' is -2"):
        wrap(case.loss(normalize_advantage=True, normalize_advantage_exclude_dims=(3,)))(case.batch.copy())
    found = results(
        wrap(case.loss(normalize_advantage=True, normalize_advantage_exclude_dims=(-2,))), case.batch
    )
    own = case.batch["agents", "advantage"]
    case.batch["agents", "advantage"] = (own - own.mean(0)) / own.std(0)
    assert_same(found, results(case.reference(), case.batch))


@pytest.mark.parametrize("name", ["ClipPPO", "DQN", "SAC"])
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_use_the_class_for_the_stored_encoding(name, is_one_hot):
    case, other = Case(name, is_one_hot=is_one_hot), Case(name, is_one_hot=not is_one_hot)
    with pytest.raises(
        ShapeError, match="MaskedOneHotCategorical" if is_one_hot else "use MaskedCategorical"
    ):
        wrap(other.loss())(case.batch.copy())
    assert_same(results(wrap(case.loss()), case.batch), results(case.reference(), case.batch))


@pytest.mark.parametrize(
    ("name", "field", "key"),
    [
        ("ClipPPO", "action", "action"),
        ("ClipPPO", "sample_log_prob", "action_log_prob"),
        ("A2C", "action", "action"),
    ],
)
def test_name_a_stored_entry(name, field, key):
    case = Case(name)
    expected, loss = results(case.reference(), case.batch), wrap(case.loss())
    batch = case.batch.rename_key_(key, "own")
    with pytest.raises((ShapeError, KeyError), match=rf"set_keys\({field}="):
        loss(batch.copy())
    loss.set_keys(**{field: "own"})
    assert_same(results(loss, batch), expected)


def test_name_the_critics_output():
    case = Case("ClipPPO")
    loss = case.loss()
    critic = TensorDictModule(case.loss().critic_network.module, ["observation"], ["own"])
    loss = wrap(objectives.ClipPPOLoss(loss.actor_network, critic))
    with pytest.raises((ShapeError, KeyError), match=r"set_keys\(value="):
        loss(case.batch.exclude("state_value"))
    loss.set_keys(value="own")
    assert_close(loss(case.batch.copy())["loss_critic"], case.reference()(case.batch)["loss_critic"])


def test_an_additive_mask_that_forbids_nothing():
    case = Case("DQN")
    for steps in case.batch, case.batch["next"]:
        steps["action_mask"] = torch.zeros(6, 4)
    with pytest.raises(ShapeError, match="mask == 0"):
        wrap(case.loss())(case.batch.copy())
    for steps in case.batch, case.batch["next"]:
        steps["action_mask"] = steps["action_mask"] == 0
    assert_same(results(wrap(case.loss()), case.batch), results(case.reference(), case.batch))


@pytest.mark.parametrize("way", ["store 0", "LayerNorm"])
def test_huge_padding_beside_a_batch_norm(way):
    def make(norm, **options):
        torch.manual_seed(1)
        critic = TensorDictModule(nn.Sequential(norm(3), nn.Linear(3, 1)), ["observation"], ["state_value"])
        return objectives.ClipPPOLoss(case.actor({}), critic, **options)

    case = Case("ClipPPO", (12,))
    batch = case.batch.clone().set(MASK, torch.arange(12) < 9)
    batch["observation"][9:] = 1e30
    with pytest.raises(ShapeError, match=r"Replace it with a LayerNorm.*may count those zeros"):
        wrap(make(nn.BatchNorm1d))(batch.copy())
    if way == "LayerNorm":
        assert_same(results(wrap(make(nn.LayerNorm)), batch), results(make(nn.LayerNorm), case.batch[:9]))
    else:
        batch["observation"][9:] = 0
        each = make(nn.BatchNorm1d, reduction="none")(batch.exclude(MASK))["loss_critic"]
        assert_close(wrap(make(nn.BatchNorm1d))(batch)["loss_critic"], each[:9].mean())


def gaussian(group=(), width=1, outputs=None):
    torch.manual_seed(1)
    loc, scale, action, seen = ((*group, x) for x in ("loc", "scale", "action", "observation"))
    net = nn.Sequential(nn.Linear(3, outputs or 2 * width), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(net, [seen], [loc, scale]),
        {"loc": loc, "scale": scale},
        [action],
        distribution_class=IndependentNormal,
    )
    critic = TensorDictModule(nn.Linear(3, 1), ["state"], ["state_value"])
    loss = objectives.A2CLoss(actor, critic, functional=False)
    loss.set_keys(action=action)
    return loss, net


def steps(**entries):
    scalars = {name: torch.randn(5, 1) for name in ("advantage", "value_target")}
    return TensorDict(scalars | {"state": torch.randn(5, 3)} | entries, [5])


@pytest.mark.parametrize("way", ["one action", "agents"])
def test_one_action_or_as_many_agents(way):
    seen, action = torch.randn(5, 3, 3), torch.randn(5, 3, 1)
    batch, (loss, net) = steps(observation=seen, action=action), gaussian()
    with pytest.raises(ShapeError, match=r"squeeze the last axis.*nested TensorDict"):
        wrap(loss)(batch.copy())
    each = torch.distributions.Normal(*net(seen)).log_prob(action)[..., 0]
    if way == "agents":
        batch["agents"] = TensorDict(
            observation=batch.pop("observation"), action=batch.pop("action"), batch_size=[5, 3]
        )
        loss = wrap(gaussian(("agents",))[0])
    else:
        batch["action"], each = action.squeeze(-1), each.sum(-1, keepdim=True)
    assert_close(loss(batch)["loss_objective"], -(each * batch["advantage"]).mean())


def test_widen_a_gaussian_head():
    batch = steps(observation=torch.randn(5, 3), action=torch.randn(5, 3))
    with pytest.raises(ShapeError, match="before a NormalParamExtractor") as caught:
        wrap(gaussian()[0])(batch.copy())
    loss, net = gaussian(outputs=int(re.search(r"(\d+) before", caught.value.fix)[1]))
    each = torch.distributions.Normal(*net(batch["observation"])).log_prob(batch["action"])
    assert_close(
        wrap(loss)(batch)["loss_objective"], -(each.sum(-1, keepdim=True) * batch["advantage"]).mean()
    )


def distributional(*group):
    torch.manual_seed(1)
    keys = {name: (*group, name) for name in ("action", "action_value", "reward", "done", "terminated")}
    net, outputs = (
        nn.Sequential(nn.Linear(3, 20), nn.Unflatten(-1, (5, 4)), nn.LogSoftmax(-2)),
        [keys["action"], keys["action_value"]],
    )
    pick = DistributionalQValueModule("categorical", torch.linspace(-2, 2, 5), outputs[1], out_keys=outputs)
    actor = TensorDictSequential(TensorDictModule(net, [(*group, "observation")], outputs[1:]), pick)
    actor.register_buffer("support", pick.support)
    actor.action_space = "categorical"
    loss = objectives.DistributionalDQNLoss(actor, gamma=0.9, delay_value=False)
    loss.set_keys(**keys)
    return loss


def test_a_distributional_loss_on_agents():
    batch = Case("DQN", (6,), (3,), nested=True).batch
    with pytest.raises(ShapeError, match="agents' own TensorDict") as caught:
        wrap(distributional("agents"))(batch.copy())
    found = wrap(distributional())(eval(caught.value.fix.split("`")[1], {"batch": batch}))
    each = [TensorDict({**x["agents"], "next": x["next", "agents"]}, [3]) for x in batch]
    assert_close(found["loss"], distributional()(torch.cat(each))["loss"])


@since(0, 14, why="loss_mask_key")
def test_clone_only_the_player_on_turn():
    case = Case("ClipPPO")
    loss, on_turn = objectives.BCLoss(actor := case.actor({})), torch.arange(6) % 2 == 0
    expected = -actor.get_dist(case.batch.copy()).log_prob(case.batch["action"])[on_turn].mean()
    with pytest.raises(ShapeError, match=r"loss\.loss_mask_key = 'on_turn'"):
        wrap(copy.deepcopy(loss), turn_key="on_turn")
    loss.loss_mask_key = "on_turn"
    assert_close(wrap(loss)(case.batch.set("on_turn", on_turn))["loss_bc"], expected)
