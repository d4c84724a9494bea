"""Moves a batch into time order for an estimator, and its results back."""

from typing import TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..timeline import find_timeline
from . import excluded

_Data = TypeVar("_Data", Tensor, TensorDictBase)


class Steps:
    """The steps of a batch with time last. If that takes more than moving an axis, they are one flat row.

    Attributes:
        last: bool, in the new layout: the step ends a fragment. None if order does not matter.
        order: the flat index of each step, or None if only an axis moves.
    """

    def __init__(
        self, data: TensorDictBase, time_dim: int | None, done: Tensor | None, ordered: bool
    ) -> None:
        self.batch = tuple(data.batch_size)
        self.axis = data.ndim - 1
        self.order: Tensor | None = None
        self.last: Tensor | None = None
        if ordered:
            timeline = find_timeline(data, time_dim, done)
            if timeline.time_dim is None:
                self.order, self.last = timeline.order, timeline.last
            else:
                self.axis = timeline.time_dim
                self.last = timeline.last.reshape([self.batch[axis] for axis in self._axes()])
        elif (mask := data.get(excluded.PADDING, None)) is not None:
            self.order = excluded.any_agent(mask.bool(), self.batch).flatten().nonzero()[:, 0]

    def _axes(self) -> list[int]:
        return [axis for axis in range(len(self.batch)) if axis != self.axis] + [self.axis]

    def arrange(self, data: _Data) -> _Data:
        """From `[*batch, ...]` to time order."""
        if self.order is not None:
            return data.reshape(torch.Size(self.batch).numel(), *data.shape[len(self.batch) :])[self.order]
        return data if self.axis == len(self.batch) - 1 else data.permute(*self._axes(), *self._others(data))

    def restore(self, data: _Data) -> _Data:
        """From time order to `[*batch, ...]`, with zeros for padding."""
        if self.order is None:
            back = [self._axes().index(axis) for axis in range(len(self.batch))] if self.batch else []
            return data if self.axis == len(self.batch) - 1 else data.permute(*back, *self._others(data))
        place = self.order.new_full((torch.Size(self.batch).numel(),), -1)
        place[self.order] = torch.arange(len(self.order), device=place.device)
        data, real = data[place].reshape((*self.batch, *data.shape[1:])), (place >= 0).reshape(self.batch)
        return (
            excluded.keep(real, data)
            if isinstance(data, Tensor)
            else data.apply(lambda x: excluded.keep(real, x))
        )

    def _others(self, data: _Data) -> range:
        return range(len(self.batch), data.ndim)

    def first(self) -> Tensor:
        """Flat bool: the step starts a fragment."""
        assert self.last is not None
        return self.last.flatten().roll(1)

    def grid(self) -> tuple[Tensor, Tensor] | None:
        """Each flat step's fragment and place in it, unless such a table would be mostly empty."""
        first = self.first()
        fragment = first.cumsum(0) - 1
        place = torch.arange(len(first), device=first.device) - first.nonzero()[fragment, 0]
        return (fragment, place) if (fragment[-1] + 1) * (place.max() + 1) <= 16 * len(first) else None
