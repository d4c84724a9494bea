"""The public way in."""

from typing import TypeVar

import torchrl.objectives
from tensordict import NestedKey
from torch import nn

from .._compat import exists
from . import estimators, losses
from .spec import LossSpec
from .subclass import Wrapped, wrapped_class

_Module = TypeVar("_Module")


def wrap(module: _Module, spec: LossSpec | None = None, *, turn_key: NestedKey | None = None) -> _Module:
    """Make a loss or value estimator right on any layout, in place, and return it.

    It stays the same object, with the same attributes and `state_dict`. Its networks are not changed.

    Args:
        module: one of TorchRL's losses or value estimators, or any module that takes a TensorDict.
        spec: describes a loss of your own. For a subclass of a supported loss, it adds to what is known.
        turn_key: for PPO, A2C and REINFORCE in a turn-based game, the entry that is True where a player
            decides. Other rows train only the critic. A plain name is also looked for beside the action.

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
        >>> step = {"reward": torch.ones(2), "done": torch.ones(2, 1), "state_value": torch.zeros(2, 1, 1)}
        >>> gae(TensorDict({"state_value": torch.zeros(2, 1), "next": step}, [2]))["advantage"]
        tensor([[1.],
                [1.]])
    """
    if not isinstance(spec, LossSpec | None):
        raise TypeError(f"spec must be a LossSpec, but is a {type(spec).__name__}.")
    if isinstance(module, estimators.SUPPORTED):
        if spec is not None or turn_key is not None:
            raise TypeError(
                f"{type(module).__name__} is a value estimator, and takes no LossSpec or turn_key. "
                "Give them to the loss."
            )
        if not isinstance(module, Wrapped):
            module.__class__ = wrapped_class(module.__class__)
    elif (
        isinstance(module, Wrapped)
        or losses.adapter_of(type(module))
        or (spec and isinstance(module, nn.Module))
    ):
        losses.attach(module, spec, turn_key)
    else:
        raise TypeError(_unknown(module))
    return module


def _unknown(module: object) -> str:
    known = [
        ", ".join(sorted(cls.__name__ for cls in some if exists(cls)))
        for some in (losses.ADAPTERS, estimators.SUPPORTED)
    ]
    return (
        f"wrap cannot align a {type(module).__name__} on its own. Describe a loss, which must be an "
        "nn.Module, with a LossSpec that names its attributes and the entries that it reads:\n"
        '  wrap(loss, LossSpec(policy="actor", value_networks=["critic"], scalars=["advantage"]))\n'
        f"These and their subclasses need none.\n  Losses: {known[0]}\n  Value estimators: {known[1]}"
    )


class ClipPPOLoss(wrapped_class(torchrl.objectives.ClipPPOLoss)):  # type: ignore[misc]
    """TorchRL's `ClipPPOLoss`, with the same arguments, already wrapped.

    It takes a batch with the action and its log-prob `[*batch]`, and the advantage and value target
    `[*batch, 1]`. Size-1 axes after the batch dims do not matter.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import ProbabilisticActor
        >>> from torchrl_shapes import ClipPPOLoss, MaskedCategorical
        >>> net = TensorDictModule(torch.nn.Linear(3, 4), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(
        ...     net, ["logits", "mask"], distribution_class=MaskedCategorical, return_log_prob=True
        ... )
        >>> batch = TensorDict(observation=torch.ones(12, 3), mask=torch.ones(12, 1, 4), batch_size=[12])
        >>> with torch.no_grad():
        ...     batch = actor(batch).set("advantage", torch.ones(12, 1))
        >>> ClipPPOLoss(actor)(batch)["loss_objective"].detach()
        tensor(-1.)
    """
