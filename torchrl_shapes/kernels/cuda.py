"""The CUDA back end: sizes the tiles and launches the Triton kernels, with no host sync.

The functions take and return what those of `cpu.py` do.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from . import cuda_kernels

# (ROWS, COLS): many rows a program for narrow heads, one row in several tiles for wide ones.
TILES = ((128, 8), (32, 32), (8, 128), (2, 512), (1, 2048))


@functools.cache  # never evicted: a captured CUDA graph reads it again on each replay
def _bounds(nvec: tuple[int, ...], pinned: bool) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(nvec)], dtype=torch.int32, device="cpu", pin_memory=pinned)


def _launch(
    kernel: Any, size: int, logits: Tensor, mask: Tensor, repeat: int, nvec: tuple[int, ...], *rest: Any
) -> None:
    """Run `kernel` over `size` rows."""
    if size == 0:
        return
    (rows, n), heads = logits.shape, len(nvec)
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    mask = (mask if mask.stride(1) == 1 else mask.contiguous()).view(torch.uint8)
    bounds = None if heads == 1 else _bounds(nvec, logits.is_cuda).to(logits.device, non_blocking=True)
    tile_rows, tile_cols = next((tile for tile in TILES if tile[1] * heads >= n), TILES[-1])
    shared = logits, logits.stride(0), mask, mask.stride(0), mask.shape[0], repeat, bounds, heads, rows, n
    with torch.cuda.device_of(logits):
        kernel[(-(-size // tile_rows),)](*shared, *rest, ROWS=tile_rows, COLS=tile_cols)


def forward(
    logits: Tensor, mask: Tensor, action: Tensor | None, repeat: int, nvec: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    rows = logits.shape[0]
    log_prob = logits.new_empty(rows, dtype=torch.float32)
    results = log_prob, torch.empty_like(log_prob), log_prob.new_empty((rows, len(nvec), 3))
    action = None if action is None else action.contiguous()
    _launch(cuda_kernels.forward, rows, logits, mask, repeat, nvec, action, *results)
    return results


def backward(
    logits: Tensor,
    mask: Tensor,
    action: Tensor | None,
    repeat: int,
    nvec: tuple[int, ...],
    stats: Tensor,
    d_log_prob: Tensor,
    d_entropy: Tensor,
) -> Tensor:
    grad = logits.new_empty(logits.shape)
    given = [None if x is None else x.contiguous() for x in (action, stats, d_log_prob, d_entropy)]
    _launch(cuda_kernels.backward, logits.shape[0], logits, mask, repeat, nvec, *given, grad)
    return grad


def sample(
    logits: Tensor, mask: Tensor, repeat: int, nvec: tuple[int, ...], noise: Tensor
) -> tuple[Tensor, Tensor]:
    action = torch.empty_like(noise, dtype=torch.int64)
    log_prob = noise.new_empty(noise.shape[:2], dtype=torch.float32)
    draws = log_prob.numel()
    _launch(cuda_kernels.sample, draws, logits, mask, repeat, nvec, draws, noise, action, log_prob)
    return action, log_prob
