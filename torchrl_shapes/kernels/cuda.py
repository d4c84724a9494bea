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
TILES = ((32, 16), (4, 128), (1, 1024))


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
    if heads == 1:
        bounds = logits.new_empty(2, dtype=torch.int32)
    else:
        bounds = _bounds(nvec, logits.is_cuda).to(logits.device, non_blocking=True)
    tile_rows, tile_cols = next((tile for tile in TILES if 4 * tile[1] * heads >= n), TILES[-1])
    shared = logits, logits.stride(0), mask, mask.stride(0), mask.shape[0], repeat, bounds, heads, rows, n
    with torch.cuda.device_of(logits):
        kernel[(-(-size // tile_rows),)](*shared, *rest, ROWS=tile_rows, COLS=tile_cols)


def _actions(action: Tensor | None, logits: Tensor) -> tuple[int, Tensor]:
    """Return the kernels' `scored` and `actions`."""
    if action is None:
        return 0, logits.new_empty(1, dtype=torch.int64)
    return action.shape[0], action.contiguous()


def forward(
    logits: Tensor, mask: Tensor, action: Tensor | None, repeat: int, nvec: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    rows = logits.shape[0]
    log_prob = logits.new_empty(rows, dtype=torch.float32)
    results = log_prob, torch.empty_like(log_prob), log_prob.new_empty((rows, len(nvec), 3))
    _launch(cuda_kernels.forward, rows, logits, mask, repeat, nvec, *_actions(action, logits), *results)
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
    given = *_actions(action, logits), stats, d_log_prob.contiguous(), d_entropy.contiguous()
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
