"""One head of a `MaskedComposite`: its arguments, and the distribution that they give."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torchrl.modules
from tensordict import NestedKey
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, OneHotCategorical

from .. import values
from .._private import is_users
from .._tensors import label
from ..errors import ShapeError
from ..shapes import Shape, squeezed
from .base import MaskedDistribution
from .categorical import MaskedCategorical
from .one_hot import MaskedOneHotCategorical
from .structure import is_among

# They take the same arguments, and ours follow the shape contract.
OURS = {
    torchrl.modules.MaskedCategorical: MaskedCategorical,
    torchrl.modules.MaskedOneHotCategorical: MaskedOneHotCategorical,
}
ONE_HOT = (OneHotCategorical, torchrl.modules.OneHotCategorical, torchrl.modules.MaskedOneHotCategorical)


class Part(NamedTuple):
    """`tables` are the `arguments` with a row for each value of a parent, on the axis after `rows`."""

    name: NestedKey
    cls: Callable[..., Distribution]
    arguments: dict[str, Any]
    options: Mapping[str, Any]
    rows: Shape = ()
    tables: tuple[str, ...] = ()

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, Tensor)}

    def own_axes(self, argument: str) -> int:
        """How many last axes of an argument describe one choice."""
        if argument == "temperature":
            return 0
        declared = getattr(self.cls, "arg_constraints", None)
        constraint = declared.get(argument) if isinstance(declared, dict) else None
        return max(1, 0 if constraint is None else constraint.event_dim, self.options.get("event_dims") or 0)

    def spare_axes(self, ndim: int) -> int:
        """How many size-1 axes all its arguments have after the first `ndim`, and before their own."""
        tensors = self.tensors().items()
        between = [tuple(x.shape[ndim : max(x.ndim - self.own_axes(name), 0)]) for name, x in tensors]
        counts = [min([at for at, size in enumerate((*axes, 0)) if size != 1]) for axes in between]
        return min(counts or [0])

    def tidied(self, batch: Shape) -> "Part":
        """With a mask of its own, and for a library's class with no stray axis that could broadcast."""
        tensors = self.tensors()
        has_vectors = any([x.ndim > len(batch) for x in tensors.values()])
        for name, x in {} if is_users(self.cls) else list(tensors.items()):
            cut = max(x.ndim - self.own_axes(name), len(batch))
            own = tuple(x.shape[cut:]) or (1,) * min(self.own_axes(name), has_vectors)
            if (shape := batch + squeezed(x.shape[len(batch) : cut]) + own) != x.shape:
                tensors[name] = x.reshape(shape)
        if "mask" in tensors:
            tensors["mask"] = tensors["mask"].clone()
        return self._replace(arguments=self.arguments | tensors)

    def given(self, parent: NestedKey, count: int, allowed: Sequence[int] | None) -> "Part":
        """With the arguments found that have a row for each of the parent's `count` values.

        A row that is not `allowed` may hold anything, so an allowed one takes its place.
        """
        axis, shapes = len(self.rows), {name: x.shape for name, x in self.tensors().items()}
        tables = [name for name, shape in shapes.items() if len(shape) > axis + self.own_axes(name)]
        misfits = [name for name in tables if shapes[name][: axis + 1] != (*self.rows, count)]
        if misfits or (not tables and count > 1):
            found = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            raise ShapeError(
                f"{label(self.name)} is given {label(parent)}, which has {count} values, but its "
                f"arguments are {found}.",
                fix=f"Give one or more of them the shape [{', '.join(map(str, (*self.rows, count)))}, n], "
                "and the others no such axis.",
                entry=label(self.name),
            )
        filled = {}
        for name in tables if allowed and len(set(allowed)) < count else ():
            if (table := self.arguments[name]).is_floating_point() and name != "mask" and allowed:
                is_used = is_among(torch.arange(count, device=table.device), allowed)
                is_used = is_used.reshape(count, *[1] * (table.ndim - axis - 1))
                filled[name] = torch.where(is_used, table, table.detach().narrow(axis, allowed[0], 1))
        return self._replace(arguments=self.arguments | filled, tables=tuple(tables))

    def require_no_table(self) -> None:
        """A table of masks would otherwise pass for several cells that share their logits."""
        mask, scores = self.arguments.get("mask"), self.arguments.get("logits", self.arguments.get("probs"))
        if not is_users(self.cls) and mask is not None and scores is not None and mask.ndim > scores.ndim:
            raise ShapeError(
                f"The mask {list(mask.shape)} of {label(self.name)} leaves an axis that its logits "
                f"{list(scores.shape)} lack.",
                fix="If it has a row for each value of another head, name that head in given. Otherwise "
                "expand the logits.",
                entry=label(self.name),
            )

    def build(self, changed: Mapping[str, Tensor] | None = None) -> Distribution:
        return OURS.get(self.cls, self.cls)(**{**self.options, **self.arguments, **(changed or {})})

    def under(self, index: Tensor) -> Distribution:
        """The distribution where the parent chose `index [*rows]`."""
        axis, picked = len(self.rows), {}
        for name in self.tables:
            table = self.arguments[name]
            at = index.clamp(0, table.shape[axis] - 1)  # the parent refuses an index out of range
            at = at.reshape(*self.rows, *[1] * (table.ndim - axis))
            at = at.expand(*self.rows, 1, *table.shape[axis + 1 :])
            picked[name] = table.gather(axis, at).squeeze(axis)
        return self.build(picked)

    def under_each(self, count: int) -> Distribution:
        """The distributions `[*rows, count]`, one for each value of the parent."""
        axis, shared = len(self.rows), {}
        for name, x in self.tensors().items():
            if name not in self.tables:
                shared[name] = x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:])
        return self.build(shared)


def choices(dist: Distribution) -> int | None:
    """The number of values of a distribution that picks one. None for any other."""
    if isinstance(dist, MaskedCategorical):
        return dist.num_samples
    return dist.param_shape[-1] if isinstance(dist, Categorical | OneHotCategorical) else None


def action_shape(dist: Distribution) -> Shape:
    """TorchRL's one-hot classes leave their last axis out of `event_shape`."""
    inner = without_sums(dist)
    has_axis = isinstance(inner, ONE_HOT) and not inner.event_shape
    return (*dist.batch_shape, *dist.event_shape, *[choices(inner) or 0] * has_axis)


def probs_of(dist: Any) -> Tensor:
    return dist._dense().softmax() if isinstance(dist, MaskedDistribution) else dist.probs


def index_of(dist: Distribution, action: Tensor) -> Tensor:
    return action.float().argmax(-1) if isinstance(dist, ONE_HOT) else values.read_index(action)


def without_sums(dist: Any) -> Distribution:
    while isinstance(dist, Independent):
        dist = dist.base_dist
    return dist


def deterministic(dist: Distribution) -> Tensor:
    """What TensorDict plays when it does not explore."""
    if (found := getattr(without_sums(dist), "deterministic_sample", None)) is not None:
        return found
    return dist.mode if getattr(dist.support, "is_discrete", False) else dist.mean


def possible(dist: Distribution) -> Tensor:
    """An action with a finite log-prob, to score in place of one that does not count."""
    with suppress(NotImplementedError):  # a user's class may have no mean or mode
        return deterministic(dist).detach()
    return dist.sample()


def is_unbounded(dist: Distribution) -> bool:
    return isinstance(without_sums(dist), torch.distributions.Normal | torch.distributions.MultivariateNormal)


def entropy_of(dist: Distribution, samples: int) -> Tensor:
    """Exact, or where there is no formula an estimate whose gradient is unbiased too."""
    with suppress(NotImplementedError):
        return dist.entropy()
    return -_expected(dist, lambda _, log_prob: log_prob, samples)


def divergence_of(p: Distribution, q: Distribution) -> Tensor:
    """Exact, or where there is no formula an estimate from one sample."""
    with suppress(NotImplementedError):
        return torch.distributions.kl_divergence(p, q)
    return _expected(p, lambda action, log_prob: log_prob - q.log_prob(action), 1)


def _expected(dist: Distribution, term: Callable[[Tensor, Tensor], Tensor], samples: int) -> Tensor:
    action = dist.rsample((samples,)) if dist.has_rsample else dist.sample((samples,))
    log_prob = dist.log_prob(action)
    weight = 1 if dist.has_rsample else (log_prob - log_prob.detach()).exp()
    return (weight * term(action, log_prob)).mean(0)
