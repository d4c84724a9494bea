"""A mask in int32 words gives the numbers of the same mask in flags, on every back end."""

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

from torchrl_shapes import MaskedCategorical, kernels
from torchrl_shapes.kernels import bits

from ..strategies import legal_rows
from ..tokens.packing import packed


def results(logits, action, temperature, **legal):
    logits = logits.clone().requires_grad_()
    dist = MaskedCategorical(logits, temperature=temperature, **legal)
    torch.manual_seed(0)
    found = [dist.log_prob(action), dist.entropy(), dist.probs, dist.sample(), dist.mode]
    found.append(kl_divergence(dist, MaskedCategorical(logits.flip(-1), **legal)))
    return found, torch.autograd.grad((found[0] + found[1] + found[-1]).sum(), logits)


@pytest.mark.parametrize("n", [1, 7, 32, 33, 304, 2100])
@pytest.mark.parametrize(("masks", "temperature"), [((2, 3), 1.0), ((2, 1), 0.5), ((1, 3), 1.0)])
def test_words_equal_flags(device, n, masks, temperature):
    mask, action = legal_rows(masks, [n], empty=0.2)
    logits, action = torch.randn(2, 3, n, device=device), action[..., 0].expand(2, 3).to(device)
    expected = results(logits, action, temperature, mask=mask.to(device))
    assert_close(results(logits, action, temperature, bitmask=packed(mask).to(device)), expected)


def test_no_fused_back_end_unpacks_the_words(fused, monkeypatch):
    mask, action = (x.to(fused[1]) for x in legal_rows((4, 3), [70]))
    logits, words = torch.randn(4, 3, 70, device=fused[1]), packed(mask).to(fused[1])
    with kernels.use_backend(fused[0]):
        results(logits, action[..., 0], 0.5, bitmask=words)  # the self-check unpacks its own
        monkeypatch.setattr(bits.np, "unpackbits", None)
        found, _ = results(logits, action[..., 0], 0.5, bitmask=words, on_empty="raise")
        expanded = MaskedCategorical(logits, bitmask=words).expand((2, 4, 3)).entropy()
    assert found[0].isfinite().all() and expanded.shape == (2, 4, 3)
