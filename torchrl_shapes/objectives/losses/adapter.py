"""What a wrapped call asks about its loss. A `LossSpec` answers, unless a subclass knows better."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from types import MappingProxyType
from typing import Any, NamedTuple

from tensordict import NestedKey, TensorDictBase
from torch import nn

from ..._compat import LOSS_MASK_KEYS
from ..._tensors import join, label, parts
from ...errors import ShapeError
from ..batch.call import Call
from ..batch.layout import summed_log_probs
from ..batch.plan import Head, LoneAgent, Request, Role, Wanted
from ..networks.heads import policy_heads, q_head
from ..networks.q_values import QView
from ..networks.views import Output, PolicyView, View, plain
from ..spec import LossSpec, networks_of, resolve
from ..swap import Hook

_FLAGS = ("done", "terminated", "truncated")


class Network(NamedTuple):
    """An attribute of the loss, and the view that stands in for it."""

    name: str
    view: type[View]
    outputs: tuple[Output, ...] = ()


class Adapter:
    """It has no state. This class serves a loss that has only the user's `LossSpec`."""

    spec = LossSpec()
    # Public methods besides `forward` that take a batch.
    methods: tuple[str, ...] = ()
    # Run around the loss's methods of these names.
    hooks: Mapping[str, Hook] = MappingProxyType({})
    # Entries that one of `methods` leaves in the batch for another.
    handed_on: tuple[str, ...] = ()
    lone_agent: LoneAgent = "if every entry has it"
    joins = False  # see `Request`. A user's own loss sums the components itself, or means not to.
    takes_turn_key = False
    masks_since = (0, 14)  # the first TorchRL with which excluded rows can be left out of the loss
    finite_logits = False  # see `Call`
    target_is_per_agent = True  # that of the loss's own value estimator

    def specs(self, loss: Any) -> tuple[LossSpec, ...]:
        own = vars(loss).get("_shapes_spec")
        return (self.spec,) if own is None else (self.spec, own)

    def policy(self, loss: Any) -> str | None:
        return self.specs(loss)[-1].policy or self.spec.policy

    def networks(self, loss: Any) -> list[Network]:
        """The last one is the critic of the loss's own value estimator."""
        policy = self.policy(loss)
        found = [] if policy is None else [Network(policy, PolicyView)]
        value = "value" if hasattr(getattr(loss, "tensor_keys", None), "value") else "state_value"
        for spec in self.specs(loss)[::-1]:
            for field, view, default in (
                ("q_networks", QView, "action_value"),
                ("value_networks", View, value),
            ):
                required = None if spec is self.spec else f"LossSpec.{field}"
                # Values meet the scalars, which have agent axes. With none, nothing needs the axes.
                per_agent = True if spec.scalars or self.spec.scalars else None
                for name, key in networks_of(getattr(spec, field)):
                    found.append(
                        Network(name, view, (Output(resolve(loss, key or default), per_agent, required),))
                    )
        return found

    def modules(self, loss: Any) -> list[Any]:
        """Every network that the loss runs."""
        return [
            plain(x)
            for network in self.networks(loss)
            if isinstance(x := getattr(loss, network.name), nn.Module)
        ]

    def inputs(self, loss: Any) -> list[NestedKey]:
        """The entries that TorchRL's method and the networks may read, each without "next"."""
        named = [*vars(loss.tensor_keys).values(), *_FLAGS, "steps_to_next_obs"]
        named += [getattr(network, "in_keys", None) for network in self.modules(loss)]
        return [key for some in named if some for key in (some if isinstance(some, list) else [some])]

    def keys(self, loss: Any, field: str) -> list[Any]:
        """The entries that a field of the specs names."""
        return [resolve(loss, key) for spec in self.specs(loss) for key in getattr(spec, field)]

    def prepare(self, loss: Any, batch: TensorDictBase) -> TensorDictBase:
        """`batch`, or a shallow copy with entries added, before its shapes are planned."""
        return batch

    def request(self, loss: Any, batch: TensorDictBase) -> Request:
        log_probs = self.keys(loss, "log_probs")
        heads, composite = self.heads(loss, log_probs[0] if log_probs else None)
        entries = [Wanted(key, "mask") for key in self.mask_keys(loss, batch)]
        entries += self.scalars(loss) + summed_log_probs(heads, log_probs)
        return Request(heads, composite, tuple(entries), self.lone_agent, self.joins)

    def action(self, loss: Any) -> Any:
        given = self.specs(loss)[-1].action
        return resolve(loss, self.spec.action if given == "action" else given)

    def heads(self, loss: Any, log_prob: Any) -> tuple[tuple[Head, ...], bool]:
        """The stored actions, and whether the policy's distribution is a composite."""
        if (policy := self.policy(loss)) is not None:
            return policy_heads(getattr(loss, policy), self.action(loss), log_prob)
        names = [name for spec in self.specs(loss) for name, _ in networks_of(spec.q_networks)]
        if not names:
            return (), False
        return (
            q_head(getattr(loss, names[0]), self.action(loss), getattr(loss, "action_space", None)),
        ), False

    def scalars(self, loss: Any) -> list[Wanted]:
        found: dict[NestedKey, Wanted] = {}
        for spec in self.specs(loss):
            for key in spec.scalars:
                path, entry = parts(key), resolve(loss, key)
                role: Role = "signal" if path[0] == "next" or path[-1] in _FLAGS else "scalar"
                if path[-1] in _FLAGS and spec is self.spec:  # a user's loss may compute `1 - done`
                    role = "flag"
                found.setdefault(entry, Wanted(entry, role, (1,)))
        return list(found.values())

    def mask_keys(self, loss: Any, batch: TensorDictBase) -> list[NestedKey]:
        key = getattr(loss, "loss_mask_key", "auto")
        if key is None or key == "auto":
            return [] if key is None else list(LOSS_MASK_KEYS)
        if batch.get(key, None) is None:
            raise missing("loss_mask_key", key, batch, "Correct the key, or set it to None.")
        return [join(key)]

    def needs_steps(self, loss: Any, batch: TensorDictBase) -> bool:
        """Whether the loss computes returns, which run through excluded rows."""
        return True

    def reads_next(self, loss: Any, batch: TensorDictBase) -> bool:
        """Whether the loss runs a network on the entries in "next"."""
        return True

    def run(self, loss: Any, call: Call, method: Callable[..., Any], data: TensorDictBase) -> Any:
        """Run one of the loss's methods on the aligned batch."""
        return method(loss, data)

    def mend(self, loss: Any, call: Call, data: TensorDictBase, out: TensorDictBase) -> None:
        """Correct the outputs that TorchRL takes over all rows. `data` holds what the loss wrote."""

    def attributes(self, cls: Any) -> dict[str, Any]:
        """What the wrapped class is to have in place of the attributes of `cls`."""
        return {}


def missing(setting: str, key: NestedKey, batch: TensorDictBase, fix: str) -> ShapeError:
    names = [label(name) for name in batch.keys(True, True)]
    near = get_close_matches(label(join(key)), names, cutoff=0.5) or names
    return ShapeError(
        f"{setting} names {key!r}, but the batch has no such entry.",
        fix=f"Nearest names: {', '.join(near)}. {fix}",
        entry=setting,
    )
