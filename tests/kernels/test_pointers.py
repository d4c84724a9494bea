"""Whatever happens to a tensor on its way to a kernel, the result is right or the error names it."""

import copy
import itertools

import pytest
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from tests.objectives.cases import Case as LossCase
from torchrl_shapes import MaskedCategorical, MaskedLinear, ShapeError, kernels, masked_cross_entropy, wrap
from torchrl_shapes.kernels import Operands, backends, bits, cpu

from .cases import restride, simple


def with_storage(x, missing):
    """`x` as the end of a larger tensor, whose storage has lost its last elements."""
    x = torch.cat([x, x])[len(x) :]
    x.untyped_storage().resize_(x.untyped_storage().nbytes() - missing * x.itemsize)
    return x


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


def spread(x):
    return restride(x, [3 * step for step in x.contiguous().stride()], x.device)


def short_and_spread(x):
    x = spread(x)
    x.untyped_storage().resize_(x.untyped_storage().nbytes() - 1)
    return x


HARMFUL = {
    "narrower dtype": lambda x: x.to(torch.float8_e5m2 if x.is_floating_point() else torch.int16),
    "wider dtype": lambda x: x.double() if x.dtype != torch.float64 else x.cdouble(),
    "fewer columns": lambda x: x[..., :-1],
    "another axis": lambda x: x[..., None],
    "another device": lambda x: x.to("meta"),
    "freed": freed,
    "freed under a view": lambda x: with_storage(x, 2 * x.numel()),
    "one element short": lambda x: with_storage(x, 1),
    "one byte short, with strides": short_and_spread,
    "a subclass": lambda x: TwoTensor(x, x),
}
HARMLESS = {
    "spread": spread,
    "axes reversed": lambda x: x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1]),
    "at an offset": lambda x: with_storage(x, 0),
    "lazily negated": lambda x: torch._neg_view(-x) if x.is_floating_point() else x,
}


def calls_over_actions(backend, device):
    """Each function of a back end, as one of tensors alone, with tensors that it takes."""
    logits, mask, action, _, nvec = simple(5, (3, 18), device)
    other, weights = torch.randn_like(logits), torch.randn(2, 5, device=device)

    def of(logits, mask):
        return Operands(logits, mask, 1, nvec)

    stats = backend.forward(of(logits, mask), action)[2]
    dense_stats = backend.divergence(of(logits, mask), of(other, mask), True)[1]
    noise = torch.rand(2, 5, 2, dtype=torch.float64, device=device)
    heat = torch.rand(5, 1, device=device)
    return {
        "forward": (lambda x, m, a: backend.forward(of(x, m), a), logits, mask, action),
        "backward": (
            lambda x, m, *rest: backend.backward(of(x, m), *rest),
            *(logits, mask, action, stats, *weights),
        ),
        "sample": (lambda x, m, u: backend.sample(of(x, m), u), logits, mask, noise),
        "prepare": (lambda x, m, t: backend.prepare(of(x, m), t), logits, mask, heat),
        "prepare_backward": (lambda *x: backend.prepare_backward(*x, sum(nvec), torch.float32), other, heat),
        "softmax": (lambda x, m: backend.softmax(of(x, m), None), logits, mask),
        "divergence": (
            lambda x, m, y, k: backend.divergence(of(x, m), of(y, k), True),
            *(logits, mask, other, mask),
        ),
        "divergence_backward": (
            lambda x, m, y, k, *rest: backend.divergence_backward(of(x, m), of(y, k), True, *rest, True),
            *(logits, mask, other, mask, dense_stats, weights[0]),
        ),
    }


def assert_checks_each_tensor(function, *tensors):
    wanted = function(*tensors)
    for at, (name, change) in itertools.product(range(len(tensors)), (HARMFUL | HARMLESS).items()):
        changed = [change(x) if i == at else x for i, x in enumerate(tensors)]
        if name in HARMLESS:
            assert_close(function(*changed), wanted, msg=f"argument {at}, {name}")
        else:
            with pytest.raises(ShapeError):
                function(*changed)
                pytest.fail(f"argument {at}, {name}")


@pytest.mark.parametrize(
    "name",
    [
        "forward",
        "backward",
        "sample",
        "prepare",
        "prepare_backward",
        "softmax",
        "divergence",
        "divergence_backward",
    ],
)
def test_a_kernel_over_actions_checks_each_tensor(fused, name):
    assert_checks_each_tensor(*calls_over_actions(backends.load(fused[0]), fused[1])[name])


def test_a_packed_mask_is_checked():
    case = simple()
    assert_checks_each_tensor(
        lambda data: cpu.softmax(Operands(case.logits, bits.Bits(data, (5, 19)), 1, (19,)), None),
        bits.pack(case.mask).data,
    )


@pytest.mark.parametrize("share", [0.02, 0.5], ids=["listed", "dense"])
def test_the_kernels_of_the_layer_check_each_tensor(share):
    hidden, weight, mask = torch.randn(8, 20), torch.randn(300, 20), torch.rand(8, 300) < share
    slots = cpu.legal_slots(mask)
    assert_checks_each_tensor(lambda *x: cpu.linear(*x, slots), hidden, weight, torch.randn(300), mask)
    assert_checks_each_tensor(
        lambda *x: cpu.linear_backward(*x, [True] * 3, slots),
        *(hidden, weight, mask, torch.randn(8, 300)),
    )
    with pytest.raises(ShapeError, match=r"mask is \[8, 300\].* its storage holds 0"):
        cpu.legal_slots(freed(mask))


@pytest.mark.parametrize("at", range(3))
def test_the_scan_checks_each_tensor(fused, at):
    def scan(terms, decay, stops):
        return backends.load(fused[0]).scan((terms, None, None, None, stops, None, None, decay, None), 1)[0]

    tensors = [x.to(fused[1]) for x in (torch.randn(3, 4), torch.rand(3, 4), torch.rand(3, 4) < 0.2)]
    wanted = kernels.reverse_scan(*tensors, 1)
    for name, change in (HARMLESS | HARMFUL).items():
        changed = [change(x) if i == at else x for i, x in enumerate(tensors)]
        if name in HARMLESS or (name == "wider dtype" and at < 2):
            assert_close(scan(*changed).float(), wanted)
        else:
            with pytest.raises(ShapeError):
                scan(*changed)


def step(name):
    """A function that returns a loss, and the tensor to differentiate it by."""
    logits, mask, action, *_ = simple(6, (40,))
    logits.requires_grad_()
    if name.endswith("layer"):
        layer, hidden = MaskedLinear(20, 3000), torch.randn(6, 20, requires_grad=True)
        legal = torch.rand(6, 3000) < (0.5 if name == "dense layer" else 0.02)
        return lambda: layer(hidden, legal).sum(), hidden
    other, target = MaskedCategorical(torch.randn(6, 40), mask=mask), torch.rand(6, 40) * mask
    return {
        "log_prob": lambda: MaskedCategorical(logits, mask=mask).log_prob(action[:, 0]).sum(),
        "probs": lambda: MaskedCategorical(logits, mask=mask).probs[:, 0].sum(),
        "cross-entropy": lambda: masked_cross_entropy(logits, mask, target).sum(),
        "KL": lambda: torch.distributions.kl_divergence(other, MaskedCategorical(logits, mask=mask)).sum(),
    }[name], logits


def gradient_with(function, by, change, only=None):
    """The gradient when a hook changes each saved tensor, or only one. Also counts those that were read."""
    count = itertools.count()
    with saved_tensors_hooks(Tensor.detach, lambda x: change(x) if only in (next(count), None) else x):
        loss = function()
    return torch.autograd.grad(loss, by)[0], next(count)


SAVING = ["log_prob", "listed layer", "dense layer", "probs", "cross-entropy", "KL"]
# A kernel could read what these give.
READABLE = {"bfloat16": Tensor.bfloat16, "one row": lambda x: x[:1]}


@pytest.mark.parametrize("name", SAVING)
@pytest.mark.parametrize("change", [*READABLE, "wider dtype", "freed", "another device"])
def test_a_hook_that_spoils_one_saved_tensor_is_refused(name, change):
    function, by = step(name)
    _, count = gradient_with(function, by, Tensor.clone)
    assert count >= 2
    for only in range(count):
        with pytest.raises(ShapeError, match=r"^(logits|mask|action|statistics|target|hidden|weight) is \["):
            gradient_with(function, by, (READABLE | HARMFUL)[change], only)


@pytest.mark.parametrize("name", SAVING)
def test_hooks_on_all_saved_tensors(name):
    function, by = step(name)
    with kernels.use_backend("reference"):
        (wanted,) = torch.autograd.grad(function(), by)
    for change in HARMLESS.values():
        assert_close(gradient_with(function, by, change)[0], wanted, atol=1e-4, rtol=1e-4)
    for change in *READABLE.values(), freed:
        with pytest.raises(ShapeError):
            gradient_with(function, by, change)


@pytest.mark.parametrize("temperature", [1.0, 0.5, "learned"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("n", [5, 304])
def test_a_hook_that_makes_saved_logits_finite_changes_no_gradient(device, n, dtype, temperature):
    logits, mask = torch.randn(3, n).to(device, dtype), (torch.arange(n) % 2 == 0).to(device)
    logits[0], logits[1, 2], logits[2, 1], logits[2, 3] = -torch.inf, -torch.inf, -torch.inf, torch.nan
    inputs = [logits.requires_grad_()]
    if temperature == "learned":
        inputs.append(temperature := torch.full((3,), 0.5, device=device, requires_grad=True))

    def loss():
        dist = MaskedCategorical(logits, mask=mask, temperature=temperature)
        return (dist.log_prob(dist.mode) + dist.entropy()).sum()

    with saved_tensors_hooks(Tensor.detach, Tensor.nan_to_num):
        hooked = loss()
    found = torch.autograd.grad(hooked, inputs)
    assert not found[0][0].any() and not found[0][:, ~mask].any()
    assert_close(found, torch.autograd.grad(loss(), inputs))


def replace(new):
    def change(layer):
        layer.weight.data = new(layer.weight.data)

    return change


@pytest.mark.parametrize("share", [0.001, 0.5], ids=["listed", "dense"])
@pytest.mark.parametrize(
    "change",
    [nn.Module.bfloat16, nn.Module.double, replace(lambda x: x[:3].clone()), replace(torch.zeros_like)],
    ids=["bfloat16", "double", "smaller", "other values"],
)
def test_a_layer_changed_before_backward_gives_the_gradients_of_a_linear_layer(change, share):
    ours, plain = MaskedLinear(16, 20_000), nn.Linear(16, 20_000)
    plain.load_state_dict(ours.state_dict())
    hidden, mask, found = torch.randn(4, 16, requires_grad=True), torch.rand(4, 20_000) < share, []
    for layer, logits in (ours, ours(hidden, mask)), (plain, plain(hidden) * mask):
        change(layer)
        hidden.grad = None
        logits.square().sum().backward()
        found.append([hidden.grad, layer.weight.grad, layer.bias.grad])
    assert_close(*found, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("change", [nn.Module.bfloat16, nn.Module.double, replace(lambda x: x[:3].clone())])
def test_a_compiled_layer_changed_before_backward_is_refused(change):
    layer, hidden = MaskedLinear(16, 20_000), torch.randn(4, 16, requires_grad=True)
    logits = torch.compile(layer, fullgraph=True, backend="aot_eager")(hidden, torch.rand(4, 20_000) < 0.001)
    change(layer)
    with pytest.raises(ShapeError, match=r"weight is .* needs \[20000, 16\] torch.float32"):
        logits.sum().backward()


@pytest.mark.parametrize("share", [0.001, 0.5], ids=["listed", "dense"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_weights_that_are_offloaded_between_the_passes(share, create_graph):
    layer, hidden = MaskedLinear(16, 20_000), torch.randn(4, 16, requires_grad=True)
    mask, weight, kept = torch.rand(4, 20_000) < share, layer.weight.data, copy.deepcopy(layer)
    loss = layer(hidden, mask).sum()
    weight.untyped_storage().resize_(0)
    for call in (
        lambda: layer(hidden, mask),
        lambda: torch.autograd.grad(loss, hidden, None, True, create_graph),
    ):
        with pytest.raises(ShapeError, match=r"weight is \[20000, 16\].* its storage holds 0"):
            call()
    weight.untyped_storage().resize_(weight.nbytes)
    weight.copy_(kept.weight.data)
    assert_close(torch.autograd.grad(loss, hidden)[0], mask.float() @ weight, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("new", [Tensor.bfloat16, Tensor.double, lambda x: x[:1], lambda x: x[:, :3]])
@pytest.mark.parametrize("name", SAVING)
def test_an_input_replaced_before_backward_is_refused(name, new):
    function, by = step(name)
    loss = function()
    by.data = new(by.data)
    with pytest.raises(ShapeError, match=r"^(logits|hidden) is .* in the forward pass"):
        loss.backward()


def free(*tensors):
    for x in tensors:
        x.untyped_storage().resize_(0)


@pytest.mark.parametrize("share", [0.001, 0.5], ids=["listed", "dense"])
def test_the_results_and_gradients_of_a_layer_can_be_freed(share):
    layer, hidden = MaskedLinear(16, 20_000), torch.randn(4, 16, requires_grad=True)
    logits = layer(hidden, torch.rand(4, 20_000) < share)
    logits.sum().backward()
    free(logits, hidden.grad, layer.weight.grad, layer.bias.grad)


@pytest.mark.parametrize("name", SAVING)
def test_any_other_gradient_can_be_freed(name):
    function, by = step(name)
    free(*torch.autograd.grad(function(), by))


def test_the_fused_losses_and_the_scan_leave_their_inputs_resizable():
    case = LossCase("ClipPPO")
    batch = case.batch.clone()
    assert wrap(case.loss(clip_value=0.5))(batch)["loss_objective"].grad_fn.name() == "_PolicyLossesBackward"
    scanned = torch.randn(3, 4), torch.rand(3, 4), torch.rand(3, 4) < 0.2
    valid, value = torch.ones(4, dtype=torch.bool), torch.randn(4, 1, requires_grad=True)
    kernels.value_loss((valid, value, torch.randn(4, 1), None), (None, None), "l2", "mean", True)[
        0
    ].backward()
    free(*batch.values(True, True), kernels.reverse_scan(*scanned, 1), *scanned, valid, value, value.grad)


def test_packing_a_mask_leaves_it_resizable():
    mask = torch.rand(5, 19) < 0.5
    assert bits.unpack(bits.pack(mask.T)).equal(mask.T)
    free(mask)
