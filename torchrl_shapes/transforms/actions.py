"""An action on its way into the environment: its encoding, its shape and its first number."""

import warnings
from math import prod

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import OneHot
from torchrl.envs import EnvBase, Transform

from .._tensors import label
from ..errors import ShapeError, ShapeWarning
from ..values import read_index, refuse_out_of_range
from .spaces import Space


def own_inverses(env: EnvBase, key: NestedKey) -> list[str]:
    """The user's own transforms that may change the action at `key` before the environment gets it."""
    own = [
        x for x in env.modules() if isinstance(x, Transform) and not type(x).__module__.startswith("torchrl")
    ]
    return [
        type(x).__name__ for x in own if key in x.in_keys_inv or type(x)._inv_call is not Transform._inv_call
    ]


def may_add_start(env: EnvBase, space: Space) -> bool:
    """Whether nothing else can be adding `space.start` already."""
    others = own_inverses(env, space.key)
    if others:
        warnings.warn(
            f"The space of {label(space.key)} has a start other than 0. ReadActionMask does not add it, "
            f"since {others[0]} may do so. If it does not, count the actions from 0 with "
            "gymnasium.wrappers.TransformAction(env, lambda action: action + start, space_from_0).",
            ShapeWarning,
            stacklevel=2,
        )
    return not others


def is_changed(space: Space) -> bool:
    """Whether the environment's action is not the spec's."""
    is_flattened = len(space.spec.shape) < len(space.rows) + len(space.heads)
    return space.start is not None or bool(space.joint) or is_flattened


def is_sent_as_it_is(space: Space) -> bool:
    return not isinstance(space.spec, OneHot) and not is_changed(space)


def send(space: Space, data: TensorDictBase) -> None:
    """Make the action in `data`, a shallow copy, one that lies in the environment's own space."""
    action, name = data.get(space.key, None), label(space.key)
    # FrameSkipTransform sends an action again, through a copy of this transform.
    if action is None or f"_sent {name}" in data:
        return
    shape, is_one_hot = tuple(space.spec.shape), isinstance(space.spec, OneHot)
    if is_one_hot and (action.numel() < prod(shape) or action.shape[-1:] not in ((), shape[-1:])):
        raise ShapeError(
            f"{name} is {list(action.shape)}, but the environment takes one-hot actions {list(shape)}.",
            fix="For index actions, build it with categorical_action_encoding=True, or "
            "categorical_actions=True for PettingZoo and OpenSpiel.",
            entry=name,
        )
    if not is_changed(space):
        return
    if action.numel() != prod(shape):
        raise ShapeError(
            f"{name} is {list(action.shape)}, but its spec is {list(shape)}.",
            fix="Make the policy give one index for each head of the spec.",
            entry=name,
        )
    index = read_index(action.long().argmax(-1) if is_one_hot else action).reshape(space.rows + space.heads)
    refuse_out_of_range(index.reshape(*space.rows, -1), action, space.nvec, name)
    if space.joint:
        index = torch.stack(torch.unravel_index(index, space.joint), -1)
    if space.start is not None:
        index = index + space.start.to(index.device)
    action = torch.nn.functional.one_hot(index) if is_one_hot else index.to(space.spec.dtype)
    data.set(space.key, action).set(f"_sent {name}", torch.ones(data.shape, dtype=torch.bool))
