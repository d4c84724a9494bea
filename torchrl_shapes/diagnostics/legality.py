"""Stored actions that are out of range or forbidden, and masks that allow nothing."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import OneHot

from .. import values
from .._tensors import keep, label, parts
from ..distributions.part import without_sums
from ..distributions.plackett_luce import MaskedPlackettLuce
from ..errors import ShapeError
from ..kernels import bits
from ..rows import read_bitmask
from ..shapes import squeezed
from ..transforms import Space, chosen_row, to_mask
from .inspection import Choices, Head
from .report import Finding, Findings, Unexamined
from .sandbox import tensors
from .subject import BITMASK, Subject, is_encoded


def findings(subject: Subject) -> Findings:
    probe, batch = subject.probe, subject.batch
    for head in probe.heads:
        space, mask_key = subject.known.spaces.get(head.key), subject.known.mask_key(batch, head.key)
        if (slate := slate_distribution(subject, head)) is not None:
            mask = None if mask_key is None or is_encoded(batch, mask_key) else batch[mask_key]
            yield from _slate_faults(subject, head, slate, mask)
            continue
        n = space.nvec[0] if space is not None and len(set(space.nvec)) == 1 else None
        # A policy knows its own mask best. Without one, or if it takes none, the batch's mask is used.
        own = probe.choices(head, n) if head.mask is not None or mask_key is None else None
        stored = stored_choices(batch, head.key, mask_key, space)
        if choices := own or stored or probe.choices(head, n):
            found = list(_faults(subject, head, choices, head.mask or mask_key))
            yield from found
            if own and stored and not any(x.kind == "action" for x in found):
                yield from _against_the_environment(subject, head, own, stored)
        elif mask_key is not None:
            fix = " Pass env." * (space is None)
            yield Unexamined(f"Whether {label(mask_key)} allows each {label(head.key)}.{fix}")
        if mask_key is None and head.mask is None and space is not None:
            yield from _possible_masks(batch, head.key, space)


def _against_the_environment(
    subject: Subject, head: Head, own: Choices, stored: Choices
) -> Iterator[Finding]:
    """A policy may cut or rearrange the mask wrongly, and agree with itself."""
    if own.chosen.numel() != stored.chosen.numel():
        return
    nvec = own.nvec * (len(stored.nvec) // len(own.nvec))
    is_padded = len(set(nvec)) == 1 and len(nvec) == len(stored.nvec) and nvec[0] >= max(stored.nvec)
    if nvec != stored.nvec and len(own.nvec) > 1 and not is_padded:
        found = f"The policy's heads are {list(own.nvec)}, but the spec's are {list(stored.nvec[:16])}."
        effect = "Each head is scored and masked with another's slots."
        yield Finding("spec", label(head.key), found, effect, "Give the distribution the spec's nvec.")
    # A head that the policy left empty is an unused argument, and may play anything.
    is_unused = ~_open_heads(own).reshape(stored.chosen.shape)
    free = is_unused.repeat_interleave(is_unused.new_tensor(stored.nvec, dtype=torch.int64), -1)
    faults = _faults(subject, head, stored._replace(mask=stored.mask | free), None)
    fix = "The policy's own mask allows it. Give the policy the stored mask, with its slots in their order."
    yield from (replace(x, fix=fix) for x in faults if x.kind == "action")


def _open_heads(choices: Choices) -> Tensor:
    return torch.stack([part.any(-1) for part in choices.mask.split(choices.nvec, -1)], -1)


def _possible_masks(batch: TensorDictBase, action: NestedKey, space: Space) -> Iterator[Unexamined]:
    shape = (*batch.batch_size, *space.mask_shape)
    for key, tensor in tensors(batch):
        if tensor.dtype == torch.bool and tensor.shape == shape and shape[-1] > 1 and parts(key)[0] != "next":
            fix = f"If so, append ReadActionMask({parts(key)[-1]!r}) to the environment that you pass."
            yield Unexamined(f"Whether {label(key)} masks {label(action)}. {fix}")


def stored_choices(
    batch: TensorDictBase, key: NestedKey, mask_key: NestedKey | None, space: Space | None
) -> Choices | None:
    """From the batch and the environment's space alone. Other findings report a shape that does not fit."""
    action = batch.get(key, None)
    if not isinstance(action, Tensor):
        return None
    mask = None if mask_key is None else batch[mask_key]
    try:
        if mask is not None and is_encoded(batch, mask_key):
            mask = _flags(mask, action, BITMASK in parts(mask_key), None if space is None else space.nvec[0])
            if space is None:
                return by_shape(action, mask, False)
        if space is None:
            return None
        space = space.repeated(tuple(batch.batch_size))
        rows, nvec = space.rows, space.nvec
        if mask is not None and space.parent is not None:
            if not isinstance(parent := batch.get(space.parent.key, None), Tensor):
                return None
            row = chosen_row(to_mask(mask, space, "mask"), parent, space).reshape(*rows, -1)
            # A head with an empty row is unused, and may store any of its values.
            mask = torch.cat([x | ~x.any(-1, keepdim=True) for x in row.split(nvec, -1)], -1)
        space = space.given(None)
        mask = torch.ones(space.mask_shape) if mask is None else mask
        if (real := space.real_slots(tuple(mask.shape))) is not None:
            mask = mask.reshape(*rows, -1)[..., real.flatten().to(mask.device)]
        mask = to_mask(mask, space, "mask").reshape(*rows, -1).to(action.device)
    except ShapeError:
        return None
    if isinstance(space.spec, OneHot) and action.numel() == mask.numel():
        heads = action.reshape(mask.shape).split(nvec, -1)
        return Choices(torch.stack([values.read_one_hot(head) for head in heads], -1), mask, nvec)
    if action.numel() == prod(rows) * len(nvec):
        return Choices(values.read_index(action).reshape(*rows, -1), mask, nvec)
    return None


def by_shape(action: Tensor, mask: Tensor, is_one_hot: bool) -> Choices | None:
    """With no space to say more: one index or one-hot vector for each row of a bool `mask`."""
    if is_one_hot and squeezed(action.shape) == squeezed(mask.shape):
        action = action.reshape(mask.shape).float().argmax(-1)
    if mask.dtype != torch.bool or squeezed(action.shape) != squeezed(mask.shape[:-1]):
        return None
    return Choices(values.read_index(action).reshape(*mask.shape[:-1], 1), mask, (mask.shape[-1],))


def _flags(encoded: Tensor, action: Tensor, is_bitmask: bool, n: int | None) -> Tensor:
    if not is_bitmask:
        return values.mask_of_indices(encoded, n or max(int(encoded.max()), int(action.max())) + 1)[0]
    n = n or 32 * encoded.shape[-1]
    return bits.unpack(bits.from_words(read_bitmask(encoded, encoded.new_empty(n, dtype=torch.float32)), n))


def judge(choices: Choices) -> tuple[Tensor, Tensor]:
    """The heads whose choice is out of range, and those that had a legal value and chose a forbidden one."""
    index, sizes = choices.chosen, choices.chosen.new_tensor(choices.nvec)
    outside = (index < 0) | (index >= sizes)
    is_legal = choices.mask.gather(-1, index * ~outside + sizes.cumsum(0) - sizes)
    return outside, _open_heads(choices) & ~is_legal & ~outside


def _faults(subject: Subject, head: Head, choices: Choices, mask_key: NestedKey | None) -> Iterator[Finding]:
    index, mask, nvec = choices
    name, is_open = label(head.key), _open_heads(choices)
    outside, forbidden = judge(choices)
    scored = scored_rows(subject, head, index.shape[:-1])

    if (bad := keep(scored, outside.any(-1))).any():
        sizes_shown = ", ".join(map(str, nvec[:8])) + ", ..." * (len(nvec) > 8)
        allowed = "one-hot" if head.kind == "one-hot" else f"an index below {sizes_shown}"
        effect = "Plain TorchRL raises, or gives -100 a log-prob of 0 without an error."
        fix = "Store the action that the policy chose. Exclude padding with a loss mask."
        yield Finding("action", name, f"Not {allowed} in {values.name_rows(bad)}.", effect, fix)
    if (bad := keep(scored, forbidden.any(-1) & ~outside.any(-1))).any():
        effect = "Its log-prob is -inf: plain TorchRL drops the gradient and logs an infinite kl_approx."
        fix = "Store the mask that the policy saw, and draw random actions under it (ReadActionMask)."
        yield Finding("action", name, f"Forbidden by its mask in {values.name_rows(bad)}.", effect, fix)
    if not (bad := keep(scored, ~is_open.all(-1))).any():
        return
    entry, rows = label(mask_key or head.key), values.name_rows(bad)
    group = subject.batch[parts(head.key)[:-1]] if parts(head.key)[:-1] else subject.batch
    siblings = [x for x in subject.known.spaces if x != head.key and parts(x)[:-1] == parts(head.key)[:-1]]
    is_alone = len(subject.probe.heads) == 1 and not siblings
    # An additive mask that forbids nothing is all zeros.
    if is_alone and (index.numel() == group.numel() or not mask.any()):
        effect = "These rows teach nothing, yet count in every mean. Plain TorchRL gives NaN or raises."
        fix = "Allow a no-op action, or exclude the rows with a loss mask."
        yield Finding("mask", entry, f"No legal action in {rows}.", effect, fix)
    else:
        found = f"A head has no legal value in {rows}, as for idle cells or an unused argument."
        effect = "Such a head plays 0, and adds nothing to the log-prob."
        yield Finding("mask", entry, found, effect, "None needed, if that is meant.", failure=False)


def scored_rows(subject: Subject, head: Head, rows: torch.Size) -> Tensor | None:
    """The rows that count, as `[*rows]`, which may have more or fewer axes after the batch dims."""
    scored, steps = subject.probe.counted(head.key), subject.batch.numel()
    if scored is None:
        return None
    if prod(rows) % scored.numel():
        scored = scored.reshape(steps, -1).any(-1)
    return scored.reshape(-1, 1).expand(-1, prod(rows) // scored.numel()).reshape(rows)


def slate_distribution(subject: Subject, head: Head) -> MaskedPlackettLuce | None:
    """The distribution of `head`, if its actions are slates."""
    dist = without_sums(subject.probe.distributions().get(head.key))
    return dist if isinstance(dist, MaskedPlackettLuce) else None


def _slate_faults(subject: Subject, head: Head, dist: MaskedPlackettLuce, stored: Tensor | None) -> Findings:
    """Slates that `dist` cannot have drawn. `stored` is the environment's mask, if that is known."""
    name, action = label(head.key), subject.probe.action(head.key)
    if action is None:
        return
    try:
        slate = dist._decode(action)
    except ShapeError as error:
        yield Finding("shape", name, error.found, "The loss raises.", "Give the policy the k that drew it.")
        return
    effect = "The policy cannot draw such a slate. A plain loss raises, or drops the row's gradient."
    is_sound, scored = True, scored_rows(subject, head, dist.batch_shape)
    for rows, found, fix in dist._faults(slate):
        if (bad := keep(scored, rows)).any():
            is_sound = False
            yield Finding("action", name, f"The slate {found}, in {values.name_rows(bad)}.", effect, fix)
    if is_sound and stored is not None and squeezed(stored.shape) == squeezed(dist.mask.shape):
        is_legal = stored.reshape(dist.mask.shape).gather(-1, slate.clamp(0, dist.mask.shape[-1] - 1)) != 0
        if (bad := keep(scored, (~is_legal & (slate >= 0)).any(-1) & dist.mask.any(-1))).any():
            found = f"The slate has an item that is forbidden by the stored mask, in {values.name_rows(bad)}."
            fix = "The policy's own mask allows it. Give the policy the stored mask, or a narrower one."
            yield Finding("action", name, found, "The environment gets illegal items.", fix)
    if (bad := keep(scored, ~dist.mask.any(-1))).any():
        # An additive mask that forbids nothing is all zeros.
        is_failure = not keep(scored, dist.mask.any(-1)).any() and len(subject.probe.heads) == 1
        effect = "These rows play only -1, and teach nothing."
        fix = "Mend the mask, or exclude the rows with a loss mask. None needed, if that is meant."
        found = f"No legal item in {values.name_rows(bad)}."
        yield Finding("mask", label(head.mask or head.key), found, effect, fix, failure=is_failure)
