"""Applies a mask of rows to tensors that have further axes."""

import torch
from torch import Tensor

from .shapes import Shape


def spread(valid: Tensor, like: Tensor) -> Tensor:
    """`valid [*S]`, with a size-1 axis for each further axis of `like [*S, ...]`."""
    return valid if like.ndim <= valid.ndim else valid.reshape(valid.shape + (1,) * (like.ndim - valid.ndim))


def keep(valid: Tensor | None, tensor: Tensor, fill: float = 0) -> Tensor:
    """`tensor [*S, ...]`, with `fill` in the excluded rows."""
    if valid is None:
        return tensor
    return torch.where(spread(valid, tensor), tensor, bool(fill) if tensor.dtype == torch.bool else fill)


def any_agent(valid: Tensor, batch: Shape) -> Tensor:
    """From `[*batch, ...]` to `[*batch]`."""
    return valid.flatten(len(batch)).any(-1) if valid.ndim > len(batch) else valid
