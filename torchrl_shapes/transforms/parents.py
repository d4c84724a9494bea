"""Tables of masks: which masks are tables, which action picks the row of each, and reading that row."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from math import prod

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import OneHot
from torchrl.envs import EnvBase

from .._tensors import is_key, join, label, parts
from ..errors import ShapeError
from ..shapes import Shape
from ..values import read_index, read_one_hot
from .environments import base_env
from .forms import as_numbers
from .spaces import Space
from .targets import Target, discrete_spaces

Parents = dict[NestedKey, NestedKey]


def read_given(given: object) -> Parents | None:
    """A copy of the argument `given`."""
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(map(is_key, (*given, *given.values()))):
        fix = 'Map each action to the one that picks its row, as in given={"target": "kind"}.'
        raise ShapeError(f"given is {given!r}.", fix=fix, entry="given")
    return dict(given)


def find_parents(env: EnvBase, targets: list[Target], given: Parents | None) -> None:
    """Give a parent to the space of each target whose mask is a table."""
    if given == {}:
        return
    spaces = {x.key: x for x in discrete_spaces(env)}
    parents = _named(env, spaces, given or {})
    refuse_cycle({key: [parent] for key, parent in parents.items()})
    seen = vars(base_env(env)).get("_shapes_of_masks", {})  # in pickles from 0.3.0
    unclear: dict[NestedKey, list[Space]] = {}
    named = dict(parents)
    for target in (x for x in targets if x.space.key not in named):
        key, group = target.space.key, parts(target.space.key)[:-1]
        options = [x for x in spaces.values() if _can_pick(x, target.space) and parts(x.key)[:-1] == group]
        options = [x for x in options if not _descends(x.key, key, named)]
        found = _fitting(target.space, target.shape or seen.get((target.name, key)), options)
        if len(found) > 1:
            unclear[key] = found
        elif found:
            parents[key] = found[0].key
    if unclear:
        raise _unclear(unclear, parents, "Several actions have a value for each row.")
    refuse_cycle({key: [parent] for key, parent in parents.items()})
    for target in targets:
        if target.space.key in parents:
            target.space = target.space.given(spaces[parents[target.space.key]])


def _named(env: EnvBase, spaces: Mapping[NestedKey, Space], given: Parents) -> Parents:
    """`given`, in whole keys. A name that leaves out the group holds for every group that has it."""
    parents = {}
    for child, parent in given.items():
        end = parts(join(child))
        if not (keys := [key for key in env.action_keys if parts(key)[-len(end) :] == end]):
            found = f"given names {child!r}, which is no action."
            raise ShapeError(found, fix=f"Use the keys {env.action_keys}.", entry="given")
        for key in [join(child)] if join(child) in keys else keys:
            if key not in spaces:  # a continuous head, for which the policy's `given` may have rows
                continue
            able = [x.key for x in spaces.values() if _can_pick(x, spaces[key])]
            meant = (join(*parts(key)[: -len(end)], parent), join(parent))
            if (picker := next((x for x in meant if x in able), None)) is None:
                raise ShapeError(
                    f"given names {parent!r} as the parent of {label(key)}, but a parent is another discrete "
                    "action of the same agents, with one head.",
                    fix=f"Name one of {able}." if able else "Leave given out.",
                    entry="given",
                )
            parents[key] = picker
    return parents


def _can_pick(parent: Space, child: Space) -> bool:
    return parent.key != child.key and len(parent.nvec) == 1 and parent.rows == child.rows


def _descends(key: NestedKey, ancestor: NestedKey, parents: Parents) -> bool:
    return key in parents and (parents[key] == ancestor or _descends(parents[key], ancestor, parents))


def _fitting(space: Space, shape: Shape | None, options: Iterable[Space]) -> list[Space]:
    """The actions that could pick a row. A mask with one flag for each value is a board, and no table."""
    if shape is None or space.fits(shape):
        return []
    return [x for x in options if space.fits_table(shape, x.nvec[0])]


def refuse_cycle(parents: Mapping[NestedKey, Iterable[NestedKey]]) -> None:
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as error:
        raise ShapeError(
            f"Each of {' -> '.join(map(label, error.args[1]))} masks the next, so none comes first.",
            fix="Give the first action a single mask, and name only the others' parents in given=.",
            entry="given",
        ) from None


def refuse_unforeseen_tables(env: EnvBase, targets: list[Target], read: Callable[[Target], object]) -> None:
    """Raise if some masks, which `read` gives, are tables that the specs have no room for."""
    found, known = {}, {x.space.key: x.space.parent.key for x in targets if x.space.parent is not None}
    for target in (x for x in targets if x.space.parent is None):
        options = [x for x in discrete_spaces(env) if _can_pick(x, target.space)]
        with suppress(ShapeError):
            if fitting := _fitting(target.space, getattr(as_numbers(read(target)), "shape", None), options):
                found[target.space.key] = fitting
    if found:
        raise _unclear(found, known, "No spec shows it.") from None


def _unclear(options: Mapping[NestedKey, list[Space]], known: Parents, why: str) -> ShapeError:
    """The advice leaves a choice open wherever there is one, since a guess would change the meaning."""
    choices = {key: [repr(x.key) for x in found] for key, found in options.items()}
    pairs = [f"{key!r}: {parent!r}" for key, parent in known.items()]
    pairs += [f"{key!r}: {x[0] if len(x) == 1 else '<' + ' or '.join(x) + '>'}" for key, x in choices.items()]
    return ShapeError(
        f"The mask of {' and of '.join(map(label, options))} is a table, whose parent is not known. {why}",
        fix=f"Name the action that picks the row: ReadActionMask(given={{{', '.join(pairs)}}}). With a "
        "SerialEnv or ParallelEnv, pass it both inside and outside.",
        entry="given",
    )


def chosen_row(table: Tensor, action: Tensor, space: Space) -> Tensor:
    """The mask that the parent's `action` picks from `table`. It is empty where that is out of range."""
    assert space.parent is not None
    (size,), count = space.parent.nvec, prod(space.rows)
    if isinstance(space.parent.spec, OneHot) and action.numel() == count * size:
        index = read_one_hot(action.reshape(count, size))
    elif action.numel() == count:
        index = read_index(action).reshape(count)
    else:
        name = label(space.parent.key)
        raise ShapeError(
            f"{name} is {list(action.shape)}, so it picks no row of the table {list(table.shape)}.",
            fix="Append ReadActionMask after the transforms that change this action.",
            entry=name,
        )
    picked = index.to(table.device).unsqueeze(-1) == torch.arange(size, device=table.device)
    row = (table.reshape(count, size, -1) & picked.unsqueeze(-1)).any(1)
    return row.reshape(space.given(None).mask_shape)


def any_row(table: Tensor, space: Space) -> Tensor:
    """What a legal policy can play for some value of the parent, which is 0 where a head's row is empty."""
    axis = len(space.rows) - len(space.mask_shape)  # from the end, as a batch of states may come first
    rows = table.flatten(axis + 1)
    flags = rows.any(-2)
    for head, allowed in zip(rows.split(space.nvec, -1), flags.split(space.nvec, -1), strict=True):
        allowed[..., 0] |= ~head.any(-1).all(-1)
    return flags.unflatten(-1, space.mask_shape[axis + 1 :])
