"""The kernels of `softmax` and `divergence`. They compute what `cpu/dense.py` does."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .load import block, floored_exp, head_at, kernel, load_tile, normalise, row_of


@triton.jit
def _normaliser(x, legal, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """A head's `top` and `log(total)`. The latter is 0 if no slot is live."""
    top, total, _moment = normalise(x, legal, width, ROWS, COLS)
    return top, tl.log(tl.where(total == 0, 1.0, total))


@triton.jit
def _probs(tile, top, log_total):
    weight, _shifted = floored_exp(tile - top[:, None])
    return tl.where(tile == float("-inf"), 0.0, weight * tl.exp(-log_total)[:, None])


@triton.jit
def _store(out, at, col, width, exists, value):
    inside = exists[:, None] & (col[None, :] < width)
    tl.store(out + at[:, None] + col[None, :], value.to(out.dtype.element_ty), mask=inside)


@kernel
def softmax(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    floor, out,
    IS_LOG: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, logits, logits_stride, mask, mask_stride, masks, repeat)
    for head in range(heads):
        start, width = head_at(bounds, head, heads, n)
        top, log_total = _normaliser(x + start, legal + start, width, ROWS, COLS)
        for first in range(0, width, COLS):
            col = first + tl.arange(0, COLS)
            tile = load_tile(x + start, legal + start, col, width)
            if IS_LOG:
                value = tl.where(tile == float("-inf"), floor, tile - top[:, None] - log_total[:, None])
            else:
                value = _probs(tile, top, log_total)
            _store(out, row * n + start, col, width, exists, value)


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
        weight = tl.load(y[:, None] + col[None, :], mask=col[None, :] < width, other=0.0).to(tl.float32)
    return tile, weight, tl.where(tile == float("-inf"), 0.0, gap)


@kernel
def divergence(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    p, p_stride, p_mask, p_mask_stride, p_masks, p_repeat, results, stats,
    IS_KL: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, logits, logits_stride, mask, mask_stride, masks, repeat)
    y, y_legal = row_of(row, p, p_stride, p_mask, p_mask_stride, p_masks, p_repeat)
    result = tl.zeros([ROWS], tl.float32)
    for head in range(heads):
        start, width = head_at(bounds, head, heads, n)
        top, log_total = _normaliser(x + start, legal + start, width, ROWS, COLS)
        p_top, p_log_total = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        if IS_KL:
            p_top, p_log_total = _normaliser(y + start, y_legal + start, width, ROWS, COLS)
        total = (log_total + p_log_total) * 0  # NaN from either side
        weights = tl.zeros([ROWS], tl.float32)
        for first in range(0, width, COLS):
            tile, weight, gap = _slots(
                x + start, legal + start, y + start, y_legal + start, first + tl.arange(0, COLS), width,
                top, log_total, p_top, p_log_total, IS_KL,
            )  # fmt: skip
            kept = tl.where(tile == float("-inf"), 0.0, weight)
            result += tl.sum(tl.where((tile != float("-inf")) | (weight == 0), 0.0, float("inf")), 1)
            total += tl.sum(tl.where(kept == 0, 0.0, kept * gap), 1)
            weights += tl.sum(kept, 1)
        result += total
        at = stats + 6 * (row * heads + head)
        tl.store(at, top, mask=exists)
        tl.store(at + 1, log_total, mask=exists)
        tl.store(at + 2, p_top, mask=exists)
        tl.store(at + 3, p_log_total, mask=exists)
        tl.store(at + 4, weights, mask=exists)
        tl.store(at + 5, total, mask=exists)
    tl.store(results + row, result, mask=exists)


@kernel
def divergence_backward(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    p, p_stride, p_mask, p_mask_stride, p_masks, p_repeat, stats, d_results, grads,
    IS_KL: tl.constexpr, OF_P: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, logits, logits_stride, mask, mask_stride, masks, repeat)
    y, y_legal = row_of(row, p, p_stride, p_mask, p_mask_stride, p_masks, p_repeat)
    scale = tl.load(d_results + row)[:, None]
    for head in range(heads):
        start, width = head_at(bounds, head, heads, n)
        at = stats + 6 * (row * heads + head)
        top, log_total, p_top, p_log_total = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
        weights, total = tl.load(at + 4)[:, None], tl.load(at + 5)[:, None]
        for first in range(0, width, COLS):
            col = first + tl.arange(0, COLS)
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
            _store(grads, row * n + start, col, width, exists, grad)
