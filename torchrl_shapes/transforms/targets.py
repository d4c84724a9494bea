"""Which actions get a mask, where the data may already hold it, and where it is stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Binary, Stacked, TensorSpec
from torchrl.envs import EnvBase, GymLikeEnv, GymWrapper

from .._tensors import join, label, parts
from ..errors import ShapeError
from ..shapes import Shape
from .environments import USE_DISABLED, base_env, holds_others, resets_itself
from .forms import refuse_flags_for_ternary, two_readings
from .spaces import Space, as_stored_inside, find_space

Path = tuple[str, ...]


@dataclass
class Target:
    """One action and its mask, which is stored under `group`, `name` and `nesting` in turn."""

    space: Space
    group: Path
    name: str
    nesting: Path
    path: Path  # the keys of this action in a dict of masks
    entry: NestedKey | None = None  # where the environment's own data has the mask
    state: TensorSpec | None = None  # the spec of that entry, if the environment reads it back
    is_in_info: bool = False  # TorchRL copies it from `info` into the data, with zeros where it is missing
    takes_method: bool = False  # a bare array from `action_masks()` can only be meant for this action
    shared_with: NestedKey | None = None  # another action, whose mask an earlier transform stores there
    narrows: bool = False  # an earlier transform masks this action too, and random actions obey both
    source: Callable[..., tuple[str, Any]] | None = None  # reads the mask. It is found at the first reset
    shape: Shape | None = None  # of the mask, if a spec of the environment says it

    @property
    def mask_key(self) -> Path:
        return (*self.group, self.name, *self.nesting)

    def beside(self, key: NestedKey) -> Path:
        """The entry of that name in the action's group."""
        path = parts(key)
        if path[:-1] not in ((), self.group):
            raise ShapeError(
                f"{key!r} is not in the group of the action {self.space.key!r}.",
                fix=f"Pass only its name, {path[-1]!r}.",
            )
        return (*self.group, path[-1])

    def list_key(self, name: str) -> Path:
        """Where the list of legal actions is stored, if that is its name."""
        return (*self.beside(name), *self.nesting)


def discrete_spaces(env: EnvBase) -> list[Space]:
    return [x for key in env.action_keys if (x := find_space(env, key)) is not None]


def find_targets(env: EnvBase, name: str, list_name: str, action_key: NestedKey | None) -> list[Target]:
    """For `action_key`, or else for every discrete action of `env`."""
    asked = env.action_keys if action_key is None else [join(action_key)]
    discrete = discrete_spaces(env)
    spaces = [space for space in discrete if space.key in asked]
    if not spaces:
        spec = env.full_action_spec.get(asked[0], None)
        fix = "Leave ReadActionMask out, or make the action space discrete."
        if isinstance(spec, Stacked) and holds_others(base_env(env)):
            fix = "Give ParallelEnv one function for all workers, with create_env_kwargs."
        raise ShapeError(
            f"The spec of {asked[0]!r} is {'missing' if spec is None else type(spec).__name__}, but only a "
            "discrete action has a mask.",
            fix=f"Pass one of {[x.key for x in discrete]} as action_key=." if discrete else fix,
        )
    keys = [x.key for x in spaces]
    targets = [_place(env, name, list_name, x, [key for key in keys if key != x.key]) for x in spaces]
    for target in targets:
        others = [sum(x.nvec) for x in discrete if x.key != target.space.key]
        is_named = name == "action_mask" or sum(target.space.nvec) not in others
        target.takes_method = len(targets) == 1 and is_named
    return targets


def _split(base: EnvBase, key: NestedKey) -> tuple[Path, Path, Path]:
    """The group that holds the action, the group of its agents, and its keys within their action."""
    path = parts(key)
    if isinstance(base, GymWrapper):
        return path[:-1], (), path
    cut = path.index("action") if "action" in path[:-1] else len(path) - 1
    return path[:cut], path[:cut], path[cut + 1 :] or path[cut:]


def _place(env: EnvBase, name: str, list_name: str, space: Space, others: list[NestedKey]) -> Target:
    """A mask that the data holds keeps its place. Any other is nested only if `others` need its key too."""
    base = base_env(env)
    group, root, path = _split(base, space.key)
    beside, nested = Target(space, group, name, (), path), Target(space, root, name, path, path)
    neighbours = [_split(base, key) for key in others]
    # The second is where a Gymnasium Dict has its masks, which a SerialEnv passes on.
    places = [nested, Target(space, (), name, parts(space.key), path)]
    places += [beside] * all(x[0] != group for x in neighbours)
    default = nested if any(x[1] == root for x in neighbours) else beside
    readers = base.info_dict_reader if isinstance(base, GymLikeEnv) else []
    if any(name in (getattr(reader, "info_spec", None) or ()) for reader in readers):
        default.is_in_info = True
        return default
    states = dict(env.full_state_spec.items(True, True))
    specs = states | dict(env.observation_spec.items(True, True))
    for target in places:
        for inner in ((), ("observation",), ("info",)):
            if (key := join(*target.group, *inner, name, *target.nesting)) in specs:
                _refuse_lossy(base, space, key, specs[key])
                target.entry, target.state = key, states.get(key)
                target.shape = tuple(specs[key].shape)
                target.space = as_stored_inside(space, env, specs[key])
                return target
    for target in places if holds_others(base) else ():
        if (key := join(*target.group, parts(list_name)[-1], *target.nesting)) in specs:
            target.shape = (*specs[key].shape[:-1], space.mask_shape[-1])
            return target
    return default


def _refuse_lossy(base: EnvBase, space: Space, key: NestedKey, spec: TensorSpec) -> None:
    if resets_itself(base) and key in base.observation_spec.keys(True, True):
        raise ShapeError(
            f"TorchRL loses the last dict observation of an episode, and {label(key)} with it, when a vector "
            "environment resets itself.",
            fix=USE_DISABLED,
        )
    if space.is_binary and isinstance(spec, Binary) and space.fits_heads(tuple(spec.shape)):
        raise refuse_flags_for_ternary(label(key))
    if space.joint == (2, 2):
        found, fix = two_readings(f"{label(key)} [2, 2]", space.joint)
        raise ShapeError(found, fix=fix, entry=label(key))


class Stored(NamedTuple):
    """An entry that one of an environment's transforms writes. Actions go by their names after the last."""

    key: Path
    action: NestedKey  # the one that it masks
    target: Target
    is_list: bool  # it lists the legal actions
    parent: NestedKey | None  # the action that picks a row, if it is a table
    latest: Mapping[NestedKey, Tensor]  # the transform's current masks by target, with every table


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
