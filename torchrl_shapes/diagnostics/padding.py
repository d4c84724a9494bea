"""Finds a loss that averages over excluded rows, as a plain `.mean()` does.

A mean over the batch's rows is a suspect. It is reported if the loss changes when more padding is added.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torchrl
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import inspection
from .broadcast import caller
from .report import Finding
from .sandbox import attempt, harm, watch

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


def findings(batch: TensorDictBase, loss: Any) -> Iterator[Finding]:
    masks = inspection.mask_keys(loss, batch)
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
