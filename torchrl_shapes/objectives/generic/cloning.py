"""In `BCLoss`, a discrete action is scored by its log-likelihood, under the policy's mask."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import LossModule

from ..._private import REDUCE
from ..._tensors import join
from ..._versions import with_params
from ...errors import warn
from ...shapes import squeezed, width
from ..batch.align import Batch, meet, run_network
from ..batch.kind import LossKind, Network, Output
from ..batch.layout import declared_agents
from ..batch.networks import plain, steps
from ..batch.plan import Entry, Head, Plan
from ..policy.actions import check_stored
from ..spec import LossSpec
from .proxies import PolicyProxy

_NOT_PADDED = "_not_padded"
_TWO_CLASS_AXES = (
    "The classes of the logits {} may be the second axis or the last. We take the second, as TorchRL does. "
    "For the last, give the batch a size that includes the second axis."
)


class _PredictingProxy(PolicyProxy):
    """Gives a predicted action the shape of the expert's, which TorchRL would broadcast it against."""

    __slots__ = ()

    def _align_output(self, batch: Batch, output: Output, tensor: Tensor, out: TensorDictBase) -> Tensor:
        expert = _expert(batch)
        return tensor.reshape(expert.shape) if squeezed(tensor.shape) == squeezed(expert.shape) else tensor


def _expert(batch: Batch) -> Tensor:
    """The stored action, aligned. One number a row keeps the shape `S` if it came so."""
    entry = batch.plan.action(batch.plan.heads[0].key)
    aligned, stored = batch.entries[entry.key], batch.plan.shape(entry)
    return aligned.reshape(stored) if stored == aligned.shape[:-1] else aligned


def _prediction_key(loss: LossModule) -> NestedKey | None:
    """Where TorchRL finds the actor's prediction. None if the actor writes none."""
    action = loss.tensor_keys.action
    written = [join(key) for key in getattr(loss.actor_network, "out_keys", ())]
    keys = [] if isinstance(action, list) else [key for key in (join(action), "action") if key in written]
    return keys[0] if keys else None


class Cloning(LossKind):
    spec = LossSpec(policy="actor_network")

    def networks(self, loss: LossModule) -> list[Network]:
        policy, *others = super().networks(loss)
        outputs = () if (key := _prediction_key(loss)) is None else (Output(key),)
        return [Network(policy.name, "policy", outputs, _PredictingProxy), *others]

    def prepare(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        """A `pad_mask` that marks whole actions excludes their rows, like a loss mask."""
        keys = loss.tensor_keys
        pad = None if keys.pad_mask is None else batch.get(keys.pad_mask, None)
        action = None if isinstance(keys.action, list) else batch.get(keys.action, None)
        if pad is None or (isinstance(action, Tensor) and not _marks_rows(pad, action, batch.ndim)):
            return batch
        return batch.copy().set(_NOT_PADDED, ~pad)

    def reads(self, loss: LossModule, data: TensorDictBase) -> Plan:
        plan = super().reads(loss, data)
        action = data.get(plan.heads[0].key, None)
        is_index = isinstance(action, Tensor) and not action.is_floating_point()
        if is_index and _is_likelihood(loss) and not _is_probabilistic(loss):  # the actor predicts logits
            plan = plan._replace(heads=(Head(plan.heads[0].key, None, "index"),))
        wanted = (*plan.wanted, Entry(_NOT_PADDED, "mask"))
        return plan._replace(wanted=wanted, sums_log_probs=plan.composite, needs_steps=False)

    def run(self, loss: LossModule, batch: Batch, method: Callable[..., Any], data: TensorDictBase) -> Any:
        if batch.for_user:
            return method(loss, data)
        pad_key = loss.tensor_keys.pad_mask
        if (not_padded := batch.entries.get(_NOT_PADDED)) is not None:
            data.set(pad_key, ~not_padded)  # it was replaced with the rest of an excluded row
        if (score := _scorer(loss, batch)) is None:
            return method(loss, data.set(batch.plan.heads[0].key, _expert(batch)))
        with set_recurrent_mode(True), with_params(loss.actor_network_params, loss.actor_network):
            terms = -score(loss, batch, data)
        pad = None if pad_key is None else data.get(pad_key, None)
        if pad is not None and len(squeezed(pad.shape[data.ndim :])) > terms.ndim - data.ndim:
            return method(loss, data)  # it explains that this loss has no term for each element
        return TensorDict(loss_bc=getattr(loss, REDUCE)(terms, data, mask=None if pad is None else ~pad))


def _marks_rows(pad: Tensor, action: Tensor, ndim: int) -> bool:
    """Whether `pad` has one flag for a whole action or more, and not one for each of its numbers."""
    flags, rest = squeezed(pad.shape[ndim:]), squeezed(action.shape[ndim:])
    return flags in ((), rest[:-1] if action.is_floating_point() else rest)


def _scorer(loss: LossModule, batch: Batch) -> Callable[[Any, Batch, TensorDictBase], Tensor] | None:
    """What gives the expert's log-likelihood, or None where TorchRL's own terms are right."""
    head = batch.plan.heads[0]
    if not _is_probabilistic(loss):
        is_soft = loss.loss_function == "cross_entropy" and _second_axis_is_rows(batch)
        has_classes = head.kind == "index" or is_soft
        return _log_softmax if has_classes and _prediction_key(loss) is not None else None
    if head.kind == "one-hot" or not _expert(batch).is_floating_point():
        is_scored = _is_likelihood(loss)
    else:
        is_scored = loss.loss_function is None and _names_parameters(loss)
    return _log_likelihood if is_scored or batch.plan.composite else None


def _is_probabilistic(loss: LossModule) -> bool:
    return any(isinstance(step, ProbabilisticTensorDictModule) for step in steps(loss.actor_network))


def _is_likelihood(loss: LossModule) -> bool:
    return loss.loss_function is None or loss.loss_function == "cross_entropy"


def _names_parameters(loss: LossModule) -> bool:
    """TorchRL scores a continuous action by its likelihood only then, and else by its squared error."""
    return any(key in loss.actor_network.out_keys for key in ("loc", "scale", "logits", "probs"))


def _log_likelihood(loss: LossModule, batch: Batch, data: TensorDictBase) -> Tensor:
    dist = loss.actor_network.get_dist(data.copy())
    if batch.plan.composite:
        return torch.stack([part.log_prob(batch.entries[key]) for key, part in dist.dists.items()]).sum(0)
    # TorchRL averages over the components of a plain Normal, which is as right as their sum.
    return dist.log_prob(batch.entries[batch.plan.heads[0].key])


def _second_axis_is_rows(batch: Batch) -> bool:
    return len(batch.plan.batch + declared_agents(batch.inputs, batch.plan.heads[0].key)) > 1


def _log_softmax(loss: LossModule, batch: Batch, data: TensorDictBase) -> Tensor:
    """TorchRL takes the classes from the second axis, which in a batch `[B, T]` is time."""
    head, size, agents = batch.plan.heads[0], batch.plan.batch, batch.plan.agents
    key, expert = _prediction_key(loss), batch.entries[head.key]
    logits = run_network(batch, plain(loss.actor_network), batch.inputs.copy())[key]
    if expert.is_floating_point():  # a weight for each class
        logits = meet(batch, key, logits, size, agents, tuple(expert.shape[len(size + agents) :]), False)
        return (expert * torch.where(expert != 0, logits.log_softmax(-1), 0)).sum(-1)
    if squeezed(agents) and logits.shape[2:] == agents and not _second_axis_is_rows(batch):
        if logits.shape[1:-1] == agents:
            warn(_TWO_CLASS_AXES.format(list(logits.shape)))
        logits = logits.movedim(1, -1)
    logits = meet(batch, key, logits, size, agents, (width(logits.shape, size, agents),), share=False)
    check_stored(batch, head, logits.shape[-1])
    index = expert.clamp(0, logits.shape[-1] - 1).unsqueeze(-1)
    return logits.log_softmax(-1).gather(-1, index).squeeze(-1)
