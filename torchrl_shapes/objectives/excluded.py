"""Keeps rows that a loss mask excludes out of gradients, statistics and metrics.

What a loss uses of it does not depend on values for its shapes, so it compiles and needs no host sync.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from tensordict import is_tensor_collection
from torch import Tensor

from ..shapes import Shape

PADDING = ("collector", "mask")


def spread(valid: Tensor, like: Tensor) -> Tensor:
    """`valid [*S]`, with a size-1 axis for each further axis of `like [*S, ...]`."""
    return valid.reshape(valid.shape + (1,) * (like.ndim - valid.ndim))


def keep(valid: Tensor | None, tensor: Tensor, fill: float = 0) -> Tensor:
    """`tensor [*S, ...]`, with `fill` in the excluded rows."""
    return tensor if valid is None else torch.where(spread(valid, tensor), tensor, tensor.new_full((), fill))


def any_agent(valid: Tensor, batch: Shape) -> Tensor:
    return valid.flatten(len(batch)).any(-1) if valid.ndim > len(batch) else valid


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32 or wider: sums and squares overflow in half precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def mean(valid: Tensor, tensor: Tensor, dims: list[int] | None = None, less: int = 0) -> Tensor:
    """The mean of `tensor [*S, ...]` over valid rows, or 0 if there are none. `dims` are kept at size 1."""
    used = spread(valid, tensor).expand(tensor.shape)
    total, count = (
        x.sum() if dims is None else x.sum(dims, keepdim=True) for x in (widened(keep(valid, tensor)), used)
    )
    return (total / (count - less).clamp_min(1)).to(tensor.dtype)


def standardize(valid: Tensor, advantage: Tensor, exclude_dims: Sequence[int]) -> Tensor:
    """What TorchRL's advantage normalisation gives on the valid rows alone."""
    excluded = [dim % advantage.ndim for dim in exclude_dims]
    dims = [dim for dim in range(advantage.ndim) if dim not in excluded]
    if not dims:
        return advantage
    centred = widened(advantage) - mean(valid, widened(advantage), dims)
    scale = mean(valid, centred.square(), dims, less=1).sqrt().clamp_min(1e-6)
    several = spread(valid, advantage).expand(advantage.shape).sum(dims, keepdim=True) > 1
    return torch.where(several, (centred / scale).to(advantage.dtype), advantage)


def standardize_groups(valid: Tensor | None, tensor: Tensor, groups: Tensor | None) -> Tensor:
    """What TorchRL's estimators give when they standardise the valid rows alone, within any `groups`."""
    groups = tensor.new_zeros((), dtype=torch.int64) if groups is None else groups
    ids, group = spread(groups, tensor).expand(tensor.shape).unique(return_inverse=True)

    def total(terms: Tensor) -> Tensor:
        return terms.new_zeros(len(ids)).index_add(0, group.flatten(), keep(valid, terms).flatten())[group]

    wide = tensor.double() if tensor.is_cpu else widened(tensor)  # `index_add` sums one term at a time
    count = total(torch.ones_like(wide))
    centred = keep(valid, wide - total(wide) / count.clamp_min(1))
    variance = total(centred.square()) / (count - 1).clamp_min(1)
    return (centred / variance.clamp_min(1e-10).sqrt()).to(tensor.dtype)


def metrics(loss: Any, valid: Tensor, seen: dict[str, Any]) -> dict[str, Tensor]:
    """TorchRL's logged metrics by its own definitions, over the valid rows of the per-row values `seen`."""
    found: dict[str, Tensor] = {
        name: mean(valid, seen[name]) for name in ("kl_approx", "pred_value", "target_value") if name in seen
    }
    if "entropy" in seen:
        entropy = seen["entropy"]
        if is_tensor_collection(entropy):
            found["composite_entropy"] = entropy.apply(lambda head: keep(valid, head))
            entropy = entropy.sum(dim="feature", reduce=True)
        found["entropy"] = mean(valid, entropy)
    if "td_error" in seen:
        found["td_error"] = mean(valid, seen["td_error"], [0])[0]
    if "log_weight" in seen:
        log_weight, bounds = seen["log_weight"], seen["clip_bounds"]
        behaviour = log_weight if seen["log_is_weight"] is None else log_weight + seen["log_is_weight"]
        live = keep(valid, behaviour, -inf).squeeze(-1)
        ess = (2 * live.logsumexp(0) - (2 * live).logsumexp(0)).exp() / valid.sum(0)
        found["ESS"] = torch.where(valid.any(0), ess, 0)
        found["max_ratio"], found["mean_ratio"] = live.exp().max(), mean(valid, behaviour.exp())
        if bounds is not None:
            found["clip_fraction"] = mean(
                valid, (log_weight.clamp(*bounds) != log_weight).to(log_weight.dtype)
            )
    if "critic" in seen:
        target, value, old = seen["critic"]
        residual, total = (
            mean(valid, (x - mean(valid, x, [0])).square(), [0])[0]
            for x in (widened(target - value), widened(target))
        )
        explained = 1 - residual / (total + torch.finfo(target.dtype).eps)
        found["explained_variance"] = keep(valid.any(0), explained).to(
            torch.promote_types(target.dtype, value.dtype)
        )
        if old is not None and loss.clip_value is not None:
            found["value_clip_fraction"] = mean(
                valid, ((value - old).abs() > loss.clip_value).to(value.dtype)
            )
    return found
