"""One call of a wrapped loss: its aligned batch, and the way back to what the networks expect."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import nan
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDictBase
from torch import Tensor
from torch.compiler import is_compiling
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import TD0Estimator

from .. import values
from .._upstream import in_transform
from ..errors import ShapeError
from ..shapes import Shape, solid
from . import excluded
from .heads import Head, label
from .junk import is_sound, without_junk, written
from .layout import Entry, Layout, conform, loss_mask_keys
from .networks import is_known
from .recurrent import networks_of
from .table import Needs


def dense(data: TensorDictBase) -> TensorDictBase:
    """A lazy stack makes a new tensor at each read, which is slow and hides which entries were aligned."""
    if isinstance(data, LazyStackedTensorDict):
        with suppress(RuntimeError):  # a ragged one must stay lazy
            return data.contiguous()
    return data


class Call:
    """The state of one call.

    Attributes:
        inputs: the caller's batch in its own shapes, less the junk in excluded rows. Networks read this.
        data: the same with the loss's entries aligned. TorchRL's maths reads this.
        valid: bool `[*S]`, or None if no row is excluded.
        shared: the keys of entries and outputs that were team-wide.
        seen: per-row values, kept to compute metrics over the valid rows.
        met: for masks and network outputs, the shape after the batch dims, and the agents and event due.
    """

    def __init__(
        self,
        data: TensorDictBase,
        layout: Layout,
        keys: Any = None,
        reads_logits: bool = False,
        needs_steps: bool = True,
        networks: Sequence[Any] | None = None,
    ) -> None:
        self.layout, self.keys, self.reads_logits = layout, keys, reads_logits
        self.shared: list[NestedKey] = []
        self.seen: dict[str, Any] = {}
        self.met: dict[NestedKey, tuple[Shape, Shape, Shape]] = {}
        self._suspects: list[Tensor] = []  # True for bad values that could not be checked
        self.masks = {entry.key: self._read_mask(entry) for entry in layout.entries if entry.role == "mask"}
        self.valid: Tensor | None = None
        for mask in self.masks.values():
            self.valid = mask if self.valid is None else self.valid & mask
        if self.valid is not None and values.is_free_to_read(self.valid) and self.valid.all():
            self.valid = None
        self.inputs, self._needs_steps, self._may_retry = data, needs_steps, False
        if self.valid is not None:
            known = networks is not None and all([is_known(network) for network in networks])  # noqa: C419
            self.inputs = without_junk(data, self.masks, self.valid, needs_steps, known)
            self._may_retry = not known and not is_compiling() and not in_transform()
        self.data = self.inputs.copy()
        self.aligned: dict[NestedKey, Tensor] = {}
        self.checks_actions = True  # `check` turns it off, to count bad actions and carry on
        self.is_mended = False
        self.is_stock = networks is not None  # the method that runs is TorchRL's own
        self._checked: list[NestedKey] = []
        self._moved: list[tuple[Tensor, Tensor]] = []
        for entry in layout.entries:
            if self.valid is not None:
                entry = entry._replace(tensor=self.inputs.get(entry.key))
            self.aligned[entry.key] = aligned = self._align(entry)
            if aligned is not entry.tensor:
                self._moved.append((aligned, entry.tensor))
                self.data.set(entry.key, aligned)

    @staticmethod
    def of_loss(loss: Any, needs: Needs, data: TensorDictBase, is_stock: bool) -> "Call":
        data = dense(data)
        layout = Layout.of_loss(loss, needs, data, loss_mask_keys(loss, data))
        if needs.columns:
            needs_steps = data.get(loss.tensor_keys.advantage, None) is None
        else:
            needs_steps = loss.value_type not in (ValueEstimators.TD0, TD0Estimator)
        # A user's method may run networks that we do not know of.
        networks = networks_of(loss) if is_stock else None
        return Call(data, layout, loss.tensor_keys, needs.reads_logits, needs_steps, networks)

    def run(self, network: Callable[[TensorDictBase], Any], data: TensorDictBase) -> Any:
        """`network(data)`. If the excluded rows make it fail, it runs again with a valid row in each."""
        if not self._may_retry or self.valid is None or data.batch_size != self.layout.batch:
            return network(data)

        def attempt(inputs: TensorDictBase) -> tuple[Any, bool]:
            before, out = inputs.copy(), network(inputs)
            return out, is_sound(before, out if isinstance(out, TensorDictBase) else inputs)

        given, first = data.copy(), None
        with suppress(IndexError, RuntimeError, ValueError):  # a fault that is not the padding's comes again
            first, is_done = attempt(data)
            if is_done:
                return first
        clean = without_junk(given, self.masks, self.valid, self._needs_steps, True)
        before = clean.copy()
        second, is_done = attempt(clean)
        if first is not None and not is_done:
            return first
        data.update(written(before, clean))
        return data if second is clean else second

    def owns(self, data: TensorDictBase) -> bool:
        """Whether `data` is this call's aligned batch, or a shallow copy of it."""
        return any([data.get(key, None) is tensor for key, tensor in self.aligned.items()])  # noqa: C419

    def _read_mask(self, entry: Entry) -> Tensor:
        self.note_sharing(entry.key, entry.tensor)
        return self._as_bool(entry.key, self.layout.align(entry))

    def _as_bool(self, key: NestedKey, mask: Tensor) -> Tensor:
        mask, odd = values.read_mask(mask, label(key))
        if odd is not None:
            self._suspects.append(odd)
        return mask

    def note_sharing(self, key: NestedKey, tensor: Tensor) -> None:
        layout = self.layout
        if layout.agents and solid(layout.agents) and not solid(tensor.shape[len(layout.batch) :]):
            self.shared.append(key)

    def is_team_wide(self, key: NestedKey | None) -> bool:
        """Whether an entry came once for the whole team, and no loss mask tells the agents apart."""
        return all([name in self.shared for name in (key, *self.masks)])  # noqa: C419

    def _align(self, entry: Entry) -> Tensor:
        if entry.role == "mask":
            return self.masks[entry.key]
        self.note_sharing(entry.key, entry.tensor)
        tensor = self.layout.align(entry)
        if entry.role in ("reward", "flag"):  # kept in excluded rows, since returns run through them
            return tensor.bool() if entry.role == "flag" else tensor
        if entry.role == "log_prob" and entry.event:
            tensor = tensor.flatten(-len(entry.event)).sum(-1)
        if entry.role != "action":
            return excluded.keep(self.valid, tensor)
        kind = self.head(entry.key).kind
        if kind == "index":
            return values.read_index(excluded.keep(self.valid, tensor))
        if kind == "one-hot" and self.valid is not None:
            first = torch.arange(tensor.shape[-1], device=tensor.device) == 0
            return torch.where(excluded.spread(self.valid, tensor), tensor, first)
        return excluded.keep(self.valid, tensor)

    def conform(
        self, key: NestedKey, tensor: Tensor, batch: Shape, agents: Shape, event: Shape, share: bool = True
    ) -> Tensor:
        """`layout.conform` for a tensor that turns up while the networks run."""
        self.met[key] = tuple(tensor.shape[len(batch) :]), agents, event
        return conform(key, tensor, batch, agents, event, share)

    def head(self, key: NestedKey) -> Head:
        for head in self.layout.heads:
            if head.key == key:
                return head
        known = [head.key for head in self.layout.heads]
        raise ShapeError(
            f"The policy has a head {label(key)}, but the loss scores {known}. Use set_keys(action=...)."
        )

    def valid_in(self, batch: Shape) -> Tensor | None:
        """`valid`, if `batch` is this call's. A loss may also run a network on some of the rows."""
        return self.valid if batch == self.layout.batch else None

    def restore(self, data: TensorDictBase, keys: list[NestedKey]) -> TensorDictBase:
        """`data`, or a shallow copy in which those of `keys` that were aligned are the caller's again."""
        restored = data
        for key in keys if self._moved else []:
            tensor = data.get(key, None)
            for aligned, original in self._moved:
                if tensor is aligned:
                    restored = (data.copy() if restored is data else restored).set(key, original)
        return restored

    def action_mask(self, key: NestedKey, mask: Tensor, batch: Shape, agents: Shape, n: int) -> Tensor:
        """Return an action mask as bool `[*batch, *agents, n]`. Excluded rows may hold anything."""
        mask, valid = self.conform(key, mask, batch, agents, (n,)), self.valid_in(batch)
        if valid is not None and mask.dtype != torch.bool:
            mask = torch.where(excluded.spread(valid, mask), mask, mask != 0)
        return self._as_bool(key, mask)

    def check_stored(self, head: Head, n: int) -> None:
        """Check a stored action against `n` classes and its mask, where no distribution of ours will."""
        entry = self.layout.actions.get(head.key)
        if entry is None or head.key in self._checked:
            return
        self._checked.append(head.key)
        action, name = self.aligned[head.key], label(head.key)
        if entry.event and entry.event != (n,):
            raise ShapeError(
                f"{name} {list(entry.tensor.shape)} is not one-hot over the network's {n} actions. For index "
                'actions use MaskedCategorical (action_space="categorical" for Q-values).'
            )
        if head.kind not in ("index", "one-hot") or not self.checks_actions:
            return
        index = (values.read_one_hot(action) if entry.event else action).unsqueeze(-1)
        mask = None if head.mask is None else self.inputs.get(head.mask, None)
        slot = index.clamp(0, n - 1)
        fine = slot == index
        if mask is not None:
            mask = self.action_mask(head.mask, mask, self.layout.batch, entry.agents, n)
            fine = fine & mask.gather(-1, slot)
        check = values.may_check("stored action", action)
        if check and fine.all():
            return
        if mask is not None:  # a row with no legal action forbids none
            fine = fine | ((slot == index) & ~mask.any(-1, keepdim=True))
        bad = excluded.keep(self.valid, ~fine.squeeze(-1))
        if not check:
            self._suspects.append(bad)
            return
        if entry.event:
            values.refuse_not_one_hot(index, entry.tensor, name)
        values.refuse_out_of_range(index, entry.tensor, (n,), name)
        values.refuse_forbidden(bad, name)

    def poison(self, out: TensorDictBase) -> None:
        """Let a bad value that could not be checked surface as NaN in the losses `out`."""
        if self._suspects:
            factor = torch.where(torch.stack([suspect.any() for suspect in self._suspects]).any(), nan, 1.0)
            out.update({name: value * factor for name, value in out.items() if name.startswith("loss")})


class Scope(threading.local):
    """Where the views of a loss's networks find this thread's call. Between calls they do nothing."""

    def __init__(self) -> None:
        self.call: Call | None = None

    def __reduce__(self) -> Any:
        return Scope, ()
