"""`wrap`."""

from typing import TypeVar

import torch
from tensordict import NestedKey

from .objectives import LossSpec, wrap_module

_Module = TypeVar("_Module")


def wrap(
    module: _Module,
    spec: LossSpec | None = None,
    *,
    turn_key: NestedKey | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
    find_order: bool | None = None,
) -> _Module:
    """Make a loss, value estimator or trainer right on any layout, in place, and return it.

    It stays the same object, with the same attributes and `state_dict`. Its networks are not changed.

    Args:
        module: one of TorchRL's losses or value estimators, or any module that takes a TensorDict. For one
            of TorchRL's trainers, its loss and estimator are wrapped, and `check` runs on its first batch.
        spec: describes a loss of your own. For a subclass of a supported loss, it adds to what is known.
        turn_key: for PPO, A2C, REINFORCE and V-trace in a turn-based game, the entry that is True where a
            player decides. Other rows train only the critic, and have an importance weight of 1. A plain
            name is also looked for beside the action.
        process_group: under `DistributedDataParallel`, its processes. Counts of rows and normalisation then
            cover them all, so the gradient is that of one process on the whole batch.
        find_order: False takes the steps as stored, so that only the done flags and the loss mask end a
            return. An estimator then needs no host sync, and compiles as one graph. A loss passes it to its
            own estimator. None keeps an earlier choice, which at first is True.

    Returns:
        `module`. It now takes each entry as `[*batch, *agents]` and the entry's own axes, with or without
        size-1 axes after the batch dims.

    Raises:
        TypeError: `module` is not supported and has no `spec`. The message shows how to write one.
        ShapeError: `spec` does not fit the loss. The message names the field.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.objectives.value import GAE
        >>> from torchrl_shapes import wrap
        >>> gae = wrap(GAE(gamma=0.99, lmbda=0.95, value_network=None))
        >>> step = {"reward": torch.ones(2), "done": torch.zeros(2, 1), "state_value": torch.zeros(2, 1, 1)}
        >>> gae(TensorDict({"state_value": torch.zeros(2, 1), "next": step}, [2]))["advantage"]
        tensor([[1.9405],
                [1.0000]])
    """
    if not isinstance(module, torch.nn.Module):
        from . import trainers  # TorchRL's take as long to import as this whole package

        if isinstance(module, trainers.Trainer):
            trainers.wrap_trainer(module, spec, turn_key, process_group, find_order)
            return module
    return wrap_module(module, spec, turn_key, process_group, find_order)
