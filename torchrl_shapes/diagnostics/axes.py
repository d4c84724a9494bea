"""Stray and missing axes. Their effect is found by running plain TorchRL on them, one at a time."""

from collections.abc import Iterator

from tensordict import TensorDictBase
from torchrl.objectives import KLPENPPOLoss

from .._tensors import join, label
from ..errors import ShapeError
from ..shapes import squeezed
from .inspection import Shaped
from .report import Finding
from .results import cannot_run
from .sandbox import attempt, harm
from .subject import Subject, refusal


def _mended(subject: Subject, rows: list[Shaped], skip: Shaped | None = None) -> TensorDictBase:
    batch = subject.batch.copy()
    for row in rows:
        for key in (row.entry.key, join("next", row.entry.key)) if row.is_stored and row is not skip else ():
            if key in batch and batch[key].shape == row.found:
                batch[key] = row.conformed(batch[key])
    return batch


def findings(subject: Subject, has_faults: bool) -> Iterator[Finding]:
    """`has_faults`: other findings already explain why the loss might not run."""
    refusals = [refusal(error) for error in subject.probe.refusals]
    yield from refusals
    rows = [row for row in subject.probe.shapes() if row.found != row.expected]
    rows = [row for row in rows if all(label(row.entry.key) != finding.entry for finding in refusals)]
    rows = [row for row in rows if not (row.entry.role == "action" and subject.is_as_declared)]
    right = None if subject.wrapped is None else attempt(subject.wrapped, subject.batch)
    if isinstance(right, Exception):
        if not has_faults and not refusals:
            yield refusal(right) if isinstance(right, ShapeError) else cannot_run(right)
        right = None
    whole = None if right is None else harm(attempt(subject.plain, subject.batch), right)
    base = whole if right is None or not rows else harm(attempt(subject.plain, _mended(subject, rows)), right)

    for row in rows:
        entry, expected, alone = row.entry, row.expected, base
        is_shared = squeezed(row.found) != squeezed(expected)
        is_scalar_action = entry.role == "action" and entry.event == (1,) and row.found == expected[:-1]
        if right is not None and row.is_stored and base is None:
            alone = harm(attempt(subject.plain, _mended(subject, rows, row)), right)
        if (is_shared and not (alone and whole)) or (is_scalar_action and not whole):
            continue
        if right is not None and not whole:
            effect = "It does no harm in plain TorchRL with this loss."
        elif right is None or (row.is_stored and base is not None):
            effect = "Plain TorchRL may raise, or broadcast it against other entries without an error."
        else:
            effect = f"Plain TorchRL {alone}." if alone else "Alone, it does no harm in plain TorchRL."
        what = "a missing axis" if len(row.found) < len(expected) else "a stray axis"
        what = "one for the whole team" if is_shared else what
        source = "the environment's spec or the code that writes it" if row.is_stored else "the network"
        fix = f"Give it the shape {list(expected)} in {source}"
        if not row.is_stored and entry.agents and not squeezed(entry.agents) and what == "a missing axis":
            fix = f"The stored entries' size-1 axis counts as one agent. Squeeze it there, or g{fix[1:]}"
        text = f"{list(row.found)} where {list(expected)} is expected: {what}."
        effect = f"The wrapped loss repairs it. {effect}" if subject.is_wrapped else effect
        fix = f"{fix}." if subject.is_wrapped else f"{fix}, or use wrap(loss)."
        yield Finding(
            "shape",
            label(row.entry.key),
            text,
            effect,
            fix,
            failure=not subject.is_wrapped and (right is None or bool(whole)),
        )
    # A composite's KL is estimated from samples, which the two versions draw differently.
    is_noisy = subject.probe.is_composite and isinstance(subject.plain, KLPENPPOLoss)
    if whole and base and not subject.is_wrapped and not is_noisy and all(row.is_stored for row in rows):
        yield Finding(
            "loss",
            type(subject.plain).__name__,
            f"Even with every entry in its expected shape, plain TorchRL {base}.",
            "Training differs from that of the wrapped loss. Usual causes are masked SAC, a plain Normal, "
            "padding in the advantage's statistics, and advantages that run across fragments.",
            "Use wrap(loss).",
        )
