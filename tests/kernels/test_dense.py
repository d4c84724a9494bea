"""`softmax`, `cross_entropy` and `kl_divergence`, and the stretches that the loops skip."""

from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests import oracle
from torchrl_shapes import kernels
from torchrl_shapes.kernels import Operands, bits

from . import flat
from .cases import Case, assert_matches_oracle, cases, simple
from .conftest import INTERPRETED

some = settings(max_examples=settings().max_examples // (5 if INTERPRETED else 2))


def with_gradients(function, inputs, weights):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return [
        x.detach().cpu().double() for x in (result, *torch.autograd.grad(result, inputs, weights.to(result)))
    ]


def assert_same(ours, theirs, inputs, weights):
    found = with_gradients(ours, inputs, weights)
    wanted = with_gradients(theirs, [x.cpu().double() for x in inputs], weights)
    assert_close(found[0], wanted[0], rtol=2e-5, atol=2e-5)
    rtol = max(1e-4, *(torch.finfo(x.dtype).eps for x in inputs))
    assert_close(found[1:], wanted[1:], rtol=rtol, atol=1e-4)


def of(case, logits):
    return case.operands()._replace(logits=logits)


def assert_softmax(case, floor):
    mask = case.row_masks().cpu()

    def theirs(x):
        log, live = oracle.log_probs(x, mask, case.nvec)
        return torch.where(live, log.exp() if floor is None else log, floor or 0)

    weights = torch.where(mask, torch.randn(mask.shape), nan)  # as after `log(probs)`
    assert_same(lambda x: kernels.softmax(of(case, x), floor), theirs, [case.logits], weights)


def assert_cross_entropy(case):
    mask = case.row_masks().cpu()
    target = torch.rand(mask.shape) * (mask & (case.logits.cpu() != -inf)) * (torch.rand(mask.shape) < 0.7)
    assert_same(
        lambda x, w: kernels.cross_entropy(of(case, x), w),
        lambda x, w: -(w * oracle.log_probs(x, mask, case.nvec)[0]).sum(-1),
        [case.logits, target.to(case.logits.device)],
        torch.randn(len(mask)),
    )


def assert_kl(case):
    mask = case.row_masks()
    own = mask & (case.logits != -inf) & (torch.rand(mask.shape, device=mask.device) < 0.8)
    assert_same(
        lambda x, y: kernels.kl_divergence(Operands(y, own, 1, case.nvec), of(case, x)),
        lambda x, y: oracle.kl(y, own.cpu(), x, mask.cpu(), case.nvec),
        [case.logits, torch.where(own, torch.randn_like(own, dtype=torch.float32), nan)],
        torch.randn(len(mask)),
    )


@some
@given(case=cases(), floor=st.sampled_from([None, -inf, -7.0]))
def test_softmax_equals_the_oracle(device, case, floor):
    assert_softmax(case.to(device), floor)


@some
@given(case=cases())
def test_divergences_equal_the_oracle(device, case):
    assert_cross_entropy(case.to(device))
    assert_kl(case.to(device))


@pytest.mark.parametrize("nvec", [(256,), (1024,), (3, 1300), (2101, 257), (40,), (6, 4, 49)])
@pytest.mark.parametrize("share", [0.004, 0.05])
def test_stretches_and_rows_with_nothing_legal(device, nvec, share):
    mask = torch.rand(19 if sum(nvec) < 99 else 4, sum(nvec)) < share
    mask[0], mask[1, -1], mask[2, 0] = False, True, True
    action = torch.stack([part.byte().argmax(-1) for part in mask.split(nvec, -1)], -1)
    case = Case(torch.where(mask, torch.randn(mask.shape), nan), mask, action, 1, nvec).to(device)
    assert_matches_oracle(case)
    assert_softmax(case, None)
    assert_cross_entropy(case)
    assert_kl(case)
    actions, log_probs = flat.sample(case.logits, case.mask, 1, nvec, 1)
    assert_close(
        log_probs[0].cpu().double(), oracle.log_prob(case.logits.cpu(), mask, actions[0].cpu(), nvec)
    )


@pytest.mark.parametrize("n", [257, 1029, 2048])
def test_a_packed_mask_is_scanned_from_any_bit(n):
    """Each row has one legal slot, and starts at another bit of a byte."""
    mask, logits = torch.eye(n, dtype=torch.bool), torch.randn(n, n)
    for table in mask, bits.pack(mask):
        assert kernels.softmax(Operands(logits, table, 1, (n,))).equal(mask.float())


@pytest.mark.parametrize("weight", [0.5, -1, nan])
@pytest.mark.parametrize("n", [3, 600])
def test_weight_on_a_dead_slot_is_infinite(device, weight, n):
    logits, mask, target = torch.zeros(4, n), (torch.arange(n) < 2).repeat(4, 1), torch.zeros(4, n)
    mask[1], logits[2, 1] = False, -inf
    target[0, -1] = target[1, 0] = target[2, 1] = weight
    found = kernels.cross_entropy(Operands(logits.to(device), mask.to(device), 1, (n,)), target.to(device))
    assert found.tolist() == [inf, inf, inf, 0]


def test_kl_of_equals_of_a_smaller_support_and_of_nan(device):
    case = simple(3, (300,), device)
    q = case.operands()
    assert not kernels.kl_divergence(q, q).any()
    assert kernels.kl_divergence(q._replace(mask=torch.ones_like(q.mask)), q).isposinf().all()
    bad = q._replace(logits=q.logits.scatter(1, case.action, nan))
    assert kernels.kl_divergence(bad, q).isnan().all() and kernels.kl_divergence(q, bad).isnan().all()
    assert kernels.softmax(bad)[q.mask].isnan().all() and not kernels.softmax(bad)[~q.mask].any()


def everything(case):
    def function(x):
        q, p = of(case, x), of(case, x.sin())
        weights = kernels.softmax(p)
        return (
            kernels.kl_divergence(p, q)
            + kernels.cross_entropy(q, weights)
            + kernels.softmax(q, 0.0).square().sum(-1)
        )

    return function


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.autograd.functional.hessian(lambda x: f(x).sum(), x),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.func.jacfwd(f)(x),
        lambda f, x: torch.autograd.functional.jacobian(
            torch.compile(f, fullgraph=True, backend="aot_eager"), x
        ),
    ],
    ids=["second derivatives", "batched", "forward mode", "compiled"],
)
def test_with_the_rest_of_pytorch(transform):
    torch.compiler.reset()
    case = simple(3, (2, 4))
    with kernels.use_backend("reference"):
        wanted = transform(everything(case), case.logits)
    assert_close(transform(everything(case), case.logits), wanted, rtol=1e-4, atol=1e-4)
