import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from torchrl_shapes import kernels
from torchrl_shapes.kernels import backends, bits, cpu, self_check

from ..tokens.packing import packed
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


NARROW, WIDE = ((7,), (3, 20), (3, 2, 9) * 90), ((300,), (1, 2500))


def variants(nvec):
    return NARROW + WIDE if nvec is None else NARROW if max(nvec) < 100 else WIDE


def always(choose):
    """A sampler that ignores its noise, and gives the right log-prob of what it picks."""

    def sample(given, noise):
        scores = torch.where(given.row_masks(), given.logits, -torch.inf).split(given.nvec, -1)
        action = torch.stack([choose(head) for head in scores], -1)
        return action.expand(noise.shape), cpu.forward(given, action)[0].expand(noise.shape[:-1])

    return sample


def with_noise(change):
    return lambda given, noise: cpu.sample(given, change(noise))


def rolling(part):
    return lambda *args: [x.roll(1) if at == part else x for at, x in enumerate(cpu.prepare(*args))]


def refuse_to_build(*_):
    raise OSError("no compiler")


@pytest.fixture
def stand_in(monkeypatch):
    """Make the Numba kernels the usual, unchecked, "triton" back end, so that a test can break them."""
    backend = SimpleNamespace(**vars(cpu), variants=variants)
    monkeypatch.setattr(backends, "_DEFAULTS", {"cpu": "triton"})
    monkeypatch.setattr(backends, "_faults", {})
    monkeypatch.setattr(backends, "load", lambda name: backend)
    return backend


@pytest.mark.parametrize("n", [19, 400])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_passes_a_right_kernel_and_draws_no_random_numbers(stand_in, dtype, n):
    case, before = simple(nvec=(n,), dtype=dtype), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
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
        ("sample", always(lambda head: torch.zeros(len(head), dtype=torch.int64))),
        ("sample", always(lambda head: head.argmax(-1))),
        ("sample", with_noise(lambda noise: torch.full_like(noise, 0.5))),
        ("sample", with_noise(torch.square)),
        ("sample", with_noise(lambda noise: noise[:1].expand_as(noise))),
        ("sample", with_noise(lambda noise: noise[:, :1].expand_as(noise))),
        ("sample", with_noise(lambda noise: noise[..., :1].expand_as(noise))),
        *(("prepare", rolling(part)) for part in range(3)),
        ("prepare_backward", lambda *args: cpu.prepare_backward(*args) * 1.01),
        ("softmax", lambda *args: cpu.softmax(*args) * 1.01),
        ("divergence", lambda q, p, is_kl: cpu.divergence(q, p._replace(logits=p.logits * 1.01), is_kl)),
        ("divergence_backward", lambda *args: cpu.divergence_backward(*args) * 1.01),
    ],
)
def test_a_broken_kernel_warns_once_and_gives_way_to_the_reference(stand_in, part, broken):
    setattr(stand_in, part, broken)
    assert_right = assert_kl if part.startswith(("softmax", "divergence")) else assert_matches_oracle
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_right(simple())
    assert ["in place of the triton kernel" in str(warning.message) for warning in caught] == [True]
    assert kernels.last_backend() == "reference"
    with pytest.raises(RuntimeError, match="failed on first use"), kernels.use_backend("triton"):
        assert_right(simple())


def test_each_variant_is_checked_once_when_it_is_first_needed(stand_in, monkeypatch):
    checked = []
    monkeypatch.setattr(self_check, "of_score", lambda *args: checked.append(args[3]))
    for n, wanted in (19, NARROW), (19, NARROW), (20, NARROW), (400, NARROW + WIDE), (500, NARROW + WIDE):
        flat.score(*simple(nvec=(n,)))
        assert (kernels.last_backend(), tuple(checked)) == ("triton", wanted)


def test_the_variants_for_words_have_a_check_of_their_own(stand_in):
    stand_in.backward = lambda given, *rest: cpu.backward(given, *rest) * (1 + bits.in_words(given.mask))
    flat.score(*(case := simple()))
    assert kernels.last_backend() == "triton"
    with pytest.warns(RuntimeWarning, match="failed on first use"):
        flat.score(*case._replace(mask=bits.from_words(packed(case.mask), sum(case.nvec))))


@pytest.mark.parametrize("nvec", NARROW + WIDE, ids=lambda nvec: str(sum(nvec)))
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_fault_in_one_variant_is_found(stand_in, nvec, is_compiled):
    """Compiled code may later get other widths, so it needs every variant."""
    stand_in.backward = lambda given, *rest: cpu.backward(given, *rest) * (1 + (given.nvec == nvec))
    score = torch.compile(flat.score, fullgraph=True, backend="aot_eager", disable=not is_compiled)
    with pytest.warns(RuntimeWarning, match="failed on first use"):
        assert_matches_oracle(simple(nvec=(400 if nvec in WIDE and not is_compiled else 19,)), score)
    assert kernels.last_backend() == "reference"


def test_a_fault_in_one_pair_of_dtypes_is_found(stand_in):
    def divergence(q, p, is_kl):
        result, stats = cpu.divergence(q, p, is_kl)
        return result + (is_kl and p.logits.dtype != q.logits.dtype), stats

    stand_in.divergence, q = divergence, simple().operands()
    p = q._replace(logits=q.logits.bfloat16())
    for side in p, q:
        kernels.kl_divergence(side, side)
        assert kernels.last_backend() == "triton"
    with pytest.warns(RuntimeWarning, match="failed on first use"):
        assert kernels.kl_divergence(p, q).abs().max() < 0.01


def raised_from(cause):
    error = RuntimeError("Comparing resulted in the unexpected exception above.")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2 MiB."),
        MemoryError(),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        raised_from(torch.OutOfMemoryError()),
    ],
    ids=["PyTorch", "Python", "driver", "wrapped"],
)
def test_a_self_check_that_ran_out_of_memory_is_tried_again(stand_in, error):
    stand_in.forward = Mock(side_effect=error)
    with pytest.warns(RuntimeWarning, match="ran out of memory"):
        assert_matches_oracle(simple())
    assert kernels.last_backend() == "reference"
    stand_in.forward = Mock(side_effect=cpu.forward)
    assert_matches_oracle(simple())
    assert kernels.last_backend() == "triton"
    assert {call.args[0].nvec for call in stand_in.forward.call_args_list} == {(19,), *NARROW}


@pytest.mark.filterwarnings("error")
def test_a_capture_with_no_call_before_it_warns(stand_in, monkeypatch):
    """With the device and its capture mocked."""
    is_capturing, check = Mock(return_value=True), Mock()
    monkeypatch.setattr(backends, "_DEFAULTS", {"cuda": "triton"})
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", is_capturing)
    monkeypatch.setattr(self_check, "of_score", check)

    def choose(n):
        return backends.choose(backends.state.forced, torch.device("cuda"), torch.float32, True, nvec=(n,))

    with pytest.warns(RuntimeWarning, match="make one call before capturing"):
        assert choose(19) == "reference"
    with pytest.raises(RuntimeError, match="make one call before capturing"), kernels.use_backend("triton"):
        choose(19)
    assert not check.called
    is_capturing.return_value = False
    assert choose(19) == "triton"
    is_capturing.return_value = True
    assert choose(19) == choose(20) == "triton"
    with pytest.warns(RuntimeWarning, match="make one call before capturing"):
        assert choose(400) == "reference"
