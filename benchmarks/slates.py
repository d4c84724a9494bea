"""The contenders for a slate: its log-prob in one pass, or in one masked pass for each item."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchrl_shapes import MaskedPlackettLuce, masked_log_prob

from .contenders import CLASSES, Batch, Calls, by_products, by_selects

PASSES, FUSED_PASSES = "k masked passes", "k passes of our kernel"


def _by_weights(
    way: Callable[..., tuple[Tensor, Tensor]], logits: Tensor, mask: Tensor, item: Tensor
) -> Tensor:
    shifted, weights = way(logits, mask)
    return shifted.gather(-1, item[:, None])[:, 0] - weights.sum(-1).log()


def log_prob(batch: Batch, k: int) -> Calls:
    """Constructor, log-prob and backward. Each row must have `k` legal items."""
    logits, mask, _ = batch
    slate = MaskedPlackettLuce(logits, mask=mask, k=k).sample()

    def in_passes(one_pass: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        left, terms = mask, []
        for item in slate.unbind(-1):
            terms.append(one_pass(logits, left, item))
            left = left.scatter(-1, item[:, None], False)
        return torch.stack(terms).sum(0)

    def step(function: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        result = function()
        return result, *torch.autograd.grad(result.sum(), logits)

    passes = {
        f"{PASSES}: TorchRL": lambda x, left, item: CLASSES["TorchRL"](x, left).log_prob(item),
        f"{PASSES}: selects": partial(_by_weights, by_selects),
        f"{PASSES}: products": partial(_by_weights, by_products),
        FUSED_PASSES: masked_log_prob,
    }
    ours = partial(step, lambda: MaskedPlackettLuce(logits, mask=mask, k=k).log_prob(slate))
    return {"ours": ours} | {name: partial(step, partial(in_passes, way)) for name, way in passes.items()}
