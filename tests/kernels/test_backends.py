import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from torchrl_shapes import kernels
from torchrl_shapes.kernels import backends, cpu

from . import flat
from .cases import assert_matches_oracle, simple
from .test_dense import assert_kl


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (torch.float32, "numba"),
        (torch.bfloat16, "numba"),
        (torch.float16, "reference"),
        (torch.float64, "reference"),
    ],
)
def test_the_usual_choice_on_the_cpu(dtype, name):
    assert_matches_oracle(simple(dtype=dtype))
    assert kernels.last_backend() == name


def test_other_devices_get_the_reference():
    assert flat.score(*simple(device="meta"))[0].is_meta
    assert kernels.last_backend() == "reference"


def test_forcing_nests_and_stays_in_its_thread():
    def ran():
        flat.score(*simple())
        return kernels.last_backend()

    with kernels.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), kernels.use_backend("numba"):
            raise KeyError
        assert pool.submit(kernels.last_backend).result() is None
        assert (ran(), pool.submit(ran).result()) == ("reference", "numba")
    assert ran() == "numba"


def test_a_forced_back_end_says_why_it_cannot_serve(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backends, "_faults", {})
    case = simple()
    with pytest.raises(ValueError, match="Choose from 'auto'"), kernels.use_backend("cuda"):
        pass
    with pytest.raises(RuntimeError, match="the logits are on cpu"), kernels.use_backend("triton"):
        flat.score(*case)
    with pytest.raises(RuntimeError, match=r"the logits are torch\.float64"), kernels.use_backend("numba"):
        flat.score(*simple(dtype=torch.float64))
    with pytest.raises(RuntimeError, match="only the reference serves"), kernels.use_backend("numba"):
        torch.vmap(lambda x: flat.score(x, *case[1:]))(case.logits[None])


def refuse_to_build(*_):
    raise OSError("no compiler")


@pytest.fixture
def stand_in(monkeypatch):
    """Make the Numba kernels the usual, unchecked, "triton" back end, so that a test can break them."""
    backend = SimpleNamespace(**{name: getattr(cpu, name) for name in cpu.__all__})
    monkeypatch.setattr(backends, "_DEFAULTS", {"cpu": "triton"})
    monkeypatch.setattr(backends, "_faults", {})
    monkeypatch.setattr(backends, "load", lambda name: backend)
    return backend


def test_the_self_check_passes_a_right_kernel_and_draws_no_random_numbers(stand_in):
    case, before = simple(), torch.get_rng_state()
    with torch.inference_mode():
        flat.score(*case)
        assert kernels.last_backend() == "triton"
        kernels.softmax(case.operands())
    assert kernels.last_backend() == "triton"
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("part", "broken"),
    [
        ("forward", refuse_to_build),
        ("forward", lambda x, action: cpu.forward(x._replace(logits=x.logits * 1.01), action)),
        ("backward", lambda *args: cpu.backward(*args) * 1.01),
        (
            "sample",
            lambda x, noise: cpu.sample(x._replace(logits=x.logits.nan_to_num(), mask=x.mask | True), noise),
        ),
        ("softmax", lambda *args: cpu.softmax(*args) * 1.01),
        ("divergence", lambda q, p, is_kl: cpu.divergence(q, p._replace(logits=p.logits * 1.01), is_kl)),
        ("divergence_backward", lambda *args: cpu.divergence_backward(*args) * 1.01),
    ],
)
def test_a_broken_kernel_warns_once_and_gives_way_to_the_reference(stand_in, part, broken):
    setattr(stand_in, part, broken)
    assert_right = assert_matches_oracle if part in ("forward", "backward", "sample") else assert_kl
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_right(simple())
    assert ["in place of the triton kernel" in str(warning.message) for warning in caught] == [True]
    assert kernels.last_backend() == "reference"
    with pytest.raises(RuntimeError, match="failed on first use"), kernels.use_backend("triton"):
        assert_right(simple())
