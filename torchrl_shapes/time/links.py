"""The rule that says whether a step goes on from the one before it. docs/sequences.md states it.

Time is the last axis here. A *pair* is a step and the one after it, so pairs are `[*rows, steps - 1]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import keep, rows_with
from .observations import are_distinct, compared
from .step_info import StepInfo


class Links(NamedTuple):
    """The verdict on each pair, whatever its flags and masks, and what it rests on."""

    goes_on: Tensor
    is_agreed: Tensor  # so the observations do not matter
    same_id: Tensor
    new_id: Tensor
    counts_on: Tensor
    jumps: Tensor  # the count does, or the place from which `to_sequences` took the step
    stalls: Tensor  # the count or "is_init" stays as it is, as after a skipped step
    begins: Tensor  # "is_init" is newly set
    matches: Tensor  # the next observation is the following step's
    differs: Tensor
    all_differ: Tensor  # it differs, but that says nothing, as after augmentation
    is_settled: bool = False  # all the wanted pairs are agreed, so no observation was read


def read_links(steps: StepInfo, is_named: bool, on_host: bool = False, wanted: Tensor | None = None) -> Links:
    """Unless `on_host`, with no host sync. No observation is read if the `wanted` pairs are all agreed."""
    ids, count, is_init, source = steps.ids, steps.step_count, steps.is_init, steps.source
    same_id = new_id = counts_on = jumps = stalls = begins = never = torch.zeros_like(steps.done[..., 1:])
    named = ~never if is_named else never
    if ids is not None:
        new_id = ~(same_id := ids[..., 1:] == ids[..., :-1])
    if count is not None:
        change, ndim = count.diff(dim=-2), never.ndim
        goes_up, is_off = change == 1, change.bool()
        if steps.next_count is not None:  # a step may skip frames, or be skipped and count nothing
            is_off = count[..., 1:, :] != steps.next_count[..., :-1, :]
            goes_up = goes_up | (change.bool() & ~is_off)
        counts_on = rows_with(goes_up, ndim)
        stalls = ~(rows_with(is_off, ndim) | counts_on)
        jumps = ~(counts_on | stalls)
    if is_init is not None:
        # After a skipped first step it stays set. With no other sign, a row has ended on a first step.
        stays = is_init[..., 1:] & is_init[..., :-1] & (same_id | named | (count is not None))
        begins, stalls = is_init[..., 1:] & ~(stays | counts_on), stalls | (stays & ~(counts_on | jumps))
    if source is not None:  # the rows of `to_sequences` keep their name when they are joined
        jumps, named = jumps | (source.diff() <= 0) | (source[..., :-1] < 0), named & (source.diff() == 1)
    two = (same_id & counts_on) | (named & (same_id | counts_on))
    is_agreed = two & ~(new_id | jumps | begins)
    if wanted is not None and not (wanted & ~is_agreed).any():
        signs = same_id, new_id, counts_on, jumps, stalls, begins
        return Links(is_agreed, is_agreed, *signs, never, never, never, True)

    is_renewed = renewed(steps)
    new_id, (matches, differs, all_differ) = new_id & ~is_renewed, compared(steps, on_host)
    # Among few states a match can be chance, and in a flat batch so can a count that goes on.
    breaks, is_proven = new_id | jumps | begins, two | (same_id & ~jumps) | (counts_on & (never.ndim > 1))
    if on_host and (matches & breaks & ~is_proven).any():
        is_proven = is_proven | are_distinct(steps)
    goes_on = is_agreed | torch.where(breaks, matches & is_proven, ~differs | (named & is_renewed))
    found = same_id, new_id, counts_on, jumps, stalls, begins, matches, differs, all_differ
    return Links(goes_on, is_agreed, *found)


def renewed(steps: StepInfo) -> Tensor:
    """The pairs whose id changes only because of a flag. While an agent is done, that is at every step."""
    if steps.ids is None or steps.flagged is None:
        return torch.zeros_like(steps.done[..., 1:])
    change, flagged = steps.ids.diff(), keep(steps.valid, steps.flagged & ~steps.done)[..., :-1]
    return flagged & (change > 0) & ~(flagged & (change == 0)).any()  # other ids outlast a flag


def restarts(steps: StepInfo, links: Links) -> Tensor:
    """Bool `[*rows, steps]`: the steps into which no recurrent state runs.

    Unlike a return, a state runs through a burn-in, and past a flag that marks a lost life.
    """
    lives_on = (links.counts_on | links.matches) & (links.same_id | (steps.ids is None))
    follows = links.goes_on & (lives_on | ~steps.done[..., :-1])
    if (valid := steps.valid) is not None:  # a restart in trailing padding would only split the row
        is_trailing = valid.flip(-1).cumsum(-1).flip(-1)[..., 1:] == 0
        follows = is_trailing | (follows & ((valid[..., :-1] & valid[..., 1:]) | ~links.differs))
    starts = torch.cat([torch.ones_like(steps.done[..., :1]), ~follows], -1)
    return starts if steps.is_init is None else starts | steps.is_init
