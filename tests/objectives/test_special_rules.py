"""Three rules that look as if they could go, each with the case that needs it."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule
from torchrl.objectives import A2CLoss

from torchrl_shapes import wrap

from ..versions import since
from .cases import Case, assert_same, results
from .test_unusual_networks import actor


def test_a_lone_agents_axis_stays_if_every_entry_has_it():
    """Without it, excluding axis -2 from the normalisation would exclude time."""
    case = Case("ClipPPO", (3, 5), (1,))
    options = {"normalize_advantage": True, "normalize_advantage_exclude_dims": (-2,)}
    assert_same(results(wrap(case.loss(**options)), case.batch), results(case.loss(**options), case.batch))


@since(0, 14, why="A2C")
@pytest.mark.parametrize("scale", [1.0, 1e9])
def test_junk_is_judged_against_the_valid_rows(scale):
    """A finite number can overflow in a network. A fixed bound would blank real burn-in steps too."""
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
