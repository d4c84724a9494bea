"""Between flat rows, one fragment after another, and the ``[time, fragments]`` layout of V-trace."""

from typing import Any, overload

import numpy as np
import torch
from tensordict import TensorDictBase

from .._tensors import leading_dims, leaves, lookup, take_rows
from ..errors import ShapeError
from .reading import in_place
from .sequences import Batch
from .step_info import DONE, read_steps


def to_time_major(batch: Batch, length: int) -> Batch:
    """Turn `[fragments * length, ...]` into a copy `[length, fragments, ...]`.

    Args:
        batch: A TensorDict, a tensor, an array, or nested dicts of tensors or arrays, that holds one
            fragment after another. In a TensorDict the new first dim is named "time".
        length: The steps in a fragment.

    Raises:
        ShapeError: `length` does not divide the rows, entries disagree on their first dim, or the batch
            shows that its rows are not fragments of that length.

    Example:
        >>> import torch
        >>> from torchrl_shapes import to_time_major
        >>> to_time_major(torch.arange(6), 3)
        tensor([[0, 3],
                [1, 4],
                [2, 5]])
    """
    if isinstance(batch, TensorDictBase) and batch.ndim != 1:
        raise ShapeError(
            f"to_time_major takes flat rows, but the batch size is {list(batch.batch_size)}.",
            fix="If that is [envs, time], pass batch.reshape(-1).",
        )
    (rows,) = leading_dims(batch, 1)
    if length < 1 or rows % length:
        raise ShapeError(
            f"length={length} does not divide the {rows} rows.",
            fix="Pass the length of a fragment, or use to_sequences, which pads.",
        )
    _refuse_other_fragments(batch, rows, length)
    result = take_rows(batch, 1, torch.arange(rows).reshape(rows // length, length).T)
    if isinstance(result, TensorDictBase):
        result.names = ["time", None]
    return result


@overload
def from_time_major(batch: Batch) -> Batch: ...
@overload
def from_time_major(batch: Batch, length: int) -> tuple[Batch, Any]: ...
def from_time_major(batch: Batch, length: int | None = None) -> Batch | tuple[Batch, Any]:
    """Undo `to_time_major`: turn `[time, fragments, ...]` into a copy `[rows, ...]`.

    Args:
        batch: A TensorDict, a tensor, an array, or nested dicts of tensors or arrays.
        length: The length given to `to_time_major`, for a result that lacks each fragment's last step
            because that step only bootstraps.

    Returns:
        `[fragments * time, ...]`. With `length`, a pair: `[fragments * length, ...]`, zero in the rows
        that have no value, and a bool mask `[fragments * length]` of the rows that have one.

    Example:
        >>> import torch
        >>> from torchrl_shapes import from_time_major
        >>> from_time_major(torch.tensor([[0, 3], [1, 4], [2, 5]]))
        tensor([0, 1, 2, 3, 4, 5])
    """
    if isinstance(batch, TensorDictBase) and (batch.ndim != 2 or batch.names[1] == "time"):
        raise ShapeError(
            f"from_time_major takes [time, fragments], but the batch size is {list(batch.batch_size)} with "
            f"names {batch.names}.",
            fix="Give it two batch dims, time first.",
        )
    time, fragments = leading_dims(batch, 2)
    if length is not None and length - time not in (0, 1):
        raise ShapeError(
            f"[{time}, {fragments}] is not [{length}, fragments], nor [{length - 1}, fragments] without the "
            "bootstrap step.",
            fix="Put time first, and pass the length given to to_time_major.",
        )
    index = torch.full((fragments, length or time), -1)
    index[:, :time] = torch.arange(time * fragments).reshape(time, fragments).T
    rows = take_rows(batch, 2, index.flatten())
    if length is None:
        return rows
    has_value, first = index.flatten() >= 0, next(leaves(batch))[1]
    return rows, has_value.numpy() if isinstance(first, np.ndarray) else has_value.to(first.device)


def _refuse_other_fragments(batch: Any, rows: int, length: int) -> None:
    """A column that runs on into another trajectory would bootstrap from it."""
    reading = in_place(read_steps(batch, (rows,)).on_host(), 0)
    # Without flags, a break may be the end of an episode, unless nearly every step is one.
    starts = (reading.cut & (lookup(batch, DONE) is not None or reading.is_shuffled())).nonzero()[:, 0] + 1
    if len(inside := starts[starts % length != 0]):
        raise ShapeError(
            f"length={length} does not fit the {rows} rows: another trajectory starts at row "
            f"{int(inside[0])} with no {DONE} before it.",
            fix="Pass the length of a fragment, or use to_sequences. If the rows interleave environments, "
            f"batch.reshape(-1, envs) is already time-major. That is batch.reshape({length}, -1) only if "
            f"each has {length} steps.",
        )
