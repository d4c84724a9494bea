"""The shape contract, as pure functions from shapes to a plan. No tensor enters this module.

A *view* is a shape with the same elements that lines up with its target axis by axis, so that
`tensor.reshape(view)` broadcasts in the one way that was meant.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from math import prod
from typing import Any, NamedTuple, TypeVar, cast

from torch.compiler import is_compiling

from ._private import is_tracing
from .errors import ShapeError

Shape = tuple[int, ...]
PACKED = " A mask with 32 actions in each int32 goes in as bitmask, not as mask."
_Function = TypeVar("_Function", bound=Callable[..., Any])


def cached(function: _Function) -> _Function:
    """Remember a function of shapes."""
    remembered = lru_cache(maxsize=4096)(function)

    @wraps(function)
    def call(*args: Any) -> Any:
        # Hashing a symbolic size would pin it, and recompile for each batch size.
        if is_compiling() or is_tracing():
            return function(*args)
        try:
            return remembered(*args)
        except TypeError:  # a symbolic size of `make_fx`
            return function(*args)

    return cast(_Function, call)


def squeezed(shape: Sequence[int]) -> Shape:
    """`shape` without its size-1 axes."""
    return tuple([size for size in shape if size != 1])


def _leftmost(small: Shape, large: Shape) -> Shape | None:
    view, used = [], 0
    for size in large:
        if used < len(small) and (small[used] == 1 or small[used] == size):
            view.append(small[used])
            used += 1
        else:
            view.append(1)
    return tuple(view) if used == len(small) else None


def _readings(small: Shape, large: Shape) -> list[Shape]:
    """The ways to share `small` over `large`: none, the only one, or the two extremes."""
    if len(small) > len(large):
        small = squeezed(small)
    # Every reading lies between these two, so there is no need to list them all.
    left, right = _leftmost(small, large), _leftmost(small[::-1], large[::-1])
    if left is None or right is None:
        return []
    return [left] if left == right[::-1] else [left, right[::-1]]


def _ambiguous(name: str, shape: Shape, against: str, views: list[Shape], event: Shape) -> ShapeError:
    lines = []
    for view in views:
        kept = [axis for axis, size in enumerate(view) if size != 1]
        calls = "".join(f".unsqueeze({axis})" for axis in range(len(view)) if axis not in kept)
        if len(kept) + len(event) != len(shape):
            calls = f".reshape({[*view, *event]})"
        axes = f"axis {kept[0]}" if len(kept) == 1 else f"axes {kept}"
        lines.append(f"One for each index of {axes}: {name}{calls}")
    return ShapeError(f"{name} {list(shape)} fits {against} in two ways.", fix="\n  ".join(lines), entry=name)


def _flatten_call(name: str, shape: Shape, other: Shape) -> str | None:
    """The fix, if the last axes of `shape` are the actions of `other` laid out as a board."""
    for count in range(2, len(shape) + 1):
        is_same_rows = squeezed(shape[:-count]) in (squeezed(other[:-1]), ())
        if other and prod(shape[-count:]) == other[-1] and is_same_rows:
            return f"Use `{name}.flatten({-count})`, if that lists the actions in the same order."
    return None


class Pairing(NamedTuple):
    """How logits `[*L, n]` meet a mask `[*M, n]`."""

    batch: Shape
    logits: Shape  # view of L
    mask: Shape  # view of M
    repaired: bool  # plain broadcasting would have given another batch
    repeat: int  # flat row r reads flat mask row `r // repeat % rows of the mask`; 0 if no such rule holds


@cached
def pair(logits: Shape, mask: Shape, logits_name: str, mask_name: str, same_width: bool) -> Pairing:
    """Pair two operands whose last axis is the class axis."""
    if not logits or not mask or logits[-1] == 0 or (same_width and logits[-1] != mask[-1]):
        raise ShapeError(
            f"{mask_name} {list(mask)} does not fit {logits_name} {list(logits)}: the last axis of both "
            "must count the actions.",
            fix=_flatten_call(logits_name, logits, mask)
            or _flatten_call(mask_name, mask, logits)
            or "Make the head as wide as the action space, and put that axis last."
            + PACKED * (bool(logits and mask) and 1 < mask[-1] == (logits[-1] + 31) // 32),
            entry=mask_name,
        )
    left, right = tuple(logits[:-1]), tuple(mask[:-1])
    if squeezed(left) == squeezed(right):
        batch = right if len(right) > len(left) else left
        repaired = any([a != b for a, b in zip(left[::-1], right[::-1], strict=False)])
        return Pairing(batch, batch, batch, repaired, 1)

    mask_is_shared = len(squeezed(right)) < len(squeezed(left))
    small, batch = (right, left) if mask_is_shared else (left, right)
    views = _readings(small, batch)
    if not views:
        raise ShapeError(
            f"{mask_name} {list(mask)} does not fit {logits_name} {list(logits)}: their rows differ.",
            fix=f"Give {mask_name} the shape {[*left, mask[-1]]}, with size 1 on any axis that it is shared "
            "along.",
            entry=mask_name,
        )
    if len(views) > 1:
        operands = [(mask_name, mask), (logits_name, logits)]
        (name, shape), (other, other_shape) = operands if mask_is_shared else operands[::-1]
        raise _ambiguous(name, shape, f"{other} {list(other_shape)}", views, shape[-1:])
    if not mask_is_shared:
        return Pairing(batch, views[0], batch, False, 1)
    kept = [axis for axis, size in enumerate(views[0]) if size != 1] or [0]
    span = slice(kept[0], kept[-1] + 1)
    regular = not squeezed(small) or views[0][span] == batch[span]
    return Pairing(batch, batch, views[0], False, prod(batch[span.stop :]) if regular else 0)


@cached
def read_action(action: Shape, batch: Shape, event: Shape) -> tuple[Shape, bool]:
    """Return the shape of `log_prob(action)`, and whether a size-1 axis was repaired to get it."""
    cut = len(action) - len(event)
    rows = tuple(action[:cut])
    if cut >= 0 and tuple(action[cut:]) == event:
        if len(rows) >= len(batch) and rows[len(rows) - len(batch) :] == batch:
            return rows, False
        if not rows or squeezed(rows) == squeezed(batch):
            return batch, bool(rows)
    raise ShapeError(
        f"action {list(action)} does not fit a distribution of batch shape {list(batch)}.",
        fix=f"Give it the shape {[*batch, *event]}, after any sample axes.",
        entry="action",
    )


@cached
def fit(name: str, shape: Shape, batch: Shape, agents: Shape, event: Shape, share: bool) -> Shape:
    """Return the view of an entry against `[*batch, *agents, *event]`.

    The entry starts with `batch`, as everything in a TensorDict does. After that, size-1 axes mean nothing.
    With `share` it may lack agent axes.
    """
    target = (*batch, *agents, *event)
    if tuple(shape[: len(batch)]) == batch:
        rest, tail = tuple(shape[len(batch) :]), squeezed(event)
        if squeezed(rest) == squeezed(agents) + tail:
            return target
        # `[agents, 1]` must not pass for one shared vector just because there are as many agents as classes.
        if share and rest[len(rest) - len(tail) :] == tail:
            own = rest[: len(rest) - len(tail)]
            views = _readings(squeezed(own), agents)
            if len(views) > 1 and len(own) >= len(agents):
                views = _readings(own[: len(agents)], agents) or views
            if len(views) == 1:
                return (*batch, *views[0], *event)
            if views:
                raise _ambiguous(name, shape, str(list(target)), [(*batch, *view) for view in views], event)
    each = "agent" if agents else "row"
    raise ShapeError(
        f"{name} {list(shape)} does not fit {list(target)}, even with size-1 axes ignored: the batch is "
        f"{list(batch)}" + (f" and the agent axes are {list(agents)}" if agents else "") + ".",
        fix=f"Give it {prod(event)} value{'s' * (prod(event) != 1)} for each {each}, where it is computed.",
        entry=name,
    )


@cached
def width(shape: Shape, batch: Shape, agents: Shape) -> int:
    """The class count of an entry meant as `[*batch, *agents, n]`, which may lack agent axes."""
    rest = tuple(shape[len(batch) :])
    if not squeezed(rest) or (squeezed(rest) == squeezed(agents) and rest[-1] == 1):
        return 1
    return squeezed(rest)[-1]


def agent_axes(
    action: Shape, vector: bool, joint: bool, log_prob: Shape | None, others: tuple[Shape, ...]
) -> Shape:
    """The axes of an action that count agents, not its components. All shapes come without the batch dims.

    Args:
        action: the stored action.
        vector: the action has an axis of its own, unless that axis is 1 wide and was dropped.
        joint: the distribution is known to give one log-prob for the whole vector.
        log_prob: the stored log-prob, if there is one.
        others: entries with one number for each agent or team, such as the advantage.
    """
    axes = squeezed(action)
    if not vector:
        return axes
    if log_prob is not None:
        scored = squeezed(log_prob)
        if scored == axes[: len(scored)] and (joint or len(scored) < len(axes)):
            return scored
    return axes if any([squeezed(other) == axes for other in others]) else axes[:-1]
