"""The kernels of `prepare`. One launch copies the mask, checks its values, and applies the temperature.

The first `heated` rows have `temperatures`, and the others have `temperature`.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from . import load
from .load import Kernel, aligned, block, columns, heads_at, load_flags, load_tile, row_of, store_tile

_TINY = tl.constexpr(1.1754943508222875e-38)


@triton.jit
def _flags(legal, col, width):
    return load_flags(legal[:, None] + col, col < width[:, None]).to(tl.int32)


@triton.jit
def _largest_flag(legal, width, COLS: tl.constexpr):
    largest = tl.zeros(legal.shape, tl.int32)
    for first in range(0, tl.max(width, 0), COLS):
        largest = tl.maximum(largest, tl.max(_flags(legal, columns(first, COLS), width), 1))
    return largest


@Kernel
def prepare(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    checks, shifts, heated, temperatures, temperature_stride, temperature,
    out, out_mask, scales,
    ROWS: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, rows, logits, logits_stride, mask, mask_stride, masks, repeat, ALIGN)
    odd_heads = tl.zeros([ROWS * HEADS], tl.int32)
    for first_head in range(0, heads * checks, HEADS):
        _head, start, width = heads_at(first_head, bounds, heads, n, HEADS, ALIGN)
        odd_heads += _largest_flag(legal + start, width, COLS) > 1
    is_odd = load.over_heads(odd_heads, HEADS) > 0

    heat = tl.load(temperatures + row * temperature_stride, mask=row < heated, other=temperature)
    is_greedy = heat == 0
    # `/` is approximate, and would not give the CPU's digits.
    scale = tl.where(heat > 0, tl.div_rn(tl.full([ROWS], 1, tl.float32), tl.maximum(heat, _TINY)), 0.0)
    factor = tl.where(heat >= 0, scale, float("nan"))
    tl.store(scales + row, tl.where(is_odd, 0.0, scale), mask=exists)

    own_mask = load.mask_row(row, rows, masks, repeat)
    copies_mask = exists & (row == own_mask * repeat)  # the first of the rows that share it
    for first_head in range(0, heads, HEADS):
        _head, start, width = heads_at(first_head, bounds, heads, n, HEADS, ALIGN)
        widest = tl.max(width, 0)
        top = tl.full([ROWS * HEADS], load.LOWEST, tl.float32)
        for first in range(0, widest * shifts, COLS):
            tile = load_tile(x + start, legal + start, columns(first, COLS), width)
            top = tl.maximum(top, tl.max(tl.where(tile == tile, tile, float("inf")), 1))
        top = tl.where(shifts != 0, tl.where(top == float("inf"), float("nan"), top), 0.0)
        is_opened = tl.zeros([ROWS * HEADS], tl.int1)
        if tl.max(is_odd.to(tl.int32), 0) != 0:  # an empty head would hide the NaN
            is_opened = is_odd & (_largest_flag(legal + start, width, COLS) == 0)
        best = tl.zeros([ROWS * HEADS], tl.int32) + width
        for first in range(0, widest, COLS):
            col = columns(first, COLS)
            tile = load_tile(x + start, legal + start, col, width)
            shifted = tile - top[:, None]
            best = tl.minimum(best, tl.min(tl.where(shifted == 0, col, width[:, None]), 1))
            is_passed_over = (is_greedy & (top == top))[:, None] & (col != best[:, None])
            is_dead = (tile == float("-inf")) | (shifted == float("-inf")) | is_passed_over
            value = tl.where(is_dead, float("-inf"), shifted * factor[:, None])
            value = tl.where(is_odd[:, None], float("nan"), value)
            store_tile(out + row * aligned(n, ALIGN) + start, col, width, exists, value)
            if legal.dtype.is_ptr():  # words are a private copy already
                flags = (_flags(legal + start, col, width) != 0) | is_opened[:, None]
                store_tile(out_mask + own_mask * aligned(n, ALIGN) + start, col, width, copies_mask, flags)


@Kernel
def prepare_backward(logits, scales, out, size, n, SPAN: tl.constexpr):
    """`logits` is the gradient of the prepared ones, with `size` slots in rows of `n`."""
    first = tl.program_id(0).to(tl.int64) * SPAN
    step = tl.arange(0, SPAN)
    inside = first + step < size
    row = first // n + ((first % n).to(tl.int32) + step) // n  # dividing in int64 is slow
    scale = tl.load(scales + row, mask=inside)
    grad = tl.where(scale == 0, 0.0, tl.load(logits + first + step, mask=inside) * scale)
    tl.store(out + first + step, grad.to(out.dtype.element_ty), mask=inside)
