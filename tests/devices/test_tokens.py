"""Bitmasks, the last layer in blocks and GRPO on another device: the CPU's results, and no host sync."""

from copy import deepcopy

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.modules import LLMMaskedCategorical
from torchrl.objectives.llm import GRPOLoss

from torchrl_shapes import MaskedCategorical, masked_linear_log_prob_and_entropy, wrap

from ..strategies import legal_rows
from ..tokens.packing import packed
from ..tokens.test_last_layer import blocks_of
from .simulated import host_syncs

sizes = pytest.mark.parametrize(("rows", "n"), [((3, 3), 3), ((1, 1), 1), ((2, 3), 40)])


@sizes
def test_a_bitmask_and_the_last_layer(device, rows, n):
    mask, action = legal_rows(rows, [n], empty=0.2)
    here = torch.randn(*rows, 3), torch.randn(n, 3), packed(mask), action[..., 0]

    def use(hidden, weight, words, action):
        weight = weight.detach().requires_grad_()
        dist = MaskedCategorical(hidden @ weight.T, bitmask=words, temperature=0.5)
        with blocks_of(2):
            found = masked_linear_log_prob_and_entropy(hidden, weight, None, action, bitmask=words)
            found = *found, dist.log_prob(action), dist.entropy()
            return *found, dist.mode, *torch.autograd.grad(sum(found).sum(), weight)

    there = [x.to(device) for x in here]
    assert_close([x.cpu() for x in use(*there)], use(*here), atol=1e-4, rtol=1e-4)
    assert host_syncs(device, lambda: use(*there)) == []


class Actor(torch.nn.Linear):
    def get_dist(self, data, logits_key):
        return LLMMaskedCategorical(self(data["features"]), data["is_response"])


@sizes
@pytest.mark.parametrize("aggregation", ["token_mean", "prompt_mean"])
def test_grpo(device, rows, n, aggregation):
    mask, action = legal_rows(rows, [n])
    entries = {"features": torch.randn(*rows, 3), "is_response": torch.arange(rows[1]).expand(rows) != 1}
    entries |= {("tokens", "full"): action[..., 0], ("log_probs", "full"): -torch.rand(rows)}
    entries |= {"action_bitmask": packed(mask), "advantage": torch.randn(rows[0])}
    batch = TensorDict(entries, rows[:1]).set(("collector", "mask"), torch.arange(rows[0]) != 1)
    loss = wrap(GRPOLoss(Actor(3, n), aggregation=aggregation, kl_to_inference_coeff=0.5))

    def use(loss, batch):
        out = loss(batch).to_tensordict(retain_none=False)
        total = sum(x.sum() for name, x in out.items() if name.startswith("loss"))
        return [x.cpu() for x in (*out.values(), *torch.autograd.grad(total, [*loss.parameters()]))]

    assert_close(use(deepcopy(loss).to(device), batch.to(device)), use(loss, batch))
