"""The loops of `prepare`, each over the rows `first:last`."""

from math import inf, nan
from typing import Any

import numpy as np
from numba import float32, int64

from . import simd
from .compiling import helper, loop
from .load import LOWEST, row_of
from .simd import LANES, load_legal, load_one, maximum, pointer, splat, where_equal

_TINY = float(np.finfo(np.float32).tiny)


@helper
def _top(x: Any, legal: Any, start: int, stop: int) -> Any:
    """A head's largest live logit, or NaN if one is NaN or `+inf`."""
    tops = splat(LOWEST)
    for j in range(start, stop, LANES):
        logits = load_legal(x, legal, j, stop)
        tops = maximum(where_equal(logits, logits, logits, splat(inf)), tops)
    top = simd.lane_max(tops)
    return float32(nan) if top == inf else top


@loop
def prepare(first: int, last: int, inputs: Any, heads: Any, temperatures: Any, outputs: Any) -> None:
    """Write each row's logits and its scale."""
    bounds, count, dead = pointer(heads[0], int64, 0), heads[1], splat(-inf)
    for row in range(first, last):
        x, legal = row_of(inputs, row)
        out = pointer(outputs[0], float32, row * bounds[count])
        heat = pointer(temperatures[0], float32, row * temperatures[1])[0]
        scale = float32(1) / max(heat, float32(_TINY)) if heat > 0 else float32(0)
        pointer(outputs[1], float32, row)[0] = scale
        factor = splat(scale if heat >= 0 else float32(nan))
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            top = _top(x, legal, start, stop)
            is_greedy = heat == 0 and top == top
            for j in range(start, stop, LANES):
                logits = load_legal(x, legal, j, stop)
                shifted = where_equal(logits, dead, dead, logits - splat(top))
                value = dead if is_greedy else where_equal(shifted, dead, dead, shifted * factor)
                simd.store(out, j, stop, value)
            for j in range(start, stop if is_greedy else start):
                if load_one(x, legal, j) == top:
                    out[j] = 0
                    break


@loop
def backward(first: int, last: int, n: int, saved: Any, output: Any) -> None:
    """Write each row's gradient times its scale."""
    for row in range(first, last):
        grad, out = pointer(saved[0], float32, row * saved[1]), pointer(output[0], output[1], row * n)
        scale = splat(pointer(saved[2], float32, row)[0])
        for j in range(0, n, LANES):
            simd.store(out, j, n, where_equal(scale, splat(0), splat(0), simd.load_until(grad, j, n) * scale))
