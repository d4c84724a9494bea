"""The Triton kernels of the losses, on contiguous tables `[rows, cols]`.

Each has two stages on one grid. In the first, a program goes over its tiles and leaves its sums in `work`:
some for the whole table, and some for each column. The second pools those, in a fixed order. A grid of one
program runs both stages in one launch. A grid has at most `ROWS` programs down and `ROWS * COLS` in all, so
what they left fits one tile.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .load import LOWEST, Kernel

FIRST, SECOND, BOTH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
SLOTS = tl.constexpr(8)  # the room in `work` for a program's sums, and for its sums of one column
_EPSILON = tl.constexpr(1.1920928955078125e-07)


@triton.jit
def _least(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _most(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _if(flag, mask):
    """`mask` if `flag` is 1, and all False if it is 0. The interpreter cannot broadcast a scalar bool."""
    return mask.to(tl.int32) * flag != 0


@triton.jit
def _down(tile):
    return tl.sum(tile, 0, keep_dims=True)


@triton.jit
def _tile(top, col, rows, cols, valid, has_valid, ROWS: tl.constexpr):
    """Return the offsets of a tile, which of them exist, and which are valid."""
    row = top + tl.arange(0, ROWS)[:, None]
    at, inside = row * cols + col, (row < rows) & (col < cols)
    return at, inside, inside & (tl.load(valid + at, mask=_if(has_valid, inside), other=1) != 0)


@triton.jit
def _grid():
    """Return this program's number, and how many there are."""
    return tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.num_programs(0) * tl.num_programs(1)


@triton.jit
def _leave(work, slot, terms):
    tl.store(work + _grid()[0] * SLOTS + slot, tl.sum(terms.to(tl.float64)))


@triton.jit
def _left(work, slot, SIZE: tl.constexpr, other=0.0):
    program = tl.arange(0, SIZE)
    return tl.load(work + program * SLOTS + slot, mask=program < _grid()[1], other=other)


@triton.jit
def _of_column(work, part, col, cols):
    """Point at the sums of `col` that the programs `part` down the grid leave, and say which exist."""
    return work + (_grid()[1] + part * cols + col) * SLOTS, col < tl.where(part < tl.num_programs(0), cols, 0)


@triton.jit
def _divide(first, second, size, count, SIZE: tl.constexpr):
    """Divide two tables in place, each program a share."""
    program, programs = _grid()
    scale = (1 / count).to(tl.float32)
    for start in range(program * SIZE, size, programs * SIZE):
        at = start + tl.arange(0, SIZE)
        tl.store(first + at, tl.load(first + at, mask=at < size) * scale, mask=at < size)
        tl.store(second + at, tl.load(second + at, mask=at < size) * scale, mask=at < size)


@triton.jit
def _no_moments(COLS: tl.constexpr):
    """Each column's count, sum, and sum of squares about its mean. In float64, equal numbers have 0."""
    zeros = tl.zeros((1, COLS), tl.float64)
    return zeros, zeros, zeros


@triton.jit
def _add_moments(moments, tile, used):
    count, total, squares = moments
    tile = tl.where(used, tile, 0).to(tl.float64)
    new_count, new_total = count + _down(used.to(tl.float64)), total + _down(tile)
    mean = new_total / tl.maximum(new_count, 1)
    shift, gap = total / tl.maximum(count, 1) - mean, tl.where(used, tile - mean, 0)
    return new_count, new_total, squares + count * shift * shift + _down(gap * gap)


@triton.jit
def _leave_three(at, exists, three):
    for slot in tl.static_range(3):
        tl.store(at + slot, three[slot].to(tl.float64), mask=exists)


@triton.jit
def _pooled_moments(at, exists):
    """Return each column's count, mean, and sum of squares about it."""
    counts, totals = tl.load(at, mask=exists, other=0), tl.load(at + 1, mask=exists, other=0)
    count = _down(counts)
    mean = _down(totals) / tl.maximum(count, 1)
    shift = totals / tl.maximum(counts, 1) - mean
    return count, mean, _down(tl.load(at + 2, mask=exists, other=0) + counts * shift * shift)


@triton.jit
def _add_ratios(sums, logs, ones, squares):
    """Each column's largest log-ratio, and its sums of ratios and of their squares in units of that ratio."""
    peak, first, second = sums
    new_peak = tl.maximum(peak, tl.max(logs, 0, keep_dims=True))
    old, new = tl.exp(peak - new_peak), tl.exp(logs - new_peak)
    return new_peak, first * old + _down(ones * new), second * old * old + _down(squares * new * new)


@triton.jit
def _no_ratios(COLS: tl.constexpr):
    zeros = tl.zeros((1, COLS), tl.float32)
    return tl.full((1, COLS), LOWEST, tl.float32), zeros, zeros


@Kernel
def clipped_objective(
    stage, rows, cols, work, valid, has_valid,
    log_prob, entropy, stored, advantage, below, above, entropy_coeff, has_entropy, is_mean, forbids,
    slope, entropy_slope, ess, objective, bonus, clip_fraction, kl, max_ratio, mean_ratio, mean_entropy,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = ROWS * COLS
    part, parts = tl.program_id(0), tl.num_programs(0)
    coeff = tl.load(entropy_coeff, mask=has_entropy != 0, other=0)
    if stage != SECOND:
        low = tl.log(_most(1 - tl.load(below).to(tl.float64), 0)).to(tl.float32)
        high = tl.log(1 + tl.load(above).to(tl.float64)).to(tl.float32)
        zeros = tl.zeros((ROWS, COLS), tl.float32)
        counts, gains, entropies, clips, drifts, ratios = zeros, zeros, zeros, zeros, zeros, zeros
        peaks = tl.full((1, COLS), LOWEST, tl.float32)
        for left in range(tl.program_id(1) * COLS, cols, tl.num_programs(1) * COLS):
            col, sums, lanes = left + tl.arange(0, COLS)[None, :], _no_ratios(COLS), zeros
            for top in range(part * ROWS, rows, parts * ROWS):
                at, inside, used = _tile(top, col, rows, cols, valid, has_valid, ROWS)
                new = tl.load(log_prob + at, mask=used, other=0)
                new = tl.where(_if(forbids, new == float("-inf")), float("nan"), new)
                log_ratio = new - tl.load(stored + at, mask=used, other=0)
                weight = tl.load(advantage + at, mask=used, other=0)
                held = tl.where(weight > 0, _least(log_ratio, high), _most(log_ratio, low))
                gain = tl.where(used, tl.exp(held) * weight, 0)
                live = tl.where(used, log_ratio, -float("inf"))
                tl.store(slope + at, tl.where(held == log_ratio, -gain, 0), mask=inside)
                tl.store(entropy_slope + at, tl.where(used, -coeff, 0), mask=inside)
                entropies += tl.load(entropy + at, mask=_if(has_entropy, used), other=0)
                clips += (used & (_least(_most(log_ratio, low), high) != log_ratio)).to(tl.float32)
                gains, drifts, ratios = gains + gain, drifts + log_ratio, ratios + tl.exp(live)
                lanes, sums = lanes + used.to(tl.float32), _add_ratios(sums, live, 1.0, 1.0)
            own, is_own = _of_column(work, part, col, cols)
            _leave_three(own, is_own, sums)
            tl.store(own + 3, _down(lanes.to(tl.float64)), mask=is_own)
            counts, peaks = counts + lanes, tl.maximum(peaks, sums[0])
        totals = counts, gains, entropies, clips, drifts, ratios
        for slot in tl.static_range(6):
            _leave(work, slot, totals[slot])
        tl.store(work + _grid()[0] * SLOTS + 6, tl.max(peaks).to(tl.float64))
    tl.debug_barrier()
    if stage != FIRST:
        count = tl.maximum(tl.sum(_left(work, 0, SIZE)), 1)
        if is_mean != 0:
            _divide(slope, entropy_slope, rows * cols, count, SIZE)
        if part == 0:
            for left in range(tl.program_id(1) * COLS, cols, tl.num_programs(1) * COLS):
                col = left + tl.arange(0, COLS)[None, :]
                each, exists = _of_column(work, tl.arange(0, ROWS)[:, None], col, cols)
                _, first, second = _add_ratios(
                    _no_ratios(COLS),
                    tl.load(each, mask=exists, other=LOWEST).to(tl.float32),
                    tl.load(each + 1, mask=exists, other=0).to(tl.float32),
                    tl.load(each + 2, mask=exists, other=0).to(tl.float32),
                )
                size = _down(tl.load(each + 3, mask=exists, other=0)).to(tl.float32)
                tl.store(ess + col, tl.where(size > 0, first * first / (second * size), 0), mask=col < cols)
        if _grid()[0] == 0:
            divisor = tl.where(is_mean != 0, count, 1)
            all_entropy, all_ratios = tl.sum(_left(work, 2, SIZE)), tl.sum(_left(work, 5, SIZE))
            largest = tl.exp(tl.max(_left(work, 6, SIZE, LOWEST)).to(tl.float32))
            tl.store(objective, -tl.sum(_left(work, 1, SIZE)) / divisor)
            tl.store(bonus, -coeff * all_entropy / divisor)
            tl.store(clip_fraction, tl.sum(_left(work, 3, SIZE)) / count)
            tl.store(kl, -tl.sum(_left(work, 4, SIZE)) / count)
            tl.store(max_ratio, tl.where(all_ratios == all_ratios, largest, float("nan")))  # `max` skips NaN
            tl.store(mean_ratio, all_ratios / count)
            tl.store(mean_entropy, all_entropy / count)


@triton.jit
def _distance(error, kind):
    """The L1 (0), squared (1) or smooth L1 (2) distance, with its first and second derivative."""
    size, factor = tl.abs(error), tl.where(kind == 1, 2.0, 1.0)
    is_square = tl.where(size >= 1, kind % 2, kind) != 0
    sign = (error > 0).to(tl.float32) - (error < 0).to(tl.float32)
    term = tl.where(is_square, factor / 2 * error * error, size - tl.where(kind == 2, 0.5, 0.0))
    return term, tl.where(is_square, factor * error, sign), tl.where(is_square, factor, 0.0)


@Kernel
def value_loss(
    stage, rows, cols, work, valid, has_valid,
    value, target, old, clip, coeff, has_old, has_coeff, is_mean, kind,
    slope, curvature, explained, loss, clip_fraction,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = ROWS * COLS
    part, parts = tl.program_id(0), tl.num_programs(0)
    if stage != SECOND:
        weight = tl.load(coeff, mask=has_coeff != 0, other=1)
        reach = tl.load(clip, mask=has_old != 0, other=0)
        zeros = tl.zeros((ROWS, COLS), tl.float32)
        counts, terms, clips = zeros, zeros, zeros
        for left in range(tl.program_id(1) * COLS, cols, tl.num_programs(1) * COLS):
            col, errors, targets = left + tl.arange(0, COLS)[None, :], _no_moments(COLS), _no_moments(COLS)
            for top in range(part * ROWS, rows, parts * ROWS):
                at, inside, used = _tile(top, col, rows, cols, valid, has_valid, ROWS)
                new = tl.load(value + at, mask=used, other=0)
                wanted = tl.load(target + at, mask=used, other=0)
                term, first, second = _distance(new - wanted, kind)
                if has_old != 0:
                    before = tl.load(old + at, mask=used, other=0)
                    step = _least(_most(new - before, -reach), reach)
                    is_free = step == new - before
                    other, other_first, other_second = _distance(before + step - wanted, kind)
                    share = tl.where(term == other, 0.5, 1.0)  # as `torch.maximum` shares a gradient
                    mine, theirs = tl.where(term < other, 0.0, share), tl.where(term > other, 0.0, share)
                    first = mine * first + tl.where(is_free, theirs * other_first, 0)
                    second = mine * second + tl.where(is_free, theirs * other_second, 0)
                    term, clips = _most(term, other), clips + (used & ~is_free).to(tl.float32)
                tl.store(slope + at, tl.where(used, weight * first, 0), mask=inside)
                tl.store(curvature + at, tl.where(used, weight * second, 0), mask=inside)
                counts, terms = counts + used.to(tl.float32), terms + tl.where(used, weight * term, 0)
                errors = _add_moments(errors, new - wanted, used)
                targets = _add_moments(targets, wanted, used)
            own, is_own = _of_column(work, part, col, cols)
            _leave_three(own, is_own, errors)
            _leave_three(own + 3, is_own, targets)
        _leave(work, 0, counts)
        _leave(work, 1, terms)
        _leave(work, 2, clips)
    tl.debug_barrier()
    if stage != FIRST:
        count = tl.maximum(tl.sum(_left(work, 0, SIZE)), 1)
        if is_mean != 0:
            _divide(slope, curvature, rows * cols, count, SIZE)
        if part == 0:
            for left in range(tl.program_id(1) * COLS, cols, tl.num_programs(1) * COLS):
                col = left + tl.arange(0, COLS)[None, :]
                each, exists = _of_column(work, tl.arange(0, ROWS)[:, None], col, cols)
                size, _, residual = _pooled_moments(each, exists)
                spread = _pooled_moments(each + 3, exists)[2] + _EPSILON * size
                tl.store(explained + col, tl.where(size > 0, 1 - residual / spread, 0), mask=col < cols)
        if _grid()[0] == 0:
            tl.store(loss, tl.sum(_left(work, 1, SIZE)) / tl.where(is_mean != 0, count, 1))
            tl.store(clip_fraction, tl.sum(_left(work, 2, SIZE)) / count)


@Kernel
def normalized_advantage(
    stage, rows, cols, work, valid, has_valid, advantage, floor, less, scores,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    part, parts = tl.program_id(0), tl.num_programs(0)
    for left in range(tl.program_id(1) * COLS, cols, tl.num_programs(1) * COLS):
        col = left + tl.arange(0, COLS)[None, :]
        if stage != SECOND:
            moments = _no_moments(COLS)
            for top in range(part * ROWS, rows, parts * ROWS):
                at, inside, used = _tile(top, col, rows, cols, valid, has_valid, ROWS)
                moments = _add_moments(moments, tl.load(advantage + at, mask=inside), used)
            own, is_own = _of_column(work, part, col, cols)
            _leave_three(own, is_own, moments)
        tl.debug_barrier()
        if stage != FIRST:
            each, exists = _of_column(work, tl.arange(0, ROWS)[:, None], col, cols)
            count, mean, squares = _pooled_moments(each, exists)
            deviation = tl.sqrt(squares / tl.maximum(count - less, 1))
            scale = 1 / tl.where(deviation < floor, floor, deviation)
            for top in range(part * ROWS, rows, parts * ROWS):
                at, inside, used = _tile(top, col, rows, cols, valid, 0, ROWS)
                tile = tl.load(advantage + at, mask=inside)
                tl.store(scores + at, tl.where(count > less, (tile - mean) * scale, tile), mask=inside)
