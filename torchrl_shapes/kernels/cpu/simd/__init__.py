"""A vector of 16 floats for Numba, which LLVM maps to one AVX-512, two AVX2 or four NEON registers.

Numba's auto-vectoriser gives up on masked reductions and on short rows.
"""

from .access import *  # noqa: F403
from .arithmetic import *  # noqa: F403
from .masks import *  # noqa: F403
from .transposing import transpose
from .vector import HAS_LANE_MASKS, LANES, PIECE
