"""The adapter for `DistributionalDQNLoss`, whose network gives log-probs `[*batch, atoms, n]`."""

from collections.abc import Callable
from math import prod
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.modules import DistributionalDQNnet, DistributionalQValueModule

from ..._tensors import join, label
from ...errors import ShapeError
from ...modules import greedy_action
from ...shapes import squeezed
from ..batch.actions import check_stored, stored_action
from ..batch.call import Call
from ..batch.plan import Wanted, not_an_index
from ..networks.q_values import QView
from ..networks.views import Output
from .adapter import Network
from .q_learning import QLearning


class _DistributionalView(QView):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The loss works on flat rows, but the network gets the caller's layout."""
        call = self._scope.call
        if call is None or len(args) != 1 or not isinstance(args[0], TensorDictBase):
            return QView.__call__(self, *args, **kwargs)
        data, batch = args[0], call.layout.batch
        if len(batch) == 1 or data.batch_size != (prod(batch),):
            return QView.__call__(self, data, **kwargs)
        out = QView.__call__(self, data.reshape(batch).copy(), **kwargs)
        return data.update(out.select(*self._plain.out_keys, strict=False).reshape(-1))

    def _run_step(self, call: Call, module: Any, data: TensorDictBase) -> TensorDictBase:
        key, batch = self._outputs[0].key, tuple(data.batch_size)
        if (
            isinstance(module, DistributionalDQNnet) and key in module.in_keys
        ):  # TorchRL's would take the mask too
            return data.set(key, self._log_probs(call, data).log_softmax(-2))
        if not isinstance(module, DistributionalQValueModule):
            return QView._run_step(self, call, module, data)
        log_probs, mask = self._log_probs(call, data), module.action_mask_key
        if mask is None:
            return module(data.set(key, log_probs))
        mask = call.action_mask(mask, data[mask], batch, (), log_probs.shape[-1])
        return data.update({key: log_probs, module.out_keys[0]: greedy_action(module, log_probs, mask)})

    def _log_probs(self, call: Call, data: TensorDictBase) -> Tensor:
        key, atoms = self._outputs[0].key, len(self._plain.support)
        tensor = data[key]
        n = squeezed(tensor.shape[data.ndim :])[1:2] or (1,)
        return call.conform(key, tensor, tuple(data.batch_size), (), (atoms, *n), share=False)

    def _align_output(self, call: Call, output: Output, tensor: Tensor, out: TensorDictBase) -> Tensor:
        aligned = self._log_probs(call, out)
        check_stored(call, call.layout.heads[0], aligned.shape[-1])
        return aligned


class DistributionalDQN(QLearning):
    def networks(self, loss: Any) -> list[Network]:
        return [
            x._replace(view=_DistributionalView) if x.name == "value_network" else x
            for x in super().networks(loss)
        ]

    def prepare(self, loss: Any, batch: TensorDictBase) -> TensorDictBase:
        return self._with_next_starts(loss, batch)

    def scalars(self, loss: Any) -> list[Wanted]:
        return [*super().scalars(loss), Wanted(loss.tensor_keys.steps_to_next_obs, "scalar", (1,))]

    def run(self, loss: Any, call: Call, method: Callable[..., Any], data: TensorDictBase) -> Any:
        if not call.is_stock:
            return method(loss, data)
        keys, batch, head = loss.tensor_keys, call.layout.batch, call.layout.heads[0]
        action = stored_action(call, head.key)
        if squeezed(call.layout.agents):
            if head.kind == "index" and isinstance(head.key, str):
                raise not_an_index(head.key, action.tensor.shape, "a row of DistributionalDQNLoss")
            raise ShapeError(
                f"{label(head.key)} {list(action.tensor.shape)} has agent axes, but DistributionalDQNLoss "
                "takes one action a row.",
                fix="Pass the agents' own TensorDict, whose batch size includes them.",
                entry=label(head.key),
            )
        rows = data.reshape(-1).copy()
        for (
            entry
        ) in call.layout.entries:  # without a lone agent's axis; TorchRL misreads an index of shape [1]
            event = entry.event or (1,) * (entry.role == "action")
            rows.set(entry.key, call.batch.entries[entry.key].reshape(len(rows), *event))
        if head.mask is not None and (mask := data.get(join("next", head.mask), None)) is not None:
            # A state with no legal action is worth 0, like a terminal one.
            width = (squeezed(mask.shape[len(batch) :]) or (1,))[-1]
            is_empty = ~call.action_mask(join("next", head.mask), mask, batch, (), width).any(-1).reshape(
                -1, 1
            )
            ended = rows.get(("next", keys.terminated), rows["next", keys.done])
            rows.set(("next", keys.terminated), ended | is_empty)
        out = method(loss, rows)
        data.set(keys.priority, rows[keys.priority].reshape(*batch, 1))
        return out.set("loss", out["loss"].reshape(batch)) if loss.reduction == "none" else out
