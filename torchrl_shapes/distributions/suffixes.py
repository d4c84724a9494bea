"""For each place of the last axis, a sum or maximum over that place and all later ones.

Eager code on the CPU takes one loop. Elsewhere it takes `log2(k)` rounds of ops that any exporter knows.
"""

from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..kernels import backends


def largest(x: Tensor) -> Tensor:
    """`out[j] = max(x[j:])`."""
    if backends.can_loop(x):
        return x.flip(-1).cummax(-1).values.flip(-1)
    step = 1
    while step < x.shape[-1]:
        x, step = torch.maximum(x, pad(x[..., step:], (0, step), value=-inf)), 2 * step
    return x


def sums(terms: Tensor, decay: Tensor) -> Tensor:
    """`out[j] = terms[j] + decay[j] * out[j + 1]`, for `terms [..., k]` and `decay [..., k - 1]`."""
    if terms.requires_grad and not decay.requires_grad and backends.can_loop(terms, decay):
        return _Sums.apply(terms, decay)
    stops = torch.zeros_like(terms, dtype=torch.bool)
    return kernels.reverse_scan(terms, pad(decay, (0, 1)), stops, terms.ndim - 1)


class _Sums(torch.autograd.Function):
    """The scan's loop has no gradient of its own. That of the terms is the same scan, the other way."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, decay: Tensor) -> Tensor:
        ctx.save_for_backward(decay)
        return sums(terms.detach(), decay)

    @staticmethod
    def backward(ctx: Any, *d_sums: Tensor) -> tuple[Tensor, None]:
        return sums(d_sums[0].flip(-1), ctx.saved_tensors[0].flip(-1)).flip(-1), None
