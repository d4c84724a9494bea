"""Stored slates that their policy cannot have drawn."""

from collections.abc import Iterator

from torch import Tensor
from torch.distributions import Independent

from .._tensors import keep, label
from ..distributions.plackett_luce import MaskedPlackettLuce
from ..errors import ShapeError
from ..shapes import squeezed
from ..values import name_rows
from .inspection import Head
from .report import Finding
from .subject import Subject


def distribution(subject: Subject, head: Head) -> MaskedPlackettLuce | None:
    """The distribution of `head`, if its actions are slates."""
    dist = subject.probe.distributions().get(head.key)
    while isinstance(dist, Independent):
        dist = dist.base_dist
    return dist if isinstance(dist, MaskedPlackettLuce) else None


def findings(
    subject: Subject, head: Head, dist: MaskedPlackettLuce, scored: Tensor | None, stored: Tensor | None
) -> Iterator[Finding]:
    """`scored [*batch]` marks the rows that count. `stored` is the environment's mask, if that is known."""
    name, action = label(head.key), subject.probe.action(head.key)
    if action is None:
        return
    try:
        slate = dist._decode(action)
    except ShapeError as error:
        yield Finding("shape", name, error.found, "The loss raises.", "Give the policy the k that drew it.")
        return
    effect = "The policy cannot draw such a slate. A plain loss raises, or drops the row's gradient."
    is_sound = True
    for rows, found, fix in dist._faults(slate):
        if (bad := keep(scored, rows)).any():
            is_sound = False
            yield Finding("action", name, f"The slate {found}, in {name_rows(bad)}.", effect, fix)
    if is_sound and stored is not None and squeezed(stored.shape) == squeezed(dist.mask.shape):
        is_legal = stored.reshape(dist.mask.shape).gather(-1, slate.clamp(0, dist.mask.shape[-1] - 1)) != 0
        if (bad := keep(scored, (~is_legal & (slate >= 0)).any(-1) & dist.mask.any(-1))).any():
            found = f"The slate has an item that is forbidden by the stored mask, in {name_rows(bad)}."
            fix = "The policy's own mask allows it. Give the policy the stored mask, or a narrower one."
            yield Finding("action", name, found, "The environment gets illegal items.", fix)
    if (bad := keep(scored, ~dist.mask.any(-1))).any():
        # An additive mask that forbids nothing is all zeros.
        is_failure = not keep(scored, dist.mask.any(-1)).any() and len(subject.probe.heads) == 1
        effect = "These rows play only -1, and teach nothing."
        fix = "Mend the mask, or exclude the rows with a loss mask. None needed, if that is meant."
        found = f"No legal item in {name_rows(bad)}."
        yield Finding("mask", label(head.mask or head.key), found, effect, fix, failure=is_failure)
