"""Tells recurrent modules where fragments start, through `"is_init"`."""

import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.compiler import is_compiling
from torchrl.objectives import DQNLoss

from ..errors import ShapeError, ShapeWarning
from ..timeline import find_timeline
from ..values import name_rows
from . import networks
from .excluded import any_agent, spread
from .heads import label

_NETWORKS = ("actor_network", "critic_network", "value_network", "qvalue_network")


def networks_of(loss: Any) -> list[Any]:
    return [network for name in _NETWORKS if (network := getattr(loss, name, None)) is not None]


def with_starts(loss: Any, data: TensorDictBase) -> TensorDictBase:
    """`data`, or a shallow copy on which no state of `loss` runs on from one fragment into another."""
    is_init = data.get("is_init", None)
    if is_init is None or not data.ndim:
        return data
    memories = networks.memories(*networks_of(loss))
    if not memories:
        return data
    if data.shape[-1] > 1 and not is_compiling():
        is_init = is_init.bool() | spread(_breaks(data, memories), is_init)
    data = data.copy().set("is_init", is_init)
    # These two run a network on the next observations alone, which start one step into each fragment.
    if (isinstance(loss, DQNLoss) and loss.double_dqn) or loss._needs.reads_logits:
        if networks.stateless(memories):
            raise ShapeError(
                f"{type(loss).__name__} runs its networks on the next observations alone, but a "
                "TransformerModule stores no state to start them from. Use an LSTMModule or GRUModule, or "
                "DQNLoss with double_dqn=False."
            )
        states = networks.state_keys(memories).values()
        if missing := [label(key) for key in states if data.get(key, None) is None]:
            raise ShapeError(
                f"The batch has no {', '.join(missing)}, so next values would start from no memory. Run each "
                "recurrent module during collection, and keep the states that it writes."
            )
        first = (torch.arange(data.shape[-1], device=is_init.device) == 0).expand(data.shape)
        data.set(("next", "is_init"), is_init | spread(first, is_init))
    return data


def _breaks(data: TensorDictBase, memories: list[Any]) -> Tensor:
    """Bool `[*batch]`: the step is real, and does not continue the one before it in its row."""
    timeline, device = find_timeline(data), data.get("is_init").device
    if timeline.is_interleaved or (timeline.axis != data.ndim - 1 and data.shape[timeline.axis] > 1):
        raise ShapeError(
            f"A recurrent module reads time along the last axis, but the steps of batch size "
            f"{list(data.shape)} do not follow each other there. Cut the batch as collected with "
            "to_sequences, and shuffle whole sequences."
        )
    breaks = (~timeline.follows if timeline.valid is None else ~timeline.follows & timeline.valid).to(device)
    require_restartable(memories, data, breaks)
    breaks[..., 0] = False
    return breaks


def require_restartable(memories: list[Any], data: TensorDictBase, starts: Tensor) -> None:
    """Raise if a module with no stored state would have to start inside an episode, at `starts [*batch]`."""
    if not (modules := networks.stateless(memories)):
        return
    batch, is_init = tuple(data.batch_size), data.get("is_init", None)
    is_init = torch.zeros_like(starts) if is_init is None else any_agent(is_init.bool(), batch)
    inside = starts & ~is_init
    if not any(module.validate_windows for module in modules):  # the user answers for each row's start
        inside[..., 0] = False
    fix = "Give it whole episodes: collect with InitTracker, and sample trajectories from their first step."
    if inside.any():
        raise ShapeError(
            f'A fragment starts inside an episode, with "is_init" False, in {name_rows(inside)}. A '
            f"TransformerModule stores no state, so it cannot restart there. {fix}"
        )
    count = data.get("step_count", None)
    if count is not None and (late := starts & is_init & any_agent(count > 0, batch)).any():
        warnings.warn(
            f'"is_init" is set where "step_count" is above 0, in {name_rows(late)}. Either these episodes '
            "begin with skipped steps, or they are slices, whose past a TransformerModule does not see. "
            f'{fix} If they are whole, leave "step_count" out.',
            ShapeWarning,
            stacklevel=2,
        )
