"""The `forward` that these losses share, and the other methods that we put in place of TorchRL's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import A2CLoss, LossModule, PPOLoss

from ..._private import ACTOR_CRITIC_STEPS, HAS_CRITIC, estimator_params, written_forward
from ..._tensors import has, label
from ..._versions import refuse_unknown_arguments
from ...rows import quietly
from .. import failures, processes
from ..batch.align import Batch, as_padding, conform, flagged
from ..batch.kind import LossKind
from ..batch.plan import LoneAgent, Plan
from ..spec import LossSpec
from ..subclass import beneath, dispatching, is_torchrls, ours
from . import critic_terms, objectives
from .advantages import normalized, scaled, standardized
from .call import begin

_Result = TypeVar("_Result")


@dataclass(eq=False)
class OnPolicy(LossKind):
    """These losses read the same entries, and differ in their `objective`."""

    objective: Callable[[LossModule, Batch, Tensor], objectives.Outputs]
    lone_agent: LoneAgent = "if every entry has it"
    reads_outputs: bool = False

    spec = LossSpec(
        policy="actor_network",
        value_networks=["critic_network"],
        scalars=["advantage", "value_target", "value"],
        log_probs=["sample_log_prob"],
    )
    methods = ("loss_critic",)
    is_on_policy = True
    masks_since = (0, 11)

    def reads(self, loss: LossModule, data: TensorDictBase) -> Plan:
        refuse_unknown_arguments(loss)
        keys = loss.tensor_keys
        has_targets = loss.critic_network is None or has(data, keys.value_target)
        return super().reads(loss, data)._replace(needs_steps=not (has(data, keys.advantage) and has_targets))


def forward(loss: LossModule, data: TensorDictBase, outer: Batch | None) -> TensorDictBase:
    """Check that the plan holds, take its views, run the networks, and call the ops."""
    objective = loss._shapes_kind.objective
    batch = begin(loss, data, outer, blanks=objective is not objectives.clip_ppo)
    if is_estimated := batch.plan.needs_steps and not has(batch.data, batch.plan.keys["advantage"]):
        batch = _with_advantage(loss, batch)
    out = objective(loss, batch, normalized(loss, batch, is_estimated))
    if not isinstance(loss, PPOLoss | A2CLoss):
        out |= critic_terms.outputs(loss, batch, "loss_value")
    elif getattr(loss, HAS_CRITIC) if isinstance(loss, PPOLoss) else loss.critic_coeff is not None:
        out |= critic_terms.outputs(loss, batch, "loss_critic")
    return TensorDict(flagged(batch.flags, out) if batch.flags else out, [])


def _with_advantage(loss: LossModule, batch: Batch) -> Batch:
    if loss.critic_network is None:
        raise RuntimeError(
            f"The batch has no {label(batch.plan.keys['advantage'])}, and the loss has no critic to estimate "
            "it with. Run a value estimator first."
        )
    target_params = loss.target_critic_network_params if loss.functional else None
    data = as_padding(batch, batch.data)
    estimator = loss.value_estimator  # the compiler takes a call of this property for a method
    estimator(data, params=estimator_params(loss), target_params=target_params)
    estimated = begin(loss, data, batch)
    estimated.flags += batch.flags
    return estimated


class OnPolicyMethods:
    """For a user's code that calls them. They sit below a user's subclass, so `super()` reaches them."""

    _reduce_loss = processes.reduce_loss

    def _shapes_enter(self: LossModule, method: Callable[..., _Result], data: TensorDictBase) -> _Result:
        """Run one of our methods. A class with a user's code has its own, which passes that code's batch."""
        return quietly(method, self, data, None)

    @ours
    def loss_critic(self: LossModule, tensordict: TensorDictBase) -> tuple[Tensor | None, ...]:
        def critic(loss: LossModule, data: TensorDictBase, outer: Batch | None) -> tuple[Tensor | None, ...]:
            plan = (batch := begin(loss, data, outer)).plan
            terms, *metrics = critic_terms.value_loss(loss, batch, "none")
            if outer is not None and isinstance(loss, PPOLoss) and not loss.separate_losses:
                tensordict.set(plan.keys["value"], batch.data.get(plan.keys["value"]))  # as TorchRL does
            terms = conform("a term of the loss", flagged(batch.flags, terms), plan.batch, plan.agents, (1,))
            return terms, *metrics[: 2 if isinstance(loss, PPOLoss) else 1]

        return self._shapes_enter(critic, tensordict)

    def _standardize_advantage(self: LossModule, advantage: Tensor, tensordict: TensorDictBase) -> Tensor:
        return self._shapes_enter(lambda *call: standardized(self, begin(*call), advantage), tensordict)

    def _scale_advantage(
        self: LossModule, advantage: Tensor, tensordict: TensorDictBase, *, update: bool
    ) -> Tensor:
        return self._shapes_enter(lambda *call: scaled(self, begin(*call), advantage, update), tensordict)


@ours
@dispatching
def _forward(self: LossModule, tensordict: TensorDictBase) -> TensorDictBase:
    try:
        return self._shapes_enter(forward, tensordict)
    except failures.EXPLAINABLE as error:
        failures.explain(error)
        raise


def with_our_methods(cls: type[LossModule], base: type[LossModule]) -> type:
    """`cls` with our methods in place of those that it inherits from TorchRL's class `base`."""
    # TorchRL copies `forward` into every subclass, so ours must lie above the last of those copies.
    theirs = written_forward(base)
    last = next(x for x in cls.__mro__ if issubclass(x, base) and written_forward(x) is theirs)
    found = beneath(beneath(cls, last, forward=_forward), base, OnPolicyMethods)
    steps = {name: getattr(base, name) for name in ACTOR_CRITIC_STEPS if hasattr(base, name)}
    own = vars(OnPolicyMethods)
    expected = {name: own.get(name, x) if is_torchrls(x) else None for name, x in steps.items()}
    return type(cls.__name__, (found,), {"_shapes_steps": expected, "_shapes_base": base})
