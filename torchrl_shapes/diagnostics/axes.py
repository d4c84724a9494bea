"""Stray and missing axes. Their effect is found by running plain TorchRL on them, one at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from tensordict import NestedKey, TensorDictBase

from ..errors import ShapeError
from ..objectives.heads import join, label
from ..objectives.layout import conform
from ..shapes import Shape, solid
from .report import Finding
from .sandbox import attempt, describe, harm
from .subject import Subject, refusal


class Seen(NamedTuple):
    key: NestedKey
    found: Shape
    agents: Shape
    event: Shape
    stored: bool  # else a network wrote it


def seen(subject: Subject) -> list[Seen]:
    """Every tensor whose shape the loss depends on."""
    if subject.call is None:
        return []
    layout, met = subject.layout, subject.call.met
    rows = [
        Seen(x.key, tuple(x.tensor.shape), x.agents, x.event, True)
        for x in layout.entries
        if x.role != "mask"
    ]
    masks = [head.mask for head in layout.heads if subject.stored_mask(head) is not None]
    rows += [Seen(key, layout.batch + x[0], x[1], x[2], key in masks) for key, x in met.items()]
    return list({row[:2]: row for row in rows}.values())


def table(subject: Subject) -> Iterator[tuple[str, Shape, Shape]]:
    for row in seen(subject):
        yield label(row.key), row.found, subject.layout.batch + row.agents + row.event


def _mended(subject: Subject, rows: list[Seen], skip: Seen | None = None) -> TensorDictBase:
    batch = subject.batch.copy()
    for row in rows:
        for key in (row.key, join("next", row.key)) if row.stored and row is not skip else ():
            if key in batch and batch[key].shape == row.found:
                batch[key] = conform(key, batch[key], subject.layout.batch, row.agents, row.event)
    return batch


def findings(subject: Subject, has_faults: bool) -> Iterator[Finding]:
    """`has_faults`: other findings already explain why the loss might not run."""
    yield from subject.refusals
    batch = subject.layout.batch if subject.call else ()
    rows = [row for row in seen(subject) if row.found != batch + row.agents + row.event]
    rows = [row for row in rows if all(label(row.key) != finding.entry for finding in subject.refusals)]
    right = None if subject.wrapped is None else attempt(subject.wrapped, subject.batch)
    if isinstance(right, Exception):
        if not has_faults and not subject.refusals:
            yield refusal(right) if isinstance(right, ShapeError) else cannot_run(right)
        right = None
    whole = None if right is None else harm(attempt(subject.plain, subject.batch), right)
    base = whole if right is None or not rows else harm(attempt(subject.plain, _mended(subject, rows)), right)

    for row in rows:
        expected, alone = batch + row.agents + row.event, base
        is_shared = solid(row.found) != solid(expected)
        is_scalar_action = (
            row.key in subject.layout.actions and row.event == (1,) and row.found == expected[:-1]
        )
        if right is not None and row.stored and base is None:
            alone = harm(attempt(subject.plain, _mended(subject, rows, row)), right)
        if (is_shared and not (alone and whole)) or (is_scalar_action and not whole):
            continue
        if right is not None and not whole:
            effect = "It does no harm in plain TorchRL with this loss."
        elif right is None or (row.stored and base is not None):
            effect = "Plain TorchRL may raise, or broadcast it against other entries without an error."
        else:
            effect = f"Plain TorchRL {alone}." if alone else "Alone, it does no harm in plain TorchRL."
        what = "a missing axis" if len(row.found) < len(expected) else "a stray axis"
        what = "one for the whole team" if is_shared else what
        source = "the environment's spec or the code that writes it" if row.stored else "the network"
        fix = f"Give it the shape {list(expected)} in {source}"
        yield Finding(
            "shape",
            label(row.key),
            f"{list(row.found)} where {list(expected)} is expected: {what}.",
            f"The wrapped loss repairs it. {effect}" if subject.is_wrapped else effect,
            f"{fix}." if subject.is_wrapped else f"{fix}, or use wrap(loss).",
            failure=not subject.is_wrapped and (right is None or bool(whole)),
        )
    # A composite's KL is estimated from samples, which the two versions draw differently.
    is_noisy = subject.call is not None and subject.layout.composite and hasattr(subject.plain, "dtarg")
    if whole and base and not subject.is_wrapped and not is_noisy and all(row.stored for row in rows):
        yield Finding(
            "loss",
            type(subject.plain).__name__,
            f"Even with every entry in its expected shape, plain TorchRL {base}.",
            "Training differs from that of the wrapped loss. Usual causes are masked SAC, a plain Normal, "
            "padding in the advantage's statistics, and advantages that run across fragments.",
            "Use wrap(loss).",
        )


def cannot_run(error: Exception) -> Finding:
    return Finding(
        "loss", "loss", describe(error), "The loss cannot run on this batch.", "Call it for the traceback."
    )
