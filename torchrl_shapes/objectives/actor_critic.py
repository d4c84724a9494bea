"""The one `forward` of PPO, ClipPPO, KLPEN, MAPPO, IPPO, A2C and REINFORCE.

`terms.py` and `advantages.py` get each row's numbers, and `maths.py` computes with them.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import LossModule, PPOLoss

from .._private import (
    ACTOR_CRITIC_STEPS,
    HAS_CRITIC,
    LOG_PROBS,
    clip_bounds,
    loss_mask_key,
    own_mask_keys,
    written_forward,
)
from .._tensors import keep
from .._versions import as_logged, refuse_unknown_arguments
from ..rows import quietly
from . import advantages, failures, maths, policy, processes
from .adapter import Adapter
from .align import AlignedBatch
from .plan import Head
from .spec import LossSpec
from .subclass import beneath, dispatching, is_torchrls, ours, shallow_copy
from .terms import Outputs, Terms, paired

_Result = TypeVar("_Result")


def forward(loss: LossModule, data: TensorDictBase, outer: AlignedBatch | None) -> TensorDictBase:
    """Align `data`, compute each term for each row, and reduce it once over the rows that count."""
    refuse_unknown_arguments(loss)
    terms = Terms(loss, data, outer)
    terms.estimate_missing_advantage()
    out = loss._shapes_adapter.outputs(terms)
    return TensorDict(terms.batch.flagged(out), [])


class ActorCritic(Adapter):
    """What these losses read from a batch. Each subclass has the `outputs` of one of them."""

    spec = LossSpec(
        policy="actor_network",
        value_networks=["critic_network"],
        scalars=["advantage", "value_target", "value"],
        log_probs=["sample_log_prob"],
    )
    methods = ("loss_critic",)
    takes_turn_key = True
    always_reads_next = False
    masks_since = (0, 11)

    def outputs(self, terms: Terms) -> Outputs:
        raise NotImplementedError

    def settings(self, loss: LossModule, data: TensorDictBase, heads: tuple[Head, ...]) -> Hashable:
        own = vars(loss)
        keys = [tuple(key) if isinstance(key, list) else key for key in vars(loss.tensor_keys).values()]
        masks = loss_mask_key(loss), own_mask_keys(loss)
        return *keys, masks, own.get("_shapes_spec"), own.get("_shapes_turn_key")

    def sums_log_probs(self, composite: bool) -> bool:
        return True

    def needs_steps(self, loss: LossModule, data: TensorDictBase) -> bool:
        keys = loss.tensor_keys
        needed = [keys.advantage] + [keys.value_target] * (loss.critic_network is not None)
        return any([data.get(key, None) is None for key in needed])  # noqa: C419


class Reinforce(ActorCritic):
    def outputs(self, terms: Terms) -> Outputs:
        advantage = advantages.normalized(terms).detach()
        log_prob = terms.log_prob(terms.distribution()).unsqueeze(-1)
        return {"loss_actor": terms.reduced(-log_prob * advantage)} | terms.critic_outputs("loss_value")


class A2C(ActorCritic):
    def outputs(self, terms: Terms) -> Outputs:
        loss, advantage = terms.loss, advantages.normalized(terms)
        if LOG_PROBS in terms.overridden:
            log_prob, dist = terms.run(LOG_PROBS, terms.aligned())
        else:
            dist = terms.distribution(is_apart=True)
            log_prob = terms.log_prob(dist).unsqueeze(-1)
        log_prob, advantage = paired(log_prob, advantage)
        out = {"loss_objective": terms.reduced(-log_prob * advantage)} | terms.entropy_outputs(dist)
        return out if loss.critic_coeff is None else out | terms.critic_outputs("loss_critic")

    def in_keys(self, loss: LossModule, listed: Callable[[LossModule], list[NestedKey]]) -> list[NestedKey]:
        """A2C takes a list of action keys from a composite policy, and then cannot list its inputs."""
        action = loss.tensor_keys.action
        first, *others = action if isinstance(action, list) else [action]
        return super().in_keys(loss, lambda _: listed(shallow_copy(loss, {"action": first})) + others)


class PPO(ActorCritic):
    def outputs(self, terms: Terms) -> Outputs:
        out = self.policy_outputs(terms)
        return out | terms.critic_outputs("loss_critic") if getattr(terms.loss, HAS_CRITIC) else out

    def policy_outputs(self, terms: Terms) -> Outputs:
        ratio, dist = terms.ratio(advantages.normalized(terms))
        out = {"loss_objective": terms.reduced(-maths.surrogate(ratio))}
        out["kl_approx"] = maths.kl_approx(terms.batch.policy_mask, ratio)
        return out | terms.entropy_outputs(dist)


class ClipPPO(PPO):
    def policy_outputs(self, terms: Terms) -> Outputs:
        loss, advantage = terms.loss, advantages.normalized(terms)
        out, dist = terms.fused_objective(advantage)
        if out is None:
            (ratio, dist), bounds = terms.ratio(advantage, dist), clip_bounds(loss)
            out = {"loss_objective": terms.reduced(-maths.clipped_surrogate(ratio, *bounds))}
            out |= maths.clip_metrics(terms.batch.policy_mask, ratio, *bounds) | terms.entropy_outputs(dist)
        if (on_turn := terms.batch.on_turn) is not None:
            # In games that start together, a player has no row at every other step.
            out["ESS"] = torch.where(on_turn.any(0), out["ESS"], maths.mean(on_turn.any(0), out["ESS"]))
        return as_logged(out, loss)


class MultiAgentPPO(ClipPPO):
    # It normalises advantages along an agent axis, so there is one even for a single agent.
    lone_agent = "if any entry has it"


class KLPenaltyPPO(PPO):
    def inputs(self, loss: LossModule, modules: list[TensorDictModuleBase]) -> list[NestedKey]:
        """It also reads the parameters of the distribution that collected the batch."""
        return [*super().inputs(loss, modules), *getattr(loss.actor_network, "out_keys", ())]

    def policy_outputs(self, terms: Terms) -> Outputs:
        loss, rows, previous = terms.loss, terms.batch.policy_mask, terms.previous_distribution()
        ratio, dist = terms.ratio(advantages.normalized(terms))
        # As in TorchRL, the actor runs again, which dropout and running statistics show.
        kl = policy.divergence(terms.batch, previous, terms.distribution(), loss.samples_mc_kl).unsqueeze(-1)
        seen = terms.mean_divergence(kl.detach())
        objective = terms.reduced(loss.beta * kl - maths.surrogate(ratio))
        # Through `data`, as in TorchRL: the gradient then has the new `beta`.
        factor = maths.penalty_factor(*seen, loss.dtarg, loss.increment, loss.decrement)
        loss.beta.data.mul_(factor)
        out = {"loss_objective": objective, "kl": keep(rows, kl.detach())}
        return out | {"kl_approx": maths.kl_approx(rows, ratio)} | terms.entropy_outputs(dist)


class ActorCriticSteps:
    """The steps that we put in place of TorchRL's, for a user's code that calls them.

    They sit below a user's subclass, so `super()` reaches them.
    """

    _reduce_loss = processes.reduce_loss

    def _shapes_enter(
        self: LossModule,
        method: Callable[[LossModule, TensorDictBase, AlignedBatch | None], _Result],
        data: TensorDictBase,
    ) -> _Result:
        """Run one of our methods. A class with a user's code has its own, which passes that code's batch."""
        return quietly(method, self, data, None)

    @ours
    def loss_critic(self: LossModule, tensordict: TensorDictBase) -> tuple[Tensor | None, ...]:
        def critic(
            loss: LossModule, data: TensorDictBase, outer: AlignedBatch | None
        ) -> tuple[Tensor | None, ...]:
            terms = Terms(loss, data, outer)
            each, *metrics = terms.critic(is_reduced=False)
            if outer is not None and isinstance(loss, PPOLoss) and not loss.separate_losses:
                tensordict.set(terms.keys.value, terms.data.get(terms.keys.value))  # as TorchRL does
            return terms.for_each_agent(each), *metrics[: 2 if isinstance(loss, PPOLoss) else 1]

        return self._shapes_enter(critic, tensordict)

    def _standardize_advantage(self: LossModule, advantage: Tensor, tensordict: TensorDictBase) -> Tensor:
        return self._shapes_enter(lambda *call: advantages.standardized(Terms(*call), advantage), tensordict)

    def _scale_advantage(
        self: LossModule, advantage: Tensor, tensordict: TensorDictBase, *, update: bool
    ) -> Tensor:
        return self._shapes_enter(
            lambda *call: advantages.scaled(Terms(*call), advantage, update), tensordict
        )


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
    found = beneath(beneath(cls, last, forward=_forward), base, ActorCriticSteps)
    steps = {name: getattr(base, name) for name in ACTOR_CRITIC_STEPS if hasattr(base, name)}
    expected = {
        name: vars(ActorCriticSteps).get(name, step) if is_torchrls(step) else None
        for name, step in steps.items()
    }
    return type(cls.__name__, (found,), {"_shapes_steps": expected, "_shapes_base": base})
