"""Slates and `top_mask` on another device: the CPU's results, NaN for bad values, and no host sync."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives import ClipPPOLoss

from torchrl_shapes import MaskedPlackettLuce, top_mask, wrap

from ..objectives.cases import assert_same, results
from ..slates.test_training import N, collect, make_actor, make_critic
from .simulated import host_syncs


@pytest.mark.parametrize("k", [1, 3, 8])
def test_the_distribution_and_top_mask(device, k):
    logits, mask = torch.randn(6, 6), (torch.rand(6, 6) < 0.6).to(torch.int8)

    def use(logits, mask):
        dist = MaskedPlackettLuce(logits := logits.detach().requires_grad_(), mask=mask, k=k)
        (dist.log_prob(dist.sample((2,))) + dist.entropy()).sum().backward(retain_graph=True)
        log_prob = dist.log_prob(dist.mode)
        narrow = top_mask(logits, mask, k=k), top_mask(logits, mask, p=0.7)
        return dist.mode, log_prob, *torch.autograd.grad(log_prob.sum(), logits), *narrow

    there = logits.to(device), mask.to(device)
    assert_close([x.cpu() for x in use(*there)], use(logits, mask))
    assert host_syncs(device, lambda: use(*there)) == []


def test_a_wrapped_loss_with_padding(device):
    batch = collect(actor := make_actor(2), least=2).set(("collector", "mask"), torch.arange(N) < 3)
    batch["action"][-1] = 0
    networks, there = (actor, make_critic()), batch.to(device)
    wanted = results(wrap(ClipPPOLoss(*deepcopy(networks), entropy_bonus=False)), batch)
    loss = wrap(ClipPPOLoss(*(x.to(device) for x in networks), entropy_bonus=False).to(device))
    assert_same({name: x.cpu() for name, x in results(loss, there).items()}, wanted)
    loss.entropy_bonus = True
    assert host_syncs(device, lambda: results(loss, there)) == []
    for slate in [0, 0], [0, 3], [0, -1], [0, N]:
        batch["action_mask"][0], batch["action"][0] = torch.arange(N) < 3, torch.tensor(slate)
        assert loss(batch.to(device))["loss_objective"].cpu().isnan()
