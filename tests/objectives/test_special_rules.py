"""Three rules that look as if they could go, each with the case that needs it."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule
from torchrl.objectives import A2CLoss, ClipPPOLoss

import torchrl_shapes
from torchrl_shapes import ShapeError, wrap
from torchrl_shapes._versions import PercentileValueNorm, PopArtValueNorm, RunningValueNorm

from ..versions import since
from .cases import LOSSES, Case, assert_same, results
from .test_unusual_networks import actor

MASK = ("collector", "mask")


def test_a_lone_agents_axis_stays_if_every_entry_has_it():
    """Without it, excluding axis -2 from the normalisation would exclude time."""
    case = Case("ClipPPO", (3, 5), (1,))
    options = {"normalize_advantage": True, "normalize_advantage_exclude_dims": (-2,)}
    assert_same(results(wrap(case.loss(**options)), case.batch), results(case.loss(**options), case.batch))


@since(0, 14, why="A2C")
@pytest.mark.parametrize("scale", [1.0, 1e9])
def test_junk_is_judged_against_the_valid_rows(scale):
    """A finite number can overflow in a row-wise network. Real burn-in steps stay, whatever their scale."""
    batch = Case("A2C", (2, 6)).batch.set(("collector", "mask"), (torch.arange(6) > 1).expand(2, 6))
    batch.update({"observation": batch["observation"] * scale, "is_init": torch.zeros(2, 6, 1).bool()})
    layers = nn.Linear(3, 3), nn.Linear(3, 4), nn.Linear(3, 1)
    layers[0].weight.data /= scale
    memory = GRUModule(3, 3, in_key="x", out_key="x")
    net = TensorDictSequential(
        TensorDictModule(layers[0], ["observation"], ["x"]),
        memory,
        TensorDictModule(layers[1], ["x"], ["logits"]),
    )
    layers[2].weight.data.fill_(1)
    critic = TensorDictModule(layers[2], ["observation"], ["state_value"])
    loss = A2CLoss(
        actor(net, ["logits"], torch.distributions.Categorical),
        critic,
        loss_critic_type="l2",
        entropy_bonus=False,
    )
    clean = batch.exclude("next").clone()
    junk = clean.clone()
    clean["observation"][:, 0], junk["observation"][:, 0] = 0, 3e38
    assert not all(x.isfinite().all() for x in results(loss, junk).values())
    assert_same(results(wrap(copy.deepcopy(loss)), junk), results(loss, clean))


def test_under_shifted_valid_alone_torchrls_normalisation_stands():
    """It leaves out the same rows as ours, but divides by their number and not by one less."""
    case = Case("ClipPPO")
    batch = case.batch.set("shifted_valid", torch.arange(6) < 4)
    found, expected = (
        loss(batch)["loss_objective"]
        for loss in (wrap(case.loss(normalize_advantage=True)), case.loss(normalize_advantage=True))
    )
    assert_same(found, expected)


def test_a_mask_that_excludes_nothing_changes_nothing_beside_shifted_valid():
    case = Case("ClipPPO", (8,))
    batch, loss = (
        case.batch.set("shifted_valid", torch.ones(8, dtype=torch.bool)),
        case.loss(normalize_advantage=True),
    )
    expected = loss(batch)["loss_objective"]
    compiled = torch.compile(wrap(loss), backend="eager", fullgraph=True)
    for call in loss, compiled:
        assert_same(call(batch.copy().set(MASK, batch["shifted_valid"]))["loss_objective"], expected)


@pytest.mark.parametrize("size", [(16,), (4, 4)])
def test_a_lone_agent_whose_axis_only_the_advantage_has(size):
    case = Case("ClipPPO", size)
    loss = wrap(case.loss(normalize_advantage=True, normalize_advantage_exclude_dims=(-2,)))
    found = results(loss, case.batch.copy().set("advantage", case.batch["advantage"].unsqueeze(-1)))
    assert_same(found, results(case.loss(normalize_advantage=True), case.batch))


def test_our_class_takes_a_loss_mask_key():
    case = Case("ClipPPO")
    networks = case.actor({}), case.net(1, "state_value", {})
    loss = torchrl_shapes.ClipPPOLoss(*networks, loss_mask_key="keep")
    expected = results(ClipPPOLoss(*networks), case.batch[:4])
    assert_same(results(loss, case.batch.set("keep", torch.arange(6) < 4)), expected)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("is_padded", [False, True])
def test_keys_that_are_tuples_of_one_name(name, is_padded):
    case = Case(name)
    loss, batch = wrap(case.loss()), case.batch.update({MASK: torch.arange(6) < 4} if is_padded else {})
    expected = results(wrap(case.loss()), batch)
    loss.set_keys(**{field: (key,) for field, key in vars(loss.tensor_keys).items() if isinstance(key, str)})
    assert_same(results(loss, batch), expected)


@pytest.mark.parametrize("name", ["ClipPPO", "A2C", "SAC", "DQN"])
def test_an_additive_mask_that_forbids_nothing_is_refused(name):
    case, valid = Case(name), torch.arange(6) < 4
    batch, loss = case.batch.set("action_mask", (~valid).float()[:, None].expand(6, 4)), wrap(case.loss())
    with pytest.raises(ShapeError, match=r"action_mask \[6, 4\] is 0 throughout.*mask == 0"):
        loss(batch.set(MASK, valid))
    advised = results(loss, batch.copy().set("action_mask", batch["action_mask"] == 0))
    assert_same(advised, results(loss, batch.copy().set("action_mask", torch.ones(6, 4, dtype=torch.bool))))
    out = loss(batch.update({MASK: valid & False, "action_mask": torch.zeros(6, 4)}))
    assert not any(x.any() for key, x in out.items() if key.startswith("loss"))


@since(0, 14, why="these classes")
@pytest.mark.parametrize("cls", [RunningValueNorm, PopArtValueNorm, PercentileValueNorm])
@pytest.mark.parametrize("excluded", ["steps", "agents", "one agent"])
def test_a_value_norm_keeps_statistics_for_each_agent(cls, excluded):
    case = Case("MAPPO", (9,), (2,))
    alive = torch.rand(9, 1 if excluded == "steps" else 2).expand(9, 2) < 0.6
    alive[:, 1] &= excluded != "one agent"
    loss = wrap(case.loss(value_norm=cls(shape=(2, 1))))
    loss(case.batch.set(MASK, alive[:, 0] if excluded == "steps" else alive))
    for agent in range(2):
        alone, points = cls(), torch.tensor([[0.0], [1.0]])
        if alive[:, agent].any():
            alone.update(case.batch["value_target"][alive[:, agent], agent])
        assert_same(loss.value_norm.denormalize(points[:, None])[:, agent], alone.denormalize(points))
