"""Several `ReadActionMask` transforms on one environment: what each may read, and where it may write."""

from collections.abc import Mapping
from typing import NamedTuple

from tensordict import NestedKey
from torch import Tensor

from .._tensors import join, label
from ..errors import ShapeError
from .targets import Path, Target


class Stored(NamedTuple):
    """An entry that a transform writes.

    Attributes:
        action: what the last of the transforms calls the action that it masks.
        is_list: it lists the legal actions.
        parent: what the last of the transforms calls the action that picks a row, if it is a table.
        latest: the transform's masks of the current state, by the key of the target. It has every table.
    """

    key: Path
    action: NestedKey
    target: Target
    is_list: bool
    parent: NestedKey | None
    latest: Mapping[NestedKey, Tensor]


def share(target: Target, keys: list[Path], earlier: list[Stored]) -> None:
    """Fit `target`, which writes or removes `keys`, to what the transforms before it have written.

    Two actions may have one entry only if the environment gives one mask for both. That shows at the first
    reset, so `target` then reads the environment itself, and not the other action's entry.
    """
    for other in earlier:
        is_same_action, is_same_name = other.action == target.space.key, other.target.name == target.name
        target.narrows |= is_same_action and not is_same_name
        for key in keys:
            if key[: len(other.key)] != other.key[: len(key)] or (is_same_action and key == other.key):
                continue
            if key != other.key or not is_same_name:
                raise clash(target, other.action, other.key, is_list=other.is_list and not is_same_name)
            target.shared_with = other.action
            if other.target.entry is None:
                target.entry = None


def clash(target: Target, action: NestedKey, key: Path, is_list: bool = False) -> ShapeError:
    return ShapeError(
        f"The ReadActionMask for {label(target.space.key)} would overwrite {label(join(key))}, which an "
        f"earlier one writes for {label(action)}.",
        fix="Give each an indices_key= of its own."
        if is_list
        else f"Use one ReadActionMask({target.name!r}) with no action_key. It stores nested entries.",
        entry=label(join(key)),
    )
