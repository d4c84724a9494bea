"""The losses as pure functions of tensors, for any device, dtype and order of derivative.

They define what the fused losses compute. `valid` is bool `[*S]`, or None if every row counts. What an
excluded row holds never reaches a result or a gradient.
"""

from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._tensors import keep, spread, to_device

DISTANCES: dict[str, Callable[..., Tensor]] = {
    "l1": torch.nn.functional.l1_loss,
    "l2": torch.nn.functional.mse_loss,
    "smooth_l1": torch.nn.functional.smooth_l1_loss,
}
Total = Callable[[Tensor], Tensor]
Tables = Sequence[Any]  # tensors, of which some may be None


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32 or wider: sums and squares overflow in half precision."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def _whole_slope(clamped: Tensor, free: Tensor) -> Tensor:
    """On a bound the slope is 1, as in the kernels. That of `clamp` depends on PyTorch's version."""
    return torch.where(clamped == free, free, clamped)


def _beside(bound: Tensor, table: Tensor) -> Tensor:
    """`clamp` takes no bound from the host, though arithmetic does."""
    is_apart = not table.is_cpu and isinstance(bound, Tensor) and bound.is_cpu
    return to_device(bound, table.device) if is_apart else bound


def mean(valid: Tensor | None, tensor: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The mean of `tensor [*S, ...]` over valid rows, or 0 if there are none. `dims` are kept at size 1."""
    if valid is None and tensor.numel():
        return tensor.mean() if dims is None else tensor.mean([*dims], keepdim=True)
    used = torch.ones_like(tensor, dtype=torch.bool) if valid is None else spread(valid, tensor)
    terms = widened(keep(valid, tensor)), used.expand(tensor.shape)
    total, count = (x.sum() if dims is None else x.sum([*dims], keepdim=True) for x in terms)
    result = total / count.clamp_min(1)
    return result.to(tensor.dtype) if tensor.is_floating_point() else result


def reduce(valid: Tensor | None, terms: Tensor, reduction: str) -> Tensor:
    """A loss from its `terms [*S, 1]`. With no reduction it is `[*S]`, and 0 in the excluded rows."""
    if reduction == "mean":
        return mean(valid, terms)
    if reduction not in ("sum", "none"):
        raise NotImplementedError(f'reduction is {reduction!r}. Use "mean", "sum" or "none".')
    return keep(valid, terms).sum() if reduction == "sum" else keep(valid, terms).squeeze(-1)


def standardize(
    valid: Tensor | None,
    tensor: Tensor,
    among: Sequence[int] | Tensor,
    floor: float,
    less: int = 1,
    *,
    keeps_lone: bool = False,
    over_processes: Total | None = None,
) -> Tensor:
    """Standard scores by the mean and deviation of the valid rows. Excluded rows get scores too.

    Args:
        among: the dims that share a mean, or ids that broadcast to `tensor` and are equal where they do.
        floor: the least deviation.
        less: what Bessel's correction takes from the count.
        keeps_lone: numbers that are too few to have a deviation stay as they are.
        over_processes: sums a tensor over the processes that hold the other rows.
    """
    total = _summing(among, tensor.shape)
    # In float32, the rounding of the mean of equal numbers would pass for their deviation.
    wide = widened(tensor) if tensor.is_mps else tensor.double()
    count = total(keep(valid, torch.ones_like(wide)))
    centre = total(keep(valid, wide)) / count.clamp_min(1)
    squares = total(keep(valid, wide - centre).square())
    if over_processes is not None:
        own = torch.stack([count, count * centre, squares + count * centre.square()])
        count, summed, squares = over_processes(own).unbind()
        centre = summed / count.clamp_min(1)
        squares = squares - summed * centre
    deviation = (squares / (count - less).clamp_min(1)).clamp_min(floor**2).sqrt()
    if valid is not None and wide.requires_grad:  # or an excluded NaN would reach the deviation's gradient
        is_sound = spread(valid, wide) | wide.isfinite()
        scores = torch.where(is_sound, (keep(is_sound, wide) - centre) / deviation, wide.detach())
    else:
        scores = (wide - centre) / deviation
    scores = scores.to(tensor.dtype if tensor.is_floating_point() else torch.get_default_dtype())
    return torch.where(count > less, scores, tensor) if keeps_lone else scores


def _summing(among: Sequence[int] | Tensor, shape: torch.Size) -> Total:
    if not isinstance(among, Tensor):
        return lambda terms: terms.sum([*among], keepdim=True) if among else terms
    ids, group = among.expand(shape).unique(return_inverse=True)
    return lambda terms: terms.new_zeros(len(ids)).index_add(0, group.flatten(), terms.flatten())[group]


class Ratio(NamedTuple):
    """What PPO's objective is made of, each `[*S, 1]`."""

    log_ratio: Tensor  # the stored action's log-prob, less that under the policy which PPO stays close to
    advantage: Tensor
    log_weight: Tensor | None = None  # the log of a further importance weight, which is not clipped
    kl: Tensor | None = None  # an estimate of the KL divergence to log, in place of `-log_ratio`

    def weighted(self, log_ratio: Tensor) -> Tensor:
        return log_ratio if self.log_weight is None else log_ratio + self.log_weight


def kl_approx(valid: Tensor | None, ratio: Ratio) -> Tensor:
    return -mean(valid, ratio.log_ratio.detach()) if ratio.kl is None else mean(valid, ratio.kl.detach())


def clipped(
    valid: Tensor | None, ratio: Ratio, epsilons: tuple[Tensor, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The terms of Schulman et al., 2017, equation 7, as a loss, and what ClipPPO logs.

    The ratio is held between `1 - epsilons[0]` and `1 + epsilons[1]`. `"ESS"` is the effective sample size
    along the first axis, as a share.
    """
    below, above = (_beside(x, ratio.log_ratio) for x in epsilons)
    low, high = (-below).clamp_min(-1).log1p(), above.log1p()
    held = torch.where(ratio.advantage > 0, ratio.log_ratio.clamp(max=high), ratio.log_ratio.clamp(min=low))
    held = _whole_slope(held, ratio.log_ratio)
    log_ratio = ratio.log_ratio.detach()
    live = keep(valid, ratio.weighted(log_ratio).detach(), -inf)
    squares = widened(live.squeeze(-1)).softmax(0).square().sum(0)
    if valid is None:
        share = 1 / (squares * len(live))
    else:
        share = keep(valid.any(0), 1 / (squares * spread(valid.sum(0), squares)))
    return -ratio.weighted(held).exp() * ratio.advantage, {
        "clip_fraction": mean(valid, (log_ratio.clamp(low, high) != log_ratio).to(log_ratio.dtype)),
        "kl_approx": kl_approx(valid, ratio),
        "ESS": share.to(live.dtype),
        "max_ratio": live.max().exp() if live.numel() else live.sum(),
        "mean_ratio": mean(valid, live.exp()),
    }


def clipped_objective(tables: Tables, settings: Tables, reduction: str, forbids: bool) -> dict[str, Tensor]:
    """See `kernels.clipped_objective`."""
    (valid, log_prob, entropy, stored, advantage), (below, above, entropy_coeff) = tables, settings
    log_prob = torch.where(log_prob == -inf, nan, log_prob) if forbids else log_prob
    ratio = Ratio(keep(valid, log_prob - stored).unsqueeze(-1), keep(valid, advantage))
    terms, out = clipped(valid, ratio, (below, above))
    out["loss_objective"] = reduce(valid, terms, reduction)
    if entropy is not None:
        out["entropy"] = mean(valid, entropy.detach())
        out["loss_entropy"] = reduce(valid, -entropy_coeff * keep(valid, entropy).unsqueeze(-1), reduction)
    return out


def value_loss(tables: Tables, settings: Tables, kind: str, reduction: str, explains: bool) -> Tables:
    """See `kernels.value_loss`."""
    (valid, value, target, old), (clip, coeff) = tables, settings
    if kind not in DISTANCES:
        raise NotImplementedError(f"loss_critic_type is {kind!r}. Use one of {', '.join(DISTANCES)}.")
    target, value, clip_fraction = keep(valid, target), keep(valid, value), None
    terms = DISTANCES[kind](value, target, reduction="none")
    if old is not None:
        moved = value - (old := keep(valid, old))
        clip = _beside(clip, moved)
        step = _whole_slope(moved.clamp(-clip, clip), moved)
        terms = torch.maximum(terms, DISTANCES[kind](old + step, target, reduction="none"))
        clip_fraction = mean(valid, (step != moved).to(value.dtype))
    loss = reduce(valid, terms if coeff is None else coeff * terms, reduction)
    return loss, clip_fraction, _explained_variance(valid, target, value) if explains else None


def _explained_variance(valid: Tensor | None, target: Tensor, value: Tensor) -> Tensor:
    error = target.detach() - value.detach()
    both = widened(torch.stack([error, target.detach().to(error.dtype)], -1))
    residual, total = mean(valid, (both - mean(valid, both, [0])).square(), [0])[0].unbind(-1)
    share = (1 - residual / (total + torch.finfo(target.dtype).eps)).to(error.dtype)
    return keep(None if valid is None else valid.any(0), share)
