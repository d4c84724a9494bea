"""Masked log-probs and entropies on plain tensors. They follow the same contract as the distributions."""

from torch import Tensor

from . import values
from .errors import ShapeError
from .rows import Rows
from .shapes import squeezed


def masked_log_prob(logits: Tensor, mask: Tensor, action: Tensor) -> Tensor:
    """The log-probability of `action` under the softmax of the legal `logits`.

    Args:
        logits: `[*L, n]`.
        mask: `[*M, n]`, True or 1 where legal. It pairs with the logits to give `batch`.
        action: indices, `[*sample, *batch]`.

    Returns:
        `[*sample, *batch]`: `-inf` for a forbidden action, 0 in a row with no legal action.
    """
    return _score(Rows(logits, mask), action)[0]


def masked_entropy(logits: Tensor, mask: Tensor) -> Tensor:
    """The entropy `[*batch]` of the softmax of `logits [*L, n]` where `mask [*M, n]` allows."""
    return Rows(logits, mask).entropy()


def masked_log_prob_and_entropy(logits: Tensor, mask: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """`masked_log_prob` and `masked_entropy`, in one forward and one backward pass."""
    rows = Rows(logits, mask)
    log_prob, entropy = _score(rows, action)
    return log_prob, rows.entropy() if entropy is None else entropy


def _score(rows: Rows, action: Tensor) -> tuple[Tensor, Tensor | None]:
    index = values.read_index(align_index(rows, action, rows.n)).unsqueeze(-1)
    log_prob, entropy = rows.score(index)
    if rows.suspect(log_prob):
        values.refuse_out_of_range(index, action, rows.nvec, "action")
    return log_prob, entropy


def align_index(rows: Rows, action: Tensor, n: int, sampled: bool = False) -> Tensor:
    """Return index `action` as `[*sample, *batch]`, and refuse a one-hot one."""
    if isinstance(action, Tensor) and action.ndim and action.shape[-1] == n > 1 and not sampled:
        one_hot = squeezed(action.shape[:-1]) == squeezed(rows.batch)
        if one_hot and action.shape[action.ndim - len(rows.batch) :] == rows.batch:
            # As many rows as classes, so these may also be n samples. From n = 4 those rarely look one-hot.
            one_hot = n >= 4 and action.numel() > n and values.may_check("one-hot", action, rows.validate)
            one_hot = one_hot and bool((values.read_one_hot(action) >= 0).all())
        if one_hot:
            raise ShapeError(
                f"action {list(action.shape)} looks one-hot, but indices {list(rows.batch)} were expected.",
                fix="Use MaskedOneHotCategorical, or pass action.argmax(-1). For one index in each of "
                "several heads, use MaskedMultiCategorical.",
                entry="action",
            )
    return rows.align(action, ())
