"""In `QMixerLoss`, Q-values are each agent's, and everything after the mixer is the team's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from ..._private import REDUCE
from ..._tensors import PADDING, any_agent, label
from ..._versions import HAS_LOSS_MASKS
from ...errors import warn
from ...values import may_check, read_mask
from ..batch.kind import Network, Output, loss_masks
from ..batch.plan import Entry, Plan
from ..processes import group_of
from .q_learning import QLearning

_TEAM_MASK = "_team_mask"
_PLACEHOLDER = (
    f"{label(PADDING)} is False in every row, but the rows have rewards. Either the mask is a placeholder, "
    "or all rows are padding. We count them, as TorchRL does. To choose, set loss.loss_mask_key to None, or "
    f"to {PADDING}."
)


def _reduce(loss: LossModule, method: Callable[..., Any], terms: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """TorchRL gives its reduction no batch here, and so counts the padding."""
    batch = loss._shapes_context.batch
    if batch is not None and batch.critic_rows is not None and not args:
        kwargs.setdefault("mask", any_agent(batch.critic_rows, batch.plan.batch))
    return method(loss, terms, *args, **kwargs)


def _without_placeholder(loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
    """TorchRL's QMIX reads no mask, so an unfilled one does no harm there. Real padding has no reward."""
    mask, reward = batch.get(PADDING, None), batch.get(("next", loss.tensor_keys.reward), None)
    if getattr(loss, "loss_mask_key", "auto") != "auto" or mask is None or reward is None:
        return batch
    if group_of(loss) is not None:  # the rows that count may all be in other processes
        return batch
    is_unfilled = ~mask.bool().any() & reward.bool().any() & reward.isfinite().all()
    if not may_check(mask):
        return batch.copy().set(PADDING, mask.masked_fill(is_unfilled, 1))
    if is_unfilled:
        warn(_PLACEHOLDER)
        return batch.exclude(PADDING)
    return batch


class QMix(QLearning):
    spec = replace(QLearning.spec, q_networks=["local_value_network"])
    hooks = {REDUCE: _reduce} if HAS_LOSS_MASKS else {}
    lone_agent = "always"
    masks_since = (0, 15)
    target_is_per_agent = False

    def networks(self, loss: LossModule) -> list[Network]:
        keys = loss.tensor_keys
        local, team = Output(keys.action_value), Output(keys.global_value, per_agent=False)
        mixer = Network("mixer_network", "value", (team,))
        return [*super().networks(loss), mixer, Network("global_value_network", "q", (local, team))]

    def prepare(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        """A step counts if it does for any agent. The mixer reads the others' Q-values all the same."""
        batch, valid = _without_placeholder(loss, batch), None
        for key in loss_masks(loss, batch):
            if (mask := batch.get(key, None)) is not None:
                mask = any_agent(read_mask(mask, label(key))[0], tuple(batch.batch_size))
                valid = mask if valid is None else valid & mask
        return batch if valid is None else batch.copy().set(_TEAM_MASK, valid)

    def reads(self, loss: LossModule, data: TensorDictBase) -> Plan:
        plan = super().reads(loss, data)
        others = [x._replace(per_agent=False) for x in plan.wanted if x.role != "mask"]
        return plan._replace(wanted=(Entry(_TEAM_MASK, "mask"), *others))
