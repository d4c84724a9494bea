from math import inf, log, nan

import pytest
import torch
from hypothesis import given

from torchrl_shapes import kernels
from torchrl_shapes.kernels import reference

from . import flat
from .cases import Case, assert_matches_oracle, cases, expected, simple, with_gradient


def score_rows(device, logits, mask, action, weights=(1.0, 1.0), nvec=None):
    logits, mask, action = (torch.tensor(x, device=device) for x in (logits, mask, action))
    weights = torch.tensor(weights)[:, None].expand(2, len(logits))
    nvec = nvec or (logits.shape[1],)
    return with_gradient(lambda x: flat.score(x, mask.bool(), action, 1, nvec), logits, weights)


@given(case=cases())
def test_values_and_gradients_equal_the_oracle(device, case):
    assert_matches_oracle(case.to(device))


@given(case=cases())
def test_the_differentiable_gradient_equals_the_oracle(case):
    weights = torch.randn(2, len(case.logits), dtype=torch.float64)
    wanted = with_gradient(lambda x: expected(case, x), case.logits.double(), weights)[2]
    torch.testing.assert_close(
        reference.gradient(case._replace(logits=case.logits.double()).operands(), case.action, *weights),
        wanted,
    )


def test_the_worked_example_of_huang_and_ontanon(device):
    grad = score_rows(device, [[1.0] * 4], [[1, 1, 0, 1]], [[0]], (1.0, 0.0))[2]
    torch.testing.assert_close(grad, torch.tensor([[2 / 3, -1 / 3, 0, -1 / 3]]))


def test_one_legal_action_gives_exact_zeros(device):
    assert not any(x.any() for x in score_rows(device, [[3.7, 1.2]], [[1, 0]], [[0]]))


def test_entropy_alone(device):
    case = simple(nvec=(3, 20), device=device)
    weights = torch.randn(1, 5)
    found = with_gradient(lambda x: flat.score(x, case.mask, None, 1, case.nvec)[1:], case.logits, weights)
    wanted = with_gradient(lambda x: [expected(case, x)[1].float()], case.logits, weights)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("action", [-1, -100, 2, 2**32, 2**62, -(2**63)])
@pytest.mark.parametrize("legal", [0, 1])
@pytest.mark.parametrize("padding", [0, 100])
def test_an_action_out_of_its_head_gives_nan(device, action, legal, padding):
    logits, mask = [[0.0] * (4 + padding)] * 2, [[legal, legal, 1, 1] + [0] * padding] * 2
    log_prob, entropy, grad = score_rows(device, logits, mask, [[action, 0], [0, 0]], nvec=(2, 2 + padding))
    assert log_prob.isnan().tolist() == [True, False]
    assert entropy[0] == entropy[1]
    assert grad[0, :4].tolist() == pytest.approx([0, 0, 0.5, -0.5], abs=1e-6)


@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("n", [3, 130, 2100])
def test_a_bad_legal_logit_spoils_its_row_only(device, bad, n):
    logits, mask = torch.zeros(5, n), torch.ones(5, n, dtype=torch.bool)
    logits[0, 0] = logits[1, -1] = logits[2] = logits[3, 0] = bad
    mask[:, 1] = False
    log_prob, entropy, grad = score_rows(device, logits.tolist(), mask.tolist(), [[0], [0], [0], [1], [0]])
    assert log_prob.isnan().tolist() == entropy.isnan().tolist() == [True] * 4 + [False]
    assert grad[:4][mask[:4]].isnan().all() and grad[4].isfinite().all()
    assert not grad[:, 1].any()


@pytest.mark.parametrize("upstream", [inf, nan])
def test_no_upstream_gradient_reaches_a_forbidden_action_or_an_empty_row(device, upstream):
    log_prob, _, grad = score_rows(device, [[0.0, 1.0]] * 2, [[1, 0], [0, 0]], [[1], [1]], (upstream, 0.0))
    assert log_prob.tolist() == [-inf, 0]
    assert not grad.any()


@pytest.mark.parametrize("padding", [0, 100])
def test_extreme_logits_under_a_loss_scale(device, padding):
    low, high = torch.finfo(torch.float32).min, torch.finfo(torch.float32).max
    logits = [[low, low, 0], [low, 0, 0], [low, high, high]]
    mask = [[1, 1, 0], [1, 1, 1], [1, 1, 1]]
    logits, mask = ([row + [0] * padding for row in rows] for rows in (logits, mask))
    log_prob, entropy, grad = score_rows(device, logits, mask, [[1]] * 3, (1024.0, 65536.0))
    torch.testing.assert_close((-log_prob, entropy), (torch.full((3,), log(2)),) * 2)
    torch.testing.assert_close(grad[:, :3], torch.tensor([[-512.0, 512, 0], [0, 512, -512], [0, 512, -512]]))


def test_a_long_row_stays_accurate(device):
    """Equal terms are the worst case for a running sum, and a masked start for a running maximum."""
    n = 262_147
    logits, mask = torch.full((1, n), 1e4, device=device), torch.arange(n, device=device)[None] >= 5000
    logits[0, -1] += 0.375
    log_prob, entropy = flat.score(logits, mask, torch.tensor([[n - 1]], device=device), 1, (n,))
    wanted = torch.distributions.Categorical(logits=logits[mask].double())
    assert log_prob.item() == pytest.approx(wanted.logits[-1].item(), abs=1e-5)
    assert entropy.item() == pytest.approx(wanted.entropy().item(), rel=2e-6)


@pytest.mark.parametrize(("rows", "nvec"), [(2, (4672,)), (131, (6,)), (35, (3, 2, 4)), (2, (5,) * 40)])
def test_sizes_past_one_tile(device, rows, nvec):
    case = simple(rows, nvec, device)
    assert_matches_oracle(case._replace(logits=case.logits / 8))


def test_float16_accumulates_in_float32(fused):
    name, device = fused
    with kernels.use_backend("triton" if name == "triton" else "auto"):
        case = simple(nvec=(300,), device=device, dtype=torch.float16)
        assert_matches_oracle(case._replace(logits=case.logits * 10), scale=100)


def test_an_expanded_input_is_read_by_stride(device):
    logits, mask, action, _, nvec = simple(1, device=device)
    assert_matches_oracle(Case(logits.expand(4, -1), mask.expand(4, -1), action.expand(4, -1), 1, nvec))


@pytest.mark.parametrize("masks", [0, 1])
def test_zero_rows(device, masks):
    logits, _, action, _, nvec = simple(0, (3, 4), device)
    mask = torch.ones(masks, 7, dtype=torch.bool, device=device)
    results = with_gradient(lambda x: flat.score(x, mask, action, 1, nvec), logits, torch.ones(2, 0))
    results += flat.sample(logits, mask, 1, nvec, 3)
    assert [x.shape for x in results] == [(0,), (0,), (0, 7), (3, 0, 2), (3, 0)]


@pytest.mark.parametrize(
    "change",
    [
        {"mask": torch.ones(5, 18, dtype=torch.bool)},
        {"mask": torch.ones(0, 19, dtype=torch.bool)},
        {"mask": torch.ones(5, 19)},
        {"action": torch.zeros(4, 1, dtype=torch.int64)},
        {"action": torch.zeros(5, 1, dtype=torch.int32)},
        {"repeat": 0},
        {"nvec": (20,)},
        {"nvec": (20, -1), "action": None},
    ],
)
def test_a_layout_that_would_be_read_out_of_bounds_is_refused(change):
    with pytest.raises(ValueError, match=r"(logits|mask|action) (is )?\[\d+, \d+\]"):
        flat.score(*simple()._replace(**change))
