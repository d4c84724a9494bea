"""Mends what TorchRL takes over all rows: metrics and running statistics.

Rows that a loss mask excludes must not count, and the agents' copies of a team-wide entry must count once.
"""

from math import prod
from typing import Any

import torch
from tensordict import NonTensorData, TensorDictBase
from tensordict.nn import CompositeDistribution, set_composite_lp_aggregate
from torch import Tensor
from torchrl.modules.distributions.utils import composite_entropy

from .. import _upstream
from . import excluded
from .call import Call
from .subclass import Hook


def mend(loss: Any, call: Call, out: TensorDictBase, beta: Tensor | None) -> None:
    """Mend the outputs `out` of a call. `beta` is KLPEN's coefficient from before it."""
    if call.valid is not None:
        with torch.no_grad():
            _mend_metrics(loss, call, call.valid, out)
            if beta is not None and "kl" in out:
                kl = excluded.mean(call.valid, out["kl"])
                factor = torch.where(kl < loss.dtarg / 1.5, loss.decrement, 1.0)
                factor = torch.where(kl > loss.dtarg * 1.5, loss.increment, factor)
                loss.beta.data.copy_(torch.where(call.valid.any(), beta * factor, beta))
    if "critic" in call.shared and call.is_team_wide(getattr(call.keys, "value_target", None)):
        first = [0] * len(call.layout.agents)
        for name in ("loss_critic", "loss_value"):
            if name in out and loss.reduction != "mean":
                total = loss.reduction == "sum"
                out[name] = out[name] / prod(call.layout.agents) if total else out[name][(..., *first)]
        if call.layout.batch and "explained_variance" in out:
            out["explained_variance"] = out["explained_variance"][(..., *first, slice(None))]


def _mend_metrics(loss: Any, call: Call, valid: Tensor, out: TensorDictBase) -> None:
    for metric, name, sign in loss._needs.per_row:
        tensor = call.data.get(getattr(call.keys, name), None)
        if tensor is not None:
            call.seen[metric] = sign * tensor
    for name, value in excluded.metrics(loss, valid, call.seen).items():
        found = out.get(name, None)
        if isinstance(found, NonTensorData):
            out.set_non_tensor(name, value)
        elif found is not None:
            out.set(name, value)


def _with_exclusions(self: Any) -> Any:
    call = self._scope.call
    return call if call is not None and call.valid is not None else None


def _see_log_weight(self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    out = method(self, *args, **kwargs)
    if call := _with_exclusions(self):
        call.seen["log_weight"], _, call.seen["kl_approx"], call.seen["log_is_weight"] = out
        call.seen["clip_bounds"] = getattr(self, _upstream.CLIP_BOUNDS, None)
    return out


def _see_entropy(self: Any, method: Any, dist: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        entropy = method(self, dist, *args, **kwargs)
    except NotImplementedError:
        if not isinstance(dist, CompositeDistribution):
            raise
        # A2C estimates a composite's entropy with `rsample`, which discrete heads lack.
        with set_composite_lp_aggregate(True):
            entropy = composite_entropy(dist, self.samples_mc_entropy).unsqueeze(-1)
    if call := _with_exclusions(self):
        call.seen["entropy"] = entropy.detach()
    return entropy


def _critic_inputs(self: Any, method: Any, *inputs: Any) -> Any:
    call = _with_exclusions(self)
    if call is None:
        return method(self, *inputs)
    if getattr(self, "value_norm", None) is None:
        inputs = method(self, *inputs)
    elif call.valid.any():
        # Its running statistics must see the valid rows alone.
        team = all(key in call.shared for key in call.masks)
        rows = excluded.any_agent(call.valid, call.layout.batch) if team else call.valid
        kept = method(self, *(None if x is None else x[rows] for x in inputs))
        inputs = tuple(
            None if x is None else x.index_put((rows,), y) for x, y in zip(inputs, kept, strict=True)
        )
    call.seen["critic"] = inputs
    return inputs


def _standardize(self: Any, method: Any, advantage: Tensor, data: TensorDictBase) -> Tensor:
    call, exclude = self._scope.call, self.normalize_advantage_exclude_dims
    if call is None or (list(call.masks) == ["shifted_valid"] and not call.shared):
        return method(self, advantage, data)
    valid = call.valid
    if not exclude and call.is_team_wide(self.tensor_keys.advantage):
        # The agents' copies of one number count once.
        first = (*[slice(None)] * len(call.layout.batch), *[slice(1)] * len(call.layout.agents))
        team = advantage[first]
        team = (
            method(self, team, data.empty())
            if valid is None
            else excluded.standardize(valid[first], team, ())
        )
        return team.expand(advantage.shape)
    return method(self, advantage, data) if valid is None else excluded.standardize(valid, advantage, exclude)


def _scale(self: Any, method: Any, advantage: Tensor, data: TensorDictBase, *, update: bool) -> Tensor:
    call = _with_exclusions(self)
    return method(self, advantage, data, update=update and (call is None or bool(call.valid.any())))


HOOKS: dict[str, Hook] = {
    _upstream.LOG_WEIGHT: _see_log_weight,
    _upstream.ENTROPY: _see_entropy,
    "get_entropy_bonus": _see_entropy,
    _upstream.CRITIC_INPUTS: _critic_inputs,
    _upstream.STANDARDIZE: _standardize,
    _upstream.SCALE: _scale,
}
