"""The adapter for `BCLoss`. A discrete action is scored by its log-likelihood, under the policy's mask."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor
from torchrl.modules import set_recurrent_mode

from ..._upstream import REDUCE
from ...keys import join
from ...shapes import squeezed, width
from ..batch.actions import check_stored, stored_action
from ..batch.call import Call
from ..batch.plan import Head, Request
from ..networks.heads import steps
from ..networks.policy import components_of
from ..networks.views import Output, PolicyView, plain
from ..spec import LossSpec
from .adapter import Adapter, Network

_NOT_PADDED = "_not_padded"


class _PredictingView(PolicyView):
    """Gives a predicted action the shape of the expert's, which TorchRL would broadcast it against."""

    __slots__ = ()

    def _align_output(self, call: Call, output: Output, tensor: Tensor, out: TensorDictBase) -> Tensor:
        expert = _expert(call, output.key)
        return tensor.reshape(expert.shape) if squeezed(tensor.shape) == squeezed(expert.shape) else tensor


def _expert(call: Call, key: NestedKey) -> Tensor:
    """The stored action, aligned. One number a row keeps the shape `S` if it came so."""
    entry, aligned = stored_action(call, key), call.batch.entries[key]
    return aligned.reshape(entry.tensor.shape) if entry.tensor.shape == aligned.shape[:-1] else aligned


class Cloning(Adapter):
    spec = LossSpec(policy="actor_network")

    def networks(self, loss: Any) -> list[Network]:
        policy, *others = super().networks(loss)
        outputs = () if isinstance(action := self.action(loss), list) else (Output(join(action)),)
        return [Network(policy.name, _PredictingView, outputs), *others]

    def needs_steps(self, loss: Any, batch: TensorDictBase) -> bool:
        return False

    def prepare(self, loss: Any, batch: TensorDictBase) -> TensorDictBase:
        """A `pad_mask` that marks whole actions excludes their rows, like a loss mask."""
        keys = loss.tensor_keys
        pad = None if keys.pad_mask is None else batch.get(keys.pad_mask, None)
        action = None if isinstance(keys.action, list) else batch.get(keys.action, None)
        if pad is None or (
            isinstance(action, Tensor)
            and action.is_floating_point()
            and pad.numel() == action.numel() > batch.numel()
        ):
            return batch
        return batch.copy().set(_NOT_PADDED, ~pad)

    def mask_keys(self, loss: Any, batch: TensorDictBase) -> list[NestedKey]:
        return [*super().mask_keys(loss, batch), _NOT_PADDED]

    def request(self, loss: Any, batch: TensorDictBase) -> Request:
        """An actor with no distribution predicts logits for an integer action."""
        request = super().request(loss, batch)
        action = batch.get(request.heads[0].key, None)
        is_index = isinstance(action, Tensor) and not action.is_floating_point()
        if is_index and _is_likelihood(loss) and not _is_probabilistic(loss):
            return request._replace(heads=(Head(request.heads[0].key, None, "index"),))
        return request

    def run(self, loss: Any, call: Call, method: Callable[..., Any], data: TensorDictBase) -> Any:
        if not call.is_stock:
            return method(loss, data)
        head = call.layout.heads[0]
        is_discrete = not _expert(call, head.key).is_floating_point() or head.kind == "one-hot"
        if _is_probabilistic(loss):
            is_scored = (
                _is_likelihood(loss)
                if is_discrete
                else loss.loss_function is None and _names_parameters(loss)
            )
            is_scored = is_scored or call.layout.composite
        else:
            is_scored = head.kind == "index"
        if not is_scored:
            return method(loss, data.set(head.key, _expert(call, head.key)))
        with (
            set_recurrent_mode(True),
            loss.actor_network_params.to_module(loss.actor_network, preserve_module_state=False),
        ):
            terms = -(
                _log_likelihood(loss, call, data)
                if _is_probabilistic(loss)
                else _log_softmax(loss, call, data)
            )
        pad = None if loss.tensor_keys.pad_mask is None else data.get(loss.tensor_keys.pad_mask, None)
        mask = data.get(_NOT_PADDED, None if pad is None else ~pad)
        return TensorDict(loss_bc=getattr(loss, REDUCE)(terms, tensordict=data, mask=mask))


def _is_probabilistic(loss: Any) -> bool:
    return any(isinstance(step, ProbabilisticTensorDictModule) for step in steps(loss.actor_network))


def _is_likelihood(loss: Any) -> bool:
    return loss.loss_function is None or loss.loss_function == "cross_entropy"


def _names_parameters(loss: Any) -> bool:
    """TorchRL scores a continuous action by its likelihood only then, and else by its squared error."""
    return any(key in loss.actor_network.out_keys for key in ("loc", "scale", "logits", "probs"))


def _log_likelihood(loss: Any, call: Call, data: TensorDictBase) -> Tensor:
    dist = loss.actor_network.get_dist(data.copy())
    if call.layout.composite:
        return torch.stack([part.log_prob(call.batch.entries[key]) for key, part in dist.dists.items()]).sum(
            0
        )
    # TorchRL averages over the components of a plain Normal, which is as right as their sum.
    key = call.layout.heads[0].key
    return components_of(dist).log_prob(call.batch.entries[key])


def _log_softmax(loss: Any, call: Call, data: TensorDictBase) -> Tensor:
    head, batch, agents = call.layout.heads[0], call.layout.batch, call.layout.agents
    logits = call.run(plain(loss.actor_network), call.batch.inputs.exclude(head.key))[head.key]
    logits = call.conform(head.key, logits, batch, agents, (width(logits.shape, batch, agents),), share=False)
    check_stored(call, head, logits.shape[-1])
    index = call.batch.entries[head.key].clamp(0, logits.shape[-1] - 1).unsqueeze(-1)
    return logits.log_softmax(-1).gather(-1, index).squeeze(-1)
