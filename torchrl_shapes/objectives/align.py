"""A batch whose entries have their planned shapes, and are harmless in the rows that a loss mask excludes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import nan, prod
from typing import Any, NamedTuple, TypeVar, cast

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from torch import Tensor
from torch.compiler import is_compiling

from .. import values
from .._private import version
from .._tensors import any_agent, keep, label, lookup, spread
from ..errors import ShapeError
from ..shapes import Shape, fit, width
from .masking import (
    Cleaning,
    GuardGradient,
    clean,
    clean_ragged,
    rows_of,
    run_despite_padding,
    without_padding,
)
from .networks import run_step
from .plan import Entry, Plan
from .processes import Group

_Result = TypeVar("_Result")
POLICY_ROWS, VALID_ROWS, TEAM_ROWS = range(3)


class Change(NamedTuple):
    """An entry that aligning changed."""

    key: NestedKey
    aligned: Tensor
    given: Tensor
    version: int


@dataclass
class AlignedBatch:
    """The batch of one call of a loss. It also aligns what the networks write during that call.

    Attributes:
        inputs: the caller's batch in its own shapes, with harmless excluded rows. Networks read this.
        entries: each entry of the plan, aligned.
        valid: bool `[*S]`, or None if no row is excluded.
        intact: the same, but None also if each excluded row is now a copy of a valid one.
        on_turn: the valid rows in which a player decides, or None if there are no turns.
        invalid: flags that are True for a bad value which could not be checked on the host.
        met: the shapes of the action masks and network outputs that were aligned.
        checked: the stored actions that were checked.
        logged: numbers for each row, from which an adapter takes masked metrics.
        finite_logits: the loss multiplies `probs` by `logits`, so masked slots must not hold `-inf`.
        checks_actions: a stored action that is out of range or forbidden is an error.
        ran_inner_forward: a user's `forward` called the one below it.
        is_checkpointed: a user's code ran a network under `checkpoint`, and will again during backward.
        handed_over: the `tensordict()` that a method which is not ours got.
        whole: the whole batch, if a user's method picked these rows from it.
        group: the processes that `valid_mean` covers.
    """

    plan: Plan
    inputs: TensorDictBase
    entries: dict[NestedKey, Tensor]
    valid: Tensor | None
    intact: Tensor | None
    on_turn: Tensor | None
    cleaning: Cleaning
    changes: list[Change]
    invalid: list[Tensor]
    met: dict[NestedKey, Entry]
    checked: list[NestedKey]
    logged: dict[str, Tensor]
    finite_logits: bool = False
    checks_actions: bool = True
    ran_inner_forward: bool = False
    is_checkpointed: bool = False
    handed_over: TensorDictBase | None = None
    whole: "AlignedBatch | None" = None
    group: Group | None = None

    @property
    def for_user(self) -> bool:
        """Whether a method that a user wrote computes the loss."""
        return self.cleaning.for_user

    @property
    def policy_mask(self) -> Tensor | None:
        """Bool `[*S]`: the rows of the policy's terms. None for all."""
        return self.valid if self.on_turn is None else self.on_turn

    def counts(self) -> Tensor:
        """`[3]`: the rows of the policy's terms, the valid rows, and the steps with any valid agent."""
        valid, plan = self.valid, self.plan
        if valid is None:
            valid = next(iter(self.entries.values())).new_ones(plan.batch + plan.agents, dtype=torch.bool)
        policy = valid if self.on_turn is None else self.on_turn
        return torch.stack([policy.sum(), valid.sum(), any_agent(valid, plan.batch).sum()])

    def tensordict(self) -> TensorDictBase:
        """A shallow copy of `inputs`, with the aligned entries."""
        data = self.inputs.copy()
        for change in self.changes:
            data.set(change.key, change.aligned)
        return data

    def owns(self, data: TensorDictBase) -> bool:
        """Whether `data` is `tensordict()`, or a shallow copy of it."""
        if data is self.handed_over:  # the entries of a lazy stack are new at each read
            return True
        return any(data.get(key, None) is tensor for key, tensor in self.entries.items())

    def restore(self, data: TensorDictBase, keys: list[NestedKey] | None = None) -> TensorDictBase:
        """`data`, or a shallow copy in which the aligned entries among `keys` are the caller's again."""
        stored = self.as_stored(data, keys or list(self.entries))
        return data.copy().update(stored) if stored else data

    def as_stored(self, data: TensorDictBase, keys: list[NestedKey]) -> dict[NestedKey, Tensor]:
        """Those entries of `data` among `keys` that we aligned, in the form that the caller stored."""
        found, ndim = {}, len((self.whole or self).plan.batch)
        for key in keys if self.changes else []:
            tensor = lookup(data, key)
            for change in self.changes if isinstance(tensor, Tensor) else []:
                rest, stored = change.aligned.shape[ndim:], change.given.shape[ndim:]
                if tensor is change.aligned and _version(tensor) == change.version:
                    found[key] = change.given
                elif (
                    key == change.key
                    and tensor.shape[data.ndim :] == rest != stored
                    and prod(rest) == prod(stored)
                ):
                    found[key] = tensor.reshape(data.shape + stored)  # the loss moved its rows, or edited it
        return found

    def intact_in(self, size: Shape) -> Tensor | None:
        """`intact`, if `size` is this batch's. A loss may also run a network on some of the rows."""
        return self.intact if size == self.plan.batch else None

    def filled_rows(self, size: Shape) -> Tensor | None:
        """`[*S]`: where False, a policy's parameters are made up. A user's method may read the real ones."""
        if self.for_user or size != self.plan.batch:
            return None
        return self.intact if self.on_turn is None else self.on_turn

    def zeroed(self, tensor: Tensor) -> Tensor:
        """A result `[*S, ...]` or `[*batch, ...]`, with 0 in the excluded rows."""
        return keep(rows_of(self.valid, tensor, self.plan.batch), tensor)

    def add_scalar(self, key: NestedKey, tensor: Tensor) -> None:
        """Align one more entry to `S + [1]`."""
        aligned = conform(key, tensor, self.plan.batch, self.plan.agents, (1,))
        self.entries[key] = aligned = aligned if self.for_user else self.zeroed(aligned)
        self.changes.append(Change(key, aligned, tensor, _version(aligned)))

    def run(
        self, network: Any, data: TensorDictBase, call: Callable[[TensorDictBase], Any] | None = None
    ) -> Any:
        """Run `network` on `data`, through any `call`, in a way that excluded rows cannot upset."""
        call, valid = call or partial(run_step, network), self.valid
        if valid is None or self.cleaning.replace or data.batch_size != self.plan.batch:
            return call(data)
        if not values.is_free_to_read(valid):  # a failure then surfaces as it is
            return call(data)
        masks = {key: self.entries[key] for key in self.plan.masks}
        replaced = partial(without_padding, masks=masks, valid=valid, needs_steps=self.cleaning.needs_steps)
        return run_despite_padding(network, call, data, replaced)

    def conform(
        self, key: NestedKey, tensor: Tensor, size: Shape, agents: Shape, event: Shape, share: bool = True
    ) -> Tensor:
        """`conform`, for a tensor that turns up while the networks run."""
        self.met[key] = Entry(key, "scalar", event, True, agents, tuple(tensor.shape)[len(size) :])
        return conform(key, tensor, size, agents, event, share)

    def action_mask(self, key: NestedKey, mask: Tensor, size: Shape, agents: Shape, n: int) -> Tensor:
        """Return an action mask as bool `[*size, *agents, n]`. Excluded rows may hold anything."""
        mask = self.conform(key, mask, size, agents, (n,))
        if mask.dtype != torch.bool and (intact := self.intact_in(size)) is not None:
            mask = torch.where(spread(intact, mask), mask, mask != 0)
        return _read_mask(mask, key, self.invalid)

    def guarded(self, output: Tensor, size: Shape) -> Tensor:
        """A network's `output [*S, ...]`, safe from the NaN that a user's maths may make in excluded rows."""
        if not self.for_user or not output.requires_grad:
            return output
        valid, whole = self.intact_in(size), self if self.whole is None else self.whole
        if valid is None and whole.intact is not None and prod(size) == prod(whole.plan.batch):
            # A copy that lost the masks. A wrong guess costs nothing, as finite gradients are never changed.
            valid = any_agent(whole.intact, whole.plan.batch).reshape(size)
        valid = rows_of(valid, output, size)
        return output if valid is None else GuardGradient.apply(output, spread(valid, output))

    def flagged(self, out: _Result) -> _Result:
        """A loss's result, with NaN in the losses if a bad value could not be refused."""
        if not self.invalid:
            return out
        factor = torch.where(torch.stack([flag.any() for flag in self.invalid]).any(), nan, 1.0)
        if isinstance(out, Tensor):
            return cast(_Result, out * factor)
        if is_tensor_collection(out) or isinstance(out, dict):
            terms = cast(dict[str, Tensor], out)
            terms.update({name: x * factor for name, x in terms.items() if str(name).startswith("loss")})
        return out


def align(data: TensorDictBase, plan: Plan, cleaning: Cleaning) -> AlignedBatch:
    """Give the entries of `data` the shapes of `plan`, and clean the rows that its loss masks exclude."""
    masks: dict[NestedKey, Tensor] = {}
    invalid: list[Tensor] = []
    valid = on_turn = intact = None
    for entry in plan.entries:
        if entry.role == "mask":
            masks[entry.key] = mask = _read_mask(
                conformed(plan, entry, data.get(entry.key)), entry.key, invalid
            )
            valid = mask if valid is None else valid & mask
    if valid is not None and values.is_free_to_read(valid) and valid.numpy().all():
        valid = None
    inputs = data
    if valid is not None:
        cleaned, intact = clean(data, masks, valid, cleaning, [entry.key for entry in plan.entries])
        inputs = data.copy().update(cleaned)
        if not cleaning.replace:
            clean_ragged(inputs, valid, cleaning.keeps_sign)
    for entry in plan.entries:
        if entry.role == "turn":
            _require_each_player(plan, entry)
            on_turn = _read_mask(keep(valid, conformed(plan, entry, data.get(entry.key))), entry.key, invalid)

    entries, changes = {}, []
    for entry in plan.entries:
        given = inputs.get(entry.key)
        aligned = masks[entry.key] if entry.role == "mask" else _converted(plan, entry, given)
        if on_turn is not None and not cleaning.for_user and entry.role in ("action", "log_prob"):
            aligned = zero_invalid(
                plan, entry, aligned, on_turn
            )  # a move that was never played may be anything
        elif intact is not None and entry.role in ("action", "log_prob", "scalar"):
            aligned = (
                _in_range(plan, entry, aligned, intact, data)
                if cleaning.for_user
                else zero_invalid(plan, entry, aligned, intact)
            )
        entries[entry.key] = aligned
        if aligned is not given:
            changes.append(Change(entry.key, aligned, given, _version(aligned)))
    return AlignedBatch(plan, inputs, entries, valid, intact, on_turn, cleaning, changes, invalid, {}, [], {})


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


def _read_mask(mask: Tensor, key: NestedKey, invalid: list[Tensor]) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    mask, odd = values.read_mask(mask, label(key))
    invalid += [] if odd is None else [odd]
    return mask


def _require_each_player(plan: Plan, entry: Entry) -> None:
    if entry.key in plan.team_wide:
        raise ShapeError(
            f"turn_key names {label(entry.key)} {list(plan.shape(entry))}, with no flag for each player.",
            fix=f"Give it the shape {list(plan.batch + plan.agents)}, True where that player decides. "
            "ReadActionMask(turn_key=...) writes such an entry.",
            entry="turn_key",
        )


def _version(tensor: Tensor) -> int:
    return 0 if is_compiling() else version(tensor)


def _converted(plan: Plan, entry: Entry, tensor: Tensor) -> Tensor:
    tensor = conformed(plan, entry, tensor)
    if entry.role == "flag":
        return tensor.bool()
    if entry.role == "log_prob" and entry.event and plan.sums_log_probs:
        return tensor.flatten(-len(entry.event)).sum(-1)
    is_index = entry.role == "action" and plan.head(entry.key).kind == "index"
    return values.read_index(tensor) if is_index else tensor


def zero_invalid(plan: Plan, entry: Entry, tensor: Tensor, intact: Tensor) -> Tensor:
    """An aligned entry with 0, or the first action, in the excluded rows."""
    if entry.role == "action" and plan.head(entry.key).kind == "one-hot":
        first = torch.arange(tensor.shape[-1], device=tensor.device) == 0
        return torch.where(spread(intact, tensor), tensor, first)
    return keep(rows_of(intact, tensor, plan.batch), tensor)


def _in_range(plan: Plan, entry: Entry, tensor: Tensor, intact: Tensor, data: TensorDictBase) -> Tensor:
    """An aligned entry in which, of the excluded rows, only an index that names no action becomes 0."""
    head = plan.head(entry.key) if entry.role == "action" else None
    if head is None or head.kind != "index":
        return tensor
    is_real = tensor >= 0
    if head.is_mask_known and head.mask is not None and (mask := data.get(head.mask, None)) is not None:
        is_real = is_real & (tensor < width(mask.shape, plan.batch, entry.agents))
    return torch.where(spread(intact, tensor) | is_real, tensor, 0)
