"""The maths of the losses and estimators, as pure functions of tensors.

`valid` is bool `[*S]`, or None if every row counts. What an excluded row holds never reaches a result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import keep, spread
from ..kernels import reverse_scan


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32 or wider: sums and squares overflow in half precision."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def mean(valid: Tensor | None, tensor: Tensor, dims: Sequence[int] | None = None, less: int = 0) -> Tensor:
    """The mean of `tensor [*S, ...]` over valid rows, or 0 if there are none. `dims` are kept at size 1."""
    if valid is None and dims is None and not less:
        return tensor.mean()
    used = torch.ones_like(tensor, dtype=torch.bool) if valid is None else spread(valid, tensor)
    total, count = (
        x.sum() if dims is None else x.sum([*dims], keepdim=True)
        for x in (widened(keep(valid, tensor)), used.expand(tensor.shape))
    )
    result = total / (count - less).clamp_min(1)
    return result.to(tensor.dtype) if tensor.is_floating_point() else result


def standardize(valid: Tensor | None, tensor: Tensor, dims: Sequence[int], floor: float) -> Tensor:
    """Standard scores over `dims`, with Bessel's correction, and a deviation of at least `floor`."""
    wide = widened(tensor)
    centred = keep(valid, wide - mean(valid, wide, dims))
    deviation = mean(valid, centred.square(), dims, less=1).clamp_min(floor**2).sqrt()
    return (centred / deviation).to(tensor.dtype)


def standardize_groups(valid: Tensor | None, tensor: Tensor, groups: Tensor, floor: float) -> Tensor:
    """`standardize` among the elements that have the same id in `groups`, which broadcasts to `tensor`."""
    ids, group = groups.expand(tensor.shape).unique(return_inverse=True)

    def total(terms: Tensor) -> Tensor:
        return terms.new_zeros(len(ids)).index_add(0, group.flatten(), keep(valid, terms).flatten())[group]

    wide = tensor.double() if tensor.is_cpu else widened(tensor)  # `index_add` sums one term at a time
    count = total(torch.ones_like(wide))
    centred = keep(valid, wide - total(wide) / count.clamp_min(1))
    variance = total(centred.square()) / (count - 1).clamp_min(1)
    return (centred / variance.clamp_min(floor**2).sqrt()).to(tensor.dtype)


class Transitions(NamedTuple):
    """What a return is made of. All tensors have one shape, with the steps in time order along `axis`.

    Attributes:
        bootstrap: the value of the next state, or 0 where the episode terminates.
        discount: gamma, to the power of the step's length. It may be a scalar.
        stops: the return ends with this step's bootstrap. True for the last step.
    """

    reward: Tensor
    bootstrap: Tensor
    discount: Tensor
    stops: Tensor
    axis: int

    def scan(self, terms: Tensor, trace: Tensor | float) -> Tensor:
        """The sum of `terms` from each step to its stop, weighted by the discounts and traces so far."""
        return reverse_scan(terms, (self.discount * trace * ~self.stops).to(terms.dtype), self.axis)

    def one_step_return(self) -> Tensor:
        return self.reward + self.discount * self.bootstrap


def generalized_advantage(steps: Transitions, value: Tensor, lmbda: Tensor) -> Tensor:
    """Schulman et al., 2016, equation 16."""
    return steps.scan(steps.one_step_return() - value, lmbda)


def lambda_return(steps: Transitions, lmbda: Tensor | float) -> Tensor:
    """`G[t] = r[t] + gamma * ((1 - lambda) * V[t + 1] + lambda * G[t + 1])`."""
    share = 1 - lmbda * ~steps.stops
    return steps.scan(steps.reward + steps.discount * share * steps.bootstrap, lmbda)


def v_trace(steps: Transitions, value: Tensor, rho: Tensor, trace: Tensor) -> tuple[Tensor, Tensor]:
    """The advantage and target of Espeholt et al., 2018, from the two clipped importance ratios."""
    target = value + steps.scan(rho * (steps.one_step_return() - value), trace)
    later = torch.where(steps.stops, steps.bootstrap, target.roll(-1, steps.axis))
    return rho * (steps.reward + steps.discount * later - value), target
