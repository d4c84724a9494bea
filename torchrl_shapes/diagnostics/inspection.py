"""A read-only account of what a wrapped loss does with a batch. `check` knows nothing else of it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import LossModule

from .._private import LOG_WEIGHT
from .._tensors import PADDING, join, keep, parts
from .._versions import can_wrap
from ..distributions.base import MaskedDistribution
from ..distributions.categorical import MaskedCategorical
from ..distributions.composite import MaskedComposite, Played
from ..distributions.one_hot import MaskedOneHotCategorical
from ..errors import ShapeError
from ..objectives import tokens
from ..objectives.batch import networks
from ..objectives.batch.align import Batch, action_mask, align, blank, conform, conformed, with_entries
from ..objectives.batch.kind import loss_masks, policy_name, spec_keys
from ..objectives.batch.layout import lay_out
from ..objectives.batch.networks import picks_action, plain, run_step, steps
from ..objectives.batch.plan import Entry, Head, Plan, Role
from ..objectives.batch.planning import plan_for
from ..objectives.batch.recurrent import with_starts
from ..objectives.estimators.forward import WITHOUT_TURNS
from ..objectives.generic.context import within
from ..objectives.generic.install import install_proxies
from ..objectives.generic.run import AlignedLoss
from ..objectives.policy import run as policy
from ..objectives.policy.heads import masked_part
from ..objectives.processes import alone as alone
from ..objectives.spec import resolve
from ..objectives.wrapping import kind_for
from ..rows import quietly
from ..shapes import Shape

TOKEN_MASKS, BATCH_NORMS = (tokens.MASK, tokens.BITMASK), networks.BATCH_NORMS
_STEP: dict[str, Role] = {"reward": "signal", "done": "flag", "terminated": "flag"}


def is_wrapped(loss: LossModule) -> bool:
    return isinstance(loss, AlignedLoss)


def is_supported(loss: LossModule) -> bool:
    """Whether `loss` is wrapped, or could be with no spec."""
    return is_wrapped(loss) or (kind_for(type(loss)) is not None and can_wrap(type(loss)))


def scores_tokens(loss: object) -> bool:
    return isinstance(loss, tokens.SUPPORTED) and can_wrap(type(loss))


def token_log_ratios(loss: LossModule, batch: TensorDictBase) -> Tensor:
    """For each token that a wrapped loss scores, its log-prob less the stored one."""
    with _as_in_a_loss():
        log_ratio, *_, scored = getattr(loss, LOG_WEIGHT)(tokens.aligned(loss, batch)[0], None)
    return log_ratio.squeeze(-1)[scored]


def estimates_advantages(loss: Any, batch: TensorDictBase) -> bool:
    """Whether `loss` will run a wrapped estimator on `batch` by itself."""
    return is_wrapped(loss) and loss._shapes_kind.is_on_policy and loss.tensor_keys.advantage not in batch


def turn_key_that_v_trace_lacks(loss: Any) -> NestedKey | None:
    key = vars(loss).get("_shapes_turn_key") if is_wrapped(loss) else None
    return key if key is not None and plain(loss.actor_network) in WITHOUT_TURNS else None


def unwrap(loss: LossModule) -> Any:
    """Make a private copy of a wrapped loss an instance of its plain class again, and return it."""
    if is_wrapped(loss):
        loss.__class__ = loss._plain_class
    return loss


def mask_keys(loss: LossModule, batch: TensorDictBase) -> list[NestedKey]:
    """The loss masks that `batch` holds, for any loss."""
    with suppress(ShapeError):
        return [key for key in loss_masks(loss, batch) if key in batch]
    return []


class Shaped(NamedTuple):
    """A tensor whose shape the loss depends on."""

    entry: Entry
    found: Shape
    expected: Shape
    is_stored: bool  # else a network wrote it

    def conformed(self, tensor: Tensor) -> Tensor:
        agents, event = self.entry.agents, self.entry.event
        return conform(self.entry.key, tensor, self.expected[: -len(agents + event) or None], agents, event)


class Choices(NamedTuple):
    """A stored action, as one index for each head, and what was legal."""

    chosen: Tensor  # `[*S, ..., heads]`, with -1 for what is not an index or not one-hot
    mask: Tensor  # bool `[*S, ..., sum(nvec)]`
    nvec: Shape


@contextmanager
def _as_in_a_loss(recurrent: bool = True) -> Iterator[None]:
    with torch.no_grad(), set_recurrent_mode(recurrent), set_exploration_type(ExplorationType.DETERMINISTIC):
        yield


class Inspection:
    """Plans and aligns `batch`, and runs each network alone, so that one fault does not hide another.

    Args:
        loss: a private copy of a wrapped loss. With None, entries go by TorchRL's default names.
        head: the action, if there is no loss.
        restart: restart recurrent modules at each fragment, as only a wrapped loss does.

    Attributes:
        refusals: everything that the shape logic refused.
        valid, policy_mask: bool `[*S]`, or None for all: the rows that count, and whose action counts.
        needs_samples: the loss takes the stored actions for samples from its policy.
        takes_turn_key: the loss has a critic, and could be told of turns.
        is_recurrent: the policy stores a recurrent state.
    """

    def __init__(
        self, batch: TensorDictBase, loss: LossModule, head: Head | None = None, restart: bool = True
    ) -> None:
        self._loss, self._batch, self._outputs, sound = loss, batch, batch.empty(), batch.copy()
        self._plan, self.refusals = Plan((), False, ()), list[ShapeError]()
        self._aligned: Batch | None = None
        self._dist = self._kind = self.policy = self.valid = self.policy_mask = cast(Any, None)
        self.needs_samples = self.takes_turn_key = False
        if loss is not None:
            install_proxies(loss)
            self._kind = kind = loss._shapes_kind
            self.policy = getattr(loss, policy_name(kind, loss) or "", None)
            self.needs_samples = bool(spec_keys(kind, loss, "log_probs"))
            self.takes_turn_key = kind.is_on_policy and loss.critic_network is not None
            with suppress(ShapeError):  # the run of the whole loss meets it again
                sound = kind.prepare(loss, sound) if restart else sound
        with self._noting_refusals():
            self._plan = _default_plan(sound, head) if head is not None else self._own_plan(sound)
            self._aligned = aligned = self._align(sound, restart)
            self.valid, self.policy_mask = aligned.critic_rows, aligned.policy_rows
        self.heads, self.is_composite = self._plan.heads, self._plan.composite
        self.is_recurrent = bool(networks.state_keys(networks.memories(self.policy)))
        has_signals = loss is not None and any(entry.role == "signal" for entry in self._plan.entries)
        self.learns_values = self.takes_turn_key or has_signals
        if self._aligned is not None and all(head.key in self._aligned.inputs for head in self.heads):
            self._meet_networks(self._aligned)

    def _align(self, sound: TensorDictBase, restart: bool) -> Batch:
        """Align `sound`, less the entries that are refused."""
        if restart and (memories := self._plan.memories):
            with suppress(ShapeError):
                sound = with_starts(memories, sound, [])
        for entry in (plan := self._plan).entries:
            with self._noting_refusals():
                conformed(plan, entry, tensor := sound.pop(entry.key))
                sound.set(entry.key, tensor)
        entries, masks = (tuple(x for x in some if x.key in sound) for some in (plan.entries, plan.masks))
        plan = plan._replace(entries=entries, masks=masks, turn=plan.turn if plan.turn in entries else None)
        # Other findings name the rows that have no legal action.
        plan = plan._replace(float_masks=(), finite_logits=False, restarts_next=False)
        return replace(blank(align(plan, sound, restarts=False)), checks_actions=False)

    def actor(self, loss: object, head: Head) -> nn.Module | None:
        """The policy, or else the first network of `loss` that writes the action."""
        if self.policy is not None or not isinstance(loss, nn.Module):
            return self.policy
        held = [x for x in (*vars(loss).values(), *loss.children()) if isinstance(x, TensorDictModuleBase)]
        found = [x for x in held if head.key in map(join, x.out_keys)]
        # QMIX also holds its agents' network with the mixer after it.
        return next((x for x in found if not any(y is not x and y in x.modules() for y in found)), None)

    def output(self, key: NestedKey | None) -> Tensor | None:
        """What the policy or Q-network wrote at `key`, before an action was picked."""
        return None if key is None else self._outputs.get(key, None)

    def distributions(self) -> dict[NestedKey, Any]:
        """The policy's distribution for each head. Empty if it could not be built."""
        if self._dist is None:
            return {}
        if isinstance(self._dist, MaskedComposite):
            return {key: x.dist for key, x in self._played().items()}
        return dict(self._dist.dists) if self.is_composite else {self.heads[0].key: self._dist}

    def _played(self) -> dict[NestedKey, Played]:
        if isinstance(self._dist, MaskedComposite) and self._aligned is not None:
            with self._noting_refusals(), _as_in_a_loss():
                return self._dist._stored(self._aligned.entries)
        return {}

    def counted(self, key: NestedKey) -> Tensor | None:
        """`policy_mask`, less the rows in which the head with the action `key` is not used."""
        used = getattr(self._played().get(key), "used", None)
        return self.policy_mask if used is None else keep(self.policy_mask, used)

    def unused(self) -> dict[NestedKey, Tensor]:
        """For each action that some rows do not use, those rows."""
        return {key: ~x.used for key, x in self._played().items() if x.used is not None}

    def action(self, key: NestedKey) -> Tensor | None:
        """A stored action, aligned."""
        return None if self._aligned is None else self._aligned.entries.get(key)

    def stored_mask(self, head: Head) -> Tensor | None:
        mask = None if head.mask is None else self._batch.get(head.mask, None)
        return mask if isinstance(mask, Tensor) else None

    def shapes(self) -> list[Shaped]:
        if self._aligned is None:
            return []
        plan = self._aligned.plan
        masks = [head.mask for head in self.heads if self.stored_mask(head) is not None]
        rows = [(x, True) for x in plan.entries if x.role not in ("mask", "turn")]
        rows += [(x, x.key in masks) for x in self._aligned.met.values()]
        found = [Shaped(x, plan.shape(x), plan.batch + x.agents + x.event, stored) for x, stored in rows]
        return list({(row.entry.key, row.found): row for row in found}.values())

    def parameter_keys(self) -> dict[str, NestedKey]:
        """By name, the entries that a single-headed policy builds its distribution from, or the Q-values."""
        if self._kind is None or self.is_composite:
            return {}
        if self.policy is None:
            found = [x for x in self._kind.networks(self._loss) if x.kind == "q"]
            return {"logits": found[0].outputs[0].key} if found else {}
        last = steps(self.policy)[-1]
        if not isinstance(last, ProbabilisticTensorDictModule):
            return {}
        return {parts(name)[-1]: key for name, key in zip(last.dist_keys, last.in_keys, strict=True)}

    def choices(self, head: Head, n: int | None) -> Choices | None:
        """None unless the head is discrete and its actions are known. `n` is their number by the spec."""
        with suppress(ShapeError):  # it is among the refusals
            if (action := self.action(head.key)) is not None and (dist := self._legal_actions(head, n)):
                rows = dist._dense()
                mask = rows.mask.expand(*dist.batch_shape, sum(rows.nvec))
                return Choices(dist._decode(action), mask, rows.nvec)
        return None

    def dead_ends(self) -> tuple[NestedKey, Tensor] | None:
        """The next mask's key, and the rows `[*S]` where it is empty though the loss bootstraps."""
        aligned = self._aligned
        if aligned is None or self._kind is None or not self.heads or self.heads[0].mask is None:
            return None
        key, terminated = join("next", self.heads[0].mask), resolve(self._loss, ("next", "terminated"))
        wanted = [x for x in aligned.plan.wanted if x.key == terminated and x.per_agent]
        ended, mask = aligned.entries.get(terminated), self._batch.get(key, None)
        with suppress(ShapeError):
            if wanted and ended is not None and mask is not None:
                mask = conform(key, mask, aligned.plan.batch, aligned.plan.agents, mask.shape[-1:])
                return key, keep(self.valid, ~mask.bool().any(-1) & ~ended.squeeze(-1).bool())
        return None

    def log_ratio(self, recurrent: bool = True) -> Tensor | None:
        """`[*S]`: the policy's log-prob less the stored one, or 0 where excluded or not finite."""
        if self._aligned is None or self._dist is None or not self.needs_samples:
            return None
        with suppress(ShapeError), _as_in_a_loss(recurrent):  # no log-prob is stored
            log_ratio = policy.log_ratio(self._aligned, _distribution(self._aligned, self.policy))
            return keep(self.policy_mask, log_ratio.nan_to_num(0, 0, 0))
        return None

    def stored_keys(self) -> list[NestedKey]:
        """The keys of the stored actions and log-probs."""
        return [x.key for x in self._plan.entries if x.role in ("action", "log_prob")]

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except ShapeError as error:
            if str(error) not in map(str, self.refusals):
                self.refusals.append(error)

    def _own_plan(self, batch: TensorDictBase) -> Plan:
        """The loss's plan, with what its estimator would read."""
        plan, advantage = plan_for(self._kind, self._loss, batch), resolve(self._loss, "advantage")
        if advantage in batch or advantage not in [entry.key for entry in plan.wanted]:
            return plan
        signals = [Entry(resolve(self._loss, ("next", name)), role, (1,)) for name, role in _STEP.items()]
        return lay_out(plan._replace(wanted=(*plan.wanted, *signals)), batch, self._kind.lone_agent)

    def _meet_networks(self, aligned: Batch) -> None:
        if self._kind is None:
            if (head := self.heads[0]).kind in ("index", "one-hot"):
                with self._noting_refusals():
                    self._as_flags(head, self._batch[head.mask])
            return
        for name, kind, *_ in self._kind.networks(self._loss):
            network = getattr(self._loss, name)
            if not isinstance(network, nn.Module):
                continue
            # The run of the whole loss meets any other error again, and reports it.
            with suppress(Exception), _as_in_a_loss(), self._noting_refusals():
                if kind != "value" and self._outputs.is_empty():
                    self._outputs = _before_picking(network, aligned.inputs.copy())
                if kind == "policy":
                    self._dist = _distribution(aligned, network)
                else:
                    within(self._loss._shapes_context, aligned, network, with_entries(aligned))

    def _legal_actions(self, head: Head, n: int | None) -> MaskedDistribution | None:
        """A distribution that knows the legal actions of `head`."""
        if (dist := masked_part(self.distributions().get(head.key))) is not None:
            return dist
        if head.kind not in ("index", "one-hot"):
            return None
        if (mask := self.stored_mask(head)) is None:
            scores = self.output(self.parameter_keys().get("logits", "logits"))
            if (n := n if scores is None else scores.shape[-1]) is None:
                return None
            mask = self._batch[head.key].new_ones(*self._plan.batch, n, dtype=torch.bool)
        mask = self._as_flags(head, mask)
        cls = MaskedCategorical if head.kind == "index" else MaskedOneHotCategorical
        return cls(mask.float(), mask=mask)

    def _as_flags(self, head: Head, mask: Tensor) -> Tensor:
        aligned = cast(Batch, self._aligned)
        agents = aligned.plan.action(head.key).agents
        return action_mask(aligned, head.mask or "mask", mask, aligned.plan.batch, agents, mask.shape[-1])


def _default_plan(batch: TensorDictBase, head: Head) -> Plan:
    def sibling(name: str) -> NestedKey:
        return join(*parts(head.key)[:-1], name)

    entries = [Entry(PADDING, "mask")]
    if not isinstance(head.key, str):  # PettingZoo marks the players on turn like this
        entries.append(Entry(sibling("mask"), "mask"))
    entries += [Entry(sibling(name), "scalar", (1,)) for name in ("advantage", "value_target", "state_value")]
    entries += [Entry(join("next", sibling(name)), role, (1,)) for name, role in _STEP.items()]
    return lay_out(Plan((head,), False, tuple(entries)), batch)


def _distribution(batch: Batch, actor: TensorDictModuleBase) -> Distribution:
    return quietly(policy.distribution, batch, plain(actor), batch.inputs.copy())


def _before_picking(network: TensorDictModuleBase, data: TensorDictBase) -> TensorDictBase:
    for module in steps(network):
        if picks_action(module):
            break
        data = run_step(module, data)
    return data
