"""Finds the copies of its last step with which `rollout(break_when_all_done=True)` fills each row."""

from typing import Any

from tensordict import TensorDictBase

from .._tensors import PADDING, label
from ..time import read_steps, time_axis, without_repeats
from ..values import name_rows
from .inspection import estimates_advantages
from .report import Finding


def marked(batch: TensorDictBase, loss: Any) -> tuple[TensorDictBase, list[Finding]]:
    """`batch` with such copies as padding, and the finding about them."""
    steps = read_steps(batch, size := tuple(batch.batch_size)).on_host()
    if (
        valid := without_repeats(steps, time_axis(batch, size, None)[0]).valid
    ) is steps.valid or valid is None:
        return batch, []
    finding = Finding(
        "mask",
        label(PADDING),
        f"It is absent, but an episode's last step is repeated in {name_rows(~valid)}, as after "
        "rollout(break_when_all_done=True).",
        "Unless they are marked as padding, a loss trains on the copies.",
        f"Run a wrapped value estimator first, which marks them, or set {PADDING} to "
        'done.cumsum(-1) <= 1, where done is batch["next", "done"][..., 0], '
        "on the rollout as it was returned, before it is flattened or transposed.",
        failure=not estimates_advantages(loss, batch),
    )
    return batch.copy().set(PADDING, valid.to(batch["next", "done"].device)), [finding]
