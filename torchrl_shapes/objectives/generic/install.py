"""Puts proxies in front of the networks and the value estimator of a loss."""

from functools import cache, partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.value import TD0Estimator, ValueEstimatorBase

from ..._tensors import PADDING, has, keep
from ..batch.align import Batch, as_padding, conform, restored, set_entry, with_entries
from ..batch.kind import Network
from ..batch.networks import memories, plain
from .context import LossContext, rows_in, within
from .proxies import NetworkProxy, PolicyProxy
from .q_values import QProxy

_KINDS: dict[str, type[NetworkProxy]] = {"policy": PolicyProxy, "q": QProxy, "value": NetworkProxy}


@torch.compiler.disable  # it cannot trace the making of a class
@cache
def _proxy_class(cls: type, kind: Any) -> type:
    slots = "_plain", "_context", "_outputs"
    namespace = {"__slots__": slots, "__module__": cls.__module__, "_network_class": cls}
    return type(cls.__name__, (kind, cls) if issubclass(cls, nn.Module) else (kind,), namespace)


def proxy(network: TensorDictModuleBase, context: LossContext, known: Network) -> Any:
    """Return a proxy of `network`, a module or a function of a TensorDict."""
    is_proxy = isinstance(network, NetworkProxy) and network._context is context
    if network is None or (is_proxy and network._outputs == known.outputs):
        return network
    network = plain(network)
    new: Any = object.__new__(_proxy_class(network.__class__, known.proxy or _KINDS[known.kind]))
    if isinstance(network, nn.Module):
        object.__setattr__(new, "__dict__", network.__dict__)
    for name, value in (("_plain", network), ("_context", context), ("_outputs", known.outputs)):
        object.__setattr__(new, name, value)
    return new


def install_proxies(loss: LossModule) -> None:
    """Put a proxy in front of each network that has none, since the user may have replaced it."""
    for known in loss._shapes_kind.networks(loss):
        network = getattr(loss, known.name)
        if (found := proxy(network, loss._shapes_context, known)) is not network:
            # Past `nn.Module.__setattr__`: a registered network stays in `state_dict`, once.
            loss.__dict__[known.name] = found


class EstimatorProxy:
    """The loss's own value estimator, during a call. What it gives is aligned like any other entry."""

    def __init__(self, loss: LossModule, estimator: ValueEstimatorBase) -> None:
        self._loss, self._estimator = loss, estimator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._estimator, name)

    def __call__(self, data: TensorDictBase, *args: object, **kwargs: object) -> TensorDictBase:
        context = self._loss._shapes_context
        batch = context.batch
        inputs = as_padding(batch, restored(batch, data))
        out = within(context, None, self._estimator, inputs.copy(), *args, **kwargs)
        data.update(out.exclude(PADDING, *batch.entries))
        for entry in batch.plan.wanted:
            if entry.role == "scalar" and entry.event and entry.key in out:
                given = out[entry.key]
                aligned = conform(entry.key, given, tuple(data.batch_size), batch.plan.agents, (1,))
                if data.batch_size == batch.plan.batch:  # else a subclass picked rows
                    aligned = aligned if batch.for_user else keep(batch.critic_rows, aligned)
                    set_entry(batch, entry.key, aligned, given)
                data.set(entry.key, aligned)
        return data

    def value_estimate(self, data: TensorDictBase, *args: object, **kwargs: object) -> Tensor:
        loss, estimator = self._loss, self._estimator
        batch: Batch = loss._shapes_context.batch
        network, method = self._critic_proxy(), estimator.value_estimate
        is_recurrent = batch.inputs.get("is_init", None) is not None and bool(memories(network))
        if not isinstance(estimator, TD0Estimator) or is_recurrent:
            if data.batch_size == batch.plan.batch and rows_in(batch, data) is batch:
                # The loss may have left out the entries that show the order of the steps.
                data = as_padding(batch, with_entries(batch).update(data))
        elif not (batch.for_user or estimator.average_rewards or has(data, estimator.steps_to_next_obs_key)):
            # Rows are independent and already aligned, so there is nothing left to arrange.
            method = partial(estimator._plain_class.value_estimate, estimator)
        agents = batch.plan.agents if loss._shapes_kind.target_is_per_agent else ()
        target = conform("value_target", method(data, *args, **kwargs), tuple(data.batch_size), agents, (1,))
        batch.target = target.detach()
        return target

    def _critic_proxy(self) -> Any:
        """The estimator's network, behind a proxy. That may be a copy of the loss's own."""
        loss, network, context = self._loss, self._estimator.value_network, self._loss._shapes_context
        if network is None or (isinstance(network, NetworkProxy) and network._context is context):
            return network
        candidates = loss._shapes_kind.networks(loss)
        same = [x for x in candidates if plain(getattr(loss, x.name)) is plain(network)]
        for known in same or candidates[-1:] * (not context.batch.for_user):
            network = self._estimator.__dict__["value_network"] = proxy(network, context, known)
        return network
