"""What a Gymnasium space says of an action, and which spaces TorchRL cannot run.

Spaces are told apart by class name, since Gymnasium is optional and the older `gym` has the same names.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tensordict import NestedKey
from torchrl.data import MultiOneHot, OneHot, Stacked
from torchrl.envs import EnvBase, GymWrapper, PettingZooWrapper

from .._tensors import label, parts
from .._versions import require
from ..errors import ShapeError
from .environments import USE_DISABLED, resets_itself

_KINDS = ("Discrete", "MultiDiscrete", "MultiBinary", "Tuple", "Dict")


class Heads(NamedTuple):
    """The choices that make up one action. Both arrays have the action's shape."""

    nvec: np.ndarray
    start: np.ndarray
    kinds: frozenset[str]


def kind_of(space: Any) -> str | None:
    return next((cls.__name__ for cls in type(space).__mro__ if cls.__name__ in _KINDS), None)


def heads_of(space: Any) -> Heads | None:
    """None unless the actions of `space` are discrete and fill one array."""
    kind = kind_of(space)
    if kind == "Tuple":
        found = [x for x in map(heads_of, space.spaces) if x is not None]
        if len(found) < len(space.spaces) or len({x.nvec.shape for x in found}) != 1:
            return None
        kinds = frozenset().union(*(x.kinds for x in found))
        return Heads(np.stack([x.nvec for x in found]), np.stack([x.start for x in found]), kinds)
    if kind is None or kind == "Dict":
        return None
    sizes = space.n if kind == "Discrete" else space.nvec if kind == "MultiDiscrete" else 2
    nvec = np.full(space.shape, sizes, dtype=np.int64)
    return Heads(nvec, np.full(nvec.shape, getattr(space, "start", 0)), frozenset([kind]))


def spaces_of(base: EnvBase, key: NestedKey) -> list[Any]:
    """The space of the action at `key`: one for Gymnasium, one an agent for PettingZoo, else none."""
    path = parts(key)
    if isinstance(base, PettingZooWrapper) and path[0] in base.group_map:
        spaces, path = [base.action_space(agent) for agent in base.group_map[path[0]]], path[2:]
    elif isinstance(base, GymWrapper):
        spaces = [whole_space(base)]
        path = path if kind_of(spaces[0]) == "Dict" else ()
    else:
        return []
    for name in path:
        if not all(kind_of(space) == "Dict" and name in space.spaces for space in spaces):
            return []
        spaces = [space[name] for space in spaces]
    return spaces


def whole_space(base: GymWrapper) -> Any:
    return getattr(base, "single_action_space", base.action_space) if base.batch_size else base.action_space


def refuse_unrunnable(base: EnvBase, name: str) -> None:
    """Raise if TorchRL cannot give `base` its actions, or cannot store the mask that is called `name`."""
    if resets_itself(base) and base.autoreset_mode.name != "SAME_STEP":
        raise ShapeError(
            f"Under {base.autoreset_mode}, which GymEnv(num_envs=...) uses, TorchRL stores the wrong "
            "observations around the end of an episode, so no mask fits them.",
            fix=USE_DISABLED,
        )
    if isinstance(base, PettingZooWrapper):
        spaces = [base.action_space(agent) for agent in base.possible_agents]
    elif isinstance(base, GymWrapper):
        spaces = [whole_space(base)]
        _refuse_bare_value(base, spaces[0])
        _refuse_vector_of_tuples(base, name)
    else:
        return
    for space in (part for whole in spaces for part in _tuples(whole)):
        if heads_of(space) is None and any(map(kind_of, space.spaces)):
            raise ShapeError(
                f"TorchRL sends a Tuple action as one array, which cannot hold {space}.",
                fix="Make the action space a Dict with one entry for each part, or one MultiDiscrete.",
            )
    for key, spec in base.observation_spec.items(True, True):
        if name in parts(key) and isinstance(spec, Stacked) and -1 in spec.shape:
            raise ShapeError(
                f"TorchRL cannot store the observation {label(key)}, whose parts differ in size.",
                fix="Put the masks side by side in one MultiBinary, or return the tuple in info. Give agents "
                "with different actions a group each, with group_map=.",
                entry=label(key),
            )
    for key, spec in base.full_action_spec.items(True, True):
        found = [x for x in map(heads_of, spaces_of(base, key)) if x is not None]
        if isinstance(spec, MultiOneHot) and found:  # before, the environment gets one number for all heads
            require((0, 12), "A one-hot action with several heads", "pass categorical_action_encoding=True")
        if isinstance(spec, OneHot) and any(x.start.any() for x in found):
            raise ShapeError(
                f"The space of {label(key)} has start={found[0].start.tolist()}, but TorchRL counts one-hot "
                "actions from 0.",
                fix="Ask for index actions: categorical_action_encoding=True, or categorical_actions=True "
                "for PettingZoo.",
                entry=label(key),
            )


def _refuse_bare_value(base: GymWrapper, space: Any) -> None:
    """`GymWrapper` strips the dict from a lone entry, and the array from a lone number."""
    heads = heads_of(space)
    if kind_of(space) == "Dict" and len(base.action_keys) == 1:
        fix = "Make its only entry the action space."
    elif heads is not None and heads.nvec.ndim and heads.nvec.size == 1 and not base.batch_size:
        fix = f"Make the action space Discrete({heads.nvec.item()})."
    else:
        return
    raise ShapeError(f"TorchRL sends a bare value, which is not in the action space {space}.", fix=fix)


def _refuse_vector_of_tuples(base: GymWrapper, name: str) -> None:
    """A vector environment batches each part of a Tuple, and TorchRL takes the parts for environments."""
    if not base.batch_size:
        return
    observed = base.observation_space.spaces.get(name) if kind_of(base.observation_space) == "Dict" else None
    for what, space in (("action", base.action_space), (f"observed {name!r}", observed)):
        if any(True for _ in _tuples(space)):
            raise ShapeError(
                f"In a vector environment, TorchRL confuses the parts of the Tuple {what} with the "
                "environments.",
                fix="Use a SerialEnv or ParallelEnv, with ReadActionMask in each environment.",
            )


def _tuples(space: Any) -> Iterator[Any]:
    if kind_of(space) == "Tuple":
        yield space
    elif kind_of(space) == "Dict":
        for part in space.spaces.values():
            yield from _tuples(part)
