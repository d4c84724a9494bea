"""The value contract: which masks and actions are accepted, and when it is affordable to look."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from numbers import Real

import torch
from torch import Tensor

from ._private import has_values
from ._tensors import wide_dtype
from .errors import ShapeError
from .shapes import Shape, pair, squeezed

SOFT_TARGETS = "For a probability or weight on each action, use masked_cross_entropy."


class _Checks(threading.local):
    is_insisting = False
    valid: Tensor | None = None  # bool `[*S]`, while a user's code runs on a batch with excluded rows


_checks = _Checks()


@contextmanager
def excusing(valid: Tensor | None) -> Iterator[None]:
    """In this thread, raise no error for a bad value outside `valid [*S]`."""
    before, _checks.valid = _checks.valid, valid
    try:
        yield
    finally:
        _checks.valid = before


def are_excused(bad: Tensor) -> bool:
    """Whether the rows `bad [*batch]` are all excluded, and so may hold anything.

    The caller then gives NaN there. The loss may have moved its rows, and a wrong guess must show.
    """
    valid = _checks.valid
    if valid is None or not bad.numel() or bad.numel() % valid.numel():
        return False
    return not (bad.reshape(valid.numel(), -1) & valid.reshape(-1, 1)).any()


@contextmanager
def always_checking() -> Iterator[None]:
    """Check values on every device in this thread, whatever the host has to wait for."""
    before, _checks.is_insisting = _checks.is_insisting, True
    try:
        yield
    finally:
        _checks.is_insisting = before


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether a shortcut may branch on the values of `tensor`."""
    return tensor.is_cpu and has_values(tensor)


def may_check(tensor: Tensor, asked: bool | None = None) -> bool:
    """Whether to read `tensor` on the host now. If not, the caller lets a bad value surface as NaN."""
    return bool(asked) or (has_values(tensor) and (tensor.is_cpu or _checks.is_insisting))


def name_rows(bad: Tensor) -> str:
    """Count the True entries of `bad [*batch]` and list the first few."""
    first = [index[0] if len(index) == 1 else tuple(index) for index in bad.nonzero()[:5].tolist()]
    return f"{int(bad.sum())} of {bad.numel()} rows" + (f" (first: {first})" if bad.ndim else "")


def refuse(bad: Tensor, entry: str, found: str, fix: str) -> None:
    """Raise if any row of `bad [*batch]` is True, unless those rows `are_excused`."""
    if bad.any() and not are_excused(bad):
        raise ShapeError(f"{found} in {name_rows(bad)}.", fix=fix, entry=entry)


def read_mask(mask: Tensor, name: str = "mask", asked: bool | None = None) -> tuple[Tensor, Tensor | None]:
    """Return `mask [*batch, n]` as bool, and the rows `[*batch, 1]` with other values than 0 and 1.

    The second result is None if there are no such rows for certain.
    """
    if mask.dtype == torch.bool:
        return mask, None
    check = may_check(mask, asked)
    is_bytes = mask.dtype in (torch.int8, torch.uint8)
    if check and is_bytes and mask.numel() and mask.view(torch.uint8).max() <= 1:
        return mask.view(torch.bool), None
    legal = mask != 0
    odd = legal & (mask != 1)
    if not check or (odd.any() and are_excused(odd)):
        return legal, odd.any(-1, keepdim=True)
    if odd.any():
        raise ShapeError(
            f"{name} {list(mask.shape)} holds {mask[odd][0].item()}, but a mask holds 1 or True where "
            "allowed and 0 or False elsewhere.",
            fix=f"Convert an additive mask (0 where allowed) with `{name} == 0`, and weights or counts with "
            f"`{name} > 0`.",
            entry=name,
        )
    return legal, None


def read_temperature(temperature: object, batch: Shape, logits: Tensor, asked: bool | None) -> Tensor | float:
    """Return a number, or a tensor `[..., 1]` that broadcasts over `logits` as `[*batch, n]`."""
    if not isinstance(temperature, Tensor):
        if not isinstance(temperature, Real) or not float(temperature) >= 0:
            raise _negative(temperature)
        largest = torch.finfo(wide_dtype(logits)).max
        return inf if float(temperature) > largest else float(temperature)  # as the division would round it
    if may_check(temperature, asked) and not (temperature >= 0).all():
        raise _negative(temperature[~(temperature >= 0)][0].item())
    return temperature.reshape(*_temperature_view(tuple(temperature.shape), batch, logits.shape[-1]), 1)


def _negative(found: object) -> ShapeError:
    return ShapeError(
        f"temperature holds {found!r}.",
        fix="Give a number or a tensor that is 0 or more. To learn it, learn its logarithm.",
        entry="temperature",
    )


def _temperature_view(shape: Shape, batch: Shape, n: int) -> Shape:
    """How a temperature lines up with the rows. It may be shared among them, but adds none."""
    own = shape[:-1] if len(shape) > len(batch) and shape[-1] == 1 else shape
    if squeezed(own) == squeezed(batch):
        return batch
    if len(squeezed(own)) >= len(squeezed(batch)):
        raise ShapeError(
            f"temperature {list(shape)} does not fit a distribution of batch shape {list(batch)}.",
            fix="Give one number, or one for each row.",
            entry="temperature",
        )
    return pair((*batch, n), (*own, 1), "logits", "temperature", False).mask


def read_index(action: Tensor) -> Tensor:
    """Return `action` as int64, with -1, which is never in range, for anything but a whole number."""
    if action.dtype == torch.int64:
        return action
    index = action.detach().long()
    return torch.where(index == action, index, -1) if action.is_floating_point() else index


def mask_of_indices(indices: Tensor, n: int) -> tuple[Tensor, Tensor | None]:
    """`read_mask` for the legal actions `[*batch, k]`, padded with -1."""
    index, bad = read_padded(indices, n)
    mask = index.new_zeros(*index.shape[:-1], n + 1, dtype=torch.bool)  # padding lands in the last slot
    return mask.scatter(-1, torch.where(index < 0, n, index), index >= 0)[..., :n], bad


def read_padded(indices: Tensor, n: int) -> tuple[Tensor, Tensor | None]:
    """Return `indices [*batch, k]` as int64, with -1 for padding. The second result is as in `read_mask`."""
    if indices.dtype == torch.bool:
        raise not_a_list(indices)
    index = read_index(indices)
    is_bad = (index < -1) | (index >= n)
    is_bad = is_bad | (index != indices) if indices.is_floating_point() else is_bad
    if not may_check(index) or (is_bad.any() and are_excused(is_bad)):
        return torch.where(is_bad, -1, index), is_bad.any(-1, keepdim=True)
    found = f"indices {list(indices.shape)} is not a whole number from 0 to {n - 1}"
    refuse(is_bad.any(-1), "indices", found, "Pad with -1.")
    return index, None


def not_a_list(indices: Tensor) -> ShapeError:
    found = f"indices {list(indices.shape)} has dtype bool."
    return ShapeError(found, fix="Pass a mask as mask=.", entry="indices")


def read_one_hot(action: Tensor) -> Tensor:
    """Return the index `[*batch]` of one-hot `action [*batch, n]`, with -1 for a row that is not one-hot."""
    action = action.detach().float()
    top, index = action.max(-1)
    slack = 1e-2  # straight-through samples carry rounding noise, in half precision too
    return torch.where(((top - 1).abs() < slack) & (action.abs().sum(-1) - top < slack), index, -1)


def refuse_out_of_range(index: Tensor, action: Tensor, nvec: tuple[int, ...], name: str) -> None:
    """Raise unless each head of `index [*batch, heads]`, read from `action`, names one of its actions."""
    bad = (index < 0) | (index >= index.new_tensor(nvec))
    if bad.any():
        top = [n - 1 for n in nvec] if len(nvec) > 1 else nvec[0] - 1
        found = f"{name} {list(action.shape)}"
        if action.numel() == bad.numel():
            found += f" holds {action.reshape(bad.shape)[bad][0].item()}, and"
        fix = "Store the index that the policy chose. For padding, use 0 and a loss mask."
        fix += f" {SOFT_TARGETS}" * action.is_floating_point()
        refuse(bad.any(-1), name, f"{found} is not a whole number from 0 to {top}", fix)


def refuse_not_one_hot(index: Tensor, action: Tensor, name: str) -> None:
    """Raise where `index [*batch, 1]`, read from `action`, shows a row that is not one-hot."""
    found = f"{name} {list(action.shape)} is not one-hot"
    refuse(index.squeeze(-1) < 0, name, found, f"For index actions use MaskedCategorical. {SOFT_TARGETS}")


def refuse_forbidden(bad: Tensor, name: str, cause: str = "its mask") -> None:
    """Raise for the rows `[*batch]` whose stored action the policy cannot take."""
    refuse(
        bad,
        name,
        f"{name} is forbidden by {cause}",
        "Store the mask that the policy saw when it acted, draw random actions under it (ReadActionMask), "
        "and exclude padding with a loss mask. A loss's actor must read a stored top_mask, not compute it.",
    )
