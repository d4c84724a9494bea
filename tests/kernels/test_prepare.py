"""A temperature on each back end, and what it costs on the CPU."""

from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from benchmarks.measure import peak_bytes
from tests import oracle
from torchrl_shapes import MaskedCategorical, MaskedMultiCategorical
from torchrl_shapes.kernels import backends, prepare_ops

from .cases import cases, simple


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch, device):
    """The CPU gives small inputs no node of ours."""
    if request.param == "large":
        if backends.state.forced == "triton":
            pytest.skip("Triton takes one path")
        monkeypatch.setattr(prepare_ops, "_SMALL", 0)


@pytest.mark.parametrize("temperature", [0.5, 1e-8, torch.tensor([0.5, 0.25])])
@pytest.mark.parametrize("level", ["min", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_extreme_logits_are_uniform(device, size, temperature, level, dtype):
    mask = torch.tensor([True, False, True, True, True], device=device)
    logits = torch.full((2, 5), getattr(torch.finfo(dtype), level), dtype=dtype, device=device) * mask
    temperature = temperature.to(device) if isinstance(temperature, torch.Tensor) else temperature
    dist = MaskedCategorical(logits, mask=mask, temperature=temperature)
    assert dist.probs.tolist() == [[0.25, 0, 0.25, 0.25, 0.25]] * 2


@settings(max_examples=15)
@given(case=cases(), kind=st.sampled_from(["number", "rows", "learned"]), is_clean=st.booleans())
def test_values_and_gradients_equal_the_oracle(device, size, case, kind, is_clean):
    mask, nvec = case.row_masks(), case.nvec
    logits = torch.randn(mask.shape) if is_clean else case.logits.float()
    live = mask & (logits != -inf)
    action = torch.stack([part.byte().argmax(-1) for part in live.split(nvec, -1)], -1)
    heat = torch.full((len(mask), 1), 0.75) if kind == "number" else torch.rand(len(mask), 1) + 0.5

    def ours(x, t):
        dist = MaskedMultiCategorical(
            x, mask=mask.to(device), nvec=nvec, temperature=0.75 if kind == "number" else t
        )
        return dist.log_prob(action.to(device)) + dist.entropy() + dist.probs[:, 0]

    def theirs(x, t):
        x = torch.where(live, x, 0) / t
        first = oracle.log_probs(x, live, nvec)[0][:, 0].exp() * live[:, 0]
        return oracle.log_prob(x, live, action, nvec) + oracle.entropy(x, live, nvec) + first

    def results(function, *inputs):
        wanted = [x.requires_grad_() for x in inputs[: 1 + (kind == "learned")]]
        value = function(*inputs)
        return [x.cpu().double() for x in (value, *torch.autograd.grad(value.sum(), wanted))]

    # Where plain division is safe from overflow, it rounds as dividing by hand does.
    largest = torch.where(live, logits, 0).abs().max().item()
    found = results(ours, logits.to(device, copy=True), heat.to(device, copy=True))
    assert_close(
        found, results(theirs, logits.double(), heat.double()), rtol=1e-4, atol=1e-4 + 1e-6 * largest
    )


@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize("dead", [-3.0, -inf])
def test_second_derivatives(device, size, is_learned, dead):
    logits, mask, action, _, nvec = simple(3, (5,), device)
    logits, heat = logits.masked_fill(~mask, dead), torch.rand(3, 1, device=device) + 0.5

    def ours(x, t=heat):
        dist = MaskedCategorical(x, mask=mask, temperature=t)
        return (dist.log_prob(action[:, 0]) + dist.entropy()).square().sum()

    def theirs(x, t=heat):
        x = (torch.where(mask, x, 0) / t).cpu()
        value = oracle.log_prob(x, mask.cpu(), action.cpu(), nvec) + oracle.entropy(x, mask.cpu(), nvec)
        return value.square().sum()

    inputs = (logits, heat) if is_learned else logits
    found, wanted = (torch.autograd.functional.hessian(f, inputs) for f in (ours, theirs))
    assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("nvec", [(7,), (20, 3), (1504,), (3, 2, 9) * 30])
def test_the_limits_and_a_bad_logit(device, size, nvec):
    logits, mask = simple(5, nvec, device)[:2]
    logits, mask[4] = logits.round(), False  # with ties
    mask[3, 0], logits[3, 0], logits[1, -1] = True, nan, -inf
    heat = torch.tensor([0, inf, 1e-30, 0, 0], device=device)
    dist = MaskedMultiCategorical(logits.requires_grad_(), mask=mask, nvec=nvec, temperature=heat)
    live = mask & (logits != -inf)
    heads = torch.where(live, logits.detach(), -inf).split(nvec, -1)
    best = torch.cat([torch.arange(x.shape[1], device=device) == x[0].argmax() for x in heads])
    shares = [x[1].isfinite() for x in heads], [x[2] == x[2].max() for x in heads]
    wanted = best.float(), *(torch.cat([x / x.sum().clamp_min(1) for x in parts]) for parts in shares)
    assert_close(dist.probs[:3], torch.stack(wanted))
    assert dist.entropy().isnan().tolist() == [False, False, False, True, False]
    (grad,) = torch.autograd.grad(dist.log_prob(dist.mode).sum(), logits)
    assert not grad[[0, 1, 4]].any() and grad[2].isfinite().all()


def test_a_later_write_to_the_inputs_changes_nothing(device, size):
    leaf, mask, action, _, _ = simple(3, (5,), device)
    grads = []
    for writes in False, True:
        logits, own, heat = leaf.requires_grad_() + 0, mask.clone(), torch.full((3,), 0.5, device=device)
        dist = MaskedCategorical(logits, mask=own, temperature=heat)
        if writes:
            logits.mul_(3), own.fill_(True)
        grads += torch.autograd.grad(dist.log_prob(action[:, 0]).sum(), leaf)
    assert_close(*grads)


@pytest.mark.parametrize("form", ["number", "rows"])
def test_it_takes_no_more_passes_or_memory_than_dividing_by_hand(form):
    logits, mask, action, _, _ = simple(64, (4672,))
    heat = torch.rand(64, 1) + 0.5 if form == "rows" else 0.5

    def step(by_hand):
        given = (logits / heat, 1.0) if by_hand else (logits, heat)
        dist = MaskedCategorical(given[0], mask=mask, temperature=given[1])
        return torch.autograd.grad((dist.log_prob(action[:, 0]) + dist.entropy()).sum(), logits)

    def passes(by_hand):
        """Ops on a whole table, other than views and allocations. Both sides run the same two kernels."""
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as run:
            step(by_hand)
        ops = [x for x in run.events() if x.name.startswith("aten::") and [64, 4672] in x.input_shapes]
        free = "detach", "empty", "view", "reshape", "expand", "as_strided", "alias", "resolve", "::to"
        return [x.name for x in ops if x.cpu_parent not in ops and not any(word in x.name for word in free)]

    logits.requires_grad_()
    assert_close(step(False), step(True))
    assert len(passes(False)) <= len(passes(True)) == 2
    assert peak_bytes(lambda: step(False), "cpu") <= peak_bytes(lambda: step(True), "cpu")
