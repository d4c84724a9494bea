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
from torchrl_shapes import MaskedCategorical, MaskedMultiCategorical, kernels
from torchrl_shapes.kernels import backends

from .cases import cases, simple


@pytest.mark.parametrize("temperature", [0.5, 1e-8, torch.tensor([0.5, 0.25])])
@pytest.mark.parametrize("level", ["min", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_extreme_logits_are_uniform(device, temperature, level, dtype):
    mask = torch.tensor([True, False, True, True, True], device=device)
    logits = torch.full((2, 5), getattr(torch.finfo(dtype), level), dtype=dtype, device=device) * mask
    temperature = temperature.to(device) if isinstance(temperature, torch.Tensor) else temperature
    dist = MaskedCategorical(logits, mask=mask, temperature=temperature)
    assert dist.probs.tolist() == [[0.25, 0, 0.25, 0.25, 0.25]] * 2


@settings(max_examples=15)
@given(case=cases(), kind=st.sampled_from(["number", "rows", "learned"]), is_clean=st.booleans())
def test_values_and_gradients_equal_the_oracle(device, case, kind, is_clean):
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

    found = results(ours, logits.to(device, copy=True), heat.to(device, copy=True))
    assert_close(found, results(theirs, logits.double(), heat.double()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize("dead", [-3.0, -inf])
def test_second_derivatives(device, is_learned, dead):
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
def test_the_limits_and_a_bad_logit(device, nvec):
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


HEATS = [0, 1e-42, 1e-30, 0.3, 0.7, 1, 3, 1e38, inf, -1, nan]


def _prepared(logits, mask, nvec, heat):
    return kernels.prepare(
        kernels.Operands(logits, mask, 1, nvec), heat, kernels.preparer(logits, mask, nvec, heat)
    )[0]


def _hard_case(nvec, dtype):
    logits, mask = simple(4 * len(HEATS), nvec)[:2]
    logits = (logits * 3).round() / 3
    mask[1::4, :2], mask[2::4, 0] = True, True
    logits[1::4, 0], logits[1::4, 1] = torch.finfo(dtype).min, -inf
    logits[2::8, 0], logits[6::8, 0], mask[3::4] = nan, inf, False
    return logits.to(dtype), mask, torch.tensor(HEATS).repeat_interleave(4)[:, None]


def _with_gradients(function, logits, mask, nvec, heat):
    inputs = [x.clone().requires_grad_() for x in (logits, heat)]
    out = function(inputs[0], mask, nvec, inputs[1])
    weights = torch.arange(out.numel(), device=out.device).reshape(out.shape) % 3 - 1.0
    return [x.cpu() for x in (out, *torch.autograd.grad(out, inputs, weights * out.isfinite()))]


def _assert_same_numbers(function, device, nvec, dtype):
    logits, mask, heat = _hard_case(nvec, dtype)
    found = _with_gradients(function, logits.to(device), mask.to(device), nvec, heat.to(device))
    with kernels.use_backend("reference"):
        wanted = _with_gradients(_prepared, logits, mask, nvec, heat)
    assert_close(found[0], wanted[0], rtol=0, atol=0, equal_nan=True)
    assert_close(found[1], wanted[1])
    # The temperature's gradient is a sum, whose order is free. Elsewhere it overflows, or the row is NaN.
    is_usual = wanted[2].isfinite() & ~wanted[0].isnan().any(1, keepdim=True)
    assert_close(found[2][is_usual], wanted[2][is_usual], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("nvec", [(7,), (20, 3), (1504,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_back_end_gives_the_same_bits(fused, nvec, dtype):
    with kernels.use_backend(fused[0]):
        _assert_same_numbers(_prepared, fused[1], nvec, dtype)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_gives_the_same_bits(backend):
    compiled = torch.compile(_prepared, fullgraph=True, backend=backend)
    _assert_same_numbers(compiled, "cpu", (20, 3), torch.float32)


def test_other_rows_change_no_bit_of_a_row(device):
    logits, mask = simple(2, (9,), device)[:2]
    logits[1] *= 1e4
    alone, both = (MaskedCategorical(logits[:k], mask=mask[:k], temperature=0.7).logits for k in (1, 2))
    assert alone.equal(both[:1])


def _require(dtype):
    if dtype == torch.float16 and backends.state.forced == "numba":
        pytest.skip("Numba takes no float16")


def _slope(logits, heat, weight):
    """The gradient of a weighted entropy by the temperature, and what float64 gives."""
    ours, exact = (torch.tensor(heat, device=logits.device, requires_grad=True) for _ in range(2))
    dist = MaskedCategorical(logits, mask=torch.ones_like(logits, dtype=torch.bool), temperature=ours)
    (weight * dist.entropy().float()).sum().backward()
    (weight * torch.distributions.Categorical(logits=logits.double() / exact).entropy()).sum().backward()
    return ours.grad, exact.grad


def test_the_gradient_of_a_temperature_does_not_underflow_in_float16(device):
    _require(torch.float16)
    logits = torch.randn(4, 362, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)
    assert_close(*_slope(logits, 0.5, 2**-19), rtol=5e-3, atol=0)  # as in the mean of a large batch


def test_the_gradient_of_a_temperature_does_not_overflow_under_a_loss_scale(device):
    _require(torch.float16)
    logits = torch.tensor([0, -8], dtype=torch.float16, device=device)
    heat = torch.tensor(1 / 16, device=device, requires_grad=True)
    dist = MaskedCategorical(logits, mask=logits.isfinite(), temperature=heat)
    (1024 * dist.log_prob(torch.tensor(1, device=device)).float()).backward()
    assert heat.grad == 1024 * 8 * 16**2


def test_a_learned_temperature_has_its_gradient_beside_an_offset(device):
    logits = 100 + torch.randn(8, 50, generator=torch.Generator().manual_seed(0)).to(device) / 100
    assert_close(*_slope(logits, 0.01, 1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_learning_a_temperature_changes_no_value(device, dtype, is_sparse):
    """Or PPO's first ratio would not be 1, since collection needs no gradient."""
    _require(dtype)
    logits, mask, action, _, _ = simple(6, (40,), device)
    logits, heat = logits.to(dtype), torch.rand(6, device=device) + 0.2
    logits[0, action[0, 0] - 1] = torch.finfo(dtype).min
    every = torch.arange(40, device=device).expand(6, 40)
    legal = {"indices": every.masked_fill(~mask, -1), "padding_value": -1} if is_sparse else {"mask": mask}
    other, results = MaskedCategorical(logits, mask=mask), []
    for temperature in heat, heat.clone().requires_grad_():
        dist = MaskedCategorical(logits, **legal, temperature=temperature, neg_inf=-1e39)
        divergences = [torch.distributions.kl_divergence(*pair) for pair in ((dist, other), (other, dist))]
        results.append([dist.log_prob(action[:, 0]), dist.entropy(), dist.probs, dist.logits, *divergences])
    assert_close(*results, rtol=0, atol=0)


def test_a_learned_temperature_may_be_offloaded_before_backward(device):
    logits, mask, action, _, _ = simple(3, (5,), device)
    grads = []
    for frees in False, True:
        heat = torch.full((3, 1), 0.5, device=device, requires_grad=True)
        log_prob = MaskedCategorical(logits, mask=mask, temperature=heat).log_prob(action[:, 0])
        if frees:
            heat.untyped_storage().resize_(0)
        grads += torch.autograd.grad(log_prob.sum(), heat)
    assert_close(*grads)


@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize(("offset", "heat"), [(1, 0.01), (100, 0.01), (-1e3, 0.003), (1e4, 0.3)])
def test_a_temperature_loses_no_digits_beside_an_offset(device, offset, heat, is_tensor):
    logits = offset + heat * torch.randn(8, 50, generator=torch.Generator().manual_seed(0)).to(device)
    temperature = torch.full((8,), heat, device=device) if is_tensor else heat
    dist = MaskedCategorical(logits, mask=torch.ones_like(logits, dtype=torch.bool), temperature=temperature)
    assert_close(dist.logits, (logits.double() / heat).log_softmax(-1).float(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("kind", ["fixed", "learned", "inference"])
def test_a_temperature_may_be_annealed_before_backward(device, kind):
    logits, mask, action, _, _ = simple(3, (5,), device)
    logits = logits.detach().nan_to_num(0, 0, 0).requires_grad_()
    with torch.inference_mode(kind == "inference"):
        heat = torch.full((3,), 0.5, device=device, requires_grad=kind == "learned")
    found, expected = (
        MaskedCategorical(logits, mask=mask, temperature=x).log_prob(action[:, 0]) for x in (heat, 0.5)
    )
    with torch.inference_mode():
        heat.mul_(0.9)
    assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (found, expected)))


def test_expand_keeps_a_learned_temperature(device):
    logits, mask, _, _, _ = simple(3, (5,), device)
    heat = torch.tensor(0.7, device=device, requires_grad=True)
    dist = MaskedCategorical(logits.bfloat16(), mask=mask, temperature=heat)
    assert_close(dist.expand((2, 3)).entropy(), dist.entropy().expand(2, 3))


def test_a_temperature_beyond_float32_is_infinite(device):
    logits, mask = torch.tensor([0, 1, -inf], device=device), torch.ones(3, dtype=torch.bool, device=device)
    assert MaskedCategorical(logits, mask=mask, temperature=1e39).probs.tolist() == [0.5, 0.5, 0]


def test_a_later_write_to_the_inputs_changes_nothing(device):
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
def test_it_takes_no_more_tables_than_dividing_by_hand(form):
    logits, mask, action, _, _ = simple(64, (4672,))
    heat = torch.rand(64, 1) + 0.5 if form == "rows" else 0.5

    def step(by_hand):
        given = (logits / heat, 1.0) if by_hand else (logits, heat)
        dist = MaskedCategorical(given[0], mask=mask, temperature=given[1])
        return torch.autograd.grad((dist.log_prob(action[:, 0]) + dist.entropy()).sum(), logits)

    def passes(by_hand):
        """Ops on a whole table, other than views and allocations. Our kernels are not among them."""
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as run:
            step(by_hand)
        ops = [x for x in run.events() if x.name.startswith("aten::") and [64, 4672] in x.input_shapes]
        free = "detach", "empty", "view", "reshape", "expand", "as_strided", "alias", "resolve", "::to"
        return [x.name for x in ops if x.cpu_parent not in ops and not any(word in x.name for word in free)]

    logits.requires_grad_()
    assert_close(step(False), step(True))
    assert (len(passes(False)), len(passes(True))) == (0, 2)  # `prepare` is a kernel each way
    scales = 4 * len(logits)
    assert peak_bytes(lambda: step(False), "cpu") <= peak_bytes(lambda: step(True), "cpu") + scales
