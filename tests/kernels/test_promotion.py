"""Results are float32, or float64 if an operand is."""

import itertools
from math import log

import pytest
import torch
from tensordict import TensorDict
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from torchrl_shapes import (
    MaskedCategorical,
    MaskedComposite,
    MaskedMultiCategorical,
    MaskedOneHotCategorical,
    MaskedPlackettLuce,
    masked_cross_entropy,
)
from torchrl_shapes.kernels import backends

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LEGAL = torch.ones(3, 9, dtype=torch.bool)


def wide(*dtypes):
    return torch.float64 if torch.float64 in dtypes else torch.float32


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
    assert_like(found, wanted, wide(own, other))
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
    assert_like(kl_divergence(build(p), build(q)), wanted, wide(left, right))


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


HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_16_bit_logits_of_many_actions_give_the_policy_gradient_of_float64(device, dtype, temperature):
    if (dtype, backends.state.forced) == (torch.float16, "numba"):
        pytest.skip("Numba takes no float16")
    torch.manual_seed(0)
    logits, mask = torch.randn(8, 8000).to(device, dtype), (torch.rand(8, 8000) < 0.9).to(device)
    action, advantage = mask.byte().argmax(-1), torch.randn(8).to(device)

    def exact(x):
        return Categorical(logits=(x.double() / temperature).masked_fill(~mask, -1e4))

    def results(build, x):
        dist = build(x.requires_grad_())
        log_prob, entropy = dist.log_prob(action), dist.entropy()
        ratio = (log_prob - exact(x.detach()).log_prob(action).float()).exp()
        return log_prob, entropy, *torch.autograd.grad((ratio * advantage).sum(), x)

    *found, grad = results(lambda x: MaskedCategorical(x, mask=mask, temperature=temperature), logits)
    *wanted, exact_grad = results(exact, logits.detach().double())
    assert_close(found, [x.float() for x in wanted], rtol=0, atol=1e-5)
    assert (grad - exact_grad).norm() < torch.finfo(dtype).eps * exact_grad.norm()


BUILDERS = {
    "categorical": single,
    "multi": multi,
    "composite": composite,
    "probs": lambda x: MaskedCategorical(probs=x, mask=LEGAL),
    "indices": lambda x: MaskedCategorical(x, indices=torch.tensor([0, 2, 7])),
    "one-hot": lambda x: MaskedOneHotCategorical(x, mask=LEGAL),
    "slate": lambda x: MaskedPlackettLuce(x, mask=LEGAL, k=3),
    "expanded": lambda x: MaskedCategorical(x, mask=LEGAL, temperature=0.3).expand((2, 3)),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_16_bit_logits_give_the_results_of_their_float32_copy(name, is_autocast, dtype):
    def results(x):
        torch.manual_seed(0)
        dist = BUILDERS[name](x)
        tables = [] if name == "composite" else [dist.probs, dist.logits]
        found = [dist.log_prob(dist.mode), dist.entropy(), *tables]
        return [x if isinstance(x, torch.Tensor) else x.to_dict() for x in found]

    scores = (torch.rand(3, 9) + 0.01).to(dtype)
    with torch.autocast("cpu", enabled=is_autocast):
        found = results(scores)
    assert_close(found, results(scores.float()))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_a_straight_through_sample_feeds_a_network_of_the_same_dtype(dtype, temperature):
    logits = torch.randn(3, 9, dtype=dtype, requires_grad=True)
    sample = MaskedOneHotCategorical(logits, mask=LEGAL, temperature=temperature).rsample()
    torch.nn.Linear(9, 1, dtype=dtype)(sample).sum().backward()
    assert sample.sum(-1).eq(1).all() and logits.grad.any()
