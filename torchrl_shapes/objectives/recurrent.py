"""Tells a loss's recurrent modules where fragments start.

They read time along the last batch axis, and take up a stored state only where `"is_init"` is set.
"""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torch.compiler import is_compiling
from torchrl.modules import GRUModule, LSTMModule

from ..errors import ShapeError
from ..timeline import find_timeline
from .excluded import spread
from .heads import label

_NETWORKS = ("actor_network", "critic_network", "value_network", "qvalue_network")


def _memories(*networks: Any) -> list[Any]:
    modules = [module for net in networks if isinstance(net, nn.Module) for module in net.modules()]
    return [module for module in modules if isinstance(module, (LSTMModule, GRUModule))]


def reset_keys(network: Any) -> list[NestedKey]:
    """The `is_init` entries of the recurrent modules in `network`: empty if it has none."""
    return [module.in_keys[-1] for module in _memories(network)]


def next_state_keys(*networks: Any) -> list[NestedKey]:
    """Where the recurrent modules in `networks` write their state after a step."""
    return [key for module in _memories(*networks) for key in module.out_keys[1:]]


def with_starts(loss: Any, data: TensorDictBase) -> TensorDictBase:
    """`data`, or a shallow copy on which no state of `loss` runs on from one fragment into another."""
    is_init = data.get("is_init", None)
    if is_init is None or not data.ndim:
        return data
    states = next_state_keys(*(getattr(loss, name, None) for name in _NETWORKS))
    if not states:
        return data
    if data.shape[-1] > 1 and not is_compiling():
        is_init = is_init.bool() | spread(_breaks(data), is_init)
    data = data.copy().set("is_init", is_init)
    # These two run their networks on the next observations alone, which start one step into each fragment.
    if getattr(loss, "double_dqn", False) or loss._needs.reads_logits:
        if missing := [label(key) for key in states if data.get(key, None) is None]:
            raise ShapeError(
                f"The batch has no {', '.join(missing)}, so next values would start from no memory. Run each "
                "recurrent module during collection, and keep the states that it writes."
            )
        first = (torch.arange(data.shape[-1], device=is_init.device) == 0).expand(data.shape)
        data.set(("next", "is_init"), is_init | spread(first, is_init))
    return data


def _breaks(data: TensorDictBase) -> Tensor:
    """Bool `[*batch]`: the step does not continue the one before it in its row. Padding breaks nothing."""
    timeline = find_timeline(data)
    order, linked = timeline.order, ~timeline.last[:-1]
    in_place = linked & (order.diff() == 1)
    if 2 * in_place.sum() < linked.sum():
        raise ShapeError(
            f"A recurrent module reads time along the last axis, but the steps of batch size "
            f"{list(data.shape)} do not follow each other there. Cut the batch as collected with "
            "to_sequences, and shuffle whole sequences."
        )
    real = linked.new_zeros(data.numel()).index_fill(0, order, True)
    breaks = (real & real.roll(1)).index_fill(0, order[1:][in_place], False).reshape(data.shape)
    breaks[..., 0] = False
    return breaks
