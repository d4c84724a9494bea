"""Checks stored actions where no distribution of ours will."""

from ... import values
from ..._tensors import keep, label
from ...errors import ShapeError
from ..batch.align import Batch, action_mask
from ..batch.plan import Head


def check_stored(batch: Batch, head: Head, n: int, validate: bool | None = None) -> None:
    """Check the stored action of `head` against `n` classes and its mask, once a call."""
    batch = batch.whole or batch
    if head.key not in batch.entries or head.key in batch.checked:
        return
    batch.checked += (head.key,)
    entry, action, name = batch.plan.action(head.key), batch.entries[head.key], label(head.key)
    if entry.event and entry.event != (n,):
        raise ShapeError(
            f"{name} {list(batch.plan.shape(entry))} is not one-hot over the network's {n} actions.",
            fix='For index actions use MaskedCategorical (action_space="categorical" for Q-values).',
            entry=name,
        )
    if head.kind not in ("index", "one-hot") or not batch.checks_actions:
        return
    index = (values.read_one_hot(action) if entry.event else action).unsqueeze(-1)
    mask = None if head.mask is None or not head.is_mask_known else batch.inputs.get(head.mask, None)
    if mask is not None:
        mask = action_mask(batch, head.mask, mask, batch.plan.batch, entry.agents, n)
    slot, check = index.clamp(0, n - 1), values.may_check(action, validate)
    if check and slot.equal(index) and (mask is None or mask.gather(-1, slot).all()):
        return
    fine = slot == index
    if mask is not None:  # a row with no legal action forbids none
        fine = fine & (mask.gather(-1, slot) | ~mask.any(-1, keepdim=True))
    bad = keep(batch.policy_rows, ~fine.squeeze(-1))
    if not check:
        batch.flags.append(bad)
        return
    if entry.event:
        values.refuse_not_one_hot(index, batch.inputs.get(head.key), name)
    values.refuse_out_of_range(index, batch.inputs.get(head.key), (n,), name)
    values.refuse_forbidden(bad, name)
