from math import inf, nan

import pytest
import torch
from hypothesis import given, settings

from torchrl_shapes import kernels
from torchrl_shapes.kernels import backends

from . import flat
from .cases import cases, expected, simple


def assert_follows(counts, probs):
    """Pearson's statistic, within five deviations of its mean."""
    assert not counts[probs == 0].any()
    wanted, freedom = probs[probs > 0] * counts.sum(), (probs > 0).sum() - 1
    assert ((counts[probs > 0] - wanted) ** 2 / wanted).sum() < freedom + 5 * (2 * freedom).sqrt()


@settings(max_examples=30)
@given(case=cases())
def test_samples_are_live_and_carry_their_log_prob(device, case):
    logits, mask, _, repeat, nvec = case.to(device)
    actions, log_probs = (x.cpu() for x in flat.sample(logits.requires_grad_(), mask, repeat, nvec, 2))
    assert actions.shape == (2, len(logits), len(nvec)) and not log_probs.requires_grad
    live = case.row_masks() & (case.logits != -inf)
    empty = torch.stack([~part.any(-1) for part in live.split(nvec, -1)], -1)
    assert not actions[:, empty].any()
    assert log_probs.isfinite().all()
    for action, log_prob in zip(actions, log_probs, strict=True):
        wanted = expected(case._replace(action=action), case.logits)[0]
        torch.testing.assert_close(log_prob.double(), wanted, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("over", ["draws", "rows"])
def test_heads_are_drawn_independently_from_their_softmax(device, over):
    logits, mask, _, _, nvec = simple(1, (4, 6), device)
    rows, draws = (1, 1500) if over == "draws" else (1500, 1)
    action = flat.sample(logits.expand(rows, -1), mask, 1, nvec, draws)[0].flatten(0, 1)
    first, second = (x.softmax(0) for x in logits[0].masked_fill(~mask[0], -inf).split(nvec))
    assert_follows((action[:, 0] * 6 + action[:, 1]).bincount(minlength=24), first.outer(second).flatten())


def test_a_wide_head_is_drawn_from_its_softmax(device):
    logits, mask, _, _, nvec = simple(1, (100,), device)
    action = flat.sample(logits, mask, 1, nvec, 400)[0]
    assert_follows(action.flatten().bincount(minlength=100), logits.masked_fill(~mask, -inf).softmax(1)[0])


@pytest.mark.parametrize(("n", "draws"), [(7, 500), (32, 500), (100, 100), (2100, 16)])
def test_evenly_spaced_noise_gives_each_action_its_share(fused, n, draws):
    name, device = fused
    logits, mask = torch.randn(1, n), torch.zeros(1, n, dtype=torch.bool)
    mask[0, torch.linspace(1, n - 1, 5).long()] = True
    noise = (torch.arange(draws, dtype=torch.float64) + 0.5).reshape(-1, 1, 1) / draws
    action = backends.load(name).sample(
        kernels.Operands(logits.to(device), mask.to(device), 1, (n,)), noise.to(device)
    )[0]
    shares = logits.masked_fill(~mask, -inf).softmax(1)[0] * draws
    assert (action.cpu().flatten().bincount(minlength=n) - shares).abs().max() <= 1


@pytest.mark.parametrize("n", [6, 130, 2100])
def test_the_ends_of_the_noise_never_reach_a_slot_of_probability_zero(fused, n):
    name, device = fused
    logits, mask = torch.randn(16, n, device=device), torch.ones(1, n, dtype=torch.bool, device=device)
    mask[0, 0] = mask[0, -1] = False
    logits[:, 1], logits[:, -2] = -inf, -1e30
    noise = torch.tensor([0, 1 - 2**-53], dtype=torch.float64, device=device).repeat_interleave(16)
    action = backends.load(name).sample(kernels.Operands(logits, mask, 1, (n,)), noise.reshape(2, 16, 1))[0]
    assert action.min() >= 2 and action.max() < n - 2


@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("n", [5, 150])
def test_a_bad_row_gives_a_legal_action_and_nan(device, bad, n):
    logits, mask = torch.zeros(3, n, device=device), torch.arange(n, device=device)[None] % 2 == 1
    logits[0, 3] = logits[1] = bad
    action, log_prob = flat.sample(logits, mask, 1, (n,), 20)
    assert mask[0, action].all()
    assert log_prob[:, :2].isnan().all() and log_prob[:, 2].isfinite().all()


def test_the_seed_reproduces_samples(device):
    logits, mask, _, _, nvec = simple(50, device=device)

    def draw(seed):
        torch.manual_seed(seed)
        return [flat.sample(logits, mask, 1, nvec, 1)[0].tolist() for _ in range(2)]

    assert draw(1) == draw(1) != draw(2)
    assert draw(1)[0] != draw(1)[1]


def test_zero_draws(device):
    logits, mask, _, _, nvec = simple(device=device)
    assert [x.shape for x in flat.sample(logits, mask, 1, nvec, 0)] == [(0, 5, 1), (0, 5)]
