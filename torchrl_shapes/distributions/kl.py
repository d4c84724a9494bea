"""Exact `torch.distributions.kl_divergence` for the masked distributions."""

from math import inf

import torch
from torch import Tensor
from torch.distributions import Categorical, register_kl

from .._upstream import given_probs
from ..errors import ShapeError
from ..rows import Rows
from ..shapes import pair
from .base import MaskedDistribution
from .categorical import MaskedCategorical
from .multi import MaskedMultiCategorical


def _rows(dist: MaskedDistribution | Categorical) -> Rows:
    if isinstance(dist, MaskedDistribution):
        return dist._dense()
    if getattr(dist, "num_samples", dist.logits.shape[-1]) != dist.logits.shape[-1]:
        raise ShapeError(
            "TorchRL's class keeps only the listed slots.", fix="Build both sides with torchrl_shapes."
        )
    if (probs := given_probs(dist)) is not None:  # its logits are clamped, so that no probability is 0
        return Rows(torch.where(probs > 0, probs, 1).log(), probs > 0)
    return Rows(dist.logits, torch.ones_like(dist.logits, dtype=torch.bool))


@register_kl(MaskedCategorical, MaskedCategorical)
@register_kl(MaskedCategorical, Categorical)
@register_kl(Categorical, MaskedCategorical)
@register_kl(MaskedMultiCategorical, MaskedMultiCategorical)
def _kl(p: MaskedDistribution | Categorical, q: MaskedDistribution | Categorical) -> Tensor:
    """`[*batch]`: infinite where `q` forbids an action that `p` may take, 0 where `p` allows none."""
    left, right = _rows(p), _rows(q)
    if left.nvec != right.nvec:
        raise ShapeError(
            f"p has {list(left.nvec)} actions and q has {list(right.nvec)}.", fix="Use one action space."
        )
    plan = pair((*left.batch, left.n), (*right.batch, right.n), "p", "q", True)
    terms = []
    for n, head_p, head_q in zip(left.nvec, left.heads(), right.heads(), strict=True):
        log_p, live_p = (part.reshape(*plan.logits, n) for part in head_p)
        log_q, live_q = (part.reshape(*plan.mask, n) for part in head_q)
        weight = torch.where(live_p, log_p.exp(), 0)
        # Beside a weight of 0, a huge difference would overflow under a loss scale, and give 0 * inf.
        finite = (weight * torch.where(live_p & (weight == 0), 0, log_p - log_q)).sum(-1)
        terms.append(finite + torch.where(((weight > 0) & ~live_q).any(-1), inf, 0))
    return left.cast(torch.stack(terms).sum(0))
