"""Where a recurrent state must restart, found with tensor ops alone, and so alike on every device."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from .._tensors import PADDING, has, join, keep, parts, stacked
from .step_info import DONE, FLAG_NAMES, OBSERVATION_NAMES, SOURCE, TRAJ_IDS


def fragment_starts(batch: TensorDictBase) -> Tensor:
    """Bool `[*batch]`: the step is real, and does not follow the one before it on the last axis.

    A step follows unless its id, its count or its observation says otherwise. The id and the count together
    outweigh the observation. On an axis named "time" the id does so alone, and the observation outweighs it.
    """
    size, device = tuple(batch.batch_size), batch["is_init" if has(batch, "is_init") else DONE].device
    never = torch.zeros(*size[:-1], size[-1] - 1, dtype=torch.bool, device=device)
    entries = {key: x.reshape(*size, -1) for key, x in stacked(batch) if _is_read(parts(key)) and x.numel()}
    entries = {key: x for key, x in entries.items() if x.device == device}
    now, after = (
        {key: x[..., part, :] for key, x in entries.items()} for part in (slice(-1), slice(1, None))
    )
    done = now[DONE].bool().all(-1) if DONE in now else never
    is_one_step = not has(batch, "steps_to_next_obs")  # MultiStep's next entries lie several steps ahead

    same_id = new_id = goes_on = jumps = never
    if TRAJ_IDS in entries:
        first, second = now[TRAJ_IDS][..., 0], after[TRAJ_IDS][..., 0]
        flags = [x.bool().any(-1) for key, x in now.items() if parts(key)[-1] in FLAG_NAMES]
        # While an agent is done, the collector issues a higher id at every step.
        is_renewed = torch.stack([never, *flags]).any(0) & ~done & (second > first)
        same_id, new_id = first == second, (first != second) & ~is_renewed
    if "step_count" in entries:
        first, second = now["step_count"][..., 0], after["step_count"][..., 0]
        goes_on = second == first + 1
        if is_one_step and ("next", "step_count") in now:  # under frame skipping a step counts more than one
            goes_on = goes_on | ((second == now["next", "step_count"][..., 0]) & (second != first))
        jumps = ~goes_on & (second != first)
    if (index := (*SOURCE, "index")) in entries:
        jumps = jumps | ((after[index] <= now[index]) & (after[index] >= 0))[..., 0]
    matches, differs = _observations(now, after, never) if is_one_step else (never, never)

    is_broken = jumps | ((new_id | differs) & ~(same_id & goes_on))
    is_excused = (same_id | matches) & ~jumps & (batch.names[-1] == "time")
    follows = torch.where(done, (goes_on | matches) & ~is_broken & ~new_id, ~is_broken | is_excused)
    valid = entries[PADDING].bool().any(-1) if PADDING in entries else None
    if valid is not None:  # a state leaves padding only if that is a burn-in
        follows = follows & (valid[..., :-1] | ~is_broken)
    return keep(valid, torch.cat([never.new_ones(*size[:-1], 1), ~follows], -1))


def _is_read(path: tuple[str, ...]) -> bool:
    is_flag = path[0] == "next" and path[-1] in FLAG_NAMES
    return is_flag or path[0] == "collector" or path[-1] == "step_count" or bool(OBSERVATION_NAMES & {*path})


def _observations(
    now: dict[NestedKey, Tensor], after: dict[NestedKey, Tensor], never: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether a step's next observations are the following step's, and whether not. NaN says nothing."""
    is_known = differs = moves = never
    for key, following in after.items():
        ahead = now.get(join("next", key))
        if OBSERVATION_NAMES & {*parts(key)} and ahead is not None and ahead.shape == following.shape:
            ahead = ahead.to(following.dtype)
            is_known = is_known | (stored := ahead == ahead).any(-1)
            differs = differs | (stored & (ahead != following)).any(-1)
            moves = moves | (ahead != now[key]).any(-1)
    matches = is_known & ~differs
    # Placeholders never move, and after augmentation no step leads on to another.
    tells = (matches & moves).any()
    return matches & tells, differs & tells
