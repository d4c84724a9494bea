"""Adapters for DQN and for discrete CQL, SAC and IQL."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensordict import TensorDictBase
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import TD0Estimator

from ..._compat import IQL_ENSEMBLE, SAC_ENSEMBLE
from ...errors import ShapeError
from ..batch.call import Call
from ..batch.plan import Wanted
from ..batch.statistics import mean
from ..networks.recurrent import with_next_starts
from ..spec import LossSpec
from . import metrics
from .adapter import Adapter


class QLearning(Adapter):
    spec = LossSpec(
        q_networks=["value_network"],
        scalars=[("next", "reward"), ("next", "done"), ("next", "terminated")],
        writes=["priority"],
    )

    def scalars(self, loss: Any) -> list[Wanted]:
        is_weighted = hasattr(loss.tensor_keys, "priority_weight") and loss.use_prioritized_weights
        return super().scalars(loss) + (
            [Wanted(loss.tensor_keys.priority_weight, "scalar")] if is_weighted else []
        )

    def needs_steps(self, loss: Any, batch: TensorDictBase) -> bool:
        return loss.value_type not in (ValueEstimators.TD0, TD0Estimator)

    def _with_next_starts(self, loss: Any, batch: TensorDictBase) -> TensorDictBase:
        """For a loss that runs a network on the next observations alone."""
        return batch if batch.get("is_init", None) is None else with_next_starts(self.modules(loss), batch)


class DQN(QLearning):
    def prepare(self, loss: Any, batch: TensorDictBase) -> TensorDictBase:
        return self._with_next_starts(loss, batch) if loss.double_dqn else batch


class CQL(QLearning):
    methods = ("value_loss", "cql_loss")
    handed_on = ("pred_val",)

    def mend(self, loss: Any, call: Call, data: TensorDictBase, out: TensorDictBase) -> None:
        if (valid := call.batch.valid) is None:
            return
        per_row = {
            "pred_value": data.get(loss.tensor_keys.pred_val, None),
            "target_value": call.record.target,
        }
        found = metrics.means(valid, per_row)
        if (error := data.get(loss.tensor_keys.priority, None)) is not None:
            found["td_error"] = mean(valid, error.detach(), [0])[0]
        metrics.replace(out, found)


class _WithEnsemble(QLearning):
    """Its Q-networks run through a function that maps over their parameters."""

    vmap_fix = "Give the Q-networks no recurrent module, or build it with python_based=True."

    def modules(self, loss: Any) -> list[Any]:
        return [*super().modules(loss), loss.qvalue_network]

    def run(self, loss: Any, call: Call, method: Callable[..., Any], data: TensorDictBase) -> Any:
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

    def prepare(self, loss: Any, batch: TensorDictBase) -> TensorDictBase:
        return self._with_next_starts(loss, batch)

    def run(self, loss: Any, call: Call, method: Callable[..., Any], data: TensorDictBase) -> Any:
        out = super().run(loss, call, method, data)
        if method.__name__ == "actor_loss" and call.batch.valid is not None:
            call.record.entropy = -out[1]["log_prob"]
        return out

    def mend(self, loss: Any, call: Call, data: TensorDictBase, out: TensorDictBase) -> None:
        if call.batch.valid is not None:
            metrics.replace(out, metrics.means(call.batch.valid, {"entropy": call.record.entropy}))


class IQL(_WithEnsemble):
    spec = replace(
        QLearning.spec,
        policy="actor_network",
        q_networks={IQL_ENSEMBLE: "state_action_value"},
        value_networks=["value_network"],
    )
    methods = ("actor_loss", "qvalue_loss", "value_loss")

    def mend(self, loss: Any, call: Call, data: TensorDictBase, out: TensorDictBase) -> None:
        log_prob = data.get(loss.tensor_keys.log_prob, None)
        if call.batch.valid is not None and log_prob is not None:
            metrics.replace(out, metrics.means(call.batch.valid, {"entropy": -log_prob}))
