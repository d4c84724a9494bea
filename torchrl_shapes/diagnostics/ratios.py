"""Signs that the loss's policy did not sample the batch: other log-probs, or only greedy actions."""

from collections.abc import Iterator
from contextlib import suppress
from math import log
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .. import values
from .._tensors import any_agent, keep, label
from .inspection import BATCH_NORMS
from .report import Finding, Findings, Unexamined
from .sandbox import isolated
from .subject import Subject

_REPLACED = "the actions are not the policy's, as with EGreedyModule or init_random_frames"
_AS_DRAWN = "Collect with the actor alone, which explores by sampling."
_IN_EVAL = "call actor.eval() for collection and training."
_DRAWS, _UNLIKELY = 64, log(1e-6)


def _gap(subject: Subject, seed: int = 0, recurrent: bool = True) -> Any:
    with isolated(seed):
        return subject.probe.log_ratio(recurrent)


def findings(subject: Subject, on_policy: bool) -> Findings:
    if (gap := _gap(subject)) is None:
        return
    if not on_policy:
        yield Unexamined("Whether the policy reproduces the stored log-probs, since on_policy is False.")
        return
    tolerance = max(2e-3, 16 * torch.finfo(gap.dtype).eps)
    if (bad := gap.abs() > tolerance).any():
        cause, fix = _cause(subject, gap, bad, tolerance)
        yield Finding(
            "log-prob",
            ", ".join(label(head.log_prob) for head in subject.probe.heads),
            f"The policy gives another log-prob in {values.name_rows(bad)}, with ratios from "
            f"{gap.min().exp():.3g} to {gap.max().exp():.3g}. Likely cause: {cause}.",
            "Ratios are not 1 before any update, so gradients are clipped or weighted for no reason.",
            fix,
        )


def _cause(subject: Subject, gap: Tensor, bad: Tensor, tolerance: float) -> tuple[str, str]:
    probe = subject.probe
    assert probe.policy is not None
    if (_gap(subject, seed=1) - gap).abs().max() > tolerance:
        return "dropout or other noise in the policy", f"Remove it, or {_IN_EVAL}"
    if probe.is_recurrent and _gap(subject, recurrent=False).abs().max() <= tolerance:
        cause = "shuffled recurrent data: steps that do not follow each other along the last batch axis"
        return cause, "Cut the batch with to_sequences, and shuffle whole sequences."
    if _is_saturated(subject, bad):
        cause = "a saturated tanh: actions at their bounds no longer tell what was sampled"
        return cause, "Keep loc and scale smaller, for example with tanh_loc=True."
    keys = probe.parameter_keys()
    scores = keys.get("logits", keys.get("probs"))
    old, new = None if scores is None else subject.batch.get(scores, None), probe.output(scores)
    is_masked = any(probe.stored_mask(head) is not None for head in probe.heads)
    stale = "Store a copy of the mask that the policy saw, beside the observation that it belongs to."
    if is_masked and old is not None and new is not None and old.numel() == new.numel():
        if old.flatten().allclose(new.flatten(), 0, tolerance):
            cause = f"a stale mask, since the stored logits are reproduced. Or {_REPLACED}"
            return cause, f"{stale} {_AS_DRAWN}"
        is_masked = False
    if any(isinstance(module, BATCH_NORMS) and module.training for module in probe.policy.modules()):
        return "batch norm in training mode", f"Use layer norm, or {_IN_EVAL}"
    cause = "the policy or its inputs changed after collection" + ", or a stale mask" * is_masked
    fresh = "Check a fresh batch, or pass on_policy=False if it is off-policy on purpose."
    return f"{cause}. Or {_REPLACED}", " ".join([fresh, *[stale] * is_masked, _AS_DRAWN])


def _is_saturated(subject: Subject, bad: Tensor) -> bool:
    """Whether nearly all of the rows `bad` hold an action at a bound of its distribution."""
    at_bound = torch.zeros_like(bad)
    for key, dist in subject.probe.distributions().items():
        if hasattr(dist, "low") and hasattr(dist, "high"):
            place = (subject.probe.action(key) - dist.low) / (dist.high - dist.low)
            at_bound |= any_agent((place - 0.5).abs() > 0.499, tuple(bad.shape))
    return bool(at_bound[bad].float().mean() > 0.9)


def greedy_actions(subject: Subject) -> Iterator[Finding]:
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
