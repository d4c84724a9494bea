"""A mask as the list of its legal actions, padded with -1."""

import torch
from torch import Tensor

from ..errors import ShapeError


def index_dtype(n: int) -> torch.dtype:
    """The narrowest signed dtype for `n` actions."""
    return next(x for x in (torch.int8, torch.int16, torch.int32) if n - 1 <= torch.iinfo(x).max)


def to_indices(mask: Tensor, size: int) -> Tensor:
    """From bool `[*batch, n]` to `[*batch, size]`, in rising order."""
    table = mask.reshape(-1, mask.shape[-1])
    counts = table.sum(-1, keepdim=True)
    if (most := int(counts.max())) > size:
        raise ShapeError(
            f"A state has {most} legal actions, but max_legal is {size}.",
            fix=f"Pass the most that the game allows, which is at least {most}.",
            entry="max_legal",
        )
    indices = table.new_full((len(table), size), -1, dtype=index_dtype(mask.shape[-1]))
    indices[torch.arange(size, device=mask.device) < counts] = table.nonzero()[:, 1].to(indices.dtype)
    return indices.reshape(*mask.shape[:-1], size)
