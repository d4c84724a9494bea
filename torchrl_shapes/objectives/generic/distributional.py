"""For `DistributionalDQNLoss`, whose network gives log-probs `[*batch, atoms, n]`."""

from collections.abc import Callable
from math import prod
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.modules import DistributionalDQNnet, DistributionalQValueModule
from torchrl.objectives import LossModule

from ..._tensors import join, label
from ...errors import ShapeError
from ...modules import greedy_action
from ...shapes import squeezed
from ..batch.align import Batch, action_mask, meet
from ..batch.kind import Network, Output
from ..batch.layout import not_an_index
from ..batch.plan import Entry, Plan
from ..policy.actions import check_stored
from ..spec import resolve
from .q_learning import QLearning
from .q_values import QProxy


class _DistributionalProxy(QProxy):
    __slots__ = ()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """The loss works on flat rows, but the network gets the caller's layout."""
        batch = self._context.current()
        if batch is None or len(args) != 1 or not isinstance(args[0], TensorDictBase):
            return QProxy.__call__(self, *args, **kwargs)
        data, size = args[0], batch.plan.batch
        if len(size) == 1 or data.batch_size != (prod(size),):
            return QProxy.__call__(self, data, **kwargs)
        out = QProxy.__call__(self, data.reshape(size).copy(), **kwargs)
        return data.update(out.select(*self._plain.out_keys, strict=False).reshape(-1))

    def _run_step(self, batch: Batch, module: TensorDictModuleBase, data: TensorDictBase) -> TensorDictBase:
        key, size = self._outputs[0].key, tuple(data.batch_size)
        if isinstance(module, DistributionalDQNnet) and key in module.in_keys:  # it would take the mask too
            return data.set(key, self._log_probs(batch, data).log_softmax(-2))
        if not isinstance(module, DistributionalQValueModule):
            return QProxy._run_step(self, batch, module, data)
        log_probs, mask = self._log_probs(batch, data), module.action_mask_key
        if mask is None:
            return module(data.set(key, log_probs))
        mask = action_mask(batch, mask, data[mask], size, (), log_probs.shape[-1])
        return data.update({key: log_probs, module.out_keys[0]: greedy_action(module, log_probs, mask)})

    def _log_probs(self, batch: Batch, data: TensorDictBase) -> Tensor:
        key, atoms = self._outputs[0].key, len(self._plain.support)
        tensor = data[key]
        n = squeezed(tensor.shape[data.ndim :])[1:2] or (1,)
        return meet(batch, key, tensor, tuple(data.batch_size), (), (atoms, *n), share=False)

    def _align_output(self, batch: Batch, output: Output, tensor: Tensor, out: TensorDictBase) -> Tensor:
        aligned = self._log_probs(batch, out)
        check_stored(batch, batch.plan.heads[0], aligned.shape[-1])
        return aligned


class DistributionalDQN(QLearning):
    def networks(self, loss: LossModule) -> list[Network]:
        found = super().networks(loss)
        return [x._replace(proxy=_DistributionalProxy) if x.name == "value_network" else x for x in found]

    def reads(self, loss: LossModule, data: TensorDictBase) -> Plan:
        plan = super().reads(loss, data)._replace(restarts_next=True)
        return plan._replace(wanted=(*plan.wanted, Entry(resolve(loss, "steps_to_next_obs"), "scalar", (1,))))

    def run(self, loss: LossModule, batch: Batch, method: Callable[..., Any], data: TensorDictBase) -> Any:
        if batch.for_user:
            return method(loss, data)
        keys, size, head = loss.tensor_keys, batch.plan.batch, batch.plan.heads[0]
        action = batch.plan.action(head.key)
        if squeezed(batch.plan.agents):
            if head.kind == "index" and isinstance(head.key, str):
                raise not_an_index(head.key, batch.plan.shape(action), "a row of DistributionalDQNLoss")
            raise ShapeError(
                f"{label(head.key)} {list(batch.plan.shape(action))} has agent axes, but "
                "DistributionalDQNLoss takes one action a row.",
                fix="Pass the agents' own TensorDict, whose batch size includes them, with its next step: "
                '`batch["agents"].copy().set("next", batch["next", "agents"])`. Give the network and the '
                'loss their keys without "agents".',
                entry=label(head.key),
            )
        rows = data.reshape(-1).copy()
        # Without a lone agent's axis. TorchRL misreads an index of shape [1].
        for entry in batch.plan.entries:
            event = entry.event or (1,) * (entry.role == "action")
            rows.set(entry.key, batch.entries[entry.key].reshape(len(rows), *event))
        if head.mask is not None and (mask := data.get(join("next", head.mask), None)) is not None:
            # A state with no legal action is worth 0, like a terminal one.
            width = (squeezed(mask.shape[len(size) :]) or (1,))[-1]
            legal = action_mask(batch, join("next", head.mask), mask, size, (), width)
            ended = rows.get(("next", keys.terminated), rows["next", keys.done])
            rows.set(("next", keys.terminated), ended | ~legal.any(-1).reshape(-1, 1))
        out = method(loss, rows)
        data.set(keys.priority, rows[keys.priority].reshape(*size, 1))
        return out.set("loss", out["loss"].reshape(size)) if loss.reduction == "none" else out
