"""Exact `torch.distributions.kl_divergence` for the masked distributions."""

import torch
from torch import Tensor
from torch.distributions import Categorical, register_kl

from .. import kernels
from .._private import given_probs
from .._tensors import wide_dtype
from ..errors import ShapeError
from ..kernels import bits
from ..rows import Rows
from ..shapes import Shape, pair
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
        probs = probs.to(wide_dtype(probs))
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
    sides = _over(left, plan.logits, plan.batch), _over(right, plan.mask, plan.batch)
    return kernels.kl_divergence(*sides).reshape(plan.batch)


def _over(rows: Rows, view: Shape, batch: Shape) -> kernels.Operands:
    """The operands of `rows`, shared over `batch`."""
    if view == batch:
        return rows.operands()
    tables = [x.reshape(*view, x.shape[-1]).expand(*batch, -1) for x in (rows.logits, rows.legal)]
    logits, legal = (x.reshape(-1, x.shape[-1]) for x in tables)
    return kernels.Operands(logits, bits.from_tensor(legal, rows.n), 1, rows.nvec)
