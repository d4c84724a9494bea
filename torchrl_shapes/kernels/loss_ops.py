"""ClipPPO's objective and the value loss, each with its metrics and its gradient, as one node of autograd.

A small batch spends its time on the number of PyTorch ops, not on their size. The functions of
`objectives/maths.py` define the results, and run wherever one here returns None. That includes any result
that is not finite. The two losses have a node each, so that they can be backpropagated apart.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import backends, pointers, reference
from .operands import Operands, savable, unflat
from .score_ops import fast_apply, score_gradient

_DISTANCES = {"l1": 0, "l2": 1, "smooth_l1": 2}
_METRICS = ("clip_fraction", "kl_approx", "max_ratio", "mean_ratio", "entropy")


def clipped_objective(
    valid: Tensor | None,
    given: Operands,
    action: Tensor,
    stored: Tensor,
    advantage: Tensor,
    bounds: tuple[float, float],
    entropy_coeff: Tensor | None,
    reduction: str,
) -> dict[str, Tensor] | None:
    """What ClipPPO returns for a masked policy. With no `entropy_coeff`, the entropy is left out.

    `given` and `action` are as for `score`. The `stored` log-prob is `[*S]`, and `advantage` is
    `[*S, 1]`.
    """
    size, logits = stored.shape, given.logits
    mask = given.mask if isinstance(given.mask, Tensor) else None
    if not backends.can_loop(logits, mask, action, valid, stored, advantage) or logits.dtype != torch.float32:
        return None
    settings = _settings(valid, size, reduction, entropy_coeff)
    is_served = _are_constant(size, stored) and _are_constant((*size, 1), advantage)
    if settings is None or not is_served or logits.shape[0] != size.numel():
        return None
    cpu = backends.load("numba")
    backends.state.last = "numba"
    log_prob, entropy, stats = cpu.forward(given, action)
    slopes, share, found = _results(size.numel(), size[1:], 7)
    tables = valid, stored, advantage, log_prob, entropy
    if not cpu.clipped_objective(*tables, *settings, *bounds, slopes, share.ravel(), found):
        return None
    out = {name: torch.from_numpy(found[at, ...]) for at, name in enumerate(_METRICS, 2)}
    out["ESS"] = torch.from_numpy(share)
    out["loss_objective"], out["loss_entropy"] = _apply_policy(
        logits, (given, savable(action), stats, slopes, found)
    )
    if entropy_coeff is None:
        del out["entropy"], out["loss_entropy"]
    return out


def value_loss(
    valid: Tensor | None,
    target: Tensor,
    value: Tensor,
    kind: str,
    old: Tensor | None,
    clip: Tensor | None,
    coeff: Tensor | None,
    reduction: str,
) -> tuple[Tensor, Tensor | None, Tensor] | None:
    """The reduced loss, the share of clipped values, and the explained variance. Tables are `[*S, 1]`."""
    size = value.shape
    if kind not in _DISTANCES or not backends.can_loop(valid, value, target, old):
        return None
    settings = _settings(valid, size[:-1], reduction, clip, coeff)
    if (
        settings is None
        or size[-1] != 1
        or value.dtype != torch.float32
        or not _are_constant(size, target, old)
    ):
        return None
    slopes, share, found = _results(size.numel(), size[1:], 2)
    arguments = valid, value, target, old, *settings, _DISTANCES[kind], slopes, share.ravel(), found
    if not backends.load("numba").value_loss(*arguments):
        return None
    clip_fraction = None if old is None else torch.from_numpy(found[1, ...])
    return _apply_value(value, (slopes.reshape(2, *size), found)), clip_fraction, torch.from_numpy(share)


def _are_constant(shape: tuple[int, ...], *tables: Tensor | None) -> bool:
    """Whether these are float32 tables of `shape` that need no gradient."""
    for x in tables:
        if x is not None and (x.requires_grad or x.dtype != torch.float32 or x.shape != shape):
            return False
    return True


def _settings(
    valid: Tensor | None, size: torch.Size, reduction: str, *settings: Tensor | None
) -> list[float] | None:
    """Each setting as a number, and then whether to average. None if a loop cannot serve these."""
    has_rows = size and size.numel() and (valid is None or valid.shape == size)
    if reduction not in ("mean", "sum") or not has_rows:
        return None
    found = []
    for x in settings:
        if x is not None and (not isinstance(x, Tensor) or x.requires_grad or x.ndim):
            return None
        found.append(1.0 if x is None else float(x.item()))
    return [*found, reduction == "mean"]


def _results(rows: int, columns: torch.Size, scalars: int) -> tuple[NDArray[np.float32], ...]:
    """Room for two slopes a row, a metric for each column, and the scalar results."""
    return np.empty((2, rows), np.float32), np.empty([*columns], np.float32), np.empty(scalars, np.float32)


def _times(slope: NDArray[np.float32], gradient: Tensor) -> Tensor:
    return torch.from_numpy(slope) * gradient


class _PolicyLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rest: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        given, action, stats, slopes, found = rest
        _, mask, sizes = given.flat()
        pointers.save(ctx, logits, mask, action, stats)
        ctx.options, ctx.slopes = (sizes, "numba"), slopes
        return torch.from_numpy(found[0, ...]), torch.from_numpy(found[1, ...])

    @staticmethod
    def backward(ctx: Any, d_objective: Tensor, d_bonus: Tensor) -> tuple[Tensor, None]:
        saved = pointers.saved(ctx, "logits", "mask", "action", "statistics")
        d_log_prob = _times(ctx.slopes[0], d_objective)
        if torch.is_grad_enabled():  # create_graph=True. The slope is a multiple of the action's probability.
            log_prob = reference.score(unflat(saved[0], saved[1], ctx.options[0]), saved[2])[0]
            d_log_prob = d_log_prob * (log_prob - log_prob.detach()).nan_to_num(0).exp()
        return score_gradient(saved, ctx.options, d_log_prob, _times(ctx.slopes[1], d_bonus)), None


class _ValueLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, rest: tuple[Any, ...]) -> Tensor:
        ctx.slopes, found = rest
        ctx.value = value
        return torch.from_numpy(found[0, ...])

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, None]:
        gradient = _times(ctx.slopes[0], d_loss)
        if torch.is_grad_enabled():  # create_graph=True
            gradient = gradient + _times(ctx.slopes[1], d_loss) * (ctx.value - ctx.value.detach()).nan_to_num(
                0
            )
        return gradient, None


_apply_policy, _apply_value = fast_apply(_PolicyLosses), fast_apply(_ValueLoss)
