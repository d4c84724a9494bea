"""`linear` on the CPU: only the legal products, or a dense one where that is faster."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..operands import Operands
from ..threads import share
from . import sparse
from .memory import Addresses, table

# A listed product costs about as much as this many in a dense one, which also pays once to read the weights.
_LISTED_COST, _WEIGHTS_COST = 16, 4


class Slots:
    """A list of the legal slots; see `sparse.py`. `count` is None if there are too many for it to pay."""

    def __init__(self, groups: int, room: int) -> None:
        self._arrays = np.zeros(groups + 2, np.int64), np.empty(room, np.int32)
        self.addresses = tuple([array.ctypes.data for array in self._arrays])
        self.count: int | None = None


def _zeros(rows: int, n: int) -> Tensor:
    """Memory that is fresh from the system is zero already. NumPy knows that, and PyTorch would write it."""
    return torch.from_numpy(np.zeros((rows, n), np.float32))


def legal_slots(hidden: Tensor, mask: Tensor) -> Slots:
    rows, n = mask.shape
    given, room = Addresses(Operands(hidden, mask, 1, (n,))), (rows + _WEIGHTS_COST) * n // _LISTED_COST
    by_row = Slots(rows, room + n)
    count = sparse.list_by_row(given.inputs, rows, n, room, by_row.addresses)
    by_row.count = None if count > room else count
    return by_row


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor, by_row: Slots) -> Tensor:
    (rows, width), n = hidden.shape, weight.shape[0]
    if by_row.count is None:
        logits = torch.mm(hidden, weight.T, out=table(hidden, rows, n))
        given, bias = Addresses(Operands(logits, mask, 1, (n,))), None if bias is None else bias.contiguous()
        share(rows, n, sparse.finish, given.inputs, n, 0 if bias is None else bias.data_ptr())
        return logits
    logits = _zeros(rows, n)
    tensors = [None if x is None else x.contiguous() for x in (hidden, weight, bias, logits)]
    addresses = tuple([0 if x is None else x.data_ptr() for x in tensors])
    share(
        rows, n + by_row.count * width // max(rows, 1), sparse.products, by_row.addresses, n, width, addresses
    )
    return logits


def linear_backward(
    hidden: Tensor,
    weight: Tensor,
    mask: Tensor,
    by_row: Slots,
    d_logits: Tensor,
    of_hidden: bool,
    of_layer: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, width), n = hidden.shape, weight.shape[0]
    new = _zeros if by_row.count is not None else partial(table, hidden)
    d_hidden, d_weight = new(rows * of_hidden, width), new(n * of_layer, width)
    d_bias = hidden.new_zeros(n * of_layer)
    d_logits = d_logits if d_logits.stride(1) == 1 else d_logits.contiguous()
    if by_row.count is None:
        given = Addresses(Operands(d_logits, mask, 1, (n,)))
        has_stray, has_empty_row = sparse.survey(given.inputs, rows, n, d_bias.data_ptr() if of_layer else 0)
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
        by_column, moved = Slots(n, by_row.count), torch.empty_like(values)
        sparse.list_by_column(
            rows, n, by_row.addresses, values.data_ptr(), by_column.addresses, moved.data_ptr()
        )
        _weighted_sums(by_column, moved, hidden, d_weight, d_bias)
    return d_hidden, d_weight, d_bias


def _weighted_sums(listed: Slots, values: Tensor, source: Tensor, out: Tensor, totals: Tensor | None) -> None:
    (groups, width), source = out.shape, source.contiguous()
    addresses = (
        values.data_ptr(),
        source.data_ptr(),
        out.data_ptr(),
        0 if totals is None else totals.data_ptr(),
    )
    cost = width * (1 + len(values) // max(groups, 1))
    share(groups, cost, sparse.weighted_sums, listed.addresses, width, addresses)
