"""Means and standard scores over the rows that count."""

import warnings
from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.compiler import is_compiling

from ..._compat import LOSS_MASK_KEYS
from ..._tensors import any_agent, label, spread
from ...errors import ShapeError, ShapeWarning
from ...shapes import Shape, squeezed
from ...values import read_mask
from ..maths import mean, widened
from .call import running
from .layout import conform
from .picked import agents_in, masks_of


def valid_mean(terms: Tensor, batch: TensorDictBase) -> Tensor:
    """The mean of `terms` over the rows of `batch` that count, or 0 if none does.

    Whatever an excluded row holds, NaN too, adds nothing to the value and gets a gradient of 0. In a wrapped
    loss the loss's own masks decide. Elsewhere `("collector", "mask")` and `"shifted_valid"` do.

    Args:
        terms: one number for each row, `[*batch]` or `[*batch, *agents]`, with any size-1 axes.
        batch: the TensorDict that the terms were computed from.

    Raises:
        ShapeError: `terms` does not have the rows of `batch`, as after an outer product.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_shapes import valid_mean
        >>> batch = TensorDict({("collector", "mask"): torch.tensor([True, True, False])}, [3])
        >>> valid_mean(torch.tensor([1.0, 2.0, torch.nan]), batch)
        tensor(1.5000)
    """
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"batch must be a TensorDict, but is a {type(batch).__name__}.")
    size, masks, agents = tuple(batch.batch_size), *_masks_and_agents(batch)
    groups = [value for value in batch.values() if isinstance(value, TensorDictBase)]
    axes = [squeezed(x.shape[len(size) :]) for x in (*masks.values(), *groups)]
    fitting = [own for own in (agents, *axes, ()) if _has_rows(terms, size, own)]
    if not fitting:
        raise ShapeError(
            f"terms {list(terms.shape)} do not have the batch's rows {list(size + agents)}.",
            fix="An extra axis usually comes from an outer product, such as a scalar [..., 1] times a "
            "log-prob [...]: use `.squeeze(-1)` on the scalar. Sum over any axis that is meant.",
            entry="terms",
        )
    agents = fitting[0] or next((own for own in axes[: len(masks)] if own), ())
    valid = terms.new_ones(size + agents, dtype=torch.bool)
    for key, mask in masks.items():
        valid = valid & conform(key, read_mask(mask, label(key))[0], size, agents, ())
    valid = valid if fitting[0] else any_agent(valid, size)
    return mean(valid, terms.reshape(valid.shape))


def _has_rows(terms: Tensor, size: Shape, agents: Shape) -> bool:
    return squeezed(terms.shape) == squeezed(size + agents)


def _masks_and_agents(batch: TensorDictBase) -> tuple[dict[NestedKey, Tensor], Shape]:
    call = running.call
    if call is None or call.is_stock:
        return {key: mask for key in LOSS_MASK_KEYS if (mask := batch.get(key, None)) is not None}, ()
    masks, lost = masks_of(batch, call.batch)
    if lost and not is_compiling():
        warnings.warn(
            f"valid_mean got a TensorDict {list(batch.batch_size)} without {' and '.join(map(label, lost))}, "
            "which excludes rows of the loss's batch. We count all its rows. If it is a copy of some "
            "entries, pass the batch that they came from. Give other data a mask that is all True.",
            ShapeWarning,
            stacklevel=3,
        )
    return masks, squeezed(agents_in(batch, call.batch) or ())


def standardize(valid: Tensor, advantage: Tensor, exclude_dims: Sequence[int]) -> Tensor:
    """What TorchRL's advantage normalisation gives on the valid rows alone."""
    excluded = [dim % advantage.ndim for dim in exclude_dims]
    dims = [dim for dim in range(advantage.ndim) if dim not in excluded]
    if not dims:
        return advantage
    centred = widened(advantage) - mean(valid, widened(advantage), dims)
    scale = mean(valid, centred.square(), dims, less=1).sqrt().clamp_min(1e-6)
    several = spread(valid, advantage).expand(advantage.shape).sum(dims, keepdim=True) > 1
    return torch.where(several, (centred / scale).to(advantage.dtype), advantage)
