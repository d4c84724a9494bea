"""The adapter for `BCLoss`. A discrete action is scored by its log-likelihood, under the policy's mask."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor
from torchrl.modules import set_recurrent_mode

from ..._compat import REDUCE, with_params
from ..._tensors import join
from ...errors import ShapeWarning
from ...shapes import squeezed, width
from ..batch.actions import check_stored, stored_action
from ..batch.call import Call
from ..batch.layout import declared_agents
from ..batch.plan import Head, Request
from ..networks.heads import steps
from ..networks.views import Output, PolicyView, plain
from ..spec import LossSpec
from .adapter import Adapter, Network

_NOT_PADDED = "_not_padded"
_TWO_CLASS_AXES = (
    "The classes of the logits {} may be the second axis or the last. We take the second, as TorchRL does. "
    "For the last, give the batch a size that includes the second axis."
)


class _PredictingView(PolicyView):
    """Gives a predicted action the shape of the expert's, which TorchRL would broadcast it against."""

    __slots__ = ()

    def _align_output(self, call: Call, output: Output, tensor: Tensor, out: TensorDictBase) -> Tensor:
        expert = _expert(call)
        return tensor.reshape(expert.shape) if squeezed(tensor.shape) == squeezed(expert.shape) else tensor


def _expert(call: Call) -> Tensor:
    """The stored action, aligned. One number a row keeps the shape `S` if it came so."""
    entry = stored_action(call, call.layout.heads[0].key)
    aligned = call.batch.entries[entry.key]
    return aligned.reshape(entry.tensor.shape) if entry.tensor.shape == aligned.shape[:-1] else aligned


def _prediction_key(loss: Any) -> NestedKey | None:
    """Where TorchRL finds the actor's prediction. None if the actor writes none."""
    action = loss.tensor_keys.action
    written = [join(key) for key in getattr(loss.actor_network, "out_keys", ())]
    keys = [] if isinstance(action, list) else [key for key in (join(action), "action") if key in written]
    return keys[0] if keys else None


class Cloning(Adapter):
    spec = LossSpec(policy="actor_network")

    def networks(self, loss: Any) -> list[Network]:
        policy, *others = super().networks(loss)
        outputs = () if (key := _prediction_key(loss)) is None else (Output(key),)
        return [Network(policy.name, _PredictingView, outputs), *others]

    def needs_steps(self, loss: Any, batch: TensorDictBase) -> bool:
        return False

    def prepare(self, loss: Any, batch: TensorDictBase) -> TensorDictBase:
        """A `pad_mask` that marks whole actions excludes their rows, like a loss mask."""
        keys = loss.tensor_keys
        pad = None if keys.pad_mask is None else batch.get(keys.pad_mask, None)
        action = None if isinstance(keys.action, list) else batch.get(keys.action, None)
        if pad is None or (isinstance(action, Tensor) and not _marks_rows(pad, action, batch.ndim)):
            return batch
        return batch.copy().set(_NOT_PADDED, ~pad)

    def mask_keys(self, loss: Any, batch: TensorDictBase) -> list[NestedKey]:
        return [*super().mask_keys(loss, batch), _NOT_PADDED]

    def request(self, loss: Any, batch: TensorDictBase) -> Request:
        """An actor with no distribution predicts logits for an integer action."""
        request = super().request(loss, batch)
        request = request._replace(joins=request.composite)
        action = batch.get(request.heads[0].key, None)
        is_index = isinstance(action, Tensor) and not action.is_floating_point()
        if is_index and _is_likelihood(loss) and not _is_probabilistic(loss):
            return request._replace(heads=(Head(request.heads[0].key, None, "index"),))
        return request

    def run(self, loss: Any, call: Call, method: Callable[..., Any], data: TensorDictBase) -> Any:
        if not call.is_stock:
            return method(loss, data)
        pad_key = loss.tensor_keys.pad_mask
        if (not_padded := call.batch.entries.get(_NOT_PADDED)) is not None:
            data.set(pad_key, ~not_padded)  # it was replaced with the rest of an excluded row
        if (score := _scorer(loss, call)) is None:
            return method(loss, data.set(call.layout.heads[0].key, _expert(call)))
        with (
            set_recurrent_mode(True),
            with_params(loss.actor_network_params, loss.actor_network),
        ):
            terms = -score(loss, call, data)
        pad = None if pad_key is None else data.get(pad_key, None)
        if pad is not None and len(squeezed(pad.shape[data.ndim :])) > terms.ndim - data.ndim:
            return method(loss, data)  # it explains that this loss has no term for each element
        return TensorDict(loss_bc=getattr(loss, REDUCE)(terms, data, mask=None if pad is None else ~pad))


def _marks_rows(pad: Tensor, action: Tensor, ndim: int) -> bool:
    """Whether `pad` has one flag for a whole action or more, and not one for each of its numbers."""
    flags, rest = squeezed(pad.shape[ndim:]), squeezed(action.shape[ndim:])
    return flags in ((), rest[:-1] if action.is_floating_point() else rest)


def _scorer(loss: Any, call: Call) -> Callable[[Any, Call, TensorDictBase], Tensor] | None:
    """What gives the expert's log-likelihood, or None where TorchRL's own terms are right."""
    head = call.layout.heads[0]
    if not _is_probabilistic(loss):
        has_classes = head.kind == "index" or (
            loss.loss_function == "cross_entropy" and _second_axis_is_rows(call)
        )
        return _log_softmax if has_classes and _prediction_key(loss) is not None else None
    if head.kind == "one-hot" or not _expert(call).is_floating_point():
        is_scored = _is_likelihood(loss)
    else:
        is_scored = loss.loss_function is None and _names_parameters(loss)
    return _log_likelihood if is_scored or call.layout.composite else None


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
    return dist.log_prob(call.batch.entries[key])


def _second_axis_is_rows(call: Call) -> bool:
    return len(call.layout.batch + declared_agents(call.batch.inputs, call.layout.heads[0].key)) > 1


def _log_softmax(loss: Any, call: Call, data: TensorDictBase) -> Tensor:
    """TorchRL takes the classes from the second axis, which in a batch `[B, T]` is time."""
    head, batch, agents = call.layout.heads[0], call.layout.batch, call.layout.agents
    key, expert = _prediction_key(loss), call.batch.entries[head.key]
    logits = call.run(plain(loss.actor_network), call.batch.inputs.copy())[key]
    if expert.is_floating_point():  # a weight for each class
        logits = call.conform(key, logits, batch, agents, tuple(expert.shape[len(batch + agents) :]), False)
        return (expert * torch.where(expert != 0, logits.log_softmax(-1), 0)).sum(-1)
    if squeezed(agents) and logits.shape[2:] == agents and not _second_axis_is_rows(call):
        if logits.shape[1:-1] == agents:
            warnings.warn(_TWO_CLASS_AXES.format(list(logits.shape)), ShapeWarning, stacklevel=2)
        logits = logits.movedim(1, -1)
    logits = call.conform(key, logits, batch, agents, (width(logits.shape, batch, agents),), share=False)
    check_stored(call, head, logits.shape[-1])
    index = expert.clamp(0, logits.shape[-1] - 1).unsqueeze(-1)
    return logits.log_softmax(-1).gather(-1, index).squeeze(-1)
