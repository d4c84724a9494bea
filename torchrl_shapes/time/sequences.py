"""Cutting episodes into padded sequences of one length, for recurrent networks, and back."""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from .._tensors import PADDING, as_tensor, leading_dims, leaves, lookup, take_rows
from ..errors import ShapeError
from .fragments import find_fragments
from .repeats import without_repeats
from .step_info import DONE, SOURCE, TRAJ_IDS, read_steps, time_axis

Batch = TypeVar("Batch")

_EPISODE_KEYS = (("next", "terminated"), ("next", "truncated"), "is_init", "step_count")


def to_sequences(
    batch: Batch,
    length: int,
    *,
    time_dim: int | None = None,
    traj_key: NestedKey = TRAJ_IDS,
    done_key: NestedKey = DONE,
) -> Batch:
    """Cut every entry at the same places into `[sequences, length]`, never across an episode.

    Every step is used once, and each sequence starts from the recurrent state stored at its first step.
    Padding holds zeros, and is False in `("collector", "mask")`, which wrapped losses honour.

    Args:
        batch: A TensorDict, or nested dicts of tensors or arrays, with leading dims `[steps]`,
            or `[envs, time]`, or in any other layout that its ids or `time_dim` show. It is not changed.
        length: The steps in a sequence.
        time_dim: The batch axis of time, if it is neither named "time" nor the last.
        traj_key: The entry that gives each step the id of its episode.
        done_key: The entry that is true at the last step of an episode.

    Returns:
        The same kind of container, with leading dims `[sequences, length]`, the second named "time".
        `("collector", "source")` records what `from_sequences` needs.

    Raises:
        ShapeError: Entries disagree on their leading dims, nothing tells episodes apart, or the steps are
            not in order.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_shapes import to_sequences
        >>> done = torch.tensor([False, False, True, False, False]).unsqueeze(-1)
        >>> batch = TensorDict({"step": torch.arange(1, 6), ("next", "done"): done}, [5])
        >>> to_sequences(batch, 3)["step"]
        tensor([[1, 2, 3],
                [4, 5, 0]])
    """
    if length < 1:
        raise ShapeError(f"length={length} leaves no room for a step.", fix="Pass 1 or more.")
    size = _batch_size(batch, traj_key, done_key)
    info = read_steps(batch, size, traj_key, done_key)
    device, info = info.done.device, without_repeats(info.on_host(), time_axis(batch, size, time_dim)[0])
    steps, is_last = find_fragments(batch, info, time_dim).steps(info.done)

    step = torch.arange(len(steps), device="cpu")
    fragment_start = torch.where(is_last.roll(1), step, 0).cummax(0).values
    column = (step - fragment_start) % length
    is_first = column == 0
    index = step.new_full((int(is_first.sum()), length), -1)
    index[is_first.cumsum(0) - 1, column] = steps

    sequences = take_rows(batch, len(size), index)
    names = batch.names if isinstance(batch, TensorDictBase) else []
    named = names.index("time") if "time" in names else -1
    index = index.to(device)
    mask = lookup(sequences, PADDING)
    if mask is None or math.prod(mask.shape[2:]) == 1:  # One for each agent stays: its padding is 0 already.
        _put(sequences, PADDING, index >= 0)
    _put(sequences, (*SOURCE, "index"), index)
    _put(sequences, (*SOURCE, "size"), index.new_tensor(size).repeat(*index.shape, 1))
    _put(sequences, (*SOURCE, "time_dim"), torch.full_like(index, named))
    if isinstance(sequences, TensorDictBase):
        sequences.names = [None, "time"]
    return sequences


def from_sequences(sequences: Batch) -> Batch:
    """Undo `to_sequences`: put each step back in its place, with any entries added since.

    Args:
        sequences: Leading dims `[sequences, length]`, with the sequences in any order.

    Returns:
        The same kind of container, with the leading dims of the original batch. If some of its steps are
        absent, they hold zeros and are False in `("collector", "mask")`.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_shapes import from_sequences, to_sequences
        >>> done = torch.tensor([False, False, True, False, False]).unsqueeze(-1)
        >>> batch = TensorDict({"step": torch.arange(1, 6), ("next", "done"): done}, [5])
        >>> from_sequences(to_sequences(batch, 3))["step"]
        tensor([1, 2, 3, 4, 5])
    """
    found = [lookup(sequences, (*SOURCE, name)) for name in ("index", "size", "time_dim")]
    if any(entry is None for entry in found):
        raise ShapeError(f"{SOURCE} is missing.", fix="Pass the result of to_sequences with that entry kept.")
    index, sizes, time_dims = (as_tensor(entry) for entry in found)
    leading_dims(sequences, index.ndim)
    if not index.numel():
        raise ShapeError(
            f"There are no steps in sequences {list(index.shape)}.", fix="Pass at least one sequence."
        )
    sizes = sizes.reshape(index.numel(), -1)
    size = sizes[0].tolist()
    slots = (index.flatten() >= 0).nonzero()[:, 0]
    source = index.new_full((math.prod(size),), -1)
    if (sizes == sizes[0]).all():
        source[index.flatten()[slots]] = slots
    if (source >= 0).sum() != len(slots):
        raise ShapeError(
            f"Sequences {list(index.shape)} hold a step twice, or come from several batches, by {SOURCE}.",
            fix="Pass each sequence of one to_sequences call once.",
        )

    batch = take_rows(sequences, index.ndim, source.reshape(size))
    collector = batch["collector"]
    del collector["source"]
    if "mask" in collector and collector["mask"].ndim == len(size) and as_tensor(collector["mask"]).all():
        del collector["mask"]
    if not list(collector.keys()):
        del batch["collector"]
    if isinstance(batch, TensorDictBase):
        named = int(time_dims.flatten()[0])
        batch.names = ["time" if axis == named else None for axis in range(len(size))]
    return batch


def initial_state(sequences: Any, key: NestedKey) -> Any:
    """The recurrent state that each sequence starts from, for a bare `nn.LSTM` or `nn.GRU`.

    Args:
        sequences: The result of `to_sequences`, or a minibatch of it.
        key: The entry `[sequences, length, hidden]` or `[sequences, length, layers, hidden]`.

    Returns:
        `[sequences, hidden]`, or `[sequences, layers, hidden]` for more than one layer.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_shapes import initial_state, to_sequences
        >>> done = torch.tensor([False, False, True, False, False]).unsqueeze(-1)
        >>> batch = TensorDict({"state": torch.zeros(5, 16), ("next", "done"): done}, [5])
        >>> initial_state(to_sequences(batch, 3), "state").shape
        torch.Size([2, 16])
    """
    state, mask = lookup(sequences, key), lookup(sequences, PADDING)
    if state is None:
        raise ShapeError(f"{key!r} is missing.", fix="Store the state at every step, before to_sequences.")
    if mask is None or state.ndim < 3 or state.shape[:2] != mask.shape[:2]:
        raise ShapeError(
            f"{key!r} {list(state.shape)} is not [sequences, length, ..., hidden] beside a {PADDING} of "
            "[sequences, length].",
            fix="Pass the result of to_sequences.",
            entry=key,
        )
    layers = [size for size in state.shape[2:-1] if size != 1]
    return state[:, 0].reshape(len(state), *layers, state.shape[-1])


def _batch_size(batch: Any, traj_key: NestedKey, done_key: NestedKey) -> tuple[int, ...]:
    """The leading dims. In a plain dict they are those of the entry that tells episodes apart."""
    for name, key, default in (("traj_key", traj_key, TRAJ_IDS), ("done_key", done_key, DONE)):
        if key != default and lookup(batch, key) is None:
            raise ShapeError(f"{name}={key!r} is not in the batch, which has {_entries(batch)}.")
    markers = (lookup(batch, key) for key in (traj_key, done_key, *_EPISODE_KEYS))
    marker = next((entry for entry in markers if entry is not None), None)
    if marker is None:
        raise ShapeError(
            f"Nothing tells episodes apart: the batch has {_entries(batch)}, but no {TRAJ_IDS}, {DONE}, "
            "'is_init' or 'step_count'.",
            fix="Add one, or name your own with traj_key= or done_key=.",
        )
    if isinstance(batch, TensorDictBase):
        if not batch.ndim:
            raise ShapeError(
                f"The TensorDict has batch size [], and holds {_entries(batch)}.",
                fix="Set batch_size to the dims that count steps.",
            )
        return tuple(batch.batch_size)
    shapes, shape = [leaf.shape for _, leaf in leaves(batch)], tuple(marker.shape)
    ndim = max(len(shape) - (shape[-1:] == (1,)), 1)  # Flags end in an axis of size 1.
    while ndim > 1 and shape[ndim - 1] == 1 and any(other[:ndim] != shape[:ndim] for other in shapes):
        ndim -= 1
    return leading_dims(batch, ndim)


def _entries(batch: Any) -> str:
    items = batch.items(True, True) if isinstance(batch, TensorDictBase) else leaves(batch)
    names = ((key[0] if isinstance(key, tuple) and len(key) == 1 else key, leaf) for key, leaf in items)
    return ", ".join(f"{key or 'one array'!r} {list(leaf.shape)}" for key, leaf in names)


def _put(batch: Any, key: tuple[str, ...], value: Tensor) -> None:
    if isinstance(batch, TensorDictBase):
        batch.set(key, value)
        return
    holds_arrays = isinstance(next(leaves(batch))[1], np.ndarray)
    for part in key[:-1]:
        batch = batch.setdefault(part, {})
    batch[key[-1]] = value.cpu().numpy() if holds_arrays else value
