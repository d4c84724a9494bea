"""The masked softmax in plain PyTorch: any device, any dtype, any order of derivative.

It defines what the fused kernels compute. A slot is *live* if the mask allows it and its logit is not `-inf`.
"""

from collections.abc import Sequence
from math import inf, nan

import torch
from torch import Tensor


def expand_mask(mask: Tensor, rows: int, repeat: int) -> Tensor:
    """Give each row its mask: `[m, n]` to `[rows, n]`, where row `r` reads `mask[r // repeat % m]`."""
    if mask.shape[0] in (1, rows):
        return mask.expand(rows, -1)
    return mask[torch.arange(rows, device=mask.device) // repeat % mask.shape[0]]


def log_softmax(logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probs `[*batch, n]`, in float32 or wider and 0 in dead slots, and the live slots.

    The zeros keep `0 * log 0` out of every value and gradient built on the result.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    live = mask & (logits != -inf)
    top = torch.where(live, logits.detach(), -inf).amax(-1, keepdim=True)
    shifted = torch.where(live, logits - top, 0)
    total = torch.where(live, shifted.exp(), 0).sum(-1, keepdim=True)
    return torch.where(live, shifted - torch.where(total == 0, 1, total).log(), 0), live


def pick(log_probs: Tensor, live: Tensor, action: Tensor) -> Tensor:
    """Look up `action [*sample, *batch]` in the results `[*batch, n]` of `log_softmax`."""
    n = log_probs.shape[-1]
    index = action.clamp(0, n - 1).reshape(action.shape[: action.ndim - live.ndim + 1].numel(), *live.shape[:-1])
    index = index.movedim(0, -1)
    found = torch.where(live.gather(-1, index), log_probs.gather(-1, index), -inf)
    found = torch.where(live.any(-1, keepdim=True), found, 0)
    found = torch.where(log_probs.isnan().any(-1, keepdim=True), found + nan, found)
    return torch.where((action >= 0) & (action < n), found.movedim(-1, 0).reshape(action.shape), nan)


def score(
    logits: Tensor, mask: Tensor, action: Tensor | None, repeat: int, nvec: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """See `kernels.score`."""
    mask = expand_mask(mask, logits.shape[0], repeat)
    log_prob, entropy = [], []
    for head, parts in enumerate(zip(logits.split(list(nvec), -1), mask.split(list(nvec), -1), strict=True)):
        log_probs, live = log_softmax(*parts)
        entropy.append(-(log_probs.exp() * log_probs).sum(-1))
        log_prob.append(torch.zeros_like(entropy[0]) if action is None else pick(log_probs, live, action[:, head]))
    return torch.stack(log_prob).sum(0), torch.stack(entropy).sum(0)


def sample(logits: Tensor, mask: Tensor, repeat: int, nvec: Sequence[int], draws: int) -> tuple[Tensor, Tensor]:
    """See `kernels.sample`."""
    mask = expand_mask(mask, logits.shape[0], repeat)
    action, log_prob = [], []
    for parts in zip(logits.detach().split(list(nvec), -1), mask.split(list(nvec), -1), strict=True):
        log_probs, live = log_softmax(*parts)
        noise = torch.rand(draws, *live.shape, dtype=log_probs.dtype, device=live.device)
        keys = (log_probs - (-noise.log()).log()).nan_to_num()  # Gumbel-max; finite, so a live slot always wins
        action.append(torch.where(live, keys, -inf).argmax(-1))
        log_prob.append(pick(log_probs, live, action[-1]))
    return torch.stack(action, -1), torch.stack(log_prob).sum(0)
