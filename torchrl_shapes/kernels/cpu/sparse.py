"""The loops of `linear`. They work on a list of the legal slots, ordered by row or by column.

A list is `offsets [groups + 1]` and `members`: group `i` has `members[offsets[i]:offsets[i + 1]]`. Each sum
runs in the list's order, in one thread, so the number of threads changes no bit.
"""

from typing import Any

from numba import float32, int32, int64

from . import simd
from .compiling import helper, loop
from .load import RUN, row_of, scan, take
from .simd import LANES, fma, load, load_legal_or_zero, load_until, pointer, splat


@helper
def _list(addresses: Any) -> Any:
    return pointer(addresses[0], int64, 0), pointer(addresses[1], int32, 0)


@helper
def _member(table: int, members: Any, k: int, end: int, width: int) -> Any:
    """The row of `table` for member `k`. It asks for a later one, as the hardware cannot foresee the jump."""
    if k + 2 < end:
        for j in range(0, width, LANES):
            simd.prefetch(pointer(table, float32, members[k + 2] * width), j)
    return pointer(table, float32, members[k] * width)


@helper
def _dot(a: Any, b: Any, width: int) -> float:
    even, odd, j = splat(0), splat(0), 0
    while j + 2 * LANES <= width:
        even = fma(load(a, j), load(b, j), even)
        odd = fma(load(a, j + LANES), load(b, j + LANES), odd)
        j += 2 * LANES
    while j < width:
        even = fma(load_until(a, j, width), load_until(b, j, width), even)
        j += LANES
    return simd.lane_sum(even + odd)


@helper
def _clear(out: Any, width: int) -> None:
    """Zero a row just before it is used, so that the table passes through the cache only once."""
    for j in range(0, width, LANES):
        simd.store(out, j, width, splat(0))


@helper
def _add_scaled(out: Any, scale: Any, row: Any, width: int) -> None:
    j = 0
    while j + LANES <= width:
        simd.store(out, j, j + LANES, fma(scale, load(row, j), load(out, j)))
        j += LANES
    if j < width:
        simd.store(out, j, width, fma(scale, load_until(row, j, width), load_until(out, j, width)))


@loop
def list_by_row(inputs: Any, rows: int, n: int, room: int, by_row: Any) -> int:
    """List and count each row's legal slots, until there are more than `room`. It needs `room + n` places."""
    offsets, members = _list(by_row)
    count = offsets[0] = 0
    for row in range(rows):
        legal = row_of(inputs, row)[1]
        for run in range(0, n, RUN):
            busy = scan(legal, run, n)[0]
            while busy:
                j, end, busy = take(run, busy)
                while j < end:
                    slots = simd.legal_bits(legal, j, n)
                    while slots:
                        members[count] = j + simd.lowest_bit(slots)
                        count, slots = count + 1, slots & (slots - 1)
                    j += LANES
        if count > room:
            break
        offsets[row + 1] = count
    return count


@loop
def list_by_column(rows: int, n: int, by_row: Any, values: int, by_column: Any, moved: int) -> None:
    """Sort a list and its `values` by column, stably. `offsets` needs `n + 2` zeros."""
    (offsets, members), (starts, owners) = _list(by_row), _list(by_column)
    for k in range(offsets[rows]):
        starts[members[k] + 2] += 1
    for column in range(n):
        starts[column + 2] += starts[column + 1]
    for row in range(rows):
        for k in range(offsets[row], offsets[row + 1]):
            place = starts[members[k] + 1]
            starts[members[k] + 1], owners[place] = place + 1, row
            pointer(moved, float32, 0)[place] = pointer(values, float32, 0)[k]


@loop
def products(first: int, last: int, by_row: Any, n: int, width: int, tensors: Any) -> None:
    """Write the hidden row times a slot's weights in each legal slot, and 0 in the others."""
    (offsets, members), (hidden, weight, bias, logits) = _list(by_row), tensors
    for row in range(first, last):
        features, out = pointer(hidden, float32, row * width), pointer(logits, float32, row * n)
        _clear(out, n)
        for k in range(offsets[row], offsets[row + 1]):
            product = _dot(features, _member(weight, members, k, offsets[last], width), width)
            out[members[k]] = product + (pointer(bias, float32, members[k])[0] if bias else float32(0))


@loop
def gather(rows: int, by_row: Any, table: int, stride: int, values: int) -> None:
    """Copy the listed slots of `table` to `values`."""
    offsets, members = _list(by_row)
    for row in range(rows):
        for k in range(offsets[row], offsets[row + 1]):
            pointer(values, float32, k)[0] = pointer(table, float32, row * stride + members[k])[0]


@loop
def weighted_sums(first: int, last: int, listed: Any, width: int, tensors: Any) -> None:
    """For each group, sum its members' rows of a table times their values. Also sum the values."""
    (offsets, members), (values, table, sums, totals) = _list(listed), tensors
    for group in range(first, last):
        out, total = pointer(sums, float32, group * width), 0.0
        _clear(out, width)
        for k in range(offsets[group], offsets[group + 1]):
            value = pointer(values, float32, k)[0]
            _add_scaled(out, splat(value), _member(table, members, k, offsets[last], width), width)
            total += value
        if totals:
            pointer(totals, float32, group)[0] = total


@loop
def finish(first: int, last: int, inputs: Any, n: int, bias: int) -> None:
    """After a dense product, add the bias in legal slots and write 0 in the others."""
    for row in range(first, last):
        x, legal = row_of(inputs, row)
        for j in range(0, n, LANES):
            simd.prefetch(x, j + RUN)
            value = load_legal_or_zero(x, legal, j, n)
            if bias:
                value = value + load_legal_or_zero(pointer(bias, float32, 0), legal, j, n)
            simd.store(x, j, n, value)


@loop
def survey(inputs: Any, rows: int, n: int, totals: int) -> Any:
    """Sum each column's legal slots. Returns whether a masked slot is not 0, and whether a row is empty."""
    strays, has_empty_row, out = splat(0), False, pointer(totals, float32, 0)
    for row in range(rows):
        (x, legal), slots = row_of(inputs, row), 0
        for j in range(0, n, LANES):
            simd.prefetch(x, j + RUN)
            kept = load_legal_or_zero(x, legal, j, n)
            strays = simd.where_equal(kept, load_until(x, j, n), strays, splat(1))
            slots |= simd.legal_bits(legal, j, n)
            if totals:
                simd.store(out, j, n, load_until(out, j, n) + kept)
        has_empty_row |= slots == 0
    return simd.lane_sum(strays) > 0, has_empty_row
