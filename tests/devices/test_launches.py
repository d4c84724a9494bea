"""What a step launches on a device that `kernels/cuda` serves."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives.value import GAE

from torchrl_shapes import MaskedCategorical, MaskedMultiCategorical, last_backend, wrap

from ..objectives.test_estimators import make, rollout
from .simulated import HAS_TRITON, INTERPRETED, host_syncs, launches, other_device, with_triton

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

CASES = {
    "a bool mask": {},
    "several heads": {"nvec": (2, 4)},
    "a temperature": {"temperature": 0.5},
    "a temperature for each row": {"temperature": torch.tensor([[0, 0.5, 2]] * 2)},
    "bfloat16": {"dtype": torch.bfloat16},
    "an int8 mask": {"flags": torch.int8},
    "all at once": {"nvec": (2, 4), "temperature": 0.5, "dtype": torch.bfloat16, "flags": torch.int8},
}


def inputs(device, nvec=None, temperature=1.0, dtype=torch.float32, flags=torch.bool):
    """A function that builds the distribution, its logits, its mode, and gradients for two results."""
    torch.manual_seed(0)
    logits, weights = torch.randn(2, 3, 6, dtype=dtype), torch.randn(2, 2, 3).to(device)
    mask = torch.tensor([1, 0, 1, 1, 0, 1], dtype=flags).repeat(2, 3, 1)

    def build(logits, mask, temperature):
        if nvec:
            return MaskedMultiCategorical(logits, mask=mask, nvec=nvec, temperature=temperature)
        return MaskedCategorical(logits, mask=mask, temperature=temperature)

    action = build(logits, mask, temperature).mode.to(device)
    there = [x.to(device) if isinstance(x, torch.Tensor) else x for x in (logits, mask, temperature)]
    return lambda: build(*there), there[0].requires_grad_(), action, weights.unbind()


def training_step(device, name):
    build, logits, action, weights = inputs(device, **CASES[name])

    def step():
        results = (dist := build()).log_prob(action), dist.entropy()
        return *results, *torch.autograd.grad(results, logits, weights)

    return step


@pytest.fixture
def served():
    with other_device("simulated") as device, nullcontext() if INTERPRETED else with_triton():
        yield device


def launched(device, call):
    """By the second call, which must not sync."""
    call()
    launches.clear()
    assert host_syncs(device, call) == []
    assert last_backend() == "triton"
    return list(launches)


@pytest.mark.parametrize("name", CASES)
def test_log_prob_entropy_and_backward_are_three_launches_or_four(served, name):
    wanted = ["clone", "triton forward", "triton backward"]
    if CASES[name].keys() & {"temperature", "flags"}:
        wanted = ["triton prepare", *wanted[1:], "triton prepare_backward"]
    assert launched(served, training_step(served, name)) == wanted


@pytest.mark.parametrize("name", CASES)
def test_a_sample_and_its_log_prob_are_one_kernel_after_the_noise(served, name):
    with torch.no_grad():
        dist = inputs(served, **CASES[name])[0]()
        assert launched(served, lambda: dist.log_prob(dist.sample())) == ["rand", "triton sample"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_temperature_is_one_launch_in_collection(served, mode):
    with mode():
        assert launched(served, inputs(served, temperature=0.5)[0]) == ["triton prepare"]


@pytest.mark.parametrize("is_padded", [False, True])
def test_gae_of_stored_values_in_stored_order_is_a_few_launches(served, is_padded):
    batch = make(GAE)(rollout(2, 128)).exclude("advantage", "value_target")
    if is_padded:
        batch["collector", "mask"] = (torch.arange(128) < 100).expand(2, 128)
    batch, gae = batch.to(served), wrap(make(GAE, value_network=None).to(served), find_order=False)
    assert len(launched(served, lambda: gae(batch))) <= 5


@pytest.mark.parametrize("name", CASES)
def test_the_results_are_those_of_the_cpu(device, name):
    found, wanted = ([x.cpu() for x in training_step(place, name)()] for place in (device, "cpu"))
    assert_close(found, wanted, **{"atol": 0.03, "rtol": 0.03} if "dtype" in CASES[name] else {})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_sample_that_was_edited_is_scored_again(device, mode):
    with mode():
        logits, mask = torch.tensor([[0.0, 30]]).to(device), torch.ones(2, dtype=torch.bool).to(device)
        dist = MaskedCategorical(logits, mask=mask)
        assert dist.log_prob(dist.sample().zero_()).item() == pytest.approx(-30)


@pytest.mark.parametrize("odd", [2, -1])
@pytest.mark.parametrize("temperature", [1.0, 0.5, 0.0])
@pytest.mark.parametrize("shape", [(2, 1, 4), (1, 2, 4), (2, 2, 4)])
def test_an_odd_byte_spoils_only_its_rows(device, odd, temperature, shape):
    mask = torch.tensor([0, 0, 1, 1], dtype=torch.int8).repeat(*shape[:2], 1)
    mask[-1, -1, 3] = odd
    logits, there = torch.randn(2, 2, 4).to(device).requires_grad_(), mask.to(device)
    dist = MaskedMultiCategorical(logits, mask=there, nvec=(2, 2), temperature=temperature)
    there.zero_()  # the distribution has its own copy
    is_bad = (mask == odd).any(-1).expand(2, 2)
    assert dist.mask.cpu()[~is_bad].equal(mask.expand(2, 2, 4)[~is_bad].bool())
    assert dist.probs.cpu().isnan().equal(is_bad[..., None].expand(2, 2, 4))
    for result in dist.entropy(), dist.log_prob(dist.mode), dist.probs[..., 2]:
        assert result.cpu().isnan().equal(is_bad)
        grad = torch.autograd.grad(result.sum(), logits, retain_graph=True)[0].cpu()
        assert grad.isfinite().all() and not grad[is_bad].any()
        assert grad[~is_bad].any() == (temperature > 0)
