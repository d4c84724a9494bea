"""Behaviour cloning."""

import copy
from math import nan

import pytest
import torch
import torchrl.modules
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.modules import MLP, ProbabilisticActor

from torchrl_shapes import ShapeWarning, wrap

from .. import oracle
from ..strategies import seeds
from ..versions import since
from .cases import Case
from .test_layouts import spoil
from .test_more_losses import MASK, SHAPES, assert_loss, index_of, padding, some, stray

pytestmark = since(0, 14, why="BCLoss")


@some
@given(
    st.data(), seeds, SHAPES, st.sampled_from([(), (4,)]), st.booleans(), st.sampled_from([MASK, "is_pad"])
)
def test_cloning_a_masked_policy(data, seed, shape, agents, is_one_hot, key):
    case = Case("DQN", shape, agents, is_one_hot=is_one_hot, seed=seed)
    actor, valid, clean = case.actor({}), padding(data, shape), case.batch.exclude("next")
    clean["action_mask"] &= torch.rand(*shape, *agents, 1) < 0.8
    logits, index = actor[0].module(clean["observation"]), index_of(clean["action"], is_one_hot)
    expected = -oracle.log_prob(logits, clean["action_mask"], index)[valid].mean()

    batch = spoil(clean, valid, nan, -1).set(key, valid if key == MASK else ~valid)
    stray(data, batch, {"action_mask": (*agents, 4), "action": agents + (4,) * is_one_hot})
    loss = objectives.BCLoss(actor)
    loss.set_keys(pad_mask="is_pad")
    assert_loss(loss, batch, expected, "loss_bc")


@pytest.mark.parametrize("shape", [(6,), (4, 4)])
def test_cloning_with_an_actor_that_writes_logits(shape):
    net, batch = nn.Linear(3, 4), Case("DQN", shape).batch
    expected = nn.functional.cross_entropy(
        net(batch["observation"]).flatten(0, -2), batch["action"].flatten()
    )
    loss = objectives.BCLoss(TensorDictModule(net, ["observation"], ["action"]))
    assert_loss(loss, batch.set("action", batch["action"].unsqueeze(-1)), expected, "loss_bc")


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("kind", ["regression", "l1", "Normal", "TanhNormal"])
def test_cloning_continuous_actions(kind, width):
    actor = TensorDictModule(nn.Linear(3, width), ["observation"], ["action"])
    if "Normal" in kind:
        net = TensorDictModule(
            nn.Sequential(nn.Linear(3, 2 * width), NormalParamExtractor()), ["observation"], ["loc", "scale"]
        )
        cls = torch.distributions.Normal if kind == "Normal" else torchrl.modules.TanhNormal
        actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=cls)
    clean = TensorDict(observation=torch.randn(6, 3), action=torch.rand(6, width) - 0.5, batch_size=[6])
    loss, valid = objectives.BCLoss(actor, loss_function="l1" if kind == "l1" else None), torch.arange(6) < 4
    batch = spoil(clean, valid, nan, 0).set(MASK, valid)
    batch["action"] = batch["action"][:, 0] if width == 1 else batch["action"].unsqueeze(1)
    assert_loss(loss, batch, loss(clean[:4])["loss_bc"], "loss_bc")


def regressor(*shape, key="action"):
    return TensorDictModule(MLP(3, shape, num_cells=[4]), ["observation"], [key])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("flags", [(), (1,), (5,), (5, 1), (5, 2)])
def test_a_pad_mask_for_rows_chunk_steps_or_numbers(flags, reduction):
    pad = torch.rand(6, *flags) < 0.4
    pad[0], pad[1] = False, True
    batch = TensorDict(observation=torch.randn(6, 3), action=torch.randn(6, 5, 2), pad=pad, batch_size=[6])
    loss = objectives.BCLoss(regressor(5, 2), loss_function="l1", reduction=reduction)
    loss.set_keys(pad_mask="pad")
    assert_close(wrap(copy.deepcopy(loss))(batch)["loss_bc"], loss(batch)["loss_bc"])


def test_a_pad_mask_for_numbers_needs_a_term_for_each():
    case = Case("DQN", is_one_hot=True)
    loss = objectives.BCLoss(case.actor({}))
    loss.set_keys(pad_mask="pad")
    with pytest.raises(RuntimeError, match="per-element masking"):
        wrap(loss)(case.batch.update({"pad": torch.rand(6, 4) < 0.5, "action": case.batch["action"].float()}))


@pytest.mark.filterwarnings("ignore:The actor wrote its prediction")
@pytest.mark.parametrize("expert", [torch.randn(6, 1, 4), torch.randint(4, (6, 1))])
def test_an_actor_that_writes_another_key_than_the_experts(expert):
    batch = TensorDict(observation=torch.randn(6, 3), expert=expert, batch_size=[6])
    legacy, silent = (objectives.BCLoss(regressor(4, key=key)) for key in ("action", "other"))
    for loss in (legacy, silent):
        loss.set_keys(action="expert")
    assert_loss(legacy, batch, legacy(batch.copy().set("expert", expert[:, 0]))["loss_bc"], "loss_bc")
    with pytest.raises(RuntimeError, match="did not write a prediction"):
        wrap(silent)(batch)


@pytest.mark.parametrize("shape", [(6,), (4, 4), (2, 3)])
def test_soft_targets(shape):
    batch = TensorDict(observation=torch.randn(*shape, 3), action=torch.rand(*shape, 4), batch_size=shape)
    loss = objectives.BCLoss(regressor(4), loss_function="cross_entropy")
    assert_loss(loss, batch, loss(batch.reshape(-1))["loss_bc"], "loss_bc")


@pytest.mark.parametrize("action", [torch.randint(4, (6, 5)), torch.rand(6, 4, 5)])
def test_classes_on_the_second_axis_as_in_pytorch(action):
    batch = TensorDict(observation=torch.randn(6, 3), action=action, batch_size=[6])
    loss = objectives.BCLoss(regressor(4, 5), loss_function="cross_entropy")
    assert_loss(loss, batch, loss(batch)["loss_bc"], "loss_bc")


def test_either_axis_may_hold_the_classes():
    batch = TensorDict(observation=torch.randn(6, 4, 3), action=torch.randint(4, (6, 4)), batch_size=[6])
    loss = objectives.BCLoss(regressor(4))
    second, last = loss(batch)["loss_bc"], loss(batch.copy().auto_batch_size_(2).reshape(-1))["loss_bc"]
    with pytest.warns(ShapeWarning, match="second axis or the last"):
        assert_loss(loss, batch, second, "loss_bc")
    assert_loss(loss, batch.auto_batch_size_(2), last, "loss_bc")
