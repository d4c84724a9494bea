"""The kernel of `sample`: an inverse CDF that finds the tile first, and then the slot in it.

Weights are float32, and are summed in float32 only within a tile. Each of the two searches runs in float64
over its own sum, so rounding changes every probability by a small factor, and never lands on one slot.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from . import load
from .load import Kernel, aligned, block, columns, floored_exp, heads_at, load_legal, load_tile, row_of


@triton.jit
def _top(tile):
    """The largest logit, with NaN counted as `+inf`."""
    return tl.maximum(tl.max(tl.where(tile == tile, tile, float("inf")), 1), load.LOWEST)


@triton.jit
def _weights(tile, top):
    """A head with NaN or `+inf` weighs its live slots alike, to give a legal action."""
    weight, _power = floored_exp(tile - top[:, None])
    return tl.where((top == float("inf"))[:, None] & (tile != float("-inf")), 1.0, weight)


@triton.jit
def _mass(x, legal, col, width, top):
    return tl.sum(_weights(load_tile(x, legal, col, width), top), 1).to(tl.float64)


@triton.jit
def _find_tile(x, legal, width, uniform, COLS: tl.constexpr):
    """Return each head's `top` and `total`, the start of the drawn tile, and a uniform number within it."""
    widest = tl.max(width, 0)
    top = tl.full(x.shape, load.LOWEST, tl.float32)
    for first in range(0, widest, COLS):
        top = tl.maximum(top, _top(load_tile(x, legal, columns(first, COLS), width)))
    total = tl.zeros(x.shape, tl.float64)
    for first in range(0, widest, COLS):
        total += _mass(x, legal, columns(first, COLS), width, top)
    left = total * uniform
    found, offset, size = tl.zeros(x.shape, tl.int32), left, tl.full(x.shape, 1, tl.float64)
    for first in range(0, widest, COLS):
        mass = _mass(x, legal, columns(first, COLS), width, top)
        is_reached = (mass > 0) & (left >= 0)
        found = tl.where(is_reached, first, found)
        offset, size = tl.where(is_reached, left, offset), tl.where(is_reached, mass, size)
        left -= mass
    return top, total, found, offset / size


@triton.jit
def _find_slot(weight, col, uniform):
    """Return the drawn slot, and the sum of `weight`. It is the last of any weight that the noise reaches."""
    wide = weight.to(tl.float64)
    total = tl.sum(wide, 1)
    # In any order of adding, exactly 0 comes before the first weight, so that slot is always reached.
    is_reached = (weight > 0) & (tl.cumsum(wide, 1) - wide <= (total * uniform)[:, None])
    return tl.max(tl.where(is_reached, col, 0), 1), total


@Kernel
def sample(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    draws, noise, actions, log_probs,
    ONE_TILE: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    draw, exists = block(draws, ROWS)  # `draws` counts those of all rows
    row = (draw.to(draws.dtype) % rows).to(tl.int64)
    x, legal = row_of(row, rows, logits, logits_stride, mask, mask_stride, masks, repeat, ALIGN)
    log_prob = tl.zeros([ROWS * HEADS], tl.float32)
    for first_head in range(0, heads, HEADS):
        head, start, width = heads_at(first_head, bounds, heads, n, HEADS, ALIGN)
        at, is_real = draw * heads + head, exists & (head < heads)
        uniform = tl.load(noise + at, mask=is_real, other=0.0)
        if ONE_TILE:
            col = columns(0, COLS)
            tile = load_tile(x + start, legal + start, col, width)
            top = _top(tile)
            action, total = _find_slot(_weights(tile, top), col, uniform)
        else:
            top, total, first, uniform = _find_tile(x + start, legal + start, width, uniform, COLS)
            col = columns(aligned(first, ALIGN)[:, None], COLS)
            tile = load_tile(x + start, legal + start, col, width)
            action, _total = _find_slot(_weights(tile, top), col, uniform)
        tl.store(actions + at, action.to(tl.int64), mask=is_real)
        picked = load_legal(x + start + action, legal + start + action, is_real) - top
        picked = tl.where(top == float("inf"), float("nan"), picked - tl.log(total.to(tl.float32)))
        log_prob += tl.where(total == 0, 0.0, picked)
    tl.store(log_probs + draw, load.over_heads(log_prob, HEADS), mask=exists)
