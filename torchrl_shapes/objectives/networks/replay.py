"""Scores stored actions under a policy, outside any loss."""

from typing import Any

import torch
from torch import Tensor

from ..._tensors import label
from ...errors import ShapeError
from ..batch.call import Call, Scope, within
from .views import PolicyView, view


def distribution(call: Call, actor: Any) -> Any:
    """The distribution that a wrapped loss would get from `actor`."""
    scope = Scope()
    return within(scope, call, view(actor, scope, PolicyView).get_dist, call.batch.tensordict())


def replay(call: Call, actor: Any) -> tuple[Tensor, Tensor]:
    """Return the stored actions' joint log-prob `[*S]`, now and as stored."""
    layout, entries, dist = call.layout, call.batch.entries, distribution(call, actor)
    parts = dist.dists if layout.composite else {layout.heads[0].key: dist}
    now = [part.log_prob(entries[key]) for key, part in parts.items()]
    keys = [head.log_prob for head in layout.heads]
    if missing := [key for key in keys if key not in entries]:
        keys = [entry.key for entry in layout.entries if entry.role == "log_prob" and entry.key not in keys]
        if not keys:
            raise ShapeError(
                f"The batch has no {', '.join(label(key or 'log-prob') for key in missing)}.",
                fix="Collect with return_log_prob=True, or name the entry with "
                "set_keys(sample_log_prob=...).",
            )
    rows = (*layout.batch, *layout.agents)

    def total(terms: list[Tensor]) -> Tensor:
        return torch.stack([x.flatten(len(rows)).sum(-1) if x.ndim > len(rows) else x for x in terms]).sum(0)

    return total(now), total([entries[key] for key in keys])
