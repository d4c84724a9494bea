"""A drop-in for TorchRL's `DistributionalQValueActor` that picks legal actions."""

from math import inf
from typing import Any

import torch
import torchrl.modules
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.modules import DistributionalDQNnet

from .errors import ShapeError
from .rows import Rows


def greedy_action(module: Any, log_probs: Tensor, mask: Tensor | None) -> Tensor:
    """The legal action with the highest mean return, from `log_probs [*batch, atoms, n]`.

    `module` is a `DistributionalQValueModule`. With no legal action, it is action 0.
    """
    if log_probs.shape[-2:-1] != module.support.shape:
        raise ShapeError(
            f"action_value {list(log_probs.shape)} does not have the support's {len(module.support)} atoms.",
            fix="Give the network the output shape [..., atoms, actions].",
            entry="action_value",
        )
    if module.action_space not in ("categorical", "one_hot"):
        raise ShapeError(
            f"action_space is {module.action_space!r}, but a mask needs one discrete action.",
            fix='Pass action_space="categorical" or "one-hot".',
        )
    means = (log_probs.detach().exp() * module.support.to(log_probs.device).unsqueeze(-1)).sum(-2)
    if mask is not None:
        rows = Rows(means, mask)
        means = torch.where(rows.mask, rows.logits, -inf)
    index = means.argmax(-1)
    is_index = module.action_space == "categorical"
    return index if is_index else torch.nn.functional.one_hot(index, means.shape[-1])


class _MaskedPick(torchrl.modules.DistributionalQValueModule):
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        log_probs, mask = (tensordict[key] for key in (self.action_value_key, self.action_mask_key))
        return tensordict.set(self.out_keys[0], greedy_action(self, log_probs, mask))


class DistributionalQValueActor(torchrl.modules.DistributionalQValueActor):
    """TorchRL's class, with the same arguments and `state_dict`, but its `action_mask_key` works.

    The network writes `[*batch, atoms, n]`, and the mask `[*batch, n]` pairs with it by the shape contract.
    The action is the legal one with the highest mean return, or 0 if none is legal.

    Example:
        >>> import torch
        >>> import torchrl
        >>> from tensordict import TensorDict
        >>> from torchrl_shapes import DistributionalQValueActor
        >>> net = torchrl.modules.MLP(3, (11, 4))
        >>> actor = DistributionalQValueActor(
        ...     net, torch.linspace(-1, 1, 11), action_space="categorical", action_mask_key="action_mask"
        ... )
        >>> batch = TensorDict({"observation": torch.zeros(2, 3), "action_mask": torch.eye(4)[2:]}, [2])
        >>> actor(batch)["action"]
        tensor([2, 3])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        *others, pick = self.module
        if pick.action_mask_key is not None:
            pick.__class__ = _MaskedPick
            if isinstance(others[-1], DistributionalDQNnet):  # TorchRL's takes a log-softmax of the mask too
                others[-1].in_keys = others[-1].out_keys = [pick.action_value_key]
            self.out_keys: list[Any] = [key for key in self.out_keys if key != pick.action_mask_key]
