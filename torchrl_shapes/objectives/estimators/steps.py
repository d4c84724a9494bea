"""Moves a batch into time order for an estimator, and its results back."""

from math import prod
from typing import TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ...excluded import keep
from ...nested import stacked
from ...shapes import Shape
from ...time.timeline import Timeline
from ...transfers import to_device

_Data = TypeVar("_Data", Tensor, TensorDictBase)


class Steps:
    """A layout of a batch's steps that has time last.

    Args:
        axis: the batch axis that moves last.
        index: in place of that, the flat index of the step in each place of the layout, or -1 for none.
    """

    def __init__(self, batch: Shape, axis: int, index: Tensor | None = None) -> None:
        self.batch, self.axis, self.index = batch, axis, index

    @staticmethod
    def in_order(batch: Shape, timeline: Timeline) -> "Steps":
        """The caller's rows if time is one of their axes, and else one flat row."""
        return Steps(batch, timeline.axis, timeline.order if timeline.time_dim is None else None)

    @staticmethod
    def packed(batch: Shape, timeline: Timeline) -> "Steps":
        """Whole fragments in short rows, since a recursion takes one turn for each place in a row."""
        step, first = torch.arange(len(timeline.order), device="cpu"), timeline.last.roll(1)
        start = torch.where(first, step, 0).cummax(0).values
        # Fragments that start within the same stretch, as long as the longest one, share a row.
        row = start // (int((step - start).max()) + 1)
        column = step - torch.searchsorted(row, row)
        index = step.new_full((int(row[-1]) + 1, int(column.max()) + 1), -1)
        return Steps(batch, timeline.axis, index.index_put_((row, column), timeline.order))

    def arrange(self, data: _Data) -> _Data:
        """From `[*batch, ...]` to this layout. A place that has no step repeats another."""
        if self.index is not None:
            return _take(
                data.reshape(prod(self.batch), *data.shape[len(self.batch) :]), self.index.clamp(min=0)
            )
        return self._permute(data, self._axes())

    def restore(self, data: _Data) -> _Data:
        """From this layout to `[*batch, ...]`, with zeros for the steps that it lacks."""
        if self.index is None:
            return self._permute(data, [self._axes().index(axis) for axis in range(len(self.batch))])
        index = self.index.flatten()
        slots = (index >= 0).nonzero()[:, 0]
        place = index.new_full((prod(self.batch),), -1).index_put_((index[slots],), slots)
        rest: Shape = tuple(data.shape)[self.index.ndim :]
        data = _take(data.reshape(len(index), *rest), place).reshape((*self.batch, *rest))
        found = (place >= 0).reshape(self.batch)
        if isinstance(data, Tensor):
            return keep(to_device(found, data.device), data)
        return data.apply(lambda x: keep(to_device(found, x.device), x))

    def real(self, valid: Tensor | None) -> Tensor | None:
        """Which places hold a step that is True in `valid [*batch]`. None if all do."""
        if self.index is not None:
            return None if (self.index >= 0).all() else self.index >= 0
        return None if valid is None else self.arrange(valid)

    def _axes(self) -> list[int]:
        return [axis for axis in range(len(self.batch)) if axis != self.axis] + [self.axis]

    def _permute(self, data: _Data, axes: list[int]) -> _Data:
        return data if self.axis == len(self.batch) - 1 else data.permute(*axes, *range(len(axes), data.ndim))


def _take(data: _Data, index: Tensor) -> _Data:
    """`data[index]`. An index on the CPU would make the host wait once for each entry on another device."""
    devices = {data.device} if isinstance(data, Tensor) else {x.device for _, x in stacked(data)}
    return data[to_device(index, devices.pop()) if len(devices) == 1 else index]
