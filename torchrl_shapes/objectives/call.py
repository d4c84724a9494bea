"""One call of a wrapped loss: its aligned batch, and the way back to what the networks expect."""

from math import nan
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDictBase
from torch import Tensor

from .. import values
from ..errors import ShapeError
from ..rows import Rows
from ..shapes import Shape, solid
from . import excluded
from .heads import Head
from .layout import Entry, Layout, conform, label, loss_mask_keys
from .table import Needs


def dense(data: TensorDictBase) -> TensorDictBase:
    """A lazy stack makes a new tensor at each read, and cannot take entries of a new shape."""
    return data.contiguous() if isinstance(data, LazyStackedTensorDict) else data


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
        self, data: TensorDictBase, layout: Layout, keys: Any = None, reads_logits: bool = False
    ) -> None:
        self.layout, self.keys, self.reads_logits = layout, keys, reads_logits
        self.shared: list[NestedKey] = []
        self.seen: dict[str, Any] = {}
        self.met: dict[NestedKey, tuple[Shape, Shape, Shape]] = {}
        self.masks = {entry.key: self._read_mask(entry) for entry in layout.entries if entry.role == "mask"}
        self.valid: Tensor | None = None
        for mask in self.masks.values():
            self.valid = mask if self.valid is None else self.valid & mask
        if (
            self.valid is not None
            and self.valid.is_cpu
            and values.may_check("valid", self.valid)
            and self.valid.all()
        ):
            self.valid = None
        self.inputs = data if self.valid is None else excluded.without_junk(data, self.masks, self.valid)
        self.data = self.inputs.copy()
        self.aligned: dict[NestedKey, Tensor] = {}
        self.checks_actions = True  # `check` turns it off, to count bad actions and carry on
        self._moved: list[tuple[Tensor, Tensor]] = []
        for entry in layout.entries:
            original = entry.tensor if self.valid is None else self.inputs.get(entry.key)
            self.aligned[entry.key] = aligned = self._align(entry._replace(tensor=original))
            if aligned is not original:
                self._moved.append((aligned, original))
                self.data.set(entry.key, aligned)

    @staticmethod
    def of_loss(loss: Any, needs: Needs, data: TensorDictBase) -> "Call":
        data = dense(data)
        layout = Layout.of_loss(loss, needs, data, loss_mask_keys(loss, data))
        return Call(data, layout, loss.tensor_keys, needs.reads_logits)

    def _read_mask(self, entry: Entry) -> Tensor:
        self.note_sharing(entry.key, entry.tensor)
        return values.read_mask(self.layout.align(entry), label(entry.key))[0]

    def note_sharing(self, key: NestedKey, tensor: Tensor) -> None:
        if solid(self.layout.agents) and not solid(tensor.shape[len(self.layout.batch) :]):
            self.shared.append(key)

    def is_team_wide(self, key: NestedKey | None) -> bool:
        """Whether an entry came once for the whole team, and no loss mask tells the agents apart."""
        return all([name in self.shared for name in (key, *self.masks)])  # noqa: C419

    def _align(self, entry: Entry) -> Tensor:
        if entry.role == "mask":
            return self.masks[entry.key]
        self.note_sharing(entry.key, entry.tensor)
        tensor = self.layout.align(entry)
        if entry.role == "signal":
            return tensor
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
        mask, odd = values.read_mask(mask, label(key))
        if odd is not None:
            self.seen["odd"] = self.seen.get("odd", False) | odd.any()
        return mask

    def check_stored(self, head: Head, n: int) -> None:
        """Check a stored action against `n` classes and its mask, where no distribution of ours will."""
        entry = self.layout.actions.get(head.key)
        if entry is None:
            return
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
        check = values.may_check("stored action", action)
        if check and entry.event:
            values.refuse(
                index.squeeze(-1) < 0, f"{name} is not one-hot", "For index actions use MaskedCategorical."
            )
        elif check:
            values.refuse_out_of_range(index, entry.tensor, (n,), name)
        bad = ((index < 0) | (index >= n)).squeeze(-1)
        if mask is not None:
            mask = self.action_mask(head.mask, mask, self.layout.batch, entry.agents, n)
            rows = Rows(mask.new_zeros((), dtype=torch.float32).expand(mask.shape), mask)
            bad = bad | excluded.keep(self.valid, rows.forbids(index.clamp(0, n - 1)))
        if check:
            values.refuse_forbidden(bad, name)
        else:
            self.seen["odd"] = self.seen.get("odd", False) | bad.any()

    def poison(self, loss: Tensor) -> Tensor:
        """Let a bad value that could not be checked surface as NaN."""
        return loss * torch.where(self.seen["odd"], nan, 1.0) if "odd" in self.seen else loss


class Scope:
    """Where the views of a loss's networks find the running call. Between calls they do nothing."""

    def __init__(self) -> None:
        self.call: Call | None = None
