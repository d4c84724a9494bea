"""The loops of value estimators and losses.

They take tensors by address, since `Tensor.numpy()` would leave the caller's storage unable to be resized.
"""

from math import exp, inf, isfinite, log1p, sqrt
from typing import Any

import numpy as np
from numba import boolean, carray, float32, uint8

from .compiling import helper, loop
from .simd import pointer

_EPSILON = float(np.finfo(np.float32).eps)


@helper
def _flat(address: int, like: Any, size: int) -> Any:
    """The array at `address`, which is empty for a tensor that was not given."""
    return carray(pointer(address, like, 0), size if address else 0)


@helper
def _at(table: Any, like: Any, place: Any) -> Any:
    address, steps = table
    offset = place[0] * steps[0] + place[1] * steps[1] + place[2] * steps[2] + place[3] * steps[3]
    return pointer(address, like, offset)


@helper
def _is_set(table: Any, place: Any) -> bool:
    return _at(table, uint8, place)[0] != 0


@helper
def _step(tables: Any, like: Any, value_like: Any, place: Any, later: Any, has_later: bool) -> Any:
    """Write the results of one place, and return its advantage. `later` is that of the next step."""
    reward, value, next_value, terminated, done, cuts, valid, discount, lmbda, advantage, target = tables
    is_gae = value_like is not None
    has_cuts, has_valid = is_gae and cuts[0] != 0, is_gae and valid[0] != 0
    total = baseline = np.float32(0)
    if not has_valid or _is_set(valid, place):
        total, decay = _at(reward, like, place)[0], _at(discount, like, place)[0]
        if is_gae:
            bootstrap = np.float32(0) if _is_set(terminated, place) else _at(next_value, like, place)[0]
            baseline = _at(value, like, place)[0]
            total, decay = total + decay * bootstrap - baseline, decay * _at(lmbda, like, place)[0]
        has_later = has_later and (not has_valid or _is_set(valid, (place[0] + 1, *place[1:])))
        if has_later and decay != 0 and not (_is_set(done, place) or (has_cuts and _is_set(cuts, place))):
            total += decay * later
    _at(advantage, like, place)[0] = total
    if is_gae:
        _at(target, like, place)[0] = total + baseline
    return total


@loop
def scan(size: Any, tables: Any, like: Any, value_like: Any) -> None:
    """Over `[time, outer, middle, inner]`. A table is its address, or 0 if it is absent, and its strides.

    None for `value_like` picks a faster loop, for a plain scan.
    """
    last, advantage = size[0] - 1, tables[9]
    if advantage[1][0] < 16:  # a lane's steps are close in memory
        for outer, middle, inner in np.ndindex(size[1:]):
            later = like
            for step in range(last, -1, -1):
                later = _step(tables, like, value_like, (step, outer, middle, inner), later, step < last)
        return
    for outer, back, middle in np.ndindex((size[1], size[0], size[2])):
        for inner in range(size[3]):
            later = _at(advantage, like, (last - back + 1, outer, middle, inner))[0] if back else like
            _step(tables, like, value_like, (last - back, outer, middle, inner), later, back > 0)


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
def clipped_objective(size: int, tables: Any, settings: Any, is_mean: bool, ess: Any, found: Any) -> bool:
    """Returns whether the results hold. `found` gets the two losses, and then the metrics but for `ess`."""
    valid, log_prob = _flat(tables[0], boolean, size), _flat(tables[1], float32, size)
    entropy, stored = _flat(tables[2], float32, size), _flat(tables[3], float32, size)
    advantage = _flat(tables[4], float32, size)
    slope, entropy_slope = _flat(tables[5], float32, size), _flat(tables[6], float32, size)
    count, (below, above, entropy_coeff) = _count(valid, size), settings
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
    size: int, tables: Any, settings: Any, is_mean: bool, kind: int, explained: Any, found: Any
) -> bool:
    """Returns whether the results hold. `found` gets the loss and the clip fraction."""
    valid, value = _flat(tables[0], boolean, size), _flat(tables[1], float32, size)
    target, old = _flat(tables[2], float32, size), _flat(tables[3], float32, size)
    slope, curvature = _flat(tables[4], float32, size), _flat(tables[5], float32, size)
    count, (clip, coeff) = _count(valid, size), settings
    reach, scale = np.float32(clip), coeff / count if is_mean else coeff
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
def normalized_advantage(size: int, columns: int, tables: Any, floor: float, less: int) -> None:
    valid, advantage = _flat(tables[0], boolean, size), _flat(tables[1], float32, size)
    scores = _flat(tables[2], float32, size)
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
