"""Finds the copies of its last step with which `rollout(break_when_all_done=True)` fills each row."""

from math import gcd

import torch

from .._tensors import PADDING
from ..errors import warn
from .step_info import StepInfo

_TWO_READINGS = (
    "In batch size {}, some episodes of one step are followed by exact copies of themselves. Either those "
    "are episodes too, or rollout(break_when_all_done=True) filled the rows with them. We count them, as "
    f"TorchRL does. To say which steps are real, set {PADDING}."
)


def without_repeats(steps: StepInfo, axis: int) -> StepInfo:
    """`steps`, on the host, with such copies as padding. A collector makes none, and a mask says it all."""
    if steps.ids is not None or steps.valid is not None or not steps.size:
        return steps
    done = steps.done.movedim(axis, -1)
    if not (copies := done[..., :-1] & done[..., 1:]).any():
        return steps
    # What the environment wrote. Values that were added later may differ in their last digits.
    paths = [x for x in steps.entries if x[0] == "next" or "action" in x or ("next", *x) in steps.entries]
    for path in paths:
        table = steps.table(path).movedim(axis, -2)
        first, second = (table[..., part, :][copies] for part in (slice(-1), slice(1, None)))
        is_same = first.isclose(second, equal_nan=True) if table.is_floating_point() else first == second
        copies = copies.masked_scatter(copies, is_same.all(-1).cpu())
    # No episode begins inside a row of such a rollout, which may have been flattened since.
    length = gcd(done.shape[-1], *((done[..., :-1] & ~copies).nonzero()[:, -1] + 1).tolist())
    copies = torch.cat([torch.zeros_like(done[..., :1]), copies], -1).unflatten(-1, (-1, length))
    copies[..., 0] = False
    if not copies.any():
        return steps
    is_late = ~done.unflatten(-1, (-1, length))[..., :1]  # a copy of an episode's later step is no episode
    if not (copies & is_late).any():
        warn(_TWO_READINGS.format(list(steps.size)))
        return steps
    return steps._replace(valid=~copies.flatten(-2).movedim(-1, axis))
