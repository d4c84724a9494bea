"""Findings about excluded rows: a loss that counts them, turns among them, and repeats that should be."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torchrl
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._tensors import PADDING, join, label
from ..errors import ShapeError
from ..time import find_fragments, read_steps, time_axis, without_repeats
from ..values import name_rows
from .broadcast import caller
from .inspection import estimates_advantages, mask_keys, turn_key_that_v_trace_lacks
from .report import Finding
from .sandbox import attempt, harm, watch
from .subject import Subject

_NOT_THE_USERS = (Path(torchrl.__file__).parent, Path(__file__).parents[1])
_REDUCING = ("mean", "sum", "_loss", "cross_entropy", "with_logits", "kl_div")


class _Watcher(TorchFunctionMode):
    """Notes, by file and line, where a user's code reduces the batch's rows to one number with a gradient."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.places: dict[str, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name.endswith(_REDUCING) and isinstance(out, Tensor) and out.requires_grad and out.numel() == 1:
            place, line = caller()
            is_users = not any(map(Path(place).is_relative_to, _NOT_THE_USERS))
            if is_users and args and isinstance(args[0], Tensor) and args[0].numel() % self.rows == 0:
                self.places[place] = f"{name} counts the rows that the loss mask excludes{line}"
        return out


def plain_means(batch: TensorDictBase, loss: Any) -> Iterator[Finding]:
    """A mean over the batch's rows is a suspect. It is reported if more padding changes the loss."""
    masks = mask_keys(loss, batch)
    if not isinstance(loss, nn.Module) or all(batch[key].all() for key in masks):
        return
    if watch(loss, batch, watcher := _Watcher(batch.numel())) or not watcher.places:
        return
    # Copies of one row, since a second copy of the whole batch would leave a plain mean as it is.
    extra = batch[(0,) * batch.ndim].expand(batch.shape).clone()
    extra.update({key: torch.zeros_like(batch[key]) for key in masks}).names = batch.names
    given, longer = attempt(loss, batch), attempt(loss, torch.cat([batch, extra]))
    if isinstance(given, Tensor) and isinstance(longer, Tensor) and harm(longer, given):
        for place, text in watcher.places.items():
            effect = "The loss and its gradient change with the amount of padding."
            yield Finding("loss", place, text, effect, "Average with valid_mean(terms, batch).")


def turns_as_masks(subject: Subject) -> Iterator[Finding]:
    if not subject.probe.learns_values:
        return
    key = getattr(subject.wrapped, "loss_mask_key", "auto")
    if key in (None, "auto", PADDING) or key not in subject.batch:
        return
    now, after = _in_consecutive_steps(subject.batch, key)
    # Padding, a burn-in or an agent's death switches a mask one way only.
    if (now & ~after).any() and (~now & after).any():
        then = f"use wrap(loss, turn_key={key!r})" if subject.probe.takes_turn_key else "train on every row"
        text = "It is the loss mask, and it goes off and on again within episodes, as turns do."
        effect = "No value is learnt in the excluded rows, where rewards such as a defeat arrive."
        fix = f"If it marks turns, set loss.loss_mask_key to 'auto' and {then}."
        yield Finding("mask", label(key), text, effect, fix)


def unweighted(loss: object) -> list[Finding]:
    if (key := turn_key_that_v_trace_lacks(loss)) is None:
        return []
    found = "The VTrace that last ran this policy has no turn_key, and the loss has."
    effect = "Moves that were never played weight the returns."
    return [Finding("mask", label(key), found, effect, f"Use wrap(estimator, turn_key={key!r}).")]


def _in_consecutive_steps(batch: TensorDictBase, key: NestedKey) -> tuple[Tensor, Tensor]:
    """The mask `[pairs, agents]` in each step that has a next one, and in that one."""
    mask = batch[key].bool().reshape(batch.numel(), -1)
    if (after := batch.get(join("next", key), None)) is not None and after.numel() == mask.numel():
        return mask, after.bool().reshape(mask.shape)
    info = read_steps(batch, tuple(batch.batch_size)).on_host()
    try:
        order, is_last = find_fragments(batch, info).steps(info.done)
    except ShapeError:  # shuffled steps show nothing
        return mask, mask
    steps, continues = mask.cpu()[order], ~is_last[:-1]
    return steps[:-1][continues], steps[1:][continues]


def marked(batch: TensorDictBase, loss: Any) -> tuple[TensorDictBase, list[Finding]]:
    """`batch` with the steps that `rollout` repeats as padding, and the finding about them."""
    steps = read_steps(batch, size := tuple(batch.batch_size)).on_host()
    valid = without_repeats(steps, time_axis(batch, size, None)[0]).valid
    if valid is steps.valid or valid is None:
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
