"""Turns rows into columns, so that each lane can work on a short row of its own."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from .access import window
from .vector import HAS_LANE_MASKS, I32, LANES, PIECE, emits, shuffle


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """A square of `PIECE` pieces, by the shuffles that are one instruction each on this processor."""
    half = PIECE // 2
    if HAS_LANE_MASKS:
        zips = [[first + i // 2 + i % 2 * PIECE for i in range(PIECE)] for first in (0, half)]
        for _ in range(4):  # each round rotates the bits of (row, column) by one
            rows = [shuffle(builder, rows[i], rows[i + half], z) for i in range(half) for z in zips]
        return rows
    halves = [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    zips, columns = [[0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]], []
    for picks in halves:  # then the same rounds, on squares of four that lie side by side
        four = [shuffle(builder, rows[i], rows[i + half], picks) for i in range(half)]
        for _ in range(2):
            four = [shuffle(builder, four[i], four[i + 2], z) for i in range(2) for z in zips]
        columns += four
    return columns


@intrinsic
def transpose(_: Any, array: Any, start: Any) -> Any:
    """Turn `LANES` pieces of float32 at `array[start]` into `PIECE` vectors, in place."""

    def emit(builder: Any, array: Any, start: Any) -> None:
        first, squares = window(builder, array, start, PIECE)[0], LANES // PIECE
        addresses = [builder.gep(first, [I32(row)]) for row in range(LANES)]
        rows = [builder.load(address, align=1) for address in addresses]
        for square in range(squares):
            columns = _transposed(builder, rows[square * PIECE : (square + 1) * PIECE])
            for column, address in zip(columns, addresses[square::squares], strict=True):
                builder.store(column, address, align=1)

    return emits(types.none(array, types.intp), emit)
