"""The CPU back end: allocates the results, and shares the rows among threads that run the Numba loops."""

import functools

import numba
import torch
from torch import Tensor

from ..bits import Bits, private_copy
from ..operands import Operands
from ..pointers import FLOAT32, FLOAT64, readable
from ..threads import share
from . import dense, score, tempering
from .layer import legal_slots, linear, linear_backward
from .losses import clipped_objective, normalized_advantage, scan, value_loss
from .memory import CPU, ELEMENT, Addresses, table, with_scratch
from .simd import LANES

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and the loops cannot run uncompiled")

_NARROW = 96  # the widest head for which transposing pays


@functools.lru_cache(256)
def _room(nvec: tuple[int, ...]) -> tuple[bool, int]:
    """Whether the heads are narrow, and the scratch floats: for 16 padded rows, or for weights and CDFs."""
    n, is_narrow = sum(nvec), max(nvec) <= _NARROW
    return is_narrow, score.HEADER + (LANES * (n + LANES) if is_narrow else n + n // 8 + 5 * LANES)


def forward(given: Operands, action: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-prob `[rows]`, the entropy `[rows]`, and `[rows, heads, 3]` for `backward`."""
    at, (rows, n), (is_narrow, floats) = Addresses(given, None, action), given.logits.shape, _room(given.nvec)
    log_prob = given.logits.new_empty(rows, dtype=torch.float32)
    entropy, stats = torch.empty_like(log_prob), log_prob.new_empty(rows, len(given.nvec), 3)
    outputs = log_prob.data_ptr(), entropy.data_ptr(), stats.data_ptr()
    share(rows, n, with_scratch, score.forward, floats, at.inputs, at.heads, at.actions, outputs, is_narrow)
    return log_prob, entropy, stats


def backward(
    given: Operands, action: Tensor | None, stats: Tensor, d_log_prob: Tensor, d_entropy: Tensor
) -> Tensor:
    """Return the gradient `[rows, n]`, given those of the results, `[rows]` each."""
    at, (rows, n), heads = Addresses(given, None, action), given.logits.shape, len(given.nvec)
    stats = readable("statistics", stats, FLOAT32, (rows, heads, 3), CPU)
    d_log_prob = readable("gradient of the log-prob", d_log_prob, FLOAT32, (rows,), CPU, 1)
    d_entropy = readable("gradient of the entropy", d_entropy, FLOAT32, (rows,), CPU, 1)
    grad = table(given.logits, rows, n, given.logits.dtype)
    upstream = d_log_prob.data_ptr(), d_log_prob.stride(0), d_entropy.data_ptr(), d_entropy.stride(0)
    saved = stats.data_ptr(), *upstream
    share(rows, n, score.backward, at.inputs, at.heads, at.actions, saved, grad.data_ptr())
    return grad


def sample(given: Operands, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn uniform `noise [*shape, heads]` into actions of that shape, and log-probs `[*shape]`."""
    at, (rows, n), shape = Addresses(given), given.logits.shape, noise.shape[:-1]
    draws = shape.numel() // max(rows, 1)
    wanted = shape if shape.numel() == draws * rows else (draws, rows)
    noise = readable("noise", noise, FLOAT64, (*wanted, len(given.nvec)), CPU)
    action = torch.empty_like(noise, dtype=torch.int64)
    log_prob = torch.empty(shape, dtype=torch.float32, device=CPU)
    is_narrow, floats = _room(given.nvec)
    loop = score.sample_narrow if is_narrow else score.sample_wide
    uniforms, outputs = (noise.data_ptr(), draws, rows), (action.data_ptr(), log_prob.data_ptr())
    share(rows, n, with_scratch, loop, floats, at.inputs, at.heads, uniforms, outputs)
    return action, log_prob


def prepare(given: Operands, temperature: Tensor | float) -> tuple[Tensor, Tensor, Tensor | Bits]:
    """Return the two results of `reference.prepare`, and a private copy of the mask."""
    at, (rows, n) = Addresses(given), given.logits.shape
    out, scale = table(given.logits, rows, n), given.logits.new_empty(rows, 1, dtype=torch.float32)
    heat = temperature if isinstance(temperature, Tensor) else torch.full_like(scale, temperature)
    heat = readable("temperature", heat, FLOAT32, (rows, 1), CPU, 2)
    temperatures, outputs = (heat.data_ptr(), heat.stride(0)), (out.data_ptr(), scale.data_ptr())
    share(rows, n, tempering.prepare, at.inputs, at.heads, temperatures, outputs)
    return out, scale, private_copy(given.mask)


def prepare_backward(grad: Tensor, scale: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    """See `reference.prepare_backward`."""
    rows = len(scale)
    grad = readable("gradient of the logits", grad, FLOAT32, (rows, n), CPU, 1)
    scale, out = readable("temperature", scale, FLOAT32, (rows, 1), CPU), table(grad, rows, n, dtype)
    saved = grad.data_ptr(), grad.stride(0), scale.data_ptr()
    share(rows, n, tempering.backward, n, saved, (out.data_ptr(), ELEMENT[dtype]))
    return out


def softmax(given: Operands, floor: float | None) -> Tensor:
    """See `kernels.softmax`."""
    at, (rows, n) = Addresses(given), given.logits.shape
    out = table(given.logits, rows, n)
    share(rows, n, dense.softmax, at.inputs, at.heads, floor is not None, float(floor or 0), out.data_ptr())
    return out


def divergence(q: Operands, p: Operands, is_kl: bool) -> tuple[Tensor, Tensor]:
    """See `divergence_op`."""
    at_q, at_p, (rows, n) = Addresses(q), Addresses(p, q), q.logits.shape
    result = q.logits.new_empty(rows, dtype=torch.float32)
    stats = result.new_empty(rows, len(q.nvec), 6)
    outputs = result.data_ptr(), stats.data_ptr()
    share(rows, n, dense.divergence, (at_q.inputs, at_p.inputs), at_q.heads, is_kl, outputs)
    return result, stats


def divergence_backward(
    q: Operands, p: Operands, is_kl: bool, stats: Tensor, d_result: Tensor, of_p: bool
) -> Tensor:
    """See `divergence_backward_op`."""
    at_q, at_p, (rows, n) = Addresses(q), Addresses(p, q), q.logits.shape
    stats = readable("statistics", stats, FLOAT32, (rows, len(q.nvec), 6), CPU)
    d_result = readable("gradient of the result", d_result, FLOAT32, (rows,), CPU)
    grad = table(q.logits, rows, n, (p if of_p else q).logits.dtype)
    saved, output = (stats.data_ptr(), d_result.data_ptr(), of_p), (grad.data_ptr(), ELEMENT[grad.dtype])
    share(rows, n, dense.divergence_backward, (at_q.inputs, at_p.inputs), at_q.heads, is_kl, saved, output)
    return grad
