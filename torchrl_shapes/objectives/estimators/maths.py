"""Returns and advantages, as pure functions of tensors. `kernels/loss_reference.py` has the losses."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import reverse_scan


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
        return reverse_scan(terms, (self.discount * trace).to(terms.dtype), self.stops, self.axis)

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
