"""The masked softmax in plain PyTorch: any device, any dtype, any order of derivative.

It defines what the fused kernels compute.
"""

from math import inf, nan

import torch
from torch import Tensor

from .._tensors import wide_dtype
from .operands import Operands


def log_softmax(logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probs `[*batch, n]`, in float32 or wider and 0 in dead slots, and the live slots.

    The zeros keep `0 * log 0` out of every value and gradient built on the result.
    """
    logits = logits.to(wide_dtype(logits))
    live = mask & (logits != -inf)
    top = torch.where(live, logits.detach(), -inf).amax(-1, keepdim=True)
    shifted = torch.where(live, logits - top, 0)
    total = torch.where(live, shifted.exp(), 0).sum(-1, keepdim=True)
    return torch.where(live, shifted - torch.where(total == 0, 1, total).log(), 0), live


def pick(log_probs: Tensor, live: Tensor, action: Tensor) -> Tensor:
    """Look up `action [*sample, *batch]` in the results `[*batch, n]` of `log_softmax`."""
    n = log_probs.shape[-1]
    samples = action.shape[: action.ndim - live.ndim + 1].numel()
    index = action.clamp(0, n - 1).reshape(samples, *live.shape[:-1])
    index = index.movedim(0, index.ndim - 1)  # ONNX takes no negative axis here
    found = torch.where(live.gather(-1, index), log_probs.gather(-1, index), -inf)
    found = torch.where(live.any(-1, keepdim=True), found, 0)
    found = torch.where(log_probs.isnan().any(-1, keepdim=True), found + nan, found)
    found = found.movedim(found.ndim - 1, 0).reshape(action.shape)
    return torch.where((action >= 0) & (action < n), found, nan)


def entropy(log_probs: Tensor) -> Tensor:
    """Reduce the log-probs `[*batch, n]` of `log_softmax` to the entropy `[*batch]`."""
    # exp is 0 below this anyway. Near finfo.min, a loss scale would overflow and the gradient be 0 * inf.
    log_probs = torch.where(log_probs < -1e3, 0, log_probs)
    return -(log_probs.exp() * log_probs).sum(-1)


def _heads(given: Operands) -> list[tuple[Tensor, Tensor]]:
    logits, masks = (x.split(list(given.nvec), -1) for x in (given.logits, given.row_masks()))
    return [log_softmax(*head) for head in zip(logits, masks, strict=True)]


def score(given: Operands, action: Tensor | None) -> tuple[Tensor, Tensor]:
    """See `kernels.score`."""
    heads = _heads(given)
    total = torch.stack([entropy(log_probs) for log_probs, _ in heads]).sum(0)
    if action is None:
        return torch.zeros_like(total), total
    return torch.stack([pick(*head, action[:, i]) for i, head in enumerate(heads)]).sum(0), total


def score_samples(given: Operands, actions: Tensor) -> Tensor:
    """See `kernels.score_samples`."""
    heads = _heads(given)
    return torch.stack([pick(*head, actions[..., i]) for i, head in enumerate(heads)]).sum(0)


def gradient(given: Operands, action: Tensor | None, d_log_prob: Tensor, d_entropy: Tensor) -> Tensor:
    """Return the gradient `[rows, n]` of `score`, given those of its results, `[rows]` each.

    It is itself differentiable, so it gives the fused kernels their second derivatives.
    """
    grads = []
    for head, (log_probs, live) in enumerate(_heads(given)):
        probs, finite = log_probs.exp(), torch.where(log_probs < -1e3, 0, log_probs)
        grad = -d_entropy[:, None] * probs * (finite + entropy(log_probs)[:, None])
        if action is not None:
            chosen = live & (torch.arange(live.shape[-1], device=live.device) == action[:, head, None])
            d_picked = torch.where(chosen.any(-1), d_log_prob, 0)[:, None]
            grad = grad + d_picked * (chosen.to(probs.dtype) - probs)
        grads.append(torch.where(live, grad, 0))
    return torch.cat(grads, -1).to(given.logits.dtype)


def sample(given: Operands, draws: int) -> tuple[Tensor, Tensor]:
    """See `kernels.sample`."""
    action, log_prob = [], []
    for log_probs, live in _heads(given._replace(logits=given.logits.detach())):
        noise = torch.rand(draws, *live.shape, dtype=log_probs.dtype, device=live.device)
        # Gumbel-max. The keys are finite, so neither a dead slot nor one of probability 0 can win.
        gumbel = -(-noise.clamp_min(torch.finfo(noise.dtype).tiny).log()).log()
        action.append(torch.where(live, (log_probs + gumbel).nan_to_num(), -inf).argmax(-1))
        log_prob.append(pick(log_probs, live, action[-1]))
    return torch.stack(action, -1), torch.stack(log_prob).sum(0)


def softmax(given: Operands, floor: float | None) -> Tensor:
    """See `kernels.softmax`."""
    parts = [
        torch.where(live, log.exp() if floor is None else log, floor or 0) for log, live in _heads(given)
    ]
    return torch.cat(parts, -1)


def prepare(given: Operands, temperature: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return `(logits - top) * scale` with `-inf` in dead slots, and the scale `1 / temperature [rows, 1]`.

    `top` is each head's largest logit. Without it, a quotient could overflow or lose digits. At a temperature
    of 0 only the first largest logit stays live, and a negative one gives NaN. Both have a scale of 0, as
    infinity has, and a row of scale 0 has no gradient. A temperature above 0 counts as `finfo.tiny` or more.
    """
    logits = given.logits.to(wide_dtype(given.logits))
    heat = temperature if isinstance(temperature, Tensor) else torch.full_like(logits[:, :1], temperature)
    is_scaled = (heat > 0) & (heat < inf)
    divisor = torch.where(is_scaled, heat, 1).clamp_min(torch.finfo(logits.dtype).tiny)
    scale = torch.where(is_scaled, divisor.detach().reciprocal(), 0)
    one = divisor.detach() / divisor  # it carries the gradient, which through `scale` could overflow
    parts = []
    heads, masks = (x.split(list(given.nvec), -1) for x in (logits, given.row_masks()))
    for head, legal in zip(heads, masks, strict=True):
        live = legal & (head != -inf)
        top, best = torch.where(live, head.detach(), -inf).max(-1, keepdim=True)
        is_sound = (top < inf) & ~(live & head.isnan()).any(-1, keepdim=True)  # ONNX skips NaN
        shifted = head - torch.where(is_sound, top, nan)
        value = shifted * scale
        is_passed_over = (heat == 0) & is_sound & (torch.arange(head.shape[-1], device=head.device) != best)
        live = live & (shifted != -inf) & (value != -inf) & ~is_passed_over
        value = torch.where(live, value, 0)  # or the temperature's gradient would be `0 * inf`
        value = torch.where(is_scaled, value * one, torch.where(heat >= 0, value.detach(), nan))
        parts.append(torch.where(live, value, -inf))
    return torch.cat(parts, -1), scale


def prepare_backward(grad: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient `[rows, n]` of the logits that `prepare` read. It is itself differentiable."""
    return (torch.where(scale == 0, 0, grad) * scale).to(dtype)


def _divergence_heads(q: Operands, p: Operands, is_kl: bool) -> list[tuple[Tensor, ...]]:
    """For each head: `log q`, its live slots, the weights, `own - log q`, and the result over live slots."""
    if is_kl:
        sides = [(torch.where(live, log.exp(), 0), log) for log, live in _heads(p)]
    else:
        sides = [(weight, torch.zeros_like(weight)) for weight in p.logits.split(list(p.nvec), -1)]
    heads: list[tuple[Tensor, ...]] = []
    for (log_q, live), (weight, own) in zip(_heads(q), sides, strict=True):
        gap = torch.where(live, own - log_q, 0)
        # Beside a weight of 0, a huge difference would overflow under a loss scale, and give 0 * inf.
        gap = torch.where((weight == 0) & (gap.isinf() | is_kl), 0, gap)
        result = (torch.where(live, weight, 0) * gap).sum(-1)
        result = torch.where((log_q.isnan() | own.isnan()).any(-1), result + nan, result)
        heads.append((log_q, live, weight, gap, result))
    return heads


def divergence(q: Operands, p: Operands, is_kl: bool) -> Tensor:
    """See `kernels.cross_entropy` and `kernels.kl_divergence`."""
    terms = [
        torch.where(((weight != 0) & ~live).any(-1), result + inf, result)
        for _, live, weight, _, result in _divergence_heads(q, p, is_kl)
    ]
    return torch.stack(terms).sum(0)


def divergence_gradients(q: Operands, p: Operands, is_kl: bool, d_result: Tensor) -> list[Tensor]:
    """The gradients `[rows, n]` of `q` and `p`, given that of the result. They are differentiable."""
    of_q, of_p, scale = [], [], d_result[:, None]
    for log_q, live, weight, gap, result in _divergence_heads(q, p, is_kl):
        kept = torch.where(live, weight, 0)
        of_q.append(torch.where(live, scale * (kept.sum(-1, keepdim=True) * log_q.exp() - kept), 0))
        slope = weight * (gap - result[:, None]) if is_kl else gap
        of_p.append(torch.where(weight != 0 if is_kl else live, scale * slope, 0))
    return [torch.cat(of_q, -1).to(q.logits.dtype), torch.cat(of_p, -1).to(p.logits.dtype)]


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
    """See `kernels.linear`."""
    hidden = torch.where(mask.any(-1, keepdim=True), hidden, 0)
    return torch.where(mask, torch.nn.functional.linear(hidden, weight, bias), 0)
