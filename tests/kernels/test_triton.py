"""What can be shown of the Triton kernels without a GPU, and what only a GPU can show."""

import importlib.util

import pytest
import torch

from torchrl_shapes import kernels

from . import flat
from .cases import run_python, simple
from .conftest import INTERPRETED

pytestmark = pytest.mark.skipif(
    INTERPRETED or not importlib.util.find_spec("triton"), reason="needs Triton's compiler"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.slow
def test_the_shared_tests_pass_in_the_interpreter():
    tests = "tests/kernels/test_score.py", "tests/kernels/test_sample.py", "tests/kernels/test_dense.py"
    assert " passed" in run_python("-m", "pytest", "-qx", "-k", "triton", *tests, TRITON_INTERPRET="1")


DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class Compiler:
    """Stands in for a kernel, and compiles the variant that Triton itself would choose for a launch."""

    def __init__(self, kernel, capability):
        self.kernel, self.capability, self.cubins = kernel, capability, []

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **named):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import create_function_from_signature

        kernel, target = self.kernel, GPUTarget("cuda", self.capability, 32)
        backend = triton.compiler.make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, named, *bind(*args, **named))
        compiled = triton.compile(triton.compiler.ASTSource(kernel, *source), target, vars(options))
        self.cubins.append(compiled.asm["cubin"])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:TRITON")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_variant_compiles(monkeypatch, capability, dtype):
    from torchrl_shapes.kernels import cuda

    compilers = []
    for module, names in (
        (cuda.score, "forward backward sample"),
        (cuda.dense, "softmax divergence divergence_backward"),
    ):
        for name in names.split():
            compilers.append(Compiler(getattr(module, name), capability))
            monkeypatch.setattr(module, name, compilers[-1])
    for _, cols in cuda.TILES:
        case = simple(2, (4 * cols,), dtype=dtype)
        q = case.operands()
        log_prob, entropy, stats = cuda.forward(q, case.action)
        sliced = simple(18, (4 * cols - 1,), dtype=dtype)  # no pointer of this one is aligned
        cuda.forward(
            q._replace(logits=sliced.logits[1:-1], mask=sliced.mask[1:-1], nvec=sliced.nvec),
            sliced.action[1:-1],
        )
        cuda.backward(q, case.action, stats, log_prob, entropy)
        cuda.sample(q, torch.rand(1, 2, 1, dtype=torch.float64))
        if cols != cuda.TILES[DTYPES.index(dtype)][1]:  # the rest have many variants, so one tile a dtype
            continue
        for floor, p, is_kl in (None, q, True), (-1.0, q._replace(logits=q.logits.float()), False):
            cuda.softmax(q, floor)
            result, stats = cuda.divergence(q, p, is_kl)
            for of_p in False, True:
                cuda.divergence_backward(q, p, is_kl, stats, result, of_p)
    cubins = {cubin for compiler in compilers for cubin in compiler.cubins}
    assert len(cubins) == len(cuda.TILES) * 3 + 8
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)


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
