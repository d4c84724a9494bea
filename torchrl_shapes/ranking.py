"""The best legal actions of each row. Of equal ones, the first counts as the better."""

from math import inf
from numbers import Integral, Real

import torch
from torch import Tensor

from . import values
from ._tensors import wide_dtype
from .errors import ShapeError
from .rows import Rows, require_tensors


def top_mask(logits: Tensor, mask: Tensor | None, *, k: int | None = None, p: float | None = None) -> Tensor:
    """The narrower mask of top-k and top-p decoding, taken among the legal actions.

    It keeps the best legal action, and an empty row stays empty. Of equal logits, it keeps the first.

    Args:
        logits: `[*L, n]`. An action whose logit is `-inf` is never kept.
        mask: `[*M, n]`, True or 1 where legal. It pairs with the logits to give `batch`. None allows all.
        k: keep at most this many actions.
        p: keep the fewest actions whose probabilities add up to this or more. With `k` too, those are the
            probabilities among the best `k`.

    Returns:
        Bool `[*batch, n]`.

    Example:
        >>> import torch
        >>> from torchrl_shapes import top_mask
        >>> top_mask(torch.tensor([9.0, 2.0, 1.0, 0.0]), torch.tensor([False, True, True, True]), k=2)
        tensor([False,  True,  True, False])
    """
    if p is not None and (isinstance(p, bool) or not isinstance(p, Real) or not 0 <= float(p) <= 1):
        raise ShapeError(f"p is {p!r}.", fix="Give a number from 0 to 1, such as 0.9.", entry="p")
    if mask is not None:
        require_tensors(logits, mask)
        mask, odd = values.read_mask(mask)
        mask = mask if odd is None else mask & ~odd  # a bool result has no NaN to show a bad mask with
    with torch.no_grad():
        rows = Rows(logits, mask)
    keys = sort_keys(rows)
    most = rows.n if k is None else min(read_count(k), rows.n)
    if p is None or p == 1:  # at 1, rounding must not cut the tail
        return keys != -inf if k is None else _best(keys, keys.topk(most).values[..., -1:], most)
    best = keys.topk(most).values
    mass = (best - best[..., :1]).exp().cumsum(-1)
    count = 1 + (mass[..., :-1] < float(p) * mass[..., -1:]).sum(-1, keepdim=True)
    return _best(keys, best.gather(-1, count - 1), count)


def read_count(k: object) -> int:
    if isinstance(k, bool) or not isinstance(k, Integral) or int(k) < 1:
        raise ShapeError(f"k is {k!r}.", fix="Give the number of items as an int, 1 or more.", entry="k")
    return int(k)


def sort_keys(rows: Rows) -> Tensor:
    """The logits `[*batch, n]`, with `-inf` if forbidden. A NaN comes first, so that it is not hidden."""
    logits = rows.logits.detach().to(wide_dtype(rows.source))
    return torch.where(rows.mask, torch.where(logits.isnan(), inf, logits), -inf)


def in_order(keys: Tensor, k: int) -> Tensor:
    """The slots `[..., k]` of the largest `keys [..., n]`, largest first, with -1 for a key of `-inf`."""
    n = keys.shape[-1]
    best, slots = torch.where(_best(keys, keys.topk(k).values[..., -1:], k), keys, -inf).topk(k)
    # `topk` orders ties as it likes, and ONNX has no stable sort.
    level = (best != torch.cat([best[..., :1], best[..., :-1]], -1)).long().cumsum(-1) * n
    return torch.where(best == -inf, -1, (level + slots).sort(-1).values - level)


def _best(keys: Tensor, worst: Tensor, count: Tensor | int) -> Tensor:
    """Bool `[..., n]`: the `count` largest keys, of which `worst [..., 1]` is the last. None is `-inf`."""
    is_above, is_tied = keys > worst, (keys == worst) & (worst != -inf)
    return is_above | (is_tied & (is_tied.long().cumsum(-1) <= count - is_above.sum(-1, keepdim=True)))
