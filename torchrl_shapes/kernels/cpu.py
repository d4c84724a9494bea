"""The CPU back end: lays tensors out for the Numba loops."""

import ctypes
import functools
import itertools
import mmap
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from . import cpu_loops
from .bits import Bits
from .simd import LANES
from .threads import share

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and the loops cannot run uncompiled")

_ELEMENT = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}
_BIT: Any = np.int64(0)
_BYTE: Any = np.uint8(0)  # their types pick the loops for a packed or a plain mask
_NARROW = 96  # the widest head for which transposing pays
_HUGE_PAGE = 1 << 21


def _use_huge_pages(tensor: Tensor) -> None:
    """Faulting in a fresh gradient 4 KiB at a time takes longer than computing it. NumPy does this too."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)


@functools.lru_cache(256)
def _bounds(nvec: tuple[int, ...]) -> Any:
    return (ctypes.c_int64 * (len(nvec) + 1))(0, *itertools.accumulate(nvec))


class _Rows:
    """The arguments that all loops share. It keeps alive the memory that they point to."""

    def __init__(
        self, logits: Tensor, mask: Tensor | Bits, action: Tensor | None, repeat: int, nvec: tuple[int, ...]
    ):
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        if isinstance(mask, Bits):
            flags, stride, slot = mask.data, mask.shape[1], _BIT
        else:
            flags = mask if mask.stride(1) == 1 else mask.contiguous()
            stride, slot = flags.stride(0), _BYTE
        bounds, like = _bounds(nvec), _ELEMENT[logits.dtype]
        self.owners = logits, flags, action, bounds
        self.inputs = (
            like,
            logits.data_ptr(),
            logits.stride(0),
            flags.data_ptr(),
            stride,
            mask.shape[0],
            repeat,
            slot,
        )
        self.heads = ctypes.addressof(bounds), len(nvec)
        self.actions = (0, 0, 0) if action is None else (action.data_ptr(), *action.stride())
        self.narrow = max(nvec) <= _NARROW

    def scratch(self) -> Tensor:
        """Room for one thread: 16 padded rows for narrow heads, else a row of weights and its CDFs."""
        logits = self.owners[0]
        n = logits.shape[1]
        return logits.new_empty(
            LANES * (n + LANES) if self.narrow else n + n // 8 + 5 * LANES, dtype=torch.float32
        )


def forward(
    logits: Tensor, mask: Tensor | Bits, action: Tensor | None, repeat: int, nvec: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-prob `[rows]`, the entropy `[rows]`, and `[rows, heads, 3]` for `backward`."""
    given, rows = _Rows(logits, mask, action, repeat, nvec), logits.shape[0]
    log_prob = logits.new_empty(rows, dtype=torch.float32)
    entropy, stats = torch.empty_like(log_prob), log_prob.new_empty(rows, len(nvec), 3)

    def run(first: int, last: int) -> None:
        outputs = log_prob.data_ptr(), entropy.data_ptr(), stats.data_ptr()
        scratch = given.scratch() if given.narrow else None
        address = 0 if scratch is None else scratch.data_ptr()
        cpu_loops.forward(first, last, given.inputs, given.heads, given.actions, outputs, address)

    share(logits, run)
    return log_prob, entropy, stats


def backward(
    logits: Tensor,
    mask: Tensor | Bits,
    action: Tensor | None,
    repeat: int,
    nvec: tuple[int, ...],
    stats: Tensor,
    d_log_prob: Tensor,
    d_entropy: Tensor,
) -> Tensor:
    """Return the gradient `[rows, n]`, given those of the results, `[rows]` each."""
    given = _Rows(logits, mask, action, repeat, nvec)
    grad = logits.new_empty(*logits.shape)
    _use_huge_pages(grad)

    def run(first: int, last: int) -> None:
        saved = (
            stats.data_ptr(),
            d_log_prob.data_ptr(),
            d_log_prob.stride(0),
            d_entropy.data_ptr(),
            d_entropy.stride(0),
        )
        cpu_loops.backward(first, last, given.inputs, given.heads, given.actions, saved, grad.data_ptr())

    share(logits, run)
    return grad


def sample(
    logits: Tensor, mask: Tensor | Bits, repeat: int, nvec: tuple[int, ...], noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Turn uniform `noise [draws, rows, heads]` into actions of that shape and log-probs `[draws, rows]`."""
    given, (draws, rows, _) = _Rows(logits, mask, None, repeat, nvec), noise.shape
    action = torch.empty_like(noise, dtype=torch.int64)
    log_prob = noise.new_empty(draws, rows, dtype=torch.float32)

    def run(first: int, last: int) -> None:
        loop, scratch = cpu_loops.sample_narrow if given.narrow else cpu_loops.sample_wide, given.scratch()
        uniforms, outputs = (noise.data_ptr(), draws, rows), (action.data_ptr(), log_prob.data_ptr())
        loop(first, last, given.inputs, given.heads, uniforms, outputs, scratch.data_ptr())

    share(logits, run)
    return action, log_prob
