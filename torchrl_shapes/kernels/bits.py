"""A mask packed to one bit a slot: a private copy that is cheap to keep, and that the CPU loops read."""

from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._private import are_plain

_WORTH_PACKING = 1 << 18  # slots; below this, a plain copy is faster to make and to read
_SPARE_BYTES = 3  # the loops read four bytes at a time


class Bits:
    """A bool mask of `shape` on the CPU. Slot `i`, in row-major order, is bit `i % 8` of `data[i // 8]`."""

    __slots__ = ("data", "shape")

    def __init__(self, data: Tensor, shape: tuple[int, ...]) -> None:
        self.data, self.shape = data, shape


def pack(mask: Tensor) -> Bits:
    # Not `numpy()`, which would leave the caller's storage unable to be resized.
    packed = np.packbits(np.from_dlpack(mask).view(np.bool_), bitorder="little")
    packed.resize(len(packed) + _SPARE_BYTES, refcheck=False)
    return Bits(torch.from_numpy(packed), mask.shape)


def unpack(mask: Tensor | Bits) -> Tensor:
    if not isinstance(mask, Bits):
        return mask
    data, count = mask.data, prod(mask.shape)
    if is_compiling() or not are_plain(data):
        bits = data.unsqueeze(-1) >> torch.arange(8, dtype=data.dtype, device=data.device) & 1
        return bits.flatten()[:count].bool().reshape(mask.shape)
    flags = np.unpackbits(data.numpy(), count=count, bitorder="little")
    return torch.from_numpy(flags.view(bool).reshape(mask.shape))


def private_copy(mask: Tensor) -> Tensor | Bits:
    """A copy of bool `mask` that no later write can reach. Packed or not, it gives the same results."""
    if mask.is_cpu and not is_compiling() and mask.numel() >= _WORTH_PACKING and are_plain(mask):
        return pack(mask)
    return mask.clone()


def as_table(mask: Tensor | Bits) -> Tensor | Bits:
    """From `[*M, n]` to `[m, n]`."""
    if len(mask.shape) == 2:
        return mask
    shape = prod(mask.shape[:-1]), mask.shape[-1]
    return Bits(mask.data, shape) if isinstance(mask, Bits) else mask.reshape(shape)
