"""How the loops read their operands, and the reductions that they share.

A head is summed up by three numbers: `top`, its largest live logit; `total`, the sum of `exp(logit - top)`;
and `mean`, the expected `logit - top`. Keeping `top` apart from `log(total)` keeps huge logits accurate.
`total` is 0 if no slot is live, NaN if a legal one is NaN or `+inf`, and at least 1 otherwise.

A wide row is read in runs of 64 vectors. One bit for each says whether it has a legal slot, and only those
that do are read.
"""

from typing import Any

import numpy as np

from . import simd
from .compiling import helper
from .simd import EXP_FLOOR, LANES, exp, fma, load_legal, maximum, pointer, splat

LOWEST = float(np.finfo(np.float32).min)
RUN = 64 * LANES  # also the slots summed before a carry, so that rounding error does not grow with the row


@helper
def row_of(inputs: Any, row: int) -> Any:
    """Point at the logits and the mask of a row."""
    like, logits, logits_stride, mask, mask_stride, masks, repeat, mask_like = inputs
    mask_row = row if repeat == 1 and row < masks else row // repeat % masks
    return pointer(logits, like, row * logits_stride), simd.mask_at(mask, mask_like, mask_row * mask_stride)


@helper
def scan(legal: Any, run: int, stop: int) -> Any:
    """The vectors of the run that starts at slot `run`, as bits: those to read, and those to skip."""
    count = (stop - run + LANES - 1) >> 4
    every = -1 if count >= 64 else (1 << count) - 1
    idle, k = 0, 0
    while k < 64 and run + (k + LANES) * LANES <= stop:  # a shorter end is read in any case
        idle |= simd.idle_vectors(legal, run + k * LANES) << k
        k += LANES
    return every & ~idle, idle


@helper
def take(run: int, vectors: int) -> Any:
    """The slots at which the first unbroken stretch of `vectors` starts and ends, and the other vectors."""
    carried = vectors + (vectors & -vectors)  # the carry clears the stretch, and sets the bit after it
    end = simd.lowest_bit(carried) if carried else 64
    return run + simd.lowest_bit(vectors) * LANES, run + end * LANES, vectors & carried


@helper
def fill(out: Any, run: int, vectors: int, value: Any) -> None:
    """Write `value` to whole `vectors` of a run."""
    while vectors:
        j, end, vectors = take(run, vectors)
        while j < end:
            simd.prefetch(out, j + RUN)
            simd.store(out, j, j + LANES, value)
            j += LANES


@helper
def floored(logits: Any, top: Any) -> Any:
    """`logits - top`, raised to what `exp` takes."""
    return maximum(splat(EXP_FLOOR), logits - top)


@helper
def _weigh(x: Any, legal: Any, j: int, stop: int, top: Any, sums: Any, weights: Any, start: int) -> Any:
    shifted = floored(load_legal(x, legal, j, stop), top)
    weight = exp(shifted)
    if weights is not None:
        simd.store(weights, j - start, j - start + LANES, weight)
    return sums[0] + weight, fma(weight, shifted, sums[1])


@helper
def reduce_row(x: Any, legal: Any, start: int, stop: int, inputs: Any, weights: Any) -> Any:
    """Return `top`, and `total` and `total * mean` in 16 parts. `weights` gets `exp(logit - top)`."""
    tail = stop - ((stop - start) & (LANES - 1))  # kept out of the loops, which then need not look for it
    tops = maximum(load_legal(x, legal, tail, stop), splat(LOWEST)) if tail < stop else splat(LOWEST)
    run = start
    while run < tail:
        busy = scan(legal, run, tail)[0]
        while busy:
            j, end, busy = take(run, busy)
            while j < end:
                tops = maximum(load_legal(x, legal, j, j + LANES), tops)
                j += LANES
        run += RUN
    top = simd.lane_max(tops)
    totals = moments = splat(0)
    if tail < stop:
        totals, moments = _weigh(x, legal, tail, stop, splat(top), (totals, moments), weights, start)
    run = start
    while run < tail:
        sums = splat(0), splat(0)
        busy, idle = scan(legal, run, tail)
        if weights is not None:
            fill(weights, run - start, idle, splat(0))
        while busy:
            j, end, busy = take(run, busy)
            while j < end:
                # This pass is bound by arithmetic and the first by memory, so fetch the next row now.
                simd.prefetch(x, j + inputs[2])
                simd.prefetch(legal, j + inputs[4])
                sums = _weigh(x, legal, j, j + LANES, splat(top), sums, weights, start)
                j += LANES
        totals, moments, run = totals + sums[0], moments + sums[1], run + RUN
    return top, totals, moments
