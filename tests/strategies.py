"""Hypothesis strategies. Equal sizes and size 1 hide axis mistakes, so they are drawn often."""

import torch
from hypothesis import strategies as st

sizes = st.sampled_from([3, 3, 3, 1, 1, 2, 4])
seeds = st.integers(0, 2**31 - 1)


def batches(min_rank=0, max_rank=4):
    return st.lists(sizes, min_size=min_rank, max_size=max_rank).map(tuple)


@st.composite
def restrided(draw, shape):
    """`shape` with size-1 axes dropped and added anywhere."""
    axes = [size for size in shape if size != 1 or draw(st.booleans())]
    for _ in range(draw(st.integers(0, 2))):
        axes.insert(draw(st.integers(0, len(axes))), 1)
    return tuple(axes)


def legal_rows(batch, nvec, empty=0.0):
    """A random mask `[*batch, sum(nvec)]` and a legal action `[*batch, heads]`, from torch's generator."""
    masks, actions = [], []
    for n in nvec:
        action = torch.randint(n, (*batch, 1))
        mask = (torch.rand(*batch, n) < 0.5).scatter(-1, action, True)
        masks.append(mask & (torch.rand(*batch, 1) >= empty))
        actions.append(action)
    return torch.cat(masks, -1), torch.cat(actions, -1)
