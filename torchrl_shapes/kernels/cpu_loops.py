"""The Numba loops, each over the rows `first:last`. `cpu.py` hands them addresses and strides.

A head is summed up by three numbers, which the forward loop saves for the backward one: `top`, its largest live
logit; `total`, the sum of `exp(logit - top)`; and `mean`, the expected `logit - top`. Keeping `top` apart from
`log(total)` keeps huge logits accurate. `total` is 0 if no slot is live, and NaN if a legal one is NaN or `+inf`.
"""

import zlib
from collections.abc import Callable
from math import inf, log, nan
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import float32, float64, int64, uint8

from . import simd
from .simd import EXP_FLOOR, LANES, exp, fma, load_legal, load_one, maximum, pointer, splat

_LOWEST = float(np.finfo(np.float32).min)
_BELOW_ONE = 1 - 2.0**-53
_RUN = 64 * LANES  # slots summed before a carry, so that rounding error does not grow with the row

_helper = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _loop(function: Callable[..., None]) -> Any:
    # Numba's cache watches only this file. It names entries after the function, so add the other source there.
    function.__qualname__ += f"_{zlib.crc32(Path(simd.__file__).read_bytes()):x}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return numba.njit(**options)(function)


@_helper
def _row(inputs: Any, row: int) -> Any:
    """Point at the logits and the mask of a row."""
    like, logits, logits_stride, mask, mask_stride, masks, repeat = inputs
    mask_row = row if repeat == 1 and row < masks else row // repeat % masks
    return pointer(logits, like, row * logits_stride), pointer(mask, uint8, mask_row * mask_stride)


@_helper
def _normalise(x: Any, legal: Any, start: int, stop: int, inputs: Any, weights: Any) -> Any:
    """Return a head's `top`, and its `total` and `total * mean` by lane. `weights` gets `exp(logit - top)`."""
    tops = splat(_LOWEST)
    j = start
    while j < stop:
        tops = maximum(load_legal(x, legal, j, stop), tops)
        j += LANES
    top = simd.lane_max(tops)
    totals = moments = splat(0)
    j = start
    while j < stop:
        run_totals = run_moments = splat(0)
        run_stop = j + _RUN
        while j < stop and j < run_stop:
            # This pass is bound by arithmetic and the one above by memory, so fetch the next row meanwhile.
            simd.prefetch(x, j + inputs[2])
            simd.prefetch(legal, j + inputs[4])
            shifted = maximum(splat(EXP_FLOOR), load_legal(x, legal, j, stop) - splat(top))
            weight = exp(shifted)
            if weights is not None:
                simd.store(weights, j - start, j - start + LANES, weight)
            run_totals = run_totals + weight
            run_moments = fma(weight, shifted, run_moments)
            j += LANES
        totals = totals + run_totals
        moments = moments + run_moments
    return top, totals, moments


@_loop
def forward(first: int, last: int, inputs: Any, heads: Any, actions: Any, outputs: Any) -> None:
    """Write each row's log-prob and entropy, and each head's three numbers."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    for row in range(first, last):
        x, legal = _row(inputs, row)
        picked = means = log_totals = 0.0
        product = 1.0  # of the totals: one logarithm serves many heads
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            top, totals, moments = _normalise(x, legal, start, stop, inputs, None)
            total = simd.lane_sum(totals)
            divisor = float32(1) if total == 0 else total
            mean = simd.lane_sum(moments) / divisor
            stats = pointer(outputs[2], float32, 3 * (row * count + head))
            stats[0], stats[1], stats[2] = top, total, mean
            means += mean
            product *= divisor
            if product > 1e200:
                log_totals += log(product)
                product = 1.0
            if actions[0]:
                action = pointer(actions[0], int64, row * actions[1])[head * actions[2]]
                if not 0 <= action < stop - start:
                    picked = nan
                elif total != 0:
                    picked += load_one(x, legal, start + action) - top
        log_totals += log(product)
        pointer(outputs[0], float32, row)[0] = picked - log_totals
        pointer(outputs[1], float32, row)[0] = log_totals - means


@_loop
def backward(first: int, last: int, inputs: Any, heads: Any, actions: Any, saved: Any, output: int) -> None:
    """Write the gradient: `d_log_prob * (one_hot - p) - d_entropy * p * (logit - top - mean)`."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    for row in range(first, last):
        x, legal = _row(inputs, row)
        grad = pointer(output, inputs[0], row * bounds[count])
        d_log_prob = pointer(saved[1], float32, row * saved[2])[0]
        d_entropy = pointer(saved[3], float32, row * saved[4])[0]
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            stats = pointer(saved[0], float32, 3 * (row * count + head))
            action, d_picked = 0, float32(0)
            if actions[0]:
                action = pointer(actions[0], int64, row * actions[1])[head * actions[2]]
                if 0 <= action < stop - start and load_one(x, legal, start + action) != -inf:
                    d_picked = d_log_prob
            top, scale = splat(stats[0]), float32(1) / stats[1]
            slope, offset = splat(-d_entropy * scale), splat((d_entropy * stats[2] - d_picked) * scale)
            j = start
            while j < stop:
                logits = load_legal(x, legal, j, stop)
                shifted = maximum(splat(EXP_FLOOR), logits - top)
                value = exp(shifted) * fma(slope, shifted, offset)
                value = simd.add_at(value, start + action - j, splat(d_picked))
                simd.store(grad, j, stop, simd.where_live(logits, value))
                j += LANES


@_helper
def _invert_cdf(weights: Any, start: int, stop: int, step: int, uniform: float, cdf: Any) -> Any:
    """Draw an index of `weights[start:stop:step]`. Return it and what is left of `uniform`, again in [0, 1)."""
    size, total = 0, 0.0
    cdf[0] = total
    while start + size * step < stop:
        total += weights[start + size * step]
        size += 1
        cdf[size] = total
    target = uniform * total  # below total, so the step of the CDF that holds it is not flat
    found = 0
    while size > 1:
        half = size >> 1
        found += half * (cdf[found + half] <= target)
        size -= half
    left = (target - cdf[found]) / (cdf[found + 1] - cdf[found])
    return start + found * step, left if left < 1 else _BELOW_ONE


@_loop
def sample(first: int, last: int, inputs: Any, heads: Any, noise: Any, outputs: Any, scratch: int) -> None:
    """Write actions and their log-probs. `scratch` has room for `2 * (n + 2 * LANES)` float64."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    uniforms, draws, rows = pointer(noise[0], float64, 0), noise[1], noise[2]
    action, log_prob = pointer(outputs[0], int64, 0), pointer(outputs[1], float32, 0)
    lanes, weights = pointer(scratch, float32, 0), pointer(scratch, float32, LANES)
    cdf = pointer(scratch, float64, bounds[count] + 2 * LANES)
    for row in range(first, last):
        x, legal = _row(inputs, row)
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            top, totals, _ = _normalise(x, legal, start, stop, inputs, weights)
            simd.store(lanes, 0, LANES, totals)
            total = simd.lane_sum(totals)
            log_total = log(total)
            for draw in range(draws):
                at = draw * rows + row
                found, picked = 0, float32(0)
                if total > 0:
                    uniform, step = uniforms[at * count + head], 1
                    if stop - start > 2 * LANES:  # draw a lane first, so that only a sixteenth is scanned
                        found, uniform = _invert_cdf(lanes, int64(0), int64(LANES), int64(1), uniform, cdf)
                        step = LANES
                    found, _ = _invert_cdf(weights, found, stop - start, step, uniform, cdf)
                    picked = load_one(x, legal, start + found) - top - log_total
                elif total != 0:
                    picked = total
                    while start + found + 1 < stop and load_one(x, legal, start + found) == -inf:
                        found += 1
                action[at * count + head] = found
                log_prob[at] = log_prob[at] + picked if head else picked
