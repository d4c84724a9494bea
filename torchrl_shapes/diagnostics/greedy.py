"""Actions that were picked greedily, for a loss that needs them sampled."""

from collections.abc import Iterator
from contextlib import suppress
from math import log

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._tensors import keep, label
from .report import Finding
from .sandbox import isolated
from .subject import Subject

_DRAWS = 64
_UNLIKELY = log(1e-6)


def findings(subject: Subject) -> Iterator[Finding]:
    probe, log_chance = subject.probe, 0.0
    if not probe.needs_samples or not (heads := probe.distributions()):
        return
    for key, dist in heads.items():
        action, counted = probe.action(key), probe.counted(key)
        if action is None or not any(_agree(x, action, dist, counted).all() for x in _best(dist)):
            return
        with isolated(), torch.no_grad():
            hits = torch.stack([_agree(dist.sample(), action, dist, counted) for _ in range(_DRAWS)]).sum(0)
        log_chance += float(((hits + 1) / (_DRAWS + 1)).log().sum())  # the 1 errs towards "likely"
    if log_chance < _UNLIKELY:
        yield Finding(
            "action",
            ", ".join(map(label, heads)),
            "Every stored action is the policy's greedy one, which sampling would hardly ever give. Likely "
            "cause: the exploration type was DETERMINISTIC, as it is by default in env.rollout.",
            "The policy never explores, and its gradient is that of another policy.",
            "Collect with a Collector, or under set_exploration_type(ExplorationType.RANDOM).",
        )


def _best(dist: Distribution) -> Iterator[Tensor]:
    """What each exploration type that does not sample would play."""
    for name in ("deterministic_sample", "mode", "mean"):
        with suppress(AttributeError, RuntimeError):  # `NotImplementedError` is one
            yield getattr(dist, name)


def _agree(played: Tensor, stored: Tensor, dist: Distribution, counted: Tensor | None) -> Tensor:
    """Bool `[rows]`, and True in those that do not count."""
    if played.numel() != stored.numel() or not stored.numel():
        return stored.new_zeros(1, dtype=torch.bool)
    close = played.reshape(stored.shape).double().isclose(stored.double(), atol=1e-5, rtol=1e-6)
    return keep(counted, close, True).reshape(dist.batch_shape.numel(), -1).all(-1)
