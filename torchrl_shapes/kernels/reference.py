"""The masked softmax in plain PyTorch: any device, any dtype, any order of derivative.

It defines what the fused kernels compute. A slot is *live* if the mask allows it and its logit is not `-inf`.
"""

from collections.abc import Sequence
from math import inf, nan

import torch
from torch import Tensor


def expand_mask(mask: Tensor, rows: int, repeat: int) -> Tensor:
    """Give each row its mask: `[m, n]` to `[rows, n]`, where row `r` reads `mask[r // repeat % m]`."""
    if mask.shape[0] == 1 or (mask.shape[0] == rows and repeat == 1):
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
    index = action.clamp(0, n - 1).reshape(
        action.shape[: action.ndim - live.ndim + 1].numel(), *live.shape[:-1]
    )
    index = index.movedim(0, -1)
    found = torch.where(live.gather(-1, index), log_probs.gather(-1, index), -inf)
    found = torch.where(live.any(-1, keepdim=True), found, 0)
    found = torch.where(log_probs.isnan().any(-1, keepdim=True), found + nan, found)
    return torch.where((action >= 0) & (action < n), found.movedim(-1, 0).reshape(action.shape), nan)


def entropy(log_probs: Tensor) -> Tensor:
    """Reduce the log-probs `[*batch, n]` of `log_softmax` to the entropy `[*batch]`."""
    # exp is 0 below this anyway. Near finfo.min, a loss scale would overflow and the gradient be 0 * inf.
    log_probs = torch.where(log_probs < -1e3, 0, log_probs)
    return -(log_probs.exp() * log_probs).sum(-1)


def _heads(logits: Tensor, mask: Tensor, repeat: int, nvec: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    masks = expand_mask(mask, logits.shape[0], repeat).split(list(nvec), -1)
    return [log_softmax(*head) for head in zip(logits.split(list(nvec), -1), masks, strict=True)]


def score(
    logits: Tensor, mask: Tensor, action: Tensor | None, repeat: int, nvec: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """See `kernels.score`."""
    heads = _heads(logits, mask, repeat, nvec)
    total = torch.stack([entropy(log_probs) for log_probs, _ in heads]).sum(0)
    if action is None:
        return torch.zeros_like(total), total
    return torch.stack([pick(*head, action[:, i]) for i, head in enumerate(heads)]).sum(0), total


def score_samples(logits: Tensor, mask: Tensor, actions: Tensor, repeat: int, nvec: Sequence[int]) -> Tensor:
    """See `kernels.score_samples`."""
    heads = _heads(logits, mask, repeat, nvec)
    return torch.stack([pick(*head, actions[..., i]) for i, head in enumerate(heads)]).sum(0)


def gradient(
    logits: Tensor,
    mask: Tensor,
    action: Tensor | None,
    repeat: int,
    nvec: Sequence[int],
    d_log_prob: Tensor,
    d_entropy: Tensor,
) -> Tensor:
    """Return the gradient `[rows, n]` of `score`, given those of its results, `[rows]` each.

    It is itself differentiable, so it gives the fused kernels their second derivatives.
    """
    grads = []
    for head, (log_probs, live) in enumerate(_heads(logits, mask, repeat, nvec)):
        probs, finite = log_probs.exp(), torch.where(log_probs < -1e3, 0, log_probs)
        grad = -d_entropy[:, None] * probs * (finite + entropy(log_probs)[:, None])
        if action is not None:
            chosen = live & (torch.arange(live.shape[-1], device=live.device) == action[:, head, None])
            d_picked = torch.where(chosen.any(-1), d_log_prob, 0)[:, None]
            grad = grad + d_picked * (chosen.to(probs.dtype) - probs)
        grads.append(torch.where(live, grad, 0))
    return torch.cat(grads, -1).to(logits.dtype)


def sample(
    logits: Tensor, mask: Tensor, repeat: int, nvec: Sequence[int], draws: int
) -> tuple[Tensor, Tensor]:
    """See `kernels.sample`."""
    action, log_prob = [], []
    for log_probs, live in _heads(logits.detach(), mask, repeat, nvec):
        noise = torch.rand(draws, *live.shape, dtype=log_probs.dtype, device=live.device)
        # Gumbel-max. The keys are finite, so neither a dead slot nor one of probability 0 can win.
        gumbel = -(-noise.clamp_min(torch.finfo(noise.dtype).tiny).log()).log()
        action.append(torch.where(live, (log_probs + gumbel).nan_to_num(), -inf).argmax(-1))
        log_prob.append(pick(log_probs, live, action[-1]))
    return torch.stack(action, -1), torch.stack(log_prob).sum(0)
