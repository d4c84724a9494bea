"""ClipPPO's objective, the value loss and the normalisation of advantages, each as one op.

A small batch spends its time on the number of PyTorch ops, not on their size. `loss_reference` defines the
results, and runs wherever a kernel cannot.

A kernel writes each row's slope with the loss, so the backward pass is one product and reads no input. The
slope is a further result of the node, which makes that product differentiable in turn.
"""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from .._private import has_values
from . import backends, loss_reference
from .loss_reference import Tables
from .score_ops import fast_apply

_REDUCTIONS = ("mean", "sum")
_KINDS = {kind: number for number, kind in enumerate(loss_reference.DISTANCES)}


def clipped_objective(tables: Tables, settings: Tables, reduction: str, forbids: bool) -> dict[str, Tensor]:
    """What ClipPPO returns for its policy.

    Args:
        tables: the valid rows, the log-prob, the entropy and the stored log-prob, each `[*S]`, and the
            advantage `[*S, 1]`. Other rows may hold anything. With no entropy, its two results are left out.
        settings: how far the ratio may fall below 1 and rise above it, and the entropy's coefficient.
        forbids: a log-prob of `-inf` counts as NaN.
    """
    _, log_prob, entropy, stored, advantage = tables
    if reduction in _REDUCTIONS and not (stored.requires_grad or advantage.requires_grad):
        shapes, options = (*[log_prob.shape] * 4, (*log_prob.shape, 1)), (reduction == "mean", forbids)
        if found := backends.run_loss("clipped_objective", tables, shapes, settings, *options):
            out, mean_entropy, losses = found
            out["loss_objective"], bonus, _ = _apply_policy(log_prob, entropy, losses)
            return out if entropy is None else out | {"entropy": mean_entropy, "loss_entropy": bonus}
    return loss_reference.clipped_objective(tables, settings, reduction, forbids)


def value_loss(tables: Tables, settings: Tables, kind: str, reduction: str, explains: bool) -> Tables:
    """The loss, the share of clipped values, and with `explains` the explained variance along the first axis.

    Args:
        tables: the valid rows `[*S]`, and the value, its target and any old value, each `[*S, 1]`.
        settings: a clip and any coefficient. A row's loss is no less than that of the value within the clip
            of the old one.
    """
    _, value, target, old = tables
    is_constant = not (target.requires_grad or (old is not None and old.requires_grad))
    if reduction in _REDUCTIONS and kind in _KINDS and is_constant:
        shapes, options = (rows := value.shape[:-1], *[(*rows, 1)] * 3), (reduction == "mean", _KINDS[kind])
        if found := backends.run_loss("value_loss", tables, shapes, settings, *options):
            clip_fraction, explained, loss = found
            metrics = None if old is None else clip_fraction, explained if explains else None
            return _apply_value(value, loss)[0], *metrics
    return loss_reference.value_loss(tables, settings, kind, reduction, explains)


def normalized_advantage(
    valid: Tensor | None, advantage: Tensor, dims: Sequence[int], floor: float, less: int
) -> Tensor:
    """`loss_reference.standardize` of `advantage [*S, 1]`, in which a lone number stays as it is."""
    if has_values(advantage) and not advantage.requires_grad:
        shapes, columns = (rows := advantage.shape[:-1], (*rows, 1)), _columns(advantage.shape, *dims)
        given = (valid, advantage), shapes, (), columns, float(floor), less
        if columns and (scores := backends.run_loss("normalized_advantage", *given)) is not None:
            return scores
    return loss_reference.standardize(valid, advantage, dims, floor, less, keeps_lone=True)


@functools.lru_cache(256)
def _columns(size: torch.Size, *dims: int) -> int:
    """The width of the 2-d view whose columns each share a mean over `dims`, or 0 if there is none."""
    shared = [at for at in range(len(size)) if at in dims or at - len(size) in dims]
    split = max((at + 1 for at in shared if size[at] > 1), default=0)
    is_view = len(shared) == len(dims) and prod(size[at] for at in shared) == prod(size[:split])
    return prod(size[split:]) if is_view else 0


class _PolicyLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_prob: Tensor, entropy: Tensor | None, found: tuple[Tensor, ...]) -> Any:
        objective, bonus, slope, ctx.entropy_slope = found
        ctx.save_for_backward(slope)
        ctx.set_materialize_grads(False)
        return objective, bonus, slope

    @staticmethod
    def backward(ctx: Any, d_objective: Tensor | None, d_bonus: Tensor | None, d_slope: Tensor | None) -> Any:
        if d_slope is not None:  # the slope is a multiple of `exp(log_prob)`, so it is its own derivative
            d_objective = d_slope if d_objective is None else d_objective + d_slope
        d_log_prob = None if d_objective is None else ctx.saved_tensors[0] * d_objective
        return d_log_prob, None if d_bonus is None else ctx.entropy_slope * d_bonus, None


class _ValueLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, found: tuple[Tensor, ...]) -> Any:
        loss, slope, ctx.curvature = found
        ctx.save_for_backward(slope)
        ctx.set_materialize_grads(False)
        return loss, slope

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor | None, d_slope: Tensor | None) -> Any:
        d_value = None if d_loss is None else ctx.saved_tensors[0] * d_loss
        if d_slope is not None:
            d_value = ctx.curvature * d_slope + (0 if d_value is None else d_value)
        return d_value, None


_apply_policy, _apply_value = fast_apply(_PolicyLosses), fast_apply(_ValueLoss)
