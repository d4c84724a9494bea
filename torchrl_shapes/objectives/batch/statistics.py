"""Means and standard scores over the rows that count."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives.common import AUTO_LOSS_MASK_KEYS

from ...errors import ShapeError
from ...excluded import any_agent, keep, spread
from ...keys import label
from ...shapes import Shape, squeezed
from ...values import read_mask
from .call import running
from .layout import conform
from .picked import VALID_ROWS


def valid_mean(terms: Tensor, batch: TensorDictBase) -> Tensor:
    """The mean of `terms` over the rows of `batch` that count, or 0 if none does.

    Whatever an excluded row holds, NaN too, adds nothing to the value and gets a gradient of 0. In a wrapped
    loss the loss's own masks decide. Elsewhere `("collector", "mask")` and `"shifted_valid"` do.

    Args:
        terms: one number for each row, `[*batch]` or `[*batch, *agents]`, with any size-1 axes.
        batch: the TensorDict that the terms were computed from.

    Raises:
        ShapeError: `terms` does not have the rows of `batch`, as after an outer product. Or `batch` is a
            copy of some entries, which no longer shows the rows that count.

    Example:
        >>> from tensordict import TensorDict
        >>> batch = TensorDict({("collector", "mask"): torch.tensor([True, True, False])}, [3])
        >>> valid_mean(torch.tensor([1.0, 2.0, torch.nan]), batch)
        tensor(1.5000)
    """
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"batch must be a TensorDict, but is a {type(batch).__name__}.")
    size, valid = tuple(batch.batch_size), _mark(batch)
    found = squeezed(terms.shape[len(size) :])
    agents = _declared_axes(batch, found) if valid is None else tuple(valid.shape[len(size) :])
    if tuple(terms.shape[: len(size)]) != size or found not in ((), squeezed(agents)):
        if squeezed(terms.shape) not in (squeezed(size), squeezed(size + agents)):
            raise ShapeError(
                f"terms {list(terms.shape)} do not have the batch's rows {list(size + agents)}.",
                fix="An extra axis usually comes from an outer product, such as a scalar [..., 1] times a "
                "log-prob [...]: use `.squeeze(-1)` on the scalar. Sum over any axis that is meant.",
                entry="terms",
            )
        found = () if squeezed(terms.shape) == squeezed(size) else agents
    if valid is None:
        valid = terms.new_ones(size + agents, dtype=torch.bool)
        for key in AUTO_LOSS_MASK_KEYS:
            if (mask := batch.get(key, None)) is not None:
                mask = read_mask(mask, "the loss mask")[0]
                valid = valid & conform(key, mask if agents else any_agent(mask, size), size, agents, ())
    valid = valid if found else any_agent(valid, size)
    return mean(valid, terms.reshape(valid.shape))


def _mark(batch: TensorDictBase) -> Tensor | None:
    """The rows of `batch` that count in the running call. None leaves it to the masks that `batch` holds."""
    call = running.call
    if call is None or call.is_stock:
        return batch.get(VALID_ROWS, None)
    mark = call.mark_of(batch)
    lost = [label(key) for key in call.batch.masks if key not in AUTO_LOSS_MASK_KEYS or key not in batch]
    if mark is None and lost and call.batch.valid is not None:
        raise ShapeError(
            f"valid_mean got a TensorDict {list(batch.batch_size)} that no longer shows which rows "
            f"{' and '.join(lost)} excludes.",
            fix="Pass the batch that `forward` got, or rows of it with all their entries.",
            entry="batch",
        )
    return mark


def _declared_axes(batch: TensorDictBase, found: Shape) -> Shape:
    """`found` if a nested TensorDict or a loss mask has those axes after the batch dims, and else none."""
    groups = [value for value in batch.values() if isinstance(value, TensorDictBase)]
    masks = [mask for key in AUTO_LOSS_MASK_KEYS if (mask := batch.get(key, None)) is not None]
    return found if found in [squeezed(x.shape[batch.ndim :]) for x in groups + masks] else ()


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32 or wider: sums and squares overflow in half precision."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def mean(valid: Tensor, tensor: Tensor, dims: list[int] | None = None, less: int = 0) -> Tensor:
    """The mean of `tensor [*S, ...]` over valid rows, or 0 if there are none. `dims` are kept at size 1."""
    used = spread(valid, tensor).expand(tensor.shape)
    total, count = (
        x.sum() if dims is None else x.sum(dims, keepdim=True) for x in (widened(keep(used, tensor)), used)
    )
    result = total / (count - less).clamp_min(1)
    return result.to(tensor.dtype) if tensor.is_floating_point() else result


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


def standardize_groups(valid: Tensor | None, tensor: Tensor, groups: Tensor | None) -> Tensor:
    """What TorchRL's estimators give when they standardise the valid rows alone, within any `groups`."""
    groups = tensor.new_zeros((), dtype=torch.int64) if groups is None else groups
    ids, group = spread(groups, tensor).expand(tensor.shape).unique(return_inverse=True)

    def total(terms: Tensor) -> Tensor:
        return terms.new_zeros(len(ids)).index_add(0, group.flatten(), keep(valid, terms).flatten())[group]

    wide = tensor.double() if tensor.is_cpu else widened(tensor)  # `index_add` sums one term at a time
    count = total(torch.ones_like(wide))
    centred = keep(valid, wide - total(wide) / count.clamp_min(1))
    variance = total(centred.square()) / (count - 1).clamp_min(1)
    return (centred / variance.clamp_min(1e-10).sqrt()).to(tensor.dtype)
