"""The transform that gets an environment's action mask into the data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Bounded, Categorical, Composite, OneHot
from torchrl.envs import EnvBase, OpenSpielWrapper, PettingZooWrapper, RenameTransform, Transform

from .._private import ENV_STEP
from .._tensors import join, label, parts, spread
from ..errors import ShapeError, warn
from .actions import BufferGuard, is_changed, is_forbidden, may_add_start, send
from .environments import base_env, drawing_envs, holds_others, outer_key, reset_rows, resets_itself
from .forms import index_dtype, to_indices, to_mask, warn_if_padded
from .gym_spaces import refuse_unrunnable
from .openspiel import StepRewards
from .parents import any_row, chosen_row, find_parents, read_given, refuse_unforeseen_tables
from .pettingzoo import read_masks_first
from .sources import Moment, find_source, keep_info
from .spaces import Space, SpecMasker, expanded, spec_mask_shape
from .stateless import draw_from_the_states
from .targets import Stored, Target, discrete_spaces, find_targets, share
from .turns import read_turn

_FORBIDDEN = (
    "The mask forbids {} = {}, which is played all the same. Give the policy the mask. A copy of the action "
    "spec has none, or an old one: use init_random_frames in place of policy=None, leave cache_specs on, and "
    "leave safe off."
)


class _Plan:
    """All that can be decided once for an environment, so that a step only reads and writes."""

    def __init__(self, env: EnvBase, base: EnvBase, targets: list[Target], spaces: list[Space]) -> None:
        self.base, self.targets, self.holds_others = base, targets, holds_others(base)
        self.sent = [x for x in spaces if isinstance(x.spec, OneHot) or is_changed(x)]  # on their way in
        self.legal: dict[NestedKey, Tensor] = {}  # the latest masks, against which actions are checked
        self.maskers: dict[NestedKey, list[SpecMasker]] = {}
        self.guard = BufferGuard(self.maskers)
        self.takes_any_batch = not base.batch_locked and not env.batch_size  # its specs describe one state
        self.has_several_actions = len(discrete_spaces(env)) > 1
        self.is_watched = base.batch_locked and not isinstance(base, OpenSpielWrapper)  # for illegal actions

    def fitted(self, space: Space, data: TensorDictBase) -> Space:
        """`space`, for the batch of `data`."""
        if not (batch := tuple(data.batch_size)):
            return space
        return replace(space.repeated(batch), spec=expanded(space.spec, batch))


class ReadActionMask(Transform):
    """Write the mask of legal actions beside each observation, as bool, and keep the action spec masked.

    The mask is taken from the first of these that the environment has: an entry of its observation or state,
    Gymnasium's `info`, an `action_masks()` method, the action spec. It is stored as `[*batch, n]`, or
    `[*batch, sum(nvec)]` for multi-discrete actions, in the same group as the action. If it masks several
    actions of one group, or the observation holds a dict of masks, the entries are nested, such as
    `("action_mask", "move")`. A table of masks, with a row for each value of another action, is stored as
    `[*batch, rows, n]`.

    Args:
        key: The mask's name, in the observation or `info` and in the data.
        action_key: The action that it masks. By default every discrete action.
        turn_key: Also write this entry in each action's group, as bool `[*batch]`: True for the player on
            turn. For OpenSpiel and PettingZoo. Give the same key to `wrap`.
        max_legal: Write the legal actions in place of the mask, as `[*batch, max_legal]` in the narrowest
            integer dtype, padded with -1. A state with more is an error.
        indices_key: The name of that entry.
        given: For an action whose mask is a table, the action that picks the row: `{"target": "kind"}`. By
            default it is the one other action of the group with a value for each row. A table that no spec
            shows, as in `info`, must be named here.

    Example:
        >>> from torchrl.envs import GymEnv
        >>> from torchrl_shapes import ReadActionMask
        >>> env = GymEnv("Taxi-v4", categorical_action_encoding=True).append_transform(ReadActionMask())
        >>> env.reset()["action_mask"].shape
        torch.Size([6])
    """

    # Older pickles lack these.
    turn_key: NestedKey | None = None
    max_legal: int | None = None
    indices_key = "legal_actions"
    given: dict[NestedKey, NestedKey] | None = None
    _has_warned = False

    def __init__(
        self,
        key: str = "action_mask",
        *,
        action_key: NestedKey | None = None,
        turn_key: NestedKey | None = None,
        max_legal: int | None = None,
        indices_key: str = "legal_actions",
        given: Mapping[NestedKey, NestedKey] | None = None,
    ) -> None:
        super().__init__()
        if max_legal is not None and (not isinstance(max_legal, int) or max_legal < 1):
            raise ShapeError(
                f"max_legal is {max_legal!r}.", fix="Give a whole number from 1 up.", entry="max_legal"
            )
        self.turn_key, self.max_legal, self.indices_key = turn_key, max_legal, indices_key
        self.key, self.action_key, self.given = key, action_key, read_given(given)
        self._plan: _Plan | None = None
        self._last_masks: dict[NestedKey, Tensor] = {}  # for partial resets, and for draws from tables
        self._has_stepped = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plan": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        old = state.pop("_targets", ())  # in pickles from 0.1.0
        last = {x.action_key: x.last for x in old if x.last is not None}
        super().__setstate__({"_plan": None, "_last_masks": last} | state)

    def set_container(self, container: Transform | EnvBase) -> None:
        super().set_container(container)
        self._plan, self._last_masks = None, {}
        try:
            base = base_env(self.container)
        except ValueError:  # a Compose that has no environment yet
            return
        refuse_unrunnable(base, self.key)
        if isinstance(self.container, EnvBase):
            # A rollout looks up rand_action before anything has made the plan.
            draw_from_the_states(self.container, _stored, has_tables=None)
        if isinstance(base, PettingZooWrapper) and self.key == "action_mask":
            read_masks_first(base, self.action_key)

    def empty_cache(self) -> None:
        super().empty_cache()
        self._plan = None

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise RuntimeError("ReadActionMask reads from an environment. Use env.append_transform(...).")

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        device = observation_spec.device
        for target in self._planned().targets:
            *rows, n = target.space.mask_shape
            observation_spec[target.mask_key] = _spec_of_mask(target, device)
            if self.max_legal is not None:
                if target.state is None:
                    _remove(observation_spec, target)
                indices = Bounded(-1, n - 1, (*rows, self.max_legal), device, index_dtype(n))
                observation_spec[target.list_key(self.indices_key)] = indices
            if self.turn_key is not None:
                flags = Categorical(2, target.space.rows, device, torch.bool)
                observation_spec[target.beside(self.turn_key)] = flags
        return observation_spec

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        for target in self._planned().targets:
            if target.state is not None:
                state_spec[target.mask_key] = _spec_of_mask(target, state_spec.device)
        return state_spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        for target in self._planned().targets:
            if spec_mask_shape(action_spec[target.space.key]) is None:
                action_spec[target.space.key] = target.space.spec.clone()
        return action_spec

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        plan = self._planned()
        given = tensordict.copy() if plan.sent else tensordict
        for space in plan.sent:
            send(plan.fitted(space, tensordict) if plan.takes_any_batch else space, tensordict, plan.guard)
        for target in plan.targets:
            if not self._has_warned:
                self._warn_if_forbidden(plan, target, given)
            if target.state is not None:
                _restore_state(plan, target, tensordict)
        return tensordict

    def _warn_if_forbidden(self, plan: _Plan, target: Target, data: TensorDictBase) -> None:
        action, mask = data.get(key := target.space.key, None), plan.legal.get(key)
        # A partial step leaves some actions unplayed.
        if action is None or mask is None or not action.is_cpu or (plan.holds_others and "_step" in data):
            return
        if (parent := target.space.parent) is not None:
            mask = chosen_row(mask, data.get(parent.key), target.space)
        if is_forbidden(target.space, action, mask, plan.has_several_actions):
            self._has_warned = True
            warn(_FORBIDDEN.format(label(key), action.tolist()))

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        base = base_env(self.container)
        keep_info(base)
        plan = self._planned()
        for target in plan.targets:
            if target.state is not None and tensordict is not None:
                _restore_state(plan, target, tensordict := tensordict.copy())
        if self._has_stepped and resets_itself(base) and (tensordict is None or "_reset" not in tensordict):
            # Unless told that all are reset, TorchRL puts back the observations from before the reset.
            tensordict = TensorDict({}, base.batch_size) if tensordict is None else tensordict.copy()
            tensordict["_reset"] = torch.ones(*base.batch_size, 1, dtype=torch.bool)
        return tensordict

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        plan, batch = self._planned(), tensordict_reset.batch_size
        rows = reset_rows(plan.base, tensordict, batch) if batch else None
        return self._write(plan, Moment(plan.base, tensordict, tensordict_reset, rows, is_step=False))

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        plan = self._planned()
        if not self._has_stepped:
            self._has_stepped = True
        rows = tensordict.get("_step", None) if plan.holds_others else None
        return self._write(plan, Moment(plan.base, tensordict, next_tensordict, rows, is_step=True))

    def _write(self, plan: _Plan, now: Moment) -> TensorDictBase:
        data = now.data
        for target in plan.targets:
            space = plan.fitted(target.space, data) if plan.takes_any_batch else target.space
            name, found = self._read(target, now)
            try:
                mask = to_mask(found, space, name)
            except ShapeError:
                if space.parent is None:
                    refuse_unforeseen_tables(self.parent, plan.targets, lambda x: self._read(x, now)[1])
                raise
            if space is target.space and (data.batch_size or space.parent):
                if now.rows is not None and (last := self._last_masks.get(space.key)) is not None:
                    mask = torch.where(spread(now.rows.to(mask.device), mask), mask, last.to(mask.device))
                self._last_masks[space.key] = mask.clone()
            if self.max_legal is None or target.state is not None:
                data.set(target.mask_key, mask)
            elif target.nesting:
                _remove(data, target)
            else:
                data.pop(target.mask_key, None)
            if self.max_legal is not None:
                data.set(target.list_key(self.indices_key), to_indices(mask, self.max_legal))
            if self.turn_key is not None:
                key = target.beside(self.turn_key)
                data.set(key, read_turn(now.base, data, key))
            if space.key not in plan.maskers:
                plan.maskers[space.key] = self._maskers(target)
                warn_if_padded(mask, space, name)
            # A stateless environment may be given any state, and OpenSpiel refuses an illegal move itself.
            if mask.is_cpu and plan.is_watched and target.state is None and space.start is None:
                plan.legal[space.key] = mask.clone()
            if space.parent is not None:
                mask = any_row(mask, space)
            for masker in plan.maskers[space.key]:
                masker(mask)
        return data

    def _read(self, target: Target, now: Moment) -> tuple[str, Any]:
        target.source = target.source or find_source(target, now, target.list_key(self.indices_key))
        return target.source(target, now)

    def _maskers(self, target: Target) -> list[SpecMasker]:
        key = outer_key(self.container, self.parent, target.space.key)
        specs = [env.full_action_spec.get(key, None) for env in drawing_envs(self.container)]
        return [SpecMasker(spec, target.narrows) for spec in specs]

    def _planned(self) -> _Plan:
        if self._plan is None:
            parent, base = self.parent, base_env(self.container)
            targets = find_targets(parent, self.key, self.indices_key, self.action_key)
            earlier = [x for x in _stored(parent) if join(x.key) in parent.observation_spec.keys(True, True)]
            for target in targets:
                lists = [] if self.max_legal is None else [target.list_key(self.indices_key)]
                share(target, [target.mask_key, *lists], earlier)
            spaces = [target.space for target in targets]
            find_parents(parent, targets, self.given)
            if self.max_legal is not None and any(n != x.mask_shape[-1] for x in spaces for n in x.nvec):
                raise ShapeError(
                    "max_legal lists the actions of one head, but the action has several.",
                    fix="Leave it out, and store the mask.",
                    entry="max_legal",
                )
            for at, space in enumerate(spaces):
                if space.start is not None and not may_add_start(self.container, space):
                    spaces[at] = replace(space, start=None)
            if isinstance(base, OpenSpielWrapper):
                vars(base).setdefault(ENV_STEP, StepRewards(base))
            self._plan = _Plan(parent, base, targets, spaces)
            draw_from_the_states(self.container, _stored, any(x.space.parent for x in targets))
        return self._plan


def stored_masks(env: EnvBase) -> dict[NestedKey, Stored]:
    """For each action that a `ReadActionMask` of `env` serves, the last entry that masks it."""
    return {x.action: x for x in _stored(env)}


def _stored(env: EnvBase) -> list[Stored]:
    """What the transforms of `env` write, in their order, and under the names that it has in the end."""
    found: list[Stored] = []
    for module in env.modules():
        if isinstance(module, ReadActionMask):
            is_list = module.max_legal is not None
            for target in module._planned().targets:
                key = target.list_key(module.indices_key) if is_list else target.mask_key
                action, parent = outer_key(env, module.parent, target.space.key), target.space.parent
                parent_key = parent and outer_key(env, module.parent, parent.key)
                found.append(Stored(key, action, target, is_list, parent_key, module._last_masks))
        elif isinstance(module, RenameTransform) and not module.create_copy:
            for old, new in zip(map(parts, module.in_keys), map(parts, module.out_keys), strict=True):
                for at, x in enumerate(found):
                    found[at] = x._replace(key=new + x.key[len(old) :]) if x.key[: len(old)] == old else x
    return found


def _remove(holder: Composite | TensorDictBase, target: Target) -> None:
    """Remove the mask, and each dict of masks that it leaves empty: a `SerialEnv` refuses an empty spec."""
    for end in range(len(target.mask_key), len(target.group), -1):
        found = holder.get(key := target.mask_key[:end], None)
        if found is not None and (key == target.mask_key or found.is_empty()):
            del holder[key]


def _spec_of_mask(target: Target, device: torch.device | None) -> Binary:
    return Binary(target.space.mask_shape[-1], target.space.mask_shape, device, torch.bool)


def _restore_state(plan: _Plan, target: Target, data: TensorDictBase) -> None:
    """Give the environment its mask back in the shape and dtype of its own spec."""
    assert target.state is not None
    if (mask := data.get(target.entry, None)) is None:
        return
    shape = data.batch_size + target.state.shape if plan.takes_any_batch else target.state.shape
    if mask.numel() == 2 * shape.numel():  # Gymnasium's 0, 1 and 2
        pairs = mask.reshape(-1, 2)
        mask = pairs[:, 1].long() + pairs.all(-1)
    if mask.numel() == shape.numel():
        data.set(target.entry, mask.reshape(shape).to(target.state.dtype))
