"""The kernels of `softmax` and `divergence`. They compute what `cpu/dense.py` does."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from . import load
from .load import Kernel, aligned, block, columns, floored_exp, heads_at, load_tile, row_of, store_tile


@triton.jit
def _normaliser(x, legal, width, COLS: tl.constexpr):
    """A head's `top` and `log(total)`. The latter is 0 if no slot is live."""
    top, total, _moment = load.normalise(x, legal, width, COLS)
    return top, tl.log(tl.where(total == 0, 1.0, total))


@triton.jit
def _probs(tile, top, log_total):
    weight, _power = floored_exp(tile - top[:, None])
    return tl.where(tile == float("-inf"), 0.0, weight * tl.exp(-log_total)[:, None])


@Kernel
def softmax(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    floor, out,
    IS_LOG: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, rows, logits, logits_stride, mask, mask_stride, masks, repeat, ALIGN)
    for first_head in range(0, heads, HEADS):
        _head, start, width = heads_at(first_head, bounds, heads, n, HEADS, ALIGN)
        top, log_total = _normaliser(x + start, legal + start, width, COLS)
        for first in range(0, tl.max(width, 0), COLS):
            col = columns(first, COLS)
            tile = load_tile(x + start, legal + start, col, width)
            if IS_LOG:
                value = tl.where(tile == float("-inf"), floor, tile - top[:, None] - log_total[:, None])
            else:
                value = _probs(tile, top, log_total)
            store_tile(out + row * aligned(n, ALIGN) + start, col, width, exists, value)


@triton.jit
def _slots(x, legal, y, y_legal, col, width, top, log_total, p_top, p_log_total, IS_KL: tl.constexpr):
    """For one tile: the logits of q, the weights, and `own - log q`, which is 0 where either is dead."""
    tile = load_tile(x, legal, col, width)
    gap = -(tile - top[:, None] - log_total[:, None])
    if IS_KL:
        own = load_tile(y, y_legal, col, width)
        weight = _probs(own, p_top, p_log_total)
        gap = tl.where(weight == 0, 0.0, gap + (own - p_top[:, None] - p_log_total[:, None]))
    else:
        weight = tl.load(y[:, None] + col, mask=col < width[:, None], other=0.0).to(tl.float32)
    return tile, weight, tl.where(tile == float("-inf"), 0.0, gap)


@Kernel
def divergence(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    p, p_stride, p_mask, p_mask_stride, p_masks, p_repeat, results, stats,
    IS_KL: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, rows, logits, logits_stride, mask, mask_stride, masks, repeat, ALIGN)
    y, y_legal = row_of(row, rows, p, p_stride, p_mask, p_mask_stride, p_masks, p_repeat, ALIGN)
    result = tl.zeros([ROWS * HEADS], tl.float32)
    for first_head in range(0, heads, HEADS):
        head, start, width = heads_at(first_head, bounds, heads, n, HEADS, ALIGN)
        top, log_total = _normaliser(x + start, legal + start, width, COLS)
        p_top, p_log_total = tl.zeros_like(top), tl.zeros_like(top)
        if IS_KL:
            p_top, p_log_total = _normaliser(y + start, y_legal + start, width, COLS)
        total = (log_total + p_log_total) * 0  # NaN from either side
        weights = tl.zeros([ROWS * HEADS], tl.float32)
        for first in range(0, tl.max(width, 0), COLS):
            tile, weight, gap = _slots(
                x + start, legal + start, y + start, y_legal + start, columns(first, COLS), width,
                top, log_total, p_top, p_log_total, IS_KL,
            )  # fmt: skip
            kept = tl.where(tile == float("-inf"), 0.0, weight)
            result += tl.sum(tl.where((tile != float("-inf")) | (weight == 0), 0.0, float("inf")), 1)
            total += tl.sum(tl.where(kept == 0, 0.0, kept * gap), 1)
            weights += tl.sum(kept, 1)
        result += total
        at, is_real = stats + 6 * (row * heads + head), exists & (head < heads)
        tl.store(at, top, mask=is_real)
        tl.store(at + 1, log_total, mask=is_real)
        tl.store(at + 2, p_top, mask=is_real)
        tl.store(at + 3, p_log_total, mask=is_real)
        tl.store(at + 4, weights, mask=is_real)
        tl.store(at + 5, total, mask=is_real)
    tl.store(results + row, load.over_heads(result, HEADS), mask=exists)


@Kernel
def divergence_backward(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    p, p_stride, p_mask, p_mask_stride, p_masks, p_repeat, stats, d_results, out,
    IS_KL: tl.constexpr, OF_P: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, rows, logits, logits_stride, mask, mask_stride, masks, repeat, ALIGN)
    y, y_legal = row_of(row, rows, p, p_stride, p_mask, p_mask_stride, p_masks, p_repeat, ALIGN)
    scale = tl.load(d_results + row)[:, None]
    for first_head in range(tl.program_id(1) * HEADS, heads, tl.num_programs(1) * HEADS):
        head, start, width = heads_at(first_head, bounds, heads, n, HEADS, ALIGN)
        at = stats + 6 * (row * heads + tl.minimum(head, heads - 1))
        top, log_total, p_top, p_log_total = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
        weights, total = tl.load(at + 4)[:, None], tl.load(at + 5)[:, None]
        for first in range(tl.program_id(2) * COLS, tl.max(width, 0), tl.num_programs(2) * COLS):
            col = columns(first, COLS)
            tile, weight, gap = _slots(
                x + start, legal + start, y + start, y_legal + start, col, width,
                top, log_total, p_top, p_log_total, IS_KL,
            )  # fmt: skip
            if OF_P and IS_KL:
                grad = tl.where(weight == 0, 0.0, scale * weight * (gap - total))
            elif OF_P:
                grad = tl.where(tile == float("-inf"), 0.0, scale * gap)
            else:
                grad = scale * (weights * _probs(tile, top, log_total) - weight)
                grad = tl.where(tile == float("-inf"), 0.0, grad)
            store_tile(out + row * aligned(n, ALIGN) + start, col, width, exists, grad)
