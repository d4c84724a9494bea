"""Scores stored actions under a policy, outside any loss."""

from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor

from ..errors import ShapeError
from ..rows import quiet
from .call import Call, Scope
from .layout import label
from .views import view


def distribution(call: Call, actor: Any) -> Any:
    """The distribution that a wrapped loss would get from `actor`."""
    scope = Scope()
    scope.call, token = call, quiet.set(True)
    try:
        return view(actor, scope, "policy").get_dist(call.data.copy())
    finally:
        quiet.reset(token)


def replay(call: Call, actor: Any, total_key: NestedKey | None = None) -> tuple[Tensor, Tensor]:
    """Return the stored actions' joint log-prob `[*S]`, now and as stored.

    `total_key` names the stored log-prob of a composite that keeps only the sum over its heads.
    """
    layout, dist = call.layout, distribution(call, actor)
    parts = dist.dists if layout.composite else {layout.heads[0].key: dist}
    now = [part.log_prob(call.aligned[key]) for key, part in parts.items()]
    keys = [head.log_prob for head in layout.heads]
    if any(key not in call.aligned for key in keys):
        if total_key not in call.aligned:
            raise ShapeError(
                f"The batch has no {', '.join(map(label, keys))}. Collect with return_log_prob=True, "
                "or name the entry with set_keys(sample_log_prob=...)."
            )
        keys = [total_key]
    rows = (*layout.batch, *layout.agents)

    def total(terms: list[Tensor]) -> Tensor:
        return torch.stack([x.flatten(len(rows)).sum(-1) if x.ndim > len(rows) else x for x in terms]).sum(0)

    return total(now), total([call.aligned[key] for key in keys])
