"""An on-policy loss needs actions that its policy sampled."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import EGreedyModule, IndependentNormal, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss

from torchrl_shapes import MaskedMultiCategorical, MaskedOneHotCategorical, check, wrap

from ..test_at_scale import networks, taxi


def rollout(policy, steps, exploration=None):
    env = taxi()
    env.set_seed(0)
    with torch.no_grad(), set_exploration_type(exploration):
        return env.rollout(steps, policy, break_when_any_done=False)


def test_a_rollout_is_greedy_by_default():
    torch.manual_seed(0)
    actor, critic = networks()
    loss, greedy = wrap(ClipPPOLoss(actor, critic)), rollout(actor, 256)
    (finding,) = check(greedy, loss).findings
    assert finding.failure and "exploration type" in finding.found and "ExplorationType.RANDOM" in finding.fix
    assert check(rollout(actor, 256, ExplorationType.RANDOM), loss).ok
    assert check(greedy, loss, on_policy=False).ok


def test_greedy_actions_that_sampling_would_likely_give_too():
    torch.manual_seed(0)
    actor, critic = networks()
    loss = wrap(ClipPPOLoss(actor, critic))
    assert check(rollout(actor, 3), loss).ok
    actor[0].module.weight.data.mul_(1000)
    assert check(rollout(actor, 256), loss).ok


@pytest.mark.parametrize(
    "cls", [TanhNormal, IndependentNormal, MaskedOneHotCategorical, MaskedMultiCategorical]
)
@pytest.mark.parametrize("exploration", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
def test_other_heads_with_agents_and_padding(cls, exploration):
    torch.manual_seed(0)
    net, keys = TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"]), ["logits", "mask"]
    if cls in (TanhNormal, IndependentNormal):
        keys = ["loc", "scale"]
        net = TensorDictModule(nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["observation"], keys)
    options = {"nvec": [2, 2]} if cls is MaskedMultiCategorical else {}
    actor = ProbabilisticActor(
        net, keys, distribution_class=cls, distribution_kwargs=options, return_log_prob=True
    )
    entries = {"observation": torch.randn(40, 2, 3), "mask": torch.ones(40, 2, 4, dtype=torch.bool)}
    with torch.no_grad(), set_exploration_type(exploration):
        batch = actor(TensorDict(entries, [40])).set("advantage", torch.randn(40, 2, 1))
    batch["collector", "mask"] = torch.arange(40) < 30
    batch["action"][30:] = 0
    report = check(batch, wrap(ClipPPOLoss(actor)))
    assert ("exploration type" in str(report)) == (exploration != ExplorationType.RANDOM)


@pytest.mark.parametrize("dropped", [(), ("logits",)])
def test_actions_that_a_later_module_replaced(dropped):
    torch.manual_seed(0)
    actor, critic = networks()
    exploring = EGreedyModule(taxi().action_spec, eps_init=0.5, action_mask_key="action_mask")
    batch = rollout(TensorDictSequential(actor, exploring), 64, ExplorationType.RANDOM)
    (finding,) = check(batch.exclude(*dropped), wrap(ClipPPOLoss(actor, critic))).findings
    assert "EGreedyModule" in finding.found and "the actor alone" in finding.fix
