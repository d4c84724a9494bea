"""The ops of `scan.py` in plain PyTorch."""

import torch
from torch import Tensor

from .loss_reference import Tables


def reverse_scan(terms: Tensor, decay: Tensor, stops: Tensor, axis: int) -> Tensor:
    """Each round doubles how far a place has summed, so it takes `log2(length)` rounds and no host sync."""
    decay = (decay * torch.ones_like(terms)).masked_fill(stops, 0)  # `where` would copy a scalar on the host
    length, reach = terms.shape[axis], 1
    while reach < length:
        rest = length - reach
        head, weight = terms.narrow(axis, 0, rest), decay.narrow(axis, 0, rest)
        # A weight of 0 has a gradient too.
        ahead = [x.narrow(axis, reach, rest) for x in (terms, decay)]
        later, further = (weight * torch.where((weight != 0) | x.isfinite(), x, 0) for x in ahead)
        terms = torch.cat([head + later, terms.narrow(axis, rest, reach)], axis)
        decay = torch.cat([further, decay.narrow(axis, rest, reach)], axis)
        reach *= 2
    return terms


def result_dtype(*tables: Tensor | None) -> torch.dtype:
    for x in tables:
        if x is not None and x.dtype is torch.float64:
            return torch.float64
    return torch.float32


def generalized_advantage(tables: Tables, axis: int) -> tuple[Tensor, Tensor]:
    reward, value, next_value, terminated, done, cuts, valid, discount, lmbda = tables
    dtype = result_dtype(reward, value, next_value)
    numbers = [x.to(dtype) for x in (reward, value, next_value, discount, lmbda)]
    stops = done if cuts is None else done | cuts
    if valid is not None:
        numbers = [torch.where(valid, x, 0) if x.ndim else x for x in numbers]
        stops = stops | ~(valid & valid.roll(-1, axis))
    reward, value, next_value, discount, lmbda = numbers
    delta = reward + discount * torch.where(terminated, 0, next_value) - value
    advantage = reverse_scan(delta if valid is None else delta.where(valid, 0), discount * lmbda, stops, axis)
    return advantage, advantage + value
