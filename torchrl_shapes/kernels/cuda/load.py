"""How the Triton kernels read their operands, and the reduction that they share.

A program takes `ROWS` rows through every head, `COLS` slots at a time. It sums up a head by the three
numbers of `cpu/load.py`, but the softmax is online: one pass over the logits. `bounds` holds the offsets of
the heads, and is not read for a single head.
"""

# mypy: disable-error-code="no-untyped-def"

import inspect

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-3.4028234663852886e38)
_EXP_FLOOR = tl.constexpr(-88.0)


def kernel(function):
    """A kernel with one variant for each tile size and dtype.

    Triton would compile another for each integer that is 1 or a multiple of 16, and for each pointer that is
    aligned, as only some minibatches of one buffer are.
    """
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(do_not_specialize=[x.name for x in parameters if not x.name.isupper()])(function)


@triton.jit
def block(size, ROWS: tl.constexpr):
    """Return this program's rows `[ROWS]` and which of them exist. The others stand in for the last row."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(row, size - 1), row < size


@triton.jit
def row_of(row, logits, logits_stride, mask, mask_stride, masks, repeat):
    """Point at the logits and the mask of each row."""
    return logits + row * logits_stride, mask + row // repeat % masks * mask_stride


@triton.jit
def head_at(bounds, head, heads, n):
    """Return where a head starts, and its width."""
    start = tl.load(bounds + head, mask=heads > 1, other=0)
    return start, tl.load(bounds + head + 1, mask=heads > 1, other=n) - start


@triton.jit
def load_legal(x, legal, inside):
    """Read logits as float32, with `-inf` in masked slots and outside."""
    value = tl.load(x, mask=inside, other=0.0).to(tl.float32)
    return tl.where(tl.load(legal, mask=inside, other=0) != 0, value, float("-inf"))


@triton.jit
def load_tile(x, legal, col, width):
    return load_legal(x[:, None] + col[None, :], legal[:, None] + col[None, :], col[None, :] < width)


@triton.jit
def floored_exp(shifted):
    """Return `exp(shifted)`, and `shifted` with a floor so that their product is 0 in a dead slot."""
    small = shifted < _EXP_FLOOR
    return tl.where(small, 0.0, tl.exp(shifted)), tl.where(small, _EXP_FLOOR, shifted)


@triton.jit
def normalise(x, legal, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Return a head's `top`, `total` and `total * mean`, `[ROWS]` each."""
    top = tl.full([ROWS], _LOWEST, tl.float32)  # finite, or a fully masked first tile would give inf - inf
    total = tl.zeros([ROWS], tl.float32)
    moment = tl.zeros([ROWS], tl.float32)
    for first in range(0, width, COLS):
        tile = load_tile(x, legal, first + tl.arange(0, COLS), width)
        new_top = tl.maximum(top, tl.max(tl.where(tile == tile, tile, _LOWEST), 1))
        scale, drop = floored_exp(top - new_top)
        weight, shifted = floored_exp(tile - new_top[:, None])
        moment = scale * (moment + drop * total) + tl.sum(weight * shifted, 1)
        total = scale * total + tl.sum(weight, 1)
        top = new_top
    return top, total, moment
