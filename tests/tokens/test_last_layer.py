"""`masked_linear_log_prob_and_entropy`."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.measure import peak_bytes
from torchrl_shapes import ShapeError, ShapeWarning, last_layer, masked_log_prob_and_entropy, use_backend
from torchrl_shapes import masked_linear_log_prob_and_entropy as ours

from .. import oracle
from ..strategies import batches, legal_rows, seeds
from .packing import packed


@contextmanager
def blocks_of(rows):
    with mock.patch.multiple(last_layer, _BLOCK=0, _ROWS_FOR_WEIGHTS=rows):
        yield


@pytest.fixture
def small_blocks():
    with blocks_of(2):
        yield


def layer(batch=(5,), n=40, features=4, **options):
    tensors = [
        torch.randn(*shape, **options).requires_grad_() for shape in ((*batch, features), (n, features), (n,))
    ]
    mask, action = legal_rows(batch, [n])
    return *tensors, mask, action[..., 0]


def gradients(results, inputs):
    weights = torch.Generator().manual_seed(0)
    total = sum((x * torch.randn(x.shape, generator=weights)).sum() for x in results)
    return torch.autograd.grad(total, inputs, materialize_grads=True)


@given(
    batches(0, 3),
    st.sampled_from([1, 3, 33, 200]),
    st.sampled_from(["none", "mask", "int8", "bitmask", "shared", "sliced", "sparse"]),
    st.sampled_from(["none", "number", "learned", "rows"]),
    st.booleans(),
    st.sampled_from([1, 2, 3]),
    seeds,
)
def test_it_matches_float64(batch, n, kind, heat, has_bias, rows, seed):
    torch.manual_seed(seed)
    hidden, weight, bias, mask, action = layer(batch, n, 3)
    if kind == "sparse":
        mask = (torch.rand(mask.shape) < 0.01).scatter(-1, action[..., None], True)
    elif kind == "shared":
        mask = mask.reshape(-1, n).any(0).expand(mask.shape)
    mask = mask | (kind == "none")
    stored = {
        "none": None,
        "bitmask": None,
        "int8": mask.to(torch.int8),
        "shared": mask.reshape(-1, n)[0],
    }.get(kind, mask)
    stored = torch.cat([mask, mask], -1)[..., n:] if kind == "sliced" else stored
    temperature = {"none": None, "number": 0.7}.get(
        heat, (torch.rand(batch if heat == "rows" else ()) + 0.5).requires_grad_()
    )
    options = {"bias": bias if has_bias else None, "bitmask": packed(mask) if kind == "bitmask" else None}
    with blocks_of(rows), use_backend("numba"):
        found = ours(hidden, weight, stored, action, temperature=temperature, **options)
        inputs = [hidden, weight, bias, *[temperature] * isinstance(temperature, torch.Tensor)]
        found_gradients = gradients(found, inputs)
    logits = hidden.double() @ weight.double().T + bias * has_bias
    logits = logits / torch.as_tensor(1 if temperature is None else temperature)[..., None]
    wanted = oracle.log_prob(logits, mask, action), oracle.entropy(logits, mask)
    assert_close(found, wanted, check_dtype=False, atol=1e-5, rtol=1e-5)
    assert_close(found_gradients, gradients(wanted, inputs), atol=1e-4, rtol=1e-4)


def test_samples_shared_features_empty_rows_and_forbidden_actions(small_blocks):
    hidden, weight, bias, _, _ = layer((5, 1))
    mask, action = legal_rows((5, 3), [40], empty=0.3)[0], torch.randint(40, (2, 5, 3))
    found, wanted = (
        ours(hidden, weight, mask, action, bias=bias),
        masked_log_prob_and_entropy(hidden @ weight.T + bias, mask, action),
    )
    assert_close(found, wanted)
    assert found[0].isinf().any()
    assert_close(*(gradients(x, [hidden, weight, bias]) for x in (found, wanted)))


def test_no_rows():
    hidden, weight, _, mask, action = layer((0, 3))
    found = ours(hidden, weight, mask, action)
    assert found[0].shape == found[1].shape == (0, 3) and not gradients(found, weight)[0].any()


def test_padding_with_no_legal_action_may_hold_nan(small_blocks):
    hidden, weight, _, mask, action = layer()
    mask[1] = False
    found = ours(hidden.index_fill(0, torch.tensor(1), torch.nan), weight, mask, action)
    assert_close(*(gradients(x, [hidden, weight]) for x in (found, ours(hidden, weight, mask, action))))


def test_second_derivatives(small_blocks):
    hidden, weight, bias, mask, action = layer(n=5, dtype=torch.float64)
    heat = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda h, w, b, t: ours(h, w, mask, action, bias=b, temperature=t), (hidden, weight, bias, heat)
    )


def test_a_tied_weight_is_counted_once_and_its_hook_sees_the_whole_gradient(small_blocks):
    _, weight, _, mask, action = layer()
    seen = []
    weight.register_hook(seen.append)
    found = gradients(ours(weight[:5], weight, mask, action), weight)
    assert len(seen) == 1
    assert_close(found, gradients(masked_log_prob_and_entropy(weight[:5] @ weight.T, mask, action), weight))


def test_the_weights_gradient_is_summed_in_float32(small_blocks):
    hidden, weight = torch.ones(2048, 2).bfloat16(), torch.zeros(2, 2).bfloat16().requires_grad_()
    ours(hidden, weight, None, torch.zeros(2048, dtype=torch.int64))[0].sum().backward()
    assert weight.grad[0, 0] == 1024  # in bfloat16, the sum stops growing at 256


def test_the_backward_pass_repeats_autocast(small_blocks):
    hidden, weight, bias, mask, action = layer()
    with torch.autocast("cpu"):
        found = ours(hidden.bfloat16(), weight, mask, action, bias=bias)
        wanted = masked_log_prob_and_entropy(torch.nn.functional.linear(hidden, weight, bias), mask, action)
    assert_close(found, wanted)
    assert_close(*(gradients(x, hidden) for x in (found, wanted)))


@pytest.mark.parametrize("way", ["compile", "func"])
def test_transformed(small_blocks, way):
    hidden, weight, _, mask, action = layer()

    def total(weight):
        return sum(ours(hidden, weight, mask, action)).sum()

    if way == "func":
        found = torch.func.grad(total)(weight)
    else:
        (found,) = torch.autograd.grad(torch.compile(total, backend="aot_eager")(weight), weight)
    assert_close(found, *torch.autograd.grad(total(weight), weight))


def test_a_mask_that_changes_before_backward_is_refused(small_blocks):
    hidden, weight, _, mask, action = layer()
    found = ours(hidden, weight, None, action, bitmask=(words := packed(mask)))
    words.fill_(-1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(found, weight)


def test_so_is_a_bitmask_that_an_engine_refills_through_its_pointer(small_blocks):
    hidden, weight, _, mask, action = layer()
    words = packed(mask)
    found, safe = (ours(hidden, weight, None, action, bitmask=x) for x in (words, words.clone()))
    words.numpy()[-1] = words.numpy()[-1, ::-1]
    with pytest.raises(ShapeError, match="changed before backward"):
        gradients(found, weight)
    assert_close(gradients(safe, weight), gradients(ours(hidden, weight, mask, action), weight))


def test_memory_does_not_grow_with_the_rows():
    def peak(rows):
        hidden, weight, _, _, _ = layer((rows,), 4096)
        words, action = torch.full((rows + 1, 256), -1).int()[1:, ::2], torch.zeros(rows, dtype=torch.int64)
        return peak_bytes(lambda: gradients(ours(hidden, weight, None, action, bitmask=words), weight), "cpu")

    with blocks_of(4):
        few, many = peak(40), peak(400)
    # A row's results take a few numbers. Its bitmask would take 512 bytes, and its logits 16,384.
    assert many - few < 360 * 128 and few < 40 * 16384 / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x: {"weight": x["weight"].T},
            r"do not form a linear layer: hidden \[5, 4\].*weight \[4, 40\]",
        ),
        (lambda x: {"weight": x["weight"].double()}, "torch.float64"),
        (lambda x: {"weight": torch.nn.Linear(4, 40)}, "weight is a Linear"),
        (lambda x: {"bias": torch.zeros(1)}, r"bias \[1\]"),
        (lambda x: {"mask": x["mask"][:, 1:]}, r"mask \[5, 39\] does not fit logits \[5, 40\]"),
        (lambda x: {"mask": x["mask"].float() - 1}, "additive mask"),
        (lambda x: {"bitmask": packed(x["mask"])}, "Both mask and bitmask"),
        (lambda x: {"action": x["action"][:4]}, r"action \[4\] does not fit"),
        (
            lambda x: {"action": x["action"].index_fill(0, torch.tensor(4), -100)},
            r"1 of 5 rows \(first: \[4\]\)",
        ),
        (lambda x: {"action": torch.nn.functional.one_hot(x["action"], 40)}, "looks one-hot"),
        (lambda x: {"temperature": -1}, "temperature holds -1"),
    ],
)
def test_errors(small_blocks, change, message):
    given = dict(zip(("hidden", "weight", "bias", "mask", "action"), layer(), strict=True))
    with pytest.raises(ShapeError, match=message):
        ours(**given | change(given))


def test_a_stray_axis_is_matched_row_by_row(small_blocks):
    hidden, weight, _, mask, action = layer()
    with pytest.warns(ShapeWarning, match="row by row"):
        found = ours(hidden, weight, mask[:, None], action)
    assert_close([x[:, 0] for x in found], list(ours(hidden, weight, mask, action)))
