"""The loops of `score` and `sample`, each over the rows `first:last`. `load.py` says how a head is summed up.

A wide head is reduced along its row. Narrow heads would leave lanes idle and spend their time combining
them, so 16 rows are transposed into `columns` and each lane reduces one row.
"""

from math import inf, nan
from typing import Any

from numba import float32, float64, int64

from . import simd
from .compiling import helper, loop
from .load import LOWEST, RUN, fill, floored, reduce_row, row_of, scan, take
from .simd import LANES, PIECE, add_at, exp, fma, get, load_legal, load_one, maximum, pointer, splat

_AHEAD = 1024  # slots; the hardware's own prefetching stops at each page
_WORTH_A_LOOK = 2 * LANES  # in shorter rows, looking for an empty mask costs more than it can save
_SHORT = 4 * LANES  # in longer heads, the action's own term is added afterwards
HEADER = 6 * LANES  # floats of the scratch space, for a list of rows and four vectors


@helper
def _vectors(scratch: int) -> Any:
    first, second = pointer(scratch, float32, 2 * LANES), pointer(scratch, float32, 3 * LANES)
    return first, second, pointer(scratch, float32, 4 * LANES), pointer(scratch, float32, 5 * LANES)


@helper
def _put(array: Any, value: Any) -> None:
    simd.store(array, 0, LANES, value)


@helper
def _transpose(inputs: Any, rows: Any, size: int, n: int, columns: Any) -> None:
    """Put slot `j` of `rows[lane]` in `columns[j * LANES + lane]`. Spare lanes repeat the last row."""
    for lane in range(LANES):
        x, legal = row_of(inputs, rows[lane if lane < size else size - 1])
        j = 0
        while j < n:
            at = j * LANES + lane * PIECE
            simd.store_piece(columns, at, at + PIECE, simd.load_piece(x, legal, j, n))
            j += PIECE
    for j in range(0, n, PIECE):
        simd.transpose(columns, j * LANES)


@helper
def _reduce_columns(columns: Any, start: int, stop: int) -> Any:
    """Return `top`, `total` and `total * mean`, a row a lane. Running totals replace the logits."""
    top, total, moment = splat(LOWEST), splat(0), splat(0)
    for j in range(start, stop):
        top = maximum(simd.load(columns, j * LANES), top)
    for j in range(start, stop):
        shifted = floored(simd.load(columns, j * LANES), top)
        weight = exp(shifted)
        total, moment = total + weight, fma(weight, shifted, moment)
        simd.store(columns, j * LANES, (j + 1) * LANES, total)
    return top, total, moment


@helper
def _next_block(row: int, last: int, inputs: Any, heads: Any, actions: Any, outputs: Any, rows: Any) -> Any:
    """List up to 16 rows, and answer those with an empty mask. Returns their number and the next row."""
    bounds, count, size = pointer(heads[0], int64, 0), heads[1], 0
    while row < last and size < LANES:
        legal, j, n = row_of(inputs, row)[1], 0, bounds[count]
        while _WORTH_A_LOOK < n < RUN and j < n and not simd.legal_bits(legal, j, n):
            j += LANES
        if j < n:
            rows[size] = row
            size += 1
        else:
            log_prob = float32(0)
            for head in range(count):
                stats = pointer(outputs[2], float32, 3 * (row * count + head))
                stats[0], stats[1], stats[2] = LOWEST, 0, 0
                action = pointer(actions[0], int64, row * actions[1])[head * actions[2]] if actions[0] else 0
                log_prob = log_prob if 0 <= action < bounds[head + 1] - bounds[head] else float32(nan)
            pointer(outputs[0], float32, row)[0], pointer(outputs[1], float32, row)[0] = log_prob, 0
        row += 1
    return size, row


@loop
def forward(
    first: int, last: int, inputs: Any, heads: Any, actions: Any, outputs: Any, is_narrow: bool, scratch: int
) -> None:
    """Write each row's log-prob and entropy, and each head's three numbers."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    rows, columns = pointer(scratch, int64, 0), pointer(scratch, float32, HEADER)
    # Lanes are read and written one by one in memory, where that is cheaper than in a register.
    tops, totals, means, picks = _vectors(scratch)
    while first < last:
        size, first = _next_block(first, last, inputs, heads, actions, outputs, rows)
        if not size:
            break
        if is_narrow:
            _transpose(inputs, rows, size, bounds[count], columns)
        log_prob = entropy = splat(0)
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            _put(picks, splat(0))
            if actions[0]:
                for lane in range(size):
                    action = pointer(actions[0], int64, rows[lane] * actions[1])[head * actions[2]]
                    logit = float32(nan)
                    if 0 <= action < stop - start:
                        if is_narrow:
                            logit = columns[(start + action) * LANES + lane]
                        else:
                            x, legal = row_of(inputs, rows[lane])
                            logit = load_one(x, legal, start + action)
                    picks[lane] = logit
            if is_narrow:
                top, total, moment = _reduce_columns(columns, start, stop)
            else:
                for lane in range(size):
                    x, legal = row_of(inputs, rows[lane])
                    tops[lane], total, moment = reduce_row(x, legal, start, stop, inputs, None)
                    totals[lane], means[lane] = simd.lane_sum(total), simd.lane_sum(moment)
                top, total, moment = simd.load(tops, 0), simd.load(totals, 0), simd.load(means, 0)
            divisor = maximum(splat(1), total)
            mean, log_total = moment / divisor, simd.log(divisor)
            # In an empty head, the floor of 0 lifts -inf and lets the NaN of a bad action through.
            floor = simd.where_equal(total, splat(0), splat(0), splat(-inf))
            log_prob = log_prob + maximum(floor, simd.load(picks, 0) - top - log_total)
            entropy = entropy + (log_total - mean)
            _put(tops, top), _put(totals, total), _put(means, mean)
            for lane in range(size):
                stats = pointer(outputs[2], float32, 3 * (rows[lane] * count + head))
                stats[0], stats[1], stats[2] = tops[lane], totals[lane], means[lane]
        _put(picks, log_prob), _put(means, entropy)
        for lane in range(size):
            pointer(outputs[0], float32, rows[lane])[0] = picks[lane]
            pointer(outputs[1], float32, rows[lane])[0] = means[lane]


@helper
def _slope(logits: Any, terms: Any) -> Any:
    """The gradient, but for the action's own term."""
    top, slope, offset = terms
    shifted = floored(logits, top)
    return simd.where_equal(logits, splat(-inf), splat(0), exp(shifted) * fma(slope, shifted, offset))


@helper
def _write_whole(x: Any, legal: Any, grad: Any, j: int, end: int, terms: Any) -> None:
    while j < end:
        simd.prefetch(x, j + _AHEAD)
        simd.prefetch(legal, j + _AHEAD)
        simd.prefetch(grad, j + _AHEAD)
        simd.store(grad, j, j + LANES, _slope(load_legal(x, legal, j, j + LANES), terms))
        j += LANES


@loop
def backward(first: int, last: int, inputs: Any, heads: Any, actions: Any, saved: Any, output: int) -> None:
    """Write the gradient: `d_log_prob * (one_hot - p) - d_entropy * p * (logit - top - mean)`."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    for row in range(first, last):
        x, legal = row_of(inputs, row)
        grad = pointer(output, inputs[0], row * bounds[count])
        room = (last - row) * bounds[count]  # what is written past a head's end is overwritten in its turn
        d_log_prob = pointer(saved[1], float32, row * saved[2])[0]
        d_entropy = pointer(saved[3], float32, row * saved[4])[0]
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            stats = pointer(saved[0], float32, 3 * (row * count + head))
            if stats[1] == 0:
                for j in range(start, stop, LANES):
                    simd.store(grad, j, stop if simd.HAS_LANE_MASKS else room, splat(0))
                continue
            action, d_picked = 0, float32(0)
            if actions[0]:
                action = pointer(actions[0], int64, row * actions[1])[head * actions[2]]
                if 0 <= action < stop - start and load_one(x, legal, start + action) != -inf:
                    d_picked = d_log_prob
            top, scale = splat(stats[0]), float32(1) / stats[1]
            slope, offset = splat(-d_entropy * scale), splat((d_entropy * stats[2] - d_picked) * scale)
            terms, j = (top, slope, offset), start
            if stop - start > _SHORT:
                j = stop - ((stop - start) & (LANES - 1))
                for run in range(start, j, RUN):
                    busy, idle = scan(legal, run, j)
                    fill(grad, run, idle, splat(0))
                    while busy:
                        at, end, busy = take(run, busy)
                        _write_whole(x, legal, grad, at, end, terms)
                if d_picked != 0 and start + action < j:
                    value = _slope(splat(load_one(x, legal, start + action)), terms) + splat(d_picked)
                    simd.store_one(grad, start + action, value)
            while j < stop:
                value = _slope(simd.load_piece(x, legal, j, stop), terms)
                value = add_at(value, start + action - j, splat(d_picked))
                simd.store_piece(grad, j, stop if simd.HAS_LANE_MASKS else room, value)
                j += PIECE


@helper
def _record(inputs: Any, row: int, start: int, stop: int, found: int, top: float, total: float) -> Any:
    """Return the action and its `logit - top`. `found` counts only if the head is neither empty nor NaN."""
    x, legal = row_of(inputs, row)
    if total > 0:
        return found, load_one(x, legal, start + found) - top
    found = 0
    while total != 0 and start + found + 1 < stop and load_one(x, legal, start + found) == -inf:
        found += 1
    return found, total


@loop
def sample_narrow(
    first: int, last: int, inputs: Any, heads: Any, noise: Any, outputs: Any, scratch: int
) -> None:
    """Write actions and their log-probs. An action is the number of running totals that the noise reaches."""
    bounds, count = pointer(heads[0], int64, 0), heads[1]
    listed, columns = pointer(scratch, int64, 0), pointer(scratch, float32, HEADER)
    tops, totals, founds, logs = _vectors(scratch)
    uniforms, draws, rows = pointer(noise[0], float64, 0), noise[1], noise[2]
    actions, log_probs = pointer(outputs[0], int64, 0), pointer(outputs[1], float32, 0)
    for block in range(first, last, LANES):
        size = LANES if block + LANES < last else last - block
        for lane in range(size):
            listed[lane] = block + lane
        _transpose(inputs, listed, size, bounds[count], columns)
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            top, total, _ = _reduce_columns(columns, start, stop)
            _put(tops, top), _put(totals, total), _put(logs, simd.log(maximum(splat(1), total)))
            for draw in range(draws):
                at = draw * rows + block
                for lane in range(size):
                    uniform = uniforms[(at + lane) * count + head]
                    founds[lane] = uniform if uniform < 1 - 2**-24 else 1 - 2**-24
                # The target is below the total, so the step that holds it is not flat.
                target, found = simd.load(founds, 0) * total, splat(0)
                for j in range(start, stop):
                    found = found + simd.at_most(simd.load(columns, j * LANES), target)
                _put(founds, found)
                for lane in range(size):
                    drawn = int(founds[lane]), tops[lane], totals[lane]
                    action, shifted = _record(inputs, block + lane, start, stop, *drawn)
                    actions[(at + lane) * count + head] = action
                    before = log_probs[at + lane] if head else float32(0)
                    log_probs[at + lane] = before + (shifted - logs[lane])


@helper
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


@loop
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
        x, legal = row_of(inputs, row)
        for head in range(count):
            start, stop = bounds[head], bounds[head + 1]
            top, totals, _ = reduce_row(x, legal, start, stop, inputs, weights)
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
