"""What DQN and discrete CQL, SAC and IQL read, and their metrics over the valid rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from tensordict import NonTensorData, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.value import TD0Estimator

from ..._private import IQL_ENSEMBLE, SAC_ENSEMBLE
from ..._tensors import aligned_rows, join, lookup, spread, stacked
from ...errors import ShapeError
from ...kernels.loss_reference import mean
from ..batch.align import Batch
from ..batch.kind import LossKind
from ..batch.plan import Entry, Plan
from ..spec import LossSpec, resolve
from ..subclass import is_torchrls, shallow_copy


def _replace_metrics(out: TensorDictBase, valid: Tensor | None, **per_row: Tensor | None) -> None:
    """Put the mean over the valid rows in place of each of these metrics that `out` has."""
    for name, found in list(out.items()) if valid is not None else ():
        if (terms := per_row.get(name)) is not None:
            terms = terms.detach()
            metric = mean(valid, terms, [0])[0] if name == "td_error" else mean(valid, terms)
            (out.set_non_tensor if isinstance(found, NonTensorData) else out.set)(name, metric)


class QLearning(LossKind):
    spec = LossSpec(
        q_networks=["value_network"],
        scalars=[("next", "reward"), ("next", "done"), ("next", "terminated")],
        writes=["priority"],
    )

    def reads(self, loss: LossModule, data: TensorDictBase) -> Plan:
        plan = super().reads(loss, data)
        if hasattr(loss.tensor_keys, "priority_weight") and loss.use_prioritized_weights:
            plan = plan._replace(wanted=(*plan.wanted, Entry(resolve(loss, "priority_weight"), "scalar")))
        return plan._replace(needs_steps=loss.value_type not in (ValueEstimators.TD0, TD0Estimator))


class DQN(QLearning):
    def reads(self, loss: LossModule, data: TensorDictBase) -> Plan:
        return super().reads(loss, data)._replace(restarts_next=loss.double_dqn)


class CQL(QLearning):
    methods = ("value_loss", "cql_loss")
    handed_on = ("pred_val",)

    def mask_metrics(self, loss: LossModule, batch: Batch, data: TensorDictBase, out: TensorDictBase) -> None:
        value, error = (data.get(key, None) for key in (loss.tensor_keys.pred_val, loss.tensor_keys.priority))
        _replace_metrics(out, batch.critic_rows, pred_value=value, target_value=batch.target, td_error=error)


class _WithEnsemble(QLearning):
    """Its Q-networks run through a function that maps over their parameters."""

    ensembles = ("qvalue_network",)
    vmap_fix = "Give the Q-networks no recurrent module, or build it with python_based=True."

    def run(self, loss: LossModule, batch: Batch, method: Callable[..., Any], data: TensorDictBase) -> Any:
        try:
            return method(loss, data)
        except RuntimeError as error:
            text, name = str(error), type(loss).__name__
            if "Batching rule not implemented" not in text and not text.startswith("vmap: It looks like"):
                raise
            found = f"{name} runs its Q-networks under vmap, which cannot run one of their layers."
            raise ShapeError(found, fix=self.vmap_fix, entry="qvalue_network") from error


class SAC(_WithEnsemble):
    spec = replace(QLearning.spec, policy="actor_network", q_networks=[SAC_ENSEMBLE])
    methods = ("actor_loss", "qvalue_loss")
    finite_logits = True
    vmap_fix = "Pass deactivate_vmap=True to the loss."

    def reads(self, loss: LossModule, data: TensorDictBase) -> Plan:
        return super().reads(loss, data)._replace(restarts_next=True)

    def run(self, loss: LossModule, batch: Batch, method: Callable[..., Any], data: TensorDictBase) -> Any:
        if loss.skip_done_states and batch.plan.agents and is_torchrls(method):
            loss, data = _not_skipping(loss, batch, data)
        out = super().run(loss, batch, method, data)
        if method.__name__ == "actor_loss" and batch.critic_rows is not None:
            batch.entropy = -out[1]["log_prob"]
        return out

    def mask_metrics(self, loss: LossModule, batch: Batch, data: TensorDictBase, out: TensorDictBase) -> None:
        _replace_metrics(out, batch.critic_rows, entropy=batch.entropy)


def _not_skipping(loss: LossModule, batch: Batch, data: TensorDictBase) -> tuple[LossModule, TensorDictBase]:
    """TorchRL skips done states by indexing the batch, which cannot pick single agents.

    So the networks run on all rows. Where a next state is done, they get the step's own in place of NaN.
    """
    done = batch.entries[join("next", loss.tensor_keys.done)].squeeze(-1)
    for key, after in list(stacked(data["next"])):
        if after.is_floating_point() and (own := lookup(data, key)) is not None and own.shape == after.shape:
            is_skipped = spread(aligned_rows(done, after, batch.plan.batch), after)
            data["next", key] = torch.where(is_skipped & ~after.isfinite(), own, after)
    return shallow_copy(loss, skip_done_states=False), data


class IQL(_WithEnsemble):
    spec = replace(
        QLearning.spec,
        policy="actor_network",
        q_networks={IQL_ENSEMBLE: "state_action_value"},
        value_networks=["value_network"],
    )
    methods = ("actor_loss", "qvalue_loss", "value_loss")

    def mask_metrics(self, loss: LossModule, batch: Batch, data: TensorDictBase, out: TensorDictBase) -> None:
        log_prob = data.get(loss.tensor_keys.log_prob, None)
        _replace_metrics(out, batch.critic_rows, entropy=None if log_prob is None else -log_prob)
