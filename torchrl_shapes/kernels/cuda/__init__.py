"""The CUDA back end: sizes the tiles and launches the Triton kernels, with no host sync.

The functions take and return what those of `cpu` do.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from ..bits import unpack
from ..operands import Operands
from . import dense, score

# (ROWS, COLS): many rows a program for narrow heads, one row in several tiles for wide ones.
TILES = ((32, 16), (4, 128), (1, 1024))


@functools.cache  # never evicted: a captured CUDA graph reads it again on each replay
def _bounds(nvec: tuple[int, ...], pinned: bool) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(nvec)], dtype=torch.int32, device="cpu", pin_memory=pinned)


def _addresses(given: Operands) -> tuple[Any, ...]:
    """The arguments of `load.row_of`."""
    logits, mask = given.logits, unpack(given.mask)
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    mask = (mask if mask.stride(1) == 1 else mask.contiguous()).view(torch.uint8)
    return logits, logits.stride(0), mask, mask.stride(0), mask.shape[0], given.repeat


def _launch(kernel: Any, size: int, given: Operands, *rest: Any, **variant: bool) -> None:
    """Run `kernel` over `size` rows."""
    if size == 0:
        return
    logits, heads = given.logits, len(given.nvec)
    if heads == 1:
        bounds = logits.new_empty(2, dtype=torch.int32)
    else:
        bounds = _bounds(given.nvec, logits.is_cuda).to(logits.device, non_blocking=True)
    rows, cols = next((tile for tile in TILES if 4 * tile[1] * heads >= logits.shape[1]), TILES[-1])
    shared = *_addresses(given), bounds, heads, *logits.shape
    with torch.cuda.device_of(logits):
        kernel[(-(-size // rows),)](*shared, *rest, **variant, ROWS=rows, COLS=cols, enable_fp_fusion=True)


def _actions(action: Tensor | None, logits: Tensor) -> tuple[int, Tensor]:
    """Return the kernels' `scored` and `actions`."""
    if action is None:
        return 0, logits.new_empty(1, dtype=torch.int64)
    return action.shape[0], action.contiguous()


def forward(given: Operands, action: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    rows = given.logits.shape[0]
    log_prob = given.logits.new_empty(rows, dtype=torch.float32)
    results = log_prob, torch.empty_like(log_prob), log_prob.new_empty((rows, len(given.nvec), 3))
    _launch(score.forward, rows, given, *_actions(action, given.logits), *results)
    return results


def backward(
    given: Operands, action: Tensor | None, stats: Tensor, d_log_prob: Tensor, d_entropy: Tensor
) -> Tensor:
    grad = given.logits.new_empty(given.logits.shape)
    saved = *_actions(action, given.logits), stats, d_log_prob.contiguous(), d_entropy.contiguous()
    _launch(score.backward, len(grad), given, *saved, grad)
    return grad


def sample(given: Operands, noise: Tensor) -> tuple[Tensor, Tensor]:
    action = torch.empty_like(noise, dtype=torch.int64)
    log_prob = noise.new_empty(noise.shape[:-1], dtype=torch.float32)
    draws = log_prob.numel()
    _launch(score.sample, draws, given, draws, noise, action, log_prob)
    return action, log_prob


def softmax(given: Operands, floor: float | None) -> Tensor:
    out = given.logits.new_empty(given.logits.shape, dtype=torch.float32)
    _launch(dense.softmax, len(out), given, float(floor or 0), out, IS_LOG=floor is not None)
    return out


def divergence(q: Operands, p: Operands, is_kl: bool) -> tuple[Tensor, Tensor]:
    result = q.logits.new_empty(q.logits.shape[0], dtype=torch.float32)
    stats = result.new_empty((len(result), len(q.nvec), 6))
    _launch(dense.divergence, len(result), q, *_addresses(p), result, stats, IS_KL=is_kl)
    return result, stats


def divergence_backward(
    q: Operands, p: Operands, is_kl: bool, stats: Tensor, d_result: Tensor, of_p: bool
) -> Tensor:
    grad = (p if of_p else q).logits.new_empty(q.logits.shape)
    saved = *_addresses(p), stats, d_result
    _launch(dense.divergence_backward, len(grad), q, *saved, grad, IS_KL=is_kl, OF_P=of_p)
    return grad
