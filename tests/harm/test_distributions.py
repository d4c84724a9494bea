"""Uses of a distribution that plain TorchRL or PyTorch gets right."""

import copy
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from torchrl_shapes import MaskedCategorical, ShapeError, last_backend, use_backend

from .. import oracle

TTF = torch.tensor([True, True, False])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1280, 5120])
@pytest.mark.parametrize("through", ["torch", "numpy"])
@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_a_decoding_loop_may_change_its_mask(rows, through, backend):
    logits, mask = torch.randn(rows, 20, requires_grad=True), torch.ones(rows, 20, dtype=torch.bool)
    dists, found, expected = [], 0, 0
    with use_backend(backend):
        for _ in range(3):
            dists.append(MaskedCategorical(logits, mask=mask))
            action = dists[-1].sample()
            found = found + dists[-1].log_prob(action).sum()
            expected = expected + oracle.log_prob(logits, mask.clone(), action).sum()
            if through == "torch":
                mask.scatter_(-1, action.unsqueeze(-1), False)
            else:
                mask.numpy()[range(rows), action.numpy()] = False
    assert_close(*(torch.autograd.grad(total, logits) for total in (found, expected)))
    assert [dist.mask.sum().item() for dist in dists] == [20 * rows, 19 * rows, 18 * rows]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.expand(2, 3)])
def test_a_fused_optimiser_step_does_not_reach_a_distribution(view):
    logits = torch.nn.Parameter(torch.randn(3))
    dist, before = MaskedCategorical(view(logits), mask=TTF), view(logits).detach().clone()
    dist.entropy().sum().backward()
    torch.optim.Adam([logits], lr=1, fused=True).step()
    assert_close(dist.entropy(), oracle.entropy(before, TTF.expand_as(before)).float())


def test_a_copy_does_not_hide_an_edit():
    logits = torch.zeros(3)
    dist = MaskedCategorical(logits, mask=TTF)
    logits[0] = 1
    with pytest.raises(ShapeError, match="changed in place"):
        copy.deepcopy(dist)


def test_kl_with_a_probability_of_zero():
    ours, expected = MaskedCategorical(torch.zeros(3), mask=TTF), 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    probs = torch.tensor([0.75, 0.25, 0], requires_grad=True)
    for theirs in (Categorical(probs=probs), Categorical(logits=probs.log().clamp_min(-1e9))):
        assert kl_divergence(theirs, ours).item() == pytest.approx(expected)
    assert torch.autograd.grad(kl_divergence(Categorical(probs=probs), ours), probs)[0].isfinite().all()
    assert kl_divergence(ours, Categorical(probs=torch.tensor([1.0, 0, 0]))) == math.inf


def test_hooks_may_give_saved_tensors_other_strides():
    def restride(x):
        axes = range(x.ndim - 1, -1, -1)
        return x.permute(*axes).contiguous().permute(*axes)

    logits, mask = torch.randn(7, 5, requires_grad=True), torch.rand(7, 5) < 0.7
    with torch.autograd.graph.saved_tensors_hooks(restride, lambda x: x):
        found = MaskedCategorical(logits, mask=mask).entropy()
    assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (found, oracle.entropy(logits, mask))))


def test_the_mode_is_never_impossible():
    logits = torch.tensor([-math.inf, torch.finfo().min])
    assert MaskedCategorical(logits, mask=torch.ones(2)).mode == 1


@pytest.mark.parametrize("grad", [False, True])
def test_listed_actions_that_are_all_impossible_are_no_legal_action(grad):
    dist = MaskedCategorical(
        torch.tensor([[0, -math.inf]]), indices=torch.tensor([[-1, 1]]), padding_value=-1
    )
    with torch.set_grad_enabled(grad):
        assert dist.log_prob(dist.sample()) == 0


def test_a_padding_value_that_the_indices_dtype_cannot_hold():
    dist = MaskedCategorical(
        torch.zeros(1, 2), indices=torch.tensor([[0, 1]], dtype=torch.uint8), padding_value=256
    )
    assert dist.entropy().item() == pytest.approx(math.log(2))


def test_a_cached_result_never_lacks_its_derivative():
    logits = torch.randn(3)
    dist = MaskedCategorical(logits, mask=TTF)
    dist.log_prob(torch.tensor(0))
    logits.requires_grad_()
    assert_close(*(torch.autograd.grad(x, logits) for x in (dist.entropy(), oracle.entropy(logits, TTF))))

    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(logits.detach(), torch.randn(3))
        dist = MaskedCategorical(dual, mask=TTF)
        action = dist.sample()
        expected = dual.masked_fill(~TTF, -math.inf).log_softmax(-1)[action]
        assert_close(*(forward_ad.unpack_dual(x).tangent for x in (dist.log_prob(action), expected)))


@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_sample_axes_honour_the_chosen_back_end(backend):
    logits, action = torch.randn(4, 3), torch.randint(2, (2, 5, 4))
    with use_backend({"numba": "reference", "reference": "numba"}[backend]):
        MaskedCategorical(logits, mask=TTF).entropy()
    with use_backend(backend):
        found = MaskedCategorical(logits, mask=TTF).log_prob(action)
    assert last_backend() == backend
    assert_close(found, Categorical(logits=logits[:, :2]).log_prob(action))
