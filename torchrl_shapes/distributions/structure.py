"""Which heads of a composite depend on which, and how likely each is to be used."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from tensordict import NestedKey
from torch import Tensor

from .._tensors import join, label
from ..errors import ShapeError

When = Mapping[NestedKey, Mapping[NestedKey, Iterable[int] | int]]
Allowed = dict[NestedKey, dict[NestedKey, tuple[int, ...] | None]]


class Structure(NamedTuple):
    """A head is used if each of its parents is used, and has chosen a value that the head allows."""

    order: list[NestedKey]  # the heads, each after its parents
    allowed: Allowed  # for each head and each of its parents, those values. None allows all
    given: dict[NestedKey, NestedKey]  # for a head that has a row for each value of a parent, that parent

    def ancestors(self, name: NestedKey) -> list[NestedKey]:
        """The parents of a head, their parents and so on, each after its own."""
        found = list(self.allowed[name])
        for head in self.order[::-1]:
            found += list(self.allowed[head]) if head in found else []
        return [head for head in self.order if head in found]

    def chance_of_use(self, name: NestedKey, probs: Mapping[NestedKey, Tensor]) -> Tensor | None:
        """`[*rows]`, or `[*rows, values]` for each value of the parent that it is given. None for a root.

        `probs` are those of each parent: `[*rows, n]`, or `[*rows, values, n]` if it is given another. Each
        ancestor is summed out as soon as no later head is given it, so a long chain needs no full table.
        """
        ancestors = self.ancestors(name)
        joint: Tensor | None = None
        axes: list[NestedKey] = []  # of `joint`: the ancestors that a later one, or the head, is given
        for at, head in enumerate(ancestors):
            table = probs[head]
            for child in [*ancestors[at + 1 :], name]:
                if (values := self.allowed[child].get(head)) is not None:
                    table = table * is_among(torch.arange(table.shape[-1], device=table.device), values)
            needed = [self.given.get(child) for child in [*ancestors[at + 1 :], name]]
            table = table if head in needed else table.sum(-1, keepdim=True)
            source = self.given.get(head)
            rows = table.shape[: -1 if source is None else -2]
            earlier = [table.shape[-2] if x == source else 1 for x in axes]
            table = table.reshape(*rows, *earlier, table.shape[-1])
            joint, axes = table if joint is None else joint.unsqueeze(-1) * table, [*axes, head]
            if done := [place - len(axes) for place, x in enumerate(axes) if x not in needed]:
                joint, axes = joint.sum(done), [x for x in axes if x in needed]
        return joint


def is_among(index: Tensor, values: Sequence[int]) -> Tensor:
    """`torch.isin`, with no copy of `values` to the device."""
    found = torch.zeros_like(index, dtype=torch.bool)
    for value in values:
        found = found | (index == value)
    return found


def head_named(name: NestedKey, setting: str, names: Collection[NestedKey]) -> NestedKey:
    if not isinstance(name, str | tuple) or join(name) not in names:
        raise ShapeError(
            f"{setting} names {name!r}, but the heads are {', '.join(map(label, names))}.",
            fix="Name one head, as distribution_map does.",
            entry=setting,
        )
    return join(name)


def read_structure(
    names: list[NestedKey], when: When | None, given: Mapping[NestedKey, NestedKey] | None
) -> Structure:

    known = partial(head_named, names=names)
    tables = {known(child, "given"): known(parent, "given") for child, parent in (given or {}).items()}
    allowed: Allowed = {name: {tables[name]: None} if name in tables else {} for name in names}
    for child, conditions in (when or {}).items():
        if not isinstance(conditions, Mapping):
            raise ShapeError(
                f"when holds {conditions!r} for {child!r}.",
                fix='Give each parent with the values under which the head counts, as in {"kind": [1, 2]}.',
                entry="when",
            )
        for parent, values in conditions.items():
            listed = values if isinstance(values, Iterable) else [values]
            allowed[known(child, "when")][known(parent, "when")] = tuple(listed)

    order: list[NestedKey] = []
    while left := [name for name in names if name not in order]:
        ready = [name for name in left if not [parent for parent in allowed[name] if parent in left]]
        if not ready:
            raise ShapeError(
                f"when and given form a cycle among {', '.join(map(label, left))}.",
                fix="Let each head depend only on heads that are chosen before it.",
            )
        order.append(ready[0])
    return Structure(order, allowed, tables)
