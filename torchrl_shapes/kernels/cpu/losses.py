"""Hands the tensors of the fused losses and of the scan to the loops of `objectives.py`."""

import numpy as np
import torch
from torch import Tensor, from_numpy

from ..loss_reference import Tables
from ..scan_reference import result_dtype
from ..scan_tables import checked
from . import objectives
from .memory import CPU, addresses

_FLOAT, _ABSENT = np.dtype(np.float32), torch.empty(0, device=CPU)  # whose address is 0
_SCANNED = {torch.float32: np.float32(0), torch.float64: np.float64(0)}  # their types pick the loop


def clipped_objective(tables: Tables, settings: Tables, is_mean: bool, forbids: bool) -> Tables | None:
    """Return the ratio's metrics, the mean entropy, and the two losses with their slopes `[*S]`.

    None leaves the call to the reference, as for any number that is not finite. So `forbids` is not needed.
    """
    log_prob, (below, above, coeff) = tables[1], settings
    slopes = torch.empty_like(log_prob), torch.empty_like(log_prob)
    numbers = float(below.item()), float(above.item()), 0.0 if coeff is None else float(coeff.item())
    ess, found, at = np.empty(log_prob.shape[1:], _FLOAT), np.empty(7, _FLOAT), addresses(*tables, *slopes)
    if not objectives.clipped_objective(log_prob.numel(), at, numbers, is_mean, ess.ravel(), found):
        return None
    objective, bonus, clipped, kl, largest, ratio, entropy = [from_numpy(found[i, ...]) for i in range(7)]
    out = {"clip_fraction": clipped, "kl_approx": kl, "ESS": from_numpy(ess)}
    return out | {"max_ratio": largest, "mean_ratio": ratio}, entropy, (objective, bonus, *slopes)


def value_loss(tables: Tables, settings: Tables, is_mean: bool, kind: int) -> Tables | None:
    """Return the clip fraction, the explained variance, and the loss with its two derivatives `[*S, 1]`.

    None leaves the call to the reference. `kind` is a place in `loss_reference.DISTANCES`.
    """
    value, (clip, coeff) = tables[1], settings
    slopes = torch.empty_like(value), torch.empty_like(value)
    numbers = 0.0 if clip is None else float(clip.item()), 1.0 if coeff is None else float(coeff.item())
    explained, found, at = np.empty(value.shape[1:], _FLOAT), np.empty(2, _FLOAT), addresses(*tables, *slopes)
    if not objectives.value_loss(value.numel(), at, numbers, is_mean, kind, explained.ravel(), found):
        return None
    return from_numpy(found[1, ...]), from_numpy(explained), (from_numpy(found[0, ...]), *slopes)


def normalized_advantage(tables: Tables, _: Tables, columns: int, floor: float, less: int) -> Tensor:
    """Standardise each column of the advantage, viewed as `[rows, columns]`."""
    scores = torch.empty_like(tables[1])
    objectives.normalized_advantage(scores.numel(), columns, addresses(*tables, scores), floor, less)
    return scores


def scan(tables: Tables, axis: int) -> tuple[Tensor, Tensor] | None:
    """Return the advantage and the target, from the tables of `scan_tables`. With no value they are one.

    None leaves the call to the reference.
    """
    dtype = result_dtype(*tables[:3])
    held, layout = checked(tables, axis, CPU, dtype, _ABSENT)
    if layout is None:
        return None
    advantage = tables[0].new_empty(tables[0].shape, dtype=dtype)
    target = advantage if tables[1] is None else torch.empty_like(advantage)
    (size, strides), like = layout, _SCANNED[dtype]
    views = tuple(zip(map(Tensor.data_ptr, (*held, advantage, target)), (*strides, strides[-1]), strict=True))
    objectives.scan(size, views, like, None if tables[1] is None else like)
    return advantage, target
