"""The kernels under autograd, torch.func, tracing and torch.compile, with no back end forced."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchrl_shapes import kernels
from torchrl_shapes.kernels import dense_ops, reference, score_ops

from . import flat
from .cases import assert_matches_oracle, expected, simple


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def case(request):
    torch.compiler.reset()
    return simple(4, (3, 18), request.param)


def fused_name(case):
    return "triton" if case.logits.is_cuda else "numba"


def objectives(case):
    """A function of the logits through the kernels, and the same through the oracle."""

    def mix(log_prob, entropy):
        return (log_prob.exp() + entropy**2).to(case.logits)

    return lambda x: mix(*flat.score(x, *case[1:])), lambda x: mix(*expected(case, x))


def jacobian(function, x):
    return torch.autograd.functional.jacobian(function, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(case, dtype):
    logits, mask, sizes = case._replace(logits=case.logits.to(dtype).T.contiguous().T).operands().flat()
    name, noise = fused_name(case), torch.rand(3, 4, 2, dtype=torch.float64, device=mask.device)
    log_prob, entropy, stats = score_ops.score_op(logits, mask, sizes, case.action, name)
    inputs = logits, mask, sizes
    torch.library.opcheck(score_ops.score_backward_op, (*inputs, case.action, stats, log_prob, entropy, name))
    torch.library.opcheck(score_ops.sample_op, (*inputs, noise, name))
    logits.requires_grad_()
    for given in case.action, None:
        torch.library.opcheck(score_ops.score_op, (*inputs, given, name))
    for floor in None, -9.0:
        torch.library.opcheck(dense_ops.softmax_op, (*inputs, floor, name))
    weights = (torch.rand_like(case.logits) * mask).requires_grad_()
    for is_kl in False, True:
        torch.library.opcheck(dense_ops.divergence_op, (*inputs, weights, mask, sizes, is_kl, name))


def test_compiles_whole_and_once_for_all_batch_sizes(case):
    counter = CompileCounterWithBackend("inductor")
    score = torch.compile(flat.score, fullgraph=True, backend=counter)
    for rows in 3, 5, 8, 17:
        assert_matches_oracle(simple(rows, case.nvec, case.mask.device), score)
    assert counter.frame_count == 2  # static, then dynamic
    assert all("torchrl_shapes.score" in graph.code for graph in counter.graphs)


def test_compiles_with_every_size_dynamic(case):
    score = torch.compile(flat.score, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches_oracle(case, score)
    assert_matches_oracle(simple(6, (5, 7), case.mask.device), score)


def test_compiled_sampling_draws_what_eager_does(case):
    results = []
    for sample in flat.sample, torch.compile(flat.sample, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(1)
        results.append(sample(case.logits.requires_grad_(), case.mask, 1, case.nvec, 3))
    assert_close(*results)
    assert not results[1][1].requires_grad


def test_a_compiled_function_obeys_use_backend(case):
    score = torch.compile(flat.score, fullgraph=True, backend="aot_eager")
    for forced, ran in ("auto", fused_name(case)), ("reference", "reference"), ("auto", fused_name(case)):
        with kernels.use_backend(forced):
            assert_matches_oracle(case, score)
        assert kernels.last_backend() == ran


def test_backward_of_an_eager_graph_from_compiled_code(case):
    ours, oracle = objectives(case)
    logits = case.logits.clone().requires_grad_()
    torch.compile(lambda loss: loss.sum().backward(), backend="eager")(ours(logits))
    assert_close(logits.grad, jacobian(oracle, case.logits).sum(0))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("compiled", [False, True])
def test_func_jacobians(case, transform, compiled):
    ours, oracle = objectives(case)
    function = torch.compile(transform(ours), fullgraph=True, backend="aot_eager", disable=not compiled)
    assert_close(function(case.logits), jacobian(oracle, case.logits))


@pytest.mark.parametrize("mapped", ["logits", "mask", "action"])
def test_vmap(case, mapped):
    stacked = torch.stack([getattr(simple(4, case.nvec, case.mask.device), mapped) for _ in range(3)])
    found = torch.vmap(lambda x: flat.score(*case._replace(**{mapped: x})))(stacked)
    for i, x in enumerate(stacked):
        one = case._replace(**{mapped: x})
        assert_close([y[i].cpu() for y in found], [y.float() for y in expected(one, one.logits)])


def test_vmap_draws_anew_for_each_member(case):
    sample = torch.vmap(lambda x: flat.sample(x, case.mask, 1, case.nvec, 20)[0], randomness="different")
    assert not torch.equal(*sample(case.logits.expand(2, -1, -1)))


def test_forward_mode(case):
    (ours, oracle), tangent = objectives(case), torch.randn_like(case.logits)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(ours(forward_ad.make_dual(case.logits, tangent))).tangent
    assert_close(found, (jacobian(oracle, case.logits) * tangent).sum((1, 2)))


def test_batched_gradients(case):
    ours, oracle = objectives(case)
    assert_close(
        torch.autograd.functional.jacobian(ours, case.logits, vectorize=True), jacobian(oracle, case.logits)
    )
    assert kernels.last_backend() == fused_name(case)


def test_second_derivatives(case):
    ours, oracle = objectives(case)
    wanted = torch.autograd.functional.hessian(lambda x: oracle(x).sum(), case.logits)
    assert_close(torch.autograd.functional.hessian(lambda x: ours(x).sum(), case.logits), wanted)
    assert kernels.last_backend() == fused_name(case)
    assert_close(torch.func.hessian(lambda x: ours(x).sum())(case.logits), wanted)


def test_a_gradient_of_zeros_without_memory(case):
    """The backward of `sgn` hands on a tensor whose data pointer is null."""
    logits = case.logits.requires_grad_()
    flat.score(*case)[0].sgn().sum().backward()
    assert not logits.grad.any()


def test_a_lazily_negated_view(case):
    assert_matches_oracle(case._replace(logits=torch._neg_view(case.logits)))


def test_checkpointing(case):
    assert_matches_oracle(case, lambda *args: checkpoint(flat.score, *args, use_reentrant=False))


def test_autocast_with_a_loss_scale(case):
    with torch.autocast(case.logits.device.type, torch.bfloat16):
        assert_matches_oracle(case._replace(logits=case.logits.bfloat16()), scale=65536)
    assert kernels.last_backend() == fused_name(case)


def test_inference_mode_and_data_collected_in_it(case):
    with torch.inference_mode():
        collected = case._replace(mask=case.mask.clone(), action=case.action.clone())
        found = objectives(collected)[0](case.logits.clone())
    assert_close(found, objectives(case)[1](case.logits))
    assert_matches_oracle(collected)
    assert kernels.last_backend() == fused_name(case)


def test_an_input_changed_before_backward_is_an_error(case):
    log_prob, _ = flat.score(case.logits.requires_grad_(), *case[1:])
    case.mask.fill_(True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        log_prob.sum().backward()


class Scorer(torch.nn.Module):
    def forward(self, logits, mask, action):
        return flat.score(logits, mask, action, 1, (3, 18))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        lambda module, args: make_fx(module)(*args),
        lambda module, args: make_fx(module, pre_dispatch=True)(*args),
        lambda module, args: make_fx(module, tracing_mode="fake")(*args),
        lambda module, args: torch.export.export(module, args).module(),
        torch.jit.trace,
    ],
    ids=["make_fx", "pre_dispatch", "fake", "export", "jit"],
)
def test_a_trace_records_the_computation(case, trace):
    traced, other = trace(Scorer(), case[:3]), simple(4, case.nvec, case.mask.device)
    assert_close([x.cpu() for x in traced(*other[:3])], [x.float() for x in expected(other, other.logits)])


def test_default_dtype_and_device_are_not_used(case):
    try:
        torch.set_default_dtype(torch.float64)
        with torch.device("meta"):
            action, drawn = flat.sample(case.logits, case.mask, 1, case.nvec, 1)
            log_prob, _ = flat.score(*case._replace(action=action[0]))
            given = kernels.Operands(case.logits, case.mask, 1, case.nvec)
            divergence = reference.divergence(given, given, is_kl=True)  # the self-check's oracle
    finally:
        torch.set_default_dtype(torch.float32)
    wanted = expected(case._replace(action=action[0]), case.logits)[0].to(case.logits)
    assert_close((drawn[0], log_prob, divergence), (wanted, wanted, torch.zeros_like(wanted)))
