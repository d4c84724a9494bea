"""`MaskedLinear`, against `nn.Linear` in float64."""

import pickle
from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.strategies import seeds
from torchrl_shapes import MaskedLinear, ShapeError, last_backend, use_backend
from torchrl_shapes.kernels import cpu, linear_ops, threads

from .cases import restride


def results(layer, hidden, weights, *args, **kwargs):
    hidden = hidden.detach().requires_grad_()
    logits = layer(hidden, *args, **kwargs)
    return logits, *torch.autograd.grad(logits, [hidden, *layer.parameters()], weights.reshape(logits.shape))


def by_definition(layer, hidden, weights, mask):
    plain = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, dtype=torch.float64)
    plain.load_state_dict(layer.state_dict())
    logits, *grads = results(plain, hidden.double().nan_to_num(0), torch.where(mask, weights, 0).double())
    return [x.float() for x in (torch.where(mask, logits, 0), *grads)]


def padded(mask):
    order = mask.byte().argsort(dim=-1, descending=True, stable=True)
    return torch.where(mask.gather(-1, order), order, -1).short()


@pytest.mark.parametrize("backend", ["numba", "reference"])
@given(
    seed=seeds,
    rows=st.sampled_from([0, 1, 3, 17]),
    width=st.sampled_from([1, 16, 17, 50]),
    n=st.sampled_from([1, 17, 300, 1100]),
    share=st.sampled_from([0, 0.02, 0.5, 1]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_values_and_gradients(backend, seed, rows, width, n, share, flags):
    torch.manual_seed(seed)
    has_bias, is_strided, has_strays = flags
    layer, mask = (
        MaskedLinear(width, n, has_bias),
        (torch.rand(rows, n) < share) & (torch.rand(rows, 1) < 0.8),
    )
    hidden = torch.where(mask.any(-1, keepdim=True), torch.randn(rows, width), nan)
    weights = torch.where(mask, torch.randn(rows, n), inf if has_strays else 0)
    if is_strided:
        hidden, mask, weights = (restride(x, (1, max(rows, 1))) for x in (hidden, mask, weights))
    wanted = by_definition(layer, hidden, weights, mask)
    with use_backend(backend):
        assert_close(results(layer, hidden, weights, mask), wanted, atol=1e-4, rtol=1e-4)
        assert_close(results(layer, hidden, weights, indices=padded(mask)), wanted, atol=1e-4, rtol=1e-4)


def board(rows=32, share=0.02):
    mask = torch.rand(rows, 600) < share
    return MaskedLinear(20, 600), torch.randn(rows, 20), torch.randn(rows, 600), mask


def test_few_legal_actions_are_listed_and_many_are_not():
    for share, is_listed in (0.02, True), (0.5, False):
        layer, hidden, _, mask = board(share=share)
        layer(hidden, mask)
        assert last_backend() == "numba"
        assert cpu.legal_slots(mask).count == (mask.sum() if is_listed else None)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    monkeypatch.setattr(threads, "_GRAIN", 64)
    inputs, found, before = board(101), [], torch.get_num_threads()
    for count in 1, 3, before:
        torch.set_num_threads(count)
        found.append(results(*inputs))
    assert_close(found[0], found[1], rtol=0, atol=0)


@pytest.mark.parametrize("share", [0.02, 0.5])
@pytest.mark.parametrize("frozen", ["hidden", "weight", "layer"])
def test_only_some_gradients(frozen, share):
    layer, hidden, weights, mask = board(share=share)
    wanted = by_definition(layer, hidden, weights, mask)[1:]
    layer.weight.requires_grad_(frozen == "hidden"), layer.bias.requires_grad_(frozen != "layer")
    layer(hidden.requires_grad_(frozen != "hidden"), mask).backward(weights)
    for tensor, grad in zip((hidden, layer.weight, layer.bias), wanted, strict=True):
        assert_close(tensor.grad, grad if tensor.requires_grad else None)


@pytest.mark.parametrize(
    ("rows", "masks", "batch"),
    [
        ((4,), (4, 1), (4,)),
        ((4, 1), (4,), (4, 1)),
        ((), (1,), ()),
        ((4, 3), (), (4, 3)),
        ((4,), (4, 3), (4, 3)),
    ],
)
def test_rows_pair_by_the_contract(rows, masks, batch):
    layer, hidden, mask = MaskedLinear(4, 4), torch.randn(*rows, 4), torch.rand(*masks, 4) < 0.5
    dense = layer(hidden).unsqueeze(1) if len(batch) > len(rows) else layer(hidden)
    wanted = torch.where(mask.reshape(*batch, 4) if masks else mask, dense, 0)
    assert_close(layer(hidden, mask.char()), wanted)
    assert_close(layer(hidden, indices=padded(mask)), wanted)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": torch.ones(3, 6)}, "their rows differ"),
        ({"mask": torch.ones(2, 2, 3)}, r"mask.flatten\(-2\)"),
        ({"mask": torch.full((2, 6), -inf)}, "additive"),
        ({"mask": torch.zeros(2, 3, dtype=torch.int16)}, "indices="),
        ({"indices": torch.tensor([[0], [6]])}, "from 0 to 5"),
        ({"indices": torch.tensor([[0], [1.5]])}, "whole number"),
        ({"indices": torch.ones(2, 6, dtype=torch.bool)}, "mask="),
        ({"indices": torch.ones(2, 1), "mask": torch.ones(2, 6)}, "both"),
        ({"hidden": torch.ones(2, 6), "mask": torch.ones(2, 5)}, "hidden features first"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ShapeError, match=message):
        MaskedLinear(5, 6)(**{"hidden": torch.zeros(2, 5)} | arguments)


def test_it_is_a_linear_layer():
    layer, hidden, _, mask = board()
    assert list(layer.state_dict()) == list(nn.Linear(20, 600).state_dict())
    assert_close(layer(hidden), nn.Linear.forward(layer, hidden))
    assert_close(pickle.loads(pickle.dumps(layer))(hidden, mask), layer(hidden, mask))
    with torch.autocast("cpu"):
        assert layer(hidden, mask).dtype == torch.bfloat16
    assert layer.double()(hidden.double(), mask).dtype == torch.float64


@pytest.mark.parametrize("share", [0.02, 0.5])
def test_with_the_rest_of_pytorch(share):
    torch.compiler.reset()
    layer, hidden, weights, mask = board(share=share)
    wanted = results(layer, hidden, weights, mask)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(results(compiled, hidden, weights, mask), wanted)
    assert_close(results(compiled, hidden, weights, indices=padded(mask)), wanted)
    assert_close(torch.vmap(layer)(hidden, mask), wanted[0])
    rows = torch.export.Dim("rows")
    exported = torch.export.export(layer, (hidden, mask), dynamic_shapes=({0: rows}, {0: rows})).module()
    assert_close(exported(hidden[:3], mask[:3]), wanted[0][:3])
    with torch.inference_mode():
        collected = hidden.clone(), mask.clone()
    assert_close(torch.autograd.grad(layer(*collected), layer.weight, weights)[0], wanted[2])
    torch.library.opcheck(
        linear_ops.linear_op, (hidden.requires_grad_(), layer.weight, layer.bias, mask, "numba")
    )

    def penalty():
        (grad,) = torch.autograd.grad(layer(hidden, mask).sin().sum(), hidden, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), list(layer.parameters()))

    found = penalty()
    with use_backend("reference"):
        assert_close(found, penalty(), atol=1e-3, rtol=1e-3)
