"""Turns a mask, in any form that an environment gives, into the bool tensor or the list that is stored."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._tensors import label
from ..errors import ShapeError, warn
from ..shapes import Shape, squeezed
from ..values import read_mask
from .spaces import Space


def to_mask(value: Any, space: Space, name: str) -> Tensor:
    """Bool in `space.mask_shape`, which shares no memory with `value`. Errors call it `name`."""
    if isinstance(value, np.ndarray) and value.shape == space.mask_shape and value.dtype.kind in "biuf":
        flags = value.astype(bool, order="C")  # the usual form, read without a costly call of PyTorch
        if flags.astype(value.dtype).tobytes() == value.tobytes():
            return torch.from_numpy(flags)
    found = as_numbers(value)
    if space.parent is not None:
        return _to_table(found, space, space.parent, name)
    if found is None:
        found = _join(value, space, name)
    shape = tuple(found.shape)
    if shape != space.mask_shape:
        if space.is_binary and space.fits_heads(shape):
            found = _from_ternary(found, name)
        elif not space.fits(shape):
            raise _misfit(shape, space, name)
        found = found.reshape(space.mask_shape)
    return read_mask(found, name, asked=True)[0]


def _to_table(found: Tensor | None, space: Space, parent: Space, name: str) -> Tensor:
    if found is None or not space.fits_table(tuple(found.shape), parent.nvec[0]):
        raise ShapeError(
            f"{name} is {'not a regular array' if found is None else list(found.shape)}, but "
            f"{label(space.key)} needs a table {list(space.mask_shape)}, with a row for each "
            f"{label(parent.key)}.",
            fix="Give the whole table at every reset and step. If this mask is never a table, leave its "
            "action out of given=.",
            entry=name,
        )
    return read_mask(found.reshape(space.mask_shape), name, asked=True)[0]


def as_numbers(value: Any) -> Tensor | None:
    """A copy of `value`, or None unless it is a regular array of numbers."""
    if isinstance(value, Tensor):
        return value.clone()
    try:
        array = np.array(value.tolist() if getattr(value, "dtype", None) == object else value)  # noqa: E721
    except ValueError:
        return None
    return torch.from_numpy(array) if array.dtype.kind in "biuf" else None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _join(value: Any, space: Space, name: str) -> Tensor:
    """Gymnasium's nested tuples, with one mask a head, or one such tuple for each environment."""
    if not _is_sequence(value) or not len(value):
        found = "a dict, but the action is not" if isinstance(value, Mapping) else repr(value)
        raise ShapeError(
            f"{name} is {found}.", fix="Give an array with one flag for each action.", entry=name
        )
    if space.rows and len(value) == space.rows[0]:
        return torch.stack([to_mask(row, space.within(1), name) for row in value])
    # None stands for a part of a Tuple that is not masked.
    sizes = np.array_split(np.array(space.nvec), len(value))
    free = [torch.full([len(x)], 2) if space.is_binary else torch.ones(int(x.sum())) for x in sizes]
    given = [default if part is None else part for part, default in zip(value, free, strict=True)]
    pieces = [piece for part in given for piece in _pieces(part, name)]
    widths = [len(piece) for piece in pieces]
    if not (space.is_binary and sum(widths) == len(space.nvec)) and not space.ends >= set(accumulate(widths)):
        raise ShapeError(
            f"{name} has parts of sizes {widths}, but {label(space.key)} has heads {list(space.nvec)}.",
            fix="Give one mask for each head, in their order.",
            entry=name,
        )
    return torch.cat(pieces)


def _pieces(value: Any, name: str) -> Iterator[Tensor]:
    if (tensor := as_numbers(value)) is not None:
        yield tensor.flatten()
    elif _is_sequence(value):
        for part in value:
            yield from _pieces(part, name)
    else:
        raise ShapeError(f"{name} holds {value!r}.", fix="Give an array of flags for each head.", entry=name)


def refuse_flags_for_ternary(name: str) -> ShapeError:
    return ShapeError(
        f"{name} has one flag for each binary action. Gymnasium reads 1 as 'must be 1', but it may mean "
        "'can be 1'.",
        fix="Give Gymnasium's int8 mask, with 0 or 1 to force a value and 2 to leave it free, in a "
        "Box(0, 2) if it is observed. Or give two flags for each action: may be 0, may be 1.",
        entry=name,
    )


def _from_ternary(mask: Tensor, name: str) -> Tensor:
    if mask.dtype == torch.bool:
        raise refuse_flags_for_ternary(name)
    flags = torch.stack([(mask == 0) | (mask == 2), (mask == 1) | (mask == 2)], -1)
    if not flags.any(-1).all():
        raise ShapeError(
            f"{name} {list(mask.shape)} holds {mask[~flags.any(-1)][0].item()}.",
            fix="For a binary action, give 0 or 1 to force that value, and 2 to leave it free.",
            entry=name,
        )
    return flags


def _misfit(shape: Shape, space: Space, name: str) -> ShapeError:
    key, flags = label(space.key), space.after_rows(shape)
    is_joint = len(squeezed(space.nvec)) > 1 and flags is not None and prod(flags) == prod(space.nvec)
    is_padded = space.real_slots(shape) is not None
    if is_joint and is_padded:
        found, fix = two_readings(f"{name} {list(shape)}", space.nvec)
    elif is_joint:
        found = (
            f"{name} {list(shape)} is a joint mask, with one flag for each combination. The heads "
            f"{list(space.nvec)} of {key} choose independently, so they cannot meet it."
        )
        fix = f"Make the action space Discrete({prod(space.nvec)}), and decode it with np.unravel_index."
    else:
        layout = ", with the heads side by side or in a tuple" if len(space.nvec) > 1 else ""
        found = f"{name} is {list(shape)}, but the spec of {key} needs {list(space.mask_shape)}."
        fix = f"Give one flag for each action{layout}{', and no padding' * is_padded}."
    return ShapeError(found, fix=fix, entry=name)


def two_readings(mask: str, nvec: Shape) -> tuple[str, str]:
    """What is unclear about a mask that is as large as the heads' product, and the fix for each reading."""
    return (
        f"{mask} has two readings: a row for each of the heads {list(nvec)}, padded to one width, or a joint "
        "mask with a flag for each combination.",
        f"For heads, put them side by side with no padding, as [{sum(nvec)}]. For combinations, make the "
        f"action space Discrete({prod(nvec)}), and decode it with np.unravel_index.",
    )


def warn_if_padded(mask: Tensor, space: Space, name: str) -> None:
    """For a mask that TorchRL takes for a joint one, though all that would be padding is False."""
    real = replace(space, nvec=space.joint).real_slots((*space.rows, *space.joint))
    if real is not None and not (mask.reshape(-1, *real.shape).cpu() & ~real).any():
        found, fix = two_readings(f"{name} {list(space.joint)}", space.joint)
        warn(f"{found} TorchRL takes the second. {fix}")


def index_dtype(n: int) -> torch.dtype:
    """The narrowest signed dtype for `n` actions."""
    return next(x for x in (torch.int8, torch.int16, torch.int32) if n - 1 <= torch.iinfo(x).max)


def to_indices(mask: Tensor, size: int) -> Tensor:
    """From bool `[*batch, n]` to `[*batch, size]`, in rising order."""
    table = mask.reshape(-1, mask.shape[-1])
    counts = table.sum(-1, keepdim=True)
    if (most := int(counts.max())) > size:
        raise ShapeError(
            f"A state has {most} legal actions, but max_legal is {size}.",
            fix=f"Pass the most that the game allows, which is at least {most}.",
            entry="max_legal",
        )
    indices = table.new_full((len(table), size), -1, dtype=index_dtype(mask.shape[-1]))
    indices[torch.arange(size, device=mask.device) < counts] = table.nonzero()[:, 1].to(indices.dtype)
    return indices.reshape(*mask.shape[:-1], size)
