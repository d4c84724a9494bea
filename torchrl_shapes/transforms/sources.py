"""Where a mask comes from: `info`, a method or the action spec."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import (
    EnvBase,
    GymLikeEnv,
    GymWrapper,
    OpenSpielWrapper,
)

from ..errors import ShapeError
from .environments import USE_DISABLED, resets_itself
from .spaces import Target


class InfoKeeper:
    """An info reader that only keeps the info. TorchRL's own fills a missing entry with zeros."""

    def __init__(self) -> None:
        self.info: dict[str, Any] = {}

    def __call__(self, info: dict[str, Any], tensordict: TensorDictBase) -> None:
        # At the end of an episode, TorchRL goes on to write the final info into these very arrays.
        self.info = {key: copy(value) for key, value in info.items()} if "final_info" in info else info


def last_info(base: EnvBase) -> dict[str, Any] | None:
    readers = base.info_dict_reader if isinstance(base, GymLikeEnv) else []
    return next((reader.info for reader in readers if isinstance(reader, InfoKeeper)), None)


def from_info(base: EnvBase, info: dict[str, Any], key: str, rows: Tensor | None, is_step: bool) -> Tensor:
    missing = ShapeError(
        f"info lacks {key!r} after a {'step' if is_step else 'reset'}.",
        fix="Return it from reset() and from every step(), the last of an episode too.",
    )
    if key not in info:
        raise missing
    if not base.batch_size:
        return to_tensor(info[key], False)
    # Gymnasium says in "_key" which of the environments gave "key".
    values, is_given = info[key].copy(), info[f"_{key}"].copy()
    if is_step and resets_itself(base) and (ended := info.get("_final_obs")) is not None:
        final = info.get("final_info", {})  # For these, the info itself describes the next episode.
        if key not in final:
            raise missing
        values[ended], is_given[ended] = final[key][ended], final[f"_{key}"][ended]
    if not is_given[slice(None) if rows is None else rows.cpu().numpy()].all():
        raise missing
    return to_tensor(values[np.where(is_given, np.arange(len(values)), is_given.argmax())], True)


def find_method(base: EnvBase) -> Callable[[EnvBase], Any] | None:
    """How to call ``action_masks()``, through Gymnasium's wrappers, which do not pass attributes on."""
    if not isinstance(base, GymWrapper):
        return _call_directly if hasattr(base, "action_masks") else None
    if not base.batch_size:
        return _call_through_wrappers if base.has_wrapper_attr("action_masks") else None
    if not hasattr(base.unwrapped, "call") or not all(
        base.unwrapped.call("has_wrapper_attr", "action_masks")
    ):
        return None
    if resets_itself(base):
        raise ShapeError(
            "action_masks() cannot give the last mask of an episode in a vector environment that resets "
            "itself.",
            fix=f"{USE_DISABLED}",
        )
    return _call_each


def _call_directly(base: EnvBase) -> Any:
    return base.action_masks()


def _call_through_wrappers(base: EnvBase) -> Any:
    return base.get_wrapper_attr("action_masks")()


def _call_each(base: EnvBase) -> Any:
    return base.unwrapped.call("action_masks")


def from_spec(base: EnvBase, target: Target) -> Tensor:
    if isinstance(base, OpenSpielWrapper) and base.parallel:
        raise ShapeError(
            "In a game of simultaneous moves, TorchRL's OpenSpiel wrapper allows only action 0.",
            fix='Load it as "turn_based_simultaneous_game(game=...())".',
        )
    mask = getattr(base.full_action_spec.get(target.action_key, None), "mask", None)
    if mask is None:
        raise ShapeError(
            f"Found no mask for {target.action_key!r}: no {target.mask_key[-1]!r} in the observation "
            f"{list(base.observation_spec.keys(True, True))} or the info {list(last_info(base) or ())}, no "
            "action_masks() method, and none on the action spec.",
            fix="Pass its name: ReadActionMask(key).",
        )
    return mask


def to_tensor(value: Any, is_batched: bool) -> Tensor:
    """A mask, or one for each environment. A multi-discrete mask may be a tuple with one for each head."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return torch.from_numpy(value.copy())
    if is_batched:
        return torch.stack([to_tensor(row, False) for row in value])
    is_by_head = isinstance(value, tuple | list) and len(value) and np.ndim(value[0])
    return torch.from_numpy(np.concatenate(value) if is_by_head else np.array(value))
