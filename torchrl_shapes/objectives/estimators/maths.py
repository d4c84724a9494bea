"""Returns and advantages, as pure functions of tensors. `kernels.generalized_advantage` is GAE."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._tensors import keep
from ...kernels import reverse_scan
from ...kernels.loss_reference import widened


class Transitions(NamedTuple):
    """What a return is made of, with the steps in time order along an axis. All broadcast to the reward."""

    reward: Tensor
    value: Tensor
    next_value: Tensor
    terminated: Tensor
    done: Tensor
    cuts: Tensor | None  # the return stops here all the same
    valid: Tensor | None  # the other steps may hold anything
    discount: Tensor  # gamma, to the power of the step's length


def _bootstrap(steps: Transitions) -> Tensor:
    return keep(steps.valid, widened(steps.next_value).masked_fill(steps.terminated, 0))


def _stops(steps: Transitions, axis: int) -> Tensor:
    """Where a return ends with the step's own bootstrap."""
    valid = keep(steps.valid, torch.ones_like(steps.done))
    goes_on = valid & valid.roll(-1, axis) & ~(steps.done if steps.cuts is None else steps.done | steps.cuts)
    goes_on.narrow(axis, goes_on.shape[axis] - 1, 1).fill_(False)
    return ~goes_on


def one_step_return(steps: Transitions) -> Tensor:
    return keep(steps.valid, widened(steps.reward)) + steps.discount * _bootstrap(steps)


def lambda_return(steps: Transitions, lmbda: Tensor | float, axis: int) -> Tensor:
    """`G[t] = r[t] + gamma * ((1 - lambda) * V[t + 1] + lambda * G[t + 1])`."""
    stops = _stops(steps, axis)
    terms = one_step_return(steps._replace(discount=steps.discount * (1 - lmbda * ~stops)))
    return reverse_scan(terms, (steps.discount * lmbda).to(terms.dtype), stops, axis)


def v_trace(steps: Transitions, rho: Tensor, trace: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The advantage and target of Espeholt et al., 2018, from the two clipped importance ratios."""
    stops, value = _stops(steps, axis), keep(steps.valid, steps.value)
    terms = rho * (one_step_return(steps) - value)
    target = value + reverse_scan(terms, (steps.discount * trace).to(terms.dtype), stops, axis)
    later = torch.where(stops, _bootstrap(steps), target.roll(-1, axis))
    return rho * (keep(steps.valid, steps.reward) + steps.discount * later - value), target
