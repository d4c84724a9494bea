"""Findings about what the batch holds: actions, masks, non-finite numbers and leading dims."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import inf
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from .. import values
from ..distributions import MaskedCategorical, MaskedOneHotCategorical
from ..distributions.base import MaskedDistribution
from ..errors import ShapeError
from ..objectives import excluded
from ..objectives.heads import Head, join, label
from ..objectives.layout import conform
from ..shapes import solid
from .report import Finding
from .sandbox import tensors
from .subject import Subject


def _probe(subject: Subject, head: Head, widths: Mapping[Any, int]) -> MaskedDistribution | None:
    """A distribution that knows the legal actions of `head`."""
    assert subject.call is not None
    dist = subject.dist.dists.get(head.key) if subject.dist and subject.layout.composite else subject.dist
    if isinstance(dist, MaskedDistribution):
        return dist
    if head.kind not in ("index", "one-hot"):
        return None
    entry, mask = subject.layout.actions[head.key], subject.stored_mask(head)
    if mask is None:
        scores = subject.outputs.get(subject.parameter_keys().get("logits", "logits"), None)
        if scores is None and head.key not in widths:
            return None
        n = widths[head.key] if scores is None else scores.shape[-1]
        mask = torch.ones(*subject.layout.batch, n, dtype=torch.bool, device=entry.tensor.device)
    mask = subject.call.action_mask(
        head.mask or "mask", mask, subject.layout.batch, entry.agents, mask.shape[-1]
    )
    return (MaskedCategorical if head.kind == "index" else MaskedOneHotCategorical)(mask.float(), mask=mask)


def actions(subject: Subject, widths: Mapping[Any, int]) -> Iterator[Finding]:
    """Actions out of range or forbidden, and rows that allow none. `widths` are the specs'."""
    call = subject.call
    for head in subject.layout.heads if call else ():
        with suppress(ShapeError):  # the shapes have their own findings
            if call and head.key in call.aligned and (dist := _probe(subject, head, widths)):
                yield from _head(head, dist, call.aligned[head.key], call.valid)


def _head(head: Head, dist: MaskedDistribution, action: Tensor, valid: Tensor | None) -> Iterator[Finding]:
    rows, index, name = dist._dense(), dist._decode(action), label(head.key)
    outside = (index < 0) | (index >= index.new_tensor(rows.nvec))
    allowed = "one-hot" if head.kind == "one-hot" else f"an index below {', '.join(map(str, rows.nvec))}"
    if (bad := excluded.keep(valid, outside.any(-1))).any():
        effect = "Plain TorchRL raises, or gives -100 a log-prob of 0 without an error."
        fix = "Store the action that the policy chose. Exclude padding with a loss mask."
        yield Finding("action", name, f"Not {allowed} in {values.name_rows(bad)}.", effect, fix)
    if (bad := excluded.keep(valid, rows.forbids(index * ~outside) & ~outside.any(-1))).any():
        effect = "Its log-prob is -inf: plain TorchRL drops the gradient and logs an infinite kl_approx."
        fix = (
            "Store the mask that the policy saw when it acted, and draw random actions under it (ActionMask)."
        )
        yield Finding("action", name, f"Forbidden by its mask in {values.name_rows(bad)}.", effect, fix)
    if (bad := excluded.keep(valid, rows.empty().any(-1))).any():
        effect = (
            "These rows teach the policy nothing, yet count in every mean. Plain TorchRL gives NaN or raises."
        )
        fix = "Allow a no-op action, or exclude the rows with a loss mask."
        yield Finding(
            "mask", label(head.mask or head.key), f"No legal action in {values.name_rows(bad)}.", effect, fix
        )


def dead_ends(subject: Subject) -> Iterator[Finding]:
    """Next states that allow no action though the episode goes on, in a loss that bootstraps from them."""
    call, loss = subject.call, subject.wrapped
    if call is None or loss is None or not loss._needs.next_columns or subject.heads[0].mask is None:
        return
    key = join("next", subject.heads[0].mask)
    ended, mask = call.aligned.get(join("next", call.keys.terminated)), subject.batch.get(key, None)
    with suppress(ShapeError):
        if ended is not None and mask is not None:
            mask = conform(key, mask, call.layout.batch, call.layout.agents, mask.shape[-1:])
            if (bad := excluded.keep(call.valid, ~mask.bool().any(-1) & ~ended.squeeze(-1))).any():
                found = f"No legal action in {values.name_rows(bad)}, which are not terminated."
                effect = "Their targets lose all that follows. Plain TorchRL gives NaN or infinity."
                yield Finding("mask", label(key), found, effect, "Store the next observation's real mask.")


def attached(batch: TensorDictBase, loss: Any) -> Iterator[Finding]:
    """Stored actions and log-probs that still have a graph."""
    keys = [loss.tensor_keys.action, getattr(loss.tensor_keys, "sample_log_prob", [])]
    keys = [key for some in keys for key in (some if isinstance(some, list) else [some])]
    for key, tensor in tensors(batch):
        if tensor.requires_grad and key in keys:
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
            if mask is not None and solid(mask.shape) == solid(bad.shape):
                bad &= mask.reshape(bad.shape) != 0
        if valid is not None:
            per_agent = solid(bad.shape)[: len(solid(valid.shape))] == solid(valid.shape)
            rows = valid if per_agent else excluded.any_agent(valid, tuple(data.batch_size))
            bad = (bad.reshape(rows.numel(), -1) & rows.reshape(-1, 1)).reshape(bad.shape)
        if bad.any():
            where = values.name_rows(excluded.any_agent(bad, tuple(bad.shape[:ndim])))
            effect = "One such number makes the loss NaN, and after one update every weight."
            fix = "Find where it is first computed: a division by zero, the log of 0, or a diverged network."
            yield Finding("non-finite", label(key), f"NaN or infinity in {where}.", effect, fix)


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
