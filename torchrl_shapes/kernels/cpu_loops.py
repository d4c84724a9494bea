"""The Numba loops, each over the rows `first:last`. `cpu.py` hands them addresses and strides.

A head is summed up by three numbers, which the forward loop saves for the backward one: `top`, its largest
live logit; `total`, the sum of `exp(logit - top)`; and `mean`, the expected `logit - top`. Keeping `top`
apart from `log(total)` keeps huge logits accurate. `total` is 0 if no slot is live, NaN if a legal one is
NaN or `+inf`, and at least 1 otherwise.

A wide head is reduced along its row. Narrow heads would leave lanes idle and spend their time combining
them, so 16 rows are transposed into `columns` and each lane reduces one row.
"""

import zlib
from collections.abc import Callable
from math import inf, nan
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import float32, float64, int64

from . import simd
from .simd import EXP_FLOOR, LANES, add_at, exp, fma, get, load_legal, load_one, maximum, pointer, splat

_LOWEST = float(np.finfo(np.float32).min)
_AHEAD = 1024  # slots; the hardware's own prefetching stops at each page
_RUN = 64 * LANES  # slots summed before a carry, so that rounding error does not grow with the row

_helper = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _loop(function: Callable[..., None]) -> Any:
    # Numba's cache watches only this file, but names its entries after the function.
    function.__qualname__ += f"_{zlib.crc32(Path(simd.__file__).read_bytes()):x}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return numba.njit(**options)(function)


@_helper
def _row(inputs: Any, row: int) -> Any:
    """Point at the logits and the mask of a row."""
    like, logits, logits_stride, mask, mask_stride, masks, repeat, mask_like = inputs
    mask_row = row if repeat == 1 and row < masks else row // repeat % masks
    return pointer(logits, like, row * logits_stride), simd.mask_at(mask, mask_like, mask_row * mask_stride)


@_helper
def _reduce_row(x: Any, legal: Any, start: int, stop: int, inputs: Any, weights: Any) -> Any:
    """Return `top`, and `total` and `total * mean` in 16 parts. `weights` gets `exp(logit - top)`."""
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


@_helper
def _transpose(inputs: Any, block: int, size: int, n: int, columns: Any) -> None:
    """Put slot `j` of row `block + lane` in `columns[j * LANES + lane]`. Spare lanes repeat the last row."""
    for lane in range(LANES):
        x, legal = _row(inputs, block + (lane if lane < size else size - 1))
        j = 0
        while j < n:
            at = (j + lane) * LANES
            simd.store(columns, at, at + LANES, load_legal(x, legal, j, n))
            j += LANES
    for j in range(0, n, LANES):
        simd.transpose(columns, j * LANES)


@_helper
def _reduce_columns(columns: Any, start: int, stop: int) -> Any:
    """Return `top`, `total` and `total * mean`, a row a lane. Running totals replace the logits."""
    top, total, moment = splat(_LOWEST), splat(0), splat(0)
    for j in range(start, stop):
        top = maximum(simd.load(columns, j * LANES), top)
    for j in range(start, stop):
        shifted = maximum(splat(EXP_FLOOR), simd.load(columns, j * LANES) - top)
        weight = exp(shifted)
        total, moment = total + weight, fma(weight, shifted, moment)
        simd.store(columns, j * LANES, (j + 1) * LANES, total)
    return top, total, moment


@_loop
def forward(first: int, last: int, inputs: Any, heads: Any, actions: Any, outputs: Any, scratch: int) -> None:
    """Write each row's log-prob and entropy, and each head's three numbers. Narrow heads bring `scratch`."""
    bounds, count, columns = pointer(heads[0], int64, 0), heads[1], pointer(scratch, float32, 0)
    for block in range(first, last, LANES):
        size = LANES if block + LANES < last else last - block
        if scratch:
            _transpose(inputs, block, size, bounds[count], columns)
        log_prob = entropy = splat(0)
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            top = total = moment = picked = splat(0)
            if actions[0]:
                for lane in range(size):
                    action = pointer(actions[0], int64, (block + lane) * actions[1])[head * actions[2]]
                    logit = float32(nan)
                    if 0 <= action < stop - start:
                        if scratch:
                            logit = columns[(start + action) * LANES + lane]
                        else:
                            x, legal = _row(inputs, block + lane)
                            logit = load_one(x, legal, start + action)
                    picked = add_at(picked, lane, splat(logit))
            if scratch:
                top, total, moment = _reduce_columns(columns, start, stop)
            else:
                for lane in range(size):
                    x, legal = _row(inputs, block + lane)
                    row_top, totals, moments = _reduce_row(x, legal, start, stop, inputs, None)
                    top = add_at(top, lane, splat(row_top))
                    total = add_at(total, lane, splat(simd.lane_sum(totals)))
                    moment = add_at(moment, lane, splat(simd.lane_sum(moments)))
            divisor = maximum(splat(1), total)
            mean, log_total = moment / divisor, simd.log(divisor)
            # In an empty head, the floor of 0 lifts -inf and lets the NaN of a bad action through.
            floor = simd.where_equal(total, splat(0), splat(0), splat(-inf))
            log_prob = log_prob + maximum(floor, picked - top - log_total)
            entropy = entropy + (log_total - mean)
            for lane in range(size):
                stats = pointer(outputs[2], float32, 3 * ((block + lane) * count + head))
                stats[0], stats[1], stats[2] = get(top, lane), get(total, lane), get(mean, lane)
        simd.store(pointer(outputs[0], float32, 0), block, last, log_prob)
        simd.store(pointer(outputs[1], float32, 0), block, last, entropy)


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
                simd.prefetch(x, j + _AHEAD)
                simd.prefetch(legal, j + _AHEAD)
                simd.prefetch(grad, j + _AHEAD)
                logits = load_legal(x, legal, j, stop)
                shifted = maximum(splat(EXP_FLOOR), logits - top)
                value = exp(shifted) * fma(slope, shifted, offset)
                value = add_at(value, start + action - j, splat(d_picked))
                simd.store(grad, j, stop, simd.where_equal(logits, splat(-inf), splat(0), value))
                j += LANES


@_helper
def _record(inputs: Any, row: int, start: int, stop: int, found: int, top: float, total: float) -> Any:
    """Return the action and its `logit - top`. `found` counts only if the head is neither empty nor NaN."""
    x, legal = _row(inputs, row)
    if total > 0:
        return found, load_one(x, legal, start + found) - top
    found = 0
    while total != 0 and start + found + 1 < stop and load_one(x, legal, start + found) == -inf:
        found += 1
    return found, total


@_loop
def sample_narrow(
    first: int, last: int, inputs: Any, heads: Any, noise: Any, outputs: Any, scratch: int
) -> None:
    """Write actions and their log-probs. An action is the number of running totals that the noise reaches."""
    bounds, count, columns = pointer(heads[0], int64, 0), heads[1], pointer(scratch, float32, 0)
    uniforms, draws, rows = pointer(noise[0], float64, 0), noise[1], noise[2]
    actions, log_probs = pointer(outputs[0], int64, 0), pointer(outputs[1], float32, 0)
    for block in range(first, last, LANES):
        size = LANES if block + LANES < last else last - block
        _transpose(inputs, block, size, bounds[count], columns)
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            top, total, _ = _reduce_columns(columns, start, stop)
            log_total = simd.log(maximum(splat(1), total))
            for draw in range(draws):
                at = draw * rows + block
                target = found = splat(0)
                for lane in range(size):
                    uniform = uniforms[(at + lane) * count + head]
                    target = add_at(target, lane, splat(uniform if uniform < 1 - 2**-24 else 1 - 2**-24))
                target = target * total  # below total, so the step that holds it is not flat
                for j in range(start, stop):
                    found = found + simd.at_most(simd.load(columns, j * LANES), target)
                for lane in range(size):
                    drawn = int(get(found, lane)), get(top, lane), get(total, lane)
                    actions[(at + lane) * count + head], shifted = _record(
                        inputs, block + lane, start, stop, *drawn
                    )
                    before = log_probs[at + lane] if head else float32(0)
                    log_probs[at + lane] = before + (shifted - get(log_total, lane))


@_helper
def _invert_cdf(weights: Any, start: int, stop: int, step: int, uniform: float, cdf: Any) -> Any:
    """Draw an index of `weights[start:stop:step]`. Also return what is left of `uniform`, again in [0, 1)."""
    size, total = 0, 0.0
    cdf[0] = total
    while start + size * step < stop:
        total += weights[start + size * step]
        size += 1
        cdf[size] = total
    target, found = uniform * total, 0
    while size > 1:
        half = size >> 1
        found += half * (cdf[found + half] <= target)
        size -= half
    left = (target - cdf[found]) / (cdf[found + 1] - cdf[found])
    return start + found * step, left if left < 1 else 1 - 2**-53


@_loop
def sample_wide(
    first: int, last: int, inputs: Any, heads: Any, noise: Any, outputs: Any, scratch: int
) -> None:
    """Write actions and their log-probs. It draws a lane, then a slot, to scan a sixteenth of a head."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    uniforms, draws, rows = pointer(noise[0], float64, 0), noise[1], noise[2]
    actions, log_probs = pointer(outputs[0], int64, 0), pointer(outputs[1], float32, 0)
    lanes, weights = pointer(scratch, float32, 0), pointer(scratch, float32, LANES)
    cdf = pointer(scratch, float64, bounds[count] // 2 + LANES)
    for row in range(first, last):
        x, legal = _row(inputs, row)
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            top, totals, _ = _reduce_row(x, legal, start, stop, inputs, weights)
            simd.store(lanes, 0, LANES, totals)
            total = simd.lane_sum(totals)
            log_total = get(simd.log(maximum(splat(1), splat(total))), 0)
            for draw in range(draws):
                at, found = draw * rows + row, 0
                if total > 0:
                    uniform = uniforms[at * count + head]
                    lane, uniform = _invert_cdf(lanes, int64(0), int64(LANES), int64(1), uniform, cdf)
                    found, _ = _invert_cdf(weights, lane, stop - start, int64(LANES), uniform, cdf)
                actions[at * count + head], shifted = _record(inputs, row, start, stop, found, top, total)
                log_probs[at] = (log_probs[at] if head else float32(0)) + (shifted - log_total)
