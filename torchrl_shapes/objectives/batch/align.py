"""Applies a plan to one batch: takes its views, reads its masks, and aligns what the networks write."""

from collections.abc import Callable
from dataclasses import dataclass
from math import nan, prod
from typing import Any, NamedTuple, TypeVar, cast

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from torch import Tensor

from ... import values
from ..._private import version
from ..._tensors import PADDING, any_agent, keep, label, lookup, rows_for, spread
from ..._versions import LOSS_MASK_KEYS
from ...errors import ShapeError
from ...shapes import Shape, fit, width
from ..processes import Group
from . import padding, recurrent
from .networks import run_step
from .plan import Entry, Plan

_Result = TypeVar("_Result")


class Change(NamedTuple):
    """An entry that aligning changed."""

    key: NestedKey
    aligned: Tensor
    given: Tensor
    version: int


@dataclass
class Batch:
    """What one call of a loss knows besides its plan."""

    plan: Plan
    inputs: TensorDictBase  # the caller's batch in its own shapes, cleaned for the networks
    entries: dict[NestedKey, Tensor]  # each entry of the plan, aligned
    critic_rows: Tensor | None  # bool `[*S]`: the rows that no loss mask excludes. None for all
    policy_rows: Tensor | None  # those of them in which a player decides
    flags: list[Tensor]  # True for a bad value that could not be refused without a host sync
    changes: list[Change]
    met: dict[NestedKey, Entry]  # the action masks and network outputs that were aligned
    for_user: bool  # a method that a user wrote computes the loss
    data: Any = None  # the TensorDict that the running method and its networks write to
    group: Group | None = None
    checks_actions: bool = True  # a stored action that is out of range or forbidden is an error

    # For a method that is not ours.
    checked: tuple[NestedKey, ...] = ()  # the stored actions that were checked
    target: Tensor | None = None  # these two, of each row, are for masked metrics
    entropy: Tensor | None = None
    ran_inner_forward: bool = False  # a user's `forward` called the one below it
    is_checkpointed: bool = False  # a network ran under `checkpoint`, and will again during backward
    whole: "Batch | None" = None  # if a user's method picked these rows from it

    def valid_in(self, size: Shape) -> Tensor | None:
        """`critic_rows`, if `size` is this batch's. A loss may also run a network on some of the rows."""
        return self.critic_rows if size == self.plan.batch else None

    def scored_in(self, size: Shape) -> Tensor | None:
        """The same for `policy_rows`, outside which we make up a policy's parameters, unless `for_user`."""
        return self.policy_rows if size == self.plan.batch and not self.for_user else None


def align(plan: Plan, data: TensorDictBase, for_user: bool = False, restarts: bool = True) -> Batch:
    """Give the entries of `data` the shapes of `plan`. Until `blank`, excluded rows hold anything."""
    flags: list[Tensor] = []
    entries, changes, valid, inputs = {}, [], None, data
    if restarts and plan.memories and plan.finds_order:
        inputs = data = recurrent.with_starts(plan.memories, data, flags)
    if plan.restarts_next and plan.memories:
        inputs = data = recurrent.with_next_starts(plan.memories, data)
    for entry in plan.masks:
        mask = data.get(entry.key)
        mask = mask if entry.is_ready else _flags(entry.key, conformed(plan, entry, mask), flags)
        entries[entry.key], valid = mask, mask if valid is None else valid & mask
    if valid is not None and values.is_free_to_read(valid) and valid.all():
        valid = None
    if valid is not None and plan.is_row_wise and not for_user:
        needed = padding.needed_steps(data, valid, bool(plan.memories), plan.needs_steps)
        inputs = padding.with_copies(data, valid, needed, plan.inputs, entries)
    elif valid is not None:
        inputs = padding.without_nan(data, valid, None if for_user else plan.inputs)
    for entry in plan.entries:
        given = inputs.get(entry.key)
        if entry.role != "mask":
            entries[entry.key] = given if entry.is_ready else _converted(plan, entry, given)
        if not entry.is_ready and entries[entry.key] is not given:
            changes.append(Change(entry.key, entries[entry.key], given, version(entries[entry.key])))
    batch = Batch(plan, inputs, entries, valid, valid, flags, changes, {}, for_user)
    if plan.turn is not None:
        _require_each_player(plan, plan.turn)
        batch.policy_rows = _flags(plan.turn.key, keep(valid, entries[plan.turn.key]), flags)
    if plan.float_masks:
        _refuse_additive_masks(batch)
    return batch


def blank(batch: Batch) -> Batch:
    """Make the entries harmless in excluded rows, for any code but our fused ops."""
    plan, valid = batch.plan, batch.critic_rows
    if batch.policy_rows is None:
        return batch
    for entry in plan.entries:
        old = new = batch.entries[entry.key]
        if entry.role in ("action", "log_prob") and not batch.for_user:
            new = zero_excluded(plan, entry, old, batch.policy_rows)  # an unplayed move may be anything
        elif valid is None or entry.role in ("mask", "turn", "flag"):
            continue
        elif not (batch.for_user or (entry.role == "signal" and plan.needs_steps)):
            new = zero_excluded(plan, entry, old, valid)
        elif old.is_floating_point() or entry.role == "action":  # a real step may be read all the same
            new = keep(spread(_rows_of(plan, entry, valid, old), old) | _is_real(batch, entry, old), old)
        if new is not old:
            set_entry(batch, entry.key, new, batch.inputs.get(entry.key))
    return batch


def _is_real(batch: Batch, entry: Entry, tensor: Tensor) -> Tensor:
    """Whether each number is one that a step could hold."""
    if entry.role != "action" or (head := batch.plan.head(entry.key)).kind != "index":
        return tensor.isfinite()
    mask = batch.inputs.get(head.mask, None) if head.is_mask_known and head.mask is not None else None
    return (tensor >= 0) & (mask is None or tensor < width(mask.shape, batch.plan.batch, entry.agents))


def _rows_of(plan: Plan, entry: Entry, rows: Tensor, tensor: Tensor) -> Tensor:
    """A team's number counts in each step that has a valid agent."""
    is_teams = entry.key in plan.team_wide or tensor.shape[: rows.ndim] != rows.shape
    return any_agent(rows, plan.batch) if is_teams else rows


def zero_excluded(plan: Plan, entry: Entry, tensor: Tensor, rows: Tensor) -> Tensor:
    """An aligned entry with 0, or the first action, outside `rows`."""
    if entry.role == "action" and plan.head(entry.key).kind == "one-hot":
        first = torch.arange(tensor.shape[-1], device=tensor.device) == 0
        return torch.where(spread(rows, tensor), tensor, first)
    return keep(_rows_of(plan, entry, rows, tensor), tensor)


def set_entry(batch: Batch, key: NestedKey, aligned: Tensor, given: Tensor) -> None:
    batch.entries[key] = aligned
    others = [x for x in batch.changes if x.key != key]
    batch.changes = [*others, Change(key, aligned, given, version(aligned))]


def with_entries(batch: Batch) -> TensorDictBase:
    """A shallow copy of the inputs, with the aligned entries."""
    data = batch.inputs.copy()
    for change in batch.changes:
        data.set(change.key, change.aligned)
    return data


def as_padding(batch: Batch, data: TensorDictBase) -> TensorDictBase:
    """`data`, with the excluded steps marked for the loss's own estimator, whatever mask the loss has."""
    if batch.critic_rows is None or data.batch_size != batch.plan.batch:
        return data
    if all([entry.key in LOSS_MASK_KEYS for entry in batch.plan.masks]):
        return data
    valid, given = any_agent(batch.critic_rows, batch.plan.batch), data.get(PADDING, None)
    return data.copy().set(PADDING, valid if given is None else keep(valid, given))


def restored(batch: Batch, data: TensorDictBase, keys: list[NestedKey] | None = None) -> TensorDictBase:
    """`data`, or a shallow copy in which the aligned entries among `keys` are the caller's again."""
    stored = as_stored(batch, data, keys or list(batch.entries))
    return data.copy().update(stored) if stored else data


def as_stored(batch: Batch, data: TensorDictBase, keys: list[NestedKey]) -> dict[NestedKey, Tensor]:
    """Those entries of `data` among `keys` that we aligned, in the form that the caller stored."""
    found, ndim = {}, len((batch.whole or batch).plan.batch)
    for key in keys if batch.changes else []:
        tensor = lookup(data, key)
        for change in batch.changes if isinstance(tensor, Tensor) else []:
            rest, stored = change.aligned.shape[ndim:], change.given.shape[ndim:]
            is_reshaped = tensor.shape[data.ndim :] == rest != stored and prod(rest) == prod(stored)
            if tensor is change.aligned and version(tensor) == change.version:
                found[key] = change.given
            elif key == change.key and is_reshaped:  # the loss moved its rows, or edited it
                found[key] = tensor.reshape(data.shape + stored)
    return found


def run_network(
    batch: Batch, network: Any, data: TensorDictBase, call: Callable[[TensorDictBase], Any] | None = None
) -> Any:
    """Run `network` on `data`, through any `call`, in a way that excluded rows cannot upset."""
    plan, valid = batch.plan, batch.critic_rows
    if valid is None or (plan.is_row_wise and not batch.for_user) or data.batch_size != plan.batch:
        return run_step(network, data) if call is None else call(data)
    call = call or (lambda inputs: run_step(network, inputs))
    return padding.run_as_stored(network, call, data, valid, plan.needs_steps, batch.flags)


def conform(
    key: NestedKey, tensor: Tensor, batch: Shape, agents: Shape, event: Shape, share: bool = True
) -> Tensor:
    """Return `tensor` as `[*batch, *agents, *event]`. With `share`, a team-wide one is expanded."""
    target = (*batch, *agents, *event)
    if tensor.shape == target:
        return tensor
    view = fit(label(key), tensor.shape, batch, agents, event, share)
    return tensor.reshape(view) if view == target else tensor.reshape(view).expand(target)


def conformed(plan: Plan, entry: Entry, tensor: Tensor) -> Tensor:
    share = entry.role not in ("action", "log_prob")
    return conform(entry.key, tensor, plan.batch, entry.agents, entry.event, share)


def meet(
    batch: Batch, key: NestedKey, tensor: Tensor, size: Shape, agents: Shape, event: Shape, share: bool = True
) -> Tensor:
    """`conform`, for a tensor that turns up while the networks run."""
    batch.met[key] = Entry(key, "scalar", event, True, agents, tuple(tensor.shape)[len(size) :])
    return conform(key, tensor, size, agents, event, share)


def action_mask(batch: Batch, key: NestedKey, mask: Tensor, size: Shape, agents: Shape, n: int) -> Tensor:
    """Return an action mask as bool `[*size, *agents, n]`. Excluded rows may hold anything."""
    mask = meet(batch, key, mask, size, agents, (n,))
    if mask.dtype != torch.bool and (valid := batch.valid_in(size)) is not None:
        mask = torch.where(spread(valid, mask), mask, mask != 0)
    return _flags(key, mask, batch.flags)


def _flags(key: NestedKey, mask: Tensor, flags: list[Tensor]) -> Tensor:
    mask, odd = values.read_mask(mask, label(key))
    flags += [] if odd is None else [odd]
    return mask


def _refuse_additive_masks(batch: Batch) -> None:
    """An additive mask that forbids nothing is all zeros, and would leave the policy no gradient."""
    plan, rows, is_empty = batch.plan, batch.policy_rows, []
    for key in plan.float_masks:
        mask = batch.inputs.get(key)
        own = mask.new_ones(plan.batch, dtype=torch.bool) if rows is None else rows
        own = rows_for(own, mask, plan.batch)
        if mask.numel():
            is_empty.append(own.any() & ~((mask != 0).reshape(own.numel(), -1) & own.reshape(-1, 1)).any())
    batch.flags += [torch.stack(is_empty).all()] if is_empty else []
    if is_empty and values.may_check(batch.flags[-1]) and batch.flags.pop():
        raise ShapeError(
            f"{label(key)} {list(mask.shape)} is 0 throughout the rows that count, so no action is legal.",
            fix="Convert an additive mask (0 where allowed) with `mask == 0`.",
            entry=label(key),
        )


def flagged(flags: list[Tensor], out: _Result) -> _Result:
    """A loss's result, with NaN in the losses if a bad value could not be refused."""
    if not flags:
        return out
    factor = torch.where(torch.stack([flag.any() for flag in flags]).any(), nan, 1.0)
    if isinstance(out, Tensor):
        return cast(_Result, out * factor)
    if is_tensor_collection(out) or isinstance(out, dict):
        terms = cast(dict[str, Tensor], out)
        terms.update({name: x * factor for name, x in terms.items() if str(name).startswith("loss")})
    return out


def _require_each_player(plan: Plan, entry: Entry) -> None:
    if entry.key in plan.team_wide:
        raise ShapeError(
            f"turn_key names {label(entry.key)} {list(plan.shape(entry))}, with no flag for each player.",
            fix=f"Give it the shape {list(plan.batch + plan.agents)}, True where that player decides. "
            "ReadActionMask(turn_key=...) writes such an entry.",
            entry="turn_key",
        )


def _converted(plan: Plan, entry: Entry, tensor: Tensor) -> Tensor:
    tensor = conformed(plan, entry, tensor)
    if entry.role == "flag":
        return tensor.bool()
    if entry.role == "log_prob" and entry.event and plan.sums_log_probs:
        return tensor.flatten(-len(entry.event)).sum(-1)
    is_index = entry.role == "action" and plan.head(entry.key).kind == "index"
    return values.read_index(tensor) if is_index else tensor
