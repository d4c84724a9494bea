"""The masked softmax from its definition, one row at a time, in float64."""

from math import inf

import torch


def _heads(logits, mask, nvec):
    """Yield (row, head, legal actions, their log-probs) for logits and mask of one shape."""
    n = logits.shape[-1]
    for row, (scores, legal) in enumerate(
        zip(logits.double().reshape(-1, n), mask.reshape(-1, n), strict=True)
    ):
        start = 0
        for head, size in enumerate(nvec or [n]):
            actions = [a for a in range(size) if legal[start + a] and scores[start + a] != -inf]
            kept = scores[[start + a for a in actions]]
            yield row, head, actions, kept - kept.logsumexp(0)
            start += size


def _total(terms, logits):
    # The empty sum ties every row to the graph, so that its gradient is zero and not missing.
    rows = [logits.double().flatten()[:0].sum()] * logits.shape[:-1].numel()
    for row, term in terms:
        rows[row] = rows[row] + term
    return torch.stack(rows).reshape(logits.shape[:-1]) if rows else logits.double().sum(-1)


def log_prob(logits, mask, action, nvec=None):
    """`[*batch]` for `action [*batch]`, or `[*batch, heads]` with `nvec`."""
    action = action.reshape(-1, len(nvec or [0])).tolist()
    terms = [
        (row, log[actions.index(action[row][head])] if action[row][head] in actions else -inf)
        for row, head, actions, log in _heads(logits, mask, nvec)
        if actions
    ]
    return _total(terms, logits)


def entropy(logits, mask, nvec=None):
    return _total([(row, -(log.exp() * log).sum()) for row, _, _, log in _heads(logits, mask, nvec)], logits)


def kl(p_logits, p_mask, q_logits, q_mask, nvec=None):
    terms = []
    for (row, _, p_actions, p), (_, _, q_actions, q) in zip(
        _heads(p_logits, p_mask, nvec), _heads(q_logits, q_mask, nvec), strict=True
    ):
        covered = set(p_actions) <= set(q_actions)
        terms.append(
            (row, (p.exp() * (p - q[[q_actions.index(a) for a in p_actions]])).sum() if covered else inf)
        )
    return _total(terms, p_logits)


def log_probs(logits, mask, nvec=None):
    """`[*batch, n]`, with 0 in dead slots, and the live slots."""
    n, starts = logits.shape[-1], [sum((nvec or [0])[:head]) for head in range(len(nvec or [0]))]
    table = torch.zeros(logits.numel() // n, n, dtype=torch.float64) + logits.double().flatten()[:0].sum()
    for row, head, actions, log in _heads(logits, mask, nvec):
        slots = torch.tensor([starts[head] + a for a in actions], dtype=torch.int64)
        table = table.index_put((torch.full_like(slots, row), slots), log)
    return table.reshape(logits.shape), mask & (logits != -inf)


def cross_entropy(logits, mask, target):
    return -(target.double() * log_probs(logits, mask)[0]).sum(-1)
