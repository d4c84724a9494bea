"""The value estimator of a wrapped loss, as the loss sees it during a call."""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives.value import TD0Estimator

from . import estimators, excluded
from .layout import conform
from .networks import memories
from .views import View, view


class OwnEstimator:
    """What it gives is aligned like any other entry."""

    def __init__(self, loss: Any, estimator: Any) -> None:
        self._loss, self._estimator = loss, estimator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._estimator, name)

    def __call__(self, data: TensorDictBase, *args: Any, **kwargs: Any) -> TensorDictBase:
        call = self._loss._scope.call
        inputs = call.restore(data, list(call.aligned)).copy()
        out = self._loss._within(None, self._estimator, inputs, *args, **kwargs)
        data.update(out.exclude(*call.aligned))
        for name in self._loss._needs.columns:
            key = getattr(call.keys, name)
            if key in out:
                call.note_sharing(key, out[key])
                aligned = conform(key, out[key], tuple(data.batch_size), call.layout.agents, (1,))
                call.aligned[key] = excluded.keep(call.valid_in(tuple(data.batch_size)), aligned)
                data.set(key, call.aligned[key])
        return data

    def value_estimate(self, data: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        scope, estimator = self._loss._scope, self._estimator
        call, (_, gives, output) = scope.call, self._loss._needs.networks[-1]
        network = estimator.value_network
        if network is not None and not (isinstance(network, View) and network._scope is scope):
            estimator.__dict__["value_network"] = view(network, scope, gives, output)
        method = estimator.value_estimate
        if not isinstance(estimator, TD0Estimator) or _is_recurrent(call.data, network):
            if data.batch_size == call.layout.batch:
                # The loss may have left out the entries that show the order of the steps.
                data = call.data.copy().update(data)
            if isinstance(estimator, TD0Estimator) and data.shape[-1:] == (1,) and "time" not in data.names:
                data = data.copy().refine_names(..., "time")  # sequences of one step, in any order
        elif not estimator.average_rewards and data.get(estimator.steps_to_next_obs_key, None) is None:
            # Rows are independent and already aligned, so there is nothing left to arrange.
            method = super(estimators.AlignedEstimator, estimator).value_estimate  # type: ignore[misc]
        target = method(data, *args, **kwargs)
        target = conform("value_target", target, tuple(data.batch_size), call.layout.agents, (1,))
        call.seen["target_value"] = target.detach()
        return target


def _is_recurrent(data: TensorDictBase, network: Any) -> bool:
    return data.get("is_init", None) is not None and bool(memories(network))  # the first test is cheaper
