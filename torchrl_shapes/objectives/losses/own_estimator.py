"""The value estimator of a wrapped loss, as the loss sees it during a call."""

from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives.value import TD0Estimator

from ..batch.call import within
from ..batch.layout import conform
from ..networks.known import memories
from ..networks.views import View, plain, view


class OwnEstimator:
    """What it gives is aligned like any other entry."""

    def __init__(self, loss: Any, estimator: Any) -> None:
        self._loss, self._estimator = loss, estimator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._estimator, name)

    def __call__(self, data: TensorDictBase, *args: Any, **kwargs: Any) -> TensorDictBase:
        loss, scope = self._loss, self._loss._shapes_scope
        call = scope.call
        out = within(scope, None, self._estimator, call.batch.restore(data).copy(), *args, **kwargs)
        data.update(out.exclude(*call.batch.entries))
        for entry in loss._shapes_adapter.scalars(loss):
            if entry.role != "scalar" or not entry.event or entry.key not in out:
                continue
            if data.batch_size == call.layout.batch:
                call.batch = call.batch.with_scalar(entry.key, out[entry.key])
                data.set(entry.key, call.batch.entries[entry.key])
            else:  # a subclass picked rows
                data.set(
                    entry.key,
                    conform(entry.key, out[entry.key], tuple(data.batch_size), call.layout.agents, (1,)),
                )
        return data

    def value_estimate(self, data: TensorDictBase, *args: Any, **kwargs: Any) -> Tensor:
        loss, estimator = self._loss, self._estimator
        call, network, method = loss._shapes_scope.call, self._viewed_critic(), estimator.value_estimate
        is_recurrent = call.batch.inputs.get("is_init", None) is not None and bool(memories(network))
        if not isinstance(estimator, TD0Estimator) or is_recurrent:
            if data.batch_size == call.layout.batch and call.on(data) is call:
                # The loss may have left out the entries that show the order of the steps.
                data = call.batch.tensordict().update(data)
            if isinstance(estimator, TD0Estimator) and data.shape[-1:] == (1,) and "time" not in data.names:
                data = data.copy().refine_names(..., "time")  # sequences of one step, in any order
        elif (
            call.is_stock
            and not estimator.average_rewards
            and data.get(estimator.steps_to_next_obs_key, None) is None
        ):
            # Rows are independent and already aligned, so there is nothing left to arrange.
            method = partial(estimator._plain_class.value_estimate, estimator)
        agents = call.layout.agents if loss._shapes_adapter.target_is_per_agent else ()
        target = conform("value_target", method(data, *args, **kwargs), tuple(data.batch_size), agents, (1,))
        call.record.target = target.detach()
        return target

    def _viewed_critic(self) -> Any:
        """The estimator's network, behind a view. That may be a copy of the loss's own."""
        loss, network = self._loss, self._estimator.value_network
        if network is None or (isinstance(network, View) and network._scope is loss._shapes_scope):
            return network
        candidates = loss._shapes_adapter.networks(loss)
        same = [x for x in candidates if plain(getattr(loss, x.name)) is plain(network)]
        for _, kind, outputs in same or candidates[-1:] * loss._shapes_scope.call.is_stock:
            network = self._estimator.__dict__["value_network"] = view(
                network, loss._shapes_scope, kind, outputs
            )
        return network
