"""Hands the tensors of the fused losses and of the scan to the loops of `objectives.py`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from ..pointers import BOOL, FLOAT32, readable
from ..scan_reference import result_dtype
from ..scan_tables import checked
from . import objectives
from .memory import CPU

_FLOAT = np.dtype(np.float32)
_SCANNED = {torch.float32: np.float32(0), torch.float64: np.float64(0)}  # their types pick the loop


def clipped_objective(
    valid: Tensor | None,
    log_prob: Tensor,
    entropy: Tensor | None,
    stored: Tensor,
    advantage: Tensor,
    below: Tensor,
    above: Tensor,
    entropy_coeff: Tensor | None,
    is_mean: bool,
    forbids: bool,
) -> tuple[dict[str, Tensor], Tensor, tuple[Tensor, ...]] | None:
    """Return the ratio's metrics, the mean entropy, and the two losses with their slopes `[*S]`.

    None leaves the call to the reference, as for any number that is not finite. So `forbids` is not needed.
    """
    size = log_prob.shape
    valid = None if valid is None else readable("loss mask", valid, BOOL, size, CPU)
    log_prob = readable("log-prob", log_prob, FLOAT32, size, CPU)
    entropy = None if entropy is None else readable("entropy", entropy, FLOAT32, size, CPU)
    stored = readable("stored log-prob", stored, FLOAT32, size, CPU)
    advantage = readable("advantage", advantage, FLOAT32, (*size, 1), CPU)
    slope, entropy_slope = torch.empty_like(log_prob), torch.empty_like(log_prob)
    ess, found = np.empty(size[1:], _FLOAT), np.empty(7, _FLOAT)
    if not objectives.clipped_objective(
        log_prob.numel(),
        0 if valid is None else valid.data_ptr(),
        (
            log_prob.data_ptr(),
            0 if entropy is None else entropy.data_ptr(),
            stored.data_ptr(),
            advantage.data_ptr(),
        ),
        (slope.data_ptr(), entropy_slope.data_ptr()),
        float(below.item()),
        float(above.item()),
        0.0 if entropy_coeff is None else float(entropy_coeff.item()),
        is_mean,
        ess.ravel(),
        found,
    ):
        return None
    out = {
        "clip_fraction": from_numpy(found[2, ...]),
        "kl_approx": from_numpy(found[3, ...]),
        "ESS": from_numpy(ess),
        "max_ratio": from_numpy(found[4, ...]),
        "mean_ratio": from_numpy(found[5, ...]),
    }
    losses = from_numpy(found[0, ...]), from_numpy(found[1, ...]), slope, entropy_slope
    return out, from_numpy(found[6, ...]), losses


def value_loss(
    valid: Tensor | None,
    value: Tensor,
    target: Tensor,
    old: Tensor | None,
    clip: Tensor | None,
    coeff: Tensor | None,
    is_mean: bool,
    kind: int,
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]] | None:
    """Return the clip fraction, the explained variance, and the loss with its two derivatives `[*S, 1]`.

    None leaves the call to the reference. `kind` is a place in `loss_reference.DISTANCES`.
    """
    size = value.shape
    valid = None if valid is None else readable("loss mask", valid, BOOL, size[:-1], CPU)
    value = readable("value", value, FLOAT32, size, CPU)
    target = readable("value target", target, FLOAT32, size, CPU)
    old = None if old is None else readable("stored value", old, FLOAT32, size, CPU)
    slope, curvature = torch.empty_like(value), torch.empty_like(value)
    explained, found = np.empty(size[1:], _FLOAT), np.empty(2, _FLOAT)
    if not objectives.value_loss(
        value.numel(),
        0 if valid is None else valid.data_ptr(),
        (value.data_ptr(), target.data_ptr(), 0 if old is None else old.data_ptr()),
        (slope.data_ptr(), curvature.data_ptr()),
        0.0 if clip is None else float(clip.item()),
        1.0 if coeff is None else float(coeff.item()),
        is_mean,
        kind,
        explained.ravel(),
        found,
    ):
        return None
    return from_numpy(found[1, ...]), from_numpy(explained), (from_numpy(found[0, ...]), slope, curvature)


def normalized_advantage(
    valid: Tensor | None, advantage: Tensor, columns: int, floor: float, less: int
) -> Tensor:
    """Standardise each column of `advantage`, viewed as `[rows, columns]`."""
    size = advantage.shape
    valid = None if valid is None else readable("loss mask", valid, BOOL, size[:-1], CPU)
    advantage = readable("advantage", advantage, FLOAT32, (*size[:-1], 1), CPU)
    scores = torch.empty_like(advantage)
    tables = 0 if valid is None else valid.data_ptr(), advantage.data_ptr(), scores.data_ptr()
    objectives.normalized_advantage(advantage.numel(), columns, *tables, float(floor), less)
    return scores


def scan(tables: tuple[Any, ...], axis: int) -> tuple[Tensor, Tensor] | None:
    """Return the advantage and the target, from the tables of `scan_tables`. With no value they are one.

    None leaves the call to the reference.
    """
    dtype = result_dtype(*tables[:3])
    held, layout = checked(tables, axis, CPU, dtype)
    if layout is None:
        return None
    advantage = tables[0].new_empty(tables[0].shape, dtype=dtype)
    target = advantage if tables[1] is None else torch.empty_like(advantage)
    addresses = [0 if x is None else x.data_ptr() for x in (*held, advantage, target)]
    (size, strides), like = layout, _SCANNED[dtype]
    views = tuple(zip(addresses, (*strides, strides[-1]), strict=True))
    objectives.scan(size, views, like, None if tables[1] is None else like)
    return advantage, target
