"""Masked log-probs, entropies and cross-entropy on plain tensors, by the contract of the distributions."""

from math import inf, nan

import torch
from torch import Tensor

from . import kernels, values
from ._tensors import keep, wide_dtype
from .errors import ShapeError
from .rows import Rows, require_tensors
from .shapes import Shape, cached, squeezed

_LIST_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


def masked_log_prob(logits: Tensor, mask: Tensor | None, action: Tensor) -> Tensor:
    """The log-probability of `action` under the softmax of the legal `logits`.

    Args:
        logits: `[*L, n]`.
        mask: `[*M, n]`, True or 1 where legal. It pairs with the logits to give `batch`. None allows all.
        action: indices, `[*sample, *batch]`.

    Returns:
        `[*sample, *batch]`: `-inf` for a forbidden action, 0 in a row with no legal action.

    Example:
        >>> import torch
        >>> from torchrl_shapes import masked_log_prob
        >>> masked_log_prob(torch.zeros(3), torch.tensor([True, True, False]), torch.tensor(0)).exp()
        tensor(0.5000)
    """
    return _score(Rows(logits, mask), action)[0]


def masked_entropy(logits: Tensor, mask: Tensor | None) -> Tensor:
    """The entropy of the softmax of the legal `logits`.

    Args:
        logits: `[*L, n]`.
        mask: `[*M, n]`, True or 1 where legal. It pairs with the logits to give `batch`. None allows all.

    Returns:
        `[*batch]`, which is 0 in a row with no legal action.

    Example:
        >>> import torch
        >>> from torchrl_shapes import masked_entropy
        >>> logits, mask = torch.zeros(2, 3), torch.tensor([[True, True, False], [True, False, False]])
        >>> masked_entropy(logits, mask)
        tensor([0.6931, 0.0000])
    """
    return Rows(logits, mask).entropy()


def masked_log_prob_and_entropy(logits: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
    """`masked_log_prob` and `masked_entropy`, in one forward and one backward pass.

    Args:
        logits: `[*L, n]`.
        mask: `[*M, n]`, True or 1 where legal. It pairs with the logits to give `batch`. None allows all.
        action: indices, `[*sample, *batch]`.

    Returns:
        The log-prob `[*sample, *batch]` and the entropy `[*batch]`.

    Example:
        >>> import torch
        >>> from torchrl_shapes import masked_log_prob_and_entropy
        >>> logits, mask = torch.zeros(2, 3), torch.tensor([[True, True, False], [True, False, False]])
        >>> masked_log_prob_and_entropy(logits, mask, torch.tensor([1, 0]))
        (tensor([-0.6931,  0.0000]), tensor([0.6931, 0.0000]))
    """
    rows = Rows(logits, mask)
    log_prob, entropy = _score(rows, action)
    return log_prob, rows.entropy() if entropy is None else entropy


def masked_cross_entropy(
    logits: Tensor, mask: Tensor | None, target: Tensor, *, indices: Tensor | None = None
) -> Tensor:
    """Minus the sum of `target` times the log-probabilities of the legal `logits`, as in AlphaZero's loss.

    Args:
        logits: `[*L, n]`.
        mask: `[*M, n]`, True or 1 where legal. It pairs with the logits to give `batch`. None allows all.
        target: a weight for each action, `[*batch, n]`, such as a search's visit counts. It need not sum
            to 1, and may need a gradient.
        indices: the actions that a short `target [*batch, k]` is for, in its shape and padded with -1.
            They do not mask: other legal actions get a weight of 0.

    Returns:
        `[*batch]`, in float32, or in float64 if `logits` or `target` is.

    Raises:
        ShapeError: `target` has weight on a forbidden action, or on padding.

    Example:
        >>> import torch
        >>> from torchrl_shapes import masked_cross_entropy
        >>> mask = torch.tensor([True, True, False])
        >>> masked_cross_entropy(torch.zeros(3), mask, torch.tensor([0.25, 0.75, 0.0]))
        tensor(0.6931)
    """
    if mask is not None:
        require_tensors(logits, mask)
    if mask is not None and mask.dtype in _LIST_DTYPES and mask.shape[-1:] < logits.shape[-1:]:
        raise ShapeError(
            f"mask {list(mask.shape)} is narrower than logits {list(logits.shape)}.",
            fix="For a list of legal actions and a target in its order, pass "
            "`logits.gather(-1, legal.long().clamp_min(0))` and the mask `legal >= 0`.",
            entry="mask",
        )
    rows = Rows(logits, mask)
    weights = _weights(rows, target, indices)
    result = kernels.cross_entropy(rows.operands(), weights.reshape(-1, rows.n)).reshape(rows.batch)
    if not values.may_check(result):
        result = torch.where(result == inf, nan, result)
    elif not result.isfinite().all():
        found = f"target {list(target.shape)} has weight on an action that the mask forbids"
        fix = "Store the mask of the position that the target is for, and give forbidden actions exactly 0."
        values.refuse(((weights != 0) & ~rows.mask).any(-1), "target", found, fix)
        if values.are_excused(bad := ~result.isfinite()):  # no gradient may come from those rows
            result = kernels.cross_entropy(rows.operands(), keep(~bad, weights).reshape(-1, rows.n))
            result = result.reshape(rows.batch).masked_fill(bad, nan)
    return result.to(torch.promote_types(result.dtype, target.dtype))


def _weights(rows: Rows, target: Tensor, indices: Tensor | None) -> Tensor:
    """The target as `[*batch, n]`."""
    if indices is None:
        return _with_rows(rows, "target", target, rows.n)
    index, bad = values.read_padded(_with_rows(rows, "indices", indices, None), rows.n)
    target = _with_rows(rows, "target", target, index.shape[-1]).to(wide_dtype(rows.source))
    is_stray = ((index < 0) & (target != 0)).any(-1, keepdim=True)
    if bad is None:
        values.refuse(is_stray[..., 0], "target", "target has weight where indices hold -1", "Pad it with 0.")
        bad = is_stray if is_stray.any() else None
    if bad is not None:
        target = torch.where(bad | is_stray, nan, target)
    is_listed = index >= 0 if bad is None else (index >= 0) | bad | is_stray
    weights = target.new_zeros(*rows.batch, rows.n)
    return weights.scatter_add_(-1, index.clamp_min(0), keep(is_listed, target))


def _with_rows(rows: Rows, name: str, tensor: Tensor, width: int | None) -> Tensor:
    """`tensor` as `[*batch, width]`. One row may serve for all, but axes are never shared otherwise."""
    if not isinstance(tensor, Tensor) or tensor.device != rows.source.device:
        found = f"is on {tensor.device}" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
        raise ShapeError(f"{name} {found}.", fix=f"Give a tensor on {rows.source.device}.", entry=name)
    is_whole = squeezed(tensor.shape[:-1]) == squeezed(rows.batch)
    is_row = tensor.ndim and width in (None, 0, tensor.shape[-1])
    if not is_row or (squeezed(tensor.shape[:-1]) and not is_whole):
        raise ShapeError(
            f"{name} {list(tensor.shape)} does not fit {[*rows.batch, width or 'k']}.",
            fix="Give a weight for each action of each row. For a short list of actions pass indices=, and "
            "for one chosen action use masked_log_prob.",
            entry=name,
        )
    if tensor.ndim == 1 and len(tensor) > 1 and squeezed(rows.batch) == (len(tensor),):
        raise ShapeError(
            f"{name} {list(tensor.shape)} may be one number for each row, or one row that all share.",
            fix=f"To share it, pass `{name}.unsqueeze(0)`. For one chosen action a row, use masked_log_prob.",
            entry=name,
        )
    shape = (*rows.batch, tensor.shape[-1])
    return tensor.reshape(shape) if is_whole else tensor.reshape(-1).expand(shape)


def _score(rows: Rows, action: Tensor) -> tuple[Tensor, Tensor | None]:
    index = values.read_index(align_index(rows, action, rows.n)).unsqueeze(-1)
    log_prob, entropy = rows.score(index)
    if rows.suspect(log_prob):
        values.refuse_out_of_range(index, action, rows.nvec, "action")
    return log_prob, entropy


def align_index(rows: Rows, action: Tensor, n: int, sampled: bool = False) -> Tensor:
    """Return index `action` as `[*sample, *batch]`, and refuse a one-hot one."""
    if isinstance(action, Tensor) and not sampled and _is_shaped_one_hot(action.shape, rows.batch, n):
        if action.shape[action.ndim - len(rows.batch) :] != rows.batch:
            raise _looks_one_hot(action, rows)
        # As many rows as classes, so these may also be n samples. From n = 4 those rarely look one-hot.
        if n >= 4 and action.numel() > n:
            is_one_hot = (values.read_one_hot(action) >= 0).all()
            if not values.may_check(action, rows.validate):
                action = torch.where(is_one_hot, -1, values.read_index(action))
            elif is_one_hot:
                raise _looks_one_hot(action, rows)
    return rows.align(action, ())


@cached
def _is_shaped_one_hot(action: Shape, batch: Shape, n: int) -> bool:
    # The width comes last, or an export would assume that the batch size is never n.
    own, rows = squeezed(action[:-1]), squeezed(batch)
    return len(action) > 0 and len(own) == len(rows) and own == rows and action[-1] == n > 1


def _looks_one_hot(action: Tensor, rows: Rows) -> ShapeError:
    return ShapeError(
        f"action {list(action.shape)} looks one-hot, but indices {list(rows.batch)} were expected.",
        fix="Use MaskedOneHotCategorical, or pass action.argmax(-1). For one index in each of "
        "several heads, use MaskedMultiCategorical. " + values.SOFT_TARGETS,
        entry="action",
    )
