"""Reads a table of masks, which has a row for each value of a parent action."""

from math import prod

import torch
from torch import Tensor
from torchrl.data import OneHot

from .._tensors import label
from ..errors import ShapeError
from ..values import read_index, read_one_hot
from .spaces import Space


def chosen_row(table: Tensor, action: Tensor, space: Space) -> Tensor:
    """The mask that the parent's `action` picks from `table`. It is empty where that is out of range."""
    assert space.parent is not None
    (size,), count = space.parent.nvec, prod(space.rows)
    if isinstance(space.parent.spec, OneHot) and action.numel() == count * size:
        index = read_one_hot(action.reshape(count, size))
    elif action.numel() == count:
        index = read_index(action).reshape(count)
    else:
        name = label(space.parent.key)
        raise ShapeError(
            f"{name} is {list(action.shape)}, so it picks no row of the table {list(table.shape)}.",
            fix="Append ReadActionMask after the transforms that change this action.",
            entry=name,
        )
    picked = index.to(table.device).unsqueeze(-1) == torch.arange(size, device=table.device)
    row = (table.reshape(count, size, -1) & picked.unsqueeze(-1)).any(1)
    return row.reshape(space.given(None).mask_shape)


def any_row(table: Tensor, space: Space) -> Tensor:
    """What a legal policy can play for some value of the parent, which is 0 where a head's row is empty."""
    axis = len(space.rows) - len(space.mask_shape)  # from the end, as a batch of states may come first
    rows = table.flatten(axis + 1)
    flags = rows.any(-2)
    for head, allowed in zip(rows.split(space.nvec, -1), flags.split(space.nvec, -1), strict=True):
        allowed[..., 0] |= ~head.any(-1).all(-1)
    return flags.unflatten(-1, space.mask_shape[axis + 1 :])
