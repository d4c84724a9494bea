"""Hands the tensors of the fused losses and of the scan to the loops of `objectives.py`."""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..pointers import BOOL, FLOAT32, readable
from . import objectives
from .memory import CPU

_SCANNED = {torch.float32: np.float32(0), torch.float64: np.float64(0)}  # their types pick the loop


def _addresses(tensors: list[Tensor | None]) -> tuple[int, ...]:
    return tuple([0 if x is None else x.data_ptr() for x in tensors])


def clipped_objective(
    valid: Tensor | None, stored: Tensor, advantage: Tensor, log_prob: Tensor, entropy: Tensor, *rest: Any
) -> bool:
    """See `objectives.clipped_objective`, which takes the `rest`."""
    size = stored.shape
    rows = size.numel()
    held = [
        None if valid is None else readable("loss mask", valid, BOOL, size, CPU),
        readable("stored log-prob", stored, FLOAT32, size, CPU),
        readable("advantage", advantage, FLOAT32, (*size, 1), CPU),
        readable("log-prob", log_prob, FLOAT32, (rows,), CPU),
        readable("entropy", entropy, FLOAT32, (rows,), CPU),
    ]
    return objectives.clipped_objective(rows, _addresses(held), *rest)


def value_loss(valid: Tensor | None, value: Tensor, target: Tensor, old: Tensor | None, *rest: Any) -> bool:
    """See `objectives.value_loss`, which takes the `rest`."""
    size = value.shape[:-1]
    column = (*size, 1)
    held = [
        None if valid is None else readable("loss mask", valid, BOOL, size, CPU),
        readable("value", value, FLOAT32, column, CPU),
        readable("value target", target, FLOAT32, column, CPU),
        None if old is None else readable("stored value", old, FLOAT32, column, CPU),
    ]
    return objectives.value_loss(size.numel(), _addresses(held), *rest)


def reverse_scan(terms: Tensor, decay: Tensor, stops: Tensor, axis: int) -> Tensor:
    """See `kernels.reverse_scan`. The three have one shape."""
    size = terms.shape
    out = readable("terms", terms, _SCANNED, size, CPU, len(size)).clone(
        memory_format=torch.contiguous_format
    )
    decay, stops = readable("decay", decay, _SCANNED, size, CPU), readable("stops", stops, BOOL, size, CPU)
    shape = prod(size[:axis]), size[axis], prod(size[axis:][1:])
    objectives.reverse_scan(
        shape, _addresses([out, decay, stops]), _SCANNED[out.dtype], _SCANNED[decay.dtype]
    )
    return out
