"""An action on its way into the environment: its encoding, its shape and its first number."""

from collections.abc import Mapping
from math import prod

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import OneHot
from torchrl.envs import EnvBase, Transform

from .._private import is_users
from .._tensors import label
from ..errors import ShapeError, warn
from ..values import read_index, refuse_out_of_range
from .spaces import Space, SpecMasker

_USE_INDICES = (
    "For index actions, build it with categorical_action_encoding=True, or categorical_actions=True for "
    "PettingZoo and OpenSpiel."
)


def own_inverses(env: EnvBase, key: NestedKey) -> list[str]:
    """The user's own transforms that may change the action at `key` before the environment gets it."""
    own = [x for x in env.modules() if isinstance(x, Transform) and is_users(type(x))]
    changing = [x for x in own if key in x.in_keys_inv or type(x)._inv_call is not Transform._inv_call]
    return [type(x).__name__ for x in changing]


def may_add_start(env: EnvBase, space: Space) -> bool:
    """Whether nothing else can be adding `space.start` already."""
    others = own_inverses(env, space.key)
    if others:
        warn(
            f"The space of {label(space.key)} has a start other than 0. ReadActionMask does not add it, "
            f"since {others[0]} may do so. If it does not, count the actions from 0 with "
            "gymnasium.wrappers.TransformAction(env, lambda action: action + start, space_from_0)."
        )
    return not others


def is_changed(space: Space) -> bool:
    """Whether the environment's action is not the spec's."""
    is_flattened = len(space.spec.shape) < len(space.rows) + len(space.heads)
    return space.start is not None or bool(space.joint) or is_flattened


def is_forbidden(space: Space, action: Tensor, mask: Tensor, may_be_unused: bool = False) -> bool:
    """Whether `mask` forbids a head of `action`. 0 is no choice in one that is empty or may be unused."""
    table, starts = mask.numpy().reshape(-1, sum(space.nvec)), space.starts
    if isinstance(space.spec, OneHot) and action.numel() == table.size:
        heads = np.split(action.detach().float().numpy().reshape(table.shape), starts[1:], -1)
        index = np.stack([head.argmax(-1) for head in heads], -1)
    elif action.numel() == len(table) * len(starts):
        index = action.long().numpy().reshape(len(table), -1)
    else:
        return False
    is_legal = table.take(index + starts + np.arange(0, table.size, table.shape[1])[:, None], mode="wrap")
    if b"\0" not in is_legal.tobytes():
        return False
    is_idle = (index == 0) & (may_be_unused | ~np.logical_or.reduceat(table, starts, -1))
    return not (is_legal | is_idle).all()


class BufferGuard:
    """Finds index actions that a `ParallelEnv` has broadcast into its buffer of one-hot actions.

    With as many workers as actions, each worker gets all the indices, in the right shape. Only the values
    show it, and `[1, 1]` may also be a tie of Q-values. So it warns, and raises once a move is illegal.
    """

    def __init__(self, maskers: Mapping[NestedKey, list[SpecMasker]]) -> None:
        self.maskers = maskers
        self.found: dict[NestedKey, str] = {}

    def __call__(self, space: Space, action: Tensor) -> None:
        if not action.is_cpu or action.is_floating_point() or action.numel() != prod(space.mask_shape):
            return
        name, starts = label(space.key), space.starts
        table = action.numpy().reshape(-1, sum(space.nvec))
        if space.key not in self.found:
            if np.add.reduceat(table, starts, -1, dtype=np.int64).max() <= 1:
                return
            self.found[space.key] = found = (
                f"{name} was {action.tolist()}, but the environment takes one-hot actions. A ParallelEnv "
                "does this to a policy's indices."
            )
            tie = "If it is a tie of Q-values, the first is played."
            warn(f"{found} {_USE_INDICES} {tie}")
        mask = next((getattr(x.spec, "mask", None) for x in self.maskers.get(space.key, ())), None)
        if mask is not None and mask.numel() == table.size and is_forbidden(space, action, mask.cpu()):
            found = f"{self.found[space.key]} It would now play an illegal action."
            raise ShapeError(found, fix=_USE_INDICES, entry=name)


def send(space: Space, data: TensorDictBase, guard: BufferGuard) -> None:
    """Make the action in `data`, a shallow copy, one that lies in the environment's own space."""
    action, name, changes = data.get(space.key, None), label(space.key), is_changed(space)
    # FrameSkipTransform sends an action again, through a copy of this transform.
    if action is None or (changes and f"_sent {name}" in data):
        return
    shape, is_one_hot = tuple(space.spec.shape), isinstance(space.spec, OneHot)
    if is_one_hot and (action.numel() < prod(shape) or action.shape[-1:] not in ((), shape[-1:])):
        raise ShapeError(
            f"{name} is {list(action.shape)}, but the environment takes one-hot actions {list(shape)}.",
            fix=_USE_INDICES,
            entry=name,
        )
    if is_one_hot and action.untyped_storage().is_shared():  # the buffer of a ParallelEnv
        guard(space, action)
    if not changes:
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
