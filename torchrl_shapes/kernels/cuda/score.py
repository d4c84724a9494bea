"""The kernels of `score`.

Only the first `scored` rows have `actions`. That is a run-time choice, to keep the variants few.
"""

# mypy: disable-error-code="no-untyped-def"

import triton.language as tl

from . import load
from .load import Kernel, aligned, block, columns, floored_exp, heads_at, load_legal, load_tile, row_of


@Kernel
def forward(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    scored, actions, log_probs, entropies, stats,
    ROWS: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, rows, logits, logits_stride, mask, mask_stride, masks, repeat, ALIGN)
    log_prob = tl.zeros([ROWS * HEADS], tl.float32)
    entropy = tl.zeros([ROWS * HEADS], tl.float32)
    for first_head in range(0, heads, HEADS):
        head, start, width = heads_at(first_head, bounds, heads, n, HEADS, ALIGN)
        top, total, moment = load.normalise(x + start, legal + start, width, COLS)
        divisor = tl.where(total == 0, 1.0, total)
        mean, log_total = moment / divisor, tl.log(divisor)
        at, is_real = row * heads + head, exists & (head < heads)
        tl.store(stats + 3 * at, top, mask=is_real)
        tl.store(stats + 3 * at + 1, total, mask=is_real)
        tl.store(stats + 3 * at + 2, mean, mask=is_real)
        entropy += log_total - mean
        action = tl.load(actions + at, mask=is_real & (row < scored), other=0)
        in_range = (action >= 0) & (action < width)
        picked = load_legal(x + start + action, legal + start + action, in_range) - top - log_total
        log_prob += tl.where(is_real & ~in_range, float("nan"), tl.where(total == 0, 0.0, picked))
    tl.store(log_probs + row, load.over_heads(log_prob, HEADS), mask=exists)
    tl.store(entropies + row, load.over_heads(entropy, HEADS), mask=exists)


@Kernel
def backward(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    scored, actions, stats, d_log_probs, d_log_prob_stride, d_entropies, d_entropy_stride, out,
    ROWS: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    row, exists = block(rows, ROWS)
    x, legal = row_of(row, rows, logits, logits_stride, mask, mask_stride, masks, repeat, ALIGN)
    d_log_prob = tl.load(d_log_probs + row * d_log_prob_stride)
    d_entropy = tl.load(d_entropies + row * d_entropy_stride)
    for first_head in range(tl.program_id(1) * HEADS, heads, tl.num_programs(1) * HEADS):
        head, start, width = heads_at(first_head, bounds, heads, n, HEADS, ALIGN)
        at = row * heads + tl.minimum(head, heads - 1)
        top, total, mean = tl.load(stats + 3 * at), tl.load(stats + 3 * at + 1), tl.load(stats + 3 * at + 2)
        action = tl.load(actions + at, mask=row < scored, other=-1)
        in_range = (action >= 0) & (action < width)
        picked = load_legal(x + start + action, legal + start + action, in_range)
        d_picked = tl.where(picked == float("-inf"), 0.0, d_log_prob)
        slope, offset = -d_entropy * load.LN_2 / total, (d_entropy * mean - d_picked) / total
        chosen = tl.where(in_range, action, -1).to(tl.int32)
        read = width * (total != 0)  # a hook may have made finite the saved `-inf` of an empty head
        for first in range(tl.program_id(2) * COLS, tl.max(width, 0), tl.num_programs(2) * COLS):
            col = columns(first, COLS)
            tile = load_tile(x + start, legal + start, col, read)
            weight, power = floored_exp(tile - top[:, None])
            grad = weight * (slope[:, None] * power + offset[:, None])
            grad = tl.where(col == chosen[:, None], grad + d_picked[:, None], grad)
            grad = tl.where(tile == float("-inf"), 0.0, grad)
            load.store_tile(out + row * aligned(n, ALIGN) + start, col, width, exists, grad)
