"""Runs a distribution or a factory that a user wrote.

We cannot know which shapes such code expects, so it gets its inputs as they were stored. Only if they do
not fit the batch like that does it get them aligned. What comes out is always aligned.

They fit if there is one log-prob for each row. The trial has batch sizes that occur nowhere else, so that no
wrong broadcast can fit by chance, and it stops before an outer product is computed. The plan keeps
its result.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from math import prod
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Categorical, Distribution, OneHotCategorical
from torch.overrides import TorchFunctionMode

from ..._private import is_users
from ..._tensors import keep, label
from ...distributions.base import MaskedDistribution
from ...errors import ShapeError
from ...shapes import Shape, squeezed
from ...values import excusing
from ..batch.align import Batch, zero_excluded
from ..batch.padding import with_valid_row
from .parameters import Keys, aligned_parameters, stored_parameters, without_stray_axes

Arguments = dict[str, Any]
Build = Callable[[Arguments], Distribution]
Ways = Sequence[Callable[[], Arguments]]
ONE_CHOICE: Any = (MaskedDistribution, Categorical, OneHotCategorical)


class Expected(NamedTuple):
    """What a distribution must fit."""

    size: Shape
    agents: Shape
    event: Shape
    stored: Shape  # the action's shape after the batch dims, as the user stored it
    action: Tensor  # one that it can score, `[*size, *agents, *event]`
    is_exact: bool  # the loss reads more than log-probs and entropies, so no size-1 axis may be left over

    @property
    def rows(self) -> Shape:
        return self.size + self.agents


class _RowsStayApart(TorchFunctionMode):
    """Raises before a broadcast repeats an axis of one of `sizes`, which could take all the memory."""

    def __init__(self, sizes: Shape) -> None:
        super().__init__()
        self.sizes = [n for n in sizes if n > 1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shapes = [x.shape for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
        with suppress(RuntimeError):  # these do not broadcast
            joint = torch.broadcast_shapes(*shapes)
            if any(joint.count(n) > max([1, *(x.count(n) for x in shapes)]) for n in self.sizes):
                operands = " and ".join(str(list(x)) for x in shapes)
                raise ShapeError(f"{operands} broadcast into {list(joint)}, which pairs each row with all.")
        return func(*args, **(kwargs or {}))


def scores_itself(dist: Distribution) -> bool:
    """Whether a user wrote the log-prob or entropy of `dist`, or of the distribution that it is made from."""
    if not isinstance(dist, Distribution) or is_users(type(dist).log_prob) or is_users(type(dist).entropy):
        return True
    return "base_dist" in vars(dist) and scores_itself(vars(dist)["base_dist"])


def arguments(
    batch: Batch, data: TensorDictBase, keys: Keys, key: NestedKey, cls: Any, build: Build
) -> tuple[Arguments, Shape]:
    """The arguments for code that we do not know, and the shape after the batch dims of its action."""
    size = tuple(data.batch_size)
    stored, expected = stored_parameters(batch, data, keys), expected_of(batch, key, size)

    def aligned(noting: Batch, mask_as_bool: bool) -> Arguments:
        filled = data.copy().update({keys[name]: x for name, x in stored.items() if isinstance(x, Tensor)})
        noting = replace(noting, critic_rows=None, policy_rows=None)  # the excluded rows are harmless by now
        return aligned_parameters(noting, filled, keys, key, cls, mask_as_bool)

    # From the least change to the most.
    ways: list[Callable[[Batch], Arguments]] = [
        lambda _: stored,
        lambda noting: aligned(noting, mask_as_bool=False),
        lambda noting: aligned(noting, mask_as_bool=True),
        lambda _: without_stray_axes(stored, size, expected.agents),
    ]
    scratch, refusal = replace(batch, met={}, flags=[]), None
    try:
        is_aligned = _layouts(stored) == _layouts(ways[1](scratch)) == _layouts(ways[3](scratch))
    except ShapeError as error:
        is_aligned, refusal = False, error
    is_aligned = is_aligned and getattr(stored.get("mask"), "dtype", torch.bool) == torch.bool
    if (is_aligned and expected.stored == expected.agents + expected.event) or 0 in size:
        return stored, expected.stored
    try:
        trials = [partial(way, scratch) for way in ways]
        at, takes = _fitting_inputs(batch.plan.trials, key, build, trials, expected)
    except Exception as error:
        name = getattr(cls, "__name__", "distribution")
        shapes = {label(keys[x]): shape for x, shape in _layouts(stored).items()}
        raise refusal or _fits_in_no_way(name, shapes, expected, error) from error
    return ways[at](batch), takes


def _layouts(params: Arguments) -> dict[str, Shape]:
    return {name: tuple(x.shape) for name, x in params.items() if isinstance(x, Tensor)}


def expected_of(batch: Batch, key: NestedKey, size: Shape) -> Expected:
    entry, whole = batch.plan.action(key), batch.whole or batch
    action, rest = whole.entries[key], entry.agents + entry.event
    if (kept := whole.policy_rows) is not None:
        # Zeros may be no action, as in a slate.
        zeros = zero_excluded(whole.plan, entry, action, kept)
        action = torch.where(kept.any(), with_valid_row(action, kept), zeros)
    if action.shape != size + rest:  # a user's method picked rows, and any action will do
        action = action.reshape(-1, *entry.event)[0].expand(size + rest)
    stored = entry.stored if prod(entry.stored) == prod(rest) else rest
    is_exact = batch.for_user or batch.plan.finite_logits
    return Expected(size, entry.agents, entry.event, stored, action, is_exact)


@torch.compiler.disable
def _fitting_inputs(
    known: dict[Any, Any] | None, name: object, build: Build, ways: Ways, expected: Expected
) -> tuple[int, Shape]:
    """The first of `ways` with which `build` fits, and the shape after the batch dims to give its action.

    That takes a trial, whose result is kept in `known` under `name` for later batches of this layout.
    If none fits, the first way's error is raised.
    """
    given = [x for x in ways[0]().values() if isinstance(x, Tensor)]
    rests = [(x.shape[len(expected.size) :], x.dtype) for x in given]
    key = name, expected.agents, expected.stored, expected.is_exact, len(expected.size), *rests
    known = {} if known is None else known
    if key not in known:
        taken = {1, *expected.agents, *expected.event, *(n for rest, _ in rests for n in rest)}
        with torch.no_grad(), torch.random.fork_rng([]):
            known[key] = _first_fit(build, ways, expected, _distinct(expected.size, taken))
    return known[key]


def _distinct(size: Shape, taken: set[int]) -> Shape:
    """With as many rows as agents or actions, a wrong broadcast has the right shape. So a trial has more."""
    found: Shape = ()
    for least in size:
        found += (next(n for n in count(least) if n not in taken and n not in found),)
    return found


def _first_fit(build: Build, ways: Ways, expected: Expected, size: Shape) -> tuple[int, Shape]:
    def resized(x: Any) -> Any:
        for axis, (old, new) in enumerate(zip(expected.size, size, strict=True)):
            if isinstance(x, Tensor) and old != new:
                x = x.index_select(axis, torch.arange(new, device=x.device) % old)
        return x

    trial, errors = expected._replace(size=size, action=resized(expected.action)), []
    for at, way in enumerate(ways):
        for takes in dict.fromkeys([expected.stored, expected.agents + expected.event]):
            try:
                arguments = {name: resized(x) for name, x in way().items()}
                with _RowsStayApart(size):
                    dist = build(arguments)
                _try_scoring(dist, trial, takes)
                return at, takes
            except Exception as error:  # whatever a user's code raises on shapes that it was not written for
                errors.append(error)
    raise errors[0]


def action_shape(batch: Batch, dist: Distribution, expected: Expected) -> Shape:
    """The shape after the batch dims to give the action, for a distribution that the actor has built."""
    aligned = expected.agents + expected.event
    if expected.stored != aligned and not is_compiling():
        with suppress(Exception), torch.no_grad():
            _try_scoring(dist, expected, expected.stored)
            return expected.stored
    return aligned


def _try_scoring(dist: Distribution, expected: Expected, takes: Shape) -> None:
    with _RowsStayApart(expected.size):
        log_prob = dist.log_prob(expected.action.reshape(expected.size + takes))
    _aligned(dist, "log-prob", log_prob, (), expected, sums=True)
    declared, rows = tuple(getattr(dist, "batch_shape", ())), expected.rows
    leading = declared if isinstance(dist, ONE_CHOICE) else declared[: len(rows)]
    is_ours = isinstance(dist, MaskedDistribution) and not scores_itself(dist)  # we can reshape those
    if expected.is_exact and declared and leading != rows and not is_ours:
        raise _misfit(dist, "batch shape", declared, rows)


def with_aligned_results(dist: Distribution, expected: Expected, takes: Shape, sums: bool) -> Distribution:
    """A copy of `dist` whose results are aligned. It passes an action on as `[*batch, *takes]`."""
    own = expected.size + takes

    def log_prob(value: Tensor) -> Tensor:
        # The longer shape first, since a size-1 axis could pass for a sample axis.
        aligned = expected.rows + expected.event
        for shape in (own, aligned) if len(own) > len(aligned) else (aligned, own):
            if value.ndim >= len(shape) and value.shape[value.ndim - len(shape) :] == shape:
                lead = tuple(value.shape[: value.ndim - len(shape)])
                result = dist.log_prob(value if shape == own else value.reshape(lead + own))
                return _aligned(dist, "log-prob", result, lead, expected, sums)
        return dist.log_prob(value)

    return with_methods(dist, log_prob, lambda: _aligned(dist, "entropy", dist.entropy(), (), expected, sums))


def scoring_only(valid: Tensor, dist: Distribution) -> Distribution:
    """A copy of `dist` whose results are 0 outside `valid [*S]`. Its arguments may forbid anything there."""

    def log_prob(value: Tensor) -> Tensor:
        with nullcontext() if is_compiling() else excusing(valid):
            result = dist.log_prob(value)
        return keep(valid, result) if result.shape[: valid.ndim] == valid.shape else result

    return with_methods(dist, log_prob, lambda: keep(valid, dist.entropy()))


class _StandIn:
    """For an object that only acts like a distribution, and whose attributes we may not be able to set."""

    def __init__(self, inner: object) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _StandInWithEntropy(_StandIn):
    def entropy(self) -> Tensor:
        """TorchRL asks the class whether there is a formula."""
        return self._inner.entropy()  # type: ignore[attr-defined]


def with_methods(dist: Any, log_prob: Callable[[Tensor], Tensor], entropy: Callable[[], Tensor]) -> Any:
    """A second object for `dist`, with these methods. Its class decides how entropy and KL are computed."""
    other: Any
    if isinstance(dist, Distribution):
        other = object.__new__(type(dist))
        other.__dict__.update(dist.__dict__)
    else:
        other = (_StandInWithEntropy if hasattr(type(dist), "entropy") else _StandIn)(dist)
    other.log_prob, other.entropy = log_prob, entropy
    return other


def _aligned(dist: Distribution, what: str, x: Tensor, lead: Shape, expected: Expected, sums: bool) -> Tensor:
    """`x` as `[*lead, *S]`. One number for each component of the action is summed, or else kept."""
    rows, event = lead + expected.rows, expected.event
    if squeezed(x.shape) == squeezed(rows) and (sums or x.shape != rows + event):
        return x.reshape(rows)
    if squeezed(x.shape) == squeezed(rows + event):
        return x.reshape(*rows, -1).sum(-1) if sums else x.reshape(rows + event)
    raise _misfit(dist, what, tuple(x.shape), rows)


def _misfit(dist: Distribution, what: str, found: Shape, rows: Shape) -> ShapeError:
    return ShapeError(
        f"The {what} of the policy's {type(dist).__name__} is {list(found)}, but the rows are {list(rows)}.",
        fix="Give each of its arguments those leading axes, and return one number for each row.",
    )


def _fits_in_no_way(
    name: str, shapes: Mapping[str, Shape], expected: Expected, error: Exception
) -> ShapeError:
    """`shapes` are those of the arguments, by the names of their entries."""
    stray = [key for key, shape in shapes.items() if 1 in shape[len(expected.size) : -1]]
    found = ", ".join(f"{key} {list(shape)}" for key, shape in shapes.items())
    return ShapeError(
        f"The policy's {name} does not give one log-prob for each of the rows {list(expected.rows)} from "
        f"{found} and an action {list(expected.size + expected.stored)}, with or without their size-1 axes. "
        f"A trial raised {type(error).__name__}: {error}",
        fix="Store each entry in the shape that this code was written for.",
        entry=stray[0] if stray else None,
    )
