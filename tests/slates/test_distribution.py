"""`MaskedPlackettLuce` against enumeration, and against the shape contract."""

import pickle
from copy import deepcopy
from itertools import product
from math import inf, log, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from torchrl_shapes import MaskedCategorical, MaskedPlackettLuce, ShapeError, ShapeWarning, use_backend

from ..strategies import batches, restrided, seeds, sizes
from . import by_hand

LOWEST = torch.finfo(torch.float32).min


def draw(seed, batch, n, dtype=torch.float64):
    """Logits with `-inf` in some slots and NaN in forbidden ones, and a mask that may be empty."""
    torch.manual_seed(seed)
    mask, logits = torch.rand(*batch, n) < 0.75, 2 * torch.randn(*batch, n, dtype=dtype)
    logits = logits.masked_fill(torch.rand(*batch, n) < 0.1, -inf).masked_fill(~mask, nan)
    return logits.requires_grad_(), mask


def gradient(result, logits):
    return torch.autograd.grad(result.sum(), logits, retain_graph=True)[0]


def unmasked(logits, k, **options):
    return MaskedPlackettLuce(logits, mask=torch.ones_like(logits, dtype=torch.bool), k=k, **options)


@given(seeds, batches(max_rank=2), sizes, sizes, batches(max_rank=1), st.booleans())
def test_log_prob_and_its_gradient(seed, batch, n, k, lead, is_double):
    logits, mask = draw(seed, batch, n, torch.float64 if is_double else torch.float32)
    dist = MaskedPlackettLuce(logits, mask=mask, k=k)
    slate = dist.sample(lead)
    assert (dist.batch_shape, dist.event_shape, slate.shape) == (batch, (k,), (*lead, *batch, k))
    assert dist.support.check(slate).all() and dist.entropy().shape == batch
    found, weights = dist.log_prob(slate), torch.randn(lead + batch)
    wanted = by_hand.log_probs(*(x.expand(*lead, *batch, n) for x in (logits, mask)), slate)
    assert_close(found, wanted.to(logits.dtype))
    assert_close(gradient(found * weights, logits), gradient(wanted * weights, logits))


@given(seeds, sizes, sizes)
def test_exactly_the_real_slates_have_a_probability(seed, n, k):
    logits, mask = draw(seed, (), n)
    every, real = [*map(list, product(range(-1, n), repeat=k))], by_hand.slates(logits, mask, k)
    # Under vmap, a malformed slate gives NaN in place of an error.
    found = torch.func.vmap(MaskedPlackettLuce(logits, mask=mask, k=k).log_prob)(torch.tensor(every))
    if not by_hand.live(logits, mask):
        assert (found == 0).all()
        return
    assert [slate for slate, x in zip(every, found, strict=True) if x.isfinite()] == real
    assert_close(found[found.isfinite()].exp().sum().item(), 1.0)
    for slate, x in zip(every, found, strict=True):
        items = [item for item in slate if item >= 0]
        assert x.isnan() == (len(set(items)) < len(items) or slate[: len(items)] != items)


@given(seeds, sizes, sizes, st.sampled_from([0, 120]), st.booleans())
def test_the_entropy_and_its_derivatives_are_unbiased(seed, n, k, lead, is_double):
    logits, mask = draw(seed, (), n, torch.float64 if is_double else torch.float32)
    raised = logits + lead * (torch.arange(n) == seed % n)
    # It draws two slates for each row. Here each possible pair gets a row.
    pairs = torch.tensor([*product(by_hand.slates(logits, mask, k), repeat=2)]).transpose(0, 1)
    dist = MaskedPlackettLuce(raised, mask=mask, k=k).expand(pairs.shape[1:2])
    dist.sample = lambda shape: pairs.reshape(*shape, -1, k)
    chance = by_hand.log_probs(*(x.expand(*pairs.shape[:2], n) for x in (raised.detach(), mask)), pairs)
    found, wanted = (chance.sum(0).exp() * dist.entropy()).sum(), by_hand.entropy(raised, mask, k)
    tolerance = {"atol": 1e-10 if is_double else 2e-5, "rtol": 0}
    assert_close(found, wanted, **tolerance)
    slopes = [torch.autograd.grad(x, logits, create_graph=True)[0] for x in (found, wanted)]
    assert_close(*slopes, **tolerance)
    assert_close(*(gradient((x * torch.arange(n).cos()).sum(), logits) for x in slopes), **tolerance)


def test_a_uniform_policy_has_an_entropy_with_no_noise():
    logits = torch.zeros(50, 6, dtype=torch.float64, requires_grad=True)
    entropy = unmasked(logits, 4).entropy()
    assert_close(entropy, torch.full_like(entropy, log(6 * 5 * 4 * 3)))
    assert_close(gradient(entropy, logits), torch.zeros_like(logits))


def test_one_item_is_a_categorical():
    logits, mask = draw(0, (20,), 4)
    ours, single = MaskedPlackettLuce(logits, mask=mask, k=1), MaskedCategorical(logits, mask=mask)
    assert_close(ours.log_prob(ours.mode), single.log_prob(single.mode))
    assert_close((ours.entropy(), ours.probs), (single.entropy(), single.probs))


@pytest.mark.parametrize(
    "logits", [[1.0, 0, -1, 0.5], [120.0, 0, 1, 2], [1e9, 0, 1, 2], [0, LOWEST, LOWEST, LOWEST], [1e7] * 4]
)
def test_samples_have_their_probabilities(logits):
    logits, count = torch.tensor(logits), 20_000
    dist = unmasked(logits, 3)
    drawn, every = dist.sample((count,)), torch.tensor(by_hand.slates(logits, dist.mask, 3))
    shares = (drawn[:, None] == every).all(-1).double().mean(0)
    wanted = torch.stack([by_hand.log_prob(logits, dist.mask, x) for x in every.tolist()]).exp()
    assert ((shares - wanted).abs() <= 4.5 * (wanted / count).sqrt()).all()
    assert_close(dist.log_prob(every).exp(), wanted.float())
    assert gradient(unmasked(logits.requires_grad_(), 3).entropy(), logits).isfinite().all()


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("k", [2, 3, 5])
def test_one_logit_far_above_the_rest(backend, k):
    logits, mask = torch.tensor([0.3, 120, -0.4, 1, 0]), torch.ones(5, dtype=torch.bool)
    slates = torch.tensor(by_hand.slates(logits, mask, k))
    logits, mask = logits.repeat(len(slates), 1).requires_grad_(), mask.repeat(len(slates), 1)
    with use_backend(backend):
        found = MaskedPlackettLuce(logits, mask=mask, k=k).log_prob(slates)
        wanted = by_hand.log_probs(logits, mask, slates)
        assert_close(found, wanted.float(), atol=1e-6, rtol=1e-6)
        assert_close(gradient(found, logits), gradient(wanted, logits), atol=2e-5, rtol=0)


def test_other_derivatives():
    logits, slate = torch.randn(2, 5, dtype=torch.float64, requires_grad=True), torch.tensor([[4, 0, 2]] * 2)

    def score(x):
        return unmasked(x, 3).log_prob(slate)

    assert torch.autograd.gradcheck(score, logits, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(score, logits)


@given(seeds, st.sampled_from([1, 3, 40]), st.sampled_from([1, 3, 20]))
def test_the_mode_takes_the_first_on_a_tie(seed, n, k):
    logits, mask = draw(seed, (3,), n)
    dist = MaskedPlackettLuce(logits := logits.round(), mask=mask, k=k)
    wanted = [(by_hand.best_first(*row) + [-1] * k)[:k] for row in zip(logits, mask, strict=True)]
    assert dist.mode.tolist() == dist.deterministic_sample.tolist() == wanted


@given(st.data(), seeds, batches(max_rank=2), sizes, st.sampled_from([torch.bool, torch.int8, torch.float32]))
@torch.no_grad()
def test_size_one_axes_and_dtypes_change_no_number(data, seed, batch, k, dtype):
    logits, mask = draw(seed, batch, 3)
    slate = MaskedPlackettLuce(logits, mask=mask, k=k).sample()
    left, right = (data.draw(restrided(batch)) for _ in range(2))
    dist = MaskedPlackettLuce(logits.reshape(*left, 3), mask=mask.reshape(*right, 3).to(dtype), k=k)
    assert dist.batch_shape == (right if len(right) > len(left) else left) == dist.mode.shape[:-1]
    found = dist.log_prob(slate.to(torch.int16 if dtype == torch.bool else dtype))
    assert_close(found.flatten(), by_hand.log_probs(logits, mask, slate).flatten())


def test_shared_and_ambiguous_masks():
    logits, mask = torch.randn(5, 2, 4, requires_grad=True), torch.rand(5, 4) < 0.7
    dist = MaskedPlackettLuce(logits, mask=mask, k=2)
    wanted = by_hand.log_probs(logits, mask[:, None].expand(5, 2, 4), slate := dist.sample())
    assert_close(dist.log_prob(slate), wanted.float())
    with pytest.raises(ShapeError, match="two ways"):
        MaskedPlackettLuce(torch.zeros(5, 5, 4), mask=mask, k=2)
    with pytest.warns(ShapeWarning):
        MaskedPlackettLuce(logits[:, 0], mask=mask[:, None], k=2)


@pytest.mark.parametrize(
    ("slate", "message"),
    [
        ([0, 0], "repeats an item"),
        ([-1, 0], "one after -1"),
        ([0, 4], "from -1 to 3"),
        ([0, -100], "from -1 to 3"),
        ([0, 0.5], "from -1 to 3"),
        ([0, nan], "from -1 to 3"),
        ([0, 1, 2], "does not fit"),
    ],
)
def test_what_is_no_slate_is_refused(slate, message):
    with pytest.raises(ShapeError, match=message):
        unmasked(torch.zeros(4), 2).log_prob(torch.tensor(slate))


@pytest.mark.parametrize("slate", [[3, 0], [0, 3], [0, -1], [-1, -1]])
@pytest.mark.parametrize("neg_inf", [-inf, -50.0])
def test_an_impossible_slate_has_neg_inf_and_no_gradient(slate, neg_inf):
    logits = torch.tensor([0, 1, 2, nan], requires_grad=True)
    dist = MaskedPlackettLuce(logits, mask=torch.arange(4) < 3, k=2, neg_inf=neg_inf)
    found = dist.log_prob(torch.tensor(slate))
    assert found == neg_inf and not gradient(found, logits).any()


@pytest.mark.parametrize(("bad", "k"), [*product([nan, inf], [1, 2, 4])])
def test_a_bad_legal_logit_shows_and_samples_stay_legal(bad, k):
    dist = MaskedPlackettLuce(torch.tensor([0, 1, bad, 2]), mask=torch.arange(4) > 0, k=k)
    every = by_hand.slates(torch.zeros(4), dist.mask, k)
    assert dist.sample().tolist() in every and dist.mode.tolist() in every
    assert dist.log_prob(torch.tensor(every)).isnan().all() and dist.entropy().isnan()


def test_bad_arguments():
    logits, mask = torch.zeros(3), torch.zeros(3, dtype=torch.bool)
    for k in 0, -1, 2.0, True, None:
        with pytest.raises(ShapeError, match="k is"):
            MaskedPlackettLuce(logits, mask=mask, k=k)
    with pytest.raises(ShapeError, match="additive"):
        MaskedPlackettLuce(logits, mask=torch.tensor([0, -inf, 0]), k=2)
    with pytest.raises(ShapeError, match="allows no action"):
        MaskedPlackettLuce(logits, mask=mask, k=2, on_empty="raise")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    logits, mask = draw(0, (9,), 5, dtype)
    dist = MaskedPlackettLuce(logits, mask=mask, k=3)
    assert_close(dist.log_prob(dist.mode), by_hand.log_probs(logits, mask, dist.mode).float())
    assert dist.entropy().dtype == torch.float32


def test_no_rows():
    dist = unmasked(torch.zeros(0, 4, requires_grad=True), 2)
    assert dist.log_prob(dist.sample()).shape == dist.entropy().shape == dist.mode.shape[:-1] == (0,)


def test_a_slate_from_inference_mode_trains():
    logits, mask = draw(0, (1,), 5, torch.float32)
    with torch.inference_mode():
        slate, stored = MaskedPlackettLuce(logits, mask=mask, k=3).sample(), mask.clone()
    found = gradient(MaskedPlackettLuce(logits, mask=stored, k=3).log_prob(slate), logits)
    assert_close(found, gradient(by_hand.log_probs(logits, mask, slate), logits))


def test_copies():
    logits, mask = draw(0, (3,), 4)
    dist = MaskedPlackettLuce(logits.detach(), mask=mask, k=2)
    wanted = by_hand.log_probs(logits, mask, slate := dist.sample())
    mask.logical_not_()
    for other in dist, deepcopy(dist), pickle.loads(pickle.dumps(dist)):
        assert_close(other.log_prob(slate), wanted)
    assert_close(dist.expand((2, 3)).log_prob(slate.expand(2, 3, 2)), wanted.expand(2, 3))
    logits.detach().add_(1)
    with pytest.raises(ShapeError, match="changed in place"):
        dist.log_prob(slate)
