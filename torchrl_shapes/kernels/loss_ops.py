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

from . import backends, loss_reference
from .score_ops import fast_apply

_REDUCTIONS = ("mean", "sum")
_KINDS = {kind: number for number, kind in enumerate(loss_reference.DISTANCES)}


def clipped_objective(
    valid: Tensor | None,
    log_prob: Tensor,
    entropy: Tensor | None,
    stored: Tensor,
    advantage: Tensor,
    epsilons: tuple[Tensor, Tensor],
    entropy_coeff: Tensor,
    reduction: str,
    forbids: bool,
) -> dict[str, Tensor]:
    """What ClipPPO returns for its policy, over the rows `valid [*S]`. The others may hold anything.

    `log_prob`, `entropy` and the `stored` log-prob are `[*S]`, and `advantage` is `[*S, 1]`. With no
    `entropy`, its two results are left out. With `forbids`, a log-prob of `-inf` counts as NaN.
    """
    tables = log_prob, entropy, stored, advantage
    settings = *epsilons, None if entropy is None else entropy_coeff
    backend = backends.for_loss("clipped_objective", valid, tables, settings)
    if (
        backend
        and reduction in _REDUCTIONS
        and not (stored.requires_grad or advantage.requires_grad)
        and (size := log_prob.shape) == stored.shape
        and advantage.shape == (*size, 1)
        and (entropy is None or entropy.shape == size)
        and (size if valid is None else size and valid.shape == size)
        and (found := backend.clipped_objective(valid, *tables, *settings, reduction == "mean", forbids))
    ):
        out, mean_entropy, losses = found
        out["loss_objective"], bonus, _ = _apply_policy(log_prob, entropy, losses)
        if entropy is not None:
            out["entropy"], out["loss_entropy"] = mean_entropy, bonus
        return out
    return loss_reference.clipped_objective(valid, *tables, epsilons, entropy_coeff, reduction, forbids)


def value_loss(
    valid: Tensor | None,
    target: Tensor,
    value: Tensor,
    kind: str,
    old: Tensor | None,
    clip: Tensor | None,
    coeff: Tensor | None,
    reduction: str,
    explains: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The loss, the share of clipped values, and with `explains` the explained variance along the first axis.

    Tables are `[*S, 1]`. With `old`, a row's loss is no less than that of the value within `clip` of it.
    """
    if old is None or clip is None:
        old = clip = None
    tables, settings = (value, target, old), (clip, coeff)
    backend = backends.for_loss("value_loss", valid, tables, settings)
    if (
        backend
        and reduction in _REDUCTIONS
        and kind in _KINDS
        and not target.requires_grad
        and (size := value.shape) == target.shape
        and (old is None or (old.shape == size and not old.requires_grad))
        and len(size) > 1
        and (size[-1] == 1 if valid is None else size == (*valid.shape, 1))
        and (found := backend.value_loss(valid, *tables, *settings, reduction == "mean", _KINDS[kind]))
    ):
        clip_fraction, explained, loss = found
        loss, _ = _apply_value(value, loss)
        return loss, None if old is None else clip_fraction, explained if explains else None
    return loss_reference.value_loss(valid, target, value, kind, old, clip, coeff, reduction, explains)


def normalized_advantage(
    valid: Tensor | None, advantage: Tensor, dims: Sequence[int], floor: float, less: int
) -> Tensor:
    """`loss_reference.standardize` of `advantage [*S, 1]`, in which a lone number stays as it is."""
    backend = backends.for_loss("normalized_advantage", valid, (advantage,), ())
    if (
        backend
        and not advantage.requires_grad
        and (size := advantage.shape)
        and (size[-1] == 1 if valid is None else size == (*valid.shape, 1))
        and (columns := _columns(size, *dims))
    ):
        return backend.normalized_advantage(valid, advantage, columns, floor, less)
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
