"""Finds turns that are given as a loss mask, or that only the loss knows of."""

from collections.abc import Iterator

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from .._tensors import PADDING, join, label
from ..errors import ShapeError
from ..time import find_fragments, read_steps
from .inspection import turn_key_that_v_trace_lacks
from .report import Finding
from .subject import Subject


def findings(subject: Subject) -> Iterator[Finding]:
    if not subject.probe.learns_values:
        return
    key = getattr(subject.wrapped, "loss_mask_key", "auto")
    if key in (None, "auto", PADDING) or key not in subject.batch:
        return
    now, after = _in_consecutive_steps(subject.batch, key)
    # Padding, a burn-in or an agent's death switches a mask one way only.
    if (now & ~after).any() and (~now & after).any():
        then = f"use wrap(loss, turn_key={key!r})" if subject.probe.takes_turn_key else "train on every row"
        yield Finding(
            "mask",
            label(key),
            "It is the loss mask, and it goes off and on again within episodes, as turns do.",
            "No value is learnt in the excluded rows, where rewards such as a defeat arrive.",
            f"If it marks turns, set loss.loss_mask_key to 'auto' and {then}.",
        )


def unweighted(loss: object) -> list[Finding]:
    if (key := turn_key_that_v_trace_lacks(loss)) is None:
        return []
    found = "The VTrace that last ran this policy has no turn_key, and the loss has."
    effect = "Moves that were never played weight the returns."
    return [Finding("mask", label(key), found, effect, f"Use wrap(estimator, turn_key={key!r}).")]


def _in_consecutive_steps(batch: TensorDictBase, key: NestedKey) -> tuple[Tensor, Tensor]:
    """The mask `[pairs, agents]` in each step that has a next one, and in that one."""
    mask = batch[key].bool().reshape(batch.numel(), -1)
    if (after := batch.get(join("next", key), None)) is not None and after.numel() == mask.numel():
        return mask, after.bool().reshape(mask.shape)
    info = read_steps(batch, tuple(batch.batch_size)).on_host()
    try:
        order, is_last = find_fragments(batch, info).steps(info.done)
    except ShapeError:  # shuffled steps show nothing
        return mask, mask
    steps, continues = mask.cpu()[order], ~is_last[:-1]
    return steps[:-1][continues], steps[1:][continues]
