"""The maths of the losses and estimators, as pure functions of tensors.

`valid` is bool `[*S]`, or None if every row counts. What an excluded row holds never reaches a result.
"""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import keep, spread
from ..errors import ShapeError
from ..kernels import reverse_scan

_DISTANCES: dict[str, Callable[..., Tensor]] = {
    "l1": torch.nn.functional.l1_loss,
    "l2": torch.nn.functional.mse_loss,
    "smooth_l1": torch.nn.functional.smooth_l1_loss,
}


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32 or wider: sums and squares overflow in half precision."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def mean(valid: Tensor | None, tensor: Tensor, dims: Sequence[int] | None = None, less: int = 0) -> Tensor:
    """The mean of `tensor [*S, ...]` over valid rows, or 0 if there are none. `dims` are kept at size 1."""
    if valid is None and not less and tensor.numel():
        return tensor.mean() if dims is None else tensor.mean([*dims], keepdim=True)
    used = torch.ones_like(tensor, dtype=torch.bool) if valid is None else spread(valid, tensor)
    total, count = (
        x.sum() if dims is None else x.sum([*dims], keepdim=True)
        for x in (widened(keep(valid, tensor)), used.expand(tensor.shape))
    )
    result = total / (count - less).clamp_min(1)
    return result.to(tensor.dtype) if tensor.is_floating_point() else result


def standardize(
    valid: Tensor | None, tensor: Tensor, dims: Sequence[int], floor: float, less: int = 1
) -> Tensor:
    """Standard scores over `dims`, with a deviation of at least `floor`. `less` is Bessel's correction."""
    wide = widened(tensor)
    if valid is None and prod([tensor.shape[dim] for dim in dims]) > less:  # a third as many ops
        deviation, centre = torch.std_mean(wide, [*dims], correction=less, keepdim=True)
        return ((wide - centre) / deviation.clamp_min(floor)).to(tensor.dtype)
    centred = keep(valid, wide - mean(valid, wide, dims))
    deviation = mean(valid, centred.square(), dims, less).clamp_min(floor**2).sqrt()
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


def other_dims(advantage: Tensor, exclude_dims: Sequence[int]) -> list[int]:
    if not all([-advantage.ndim <= dim < advantage.ndim for dim in exclude_dims]):  # noqa: C419
        raise ShapeError(
            f"normalize_advantage_exclude_dims={tuple(exclude_dims)} is out of bounds for the advantage "
            f"{list(advantage.shape)}.",
            fix="Name its axes. The agents' is -2.",
            entry="normalize_advantage_exclude_dims",
        )
    excluded = [dim % advantage.ndim for dim in exclude_dims]
    return [dim for dim in range(advantage.ndim) if dim not in excluded]


def standardize_advantage(valid: Tensor | None, advantage: Tensor, dims: list[int]) -> Tensor:
    """Standard scores over `dims`. An advantage that is alone in them stays as it is."""
    if prod([advantage.shape[dim] for dim in dims]) <= 1:
        return advantage
    scores = standardize(valid, advantage, dims, 1e-6)
    if valid is None:
        return scores
    return torch.where(
        spread(valid, advantage).expand(advantage.shape).sum(dims, keepdim=True) > 1, scores, advantage
    )


def reduce(valid: Tensor | None, terms: Tensor, reduction: str) -> Tensor:
    """A loss from its `terms [*S, 1]`. With no reduction it is `[*S]`, and 0 in the excluded rows."""
    if reduction == "mean":
        return mean(valid, terms)
    if reduction not in ("sum", "none"):
        raise NotImplementedError(f'reduction is {reduction!r}. Use "mean", "sum" or "none".')
    return keep(valid, terms).sum() if reduction == "sum" else keep(valid, terms).squeeze(-1)


class Ratio(NamedTuple):
    """What PPO's objective is made of, each `[*S, 1]`.

    Attributes:
        log_ratio: the log-prob of the stored action, less that under the policy which PPO stays close to.
        log_weight: the log of a further importance weight, which is not clipped.
        kl: an estimate of the KL divergence to log, in place of `-log_ratio`.
    """

    log_ratio: Tensor
    advantage: Tensor
    log_weight: Tensor | None = None
    kl: Tensor | None = None

    def weighted(self, log_ratio: Tensor) -> Tensor:
        return log_ratio if self.log_weight is None else log_ratio + self.log_weight


def surrogate(ratio: Ratio) -> Tensor:
    return ratio.weighted(ratio.log_ratio).exp() * ratio.advantage


def clipped_surrogate(ratio: Ratio, low: Tensor, high: Tensor) -> Tensor:
    """Schulman et al., 2017, equation 7, with bounds on the log-ratio. Only one bound can bind."""
    clipped = torch.where(
        ratio.advantage > 0, ratio.log_ratio.clamp(max=high), ratio.log_ratio.clamp(min=low)
    )
    return ratio.weighted(clipped).exp() * ratio.advantage


def kl_approx(valid: Tensor | None, ratio: Ratio) -> Tensor:
    return -mean(valid, ratio.log_ratio.detach()) if ratio.kl is None else mean(valid, ratio.kl.detach())


def clip_metrics(valid: Tensor | None, ratio: Ratio, low: Tensor, high: Tensor) -> dict[str, Tensor]:
    """What ClipPPO logs. `"ESS"` is the effective sample size along the first axis, as a share."""
    log_ratio = ratio.log_ratio.detach()
    live = keep(valid, ratio.weighted(log_ratio).detach(), -inf)
    squares = widened(live.squeeze(-1)).softmax(0).square().sum(0)
    if valid is None:
        share = 1 / (squares * len(live))
    else:
        share = (1 / (squares * spread(valid.sum(0), squares))).nan_to_num(0)
    return {
        "clip_fraction": mean(valid, (log_ratio.clamp(low, high) != log_ratio).to(log_ratio.dtype)),
        "kl_approx": kl_approx(valid, ratio),
        "ESS": share.to(live.dtype),
        "max_ratio": live.max().exp() if live.numel() else live.sum(),
        "mean_ratio": mean(valid, live.exp()),
    }


def penalty_factor(
    valid: Tensor | None, kl: Tensor, target: float, increment: float, decrement: float
) -> Tensor:
    """What the weight of the KL penalty is multiplied by: Schulman et al., 2017, section 4."""
    found = mean(valid, kl)
    factor = torch.ones_like(found, dtype=widened(found).dtype)
    factor = factor.masked_fill(found < target / 1.5, decrement).masked_fill(found > target * 1.5, increment)
    if valid is None:
        return factor if kl.numel() else torch.ones_like(factor)
    return torch.where(valid.any(), factor, 1)


def value_loss(
    valid: Tensor | None, target: Tensor, value: Tensor, kind: str, old: Tensor | None, clip: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The loss of each row. With `old`, it is no less than that of the value within `clip` of `old`.

    The second result is the share of values that lie further away.
    """
    if kind not in _DISTANCES:
        raise NotImplementedError(f"loss_critic_type is {kind!r}. Use one of {', '.join(_DISTANCES)}.")
    terms = _DISTANCES[kind](value, target, reduction="none")
    if old is None or clip is None:
        return terms, None
    moved = value - old
    step = moved.clamp(-clip, clip)
    terms = torch.maximum(terms, _DISTANCES[kind](old + step, target, reduction="none"))
    return terms, mean(valid, (step != moved).to(value.dtype))


def explained_variance(valid: Tensor | None, target: Tensor, value: Tensor) -> Tensor:
    """Along the first axis, and 0 where no row counts."""
    error = target.detach() - value.detach()
    both = widened(torch.stack([error, target.detach().to(error.dtype)], -1))
    residual, total = mean(valid, (both - mean(valid, both, [0])).square(), [0])[0].unbind(-1)
    share = (1 - residual / (total + torch.finfo(target.dtype).eps)).to(error.dtype)
    return keep(None if valid is None else valid.any(0), share)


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
