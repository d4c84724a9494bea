"""`linear` on the CPU: only the legal products, or a dense one where that is faster."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..pointers import BOOL, FLOAT32, readable
from ..threads import share
from . import sparse
from .memory import CPU, addresses, row_inputs, table

# A listed product costs about as much as this many in a dense one, which also pays once to read the weights.
_LISTED_COST, _WEIGHTS_COST = 16, 4


class Slots:
    """The legal slots of `[groups, n]`; see `sparse.py`. `count` is None if there are too many to list."""

    def __init__(self, groups: int, n: int, room: int) -> None:
        self._arrays = np.zeros(groups + 2, np.int64), np.empty(room, np.int32)
        self.addresses = tuple([array.ctypes.data for array in self._arrays])
        self.shape = groups, n
        self.count: int | None = None


def legal_slots(mask: Tensor) -> Slots:
    rows, n = mask.shape
    mask, room = readable("mask", mask, BOOL, (rows, n), CPU, 1), (rows + _WEIGHTS_COST) * n // _LISTED_COST
    by_row = Slots(rows, n, room + n)
    count = sparse.list_by_row(row_inputs(None, mask), rows, n, room, by_row.addresses)
    by_row.count = None if count > room else count
    return by_row


def _readable(hidden: Tensor, weight: Tensor, mask: Tensor, by_row: Slots) -> tuple[Tensor, Tensor, Tensor]:
    """The three in the sizes that were listed. A dense product takes any strides."""
    (rows, n), width, strided = by_row.shape, hidden.shape[-1], 2 if by_row.count is None else 0
    hidden = readable("hidden", hidden, FLOAT32, (rows, width), CPU, strided)
    weight = readable("weight", weight, FLOAT32, (n, width), CPU, strided)
    return hidden, weight, readable("mask", mask, BOOL, (rows, n), CPU, 1)


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor, slots: Any = None) -> Tensor:
    """`slots` are the mask's `legal_slots`, if the caller has listed them."""
    hidden, weight, mask = _readable(hidden, weight, mask, by_row := slots or legal_slots(mask))
    (rows, n), width = mask.shape, hidden.shape[1]
    bias = None if bias is None else readable("bias", bias, FLOAT32, (n,), CPU)
    logits = table(hidden, rows, n)
    if by_row.count is None:
        torch.mm(hidden, weight.T, out=logits)
        share(rows, n, sparse.finish, row_inputs(logits, mask), n, *addresses(bias))
        return logits
    cost = n + by_row.count * width // max(rows, 1)
    share(rows, cost, sparse.products, by_row.addresses, n, width, addresses(hidden, weight, bias, logits))
    return logits


def linear_backward(
    hidden: Tensor, weight: Tensor, mask: Tensor, d_logits: Tensor, needs: Sequence[bool], slots: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `hidden`, `weight` and the bias. Those that `needs` leaves out may have no rows."""
    hidden, weight, mask = _readable(hidden, weight, mask, by_row := slots or legal_slots(mask))
    (rows, n), width, of_hidden, of_layer = mask.shape, hidden.shape[1], needs[0], needs[1] or needs[2]
    d_logits = readable("gradient of the logits", d_logits, FLOAT32, (rows, n), CPU, 1)
    d_hidden, d_weight = table(hidden, rows * of_hidden, width), table(hidden, n * of_layer, width)
    d_bias = hidden.new_zeros(n * of_layer)
    if by_row.count is None:
        inputs = row_inputs(d_logits, mask)
        has_stray, has_empty_row = sparse.survey(inputs, rows, n, d_bias.data_ptr() if of_layer else 0)
        d_logits = torch.where(mask, d_logits, 0) if has_stray else d_logits
        if of_hidden:
            torch.mm(d_logits, weight, out=d_hidden)
        if of_layer:
            hidden = torch.where(mask.any(-1, keepdim=True), hidden, 0) if has_empty_row else hidden
            torch.mm(d_logits.T, hidden, out=d_weight)
        return d_hidden, d_weight, d_bias

    values = hidden.new_empty(by_row.count)
    sparse.gather(rows, by_row.addresses, d_logits.data_ptr(), d_logits.stride(0), values.data_ptr())
    if of_hidden:
        _weighted_sums(by_row, values, weight, d_hidden, None)
    if of_layer:
        by_column, moved = Slots(n, rows, by_row.count), torch.empty_like(values)
        at_values, at_moved = addresses(values, moved)
        sparse.list_by_column(rows, n, by_row.addresses, at_values, by_column.addresses, at_moved)
        _weighted_sums(by_column, moved, hidden, d_weight, d_bias)
    return d_hidden, d_weight, d_bias


def _weighted_sums(listed: Slots, values: Tensor, source: Tensor, out: Tensor, totals: Tensor | None) -> None:
    groups, width = out.shape
    cost = width * (1 + len(values) // max(groups, 1))
    share(groups, cost, sparse.weighted_sums, listed.addresses, width, addresses(values, source, out, totals))
