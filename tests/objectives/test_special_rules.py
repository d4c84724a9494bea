"""Three rules that look as if they could go, each with the case that needs it."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.objectives import A2CLoss

from torchrl_shapes import wrap

from .cases import Case, assert_same, results
from .test_unusual_networks import actor


def test_a_lone_agents_axis_stays_if_every_entry_has_it():
    """Without it, excluding axis -2 from the normalisation would exclude time."""
    case = Case("ClipPPO", (3, 5), (1,))
    options = {"normalize_advantage": True, "normalize_advantage_exclude_dims": (-2,)}
    assert_same(results(wrap(case.loss(**options)), case.batch), results(case.loss(**options), case.batch))


@pytest.mark.parametrize("scale", [1e-3, 1e9])
def test_junk_is_judged_against_the_valid_rows(scale):
    """No fixed bound keeps real burn-in steps of size 1e9, and blanks junk of 1e7 that would overflow."""
    batch = Case("A2C", (2, 6)).batch.set(("collector", "mask"), (torch.arange(6) > 1).expand(2, 6))
    batch["observation"] *= scale
    memory = TensorDictModule(lambda x: (x / scale).cumsum(1).exp(), ["observation"], ["x"])
    head = TensorDictModule(nn.Linear(3, 4), ["x"], ["logits"])
    loss = A2CLoss(
        actor(TensorDictSequential(memory, head), ["logits"], torch.distributions.Categorical),
        TensorDictModule(nn.Linear(3, 1), ["x"], ["state_value"]),
        entropy_bonus=False,
    )
    clean = batch.clone()
    clean["observation"][:, 0], batch["observation"][:, 0] = 0, 1e10 * scale
    assert_same(results(wrap(copy.deepcopy(loss)), batch), results(loss, clean))


def test_under_shifted_valid_alone_torchrls_normalisation_stands():
    """It leaves out the same rows as ours, but divides by their number and not by one less."""
    case = Case("ClipPPO")
    batch = case.batch.set("shifted_valid", torch.arange(6) < 4)
    found, expected = (
        loss(batch)["loss_objective"]
        for loss in (wrap(case.loss(normalize_advantage=True)), case.loss(normalize_advantage=True))
    )
    assert_same(found, expected)
