"""What every finding about shapes and actions starts from."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import OneHot

from .._tensors import join, parts
from ..errors import ShapeError
from ..objectives import wrap_module
from ..shapes import squeezed
from ..transforms import Space, find_space, stored_masks
from .inspection import Head, Inspection, is_wrapped, unwrap
from .report import Finding
from .sandbox import copied, isolated, tensors

INDICES, BITMASK = "legal_actions", "action_bitmask"


class Actions(NamedTuple):
    """What the environment says of its discrete actions. Empty with no environment."""

    spaces: Mapping[NestedKey, Space]  # without the environment's batch dims. A table's has a `parent`
    masks: Mapping[NestedKey, NestedKey]  # where `ReadActionMask` stores the mask of each

    def mask_key(self, batch: TensorDictBase, action: NestedKey) -> NestedKey | None:
        """Where `batch` has the mask of `action`, or the list of its legal values."""
        if self.spaces and action not in self.spaces:  # a continuous action beside a discrete one
            return None
        path = parts(action)
        usual = [
            join(*path[:at], name, *rest)
            for name in ("action_mask", BITMASK, INDICES)
            for at in reversed(range(len(path)))
            for rest in (path[at:], path[at + 1 :])
        ]
        usual = [key for key in usual if key not in self.masks.values()]  # those may be another action's
        keys = [self.masks[action], *usual] if action in self.masks else usual
        found = {key for key, _ in tensors(batch)}
        return next((key for key in keys if key in found), None)


def actions_of(env: Any) -> Actions:
    spaces = {}
    for key in () if env is None else env.action_keys:
        with suppress(ShapeError):  # agents with different spaces in one group
            if (space := find_space(env, key)) is not None:
                spaces[key] = space.within(len(env.batch_size))
    for key, entry in (masks := {} if env is None else stored_masks(env)).items():
        if key in spaces and entry.parent in spaces:
            spaces[key] = spaces[key].given(spaces[entry.parent].given(None))
    return Actions(spaces, {key: join(entry.key) for key, entry in masks.items()})


class Subject(NamedTuple):
    """One action group of a batch."""

    batch: TensorDictBase
    probe: Inspection
    known: Actions
    wrapped: Any = None  # private copies of the loss, with and without `wrap`. None with no supported loss
    plain: Any = None
    is_wrapped: bool = False  # the user's loss is
    is_as_declared: bool = False  # no loss says what shape the action needs, and it has that of its spec


def of_loss(batch: TensorDictBase, loss: Any, known: Actions) -> Subject:
    wrapped = wrap_module(copied(loss))
    with isolated():
        probe = Inspection(batch, wrapped, restart=is_wrapped(loss))
    return Subject(batch, probe, known, wrapped, unwrap(copied(loss)), is_wrapped(loss))


def of_each_action(batch: TensorDictBase, env: Any, known: Actions) -> Iterator[Subject]:
    """With no loss to name them, the actions are the environment's and those that are called "action"."""
    named = [] if env is None else env.action_keys
    for key, action in tensors(batch):
        if (key in named or parts(key)[-1] == "action") and parts(key)[0] != "next":
            mask_key, log_prob = known.mask_key(batch, key), join(*parts(key)[:-1], "action_log_prob")
            is_table = key in known.spaces and known.spaces[key].parent is not None
            if mask_key is not None and (is_table or is_encoded(batch, mask_key)):
                mask_key = None  # no distribution takes it as it is, so only `stored_choices` reads it
            mask = None if mask_key is None else batch[mask_key]
            kind = _kind(action, mask, batch.get(log_prob, None), known.spaces.get(key))
            spec = env.full_action_spec_unbatched[key] if key in named else None
            fits, data = spec is not None and action.shape[batch.ndim :] == spec.shape, batch
            if fits and key in known.spaces and len(known.spaces[key].heads) > 1 and log_prob not in batch:
                # The cells of a grid are not agents.
                data = batch.copy().set(key, action.flatten(batch.ndim + len(known.spaces[key].rows)))
            probe = Inspection(data, None, Head(key, log_prob, kind, mask_key))
            yield Subject(batch, probe, known, is_as_declared=fits)


def is_encoded(batch: TensorDictBase, key: NestedKey) -> bool:
    """Whether the entry is a bitmask, or lists the legal actions padded with -1, and so holds no flags."""
    if BITMASK in parts(key):
        return True
    entry = batch[key]
    is_signed = entry.dtype.is_signed and not entry.is_floating_point()
    return is_signed and (INDICES in parts(key) or ("mask" not in str(key) and bool((entry > 1).any())))


def _kind(action: Tensor, mask: Tensor | None, log_prob: Any, space: Space | None) -> str:
    if mask is None or (space is not None and (space.heads or space.is_binary)):
        return "other"
    may_be_one_hot = mask.shape[-1] > 1 or (space is not None and isinstance(space.spec, OneHot))
    if may_be_one_hot and squeezed(action.shape) == squeezed(mask.shape):
        return "one-hot"
    is_summed = isinstance(log_prob, Tensor) and log_prob.numel() < action.numel()  # over a grid's cells
    return "index" if squeezed(action.shape) == squeezed(mask.shape[:-1]) and not is_summed else "other"


def refusal(error: ShapeError) -> Finding:
    effect = "A wrapped loss refuses this. Plain TorchRL raises far from the cause, or trains on a broadcast."
    found, fix = (" ".join(text.split()) for text in (error.found, error.fix))
    return Finding("shape", error.entry or "batch", found, effect, fix)
