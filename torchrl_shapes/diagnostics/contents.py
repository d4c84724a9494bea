"""Findings about what the batch holds: dead ends, graphs, non-finite numbers and n-step targets."""

from collections.abc import Iterator
from math import inf
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from .. import values
from .._tensors import any_agent, label, rows_for
from ..shapes import squeezed
from .report import Finding, Findings, Unexamined
from .sandbox import tensors
from .subject import Subject

_TERMINATED = "next", "terminated"


def dead_ends(subject: Subject) -> Iterator[Finding]:
    """Next states that allow no action though the episode goes on, in a loss that bootstraps from them."""
    if (found := subject.probe.dead_ends()) is not None and found[1].any():
        text = f"No legal action in {values.name_rows(found[1])}, which are not terminated."
        effect = "Their targets lose all that follows. Plain TorchRL gives NaN or infinity."
        yield Finding("mask", label(found[0]), text, effect, "Store the next observation's real mask.")


def attached(batch: TensorDictBase, subject: Subject) -> Iterator[Finding]:
    """Stored actions and log-probs of the caller's `batch` that still have a graph."""
    for key in subject.probe.stored_keys():
        if batch[key].requires_grad:
            effect = "PPO raises. Other losses may send gradients through the collection."
            yield Finding("loss", label(key), "It requires grad.", effect, "Collect under torch.no_grad().")


def non_finite(data: Any, valid: Tensor | None) -> Iterator[Finding]:
    """NaN and infinity, outside the rows that `valid [*S]` excludes."""
    found = dict(tensors(data))
    ndim = (data.ndim if isinstance(data, TensorDictBase) else 0) or 1
    for key, tensor in found.items():
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        bad, path = ~tensor.isfinite(), (key,) if isinstance(key, str) else key
        if "logits" in path[-1] or "action_value" in path[-1]:  # masked slots may hold anything
            mask = found.get("action_mask" if len(path) == 1 else (*path[:-1], "action_mask"))
            bad &= tensor != -inf
            if mask is not None and squeezed(mask.shape) == squeezed(bad.shape):
                bad &= mask.reshape(bad.shape) != 0
        if valid is not None:
            rows = rows_for(valid, bad, tuple(data.batch_size))
            bad = (bad.reshape(rows.numel(), -1) & rows.reshape(-1, 1)).reshape(bad.shape)
        if bad.any():
            where = values.name_rows(any_agent(bad, tuple(bad.shape[:ndim])))
            effect = "One such number makes the loss NaN, and after one update every weight."
            fix = "Find where it is first computed: a division by zero, the log of 0, or a diverged network."
            if is_fine := _is_terminal(found, path, bad):
                effect = "None in a wrapped estimator, since these steps terminate. Q-learning gives NaN."
                fix = "Wrap the loss and estimator. For DQN, SAC, IQL or CQL, store 0 there."
            yield Finding("non-finite", label(key), f"NaN or infinity in {where}.", effect, fix, not is_fine)


def _is_terminal(found: dict[Any, Tensor], path: tuple[str, ...], bad: Tensor) -> bool:
    """Whether the entry describes next states, and is `bad` only in those from which nothing bootstraps."""
    flags = [found.get((*path[:depth], "terminated")) for depth in range(len(path) - 1, 0, -1)]
    ended = next((x for x in flags if x is not None), None)
    if path[0] != "next" or "reward" in path[-1] or ended is None or bad.numel() % ended.numel():
        return False
    return not (bad.reshape(ended.numel(), -1) & ~ended.bool().reshape(-1, 1)).any()


def leading_dims(data: Any) -> Iterator[Finding]:
    """Entries of a plain dict whose first dim is not that of most others."""
    groups: dict[int, list[tuple[str, list[int]]]] = {}
    for key, tensor in tensors(data):
        if tensor.ndim:
            groups.setdefault(len(tensor), []).append((label(key), list(tensor.shape)))
    usual = max(groups, key=lambda size: len(groups[size]), default=0)
    others = ", ".join(f"{name} {shape}" for name, shape in groups.pop(usual, [])[:4])
    for name, shape in (entry for group in groups.values() for entry in group):
        text = f"{shape} starts with {shape[0]}, but other entries with {usual}: {others}."
        effect = "A recurrent layer raises about its hidden size, or rows of different steps get mixed."
        fix = "Cut every entry, nested ones too, at the same places. to_sequences does that."
        yield Finding("shape", name, text, effect, fix)


def n_step_targets(batch: TensorDictBase) -> Findings:
    """Targets that bootstrap past the end of an episode, as after TorchRL's `MultiStep`."""
    steps, terminated = batch.get("steps_to_next_obs", None), batch.get(_TERMINATED, None)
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
            label(_TERMINATED),
            f"It is False in {values.name_rows(bad.reshape(batch.shape))}, whose n-step target ends on a "
            "terminal state. MultiStep moves the next observation, but not this flag.",
            "Those targets add the value of a terminal state, which is never trained.",
            'Let the flag move too: set done_keys = ["done", "truncated"] on MultiStep, or pass that to '
            "MultiStepTransform.",
        )
    elif not terminated.any():
        yield Unexamined("Whether n-step targets stop at the end of an episode, since none ends here.")
