"""The last resort of the rule: whether a step's next observation is the following step's."""

import torch
from torch import Tensor

from .._tensors import keep, parts, rows_with
from ..shapes import squeezed
from ..values import is_free_to_read
from .step_info import StepInfo

_USUAL_NAMES = {"observation", "obs", "pixels", "state"}
_COUNTERS = "is_init", "step_count"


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
