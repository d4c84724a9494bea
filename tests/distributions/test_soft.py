"""Soft targets and temperatures."""

import re
from math import inf, nan

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import kl_divergence
from torch.testing import assert_close

from torchrl_shapes import (
    MaskedCategorical,
    MaskedMultiCategorical,
    MaskedOneHotCategorical,
    ShapeError,
    masked_cross_entropy,
    masked_entropy,
    masked_log_prob,
    masked_log_prob_and_entropy,
)

from .. import oracle
from ..strategies import seeds
from ..versions import slow_on_every_version

BATCHES = st.sampled_from([(), (1,), (4,), (4, 4), (2, 1, 3), (0,)])


def position(batch, n=4):
    mask = torch.rand(*batch, n) < 0.7
    return torch.where(mask, torch.randn(*batch, n), nan).requires_grad_(), mask


def with_gradients(value, *inputs):
    weights = torch.arange(1, value.numel() + 1).reshape(value.shape)
    return value.float(), *torch.autograd.grad((value * weights).sum(), inputs)


@given(seeds, BATCHES, st.booleans())
def test_cross_entropy(seed, batch, is_stray):
    torch.manual_seed(seed)
    logits, mask = position(batch)
    target = (torch.rand(*batch, 4) * 5 * mask).requires_grad_()
    wanted = with_gradients(oracle.cross_entropy(logits, mask, target), logits, target)
    given = target.unsqueeze(-2) if is_stray else target
    assert_close(with_gradients(masked_cross_entropy(logits, mask, given), logits, target), wanted)

    order = torch.rand(*batch, 4).argsort(-1)
    indices = torch.where(mask.gather(-1, order), order, -1).char()
    halves = target.gather(-1, order).repeat(*[1] * len(batch), 2) / 2  # a duplicate's weights add up
    found = masked_cross_entropy(logits, mask, halves, indices=torch.cat([indices, indices], -1))
    assert_close(with_gradients(found, logits, target), wanted)


def test_no_mask_allows_every_action():
    logits, target, action = torch.randn(4, 4), torch.randint(9, (4, 4)), torch.arange(4)
    plain = torch.distributions.Categorical(logits=logits)
    wanted = torch.nn.functional.cross_entropy(logits, target.float(), reduction="none")
    assert_close(masked_cross_entropy(logits, None, target), wanted)
    assert_close(
        masked_cross_entropy(logits, None, target[0].double().unsqueeze(0)),
        -(target[0].double() * plain.logits).sum(-1),
        rtol=1.3e-6,  # float32's, which the log-probs have
        atol=1e-5,
    )
    with pytest.raises(ShapeError, match=r"one number for each row.*unsqueeze\(0\)"):
        masked_cross_entropy(logits, None, action)
    wanted = plain.log_prob(action), plain.entropy()
    assert_close((masked_log_prob(logits, None, action), masked_entropy(logits, None)), wanted)
    assert_close(masked_log_prob_and_entropy(logits, None, action), wanted)
    with pytest.raises(ShapeError, match="mask must be a tensor"):
        MaskedMultiCategorical(logits, mask=None, nvec=[2, 2])


BAD_VALUES = [
    (torch.ones(2, 3), None, r"weight on an action that the mask forbids in 1 of 2 rows \(first: \[1\]\)"),
    (torch.ones(2, 1), torch.tensor([[0], [2]]), "mask forbids"),
    (torch.ones(2, 1), torch.tensor([[0], [-1]]), "where indices hold -1"),
    (torch.ones(2, 1), torch.tensor([[0], [3]]), "from 0 to 2"),
]
MASK = torch.tensor([[1, 1, 1], [1, 1, 0]]).bool()


@pytest.mark.parametrize(
    ("target", "indices", "message"),
    [
        *BAD_VALUES,
        (torch.tensor([0, 1]), None, "masked_log_prob"),
        (torch.ones(2, 2, 3), None, r"target \[2, 2, 3\] does not fit \[2, 3\]"),
        (torch.ones(2, 2), torch.zeros(2, 1), r"does not fit \[2, 1\]"),
        ([1, 0, 0], None, "is a list"),
    ],
)
def test_a_bad_target(target, indices, message):
    with pytest.raises(ShapeError, match=message):
        masked_cross_entropy(torch.zeros(2, 3), MASK, target, indices=indices)


@pytest.mark.parametrize(("target", "indices", "_"), BAD_VALUES)
def test_compiled_code_gives_nan_for_a_bad_target(target, indices, _):
    torch.compiler.reset()
    compiled = torch.compile(masked_cross_entropy, fullgraph=True, backend="aot_eager")
    assert compiled(torch.zeros(2, 3), MASK, target, indices=indices).isnan().tolist() == [False, True]


@pytest.mark.parametrize("cls", [MaskedCategorical, MaskedOneHotCategorical])
@pytest.mark.parametrize("rows", [3, 4])
def test_log_prob_of_a_soft_target_names_the_function(cls, rows):
    with pytest.raises(ShapeError, match="masked_cross_entropy"):
        cls(torch.zeros(rows, 4), mask=torch.ones(4)).log_prob(torch.full((rows, 4), 0.25))


@pytest.mark.parametrize(
    ("logits", "mask"), [((2, 73, 8, 8), (2, 4672)), ((25,), (5, 5)), ((3, 25), (3, 5, 5))]
)
def test_a_board_shaped_operand_names_the_flatten_call(logits, mask):
    given = {"logits": torch.zeros(logits), "mask": torch.ones(mask)}
    with pytest.raises(ShapeError) as caught:
        MaskedCategorical(**given)
    call, name = re.search(r"`((\w+)\.flatten\(-\d\))`", caught.value.fix).groups()
    assert MaskedCategorical(**given | {name: eval(call, dict(given))}).probs.shape == min(
        logits, mask, key=len
    )


@given(seeds, BATCHES, st.sampled_from(["number", "one", "rows", "column"]), st.sampled_from([None, (1, 3)]))
def test_a_temperature_divides_the_logits(seed, batch, form, nvec):
    torch.manual_seed(seed)
    logits, mask = position(batch)
    logits = torch.where(torch.rand(*batch, 4) < 0.2, -inf, logits.detach()).requires_grad_()
    shape = {"rows": batch, "column": (*batch, 1)}.get(form, ())
    learned = (torch.rand(shape) + 0.5).requires_grad_()
    temperature, inputs = (learned.item(), [logits]) if form == "number" else (learned, [logits, learned])
    if nvec:
        dist = MaskedMultiCategorical(logits, mask=mask, nvec=nvec, temperature=temperature)
    else:
        dist = MaskedCategorical(logits, mask=mask, temperature=temperature)
    live, action = mask & (logits != -inf), dist.sample()
    scaled = torch.where(live, logits, 0) / learned.reshape((*batch, 1) if shape else ())
    wanted = oracle.log_prob(scaled, live, action, nvec) + oracle.entropy(scaled, live, nvec)
    assert_close(
        with_gradients(dist.log_prob(action) + dist.entropy(), *inputs), with_gradients(wanted, *inputs)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("cold", [0.0, 1e-30, 1e-5])
def test_a_cold_row_is_greedy(cold, dtype):
    logits = torch.tensor([[1.0, 90, 99, torch.finfo(dtype).min]] * 2, dtype=dtype).requires_grad_()
    mask, temperature = torch.tensor([1, 1, 0, 1]), torch.tensor([cold, 100], requires_grad=True)
    dist = MaskedCategorical(logits, mask=mask, temperature=temperature)
    assert (
        dist.probs[0].tolist()
        == MaskedCategorical(logits, mask=mask, temperature=cold).probs[1].tolist()
        == [0, 1, 0, 0]
    )
    assert dist.sample((20,))[:, 0].eq(1).all() and 0 < dist.probs[1, 0] < 0.5
    grads = torch.autograd.grad((dist.log_prob(dist.mode) + dist.entropy()).sum(), [logits, temperature])
    assert all(grad.isfinite().all() and not grad[0].any() and grad[1].any() for grad in grads)


def test_a_numpy_temperature_under_autocast():
    logits, mask = torch.randn(9).bfloat16() * 9, torch.ones(9)
    with torch.autocast("cpu"):
        found = MaskedCategorical(logits, mask=mask, temperature=np.float32(0.3)).logits
    assert_close(found, (logits.float() / 0.3).log_softmax(-1), atol=1e-4, rtol=1e-5)


def test_a_list_of_legal_actions_in_place_of_the_mask():
    logits, legal, target = torch.randn(5), torch.tensor([3, 1, -1]).short(), torch.tensor([0.25, 0.75, 0])
    with pytest.raises(ShapeError) as caught:
        masked_cross_entropy(logits, legal, target)
    advised = [
        eval(code, {"logits": logits, "legal": legal}) for code in re.findall("`(.*?)`", caught.value.fix)
    ]
    assert_close(masked_cross_entropy(*advised, target), -(logits[[3, 1]].log_softmax(0) * target[:2]).sum())


def test_greedy_on_a_tie_an_empty_row_and_nan():
    logits, mask = torch.tensor([[2.0, 2], [0, 1], [0, nan]]), torch.tensor([[1, 1], [0, 0], [1, 1]])
    dist = MaskedOneHotCategorical(logits, mask=mask, temperature=0)
    assert dist.probs[:2].tolist() == [[1, 0], [0, 0]]
    assert dist.entropy().isnan().tolist() == [False, False, True]


def test_a_temperature_with_probs_indices_and_kl():
    logits, indices = torch.randn(3, 5), torch.tensor([0, 3, -1])
    mask = torch.tensor([1, 0, 0, 1, 0])
    wanted = MaskedCategorical(logits * 2, mask=mask)
    for dist in (
        MaskedCategorical(probs=logits.softmax(-1), mask=mask, temperature=0.5),
        MaskedCategorical(logits, indices=indices, padding_value=-1, temperature=torch.tensor(0.5)),
    ):
        assert_close(kl_divergence(dist, wanted), torch.zeros(3))


@pytest.mark.parametrize(
    ("temperature", "message"),
    [
        (-1, "holds -1"),
        (nan, "holds nan"),
        (None, "holds None"),
        (torch.tensor([[1.0], [-2], [1]]), "holds -2"),
        (torch.ones(3), "in two ways"),
        (torch.ones(3, 3, 4), "one for each row"),
    ],
)
def test_a_bad_temperature(temperature, message):
    with pytest.raises(ShapeError, match=message):
        MaskedCategorical(torch.zeros(3, 3, 4), mask=torch.ones(4), temperature=temperature)


@slow_on_every_version
def test_a_compiled_temperature():
    def entropy(temperature):
        return MaskedCategorical(logits, mask=mask, temperature=temperature).entropy()

    logits, mask = position((2,), 9)
    compiled = torch.compile(entropy, fullgraph=True, backend="aot_eager")
    for temperature in 0.5, 0.0, torch.tensor([0.0, 2]):
        assert_close(compiled(temperature), entropy(temperature))
    assert compiled(torch.tensor([-1.0, 2])).isnan().tolist() == [True, False]
