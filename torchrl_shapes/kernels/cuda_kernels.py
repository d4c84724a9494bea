"""The Triton kernels. A program takes `ROWS` rows through every head, `COLS` slots at a time.

They compute what `cpu_loops.py` does and save the same three numbers a head, but the softmax is online: one
pass over the logits. `bounds` holds the offsets of the heads, and is not read for a single head; only the
first `scored` rows have `actions`. Both are run-time choices, so that there are few variants to test.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-3.4028234663852886e38)
_EXP_FLOOR = tl.constexpr(-88.0)

# Triton would compile a variant for each of these being 1 or a multiple of 16.
_kernel = triton.jit(
    do_not_specialize=[
        "logits_stride",
        "mask_stride",
        "masks",
        "repeat",
        "heads",
        "rows",
        "n",
        "scored",
        "draws",
    ]
)


@triton.jit
def _block(size, ROWS: tl.constexpr):
    """Return this program's rows `[ROWS]` and which of them exist. The others stand in for the last row."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(row, size - 1), row < size


@triton.jit
def _head(bounds, head, heads, n):
    """Return where a head starts, and its width."""
    start = tl.load(bounds + head, mask=heads > 1, other=0)
    return start, tl.load(bounds + head + 1, mask=heads > 1, other=n) - start


@triton.jit
def _load_legal(x, legal, inside):
    """Read logits as float32, with `-inf` in masked slots and outside."""
    value = tl.load(x, mask=inside, other=0.0).to(tl.float32)
    return tl.where(tl.load(legal, mask=inside, other=0) != 0, value, float("-inf"))


@triton.jit
def _load_tile(x, legal, col, width):
    return _load_legal(x[:, None] + col[None, :], legal[:, None] + col[None, :], col[None, :] < width)


@triton.jit
def _exp(shifted):
    """Return `exp(shifted)`, and `shifted` with a floor so that their product is 0 in a dead slot."""
    small = shifted < _EXP_FLOOR
    return tl.where(small, 0.0, tl.exp(shifted)), tl.where(small, _EXP_FLOOR, shifted)


@triton.jit
def _normalise(x, legal, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Return a head's `top`, `total` and `total * mean`, `[ROWS]` each."""
    top = tl.full([ROWS], _LOWEST, tl.float32)  # finite, or a fully masked first tile would give inf - inf
    total = tl.zeros([ROWS], tl.float32)
    moment = tl.zeros([ROWS], tl.float32)
    for first in range(0, width, COLS):
        tile = _load_tile(x, legal, first + tl.arange(0, COLS), width)
        new_top = tl.maximum(top, tl.max(tl.where(tile == tile, tile, _LOWEST), 1))
        scale, drop = _exp(top - new_top)
        weight, shifted = _exp(tile - new_top[:, None])
        moment = scale * (moment + drop * total) + tl.sum(weight * shifted, 1)
        total = scale * total + tl.sum(weight, 1)
        top = new_top
    return top, total, moment


@_kernel
def forward(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    scored, actions, log_probs, entropies, stats,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row, exists = _block(rows, ROWS)
    x, legal = logits + row * logits_stride, mask + row // repeat % masks * mask_stride
    log_prob = tl.zeros([ROWS], tl.float32)
    entropy = tl.zeros([ROWS], tl.float32)
    for head in range(heads):
        start, width = _head(bounds, head, heads, n)
        top, total, moment = _normalise(x + start, legal + start, width, ROWS, COLS)
        divisor = tl.where(total == 0, 1.0, total)
        mean, log_total = moment / divisor, tl.log(divisor)
        at = row * heads + head
        tl.store(stats + 3 * at, top, mask=exists)
        tl.store(stats + 3 * at + 1, total, mask=exists)
        tl.store(stats + 3 * at + 2, mean, mask=exists)
        entropy += log_total - mean
        action = tl.load(actions + at, mask=row < scored, other=0)
        in_range = (action >= 0) & (action < width)
        picked = _load_legal(x + start + action, legal + start + action, in_range) - top - log_total
        log_prob += tl.where(in_range, tl.where(total == 0, 0.0, picked), float("nan"))
    tl.store(log_probs + row, log_prob, mask=exists)
    tl.store(entropies + row, entropy, mask=exists)


@_kernel
def backward(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    scored, actions, stats, d_log_probs, d_entropies, grads,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row, exists = _block(rows, ROWS)
    x, legal = logits + row * logits_stride, mask + row // repeat % masks * mask_stride
    d_log_prob, d_entropy = tl.load(d_log_probs + row), tl.load(d_entropies + row)
    for head in range(heads):
        start, width = _head(bounds, head, heads, n)
        at = row * heads + head
        top, total, mean = tl.load(stats + 3 * at), tl.load(stats + 3 * at + 1), tl.load(stats + 3 * at + 2)
        action = tl.load(actions + at, mask=row < scored, other=-1)
        picked = _load_legal(x + start + action, legal + start + action, (action >= 0) & (action < width))
        d_picked = tl.where(picked == float("-inf"), 0.0, d_log_prob)
        slope, offset = -d_entropy / total, (d_entropy * mean - d_picked) / total
        for first in range(0, width, COLS):
            col = first + tl.arange(0, COLS)
            tile = _load_tile(x + start, legal + start, col, width)
            weight, shifted = _exp(tile - top[:, None])
            grad = weight * (slope[:, None] * shifted + offset[:, None])
            grad += tl.where(col[None, :] == action[:, None], d_picked[:, None], 0.0)
            grad = tl.where(tile == float("-inf"), 0.0, grad).to(grads.dtype.element_ty)
            inside = exists[:, None] & (col[None, :] < width)
            tl.store(grads + (row * n + start)[:, None] + col[None, :], grad, mask=inside)


@triton.jit
def _weights(x, legal, col, width, top, total):
    """Return a tile's float64 weights. A NaN head weighs its live slots alike, to give a legal action."""
    tile = _load_tile(x, legal, col, width)
    weight, _ = _exp(tile - top[:, None])
    return tl.where((total == total)[:, None], weight, tl.where(tile == float("-inf"), 0.0, 1.0)).to(
        tl.float64
    )


@_kernel
def sample(
    logits, logits_stride, mask, mask_stride, masks, repeat, bounds, heads, rows, n,
    draws, noise, actions, log_probs,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    draw, exists = _block(draws, ROWS)  # `draws` counts those of all rows
    row = draw % rows
    x, legal = logits + row * logits_stride, mask + row // repeat % masks * mask_stride
    log_prob = tl.zeros([ROWS], tl.float32)
    for head in range(heads):
        start, width = _head(bounds, head, heads, n)
        top, total, _moment = _normalise(x + start, legal + start, width, ROWS, COLS)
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
        picked = _load_legal(x + start + action, legal + start + action, exists) - top - tl.log(total)
        log_prob += tl.where(total == 0, 0.0, picked)
    tl.store(log_probs + draw, log_prob, mask=exists)
