"""The contenders for large, sparse action spaces: the last layer, soft targets, KL and `probs`."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.distributions import kl_divergence

import torchrl_shapes
from torchrl_shapes import MaskedCategorical

from .contenders import CLASSES, Batch, Calls, by_products, by_selects

DENSE = "nn.Linear with our kernel"


def last_layer(batch: Batch, features: int = 256) -> Calls:
    """The layer, log-prob, entropy, and the gradients of the layer and its input."""
    (rows, n), device = batch.mask.shape, batch.mask.device
    layer = torchrl_shapes.MaskedLinear(features, n, device=device)
    hidden = torch.randn(rows, features, device=device, requires_grad=True)

    def step(build: Callable[..., Any], mask: Tensor | None) -> Any:
        dist = build(layer(hidden, mask), batch.mask)
        total = (dist.log_prob(batch.action) + dist.entropy()).sum()
        return total, *torch.autograd.grad(total, [hidden, layer.weight, layer.bias])

    return {
        "ours": partial(step, CLASSES["ours"], batch.mask),
        DENSE: partial(step, CLASSES["ours"], None),
        "TorchRL": partial(step, CLASSES["TorchRL"], None),
    }


def _by_filling(logits: Tensor, mask: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    log_probs = logits.masked_fill(~mask, -1e9).log_softmax(-1)
    return log_probs, log_probs.exp


def _by_weights(way: Callable[..., Any], logits: Tensor, mask: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    shifted, weights = way(logits, mask)
    total = weights.sum(-1, keepdim=True)
    return shifted - total.log(), lambda: weights / total


# Each gives log-probs that are finite in masked slots, and a function for the probabilities.
_WAYS = {
    "PyTorch eager: filled": _by_filling,
    "PyTorch eager: selects": partial(_by_weights, by_selects),
    "PyTorch eager: products": partial(_by_weights, by_products),
}


def _with_gradients(function: Callable[[], Tensor], *inputs: Tensor) -> Any:
    result = function()
    return result, *torch.autograd.grad(result.sum(), inputs)


def cross_entropy(batch: Batch) -> Calls:
    logits, mask, _ = batch
    target = torch.rand_like(logits) * mask
    target /= target.sum(-1, keepdim=True)
    functions = {"ours": lambda: torchrl_shapes.masked_cross_entropy(logits, mask, target)}
    functions |= {
        name: lambda way=way: -(target * way(logits, mask)[0]).sum(-1) for name, way in _WAYS.items()
    }
    return {name: partial(_with_gradients, function, logits) for name, function in functions.items()}


def kl(batch: Batch) -> Calls:
    """With the gradients of both sides."""
    (p, mask, _), q = batch, torch.randn_like(batch.logits).requires_grad_()

    def plain(way: Callable[..., Any]) -> Tensor:
        log_p, probs = way(p, mask)
        return (probs() * (log_p - way(q, mask)[0])).sum(-1)

    functions = {
        "ours": lambda: kl_divergence(MaskedCategorical(p, mask=mask), MaskedCategorical(q, mask=mask))
    }
    functions |= {name: partial(plain, way) for name, way in _WAYS.items()}
    return {name: partial(_with_gradients, function, p, q) for name, function in functions.items()}


def probs(batch: Batch) -> Calls:
    """Constructor and `probs`, without gradient."""
    logits, mask = batch.logits.detach(), batch.mask

    def on_the_reference() -> Any:
        with torchrl_shapes.use_backend("reference"):
            return (MaskedCategorical(logits, mask=mask).probs,)

    return {
        "ours": lambda: (MaskedCategorical(logits, mask=mask).probs,),
        "ours, unfused": on_the_reference,
        "PyTorch eager: filled": lambda: (logits.masked_fill(~mask, -inf).softmax(-1),),
        "PyTorch eager: selected": lambda: (torch.where(mask, logits, -inf).softmax(-1),),
    }
