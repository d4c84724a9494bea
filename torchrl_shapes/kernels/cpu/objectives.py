"""The loops of value estimators and losses.

They take tensors by address, since `Tensor.numpy()` would leave the caller's storage unable to be resized.
"""

from math import exp, isfinite
from typing import Any

import numpy as np
from numba import boolean, carray, float32

from .compiling import helper, loop
from .simd import pointer

_EPSILON = float(np.finfo(np.float32).eps)


@helper
def _flat(address: int, like: Any, size: int) -> Any:
    """The array at `address`, which is empty for a tensor that was not given."""
    return carray(pointer(address, like, 0), size if address else 0)


@loop
def reverse_scan(shape: Any, tensors: Any, like: Any, decay_like: Any) -> None:
    """In place, along the middle axis of `[outer, time, inner]`. Rows take turns, since each step waits."""
    out, decay = (
        carray(pointer(tensors[0], like, 0), shape),
        carray(pointer(tensors[1], decay_like, 0), shape),
    )
    stops = carray(pointer(tensors[2], boolean, 0), shape)
    for first in range(0, out.shape[0], 8):
        for step in range(out.shape[1] - 2, -1, -1):
            for lane in range(out.shape[2]):
                for row in range(first, min(first + 8, out.shape[0])):
                    factor, later = decay[row, step, lane], out[row, step + 1, lane]
                    is_cut = stops[row, step, lane] | (factor == 0)
                    out[row, step, lane] += factor * (np.float32(0) if is_cut else later)


@helper
def _counts(valid: Any, size: int, columns: int) -> Any:
    """The valid rows of each column, in a flat table of `size` places. An empty `valid` is all True."""
    counts = np.empty(columns)
    for column in range(columns):
        counts[column] = 0 if valid.size else size // columns
        for at in range(column, valid.size, columns):
            counts[column] += valid[at]
    return counts


@helper
def _total(numbers: Any) -> Any:
    total = 0.0
    for number in numbers:
        total += number
    return total


@loop
def clipped_objective(
    size: int,
    tensors: Any,
    entropy_coeff: float,
    is_mean: bool,
    low: float,
    high: float,
    slopes: Any,
    share: Any,
    found: Any,
) -> bool:
    """See `loss_ops`. Returns whether all results are finite.

    Args:
        slopes: gets the gradient of the objective in `log_prob`, and of the entropy's loss in `entropy`.
        share: gets the effective sample size of each column.
        found: gets those two losses, the clip fraction, the KL, the largest and mean ratio, and the entropy.
    """
    valid, stored = _flat(tensors[0], boolean, size), _flat(tensors[1], float32, size)
    advantage, log_prob = _flat(tensors[2], float32, size), _flat(tensors[3], float32, size)
    entropy, columns = _flat(tensors[4], float32, size), len(share)
    counts = _counts(valid, size, columns)
    count = max(_total(counts), 1.0)
    scale = 1 / count if is_mean else 1.0
    bottom, top = exp(low), exp(high)
    gain = entropies = clipped = drift = largest = ratios = 0.0
    for column in range(columns):
        first = second = 0.0
        for at in range(column, size, columns):
            slopes[0, at] = slopes[1, at] = 0
            if valid.size and not valid[at]:
                continue
            log_ratio, weight = np.float64(log_prob[at] - stored[at]), advantage[at]
            ratio = exp(log_ratio)
            held = min(ratio, top) if weight > 0 else max(ratio, bottom)
            gain += held * weight
            slopes[0, at] = -scale * ratio * weight * (held == ratio)
            clipped += (log_ratio < low) | (log_ratio > high)
            drift, largest = drift + log_ratio, max(largest, ratio)
            first, second = first + ratio, second + ratio * ratio
            entropies += entropy[at]
            slopes[1, at] = -scale * entropy_coeff
        share[column] = first * first / (second * counts[column]) if counts[column] else 0
        ratios += first
    found[0], found[1] = -scale * gain, -scale * entropy_coeff * entropies
    found[2], found[3], found[4] = clipped / count, -drift / count, largest
    found[5], found[6] = ratios / count, entropies / count
    return isfinite(_total(found) + _total(share)) and low <= high


@helper
def _distance(error: float, kind: int) -> tuple[float, float, float]:
    """The L1 (0), squared (1) or smooth L1 (2) distance, with its first and second derivative."""
    if kind == 1:
        return error * error, 2 * error, 2.0
    if kind == 2 and abs(error) < 1:
        return error * error / 2, error, 1.0
    return abs(error) - (kind == 2) / 2, (error > 0) * 1.0 - (error < 0), 0.0


@loop
def value_loss(
    size: int,
    tensors: Any,
    clip: float,
    coeff: float,
    is_mean: bool,
    kind: int,
    slopes: Any,
    share: Any,
    found: Any,
) -> bool:
    """See `loss_ops`. Returns whether all results are finite.

    Args:
        slopes: gets the first and second derivative of the loss in `value`.
        share: gets the explained variance of each column.
        found: gets the loss and the clip fraction.
    """
    valid, value = _flat(tensors[0], boolean, size), _flat(tensors[1], float32, size)
    target, old, columns = _flat(tensors[2], float32, size), _flat(tensors[3], float32, size), len(share)
    counts = _counts(valid, size, columns)
    count = max(_total(counts), 1.0)
    scale = coeff / count if is_mean else coeff
    loss = clipped = 0.0
    for column in range(columns):
        errors = targets = residual = spread = 0.0
        for at in range(column, size, columns):
            slopes[0, at] = slopes[1, at] = 0
            if valid.size and not valid[at]:
                continue
            error = np.float64(value[at] - target[at])
            term, slope, curvature = _distance(error, kind)
            moved = np.float64(value[at] - old[at]) if old.size else 0.0
            if old.size and not abs(moved) <= clip:
                clipped += 1
                other = _distance(old[at] + (clip if moved > 0 else -clip) - target[at], kind)[0]
                if not other <= term:
                    term, slope, curvature = other, 0.0, 0.0
            loss, errors, targets = loss + term, errors + error, targets + target[at]
            slopes[0, at], slopes[1, at] = scale * slope, scale * curvature
        mean_error, mean_target = errors / counts[column], targets / counts[column]
        for at in range(column, size, columns):
            if not valid.size or valid[at]:
                residual += (value[at] - target[at] - mean_error) ** 2
                spread += (target[at] - mean_target) ** 2
        share[column] = 1 - residual / (spread + _EPSILON * counts[column]) if counts[column] else 0
    found[0], found[1] = scale * loss, clipped / count
    return isfinite(_total(found) + _total(share))
