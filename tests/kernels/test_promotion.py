"""Cross-entropy and KL of mixed dtypes promote as PyTorch's own ops do."""

import itertools
from math import log

import pytest
import torch
from tensordict import TensorDict
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from torchrl_shapes import MaskedCategorical, MaskedComposite, MaskedMultiCategorical, masked_cross_entropy

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LEGAL = torch.ones(3, 9, dtype=torch.bool)


def assert_like(found, wanted, dtype):
    assert found.dtype == dtype
    assert_close(found.double(), wanted, rtol=max(1e-5, 2 * torch.finfo(dtype).eps), atol=1e-5)


@pytest.mark.parametrize("is_listed", [False, True])
def test_counts_in_float32_do_not_overflow_half_logits(is_listed):
    indices = torch.arange(4672) if is_listed else None
    found = masked_cross_entropy(torch.zeros(4672).half(), None, torch.full((4672,), 2.0), indices=indices)
    assert_close(found, torch.tensor(2 * 4672 * log(4672)))


@pytest.mark.parametrize(("own", "other"), [*itertools.product(FLOATS, [*FLOATS, torch.int64, torch.bool])])
def test_cross_entropy(own, other):
    logits, target = torch.randn(3, 9).to(own).requires_grad_(), (3 * torch.rand(3, 9)).to(other)
    inputs = [logits, target.requires_grad_()] if other.is_floating_point else [logits]
    found, wanted = (
        masked_cross_entropy(logits, None, target),
        -(target * logits.double().log_softmax(-1)).sum(-1),
    )
    assert_like(found, wanted, (logits * target).dtype)
    for x, *grads in zip(
        inputs, *(torch.autograd.grad(y.sum(), inputs) for y in (found, wanted)), strict=True
    ):
        assert_like(grads[0], grads[1].double(), x.dtype)


def single(logits):
    return MaskedCategorical(logits, mask=LEGAL)


def multi(logits):
    return MaskedMultiCategorical(logits, mask=LEGAL, nvec=[9])


def composite(logits):
    params = TensorDict({"move": {"logits": logits, "mask": LEGAL}}, [3])
    return MaskedComposite(params, {"move": MaskedCategorical})


@pytest.mark.parametrize(("left", "right"), [*itertools.product(FLOATS, FLOATS)])
@pytest.mark.parametrize("build", [single, multi, composite])
def test_kl(left, right, build):
    p, q = torch.randn(3, 9).to(left), torch.randn(3, 9).to(right)
    wanted = kl_divergence(Categorical(logits=p.double()), Categorical(logits=q.double()))
    assert_like(kl_divergence(build(p), build(q)), wanted, (p * q).dtype)


def test_kl_with_a_plain_categorical():
    half, full = single(torch.randn(3, 9).bfloat16()), Categorical(logits=torch.randn(3, 9))
    assert kl_divergence(half, full).dtype == kl_divergence(full, half).dtype == torch.float32


@pytest.mark.parametrize("other", FLOATS)
def test_under_autocast_no_result_is_narrower_than_float32(other):
    logits, target = torch.randn(3, 9).bfloat16(), torch.rand(3, 9).to(other)
    with torch.autocast("cpu"):
        found = masked_cross_entropy(logits, None, target)
        divergence = kl_divergence(single(logits), single(target))
    assert found.dtype == divergence.dtype == torch.promote_types(other, torch.float32)
