"""One suite for every distribution and every way to build it, against the float64 oracle."""

from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import kl_divergence
from torch.nn.functional import one_hot
from torch.testing import assert_close

from torchrl_shapes import MaskedCategorical, MaskedMultiCategorical, MaskedOneHotCategorical

from .. import oracle
from ..strategies import batches, legal_rows, restrided, seeds, sizes
from ..versions import slow_on_every_version

pytestmark = pytest.mark.filterwarnings("ignore::torchrl_shapes.ShapeWarning")
FORMS = ["index", "probs", "indices", "probs indices", "one-hot", "one-hot indices", "multi"]
every_form = pytest.mark.parametrize("form", FORMS)


class Case:
    def __init__(self, form, data, dtype=torch.float32, empty=0.15):
        torch.manual_seed(data.draw(seeds))
        self.form, self.batch = form, data.draw(batches())
        self.nvec = data.draw(st.lists(sizes, min_size=1, max_size=3 if form == "multi" else 1))
        self.n = sum(self.nvec)
        self.mask, self.index = legal_rows(self.batch, self.nvec, empty)
        self.logits = (torch.randn(*self.batch, self.n) * 2).to(dtype).requires_grad_()

    def build(self, logits, mask):
        if self.form == "multi":
            return MaskedMultiCategorical(logits, mask=mask, nvec=self.nvec)
        kwargs = {"probs": logits.exp()} if "probs" in self.form else {"logits": logits}
        if "indices" in self.form:
            listed = torch.where(mask.bool(), torch.arange(self.n), -1)
            kwargs |= {"indices": torch.cat([listed.flip(-1), listed], -1), "padding_value": -1}
        else:
            kwargs["mask"] = mask
        return (MaskedOneHotCategorical if "one-hot" in self.form else MaskedCategorical)(**kwargs)

    def encode(self, index):
        if self.form == "multi":
            return index
        return one_hot(index[..., 0], self.n) if "one-hot" in self.form else index[..., 0]

    def decode(self, action):
        if self.form == "multi":
            return action
        return action.argmax(-1, keepdim=True) if "one-hot" in self.form else action.unsqueeze(-1)


def gradient(log_prob, entropy, logits):
    weights = torch.linspace(-2, 3, log_prob.numel())
    return torch.autograd.grad(
        (weights * log_prob.flatten() + weights.flip(0) * entropy.flatten()).sum(), logits
    )[0]


@slow_on_every_version
@every_form
@given(st.data())
def test_values_and_gradients_on_any_layout(form, data):
    dtypes = [torch.float32, torch.float64] + [torch.bfloat16, torch.float16] * ("probs" not in form)
    case = Case(form, data, dtype := data.draw(st.sampled_from(dtypes)))
    left, right = data.draw(restrided(case.batch)), data.draw(restrided(case.batch))
    mask = case.mask.to(data.draw(st.sampled_from([torch.bool, torch.int8, torch.int64, torch.float32])))
    dist = case.build(case.logits.reshape(*left, case.n), mask.reshape(*right, case.n))
    batch = right if len(right) > len(left) else left
    action = case.encode(case.index.reshape(*batch, len(case.nvec)))
    action = action.to(data.draw(st.sampled_from([torch.int64, torch.int32, torch.uint8, torch.float32])))

    found = dist.log_prob(action), dist.entropy()
    expected = (
        oracle.log_prob(case.logits, case.mask, case.index, case.nvec),
        oracle.entropy(case.logits, case.mask, case.nvec),
    )
    tolerance = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    close = {"atol": tolerance, "rtol": tolerance}
    assert dist.batch_shape == batch
    for ours, right_value in zip(found, expected, strict=True):
        assert ours.dtype == torch.promote_types(dtype, torch.float32)
        assert_close(
            ours.double(), right_value.reshape(batch), atol=min(tolerance, 2e-5), rtol=min(tolerance, 2e-5)
        )
    assert_close(gradient(*found, case.logits), gradient(*expected, case.logits), **close)


@every_form
@given(st.data(), st.sampled_from([(), (1,), (3,), (2, 3)]))
def test_samples_are_legal_and_scored(form, data, sample_shape):
    case = Case(form, data)
    dist = case.build(case.logits, case.mask)
    action = dist.sample(sample_shape)
    index = case.decode(action)
    assert index.shape == (*sample_shape, *case.batch, len(case.nvec))
    shape = (*sample_shape, *case.batch, case.n)
    expected = oracle.log_prob(case.logits.expand(shape), case.mask.expand(shape), index, case.nvec).float()
    assert expected.isfinite().all()
    assert_close(dist.log_prob(action), expected)
    assert_close(dist.expand(shape[:-1]).log_prob(action), expected)
    with torch.no_grad():
        assert_close(dist.log_prob(action), expected)
    for head, mask in enumerate(case.mask.split(case.nvec, -1)):
        assert not (index[..., head] * ~mask.any(-1)).any()


@every_form
@given(st.data())
def test_mode_is_the_best_legal_action(form, data):
    case = Case(form, data)
    heads = case.logits.masked_fill(~case.mask, -inf).split(case.nvec, -1)
    expected = case.encode(torch.stack([head.argmax(-1) for head in heads], -1))
    dist = case.build(case.logits, case.mask)
    assert_close(dist.mode, expected)
    assert_close(dist.deterministic_sample, expected)


@pytest.mark.parametrize("form", [form for form in FORMS if "probs" not in form])
@given(st.data(), st.sampled_from([nan, inf, -inf, 1e30]))
def test_masked_logits_have_no_effect_and_no_gradient(form, data, junk):
    case = Case(form, data)
    results = []
    for logits in (case.logits, case.logits.detach().masked_fill(~case.mask, junk).requires_grad_()):
        dist = case.build(logits, case.mask)
        found = dist.log_prob(case.encode(case.index)), dist.entropy()
        results.append((*found, dist.probs, dist.mode, gradient(*found, logits)))
    assert_close(*results, atol=0, rtol=0)
    assert not results[1][-1][~case.mask].any()


@every_form
@given(st.data())
def test_permuting_rows_permutes_results(form, data):
    case = Case(form, data)
    order = torch.randperm(case.logits.shape[:-1].numel())
    logits, mask, index = (x.reshape(len(order), -1) for x in (case.logits, case.mask, case.index))
    plain, moved = case.build(logits, mask), case.build(logits[order], mask[order])
    assert_close(moved.log_prob(case.encode(index[order])), plain.log_prob(case.encode(index))[order])
    assert_close(moved.entropy(), plain.entropy()[order])


@slow_on_every_version
@every_form
@given(st.data())
def test_kl_is_exact_with_finite_gradients(form, data):
    case = Case(form, data, torch.float64)
    other = torch.randn_like(case.logits).requires_grad_()
    other_mask = case.mask ^ (torch.rand(case.mask.shape) < 0.15)
    found = kl_divergence(case.build(case.logits, case.mask), case.build(other, other_mask))
    expected = oracle.kl(case.logits, case.mask, other, other_mask, case.nvec)
    assert_close(found, expected)
    ours, right = (
        torch.autograd.grad(2 * kl[kl.isfinite()].sum(), (case.logits, other), materialize_grads=True)
        for kl in (found, expected)
    )
    assert_close(ours, right)


@every_form
def test_samples_follow_the_probabilities(form):
    case = Case.__new__(Case)
    case.form, case.nvec, case.n = form, [5], 5
    logits, mask = torch.tensor([0.0, 9.0, 1.0, -1.0, 0.5]), torch.tensor([1, 0, 1, 1, 1]).bool()
    counts = case.decode(case.build(logits, mask).sample((40_000,))).flatten().bincount(minlength=5)
    assert_close(counts / 40_000, logits.masked_fill(~mask, -inf).softmax(0), atol=0.01, rtol=0)
