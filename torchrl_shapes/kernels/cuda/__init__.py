"""The CUDA back end: allocates the results and launches the Triton kernels, with no host sync.

The functions take and return what those of `cpu` do.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import pointers
from ..bits import Bits, as_tensor, in_words
from ..operands import Operands
from ..pointers import FLOAT32, FLOAT64, readable
from . import copying, dense, draw, score, tiles
from .load import Kernel
from .losses import clipped_objective, normalized_advantage, scan, value_loss
from .tiles import variants

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SPAN = 1024  # slots for each program of an elementwise kernel


@functools.cache  # never evicted: a captured CUDA graph reads it again on each replay
def _host_bounds(nvec: tuple[int, ...], pinned: bool) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(nvec)], dtype=torch.int32, device="cpu", pin_memory=pinned)


def _copied_bounds(nvec: tuple[int, ...], device: torch.device) -> Tensor:
    return _host_bounds(nvec, device.type == "cuda").to(device, non_blocking=True)


_kept_bounds = functools.lru_cache(256)(_copied_bounds)


def _bounds(nvec: tuple[int, ...], logits: Tensor) -> Tensor:
    """The offsets of the heads, on the device.

    They are kept only for the default stream. Another may not wait for the copy, or may belong to a CUDA
    graph, whose memory must not be held.
    """
    device = logits.device
    if len(nvec) == 1:
        return logits.new_empty(2, dtype=torch.int32)
    if logits.is_cuda and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        return _copied_bounds(nvec, device)
    return _kept_bounds(nvec, device)


def _addresses(given: Operands, like: Operands | None = None) -> tuple[Any, ...]:
    """The arguments of `load.row_of`, checked."""
    logits, table = pointers.operands(given, _FLOATS, (like or given).logits.device, like)
    mask = as_tensor(table)
    mask, stride = (mask, 32 * mask.shape[1]) if in_words(table) else (mask.view(torch.uint8), mask.stride(0))
    return logits, logits.stride(0), mask, stride, mask.shape[0], given.repeat


def _launch(
    kernel: Kernel, size: int, given: Operands, *rest: Any, tables: Sequence[Tensor] = (), **variant: bool
) -> None:
    """Run `kernel` over `size` rows. `tables` are those `[*, n]` among the `rest` of its arguments."""
    if size == 0:
        return
    addresses, count, heads = _addresses(given), len(given.nvec), tiles.plan(given.nvec)
    logits, tile = addresses[0], heads.tile
    align = tiles.alignment(heads, [logits, addresses[2], *tables])
    is_split = kernel in (score.backward, dense.divergence_backward)  # these sum nothing
    run = (kernel.aligned if align > 1 else kernel.unaligned)[tiles.grid(heads, count, size, is_split)]
    shape = {"ROWS": tile.rows, "HEADS": tile.heads, "COLS": tile.cols, "ALIGN": align}
    shared = *addresses, _bounds(given.nvec, logits), count, *logits.shape
    with torch.cuda.device_of(logits):
        run(*shared, *rest, **variant, **shape, num_warps=tile.warps, enable_fp_fusion=True)


def _optional(
    name: str, tensor: Tensor | None, dtype: torch.dtype, width: int, logits: Tensor
) -> tuple[int, Tensor]:
    """Return how many rows have an entry of `tensor [rows, width]`, and something to point at."""
    if tensor is None:
        return 0, logits.new_empty(1, dtype=dtype)
    return logits.shape[0], readable(name, tensor, (dtype,), (logits.shape[0], width), logits.device)


def forward(given: Operands, action: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    logits, rows = given.logits, given.logits.shape[0]
    log_prob, entropy = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    stats = logits.new_empty((rows, len(given.nvec), 3), dtype=torch.float32)
    actions = _optional("action", action, torch.int64, len(given.nvec), logits)
    _launch(score.forward, rows, given, *actions, log_prob, entropy, stats)
    return log_prob, entropy, stats


def backward(
    given: Operands, action: Tensor | None, stats: Tensor, d_log_prob: Tensor, d_entropy: Tensor
) -> Tensor:
    logits = given.logits
    grad = logits.new_empty(logits.shape)
    rows, heads, device = logits.shape[0], len(given.nvec), logits.device
    stats = readable("statistics", stats, FLOAT32, (rows, heads, 3), device)
    d_log_prob = readable("gradient of the log-prob", d_log_prob, FLOAT32, (rows,), device, 1)
    d_entropy = readable("gradient of the entropy", d_entropy, FLOAT32, (rows,), device, 1)
    saved = *_optional("action", action, torch.int64, heads, logits), stats
    upstream = d_log_prob, d_log_prob.stride(0), d_entropy, d_entropy.stride(0)
    _launch(score.backward, len(grad), given, *saved, *upstream, grad, tables=[grad])
    return grad


def sample(given: Operands, noise: Tensor) -> tuple[Tensor, Tensor]:
    noise = readable("noise", noise, FLOAT64, (*noise.shape[:-1], len(given.nvec)), given.logits.device)
    action = torch.empty_like(noise, dtype=torch.int64)
    log_prob = noise.new_empty(noise.shape[:-1], dtype=torch.float32)
    draws, heads = log_prob.numel(), tiles.plan(given.nvec)
    fits = heads.widest <= heads.tile.cols
    _launch(draw.sample, draws, given, draws, noise, action, log_prob, ONE_TILE=fits)
    return action, log_prob


def prepare(given: Operands, temperature: Tensor | float | None) -> tuple[Tensor, Tensor, Tensor | Bits]:
    logits, mask, is_kept = given.logits, as_tensor(given.mask), in_words(given.mask)
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    out_mask = mask.new_empty((1, 16) if is_kept else mask.shape, dtype=torch.uint8)
    scale = logits.new_empty((len(out), 1), dtype=torch.float32)
    if isinstance(temperature, Tensor):
        temperature = readable("temperature", temperature, FLOAT32, (len(out), 1), logits.device, 2)
        heat = len(out), temperature, temperature.stride(0), 1.0
    else:
        heat = 0, scale, 0, 1.0 if temperature is None else temperature
    steps = int(mask.dtype != torch.bool and not is_kept), int(temperature is not None)
    rest = *steps, *heat, out, out_mask, scale
    given = given if is_kept else given._replace(mask=mask.view(torch.bool))
    _launch(copying.prepare, len(out), given, *rest, tables=[out, out_mask])
    return out, scale, given.mask if is_kept else out_mask.view(torch.bool)


def prepare_backward(grad: Tensor, scale: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    rows = len(scale)
    grad = readable("gradient of the logits", grad, FLOAT32, (rows, n), grad.device)
    scale = readable("temperature", scale, FLOAT32, (rows, 1), grad.device)
    out = torch.empty_like(grad, dtype=dtype)
    if size := out.numel():
        run = copying.prepare_backward.unaligned[(-(-size // _SPAN),)]
        with torch.cuda.device_of(grad):
            run(grad, scale, out, size, n, SPAN=_SPAN, enable_fp_fusion=True)
    return out


def softmax(given: Operands, floor: float | None) -> Tensor:
    out = given.logits.new_empty(given.logits.shape, dtype=torch.float32)
    _launch(dense.softmax, len(out), given, float(floor or 0), out, tables=[out], IS_LOG=floor is not None)
    return out


def divergence(q: Operands, p: Operands, is_kl: bool) -> tuple[Tensor, Tensor]:
    result = q.logits.new_empty(q.logits.shape[0], dtype=torch.float32)
    stats, other = result.new_empty((len(result), len(q.nvec), 6)), _addresses(p, q)
    _launch(dense.divergence, len(result), q, *other, result, stats, tables=[other[0], other[2]], IS_KL=is_kl)
    return result, stats


def divergence_backward(
    q: Operands, p: Operands, is_kl: bool, stats: Tensor, d_result: Tensor, of_p: bool
) -> Tensor:
    grad, other = (p if of_p else q).logits.new_empty(q.logits.shape), _addresses(p, q)
    stats = readable("statistics", stats, FLOAT32, (len(grad), len(q.nvec), 6), q.logits.device)
    d_result = readable("gradient of the result", d_result, FLOAT32, (len(grad),), q.logits.device)
    rest, tables = (*other, stats, d_result, grad), [other[0], other[2], grad]
    _launch(dense.divergence_backward, len(grad), q, *rest, tables=tables, IS_KL=is_kl, OF_P=of_p)
    return grad
