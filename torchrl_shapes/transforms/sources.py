"""Where a mask comes from: the data, `info`, a method or the action spec."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, GymLikeEnv, GymWrapper, OpenSpielWrapper

from .._private import inner_env
from .._tensors import label
from ..errors import ShapeError
from ..values import mask_of_indices
from .environments import USE_DISABLED, holds_others, resets_itself
from .targets import Path, Target, clash


class Moment(NamedTuple):
    """One step or reset."""

    base: EnvBase
    given: TensorDictBase  # what the environment got
    data: TensorDictBase  # what it returned
    rows: Tensor | None  # bool `[*batch]` after a partial reset or step: it reports on these alone
    is_step: bool


# Gives the mask's name for errors, and the mask as the environment has it.
Source = Callable[[Target, Moment], tuple[str, Any]]


class InfoKeeper:
    """An info reader that only keeps the info. TorchRL's own fills a missing entry with zeros."""

    def __init__(self) -> None:
        self.info: dict[str, Any] = {}

    def __call__(self, info: dict[str, Any], tensordict: TensorDictBase) -> None:
        # At the end of an episode, TorchRL goes on to write the final info into these very arrays.
        self.info = {key: copy(value) for key, value in info.items()} if "final_info" in info else info


def keep_info(base: EnvBase) -> InfoKeeper | None:
    """The keeper of the info of `base`, which is added if need be. None if `base` has no info."""
    if not isinstance(base, GymLikeEnv):
        return None
    keeper = next((reader for reader in base.info_dict_reader if isinstance(reader, InfoKeeper)), None)
    if keeper is None:
        base.set_info_dict_reader(keeper := InfoKeeper())
    return keeper


def find_source(target: Target, now: Moment, indices_key: Path) -> Source:
    """The first source that has a mask for `target`."""
    base = now.base
    if target.entry is not None:
        return _from_data
    if holds_others(base):
        if now.data.get(indices_key, None) is not None:
            return partial(_from_indices, indices_key)
        raise ShapeError(
            f"{type(base).__name__} passes on only the data of its environments, which has no "
            f"{target.name!r}.",
            fix="Append ReadActionMask inside the function that makes each of them.",
        )
    keeper = keep_info(base)
    if keeper is not None and (target.is_in_info or target.name in keeper.info):
        return partial(_from_info, keeper)
    method = _find_method(base)
    if method is not None and (target.takes_method or isinstance(method(base), Mapping)):
        return partial(_from_method, method)
    if isinstance(base, OpenSpielWrapper) and base.parallel:
        raise ShapeError(
            "In a game of simultaneous moves, TorchRL's OpenSpiel wrapper allows only action 0.",
            fix='Load it as "turn_based_simultaneous_game(game=...())".',
        )
    spec = base.full_action_spec.get(target.space.key, None)
    if getattr(spec, "mask", None) is None:
        raise _not_found(target, base, list(keeper.info) if keeper else [], method is not None)
    _refuse_shared(target)
    return _from_spec


def _refuse_shared(target: Target) -> None:
    """For a source that has a mask for each action."""
    if target.shared_with is not None:
        raise clash(target, target.shared_with, target.mask_key)


def _not_found(target: Target, base: EnvBase, info: list[str], has_method: bool) -> ShapeError:
    method = "no action_masks() method"
    if has_method:
        method = "an action_masks() that does not say which action it is for"
    found = (
        f"Found no mask for {target.space.key!r}: no {target.name!r} in the observation "
        f"{list(base.observation_spec.keys(True, True))} or the info {info}, {method}, and none on the "
        "action spec."
    )
    if target.nesting:
        return _cannot_share(target, base, found)
    fix = " Or return a dict of masks from action_masks(), with the actions' keys." * has_method
    return ShapeError(found, fix=f"Pass its name: ReadActionMask(key).{fix}")


def _cannot_share(target: Target, base: EnvBase, found: str) -> ShapeError:
    return ShapeError(
        f"The actions {base.action_keys} cannot share one {target.name!r}. {found}",
        fix="Give a dict of masks with the actions' keys. Or give each mask a name of its own, and use a "
        "ReadActionMask(name, action_key=...) for each.",
    )


def _from_data(target: Target, now: Moment) -> tuple[str, Any]:
    assert target.entry is not None
    mask = now.data.get(target.entry, None)
    if mask is None and target.state is not None:  # a state that the environment left as it was
        mask = now.given.get(target.entry, None)
    if mask is None:
        raise _missing(f"The data lacks {label(target.entry)}", now)
    return target.name, mask


def _from_indices(key: Path, target: Target, now: Moment) -> tuple[str, Any]:
    return key[-1], mask_of_indices(now.data[key], target.space.mask_shape[-1])[0]


def _from_spec(target: Target, now: Moment) -> tuple[str, Any]:
    return "the action spec's mask", now.base.full_action_spec[target.space.key].mask


def _from_method(method: Callable[[EnvBase], Any], target: Target, now: Moment) -> tuple[str, Any]:
    return _pick("action_masks()", method(now.base), target, now.base)


def _from_info(keeper: InfoKeeper, target: Target, now: Moment) -> tuple[str, Any]:
    info, key = keeper.info, target.name
    value = info.get(key)
    if isinstance(value, np.ndarray) and f"_{key}" in info:
        value = _of_each_environment(info, key, now)
    if value is None:
        raise _missing(f"info lacks {key!r}", now)
    return _pick(f"info[{key!r}]", value, target, now.base)


def _of_each_environment(info: dict[str, Any], key: str, now: Moment) -> np.ndarray | None:
    """From the info of a vector environment, which says in "_key" which of them gave "key"."""
    values, is_given = info[key].copy(), info[f"_{key}"].copy()
    if now.is_step and (ended := info.get("_final_obs")) is not None and resets_itself(now.base):
        final = info.get("final_info", {})  # For these, the info itself describes the next episode.
        if key not in final:
            return None
        values[ended], is_given[ended] = final[key][ended], final[f"_{key}"][ended]
    if not is_given[slice(None) if now.rows is None else now.rows.cpu().numpy()].all():
        return None
    return values[np.where(is_given, np.arange(len(values)), is_given.argmax())]


def _missing(what: str, now: Moment) -> ShapeError:
    return ShapeError(
        f"{what} after a {'step' if now.is_step else 'reset'}.",
        fix="Return it from reset() and from every step(), the last of an episode too.",
    )


def _pick(name: str, value: Any, target: Target, base: EnvBase) -> tuple[str, Any]:
    """This action's part of a dict of masks. As in Gymnasium, None there leaves an action free."""
    if not isinstance(value, Mapping):
        if target.nesting:
            raise _cannot_share(target, base, f"{name} is not a dict.")
        return name, value
    _refuse_shared(target)
    for key in target.path:
        if not isinstance(value, Mapping) or key not in value:
            raise ShapeError(
                f"{name} has no mask for {key!r}.",
                fix="Give it the keys of the action space, with None for an action that needs no mask.",
                entry=name,
            )
        name, value = f"{name}[{key!r}]", value[key]
        if value is None:
            return name, torch.ones(target.space.mask_shape, dtype=torch.bool)
    return name, value


def _find_method(base: EnvBase) -> Callable[[EnvBase], Any] | None:
    """How to call `action_masks()`, through Gymnasium's wrappers, which do not pass attributes on."""
    if not isinstance(base, GymWrapper):
        return _call_directly if callable(getattr(base, "action_masks", None)) else None
    if not base.batch_size:
        is_there = base.has_wrapper_attr("action_masks") and callable(base.get_wrapper_attr("action_masks"))
        return _call_through_wrappers if is_there else None
    vector = base.unwrapped
    if not hasattr(vector, "call") or not all(vector.call("has_wrapper_attr", "action_masks")):
        return None
    if resets_itself(base):
        raise ShapeError(
            "action_masks() cannot give the last mask of an episode in a vector environment that resets "
            "itself.",
            fix=USE_DISABLED,
        )
    return _call_each


def _call_directly(base: EnvBase) -> Any:
    return base.action_masks()


def _call_through_wrappers(base: EnvBase) -> Any:
    return inner_env(base).get_wrapper_attr("action_masks")()


def _call_each(base: EnvBase) -> Any:
    return inner_env(base).unwrapped.call("action_masks")
