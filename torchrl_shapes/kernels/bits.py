"""A mask packed to one bit a slot: a private copy that is cheap to keep, and what the CPU loops read."""

from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._upstream import are_plain

_SPARE_BYTES = 3  # the loops read four bytes at a time


@dataclass(frozen=True, slots=True)
class Bits:
    """A bool mask of `shape` on the CPU. Slot `i`, in row-major order, is bit `i % 8` of `data[i // 8]`."""

    data: Tensor
    shape: tuple[int, ...]


def pack(mask: Tensor | Bits) -> Bits:
    if isinstance(mask, Bits):
        return mask
    packed = np.packbits(mask.numpy(), bitorder="little")
    data = mask.new_empty(len(packed) + _SPARE_BYTES, dtype=torch.uint8)
    data.numpy()[:-_SPARE_BYTES] = packed
    return Bits(data, mask.shape)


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
    """A copy of bool `mask` that no later write can reach, packed where the CPU loops could read it."""
    return pack(mask) if mask.is_cpu and not is_compiling() and are_plain(mask) else mask.clone()


def as_table(mask: Tensor | Bits) -> Tensor | Bits:
    """From `[*M, n]` to `[m, n]`."""
    if len(mask.shape) == 2:
        return mask
    shape = prod(mask.shape[:-1]), mask.shape[-1]
    return Bits(mask.data, shape) if isinstance(mask, Bits) else mask.reshape(shape)
