"""Makes a loss's counts and statistics cover a process group.

`DistributedDataParallel` averages the processes' gradients. So each weights its own mean by its share of the
group's rows, times the number of processes. Which collectives run never depends on the values in a batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.compiler import is_compiling
from torchrl.objectives import LossModule

from .._private import REDUCE
from .._tensors import keep
from ..errors import warn

_is_alone = ContextVar("is_alone", default=False)


class Group:
    """A process group. A copy of a loss shares it, and a pickle cannot hold it."""

    def __init__(self, processes: "dist.ProcessGroup") -> None:
        if not isinstance(processes, dist.ProcessGroup):
            raise TypeError(
                f"process_group must be a ProcessGroup that this process is in, but is {processes!r}. "
                "For all processes, pass torch.distributed.group.WORLD."
            )
        self.processes, self.size = processes, processes.size()

    def __deepcopy__(self, memo: object) -> "Group":
        return self

    def __reduce__(self) -> tuple[object, tuple[()]]:
        return _left_behind, ()

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the processes, in float64."""
        return _Total.apply(tensor.double(), self.processes)

    def joined(self, rows: Tensor) -> Tensor:
        """The `rows [any, ...]` of all processes, one after the other."""
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, rows.cpu().clone(), self.processes)
        return torch.cat(parts).to(rows.device)

    def mean(self, own: Tensor, count: Tensor) -> Tensor:
        """The group's mean, from this process's `own` over `count` rows. Its gradient takes a collective too.

        A user may go on to compute with it, so a weighted part would not do.
        """
        both = torch.stack([keep(count > 0, own).double() * count, count.double()])
        terms, rows = self.total(both).unbind()
        return (terms / rows.detach().clamp_min(1)).to(own.dtype)

    def weighted(self, mean: Tensor, count: Tensor, total: Tensor | None = None) -> Tensor:
        """This process's loss, from its `mean` over `count` of the group's `total` rows."""
        total = self.total(count) if total is None else total
        return keep(count > 0, mean) * keep(total > 0, self.size * count / total).to(mean.dtype)


def _left_behind() -> None:
    """Pickles name this function."""
    warn(
        "This was saved with a process group, which a pickle cannot hold, so it now covers one process. "
        "To train on several, call wrap with process_group again."
    )


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, processes: "dist.ProcessGroup") -> Tensor:
        ctx.processes, total = processes, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=processes)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(grad, ctx.processes), None


def group_of(module: nn.Module) -> Group | None:
    group = vars(module).get("_shapes_group")
    return None if group is None or (not is_compiling() and _is_alone.get()) else group


@contextmanager
def alone() -> Iterator[None]:
    """Run losses with no collective, as the other processes may not be running them."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


class Tally(Group):
    """The group during one call of a loss. Its `counts` of rows travel with its first sum."""

    def __init__(self, group: Group, counts: Tensor) -> None:
        self.processes, self.size, self.counts = group.processes, group.size, counts.double()
        self.totals: Tensor | None = None

    def total(self, tensor: Tensor) -> Tensor:
        if self.totals is not None:
            return super().total(tensor)
        both = super().total(torch.cat([self.counts, tensor.double().flatten()]))
        self.totals = both[: len(self.counts)].detach()
        return both[len(self.counts) :].reshape(tensor.shape)

    def share(self, loss: Tensor, reduction: str, which: int) -> Tensor:
        """This process's part of a `loss` that it reduced over `counts[which]` rows."""
        if reduction != "mean":
            return loss * self.size if reduction == "sum" else loss
        if self.totals is None:
            self.totals = super().total(self.counts)
        return self.weighted(loss, self.counts[which], self.totals[which])


def reduce_loss(
    self: LossModule, loss: Tensor, tensordict: TensorDictBase | None = None, **options: Any
) -> Tensor:
    """In place of TorchRL's method that reduces a loss's terms, under masks and weights."""
    theirs, group = getattr(LossModule, REDUCE), group_of(self)
    out = theirs(self, loss, tensordict, **options)
    if group is None or (reduction := options.get("reduction") or self.reduction) == "none":
        return out
    if reduction == "sum":
        return out * group.size
    ones = torch.ones_like(loss, dtype=torch.float64)
    return group.weighted(out, theirs(self, ones, tensordict, **options | {"reduction": "sum"}).detach())
