"""Findings about what the batch holds: dead ends, graphs, non-finite numbers and leading dims."""

from collections.abc import Iterator
from math import inf
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from .. import values
from .._tensors import any_agent, label
from ..shapes import squeezed
from .report import Finding
from .sandbox import tensors
from .subject import Subject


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
            per_agent = squeezed(bad.shape)[: len(squeezed(valid.shape))] == squeezed(valid.shape)
            rows = valid if per_agent else any_agent(valid, tuple(data.batch_size))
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
        yield Finding(
            "shape",
            name,
            f"{shape} starts with {shape[0]}, but other entries with {usual}: {others}.",
            "A recurrent layer raises about its hidden size, or rows of different steps get mixed.",
            "Cut every entry, nested ones too, at the same places. to_sequences does that.",
        )
