"""The loops of `softmax` and `divergence`, each over the rows `first:last`."""

from math import inf
from typing import Any

from numba import float32, int64

from . import simd
from .compiling import helper, loop
from .load import RUN, fill, floored, reduce_row, row_of, scan, take
from .simd import LANES, exp, get, load_legal, maximum, pointer, splat, where_equal


@helper
def _normaliser(x: Any, legal: Any, start: int, stop: int, inputs: Any) -> Any:
    """A head's `top` and `log(total)`. The latter is 0 if no slot is live."""
    top, totals, _ = reduce_row(x, legal, start, stop, inputs, None)
    return top, get(simd.log(maximum(splat(1), splat(simd.lane_sum(totals)))), 0)


@helper
def _probs(logits: Any, top: Any, log_total: Any) -> Any:
    return exp(floored(logits, top)) * exp(splat(0) - log_total)


@loop
def softmax(first: int, last: int, inputs: Any, heads: Any, is_log: bool, floor: float, output: int) -> None:
    """Write the probabilities or their logarithms, and `floor` in dead slots."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    for row in range(first, last):
        x, legal = row_of(inputs, row)
        out = pointer(output, float32, row * bounds[count])
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            head_top, totals, _ = reduce_row(x, legal, start, stop, inputs, None)
            top, total = splat(head_top), maximum(splat(1), splat(simd.lane_sum(totals)))
            log_total = simd.log(total)
            for run in range(start, stop, RUN):
                busy, idle = scan(legal, run, stop)
                fill(out, run, idle, splat(floor))
                while busy:
                    j, end, busy = take(run, busy)
                    while j < end:
                        logits = load_legal(x, legal, j, stop)
                        value = logits - top - log_total if is_log else exp(floored(logits, top)) / total
                        simd.store(out, j, stop, where_equal(logits, splat(-inf), splat(floor), value))
                        j += LANES


@helper
def _slots(q: Any, p: Any, is_kl: bool, j: int, stop: int, stats: Any) -> Any:
    """For one vector: the logits of q, the weights, and `own - log q`, which is 0 where either is dead."""
    logits = load_legal(q[0], q[1], j, stop)
    gap = splat(0) - (logits - splat(stats[0]) - splat(stats[1]))
    if is_kl:
        own = load_legal(p[0], p[1], j, stop)
        weight = where_equal(own, splat(-inf), splat(0), _probs(own, splat(stats[2]), splat(stats[3])))
        # Beside a weight of 0, a huge difference could overflow, and give 0 * inf.
        gap = where_equal(weight, splat(0), splat(0), gap + (own - splat(stats[2]) - splat(stats[3])))
    else:
        weight = simd.load_until(p[0], j, stop)
    return logits, weight, where_equal(logits, splat(-inf), splat(0), gap)


@loop
def divergence(first: int, last: int, sides: Any, heads: Any, is_kl: bool, outputs: Any) -> None:
    """Write each row's result, and each head's six numbers."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    (of_q, of_p), zero = sides, splat(0)
    for row in range(first, last):
        q, p, result = row_of(of_q, row), row_of(of_p, row), float32(0)
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            stats = pointer(outputs[1], float32, 6 * (row * count + head))
            stats[0], stats[1] = _normaliser(q[0], q[1], start, stop, of_q)
            stats[2] = stats[3] = 0
            if is_kl:
                stats[2], stats[3] = _normaliser(p[0], p[1], start, stop, of_p)
            sums = weights = lost = zero
            for run in range(start, stop, RUN):
                run_sums = run_weights = zero
                # Given weights are read in full, since one may lie on a masked slot.
                busy, idle = scan(p[1], run, stop)
                busy = busy if is_kl else busy | idle
                while busy:
                    j, end, busy = take(run, busy)
                    while j < end:
                        logits, weight, gap = _slots(q, p, is_kl, j, stop, stats)
                        kept = where_equal(logits, splat(-inf), zero, weight)
                        refused = where_equal(weight, zero, zero, splat(inf))
                        lost = lost + where_equal(logits, splat(-inf), refused, zero)
                        run_sums = run_sums + where_equal(kept, zero, zero, kept * gap)
                        run_weights = run_weights + kept
                        j += LANES
                sums, weights = sums + run_sums, weights + run_weights
            stats[4] = simd.lane_sum(weights)
            stats[5] = simd.lane_sum(sums) + (stats[1] + stats[3]) * float32(0)  # NaN from either side
            result += stats[5] + simd.lane_sum(lost)
        pointer(outputs[0], float32, row)[0] = result


@loop
def divergence_backward(
    first: int, last: int, sides: Any, heads: Any, is_kl: bool, saved: Any, out: Any
) -> None:
    """Write a gradient. That of q is `sum(weights) * q - weight`; that of p follows from `own - log q`."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    (of_q, of_p), zero = sides, splat(0)
    for row in range(first, last):
        q, p = row_of(of_q, row), row_of(of_p, row)
        grad = pointer(out[0], out[1], row * bounds[count])
        scale, is_of_p = splat(pointer(saved[1], float32, row)[0]), saved[2]
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            stats = pointer(saved[0], float32, 6 * (row * count + head))
            for run in range(start, stop, RUN):
                busy, idle = scan(p[1], run, stop) if is_of_p else scan(q[1], run, stop)
                fill(grad, run, idle, zero)
                while busy:
                    j, end, busy = take(run, busy)
                    while j < end:
                        simd.prefetch(grad, j + 64 * LANES)
                        logits, weight, gap = _slots(q, p, is_kl, j, stop, stats)
                        if is_of_p and is_kl:
                            value = where_equal(weight, zero, zero, scale * weight * (gap - splat(stats[5])))
                        else:
                            probs = _probs(logits, splat(stats[0]), splat(stats[1]))
                            value = gap if is_of_p else splat(stats[4]) * probs - weight
                            value = where_equal(logits, splat(-inf), zero, scale * value)
                        simd.store(grad, j, stop, value)
                        j += LANES
