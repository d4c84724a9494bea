"""Finds n-step targets that bootstrap past the end of an episode.

TorchRL's `MultiStep` moves the next observation several steps ahead, and leaves `"terminated"` where it was.
"""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from .. import values
from .._tensors import label
from .report import Finding, Unexamined
from .sandbox import tensors

STEPS, TERMINATED = "steps_to_next_obs", ("next", "terminated")


def findings(batch: TensorDictBase) -> Iterator[Finding | Unexamined]:
    steps, terminated = batch.get(STEPS, None), batch.get(TERMINATED, None)
    if steps is None or terminated is None or steps.numel() % batch.numel() or not (steps > 1).any():
        return
    # One row for each run of steps along the last batch axis.
    steps = steps.reshape(batch.numel(), -1)[:, 0].reshape(-1, batch.shape[-1]).long()
    terminated = terminated.reshape(*steps.shape, -1).bool().any(-1)
    last = torch.arange(steps.shape[-1], device=steps.device) + steps - 1  # the step that a target ends on
    is_inside, is_padding = last < steps.shape[-1], steps < 1
    if ((last.diff() < 0) & ~is_padding[:, 1:]).any():
        yield Unexamined("Whether n-step targets stop at the end of an episode. Pass steps in their order.")
        return
    last = last.clamp(0, steps.shape[-1] - 1)
    bad = (terminated & (steps == 1)).gather(-1, last) & is_inside & ~is_padding & ~terminated
    for key, tensor in tensors(batch["next"]):
        if "observation" in str(key):  # it is the last step's, unless the order only seemed right
            seen = tensor.reshape(*steps.shape, -1)
            bad &= (seen == seen.gather(1, last.unsqueeze(-1).expand_as(seen))).all(-1)
    if bad.any():
        yield Finding(
            "n-step",
            label(TERMINATED),
            f"It is False in {values.name_rows(bad.reshape(batch.shape))}, whose n-step target ends on a "
            "terminal state. MultiStep moves the next observation, but not this flag.",
            "Those targets add the value of a terminal state, which is never trained.",
            'Let the flag move too: set done_keys = ["done", "truncated"] on MultiStep, or pass that to '
            "MultiStepTransform.",
        )
    elif not terminated.any():
        yield Unexamined("Whether n-step targets stop at the end of an episode, since none ends here.")
