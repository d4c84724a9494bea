"""Hands tensors to the loops, which take addresses and strides."""

import ctypes
import functools
import itertools
import mmap
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import pointers
from ..bits import Bits
from ..operands import Operands

CPU = torch.device("cpu")
# Their types pick the loops: for the dtype of the logits, and for a packed or a plain mask.
ELEMENT = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}
_BIT: Any = np.int64(0)
_BYTE: Any = np.uint8(0)
_HUGE_PAGE = 1 << 21
_LIBC = ctypes.CDLL(None) if hasattr(mmap, "MADV_HUGEPAGE") else None


class Addresses:
    """The arguments that all loops share, checked. It keeps alive the memory that they point to."""

    __slots__ = ("actions", "heads", "inputs", "owners")

    def __init__(self, given: Operands, like: Operands | None = None, action: Tensor | None = None) -> None:
        logits, mask = pointers.operands(given, ELEMENT, CPU, like)
        bounds, heads = _bounds(given.nvec), len(given.nvec)
        self.inputs = row_inputs(logits, mask, given.repeat)
        self.heads = ctypes.addressof(bounds), heads
        self.actions: tuple[int, ...] = 0, 0, 0
        if action is not None:
            action = pointers.readable("action", action, pointers.INT64, (logits.shape[0], heads), CPU, 2)
            self.actions = action.data_ptr(), *action.stride()
        self.owners = logits, mask, bounds, action


def row_inputs(logits: Tensor | None, mask: Tensor | Bits, repeat: int = 1) -> tuple[Any, ...]:
    """What `load.row_of` takes, from readable tensors. A loop that reads only the mask needs no logits."""
    if isinstance(mask, Bits):
        flags, stride, slot = mask.data.data_ptr(), mask.pitch, _BIT
    else:
        flags, stride, slot = mask.data_ptr(), mask.stride()[0], _BYTE
    if logits is None:
        return ELEMENT[torch.float32], 0, 0, flags, stride, mask.shape[0], repeat, slot
    like = ELEMENT[logits.dtype]
    return like, logits.data_ptr(), logits.stride()[0], flags, stride, mask.shape[0], repeat, slot


def addresses(*tensors: Tensor | None) -> tuple[int, ...]:
    """A loop takes 0 for a tensor that is absent."""
    return tuple([0 if x is None else x.data_ptr() for x in tensors])


@functools.lru_cache(256)
def _bounds(nvec: tuple[int, ...]) -> Any:
    return (ctypes.c_int64 * (len(nvec) + 1))(0, *itertools.accumulate(nvec))


class _Scratch(threading.local):
    floats = address = 0
    owner: Tensor | None = None


_scratch = _Scratch()


def with_scratch(first: int, last: int, loop: Any, floats: int, *arguments: Any) -> None:
    """Run `loop`, whose last argument is the address of room for so many floats. Each thread has its own."""
    if floats > _scratch.floats:
        _scratch.owner = torch.zeros(floats, dtype=torch.float32, device="cpu")
        _scratch.floats, _scratch.address = floats, _scratch.owner.data_ptr()
    loop(first, last, *arguments, _scratch.address)


def table(like: Tensor, rows: int, n: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An empty result. Faulting a large one in 4 KiB at a time takes longer than computing it."""
    tensor = like.new_empty(rows, n, dtype=dtype)
    if tensor.nbytes >= 2 * _HUGE_PAGE and _LIBC is not None:  # NumPy does this too
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        _LIBC.madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor
