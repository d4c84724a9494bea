"""What can be shown of the Triton kernels without a GPU, and what only a GPU can show."""

import importlib.util
import itertools
import re
from functools import partial
from math import prod

import pytest
import torch

from torchrl_shapes import kernels
from torchrl_shapes.kernels import bits

from ..tokens.packing import packed
from . import flat
from .cases import Case, run_python, simple
from .conftest import INTERPRETED

pytestmark = pytest.mark.skipif(
    INTERPRETED or not importlib.util.find_spec("triton"), reason="needs Triton's compiler"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.slow
def test_the_shared_tests_pass_in_the_interpreter():
    tests = "tests/kernels/test_score.py", "tests/kernels/test_sample.py", "tests/kernels/test_dense.py"
    assert " passed" in run_python("-m", "pytest", "-qx", "-k", "triton", *tests, TRITON_INTERPRET="1")


@pytest.mark.slow
def test_the_variants_and_the_temperature_pass_in_the_interpreter():
    tests = [f"tests/kernels/test_{name}.py" for name in ("variants", "prepare", "pointers", "words")]
    assert " passed" in run_python("-m", "pytest", "-qx", "-k", "triton", *tests, TRITON_INTERPRET="1")


@pytest.mark.slow
def test_the_losses_pass_in_the_interpreter():
    chosen = "-k", "triton", "tests/kernels/test_losses.py"
    assert " passed" in run_python("-m", "pytest", "-qx", *chosen, TRITON_INTERPRET="1")


@pytest.mark.slow
def test_the_scan_passes_in_the_interpreter():
    chosen = "-k", "triton", "tests/kernels/test_scan.py"
    assert " passed" in run_python("-m", "pytest", "-qx", *chosen, TRITON_INTERPRET="1")


@pytest.mark.slow
def test_the_simulated_device_passes_on_the_kernels():
    chosen = "test_launches or test_slates or test_tokens or test_distributions or gives_nan or ClipPPO"
    assert " passed" in run_python("-m", "pytest", "-qx", "-k", chosen, "tests/devices", TRITON_INTERPRET="1")


DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def launch_all(case, dense=True):
    from torchrl_shapes.kernels import cuda

    q = case.operands()
    log_prob, entropy, stats = cuda.forward(q, case.action)
    cuda.backward(q, case.action, stats, log_prob, entropy)
    cuda.sample(q, torch.rand(1, *case.action.shape, dtype=torch.float64))
    cuda.prepare_backward(*cuda.prepare(q, 0.5)[:2], sum(q.nvec), q.logits.dtype)
    if dense:
        for floor, p, is_kl in (None, q, True), (-1.0, q._replace(logits=q.logits.float()), False):
            cuda.softmax(q, floor)
            result, stats = cuda.divergence(q, p, is_kl)
            for of_p in False, True:
                cuda.divergence_backward(q, p, is_kl, stats, result, of_p)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:TRITON")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_variant_compiles(capability, dtype):
    """There are many, so the two architectures and three dtypes share out those of the dense kernels."""
    from benchmarks.cuda_code import compile_launches
    from torchrl_shapes.kernels.cuda.tiles import variants

    turn = 2 * DTYPES.index(dtype) + (capability == 90)
    for at, nvec in enumerate(variants(None)):
        is_dense = at % 6 == turn
        launches = compile_launches(partial(launch_all, simple(2, nvec, dtype=dtype), is_dense), capability)
        assert len(launches) == 5 + 8 * is_dense
        assert all(launch.compiled.asm["cubin"].startswith(b"\x7fELF") for launch in launches)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:TRITON")
@pytest.mark.parametrize("capability", [80, 90])
def test_the_variants_for_words_compile(capability):
    from benchmarks.cuda_code import compile_launches

    for n in (7, 301, 16392) if capability == 80 else (50, 2048, 16393):
        case = simple(2, (n,), dtype=torch.bfloat16)
        case = case._replace(mask=bits.from_words(packed(case.mask), n))
        launches = compile_launches(partial(launch_all, case, n > 16384), capability)
        assert len(launches) == 5 + 8 * (n > 16384)
        assert all(launch.compiled.asm["cubin"].startswith(b"\x7fELF") for launch in launches)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:TRITON")
@pytest.mark.parametrize("capability", [80, 90])
def test_each_loss_compiles_to_two_variants_without_atomics(capability):
    """The self-check runs both, so no size or option may make a third."""
    from benchmarks.cuda_code import compile_launches
    from torchrl_shapes.kernels import cuda

    def launch():
        for size, full in itertools.product([(1,), (16,), (2**20,), (3, 4), (16, 2**16)], (False, True)):
            table, setting = torch.empty(1 + prod(size))[1:].view(size), torch.tensor(0.5)
            column = table.unsqueeze(-1)
            valid, entropy, old, given = (table > 0, table, column, setting) if full else [None] * 4
            cuda.clipped_objective(
                (valid, table, entropy, table, column), (setting, setting, given), full, full
            )
            cuda.value_loss((valid, column, column, old), (given, given), full, int(full))
            cuda.normalized_advantage((valid, column), (), prod(size[1:]), 1e-6, int(full))

    variants = {launch.compiled.hash: launch.compiled for launch in compile_launches(launch, capability)}
    assert len(variants) == 6
    for compiled in variants.values():
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        assert not re.search(r"\b(atom|red)\.", compiled.asm["ptx"])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:TRITON")
@pytest.mark.parametrize("capability", [80, 90])
def test_the_scan_compiles_to_two_variants_for_a_dtype_without_atomics(capability):
    """The self-check runs both in float32, so no size, stride or absent table may make a third."""
    from benchmarks.cuda_code import compile_launches, scan

    def launch(dtype, *sizes):
        for size, axis, is_gae in itertools.product(sizes, (0, 1), (False, True)):
            scan(size, axis, is_gae, dtype)

    usual = compile_launches(partial(launch, torch.float32, (1, 1), (16, 128, 1), (1000, 50, 3)), capability)
    assert len({launch.compiled.hash for launch in usual}) == 2
    for dtype in torch.bfloat16, torch.float64:
        usual += compile_launches(partial(launch, dtype, (128, 128)), capability)
    for launch in usual:
        assert launch.compiled.asm["cubin"].startswith(b"\x7fELF")
        assert not re.search(r"\b(atom|red)\.", launch.compiled.asm["ptx"])


@pytest.mark.slow
def test_sizes_and_slices_make_no_further_variants():
    from benchmarks.cuda_code import compile_launches

    def variants(*cases):
        found = compile_launches(lambda: [launch_all(case, dense=False) for case in cases])
        return {launch.compiled.hash for launch in found}

    whole = simple(18, (301,))
    sliced = Case(*(x[1:-1] for x in whole[:3]), *whole[3:])
    shared = simple(32, (303,))._replace(mask=torch.ones(1, 303, dtype=torch.bool), repeat=16)
    assert len(variants(whole, sliced, shared, simple(1, (301, 302)))) == 5
    assert len(variants(simple(2, (304,)), simple(16, (512,)), simple(1, (300, 400)))) == 5


@pytest.mark.slow
@pytest.mark.parametrize(("n", "most", "load"), [(362, [35, 32, 70], 32), (4672, [27, 27, 70], 128)])
def test_the_loops_stay_short_and_their_loads_wide(n, most, load):
    from benchmarks.cuda_code import compile_launches, read, step

    launches = compile_launches(partial(step, 1024, (n,), torch.float32))
    for launch, limit in zip(launches, most, strict=True):
        code, slots = read(launch), launch.options["COLS"] / (32 * launch.options["num_warps"])
        assert 5 < code.in_loops / slots <= limit
        assert code.loads >= load and not code.spills


@needs_gpu
@pytest.mark.parametrize("nvec", [(19,), (3, 40)])
def test_a_cuda_graph_replays_on_new_logits(nvec):
    case = simple(33, nvec, "cuda")
    logits = case.logits.requires_grad_()

    def step():
        log_prob, entropy = flat.score(*case)
        flat.sample(logits, case.mask, 1, nvec, 1)
        return log_prob.detach(), entropy.detach(), *torch.autograd.grad((log_prob + entropy).sum(), logits)

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    assert kernels.last_backend() == "triton"
    logits.detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())


@needs_gpu
def test_cuda_offsets_past_two_to_the_31():
    case = simple(3, (50,), "cuda", torch.bfloat16)
    spread = torch.empty_strided((3, 50), (2**30 + 16, 1), dtype=torch.bfloat16, device="cuda").copy_(
        case.logits
    )
    torch.testing.assert_close(flat.score(spread, *case[1:]), flat.score(*case))
