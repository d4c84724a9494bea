"""Slates from their definition, one row and one draw at a time, in float64."""

from itertools import permutations
from math import inf

import torch


def live(logits, mask):
    return [item for item in range(len(mask)) if mask[item] and logits[item] != -inf]


def slates(logits, mask, k):
    """Every slate of one row."""
    items = live(logits, mask)
    return [[*order, *[-1] * (k - len(order))] for order in permutations(items, min(k, len(items)))]


def log_prob(logits, mask, slate):
    left, total = live(logits, mask), logits[:0].double().sum()
    for item in slate:
        if item >= 0:
            total = total + logits[left].double().log_softmax(0)[left.index(item)]
            left.remove(item)
    return total


def log_probs(logits, mask, slate):
    """`[*batch]`, for tensors with the same rows."""
    rows = zip(*(x.reshape(-1, x.shape[-1]) for x in (logits, mask, slate)), strict=True)
    return torch.stack([log_prob(x, m, s.tolist()) for x, m, s in rows]).reshape(slate.shape[:-1])


def entropy(logits, mask, k):
    each = torch.stack([log_prob(logits, mask, slate) for slate in slates(logits, mask, k)])
    return -(each.exp() * each).sum()


def best_first(logits, mask):
    return sorted(live(logits, mask), key=lambda item: -logits[item].item())
