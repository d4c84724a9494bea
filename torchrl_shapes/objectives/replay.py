"""Scores stored actions under a policy, outside any loss."""

from typing import Any

import torch
from torch import Tensor

from ..errors import ShapeError
from ..rows import quiet
from .call import Call, Scope
from .heads import label
from .views import view


def distribution(call: Call, actor: Any) -> Any:
    """The distribution that a wrapped loss would get from `actor`."""
    scope = Scope()
    scope.call, token = call, quiet.set(True)
    try:
        return view(actor, scope, "policy").get_dist(call.data.copy())
    finally:
        quiet.reset(token)


def replay(call: Call, actor: Any) -> tuple[Tensor, Tensor]:
    """Return the stored actions' joint log-prob `[*S]`, now and as stored."""
    layout, dist = call.layout, distribution(call, actor)
    parts = dist.dists if layout.composite else {layout.heads[0].key: dist}
    now = [part.log_prob(call.aligned[key]) for key, part in parts.items()]
    keys = [head.log_prob for head in layout.heads]
    if missing := [key for key in keys if key not in call.aligned]:
        keys = [entry.key for entry in layout.entries if entry.role == "log_prob" and entry.key not in keys]
        if not keys:
            raise ShapeError(
                f"The batch has no {', '.join(map(label, missing))}. Collect with return_log_prob=True, "
                "or name the entry with set_keys(sample_log_prob=...)."
            )
    rows = (*layout.batch, *layout.agents)

    def total(terms: list[Tensor]) -> Tensor:
        return torch.stack([x.flatten(len(rows)).sum(-1) if x.ndim > len(rows) else x for x in terms]).sum(0)

    return total(now), total([call.aligned[key] for key in keys])
