"""What adapters share to take TorchRL's logged metrics over the valid rows alone."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from tensordict import NestedKey, NonTensorData, TensorDictBase
from torch import Tensor

from ..batch.call import Call
from ..batch.statistics import mean, widened


def replace(out: TensorDictBase, metrics: Mapping[str, Any]) -> None:
    """Put `metrics` in place of those that `out` has."""
    for name, found in list(out.items()):
        if name in metrics:
            (out.set_non_tensor if isinstance(found, NonTensorData) else out.set)(name, metrics[name])


def means(valid: Tensor, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """The mean over valid rows of each tensor that is not None. Those with one number a row share a pass."""
    given = {name: x.detach() for name, x in tensors.items() if x is not None}
    names = [name for name, x in given.items() if x.numel() == valid.numel()]
    found = {name: mean(valid, x) for name, x in given.items() if name not in names}
    if names:
        table = torch.stack([widened(given[name]).reshape(-1) for name in names])
        totals = torch.where(valid.reshape(-1), table, 0).sum(1) / valid.sum().clamp_min(1)
        for name, total in zip(names, totals.unbind(), strict=True):
            found[name] = total.to(given[name].dtype) if given[name].is_floating_point() else total
    return found


def count_team_once(loss: Any, call: Call, out: TensorDictBase, name: str, target: NestedKey | None) -> bool:
    """If the loss term `name` repeats one value for each agent, count it once. Returns whether it did."""
    if not (call.record.value_is_team_wide and call.batch.is_team_wide(target)):
        return False
    if name in out and loss.reduction != "mean":
        first = (..., *[0] * len(call.layout.agents))
        out[name] = out[name] / prod(call.layout.agents) if loss.reduction == "sum" else out[name][first]
    return True
