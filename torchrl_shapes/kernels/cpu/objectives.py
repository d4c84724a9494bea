"""The loops of value estimators and losses.

They take tensors by address, since `Tensor.numpy()` would leave the caller's storage unable to be resized.
"""

from math import exp, inf, isfinite, log1p, sqrt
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
def _count(valid: Any, size: int) -> int:
    """The valid rows, or 1 if there are none. An empty `valid` is all True."""
    count = 0 if valid.size else size
    for at in range(valid.size):
        count += valid[at]
    return max(count, 1)


@helper
def _are_finite(numbers: Any) -> bool:
    total = 0.0
    for number in numbers:
        total += number
    return isfinite(total)


@loop
def clipped_objective(
    size: int,
    mask: int,
    tables: Any,
    slopes: Any,
    below: float,
    above: float,
    entropy_coeff: float,
    is_mean: bool,
    ess: Any,
    found: Any,
) -> bool:
    """Returns whether the results hold. `found` gets the two losses, and then the metrics but for `ess`."""
    valid, log_prob = _flat(mask, boolean, size), _flat(tables[0], float32, size)
    entropy, stored = _flat(tables[1], float32, size), _flat(tables[2], float32, size)
    advantage = _flat(tables[3], float32, size)
    slope, entropy_slope = _flat(slopes[0], float32, size), _flat(slopes[1], float32, size)
    count = _count(valid, size)
    scale = 1 / count if is_mean else 1.0
    low, high = np.float32(-inf if below >= 1 else log1p(-below)), np.float32(log1p(above))
    bottom, top = exp(np.float64(low)), exp(np.float64(high))
    gain = entropies = clipped = drift = largest = ratios = 0.0
    for column in range(len(ess)):
        rows = first = second = 0.0
        for at in range(column, size, len(ess)):
            if valid.size and not valid[at]:
                slope[at] = entropy_slope[at] = 0
                continue
            log_ratio, weight = log_prob[at] - stored[at], advantage[at]
            ratio = exp(np.float64(log_ratio))
            held = min(ratio, top) if weight > 0 else max(ratio, bottom)
            gain += held * weight
            slope[at], entropy_slope[at] = -scale * ratio * weight * (held == ratio), -scale * entropy_coeff
            clipped += (log_ratio < low) | (log_ratio > high)
            drift, largest = drift + log_ratio, max(largest, ratio)
            rows, first, second = rows + 1, first + ratio, second + ratio * ratio
            entropies += entropy[at] if entropy.size else 0
        if rows and second < 1e-300:  # it has lost digits
            return False
        ess[column] = first * first / (second * rows) if rows else 0
        ratios += first
    found[0], found[1] = -scale * gain, -scale * entropy_coeff * entropies
    found[2], found[3], found[4] = clipped / count, -drift / count, largest
    found[5], found[6] = ratios / count, entropies / count
    return _are_finite(found) and bottom <= top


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
    mask: int,
    tables: Any,
    derivatives: Any,
    clip: float,
    coeff: float,
    is_mean: bool,
    kind: int,
    explained: Any,
    found: Any,
) -> bool:
    """Returns whether the results hold. `found` gets the loss and the clip fraction."""
    valid, value = _flat(mask, boolean, size), _flat(tables[0], float32, size)
    target, old = _flat(tables[1], float32, size), _flat(tables[2], float32, size)
    slope, curvature = _flat(derivatives[0], float32, size), _flat(derivatives[1], float32, size)
    count, reach = _count(valid, size), np.float32(clip)
    scale = coeff / count if is_mean else coeff
    loss = clipped = 0.0
    for column in range(len(explained)):
        rows = errors = targets = residual = spread = 0.0
        for at in range(column, size, len(explained)):
            if valid.size and not valid[at]:
                slope[at] = curvature[at] = 0
                continue
            error, share = np.float64(value[at] - target[at]), scale
            term, first, second = _distance(error, kind)
            if old.size and not abs(value[at] - old[at]) <= reach:
                held = old[at] + (reach if value[at] > old[at] else -reach)
                other = _distance(np.float64(held - target[at]), kind)[0]
                share *= ((term > other) + (term >= other)) / 2  # as `torch.maximum` shares a gradient
                term, clipped = term if term >= other else other, clipped + 1
            rows, loss, errors, targets = rows + 1, loss + term, errors + error, targets + target[at]
            slope[at], curvature[at] = share * first, share * second
        mean_error, mean_target = errors / rows, targets / rows
        for at in range(column, size, len(explained)):
            if not valid.size or valid[at]:
                residual += (value[at] - target[at] - mean_error) ** 2
                spread += (target[at] - mean_target) ** 2
        explained[column] = 1 - residual / (spread + _EPSILON * rows) if rows else 0
    found[0], found[1] = scale * loss, clipped / count
    return _are_finite(found) and _are_finite(explained) and clip >= 0


@loop
def normalized_advantage(
    size: int, columns: int, mask: int, table: int, out: int, floor: float, less: int
) -> None:
    valid, advantage = _flat(mask, boolean, size), _flat(table, float32, size)
    scores = _flat(out, float32, size)
    for column in range(columns):
        rows = total = squares = 0.0
        for at in range(column, size, columns):
            if not valid.size or valid[at]:
                rows, total = rows + 1, total + advantage[at]
        mean = total / max(rows, 1)
        for at in range(column, size, columns):
            if not valid.size or valid[at]:
                squares += (advantage[at] - mean) ** 2
        deviation = sqrt(squares / max(rows - less, 1))
        scale = 1 / (floor if deviation < floor else deviation)
        for at in range(column, size, columns):
            scores[at] = (advantage[at] - mean) * scale if rows > less else advantage[at]
