"""Findings about what a loss returns: an error, numbers that are not finite, or no sign of the mask."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from .._tensors import join, label, parts
from .report import Finding
from .sandbox import attempt, describe, outcome, tensors
from .subject import BITMASK, Subject, is_encoded


def cannot_run(error: Exception) -> Finding:
    return Finding(
        "loss", "loss", describe(error), "The loss cannot run on this batch.", "Call it for the traceback."
    )


def not_finite(loss: Any, batch: Any) -> Iterator[Finding]:
    found = outcome(loss, batch)
    if isinstance(found, Exception):
        yield cannot_run(found)
    elif bad := [name for name, tensor in found.items() if not tensor.isfinite().all()]:
        yield Finding(
            "non-finite",
            "loss",
            f"NaN or infinity in {', '.join(bad[:3])}" + f" and {len(bad) - 3} more" * (len(bad) > 3) + ".",
            "After one update the weights are NaN.",
            "Run the step under torch.autograd.detect_anomaly(), which names the operation. The usual ones "
            "are 0 * -inf in a masked slot, and log or sqrt at 0, also in the branch that torch.where drops.",
        )


def unread_masks(subject: Subject, loss: Any) -> Iterator[Finding]:
    """Masks of actions that the loss scores, which change nothing when they are turned round."""
    batch = subject.batch
    for head in subject.probe.heads:
        key = subject.known.mask_key(batch, head.key)
        if key is None or (subject.wrapped is not None and subject.probe.stored_mask(head) is not None):
            continue
        given = attempt(loss, batch)
        scores_it = subject.wrapped is not None or not _is_same(attempt(loss, batch.exclude(head.key)), given)
        if scores_it and _is_same(attempt(loss, _with_other_masks(batch, head.key, key)), given):
            masks = [batch[at] for at in (key, join("next", key)) if at in batch.keys(True, True)]
            argument = "bitmask" if BITMASK in parts(key) else "mask"
            yield Finding(
                "mask",
                label(key),
                "Nothing reads it: the loss and its gradients are the same with any other mask.",
                "The policy is trained, or the target maximised, over illegal actions too.",
                f"Pass action_mask_key={key!r} to QValueActor, or give the actor a masked distribution with "
                f'"{argument}": {key!r} among its in_keys.',
                failure=is_encoded(batch, key) or not all(mask.all() for mask in masks),
            )


def like(given: Any, table: TensorDictBase, path: tuple[str, ...] = ()) -> Any:
    """The nested dicts `given`, with the entries of `table` in their own types, less those that it lacks."""
    if isinstance(given, Mapping):
        found = {key: like(value, table, (*path, str(key))) for key, value in given.items()}
        return {key: value for key, value in found.items() if value is not None or given[key] is None}
    if not isinstance(given, Tensor | np.ndarray) or not given.ndim:
        return given
    entry = table.get(path, None)
    if entry is None or isinstance(given, Tensor):
        return entry
    return entry.numpy().astype(given.dtype) if given.dtype.kind in "bif" else given


def _is_same(first: Tensor | Exception, second: Tensor | Exception) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    return first.shape == second.shape and torch.allclose(first, second, 1e-6, 1e-9)


def _with_other_masks(batch: TensorDictBase, action: NestedKey, mask: NestedKey) -> TensorDictBase:
    """The loss may read a copy of `mask` under another name, so all that look like one are changed."""
    other, least = batch.copy(), min(batch[action].numel() + 1, batch[mask].numel())  # more than a loss mask
    for key, tensor in tensors(batch):
        is_named = key in (mask, join("next", mask)) or "mask" in str(key) or "legal" in str(key)
        if is_named and (tensor.numel() >= least or BITMASK in parts(key)):
            is_packed = is_encoded(batch, key)
            other[key] = torch.zeros_like(tensor) if is_packed else (tensor == 0).to(tensor.dtype)
    return other
