"""How the Triton kernels read their operands, and the reduction that they share.

A tile is `[ROWS * HEADS, COLS]`, where `ROWS` or `HEADS` is 1. So a number for each row and one for each head
broadcast to one for each line of the tile. A head is summed up by the three numbers of `cpu/load.py`, but the
softmax is online: one pass over the logits. `bounds` holds the offsets of the heads, and is not read for a
single head.

No kernel gives the compiler a hint, since a false one would be a memory fault that the interpreter cannot
show. Triton checks the addresses itself, and `aligned` makes the offsets multiples by arithmetic.
"""

# mypy: disable-error-code="no-untyped-def"

import inspect

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)
LN_2 = tl.constexpr(0.6931471805599453)
_LOG2_E = tl.constexpr(1.4426950408889634)
_FLOOR = tl.constexpr(-200.0)  # 2 to this power is 0 in float32
_TABLES = ("logits", "mask", "p", "p_mask", "out", "out_mask")


class Kernel:
    """A kernel with one variant for each tile and dtype, and a second for aligned tables.

    Triton would compile another for each integer that is 1 or a multiple of 16, and for each pointer that is
    aligned, as only some minibatches of one buffer are.
    """

    def __init__(self, function):
        names = [name for name in inspect.signature(function).parameters if not name.isupper()]
        self.unaligned = triton.jit(function, do_not_specialize=names)
        self.aligned = triton.jit(function, do_not_specialize=[x for x in names if x not in _TABLES])


@triton.jit
def aligned(offset, ALIGN: tl.constexpr):
    """`offset`, which is a multiple of `ALIGN`, in a form that shows the compiler so."""
    return offset // ALIGN * ALIGN


@triton.jit
def block(size, ROWS: tl.constexpr):
    """Return this program's rows `[ROWS]` and which of them exist. The others stand in for the last row."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(row, size - 1), row < size


@triton.jit
def mask_row(row, rows, masks, repeat):
    if (masks != rows) | (repeat != 1):  # dividing is slow, above all in int64
        row = (row.to(rows.dtype) // repeat % masks).to(tl.int64)
    return row


@triton.jit
def row_of(row, rows, logits, logits_stride, mask, mask_stride, masks, repeat, ALIGN: tl.constexpr):
    """Point at the logits and the mask of each row. For a mask in words, the address counts bits."""
    if mask.dtype.element_ty == tl.int32:
        mask = mask.to(tl.int64) * 8
    legal = mask + mask_row(row, rows, masks, repeat) * aligned(mask_stride, ALIGN)
    return logits + row * aligned(logits_stride, ALIGN), legal


@triton.jit
def heads_at(first, bounds, heads, n, HEADS: tl.constexpr, ALIGN: tl.constexpr):
    """Return the heads `[HEADS]` from `first` on, their starts, and their widths: 0 past the end."""
    head = first + tl.arange(0, HEADS)
    is_listed = head < tl.where(heads > 1, heads, 0)
    start = tl.load(bounds + head, mask=is_listed, other=0)
    width = tl.where(head < heads, tl.load(bounds + head + 1, mask=is_listed, other=n) - start, 0)
    return head, aligned(start, ALIGN), aligned(width, ALIGN)


@triton.jit
def over_heads(value, HEADS: tl.constexpr):
    """From one number for each line of a tile to their sum for each row."""
    if HEADS > 1:
        value = tl.sum(value, 0, keep_dims=True)
    return value


@triton.jit
def columns(first, COLS: tl.constexpr):
    return first + tl.arange(0, COLS)[None, :]


@triton.jit
def load_flags(legal, inside):
    if legal.dtype.is_ptr():
        flags = tl.load(legal, mask=inside, other=0)
    else:
        byte = tl.load((legal >> 3).to(tl.pointer_type(tl.uint8)), mask=inside, other=0)
        flags = (byte.to(tl.int32) >> (legal.to(tl.int32) & 7)) & 1
    return flags


@triton.jit
def load_legal(x, legal, inside):
    """Read logits as float32, with `-inf` in masked slots and outside."""
    value = tl.load(x, mask=inside).to(tl.float32)
    return tl.where(load_flags(legal, inside) != 0, value, float("-inf"))


@triton.jit
def load_tile(x, legal, col, width):
    return load_legal(x[:, None] + col, legal[:, None] + col, col < width[:, None])


@triton.jit
def store_tile(out, col, width, exists, value):
    inside = exists[:, None] & (col < width[:, None])
    tl.store(out[:, None] + col, value.to(out.dtype.element_ty), mask=inside)


@triton.jit
def floored_exp(shifted):
    """Return `exp(shifted)`, and `shifted / LN_2` with a floor so that their product is 0 in a dead slot."""
    power = tl.maximum(shifted * _LOG2_E, _FLOOR, propagate_nan=tl.PropagateNan.ALL)
    return tl.exp2(power), power


@triton.jit
def normalise(x, legal, width, COLS: tl.constexpr):
    """Return each head's `top`, `total` and `total * mean`."""
    top = tl.full(x.shape, LOWEST, tl.float32)  # finite, or a fully masked first tile would give inf - inf
    total = tl.zeros(x.shape, tl.float32)
    moment = tl.zeros(x.shape, tl.float32)
    for first in range(0, tl.max(width, 0), COLS):
        tile = load_tile(x, legal, columns(first, COLS), width)
        new_top = tl.maximum(top, tl.max(tile, 1))
        scale, drop = floored_exp(top - new_top)
        weight, power = floored_exp(tile - new_top[:, None])
        moment = scale * (moment + drop * total) + tl.sum(weight * power, 1)
        total = scale * total + tl.sum(weight, 1)
        top = new_top
    return top, total, moment * LN_2
