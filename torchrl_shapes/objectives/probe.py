"""A read-only account of what a wrapped loss does with a batch. `check` knows nothing else of it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from .._compat import can_wrap
from .._tensors import PADDING, join, keep, parts
from ..distributions import MaskedCategorical, MaskedOneHotCategorical
from ..distributions.base import MaskedDistribution
from ..errors import ShapeError
from ..shapes import Shape
from .batch.actions import stored_action
from .batch.aligned import align
from .batch.call import Call, within
from .batch.junk import Cleaning
from .batch.layout import Layout, conform, layout_of
from .batch.plan import Head, Request, Role, Wanted
from .losses import AlignedLoss, adapter_of
from .losses.adapter import Adapter
from .losses.wrapped import cleaning, prepared
from .networks import known
from .networks.heads import picks_action, run_step, steps
from .networks.policy import masked_part
from .networks.q_values import QView
from .networks.replay import distribution, replay
from .networks.views import PolicyView
from .spec import resolve

_STEP: dict[str, Role] = {"reward": "signal", "done": "flag", "terminated": "flag"}


def is_wrapped(loss: Any) -> bool:
    return isinstance(loss, AlignedLoss)


def is_supported(loss: Any) -> bool:
    """Whether `loss` is wrapped, or could be with no spec."""
    return is_wrapped(loss) or (adapter_of(type(loss)) is not None and can_wrap(type(loss)))


def unwrap(loss: Any) -> Any:
    """Make a private copy of a wrapped loss an instance of its plain class again, and return it."""
    if is_wrapped(loss):
        loss.__class__ = loss._plain_class
    return loss


def mask_keys(loss: Any, batch: TensorDictBase) -> list[NestedKey]:
    """The loss masks that `batch` holds, for any loss."""
    with suppress(ShapeError):
        return [key for key in Adapter().mask_keys(loss, batch) if key in batch]
    return []


class Shaped(NamedTuple):
    """A tensor whose shape the loss depends on."""

    key: NestedKey
    found: Shape
    expected: Shape
    agents: Shape
    event: Shape
    is_stored: bool  # else a network wrote it
    is_action: bool

    def mended(self, tensor: Tensor) -> Tensor:
        batch = self.expected[: len(self.expected) - len(self.agents) - len(self.event)]
        return conform(self.key, tensor, batch, self.agents, self.event)


class Choices(NamedTuple):
    """A stored action, as one index for each head, and what was legal.

    Attributes:
        chosen: `[*S, ..., heads]`, with -1 for what is not an index or not one-hot.
        mask: bool `[*S, ..., sum(nvec)]`.
    """

    chosen: Tensor
    mask: Tensor
    nvec: Shape


@contextmanager
def _as_in_a_loss(recurrent: bool = True) -> Iterator[None]:
    with torch.no_grad(), set_recurrent_mode(recurrent), set_exploration_type(ExplorationType.DETERMINISTIC):
        yield


class Probe:
    """Plans and aligns `batch`, and runs each network alone, so that one fault does not hide another.

    Args:
        loss: a private copy of a wrapped loss. With None, entries go by TorchRL's default names.
        head: the action, if there is no loss.
        restart: restart recurrent modules at each fragment, as only a wrapped loss does.
    """

    def __init__(
        self, batch: TensorDictBase, loss: Any, head: Head | None = None, restart: bool = True
    ) -> None:
        self._loss, self._batch, self._outputs = loss, batch, batch.empty()
        self._adapter: Any = None if loss is None else loss._shapes_adapter
        self._refusals: list[ShapeError] = []
        self._layout: Layout | None = None
        self._call: Call | None = None
        self._dist: Any = None
        sound = batch.copy()
        if loss is not None and restart:
            with suppress(ShapeError):  # the run of the whole loss meets it again
                sound = prepared(loss, sound)
        with self._noting_refusals():
            self._layout = layout = layout_of(sound, self._request(sound, head))
            for entry in layout.entries:
                with self._noting_refusals():
                    sound.pop(entry.key)
                    layout.conformed(entry, entry.tensor)
                    sound.set(entry.key, entry.tensor)
            layout = layout._replace(entries=tuple(entry for entry in layout.entries if entry.key in sound))
            how = Cleaning(True) if loss is None else cleaning(loss, sound, layout, is_stock=True)
            self._call = Call(align(sound, layout, how), checks_actions=False)
        if self._call is not None and all(head.key in sound for head in self.heads):
            self._meet_networks(self._call)

    @property
    def refusals(self) -> tuple[ShapeError, ...]:
        """Everything that the shape logic refused."""
        return tuple(self._refusals)

    @property
    def heads(self) -> tuple[Head, ...]:
        return () if self._layout is None else self._layout.heads

    @property
    def is_composite(self) -> bool:
        return self._layout is not None and self._layout.composite

    @property
    def valid(self) -> Tensor | None:
        """Bool `[*S]`, or None if no row is excluded."""
        return None if self._call is None else self._call.batch.valid

    @property
    def scored(self) -> Tensor | None:
        """Like `valid`, for the rows whose action the policy's terms count."""
        return None if self._call is None else self._call.batch.scored

    @property
    def takes_turn_key(self) -> bool:
        """Whether the loss has a critic and could be told of turns."""
        return getattr(self._adapter, "takes_turn_key", False) and self._loss.critic_network is not None

    @property
    def policy(self) -> nn.Module | None:
        name = None if self._adapter is None else self._adapter.policy(self._loss)
        return None if name is None else getattr(self._loss, name)

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy stores a recurrent state."""
        return bool(known.state_keys(known.memories(self.policy)))

    def output(self, key: NestedKey | None) -> Tensor | None:
        """What the policy or Q-network wrote at `key`, before an action was picked."""
        return None if key is None else self._outputs.get(key, None)

    def distributions(self) -> dict[NestedKey, Any]:
        """The policy's distribution for each head. Empty if it could not be built."""
        if self._dist is None:
            return {}
        return dict(self._dist.dists) if self.is_composite else {self.heads[0].key: self._dist}

    def action(self, key: NestedKey) -> Tensor | None:
        """A stored action, aligned."""
        return None if self._call is None else self._call.batch.entries.get(key)

    def stored_mask(self, head: Head) -> Tensor | None:
        mask = None if head.mask is None else self._batch.get(head.mask, None)
        return mask if isinstance(mask, Tensor) else None

    def shapes(self) -> list[Shaped]:
        if self._call is None:
            return []
        layout = self._call.layout
        found = [
            Shaped(
                x.key,
                tuple(x.tensor.shape),
                layout.batch + x.agents + x.event,
                x.agents,
                x.event,
                True,
                x.role == "action",
            )
            for x in layout.entries
            if x.role not in ("mask", "turn")
        ]
        masks = [head.mask for head in self.heads if self.stored_mask(head) is not None]
        found += [
            Shaped(
                key,
                layout.batch + x.rest,
                layout.batch + x.agents + x.event,
                x.agents,
                x.event,
                key in masks,
                False,
            )
            for key, x in self._call.record.met.items()
        ]
        return list({row[:2]: row for row in found}.values())

    def parameter_keys(self) -> dict[str, NestedKey]:
        """By name, the entries that a single-headed policy builds its distribution from, or the Q-values."""
        if self._adapter is None or self.is_composite:
            return {}
        if self.policy is None:
            networks = [x for x in self._adapter.networks(self._loss) if issubclass(x.view, QView)]
            return {"logits": networks[0].outputs[0].key} if networks else {}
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
        call = self._call
        if call is None or self._adapter is None or not self.heads or self.heads[0].mask is None:
            return None
        key, terminated = join("next", self.heads[0].mask), resolve(self._loss, ("next", "terminated"))
        wanted = [x for x in self._adapter.scalars(self._loss) if x.key == terminated and x.per_agent]
        ended, mask = call.batch.entries.get(terminated), self._batch.get(key, None)
        with suppress(ShapeError):
            if wanted and ended is not None and mask is not None:
                mask = conform(key, mask, call.layout.batch, call.layout.agents, mask.shape[-1:])
                return key, keep(self.valid, ~mask.bool().any(-1) & ~ended.squeeze(-1).bool())
        return None

    def log_ratio(self, recurrent: bool = True) -> Tensor | None:
        """`[*S]`: the policy's log-prob less the stored one, or 0 where excluded or not finite."""
        if self._call is None or self._dist is None or not self._adapter.keys(self._loss, "log_probs"):
            return None
        with suppress(ShapeError), _as_in_a_loss(recurrent):  # no log-prob is stored
            now, then = replay(self._call, self.policy)
            return keep(self.scored, (now - then).nan_to_num(0, 0, 0))
        return None

    def stored_keys(self) -> list[NestedKey]:
        """The keys of the stored actions and log-probs."""
        return (
            []
            if self._layout is None
            else [x.key for x in self._layout.entries if x.role in ("action", "log_prob")]
        )

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except ShapeError as error:
            if str(error) not in map(str, self._refusals):
                self._refusals.append(error)

    def _request(self, batch: TensorDictBase, head: Head | None) -> Request:
        if head is not None:
            return _default_request(head)
        loss, request = self._loss, self._adapter.request(self._loss, batch)._replace(joins=True)
        advantage = resolve(loss, "advantage")
        if advantage in [entry.key for entry in request.entries] and advantage not in batch:
            step = (Wanted(resolve(loss, ("next", name)), role, (1,)) for name, role in _STEP.items())
            return request._replace(entries=(*request.entries, *step))  # its estimator reads these
        return request

    def _meet_networks(self, call: Call) -> None:
        if self._adapter is None:
            head = self.heads[0]
            if head.kind in ("index", "one-hot"):
                with self._noting_refusals():
                    mask = self._batch[head.mask]
                    call.action_mask(
                        head.mask,
                        mask,
                        call.layout.batch,
                        stored_action(call, head.key).agents,
                        mask.shape[-1],
                    )
            return
        for name, view, _ in self._adapter.networks(self._loss):
            network = getattr(self._loss, name)
            if not isinstance(network, nn.Module):
                continue
            # The run of the whole loss meets any other error again, and reports it.
            with suppress(Exception), _as_in_a_loss(), self._noting_refusals():
                if issubclass(view, PolicyView | QView) and self._outputs.is_empty():
                    self._outputs = _before_picking(network, call.batch.inputs.copy())
                if issubclass(view, PolicyView):
                    self._dist = distribution(call, network)
                else:
                    within(self._loss._shapes_scope, call, network, call.batch.tensordict())

    def _legal_actions(self, head: Head, n: int | None) -> MaskedDistribution | None:
        """A distribution that knows the legal actions of `head`."""
        assert self._call is not None
        if (dist := masked_part(self.distributions().get(head.key))) is not None:
            return dist
        if head.kind not in ("index", "one-hot"):
            return None
        entry, mask, batch = (
            stored_action(self._call, head.key),
            self.stored_mask(head),
            self._call.layout.batch,
        )
        if mask is None:
            scores = self.output(self.parameter_keys().get("logits", "logits"))
            if (n := n if scores is None else scores.shape[-1]) is None:
                return None
            mask = torch.ones(*batch, n, dtype=torch.bool, device=entry.tensor.device)
        mask = self._call.action_mask(head.mask or "mask", mask, batch, entry.agents, mask.shape[-1])
        return (MaskedCategorical if head.kind == "index" else MaskedOneHotCategorical)(
            mask.float(), mask=mask
        )


def _default_request(head: Head) -> Request:
    def sibling(name: str) -> NestedKey:
        return join(*parts(head.key)[:-1], name)

    entries = [Wanted(PADDING, "mask")]
    if not isinstance(head.key, str):  # PettingZoo marks the players on turn like this
        entries.append(Wanted(sibling("mask"), "mask"))
    entries += [
        Wanted(sibling(name), "scalar", (1,)) for name in ("advantage", "value_target", "state_value")
    ]
    entries += [Wanted(join("next", sibling(name)), role, (1,)) for name, role in _STEP.items()]
    return Request((head,), False, tuple(entries))


def _before_picking(network: Any, data: TensorDictBase) -> TensorDictBase:
    for module in steps(network):
        if picks_action(module):
            break
        data = run_step(module, data)
    return data
