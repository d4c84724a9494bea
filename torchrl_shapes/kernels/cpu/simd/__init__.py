"""A vector of 16 floats for Numba, which LLVM maps to one AVX-512, two AVX2 or four NEON registers.

Numba's auto-vectoriser gives up on masked reductions and on short rows.
"""

from .access import load, load_until, pointer, prefetch, store, store_one, store_piece
from .arithmetic import (
    EXP_FLOOR,
    add_at,
    at_most,
    exp,
    fma,
    get,
    lane_max,
    lane_sum,
    log,
    maximum,
    splat,
    where_equal,
)
from .masks import (
    idle_vectors,
    legal_bits,
    load_legal,
    load_legal_or_zero,
    load_one,
    load_piece,
    lowest_bit,
    mask_at,
)
from .transposing import transpose
from .vector import HAS_LANE_MASKS, LANES, PIECE
