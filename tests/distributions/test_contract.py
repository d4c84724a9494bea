"""The shapes and values of the contract, case by case."""

import copy
import warnings
from itertools import combinations
from math import inf, log, nan

import numpy as np
import pytest
import torch
import torchrl.modules
from hypothesis import given, settings
from sb3_contrib.common.maskable.distributions import MaskableMultiCategoricalDistribution
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close
from torchrl.modules import ReparamGradientStrategy

from torchrl_shapes import (
    MaskedCategorical,
    MaskedMultiCategorical,
    MaskedOneHotCategorical,
    ShapeError,
    ShapeWarning,
    kernels,
    masked_entropy,
    masked_log_prob,
    masked_log_prob_and_entropy,
)

from .. import oracle
from ..strategies import batches, legal_rows

TTF = torch.tensor([True, True, False])


def build(logits, mask, **kwargs):
    return MaskedCategorical(torch.zeros(logits), mask=torch.ones(mask, dtype=torch.bool), **kwargs)


@pytest.mark.parametrize(
    ("logits", "mask", "batch"),
    [
        ((4,), (1, 4), (1,)),
        ((12, 4), (12, 1, 4), (12, 1)),
        ((12, 1, 4), (12, 4), (12, 1)),
        ((12, 1, 4), (1, 12, 4), (12, 1)),
        ((4, 4), (4,), (4,)),
        ((4,), (12, 4), (12,)),
        ((8, 5, 4), (8, 4), (8, 5)),
        ((8, 5, 4), (8, 1, 4), (8, 5)),
        ((8, 5, 4), (5, 4), (8, 5)),
        ((0, 4), (0, 1, 4), (0, 1)),
        ((3, 0, 4), (3, 4), (3, 0)),
    ],
)
def test_pairing(logits, mask, batch):
    dist = build(logits, mask)
    assert dist.sample().shape == dist.mode.shape == dist.entropy().shape == batch
    assert dist.log_prob(dist.sample((2,))).shape == (2, *batch)
    assert dist.logits.shape == dist.probs.shape == dist.mask.shape == dist.param_shape == (*batch, 4)


@pytest.mark.parametrize(
    ("logits", "mask"), [((6, 4), (4, 6)), ((6, 4), (6, 5)), ((6, 4), (2, 3, 4)), ((6, 1, 4), (1, 5, 4))]
)
def test_refused_pairs_name_both_shapes(logits, mask):
    with pytest.raises(ShapeError) as error:
        build(logits, mask)
    assert f"mask {list(mask)} does not fit logits {list(logits)}" in str(error.value)


def test_an_ambiguous_pair_shows_both_fixes():
    with pytest.raises(ShapeError, match=r"(?s)axis 0: mask.unsqueeze\(1\).*axis 1: mask.unsqueeze\(0\)"):
        build((5, 5, 4), (5, 4))


def test_refusal_allocates_nothing_even_at_rank_30():
    with pytest.raises(ShapeError, match="two ways"):
        MaskedCategorical(
            torch.zeros(()).expand((2,) * 30 + (4,)), mask=torch.ones(()).bool().expand((2,) * 15 + (4,))
        )


@settings(max_examples=400)
@given(batches(), batches())
def test_any_pair_of_shapes_is_right_or_refused(left, right):
    logits, mask = torch.randn(*left, 3), legal_rows(right, [3])[0]
    core = [[size for size in shape if size != 1] for shape in (left, right)]
    if core[0] == core[1]:
        batch = max(left, right, key=len)
        views = {batch}
    else:
        small, batch = (right, left) if len(core[1]) < len(core[0]) else (left, right)
        small = small if len(small) <= len(batch) else [size for size in small if size != 1]
        views = {
            tuple(dict(zip(axes, small, strict=True)).get(axis, 1) for axis in range(len(batch)))
            for axes in combinations(range(len(batch)), len(small))
            if all(size in (1, batch[axis]) for axis, size in zip(axes, small, strict=True))
        }
    if len(views) != 1:
        with pytest.raises(ShapeError):
            masked_entropy(logits, mask)
        return
    (view,) = views
    full = [(x if x.shape[:-1] == batch else x.reshape(*view, 3)).expand(*batch, 3) for x in (logits, mask)]
    assert_close(masked_entropy(logits, mask), oracle.entropy(*full).float())


@pytest.mark.parametrize(
    ("batch", "action", "result"),
    [
        ((12,), (1, 12), (1, 12)),
        ((12,), (12, 1), (12,)),
        ((12, 1), (12,), (12, 1)),
        ((12,), (), (12,)),
        ((), (5,), (5,)),
    ],
)
def test_action_shapes(batch, action, result):
    assert build((*batch, 4), (4,)).log_prob(torch.zeros(action)).shape == result


@pytest.mark.parametrize("action", [(6,), (1,), (3, 4), (12, 2)])
def test_refused_action_shapes(action):
    with pytest.raises(ShapeError, match=r"action .* batch shape \[12\]"):
        build((12, 4), (4,)).log_prob(torch.zeros(action))


def test_one_warning_for_a_repair_with_gradients_and_none_without():
    logits, mask = torch.zeros(12, 4, requires_grad=True), torch.ones(12, 1, 4)
    with pytest.warns(ShapeWarning, match=r"mask \[12, 1, 4\].*logits \[12, 4\].*wrap") as caught:
        MaskedCategorical(logits, mask=mask).log_prob(torch.zeros(12))
    assert len(caught) == 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        MaskedCategorical(logits[0], mask=mask[0])
        with torch.no_grad():
            MaskedCategorical(logits, mask=mask)
    assert not caught


@pytest.mark.parametrize(
    "mask",
    [
        [0.0, -inf, 0.0],
        [0.0, -1e9, 0.0],
        [0, 2, 1],
        [0.5, 1, 0],
        [nan, 1, 1],
        torch.tensor([0, -1, 1]).char(),
    ],
)
def test_other_mask_values_are_refused(mask):
    with pytest.raises(ShapeError, match="mask == 0"):
        MaskedCategorical(torch.zeros(3), mask=torch.as_tensor(mask))


@pytest.mark.parametrize("action", [-1, -100, 3, 2**40, 0.5, nan, inf])
@pytest.mark.parametrize("legal", [{"mask": TTF}, {"indices": torch.tensor([0, 1])}])
def test_actions_out_of_range_are_refused(action, legal):
    with pytest.raises(ShapeError, match=r"from 0 to 2 in 1 of 2 rows \(first: \[1\]\)"):
        MaskedCategorical(torch.zeros(2, 3), **legal).log_prob(torch.tensor([0, action]))


@pytest.mark.parametrize("rows", [4, 6])
def test_the_wrong_encoding_names_the_right_class(rows):
    logits, mask, index = torch.zeros(rows, 4), torch.ones(4), torch.arange(rows) % 4
    with pytest.raises(ShapeError, match="Use MaskedOneHotCategorical"):
        MaskedCategorical(logits, mask=mask).log_prob(torch.eye(4)[index])
    with pytest.raises(ShapeError, match="use MaskedCategorical"):
        MaskedOneHotCategorical(logits, mask=mask).log_prob(index)


@pytest.mark.parametrize("neg_inf", [-inf, -1e9])
@pytest.mark.parametrize("legal", [{"mask": TTF}, {"indices": torch.tensor([1, 0])}])
def test_a_forbidden_action_scores_neg_inf_with_finite_gradients(neg_inf, legal):
    logits = torch.randn(2, 3, requires_grad=True)
    log_prob = MaskedCategorical(logits, neg_inf=neg_inf, **legal).log_prob(torch.tensor([2, 0]))
    assert log_prob[0] == neg_inf
    assert torch.autograd.grad(log_prob.sum(), logits)[0].isfinite().all()


def test_on_empty():
    with pytest.raises(ShapeError, match=r"no action in 1 of 2 rows \(first: \[1\]\)"):
        MaskedCategorical(torch.zeros(2, 2), mask=torch.tensor([[1, 0], [0, 0]]), on_empty="raise")
    with pytest.raises(ValueError, match="on_empty"):
        build((2,), (2,), on_empty="ignore")


def test_non_finite_legal_logits():
    dist = MaskedCategorical(torch.tensor([[0, -inf, 1], [0, nan, 1]]), mask=TTF)
    assert_close(dist.log_prob(torch.tensor([0, 0])), torch.tensor([0, nan]), equal_nan=True)
    assert_close(dist.entropy(), torch.tensor([0, nan]), equal_nan=True)
    assert dist.probs[0].tolist() == [1, 0, 0]


def test_bad_values_surface_as_nan_where_they_cannot_be_checked():
    mask = torch.tensor([[1, 1, 0], [0, -inf, 0], [1, 1, 0], [0, 0, 0]])

    def score(logits, mask, action):
        return MaskedCategorical(logits, mask=mask, on_empty="raise").log_prob(action)

    found = torch.vmap(score)(torch.zeros(4, 3), mask, torch.tensor([0, 0, -1, 0]))
    assert_close(found, torch.tensor([-log(2), nan, nan, nan]), equal_nan=True)


def test_known_right_values():
    assert_close(masked_entropy(torch.zeros(3, 3), TTF), torch.full((3,), log(2)))
    assert MaskedCategorical(probs=torch.full((3, 3), 1 / 3), mask=TTF).probs.tolist() == [[0.5, 0.5, 0]] * 3
    for indices in ([[0, 3, -1]], [[0, 3, 3]]):
        dist = MaskedCategorical(torch.zeros(1, 4), indices=torch.tensor(indices), padding_value=-1)
        assert_close(dist.entropy(), torch.tensor([log(2)]))

    logits = torch.arange(3.0, requires_grad=True)
    (found,) = torch.autograd.grad(2 * masked_entropy(logits, TTF), logits)
    assert_close(found, torch.tensor([0.3932, -0.3932, 0]), atol=1e-4, rtol=0)

    # The worked example of Huang and Ontañón's paper on invalid action masking.
    logits = torch.ones(4, requires_grad=True)
    (found,) = torch.autograd.grad(
        masked_log_prob(logits, torch.tensor([1, 1, 0, 1]), torch.tensor(0)), logits
    )
    assert_close(found, torch.tensor([2 / 3, -1 / 3, 0, -1 / 3]))


@pytest.mark.parametrize("cls", [MaskedCategorical, MaskedOneHotCategorical])
@pytest.mark.parametrize("sparse", [False, True])
def test_drop_in_for_torchrl(cls, sparse):
    logits = torch.randn(6, 5)
    legal = (
        {"indices": torch.rand(6, 5).argsort()[:, :3].contiguous()}
        if sparse
        else {"mask": legal_rows((6,), [5])[0]}
    )
    ours, theirs = cls(logits, **legal), getattr(torchrl.modules, cls.__name__)(logits, **legal)
    assert isinstance(ours, type(theirs))
    for name in (
        "neg_inf",
        "num_samples",
        "padding_value",
        "padding_side",
        "use_cross_entropy",
        "event_shape",
        "param_shape",
        "has_rsample",
    ):
        assert getattr(ours, name) == getattr(theirs, name)
    action = theirs.sample()
    assert_close(
        (ours.logits, ours.probs, ours.log_prob(action), ours.entropy()),
        (theirs.logits, theirs.probs, theirs.log_prob(action), theirs.entropy()),
    )
    assert_close(ours.log_prob(ours.enumerate_support()).exp().sum(0), torch.ones(6))


def test_multi_agrees_with_sb3_contrib():
    nvec = [6, 4, 7]
    logits, (mask, action) = torch.randn(9, 17), legal_rows((9,), nvec)
    theirs = MaskableMultiCategoricalDistribution(nvec).proba_distribution(logits)
    theirs.apply_masking(mask.numpy())
    ours = MaskedMultiCategorical(logits, mask=mask, nvec=torch.tensor(nvec))
    assert_close(
        (ours.log_prob(action), ours.entropy(), ours.mode),
        (theirs.log_prob(action), theirs.entropy(), theirs.mode()),
    )


@pytest.mark.parametrize(
    ("nvec", "action", "message"),
    [
        ([3, 4], [0, 0], "last axis has size 7"),
        ([[3, 5]], [0, 0], "flat list"),
        ([3, 5], [3, 0], r"0 to \[2, 4\]"),
        ([3, 5], 7, r"the shape \[2\]"),
    ],
)
def test_multi_refuses(nvec, action, message):
    with pytest.raises(ShapeError, match=message):
        MaskedMultiCategorical(torch.zeros(8), mask=torch.ones(8), nvec=nvec).log_prob(torch.tensor(action))


@pytest.mark.parametrize("method", list(ReparamGradientStrategy))
def test_rsample_is_one_hot_with_the_right_law_and_a_gradient(method):
    logits = torch.tensor([0.0, 1.0, 5.0], requires_grad=True)
    draws = MaskedOneHotCategorical(logits, mask=TTF, grad_method=method).rsample((20_000,))
    assert set(draws.unique().tolist()) == {0, 1}
    assert_close(draws.mean(0), torch.tensor([0.269, 0.731, 0]), atol=0.015, rtol=0)
    (found,) = torch.autograd.grad(draws[:, 0].mean(), logits)
    # d p0 / d logit0 = p0 p1; for the Gumbel-softmax, its mean over logistic noise.
    slope = torch.sigmoid(torch.logit(torch.linspace(1e-4, 1 - 1e-4, 9999)) - 1)
    slope = (
        0.269 * 0.731
        if method == ReparamGradientStrategy.PassThrough
        else float((slope * (1 - slope)).mean())
    )
    assert_close(found, torch.tensor([slope, -slope, 0]), atol=0.005, rtol=0)


def test_kl_against_a_plain_categorical():
    logits = torch.randn(3, requires_grad=True)
    found = kl_divergence(MaskedCategorical(logits, mask=TTF), Categorical(torch.ones(3)))
    expected = oracle.kl(logits, TTF, torch.zeros(3), torch.ones(3)).float()
    assert_close(*((kl, *torch.autograd.grad(2 * kl, logits)) for kl in (found, expected)))


@pytest.fixture
def passes(monkeypatch):
    calls, score = [], kernels.score
    monkeypatch.setattr(kernels, "score", lambda *args: calls.append(1) or score(*args))
    return calls


def test_log_prob_and_entropy_share_one_pass(passes):
    logits, action = torch.randn(5, 3, requires_grad=True), torch.zeros(5)
    dist = MaskedCategorical(logits, mask=TTF)
    assert not passes
    found = dist.log_prob(action), dist.entropy()
    assert len(passes) == 1
    assert_close(masked_log_prob_and_entropy(logits, TTF, action), found)
    assert len(passes) == 2


def test_no_stale_result_is_served():
    logits, action = torch.randn(5, 3, requires_grad=True), torch.zeros(5)
    (expected,) = torch.autograd.grad(oracle.entropy(logits, TTF.expand(5, 3)).sum(), logits)
    dist = MaskedCategorical(logits, mask=TTF)
    with torch.no_grad():
        dist.log_prob(action)
    assert_close(torch.autograd.grad(dist.entropy().sum(), logits)[0], expected)
    dist.log_prob(action).sum().backward()
    assert_close(torch.autograd.grad(dist.entropy().sum(), logits)[0], expected)
    dist.log_prob(action)
    with torch.no_grad():
        assert not dist.entropy().requires_grad
        sample = dist.sample()
        sample.numpy()[:] = 2
        assert (dist.log_prob(sample) == -inf).all()
    assert dist.log_prob(dist.sample()).requires_grad


def test_inputs_changed_after_construction_are_refused():
    logits = torch.zeros(3)
    dist = MaskedCategorical(logits, mask=TTF)
    logits[0] = 1
    with pytest.raises(ShapeError, match="changed in place"):
        dist.entropy()


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({}, "mask, bitmask and indices, not neither"),
        ({"mask": TTF.numpy()}, "as_tensor"),
        ({"indices": TTF}, "dtype bool"),
        ({"indices": torch.tensor([0, -1])}, "padding_value"),
    ],
)
def test_bad_arguments(kwargs, message):
    with pytest.raises(ShapeError, match=message):
        MaskedCategorical(torch.zeros(3), **kwargs)


def test_compiles_once_for_many_batch_sizes():
    def step(logits, mask, action):
        dist = MaskedCategorical(logits, mask=mask)
        return dist.log_prob(action) + dist.entropy()

    graphs = []
    compiled = torch.compile(step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows in (5, 6, 7, 9):
        mask, action = legal_rows((rows, 1), [4])
        args = torch.randn(rows, 4), mask.char(), action[..., 0]
        assert_close(compiled(*args), step(*args))
    assert len(graphs) <= 2


def test_a_reused_mask_buffer_and_a_deep_copy():
    buffer = np.array([1, 1, 0], np.int8)
    dist = MaskedCategorical(torch.zeros(3).add_(1), mask=torch.from_numpy(buffer))
    buffer[:] = 1
    assert_close(copy.deepcopy(dist).entropy(), torch.tensor(log(2)))


def test_legal_probabilities_that_are_all_zero():
    dist = MaskedCategorical(probs=torch.tensor([[1.0, 0, 0], [0.5, 0.5, 0]]), mask=torch.tensor([0, 1, 1]))
    action = dist.sample()
    assert action.min() > 0
    assert_close(dist.log_prob(action), torch.tensor([nan, 0]), equal_nan=True)


def test_kl_beside_the_lowest_float_has_a_finite_scaled_gradient():
    logits = torch.tensor([0, 1, torch.finfo().min], requires_grad=True)
    kl = kl_divergence(*(MaskedCategorical(x, mask=torch.ones(3)) for x in (logits, torch.zeros(3))))
    assert torch.autograd.grad(1024 * kl, logits)[0].isfinite().all()


def test_logits_that_are_edited_in_inference_mode():
    with torch.inference_mode():
        logits, mask = torch.randn(3, 4), torch.tensor([True, True, True, False])
        expected, dist = logits[:, :3].log_softmax(-1)[:, 0], MaskedCategorical(logits, mask=mask)
        logits.mul_(5)
        torch.testing.assert_close(dist.log_prob(torch.zeros(3)), expected)
