"""The reverse scan behind every value estimator."""

import torch
from torch import Tensor

from . import backends


def reverse_scan(terms: Tensor, decay: Tensor, stops: Tensor, axis: int) -> Tensor:
    """Return `out[t] = terms[t] + decay[t] * out[t + 1]` along `axis`, with 0 after the last place.

    `terms` and `decay`, which broadcasts to it, are float32 or float64. Nothing passes a place where `stops`
    is True or the decay is 0, not even NaN.
    """
    needs_gradient = torch.is_grad_enabled() and (terms.requires_grad or decay.requires_grad)
    if needs_gradient or not backends.can_loop(terms, decay, stops):
        return _by_doubling(terms, decay * ~stops, axis)
    decay, stops = (x if x.shape == terms.shape else x.expand(terms.shape) for x in (decay, stops))
    return backends.load("numba").reverse_scan(terms, decay, stops, axis)


def _by_doubling(terms: Tensor, decay: Tensor, axis: int) -> Tensor:
    """Each round doubles how far a place has summed, so it takes `log2(length)` rounds and no host sync."""
    length, reach = terms.shape[axis], 1
    while reach < length:
        rest = length - reach
        head, weight = terms.narrow(axis, 0, rest), decay.narrow(axis, 0, rest)
        later = terms.narrow(axis, reach, rest)
        later = torch.where((weight != 0) | later.isfinite(), later, 0)  # a weight of 0 has a gradient too
        terms = torch.cat([head + weight * later, terms.narrow(axis, rest, reach)], axis)
        decay = torch.cat([weight * decay.narrow(axis, reach, rest), decay.narrow(axis, rest, reach)], axis)
        reach *= 2
    return terms
