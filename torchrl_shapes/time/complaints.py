"""The refusals of steps that are not in order, and the warnings about steps that have two readings."""

import torch
from torch import Tensor

from .._tensors import PADDING, keep
from ..errors import ShapeError, warn
from .links import tables
from .reading import Reading
from .step_info import DONE

_AS_COLLECTED = "Estimate values and call to_sequences on the batch as collected, and shuffle afterwards."
_SAID = {
    "same_id": "the id stays",
    "new_id": "the id changes",
    "counts_on": "the count goes on",
    "jumps": "the count jumps",
    "stalls": 'the count or "is_init" stands still',
    "begins": '"is_init" is set',
    "matches": "the next observation is the second's",
    "differs": "the next observation is not the second's",
    "all_differ": "no next observation is the following step's",
}


def _first(reading: Reading, pairs: Tensor) -> str:
    """The first of `pairs`, and what the entries say of it."""
    steps, at = reading.steps, tuple(pairs.nonzero()[0].tolist())
    index = torch.ones(steps.size).nonzero().view(*steps.size, -1)
    first, second = steps.arrange(index)[at[:-1]][at[-1] : at[-1] + 2].tolist()
    said = " and ".join(text for name, text in _SAID.items() if getattr(reading.links, name)[at])
    return f"steps {first} and {second} of batch size {list(steps.size)}" + f", where {said}" * bool(said)


def refuse_disorder(reading: Reading) -> None:
    """One step from each environment is in order, though no step has its successor."""
    steps = reading.steps
    real = keep(steps.valid, torch.ones_like(steps.done))
    if not reading.is_shuffled():
        return
    if (ids := reading.distinct_ids()) is not None:
        if ids[-1] - ids[0] > 4 * len(ids):  # the ids of a collector's running episodes lie close together
            warn(
                f"No two steps of batch size {list(steps.size)} have one id, so each gets a one-step return. "
                f"If each has its own environment, pass batch.unsqueeze(-1). Otherwise: {_AS_COLLECTED}"
            )
    elif steps.ids is not None or steps.next_count is None or len(steps.next_count[real].unique()) > 1:
        raise ShapeError(
            f"Few steps have their successor along axis {reading.axis}, so the batch is shuffled, "
            "transposed, interleaved or a minibatch of a buffer. "
            f"See {_first(reading, reading.cut | ~reading.cut.any())}.",
            fix=f'{_AS_COLLECTED}\n  If time is another axis, pass time_dim, or name that dim "time".\n'
            "  If environments take turns, pass batch.reshape(-1, envs).transpose(0, 1).\n"
            "  If the steps are in order, use wrap(..., find_order=False).",
        )


def refuse_gap(reading: Reading, valid: Tensor, is_declared: bool) -> None:
    """Excluded steps inside an episode may hold rewards that a return must have, or nothing real."""
    links, places = reading.links, torch.arange(reading.open.shape[-1])
    is_shown = links.same_id | links.counts_on | links.matches | is_declared
    breaks = ~links.goes_on | reading.steps.done[..., :-1]
    last_real, last_break, last_unsure = (
        torch.where(x, places, -1).cummax(-1).values for x in (valid[..., :-1], breaks, ~is_shown)
    )
    if (gaps := valid[..., 1:] & ~valid[..., :-1] & (last_real > last_break)).any():
        is_sure = (sure := gaps & (last_real > last_unsure)).any()
        error = ShapeError(
            f"A loss mask, such as {PADDING}, {'excludes' if is_sure else 'may exclude'} steps inside an "
            f"episode, so returns would stop short. See {_first(reading, sure if is_sure else gaps)}.",
            fix="If those steps are real, as a tool's or an opponent's are, store the mask under another key "
            "and use wrap(loss, turn_key=key). To stop returns there, use wrap(..., find_order=False).",
            entry="turn_key",
        )
        if is_sure:
            raise error
        warn(str(error))


def warn_of_doubts(reading: Reading, is_declared: bool) -> None:
    """A verdict is sure if no entry speaks against it. On an axis that `is_declared`, no cut is."""
    links, breaks = reading.links, reading.links.new_id | reading.links.jumps
    # Where flattened rows meet, either the count or the observation may go on by chance.
    by_chance = ~(links.counts_on | (links.matches & (links.same_id | (reading.open.ndim > 1))))
    is_parted = ((breaks & by_chance) | ((breaks | links.begins) & links.differs)) & (not is_declared)
    if (alone := reading.alone()).any() and reading.distinct_ids() is None:
        is_parted &= ~alone  # no row or slice has one step, so it may be out of place
    is_shown = links.is_agreed | (links.matches & (links.same_id | links.counts_on | ~breaks))
    is_shown &= ~(links.begins & links.same_id)  # two slices of an episode may meet by chance
    is_odd = breaks | links.begins | links.stalls | links.differs | links.all_differ
    if (doubts := reading.open & torch.where(links.goes_on, is_odd & ~is_shown, ~is_parted)).any():
        warn(
            f"No flag parts {_first(reading, doubts)}. Of these two readings we "
            f"{'cut between them' if reading.cut[doubts][0] else 'join them, as TorchRL does'}. If they are "
            "consecutive, use wrap(..., find_order=False), or give them one id and a count that goes on. If "
            f"they are not, set {DONE} at the first. Unless that step is terminal, also store a "
            "('next', 'terminated') that is False there."
        )


def warn_of_blanks(reading: Reading, valid: Tensor, starts: Tensor) -> None:
    """Padding of zeros looks like a burn-in of trajectory 0."""
    steps, links = reading.steps, reading.links
    pairs = ~valid[..., :-1] & (valid & ~starts)[..., 1:] & (links.same_id | links.counts_on | links.matches)
    observations = [x for both in tables(steps) for x in both[:2]]
    for fact in steps.ids, steps.step_count, steps.next_count, *observations:
        pairs &= fact is None or (fact == 0).reshape(*valid.shape, -1).all(-1)[..., :-1].cpu()
    if pairs.any():
        warn(
            f"There are two readings of {_first(reading, pairs)}: the first is masked out and holds zeros, "
            "as padding or a burn-in step of trajectory 0 does. We carry the recurrent state on, as TorchRL "
            "does. If it is padding, cut the batch with to_sequences. If not, add a StepCounter."
        )
