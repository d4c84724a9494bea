"""Helpers for tensors and TensorDicts: keys, masks of rows, copies between devices, and moving rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDict, TensorDictBase, is_tensorclass
from tensordict.base import is_tensor_collection
from tensordict.utils import is_non_tensor, unravel_key
from torch import Tensor

from ._private import has_values
from ._versions import contiguous
from .errors import ShapeError
from .shapes import Shape, squeezed

PADDING = ("collector", "mask")


def label(key: NestedKey) -> str:
    """`key` as messages show it."""
    return key if isinstance(key, str) else repr(tuple(key))


def join(*parts: NestedKey) -> NestedKey:
    if len(parts) == 1 and type(parts[0]) is str:
        return parts[0]
    # Compiled, an older TensorDict leaves nested tuples as they are.
    return unravel_key(sum([key if isinstance(key, tuple) else (key,) for key in parts], ()))


def parts(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)


def is_key(key: object) -> bool:
    return isinstance(key, str) or (isinstance(key, tuple) and bool(key) and all(map(is_key, key)))


def listed(keys: Any) -> list[Any]:
    """From one key, or a list of them."""
    return keys if isinstance(keys, list) else [keys]


def suffixed(key: NestedKey, suffix: str) -> NestedKey:
    return key + suffix if isinstance(key, str) else (*key[:-1], key[-1] + suffix)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype to compute in: float32, or float64 if `tensor` has that."""
    return torch.promote_types(tensor.dtype, torch.float32)


def spread(valid: Tensor, like: Tensor) -> Tensor:
    """`valid [*S]`, with a size-1 axis for each further axis of `like [*S, ...]`."""
    return valid if like.ndim <= valid.ndim else valid.reshape(valid.shape + (1,) * (like.ndim - valid.ndim))


def keep(valid: Tensor | None, tensor: Tensor, fill: float = 0) -> Tensor:
    """`tensor [*S, ...]`, with `fill` in the excluded rows."""
    if valid is None:
        return tensor
    valid = spread(valid, tensor)
    if tensor.dtype == torch.bool:  # many times as fast as `where`
        return tensor | ~valid if fill else tensor & valid
    return torch.where(valid, tensor, fill)


def any_agent(valid: Tensor, batch: Shape) -> Tensor:
    """From `[*batch, ...]` to `[*batch]`."""
    return valid.flatten(len(batch)).any(-1) if valid.ndim > len(batch) else valid


def rows_for(valid: Tensor, tensor: Tensor, batch: Shape) -> Tensor:
    """`valid [*S]`, or `[*batch]` if `tensor` has no agent axes. Size-1 axes do not count."""
    has_agents = squeezed(tensor.shape)[: len(squeezed(valid.shape))] == squeezed(valid.shape)
    return valid if has_agents else any_agent(valid, batch)


def aligned_rows(valid: Tensor, tensor: Tensor, batch: Shape) -> Tensor:
    """The same for a `tensor` that the result must broadcast to."""
    return valid if tensor.shape[: valid.ndim] == valid.shape else any_agent(valid, batch)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host, without waiting. Apple's devices may read the source after it is freed."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """All of `tensors` on the CPU, after one wait for each device."""
    found = list(tensors)
    for device in {x.device for x in tensors if not x.is_cpu}:
        places = [at for at, x in enumerate(tensors) if x.device == device]
        parts = [tensors[at].flatten().contiguous().view(torch.uint8) for at in places]
        copies = torch.cat(parts).cpu().split([len(part) for part in parts])
        for at, copy in zip(places, copies, strict=True):
            found[at] = copy.clone().view(tensors[at].dtype).reshape(tensors[at].shape)
    return found


_Data = TypeVar("_Data", Tensor, TensorDictBase)
_FEW_COLUMNS = 32
# Torch cannot fill these, but a zero has the same bits in both.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def leaves(data: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each tensor, array or TensorDict in plain dicts, tuples and lists, with the keys that lead to it."""
    if isinstance(data, Tensor | np.ndarray | TensorDictBase):
        yield path, data
    elif isinstance(data, Mapping | tuple | list):
        for key, value in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from leaves(value, (*path, key))
    else:
        raise ShapeError(
            f"{_name(path)} is of type {type(data).__name__}, which has no rows.",
            fix="Give a tensor or an array with one row a step, or leave it out.",
        )


def is_group(data: object) -> bool:
    """Whether `data` holds entries by name."""
    if isinstance(data, Tensor):
        return False
    return isinstance(data, Mapping | TensorDictBase) or (is_tensorclass(data) and not is_non_tensor(data))


def lookup(data: Any, key: NestedKey) -> Any:
    """The entry at ``key``, or None."""
    for part in (key,) if isinstance(key, str) else key:
        try:
            data = data.get(part, None) if is_group(data) else None
        except RuntimeError:  # The parts of a lazy stack differ in its shape.
            return None
    return data


def has(data: TensorDictBase, key: NestedKey) -> bool:
    """`key in data`, which for a tensorclass would search its rows."""
    return data.get(key, None) is not None


def regular(data: TensorDictBase, key: NestedKey) -> Any:
    """The entry at `key`, or None. One whose rows differ in size is an error."""
    try:
        entry = data.get(key, None)
    except RuntimeError as error:
        sizes = dict.fromkeys(str(list(piece.shape)) for piece in _pieces(data, parts(key)))
        raise ragged(label(key), f"has parts {', '.join([*sizes][:4])} in a lazy stack") from error
    if isinstance(entry, Tensor) and entry.is_nested:
        raise ragged(label(key), "is a jagged tensor")
    return entry


def ragged(name: str, found: str) -> ShapeError:
    return ShapeError(
        f"{name} {found}, but all its rows must have one size.",
        fix="Pad each to the largest size, and a mask with False. For steps or agents `parts`, use\n"
        "    pad_sequence([part[key] for part in parts], batch_first=True)  # from torch.nn.utils.rnn\n"
        "  and for a jagged tensor `x.to_padded_tensor(0)`. Or give each kind of agent its own group.",
        entry=name,
    )


def stacked(data: TensorDictBase, path: tuple[str, ...] = ()) -> Iterator[tuple[NestedKey, Tensor]]:
    """Each tensor of `data`. Jagged tensors and ragged entries of a lazy stack are none."""
    for key, value in data.items() if type(data) is TensorDict else readable_items(data):
        if isinstance(value, Tensor):
            if not value.is_nested:
                yield (*path, key) if path else key, value
        elif is_tensor_collection(value) and not is_non_tensor(value):
            yield from stacked(value, (*path, key))


def readable_items(data: Any) -> list[tuple[str, Any]]:
    return [(key, lookup(data, key)) for key in data.keys()]  # noqa: SIM118


def written(before: TensorDictBase, after: TensorDictBase) -> dict[NestedKey, Tensor]:
    """The tensors of `after` that `before` does not have."""
    old = dict(stacked(before))
    new = {key: tensor for key, tensor in stacked(after) if tensor is not old.get(key)}
    return {key: x for key, x in new.items() if key not in old or not _has_same_parts(before, after, key)}


def _has_same_parts(first: TensorDictBase, second: TensorDictBase, key: NestedKey) -> bool:
    """A lazy stack makes a new tensor at each read, from parts that stay the same."""
    pieces = _pieces(first, parts(key)), _pieces(second, parts(key))
    return len(pieces[0]) == len(pieces[1]) and all([a is b for a, b in zip(*pieces, strict=True)])


def _pieces(data: Any, path: tuple[str, ...]) -> list[Tensor]:
    """The tensors that hold the entry at `path`: one, or one for each part of a lazy stack."""
    if isinstance(data, LazyStackedTensorDict):
        return [piece for part in data.tensordicts for piece in _pieces(part, path)]
    return _pieces(data.get(path[0]), path[1:]) if path else [data]


def dense(data: TensorDictBase, must: bool = False) -> TensorDictBase:
    """A lazy stack or a view as an ordinary TensorDict. A ragged one stays, unless it `must`.

    That reads faster, and a write to its copy does not reach the original.
    """
    if not isinstance(data, TensorDict) and isinstance(data, TensorDictBase):
        with suppress(*([] if must else [ShapeError])):
            _refuse_unlike_parts(data)
            return contiguous(data)
    return data


def as_tensor(value: Tensor | np.ndarray) -> Tensor:
    """``value`` as a tensor to read from. Strings and other objects become one integer for each."""
    if isinstance(value, Tensor):
        return value
    if value.dtype.kind in "OSU":
        return torch.from_numpy(np.unique(value.astype(str), return_inverse=True)[1].reshape(value.shape))
    is_wide_unsigned = value.dtype.kind == "u" and value.itemsize > 1  # Torch can hardly compute on these.
    return torch.from_numpy(np.require(value, np.int64 if is_wide_unsigned else None, ["C", "W"]))


def leading_dims(data: Any, ndim: int) -> tuple[int, ...]:
    """The first ``ndim`` dims, which every entry must share."""
    groups: dict[tuple[int, ...], list[str]] = {}
    for path, leaf in leaves(data):
        groups.setdefault(tuple(leaf.shape[:ndim]), []).append(f"{_name(path)} {list(leaf.shape)}")
    if not groups:
        raise ShapeError("The batch has no entries.", fix="Give tensors or arrays with one row a step.")
    if len(groups) > 1 or len(next(iter(groups))) < ndim:
        lines = "".join(f"\n  {list(dims)}: {', '.join(names)}" for dims, names in groups.items())
        raise ShapeError(
            f"Entries must share {ndim} leading dim(s), but they start with{lines}",
            fix="Store every entry, recurrent states too, once for each step.",
        )
    return next(iter(groups))


def rows_differ(first: Tensor, second: Tensor) -> Tensor:
    """Bool `[rows]`, for two tensors `[rows, ...]` on the CPU."""
    if first.dtype == torch.bfloat16:
        return rows_with(first != second, 1)
    return rows_with(torch.from_numpy(first.numpy() != second.numpy()), 1)  # several times as fast as torch


def rows_with(found: Tensor, ndim: int) -> Tensor:
    """Whether each row of bool `found` has a True after its first `ndim` dims."""
    found = found.reshape(*found.shape[:ndim], math.prod(found.shape[ndim:]))
    if found.shape[-1] == 1:
        return found[..., 0]
    if found.shape[-1] % 8 or not (found.is_cpu and has_values(found) and found.numel()):
        return found.any(-1)
    # Eight flags at a time, since reductions are slow along a short axis.
    words = np.moveaxis(found.contiguous().numpy().view(np.uint64), -1, 0)
    merged = words.max(0) if len(words) > _FEW_COLUMNS else reduce(np.bitwise_or, words)
    return torch.from_numpy(merged != 0)


def take(data: _Data, ndim: int, index: Tensor) -> _Data:
    """The rows of `data [*lead, ...]` as `[*index.shape, ...]`. `index` counts row-major over `ndim` dims."""
    rest = data.shape[ndim:]
    rows = data.reshape(math.prod(data.shape[:ndim]), *rest)
    if isinstance(rows, Tensor):
        return rows.index_select(0, to_device(index.flatten(), rows.device)).view(index.shape + rest)
    return rows[index].copy()  # or in a lazy stack, a write to a row would reach all its repeats


def take_rows(data: Any, ndim: int, index: Tensor) -> Any:
    """Gather rows of ``data`` ``[*lead, ...]`` into a copy ``[*index.shape, ...]`` of the same kind.

    ``index`` counts row-major over the first ``ndim`` dims. Where it is -1 the copy holds zeros.
    """
    return _take(data, ndim, index.clamp(min=0).flatten(), (index.flatten() < 0).nonzero()[:, 0], index.shape)


def _take(data: Any, ndim: int, rows: Tensor, blank: Tensor, shape: torch.Size) -> Any:
    if not isinstance(data, Tensor | np.ndarray | TensorDictBase):
        if isinstance(data, Mapping):
            return {key: _take(value, ndim, rows, blank, shape) for key, value in data.items()}
        values = [_take(value, ndim, rows, blank, shape) for value in data]
        return values if isinstance(data, list) else getattr(data, "_make", tuple)(values)
    tail = data.shape[ndim:]
    flat_shape = (math.prod(data.shape[:ndim]), *tail)
    if isinstance(data, np.ndarray):
        array = data.reshape(flat_shape)[rows.cpu().numpy()]
        array[blank.cpu().numpy()] = np.zeros((), data.dtype)
        return array.reshape(*shape, *tail)
    if isinstance(data, Tensor):
        tensor = data.reshape(flat_shape).index_select(0, rows.to(data.device))
        return _blank(tensor, blank).reshape(*shape, *tail)
    _refuse_unlike_parts(data)
    # A lazy stack would be indexed row by row, and its rows are the caller's own.
    taken = contiguous(data).reshape(flat_shape)[rows.cpu()]
    for value in taken.values(True, True):
        if isinstance(value, Tensor):
            _blank(value, blank)
    taken.names = None
    return taken.reshape(*shape, *tail)


def _blank(tensor: Tensor, rows: Tensor) -> Tensor:
    """Zero ``rows`` of ``tensor`` in place."""
    signed = _SIGNED.get(tensor.dtype)
    (tensor if signed is None else tensor.view(signed)).index_fill_(0, rows.to(tensor.device), 0)
    return tensor


def _refuse_unlike_parts(data: TensorDictBase, path: tuple[str, ...] = ()) -> dict[Any, list[int]]:
    """Raise if making ``data`` dense would drop an entry, or fail. Returns the shape of each entry."""
    if not isinstance(data, LazyStackedTensorDict):
        shapes: dict[Any, list[int]] = {}
        for key, value in data.items():
            if isinstance(value, TensorDictBase):
                shapes |= _refuse_unlike_parts(value, (*path, key))
            else:
                shapes[(*path, key)] = list(value.shape[data.ndim :])
        return shapes
    first, *others = [_refuse_unlike_parts(part, path) for part in data.tensordicts] or [{}]
    for other in others:
        if unlike := [key for key in first | other if first.get(key) != other.get(key)]:
            found = " and ".join(str(part.get(unlike[0], "absent")) for part in (first, other))
            raise ShapeError(
                f"{_name(unlike[0])} is {found} in two parts of a lazy stack, so it is not one tensor.",
                fix="Give each kind of agent its own group, or leave the entry out.",
            )
    return first


def _name(path: tuple[Any, ...]) -> str:
    return repr(path[0] if len(path) == 1 else path) if path else "the input"
