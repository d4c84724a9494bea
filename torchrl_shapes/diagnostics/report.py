"""What `check` returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from textwrap import fill
from typing import NamedTuple

from ..errors import ShapeError
from ..shapes import Shape


@dataclass(frozen=True)
class Finding:
    """One fault, or one thing worth knowing if `failure` is False.

    Attributes:
        kind: "shape", "action", "mask", "non-finite", "log-prob", "spec", "broadcast", "n-step" or
            "loss".
        entry: the key in the batch; for a broadcast, the file and line.
        found: what was found.
        effect: what it does to training.
        fix: how to mend it at its source.

    Example:
        >>> import torch
        >>> from torchrl_shapes import check
        >>> (finding,) = check({"reward": torch.tensor([0.0, torch.nan])}).findings
        >>> finding.kind, finding.entry, finding.found
        ('non-finite', 'reward', 'NaN or infinity in 1 of 2 rows (first: [1]).')
    """

    kind: str
    entry: str
    found: str
    effect: str
    fix: str
    failure: bool = True


class Unexamined(NamedTuple):
    """Something that `check` could not look at, as a sentence."""

    text: str


Findings = Iterator[Finding | Unexamined]


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found, and what it could not look at.

    Attributes:
        findings: the faults and notes.
        shapes: for each entry that was looked at, its name, its shape and the one expected.
        unexamined: one sentence for each thing that `ok` says nothing about.

    Example:
        >>> import torch
        >>> from torchrl_shapes import check
        >>> report = check({"reward": torch.zeros(4)})
        >>> report.ok, report.findings
        (True, ())
        >>> report.raise_if_failed()
    """

    findings: tuple[Finding, ...]
    shapes: tuple[tuple[str, Shape, Shape], ...]
    unexamined: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not any(finding.failure for finding in self.findings)

    def raise_if_failed(self) -> None:
        """Raise `ShapeError`, with this report as its message, unless it is `ok`."""
        if not self.ok:
            raise ShapeError(str(self))

    def _title(self) -> str:
        count = sum(finding.failure for finding in self.findings)
        return f"check: {count} fault{'s' * (count > 1)}" if count else "check: ok"

    def _table(self) -> list[tuple[str, ...]]:
        rows = [(name, str(list(found)), str(list(expected))) for name, found, expected in self.shapes]
        return [("entry", "found", "expected"), *rows] if rows else []

    def _sections(self) -> Iterator[tuple[str, list[tuple[str, str]]]]:
        for x in self.findings:
            title = f"{'FAULT' if x.failure else 'note'} ({x.kind}): {x.entry}"
            yield title, [("Found", x.found), ("Effect", x.effect), ("Fix", x.fix)]

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        blocks = [self._title(), "\n".join(rows)]
        for title, lines in self._sections():
            blocks.append("\n".join([title, *(_indented(f"  {name + ':':8}", text) for name, text in lines)]))
        if self.unexamined:
            blocks.append("\n".join(["Not examined:", *(_indented("  - ", x) for x in self.unexamined)]))
        return "\n\n".join(filter(None, blocks))

    def _repr_html_(self) -> str:
        rows = "".join(
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for at, row in enumerate(self._table())
            for tag in ["td" if at else "th"]
        )
        sections = "".join(
            f"<p><b>{escape(title)}</b></p><ul>"
            + "".join(f"<li><i>{name}:</i> {escape(text)}</li>" for name, text in lines)
            + "</ul>"
            for title, lines in self._sections()
        )
        if self.unexamined:
            gaps = "".join(f"<li>{escape(text)}</li>" for text in self.unexamined)
            sections += f"<p><b>Not examined</b></p><ul>{gaps}</ul>"
        return f"<div><p><b>{self._title()}</b></p><table>{rows}</table>{sections}</div>"


def _indented(first: str, text: str) -> str:
    return fill(text, 100, initial_indent=first, subsequent_indent=" " * len(first))
