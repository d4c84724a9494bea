"""The loops of value estimators and losses. They take NumPy arrays, and follow no raw pointer."""

from typing import Any

from .compiling import loop


@loop
def reverse_scan(out: Any, decay: Any) -> None:
    """In place, along the middle axis of `[outer, time, inner]`."""
    for row in range(out.shape[0]):
        for step in range(out.shape[1] - 2, -1, -1):
            for lane in range(out.shape[2]):
                if decay[row, step, lane] != 0:
                    out[row, step, lane] += decay[row, step, lane] * out[row, step + 1, lane]
