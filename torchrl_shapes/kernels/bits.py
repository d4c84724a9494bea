"""A mask packed to one bit a slot: a private copy that is cheap to keep, and that the kernels read."""

from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._private import are_plain

_WORTH_PACKING = 1 << 18  # slots; below this, a plain copy is faster to make and to read
_SPARE_BYTES = 3  # the loops read four bytes at a time


class Bits:
    """A bool mask of `shape`. Slot `j` of row `r` is bit `r * pitch + j` of the flat `data`, lowest first.

    Bytes come from `pack`, on the CPU, and leave no gap between rows. Int32 words come from `from_words`, on
    any device, and start each row at a word.
    """

    __slots__ = ("data", "shape")

    def __init__(self, data: Tensor, shape: tuple[int, ...]) -> None:
        self.data, self.shape = data, shape

    @property
    def pitch(self) -> int:
        return 32 * word_count(self.shape[-1]) if in_words(self) else self.shape[-1]


def word_count(n: int) -> int:
    return (n + 31) // 32


def in_words(mask: Tensor | Bits) -> bool:
    return isinstance(mask, Bits) and mask.data.dtype == torch.int32


def from_words(words: Tensor, n: int) -> Bits:
    """A private copy of int32 `words [*M, word_count(n)]`, with their spare bits cleared."""
    counts = (n - 32 * torch.arange(word_count(n), device=words.device)).clamp_max(32)
    data = torch.nn.functional.pad((words & (2**counts - 1).int()).flatten(), (0, 1))
    return Bits(data, (*words.shape[:-1], n))


def as_tensor(mask: Tensor | Bits) -> Tensor:
    """Bool `[*M, n]`, or the words that the mask came from. `from_tensor` undoes it."""
    if isinstance(mask, Bits) and in_words(mask):
        return mask.data[:-1].view(*mask.shape[:-1], word_count(mask.shape[-1]))
    return unpack(mask)


def from_tensor(mask: Tensor, n: int) -> Tensor | Bits:
    return from_words(mask, n) if mask.dtype == torch.int32 else mask


def pack(mask: Tensor) -> Bits:
    # Not `numpy()`, which would leave the caller's storage unable to be resized.
    packed = np.packbits(np.from_dlpack(mask).view(np.bool_), bitorder="little")
    packed.resize(len(packed) + _SPARE_BYTES, refcheck=False)
    return Bits(torch.from_numpy(packed), mask.shape)


def unpack(mask: Tensor | Bits) -> Tensor:
    if not isinstance(mask, Bits):
        return mask
    data, pitch = mask.data, mask.pitch
    count = prod(mask.shape[:-1]) * pitch
    if is_compiling() or not data.is_cpu or not are_plain(data):
        places = (2 ** torch.arange(8 * data.element_size(), device=data.device)).to(data.dtype)
        flags = ((data.unsqueeze(-1) & places) != 0).flatten()[:count]
    else:
        flags = torch.from_numpy(np.unpackbits(data.numpy().view(np.uint8), None, count, "little").view(bool))
    return flags.reshape(*mask.shape[:-1], pitch)[..., : mask.shape[-1]]


def private_copy(mask: Tensor | Bits) -> Tensor | Bits:
    """A copy of `mask` that no later write can reach. Packed or not, it gives the same results."""
    if isinstance(mask, Bits):
        return mask
    if mask.is_cpu and not is_compiling() and mask.numel() >= _WORTH_PACKING and are_plain(mask):
        return pack(mask)
    return mask.clone()


def as_table(mask: Tensor | Bits) -> Tensor | Bits:
    """From `[*M, n]` to `[m, n]`."""
    if len(mask.shape) == 2:
        return mask
    shape = prod(mask.shape[:-1]), mask.shape[-1]
    return Bits(mask.data, shape) if isinstance(mask, Bits) else mask.reshape(shape)
