"""Advice on trainers is followed, and the weights are compared with those of a sound, unwrapped trainer."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_shapes import ShapeWarning, wrap

from ..test_at_scale import networks
from ..test_trainers import pytestmark, settings, weights  # noqa: F401

RETURNS = {"gamma": 0.8, "lmbda": 0.7}


def trainer(way):
    torch.manual_seed(0)
    actor, critic = networks()
    loss, second = ClipPPOLoss(actor, critic), networks()[1]
    critics = {"second": second, "the loss's": loss.critic_network, "shared": critic}
    options = (
        RETURNS if way == "no gae" else {"gae": GAE(value_network=critics[way], average_gae=True, **RETURNS)}
    )
    return PPOTrainer(**settings(loss, actor), **options)


def trained(trainer):
    torch.manual_seed(1)
    trainer.train()
    return weights(trainer)


@pytest.mark.parametrize("way", ["the loss's", "no gae"])
def test_a_second_critic(way):
    with pytest.warns(ShapeWarning, match="loss_module.critic_network.*set its gamma and lmbda"):
        wrap(trainer("second"))
    assert_close(trained(wrap(trainer(way))), trained(trainer("shared")), atol=1e-4, rtol=1e-4)
