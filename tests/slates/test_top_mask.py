"""`top_mask` against a loop over the sorted legal actions."""

from math import inf, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrl_shapes import MaskedCategorical, ShapeError, top_mask

from ..strategies import batches, restrided, seeds
from . import by_hand
from .test_distribution import draw


def kept(logits, mask, k, p):
    best, found, mass = by_hand.best_first(logits, mask)[:k], [], 0
    for item, chance in zip(best, logits[best].double().softmax(0), strict=True):
        if p in (None, 1) or not found or mass < p:
            found.append(item)
        mass += chance
    return [item in found for item in range(len(mask))]


@settings(max_examples=200)
@given(
    st.data(),
    seeds,
    batches(max_rank=2),
    st.sampled_from([1, 3, 3, 40]),
    st.sampled_from([None, 1, 2, 3, 20]),
    st.sampled_from([None, 0, 0.31, 0.5, 0.93, 1]),
    st.sampled_from([torch.bool, torch.int8, torch.float32]),
    st.booleans(),
)
def test_it_keeps_the_best_legal_actions(data, seed, batch, n, k, p, dtype, has_ties):
    logits, mask = draw(seed, batch, n)
    logits, own = logits.round() if has_ties else logits, data.draw(restrided(batch))
    found = top_mask(logits, mask.reshape(*own, n).to(dtype), k=k, p=p)
    assert found.dtype == torch.bool and found.shape[:-1] == (own if len(own) > len(batch) else batch)
    rows = zip(logits.reshape(-1, n), mask.reshape(-1, n), strict=True)
    assert found.reshape(-1, n).tolist() == [kept(*row, k, p) for row in rows]


def test_edges():
    assert top_mask(torch.zeros(10), None, p=0.3).sum() == 3
    assert top_mask(torch.tensor([0.0, -200]), None, p=1).all()
    assert top_mask(torch.zeros(4000, dtype=torch.bfloat16), None, p=0.5).sum() == 2000
    assert top_mask(torch.zeros(0, 3), torch.ones(3), k=2, p=0.5).shape == (0, 3)
    mask = torch.ones(3, dtype=torch.bool)
    top_mask(torch.zeros(3), mask).fill_(False)
    assert mask.all()


@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("options", [{"k": 1}, {"p": 0.5}])
def test_a_bad_legal_logit_is_not_hidden(bad, options):
    logits = torch.tensor([5, bad, 0])
    assert MaskedCategorical(logits, mask=top_mask(logits, None, **options)).entropy().isnan()


@pytest.mark.parametrize("options", [{"k": 0}, {"k": 0.9}, {"p": 5}, {"p": -0.1}, {"p": nan}, {"p": "a"}])
def test_bad_options(options):
    with pytest.raises(ShapeError, match=f"{next(iter(options))} is"):
        top_mask(torch.zeros(3), None, **options)


def test_bad_masks():
    with pytest.raises(ShapeError, match="additive"):
        top_mask(torch.zeros(2), torch.tensor([0, -inf]), k=1)
    with pytest.raises(ShapeError, match="two ways"):
        top_mask(torch.zeros(5, 5, 4), torch.ones(5, 4), k=1)
