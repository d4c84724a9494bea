"""The softmax of each draw of a slate, from one pass over the logits.

The kernel scores the last draw, among all that the earlier ones left. Each earlier draw had one item more
to choose from, so its normaliser follows by adding. Subtracting drawn items from the whole row's normaliser
would lose every digit after one large logit.
"""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..kernels import backends
from ..rows import Rows


class Draws(NamedTuple):
    """The `k` draws of some slates. Each tensor starts with `[*sample, *batch]`."""

    log_probs: Tensor  # `[..., k]`, of each item given those before it. 0 where no live item was drawn
    top: Tensor  # `[..., k]`. With `log_total` it adds up to a draw's log normaliser, which would lose digits
    log_total: Tensor
    is_drawn: Tensor  # `[..., k]`: the item is legal, and its logit is not `-inf`
    last_entropy: Tensor  # `[..., 1]`, of the last draw
    is_empty: Tensor  # the row has no live item
    is_impossible: Tensor  # an item is not live, the slate ends while one is left, or the row is empty

    def entropies(self) -> Tensor:
        """`[..., k]`. A draw first chooses between its item and the rest, and then among the rest."""
        own, has_rest = self.log_probs[..., :-1], self.is_drawn[..., 1:]
        rest = (self.top[..., 1:] - self.top[..., :-1]) + (self.log_total[..., 1:] - self.log_total[..., :-1])
        # exp is 0 below -1e3 anyway, and lower numbers could overflow in the gradient.
        own, rest = own.clamp_min(-1e3), torch.where(has_rest, rest, -1e3).clamp_min(-1e3)
        choices = torch.cat([-own.exp() * own - rest.exp() * rest, self.last_entropy], -1)
        return _suffix_sums(choices, rest.exp())


def score(rows: Rows, slate: Tensor) -> Draws:
    """Score int64 `slate [*sample, *batch, k]`. The results mean nothing where it is `malformed`."""
    shape, is_item = (*slate.shape[:-1], rows.n), slate >= 0
    logits, mask = rows.logits.expand(shape), rows.mask.expand(shape)
    # Padding names the first item again, which takes nothing more from the mask.
    slots = torch.where(is_item, slate, slate[..., :1]).clamp(0, rows.n - 1)
    is_legal = mask.gather(-1, slots)
    left = mask.scatter(-1, slots[..., :-1], torch.zeros_like(is_legal[..., :-1]))
    given = kernels.Operands(logits.reshape(-1, rows.n), left.reshape(-1, rows.n), 1, rows.nvec)
    last, entropy = kernels.score(given, slots[..., -1:].reshape(-1, 1).contiguous())
    last, entropy = last.reshape(*shape[:-1], 1), entropy.reshape(*shape[:-1], 1)

    picked = logits.gather(-1, slots).to(last.dtype)
    is_live, is_refused = is_legal & (picked != -inf), last == -inf
    is_drawn = is_live & is_item
    is_empty = ~is_live.any(-1) & (last[..., 0] == 0)
    is_impossible = (is_item & ~is_live).any(-1) | is_refused[..., 0] | (is_live[..., 0] & ~is_item[..., 0])

    picked = torch.where(is_drawn, picked, torch.finfo(picked.dtype).min)
    # The last item stands for itself and all that are left.
    share = pad(torch.where(is_refused, 0, last), (slate.shape[-1] - 1, 0))
    top = _suffix_max((picked - share).detach())
    shifted = picked - top
    weights = torch.where(is_drawn, (shifted - share).exp(), 0)
    total = _suffix_sums(weights, (top[..., 1:] - top[..., :-1]).exp())
    log_total = torch.where(is_drawn, total, 1).log()
    log_probs = torch.where(is_drawn, shifted - log_total, 0 * share)  # a NaN among those left must show
    return Draws(log_probs, top, log_total, is_drawn, entropy, is_empty, is_impossible)


def malformed(slate: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The rows of `slate [..., k]` with a value out of range, and those with a repeat or a gap."""
    is_item, slots = slate >= 0, (slate + 1).clamp(0, n)
    places = torch.arange(slate.shape[-1], dtype=torch.int32, device=slate.device).expand_as(slate)
    # Of two equal items, only one can read back its own place.
    blank = places.new_zeros(()).expand(*slate.shape[:-1], n + 1)
    read_back = blank.scatter(-1, slots, places).gather(-1, slots)
    follows_item = torch.cat([is_item[..., :1], is_item[..., :-1]], -1)
    return (slots != slate + 1).any(-1), (is_item & ~((read_back == places) & follows_item)).any(-1)


def _suffix_max(x: Tensor) -> Tensor:
    """`out[j] = max(x[j:])`. Eager code on the CPU takes one loop, and any other `log2(k)` rounds of ops."""
    if backends.can_loop(x):
        return x.flip(-1).cummax(-1).values.flip(-1)
    step = 1
    while step < x.shape[-1]:
        x, step = torch.maximum(x, pad(x[..., step:], (0, step), value=-inf)), 2 * step
    return x


def _suffix_sums(terms: Tensor, decay: Tensor) -> Tensor:
    """`out[j] = terms[j] + decay[j] * out[j + 1]`, for `terms [..., k]` and `decay [..., k - 1]`."""
    if terms.requires_grad and not decay.requires_grad and backends.can_loop(terms, decay):
        return _Sums.apply(terms, decay)
    stops = torch.zeros_like(terms, dtype=torch.bool)
    return kernels.reverse_scan(terms, pad(decay, (0, 1)), stops, terms.ndim - 1)


class _Sums(torch.autograd.Function):
    """The scan's loop has no gradient of its own. That of the terms is the same scan, the other way."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, decay: Tensor) -> Tensor:
        ctx.save_for_backward(decay)
        return _suffix_sums(terms.detach(), decay)

    @staticmethod
    def backward(ctx: Any, *d_sums: Tensor) -> tuple[Tensor, None]:
        return _suffix_sums(d_sums[0].flip(-1), ctx.saved_tensors[0].flip(-1)).flip(-1), None
