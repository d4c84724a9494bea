"""Checks stored actions where no distribution of ours will."""

from tensordict import NestedKey

from ... import values
from ..._tensors import keep, label
from ...errors import ShapeError
from .call import Call
from .layout import Entry
from .plan import Head


def stored_action(call: Call, key: NestedKey) -> Entry:
    if (entry := call.layout.action(key)) is None:
        raise ShapeError(
            f"The batch has no tensor {label(key)}.",
            fix="Name the stored action with set_keys(action=...), or in LossSpec.action.",
        )
    return entry


def check_stored(call: Call, head: Head, n: int, validate: bool | None = None) -> None:
    """Check the stored action of `head` against `n` classes and its mask, once a call."""
    call = call.whole or call
    entry, batch, record = call.layout.action(head.key), call.batch, call.record
    if entry is None or head.key in record.checked_actions:
        return
    record.checked_actions.append(head.key)
    action, name = batch.entries[head.key], label(head.key)
    if entry.event and entry.event != (n,):
        raise ShapeError(
            f"{name} {list(entry.tensor.shape)} is not one-hot over the network's {n} actions.",
            fix='For index actions use MaskedCategorical (action_space="categorical" for Q-values).',
            entry=name,
        )
    if head.kind not in ("index", "one-hot") or not call.checks_actions:
        return
    index = (values.read_one_hot(action) if entry.event else action).unsqueeze(-1)
    mask = None if head.mask is None else batch.inputs.get(head.mask, None)
    if mask is not None:
        mask = call.action_mask(head.mask, mask, call.layout.batch, entry.agents, n)
    slot, check = index.clamp(0, n - 1), values.may_check(action, validate)
    if check and slot.equal(index) and (mask is None or mask.gather(-1, slot).all()):
        return
    fine = slot == index
    if mask is not None:  # a row with no legal action forbids none
        fine = fine & (mask.gather(-1, slot) | ~mask.any(-1, keepdim=True))
    bad = keep(batch.scored, ~fine.squeeze(-1))
    if not check:
        record.doubts.append(bad)
        return
    if entry.event:
        values.refuse_not_one_hot(index, entry.tensor, name)
    values.refuse_out_of_range(index, entry.tensor, (n,), name)
    values.refuse_forbidden(bad, name)
