"""What PPO, A2C and REINFORCE log, by TorchRL's definitions but over the rows `valid [*S]` alone."""

from math import inf
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ... import _compat
from ..._tensors import keep, spread
from ..batch.call import Call
from ..batch.statistics import mean, widened
from . import metrics


def policy_metrics(loss: Any, call: Call, valid: Tensor, out: TensorDictBase) -> dict[str, Any]:
    record = call.record
    found, entropy = {}, record.entropy
    if isinstance(entropy, TensorDictBase):
        found["composite_entropy"] = entropy.apply(lambda head: keep(valid, head))
        entropy = entropy.sum(dim="feature", reduce=True)
    per_row = {"entropy": entropy, "kl_approx": record.kl_approx}
    if record.log_ratio is not None and record.log_behaviour_ratio is not None and "ESS" in out:
        log_ratio, live = record.log_ratio, keep(valid, record.log_behaviour_ratio, -inf)
        per_row["mean_ratio"] = ratio = live.exp()
        per_row["clip_fraction"] = (log_ratio.clamp(*getattr(loss, _compat.CLIP_BOUNDS)) != log_ratio).to(
            ratio.dtype
        )
        share = _effective_share(valid, live.squeeze(-1))
        if (
            call.batch.on_turn is not None
        ):  # in games that start together, a player has no row at every other step
            share = torch.where(valid.any(0), share, mean(valid.any(0), share))
        found |= {"ESS": _compat.logged_ess(share, loss.reduction), "max_ratio": ratio.max()}
    return found | metrics.means(valid, per_row)


def critic_metrics(loss: Any, call: Call, valid: Tensor, out: TensorDictBase) -> dict[str, Any]:
    record, entries, keys, found = call.record, call.batch.entries, loss.tensor_keys, {}
    target, value, old = record.critic_inputs or (
        entries.get(keys.value_target),
        record.value,
        entries.get(keys.value),
    )
    if isinstance(target, Tensor) and value is not None and value.shape == target.shape:
        if "explained_variance" in out:
            found["explained_variance"] = _explained_variance(valid, target, value)
        if old is not None and loss.clip_value is not None:
            found["value_clip_fraction"] = mean(
                valid, ((value - old).abs() > loss.clip_value).to(value.dtype)
            )
    return found


def _effective_share(valid: Tensor, log_ratio: Tensor) -> Tensor:
    """The effective sample size along the first axis, as a share. Excluded rows hold `-inf`."""
    weight = widened(log_ratio).softmax(0)
    return (1 / (weight.square().sum(0) * valid.sum(0))).nan_to_num(0).to(log_ratio.dtype)


def _explained_variance(valid: Tensor, target: Tensor, value: Tensor) -> Tensor:
    """Along the first axis, and 0 where no row counts."""
    error = target - value
    both, used = widened(torch.cat([error, target], -1)), spread(valid, target)
    count = used.sum(0)
    centred = torch.where(used, both - torch.where(used, both, 0).sum(0) / count, 0)
    residual, total = (centred.square().sum(0) / count).split(1, -1)
    return torch.where(count > 0, 1 - residual / (total + torch.finfo(target.dtype).eps), 0).to(error.dtype)
