"""The one record that every kernel takes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .bits import Bits, unpack


class Operands(NamedTuple):
    """A batch of masked softmaxes. A slot is *live* if the mask allows it and its logit is not `-inf`."""

    logits: Tensor  # `[rows, n]`, of any float dtype
    mask: Tensor | Bits  # bool `[m, n]`, packed or not. Row `r` reads `mask[r // repeat % m]`
    repeat: int  # how many consecutive rows share a mask
    nvec: tuple[int, ...]  # the widths of the heads, which sum to `n`

    def row_masks(self) -> Tensor:
        """Bool `[rows, n]`."""
        mask, rows = unpack(self.mask), self.logits.shape[0]
        if mask.shape[0] == 1 or (mask.shape[0] == rows and self.repeat == 1):
            return mask.expand(rows, -1)
        return mask[torch.arange(rows, device=mask.device) // self.repeat % mask.shape[0]]

    def flat(self) -> tuple[Tensor, Tensor, list[int]]:
        """As arguments of a `torch.library` op, which takes no record. `unflat` undoes it."""
        mask = self.mask.data if isinstance(self.mask, Bits) else self.mask
        return self.logits, mask, [self.mask.shape[0], self.repeat, *self.nvec]


def unflat(logits: Tensor, mask: Tensor, sizes: Sequence[int]) -> Operands:
    masks, repeat, *nvec = sizes
    table = mask if mask.dtype == torch.bool else Bits(mask.contiguous(), (masks, logits.shape[1]))
    return Operands(logits, table, repeat, tuple(nvec))


def savable(tensor: Tensor) -> Tensor:
    """Autograd refuses to save a tensor that was collected under `inference_mode`."""
    is_refused = not is_compiling() and tensor.is_inference() and torch.is_grad_enabled()
    return tensor.clone() if is_refused else tensor
