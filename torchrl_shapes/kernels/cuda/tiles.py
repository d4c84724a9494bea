"""How the rows are cut into tiles, and the tiles shared among programs."""

import functools
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    """A program takes `cols` slots at a time, from one head of each of `rows` rows or from `heads` of one."""

    rows: int
    heads: int
    cols: int
    warps: int


# Each serves heads up to a mean width. A reduction within one warp needs no barrier.
_BY_WIDTH = (
    (24, Tile(16, 1, 8, 1)),
    (256, Tile(4, 1, 64, 1)),
    (1536, Tile(1, 1, 512, 1)),
    (16384, Tile(1, 1, 1024, 2)),
)
_LONG = Tile(1, 1, 8192, 16)
_MANY_HEADS = Tile(1, 256, 8, 16)
_MANY = 64  # heads
_ENOUGH_WARPS = 8192  # about what the largest devices hold at once
_WIDE_LOAD = 16  # bytes

# An `nvec` for each variant of the kernels: every tile, aligned or not, and in one piece or several.
_EXAMPLES = (
    *((n,) for n in (7, 50, 100, 301, 304, 600, 601, 2048, 16392, 16393)),
    (3, 20),
    (3, 3501),
    (3, 2, 4) * 90,
    (3, 2, 9) * 90,
)


class Heads(NamedTuple):
    """What a launch needs to know of `nvec`. `divisor` divides every width."""

    tile: Tile
    widest: int
    divisor: int


@functools.lru_cache(256)
def plan(nvec: tuple[int, ...]) -> Heads:
    """The tile does not depend on the number of rows, so neither does a row's result."""
    mean = sum(nvec) / len(nvec)
    tile = next((tile for width, tile in _BY_WIDTH if mean <= width), _LONG)
    if len(nvec) >= _MANY and tile.cols == _MANY_HEADS.cols:
        tile = _MANY_HEADS
    return Heads(tile, max(nvec), gcd(*nvec))


def variants(nvec: tuple[int, ...] | None) -> list[tuple[int, ...]]:
    """Small `nvec` that between them reach each variant that this one can run. With None, every variant."""
    return [example for example in _EXAMPLES if nvec is None or plan(example).tile == plan(nvec).tile]


def alignment(heads: Heads, tables: list[Tensor]) -> int:
    """The slots in one wide load, if every head of every row of `tables [*, n]` starts at one. Else 1."""
    slots = _WIDE_LOAD // tables[0].element_size()
    if heads.tile.rows * heads.tile.heads > 1 or heads.divisor % slots:
        return 1
    tables = [x for x in tables if x.dtype != torch.int32]  # a mask in words is read bit by bit
    return 1 if any(x.data_ptr() % _WIDE_LOAD or x.stride(0) % slots for x in tables) else slots


def grid(heads: Heads, count: int, rows: int, is_split: bool) -> tuple[int, int, int]:
    """Programs along the rows, the `count` heads and the slots. A kernel that sums nothing `is_split`."""
    tile, along_rows = heads.tile, -(-rows // heads.tile.rows)
    spare = max(1, _ENOUGH_WARPS // (along_rows * tile.warps)) if is_split else 1
    along_heads = min(spare, -(-count // tile.heads))
    return along_rows, along_heads, min(spare // along_heads, -(-heads.widest // tile.cols))
