"""The rule that says whether a step goes on from the one before it. docs/sequences.md states it.

Time is the last axis here. A *pair* is a step and the one after it, so pairs are `[*rows, steps - 1]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import keep, parts, rows_with
from ..shapes import squeezed
from ..values import is_free_to_read
from .step_info import StepInfo

_USUAL_NAMES = {"observation", "obs", "pixels", "state"}
_COUNTERS = "is_init", "step_count"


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


def tables(steps: StepInfo) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """Each observation and its next one, `[*size, agents, features]`, and which of those agents are done."""
    entries, found = steps.entries, []
    rests = {path: squeezed(x.shape[len(steps.size) :]) for path, x in entries.items()}
    twins = [x for x in entries if rests.get(("next", *x)) == rests[x] and x[-1] not in _COUNTERS]
    read = [x for x in twins for key in steps.observed if x[: len(parts(key))] == parts(key)]
    for path in read or [x for x in twins if _USUAL_NAMES & {*x}]:
        flags = [x for depth in range(len(path)) if (x := ("next", *path[:depth], "done")) in entries]
        agents = rests[flags[-1]] if flags else ()
        is_own = flags and (len(flags[-1]) > 2 or agents) and rests[path][: len(agents)] == agents
        ended = steps.table(flags[-1]).bool() if is_own else None
        shape = 1 if ended is None else ended.shape[-1], -1
        now, after = (steps.table(x).unflatten(-1, shape) for x in (path, ("next", *path)))
        found.append((now, after.to(now), ended))
    return [] if ("steps_to_next_obs",) in entries else found  # MultiStep's lie several steps ahead


def compared(steps: StepInfo, on_host: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The last three fields of `Links`. NaN marks what was not stored, and a done agent says nothing."""
    found = steps.done.new_zeros(3, *steps.done[..., 1:].shape)
    for now, after, ended in tables(steps):
        ahead, ndim = after[..., :-1, :, :], after.ndim - 1
        unequal, known = ahead != now[..., 1:, :, :], ahead.new_ones(ahead.shape[:-1], dtype=torch.bool)
        if after.is_floating_point() and (not is_free_to_read(after) or after.sum().isnan()):
            unequal, known = unequal & (ahead == ahead), rows_with(ahead == ahead, ndim)
        known = known if ended is None else known & ~ended[..., :-1, :]
        moves = known.new_tensor(not now.equal(after)) if is_free_to_read(now) else (now != after).any()
        each = known.any(-1), (rows_with(unequal, ndim) & known).any(-1), moves.expand(known.shape[:-1])
        found = found | torch.stack(each).to(found.device)
    is_known, differs, moves = found
    matches = is_known & ~differs
    # Placeholders never move. After augmentation, no next observation is anywhere in the batch.
    tells = (matches & moves & keep(steps.valid, ~steps.done)[..., :-1]).any()
    if on_host and not tells and (differs & moves).any():
        now, after = _marks(steps)
        tells = torch.isin(after[after != now], now).any()
    return matches & tells, differs & tells, differs & ~tells


def are_distinct(steps: StepInfo) -> bool:
    """Whether no observation occurs under two ids or counts, so that a match is not chance."""
    facts = [x.reshape(*steps.done.shape, -1)[..., 0] for x in (steps.ids, steps.step_count) if x is not None]
    seen, real = _marks(steps)[0], keep(steps.valid, torch.ones_like(steps.done))
    described = torch.stack([seen, *[x[real].double() for x in facts]], -1)
    return len(seen.unique()) == len(described.unique(dim=0) if facts else seen)


def _marks(steps: StepInfo) -> Tensor:
    """`[2, real steps]`: one number for each step's observations, and one for its next ones."""
    marks = torch.zeros(2, *steps.done.shape, dtype=torch.float64)
    for now, after, _ in tables(steps):
        both = torch.stack([now, after]).flatten(-2).float()
        marks += (both * torch.arange(1, both.shape[-1] + 1, device=both.device).sin()).sum(-1).cpu()
        marks *= torch.pi
    return marks[:, keep(steps.valid, torch.ones_like(steps.done))]
