"""The one check between a tensor and a kernel that follows its raw pointer, on any device.

A back end passes each tensor that it did not allocate itself through here, in the backward pass as in the
forward one. Between the two, a conversion of the module, a hook on saved tensors or offloading may have
changed the tensor's dtype, shape, strides or storage, and autograd notices none of that.
"""

from collections.abc import Collection
from operator import mul
from typing import Any

import torch
from torch import Tensor

from .._private import are_plain
from ..errors import ShapeError
from ..shapes import Shape
from .bits import _SPARE_BYTES, Bits, in_words, word_count
from .operands import Operands

Dtypes = Collection[torch.dtype]
BOOL, PACKED, INT64 = (torch.bool,), (torch.uint8, torch.int32), (torch.int64,)
FLOAT32, FLOAT64 = (torch.float32,), (torch.float64,)
_KEEP = (
    "Convert or replace a tensor only after the backward pass, and make hooks on saved tensors give back "
    "the dtype, shape and device that they got."
)


def readable(
    name: str, tensor: Tensor, dtypes: Dtypes, shape: Shape, device: torch.device, strided: int = 0
) -> Tensor:
    """Return `tensor`, or a copy with strides that the kernel can follow. Hold it while the kernel runs.

    The kernel is told the strides of the first `strided` axes, and takes the others to be contiguous.
    """
    if tensor.dtype not in dtypes or tensor.shape != shape or tensor.device != device:
        wanted = f"{list(shape)} {' or '.join(map(str, dtypes))} on {device}"
        raise ShapeError(f"{_describe(name, tensor)}, but the kernel needs {wanted}.", fix=_KEEP, entry=name)
    if type(tensor) is not Tensor and not are_plain(tensor):
        found = f"{name} is a {type(tensor).__name__}, whose memory a kernel cannot read."
        raise ShapeError(found, fix="Make hooks on saved tensors give back plain tensors.", entry=name)
    if tensor.is_contiguous():
        fits, span = True, tensor.nbytes
    else:  # so it is not empty
        steps = tensor.stride()
        fits = strided == len(steps) or (strided == len(steps) - 1 and steps[-1] == 1)
        span = (1 + sum(map(mul, shape, steps)) - sum(steps)) * tensor.itemsize
    if (offset := tensor.storage_offset()) and span:
        span += int(offset) * tensor.itemsize
    # Before any copy: PyTorch's own ops crash on a storage that is too small.
    if (held := tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0) < span:
        raise ShapeError(
            f"{_describe(name, tensor)} and spans {span} bytes, but its storage holds {held}.",
            fix="Restore an offloaded or freed tensor before it is used, in the backward pass too.",
            entry=name,
        )
    return tensor if fits and not tensor.is_neg() else tensor.resolve_neg().contiguous()


def operands(
    given: Operands, dtypes: Dtypes, device: torch.device, like: Operands | None = None
) -> tuple[Tensor, Tensor | Bits]:
    """The logits and the mask, `readable` with a stride for their rows.

    `like` is the other side of a divergence, whose rows and heads the kernel follows.
    """
    logits, mask, like = given.logits, given.mask, like or given
    size, mask_size, nvec = like.logits.shape, mask.shape, like.nvec
    rows, masks, n = size[0] if size else 0, mask_size[0] if mask_size else 0, sum(nvec)
    if min(nvec) <= 0 or (rows and (masks <= 0 or given.repeat <= 0)):
        raise ShapeError(
            f"mask {list(mask.shape)} is repeated {given.repeat} times, over heads of {list(nvec)} actions.",
            fix="Give each head an action, and each row a mask.",
            entry="mask",
        )
    logits = readable("logits", logits, dtypes, (rows, n), device, 1)
    if not isinstance(mask, Bits):
        return logits, readable("mask", mask, BOOL, (masks, n), device, 1)
    length = masks * word_count(n) + 1 if in_words(mask) else (masks * n + 7) // 8 + _SPARE_BYTES
    return logits, Bits(readable("mask", mask.data, PACKED, (length,), device), (masks, n))


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """`ctx.save_for_backward`, for `saved`. It copies inference tensors, which autograd refuses."""
    kept, ctx.layouts = [], []
    for x in tensors:
        kept.append(x.clone() if x is not None and x.is_inference() else x)
        ctx.layouts.append(None if x is None else (x.dtype, x.shape, x.device))
    ctx.save_for_backward(*kept)


def saved(ctx: Any, *names: str) -> tuple[Tensor, ...]:
    """`ctx.saved_tensors`, if they are laid out as they were saved.

    A kernel could read logits of another dtype, or fewer rows of a mask, but its gradient would be wrong.
    """
    tensors = ctx.saved_tensors
    for name, x, layout in zip(names, tensors, ctx.layouts, strict=True):
        if layout is None:
            continue
        if (x.dtype, x.shape, x.device) != layout:
            before = f"{list(layout[1])} {layout[0]} on {layout[2]}"
            raise ShapeError(
                f"{_describe(name, x)}, but was {before} in the forward pass.", fix=_KEEP, entry=name
            )
        if torch.is_grad_enabled() and are_plain(x):  # create_graph=True: no kernel will look at its storage
            readable(name, x, (x.dtype,), x.shape, x.device, x.ndim)
    return tensors


def _describe(name: str, tensor: Tensor) -> str:
    return f"{name} is {list(tensor.shape)} {tensor.dtype} on {tensor.device}"
