"""Checks the tensors of the scan's kernels, and finds the strides at which they are read with no copy."""

import functools
from math import prod
from typing import Any

import torch

from ..errors import ShapeError
from .loss_reference import Tables
from .pointers import BOOL, readable

NUMBERS = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64)
# In the order of `generalized_advantage`. A plain scan has only a reward, `done` and a discount.
_TABLES = {
    **dict.fromkeys(("reward", "value", "next value"), NUMBERS),
    **dict.fromkeys(("terminated", "done", "cuts", "valid"), BOOL),
    **dict.fromkeys(("discount", "lmbda"), NUMBERS),
}
# The sizes of `[time, outer, middle, inner]`, and the strides along them of each table and then of a result.
Layout = tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]


def checked(
    tables: Tables, axis: int, device: torch.device, dtype: torch.dtype | None = None, absent: Any = None
) -> tuple[Tables, Layout | None]:
    """The tables, `readable` and with their numbers in `dtype` if there is one, and their layout if any."""
    found, views = [], []
    for (name, dtypes), x in zip(_TABLES.items(), tables, strict=True):
        if x is not None:
            size = x.shape
            is_setting_on_host = not size and name in ("discount", "lmbda") and x.is_cpu
            x = readable(name, x, dtypes, size, x.device if is_setting_on_host else device, len(size))
            if dtype and x.dtype is not dtype and dtypes is NUMBERS:
                x = x.to(dtype)
        found.append(absent if x is None else x)
        views.append(((), ()) if x is None else (size, x.stride()))
    return found, _layout(axis, *views)


@functools.lru_cache(256)
def _layout(axis: int, *views: tuple[tuple[int, ...], tuple[int, ...]]) -> Layout | None:
    """Merge the axes that every table goes through as one. None if more than three remain beside time."""
    size, strides = views[0][0], []
    for name, (shape, steps) in zip(_TABLES, views, strict=True):
        missing = len(size) - len(shape)
        if missing < 0 or any(own not in (1, full) for own, full in zip(shape, size[missing:], strict=True)):
            found = f"{name} is {list(shape)}, which does not broadcast to {list(size)}."
            raise ShapeError(found, fix="Give it that size or 1 along each axis.", entry=name)
        strides.append([0] * missing + [step * (own > 1) for own, step in zip(shape, steps, strict=True)])
    strides.append([prod(size[at + 1 :]) for at in range(len(size))])
    others = list(zip(size, zip(*strides, strict=True), strict=True))
    time = others.pop(axis)
    lanes: list[tuple[int, tuple[int, ...]]] = []
    for length, steps in others:
        if lanes and lanes[-1][1] == tuple(length * step for step in steps):
            lanes[-1] = lanes[-1][0] * length, steps
        elif length != 1:
            lanes.append((length, steps))
    sizes, by_axis = zip(time, *[(1, (0,) * len(strides))] * (3 - len(lanes)), *lanes, strict=True)
    return (sizes, tuple(zip(*by_axis, strict=True))) if len(lanes) <= 3 else None
