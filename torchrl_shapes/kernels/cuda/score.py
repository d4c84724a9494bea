"""The kernels of `score` and `sample`.

Only the first `scored` rows have `actions`. That is a run-time choice, to keep the variants few.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .load import block, floored_exp, head_at, kernel, load_legal, load_tile, normalise, row_of


@kernel
def forward(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    scored, actions, log_probs, entropies, stats,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, logits, logits_stride, mask, mask_stride, masks, repeat)
    log_prob = tl.zeros([ROWS], tl.float32)
    entropy = tl.zeros([ROWS], tl.float32)
    for head in range(heads):
        start, width = head_at(bounds, head, heads, n)
        top, total, moment = normalise(x + start, legal + start, width, ROWS, COLS)
        divisor = tl.where(total == 0, 1.0, total)
        mean, log_total = moment / divisor, tl.log(divisor)
        at = row * heads + head
        tl.store(stats + 3 * at, top, mask=exists)
        tl.store(stats + 3 * at + 1, total, mask=exists)
        tl.store(stats + 3 * at + 2, mean, mask=exists)
        entropy += log_total - mean
        action = tl.load(actions + at, mask=row < scored, other=0)
        in_range = (action >= 0) & (action < width)
        picked = load_legal(x + start + action, legal + start + action, in_range) - top - log_total
        log_prob += tl.where(in_range, tl.where(total == 0, 0.0, picked), float("nan"))
    tl.store(log_probs + row, log_prob, mask=exists)
    tl.store(entropies + row, entropy, mask=exists)


@kernel
def backward(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    scored, actions, stats, d_log_probs, d_entropies, grads,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, logits, logits_stride, mask, mask_stride, masks, repeat)
    d_log_prob, d_entropy = tl.load(d_log_probs + row), tl.load(d_entropies + row)
    for head in range(heads):
        start, width = head_at(bounds, head, heads, n)
        at = row * heads + head
        top, total, mean = tl.load(stats + 3 * at), tl.load(stats + 3 * at + 1), tl.load(stats + 3 * at + 2)
        action = tl.load(actions + at, mask=row < scored, other=-1)
        picked = load_legal(x + start + action, legal + start + action, (action >= 0) & (action < width))
        d_picked = tl.where(picked == float("-inf"), 0.0, d_log_prob)
        slope, offset = -d_entropy / total, (d_entropy * mean - d_picked) / total
        for first in range(0, width, COLS):
            col = first + tl.arange(0, COLS)
            tile = load_tile(x + start, legal + start, col, width)
            weight, shifted = floored_exp(tile - top[:, None])
            grad = weight * (slope[:, None] * shifted + offset[:, None])
            grad += tl.where(col[None, :] == action[:, None], d_picked[:, None], 0.0)
            grad = tl.where(tile == float("-inf"), 0.0, grad).to(grads.dtype.element_ty)
            inside = exists[:, None] & (col[None, :] < width)
            tl.store(grads + (row * n + start)[:, None] + col[None, :], grad, mask=inside)


@triton.jit
def _weights(x, legal, col, width, top, total):
    """Return a tile's float64 weights. A NaN head weighs its live slots alike, to give a legal action."""
    tile = load_tile(x, legal, col, width)
    weight, _ = floored_exp(tile - top[:, None])
    return tl.where((total == total)[:, None], weight, tl.where(tile == float("-inf"), 0.0, 1.0)).to(
        tl.float64
    )


@kernel
def sample(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    draws, noise, actions, log_probs,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    draw, exists = block(draws, ROWS)  # `draws` counts those of all rows
    row = draw % rows
    x, legal = row_of(row, logits, logits_stride, mask, mask_stride, masks, repeat)
    log_prob = tl.zeros([ROWS], tl.float32)
    for head in range(heads):
        start, width = head_at(bounds, head, heads, n)
        top, total, _moment = normalise(x + start, legal + start, width, ROWS, COLS)
        # Summed again in float64, or the rounding error of `total` would all land on the last slot.
        mass = tl.zeros([ROWS], tl.float64)
        for first in range(0, width, COLS):
            mass += tl.sum(
                _weights(x + start, legal + start, first + tl.arange(0, COLS), width, top, total), 1
            )
        left = mass * tl.load(noise + draw * heads + head)
        action = tl.zeros([ROWS], tl.int32)
        for first in range(0, width, COLS):
            col = first + tl.arange(0, COLS)
            weight = _weights(x + start, legal + start, col, width, top, total)
            reached = (weight > 0) & (tl.cumsum(weight, 1) - weight <= left[:, None])
            action = tl.maximum(action, tl.max(tl.where(reached, col[None, :], 0), 1))
            left -= tl.sum(weight, 1)
        tl.store(actions + draw * heads + head, action.to(tl.int64), mask=exists)
        picked = load_legal(x + start + action, legal + start + action, exists) - top - tl.log(total)
        log_prob += tl.where(total == 0, 0.0, picked)
    tl.store(log_probs + draw, log_prob, mask=exists)
