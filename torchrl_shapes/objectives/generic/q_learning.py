"""Adapters for DQN and for discrete CQL, SAC and IQL."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import NonTensorData, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.value import TD0Estimator

from ..._private import IQL_ENSEMBLE, SAC_ENSEMBLE
from ..._tensors import any_agent, join, lookup, spread, stacked
from ...errors import ShapeError
from ..adapter import Adapter
from ..align import AlignedBatch
from ..maths import mean, widened
from ..plan import Entry
from ..recurrent import with_next_starts
from ..spec import LossSpec
from ..subclass import is_torchrls, shallow_copy


def _replace_metrics(out: TensorDictBase, metrics: Mapping[str, Any]) -> None:
    """Put `metrics` in place of those that `out` has."""
    for name, found in list(out.items()):
        if name in metrics:
            (out.set_non_tensor if isinstance(found, NonTensorData) else out.set)(name, metrics[name])


def _means(valid: Tensor, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """The mean over valid rows of each tensor that is not None. Those with one number a row share a pass."""
    given = {name: x.detach() for name, x in tensors.items() if x is not None}
    names = [name for name, x in given.items() if x.numel() == valid.numel()]
    found = {name: mean(valid, x) for name, x in given.items() if name not in names}
    if names:
        table = torch.stack([widened(given[name]).reshape(-1) for name in names])
        totals = torch.where(valid.reshape(-1), table, 0).sum(1) / valid.sum().clamp_min(1)
        for name, total in zip(names, totals.unbind(), strict=True):
            found[name] = total.to(given[name].dtype) if given[name].is_floating_point() else total
    return found


class QLearning(Adapter):
    spec = LossSpec(
        q_networks=["value_network"],
        scalars=[("next", "reward"), ("next", "done"), ("next", "terminated")],
        writes=["priority"],
    )

    def scalars(self, loss: LossModule) -> list[Entry]:
        is_weighted = hasattr(loss.tensor_keys, "priority_weight") and loss.use_prioritized_weights
        return super().scalars(loss) + (
            [Entry(loss.tensor_keys.priority_weight, "scalar")] if is_weighted else []
        )

    def needs_steps(self, loss: LossModule, batch: TensorDictBase) -> bool:
        return loss.value_type not in (ValueEstimators.TD0, TD0Estimator)

    def _with_next_starts(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        """For a loss that runs a network on the next observations alone."""
        return batch if batch.get("is_init", None) is None else with_next_starts(self.modules(loss), batch)


class DQN(QLearning):
    def prepare(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        return self._with_next_starts(loss, batch) if loss.double_dqn else batch


class CQL(QLearning):
    methods = ("value_loss", "cql_loss")
    handed_on = ("pred_val",)

    def mask_metrics(
        self, loss: LossModule, batch: AlignedBatch, data: TensorDictBase, out: TensorDictBase
    ) -> None:
        if (valid := batch.valid) is None:
            return
        per_row = {
            "pred_value": data.get(loss.tensor_keys.pred_val, None),
            "target_value": batch.logged.get("target"),
        }
        found = _means(valid, per_row)
        if (error := data.get(loss.tensor_keys.priority, None)) is not None:
            found["td_error"] = mean(valid, error.detach(), [0])[0]
        _replace_metrics(out, found)


class _WithEnsemble(QLearning):
    """Its Q-networks run through a function that maps over their parameters."""

    vmap_fix = "Give the Q-networks no recurrent module, or build it with python_based=True."

    def modules(self, loss: LossModule) -> list[Any]:
        return [*super().modules(loss), loss.qvalue_network]

    def run(
        self, loss: LossModule, batch: AlignedBatch, method: Callable[..., Any], data: TensorDictBase
    ) -> Any:
        try:
            return method(loss, data)
        except RuntimeError as error:
            if "Batching rule not implemented" not in str(error) and not str(error).startswith(
                "vmap: It looks like"
            ):
                raise
            found = (
                f"{type(loss).__name__} runs its Q-networks under vmap, which cannot run one of their layers."
            )
            raise ShapeError(found, fix=self.vmap_fix, entry="qvalue_network") from error


class SAC(_WithEnsemble):
    spec = replace(QLearning.spec, policy="actor_network", q_networks=[SAC_ENSEMBLE])
    methods = ("actor_loss", "qvalue_loss")
    finite_logits = True
    vmap_fix = "Pass deactivate_vmap=True to the loss."

    def prepare(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        return self._with_next_starts(loss, batch)

    def run(
        self, loss: LossModule, batch: AlignedBatch, method: Callable[..., Any], data: TensorDictBase
    ) -> Any:
        if loss.skip_done_states and batch.plan.agents and is_torchrls(method):
            loss, data = _not_skipping(loss, batch, data)
        out = super().run(loss, batch, method, data)
        if method.__name__ == "actor_loss" and batch.valid is not None:
            batch.logged["entropy"] = -out[1]["log_prob"]
        return out

    def mask_metrics(
        self, loss: LossModule, batch: AlignedBatch, data: TensorDictBase, out: TensorDictBase
    ) -> None:
        if batch.valid is not None:
            _replace_metrics(out, _means(batch.valid, {"entropy": batch.logged.get("entropy")}))


def _not_skipping(
    loss: LossModule, batch: AlignedBatch, data: TensorDictBase
) -> tuple[LossModule, TensorDictBase]:
    """TorchRL skips done states by indexing the batch, which cannot pick single agents.

    So the networks run on all rows. Where a next state is done, they get the step's own in place of NaN.
    """
    done = batch.entries[join("next", loss.tensor_keys.done)].squeeze(-1)
    for key, after in list(stacked(data["next"])):
        if after.is_floating_point() and (own := lookup(data, key)) is not None and own.shape == after.shape:
            is_skipped = spread(
                done if after.shape[: done.ndim] == done.shape else any_agent(done, batch.plan.batch), after
            )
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

    def mask_metrics(
        self, loss: LossModule, batch: AlignedBatch, data: TensorDictBase, out: TensorDictBase
    ) -> None:
        log_prob = data.get(loss.tensor_keys.log_prob, None)
        if batch.valid is not None and log_prob is not None:
            _replace_metrics(out, _means(batch.valid, {"entropy": -log_prob}))
