"""Says what a loss reads from a batch, and aligns that. A `LossSpec` answers, unless a subclass does."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.objectives import LossModule

from .._private import loss_mask_key, own_mask_keys
from .._tensors import dense, join, parts
from .._versions import LOSS_MASK_KEYS
from . import recurrent
from .align import AlignedBatch, align
from .masking import Cleaning
from .networks import has_batch_norm, is_row_wise, plain, policy_heads, q_head
from .plan import Entry, Head, LoneAgent, Plan, Role, make_plan, remembered
from .processes import group_of
from .spec import LossSpec, check_against_batch, missing, networks_of, resolve
from .subclass import Hook, has_users_code

_FLAGS = ("done", "terminated", "truncated")


class Output(NamedTuple):
    """An entry that a network writes."""

    key: NestedKey
    per_agent: bool | None = True  # None: unless it is `[*batch]` or `[*batch, 1]`, as a central critic's is
    field: str | None = None  # of the user's `LossSpec`, which then requires it


class Network(NamedTuple):
    """An attribute of the loss that holds a network. `proxy` replaces the usual proxy class of its kind."""

    name: str
    kind: Literal["policy", "q", "value"]
    outputs: tuple[Output, ...] = ()
    proxy: type | None = None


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
    takes_turn_key = False
    always_reads_next = True  # else it runs no network on "next" unless it `needs_steps`
    masks_since = (0, 14)  # the first TorchRL with which excluded rows can be left out of the loss
    finite_logits = False  # see `AlignedBatch`
    target_is_per_agent = True  # that of the loss's own value estimator

    def prepared(self, loss: LossModule, data: TensorDictBase, restarts: bool = True) -> TensorDictBase:
        """`data`, or with `restarts` a shallow copy in which recurrent modules restart at each fragment."""
        data = dense(data)
        if (spec := vars(loss).get("_shapes_spec")) is not None:
            check_against_batch(spec, loss, data)
        if restarts and data.get("is_init", None) is not None:
            data = recurrent.with_starts(self.modules(loss), data)
        return self.prepare(loss, data)

    def align(
        self, loss: LossModule, data: TensorDictBase, for_user: bool = False, reads_any: bool = False
    ) -> AlignedBatch:
        """`data` in the shapes that `loss` needs. With `reads_any`, a user's code may read any entry."""
        plan = self.plan(loss, data)
        batch = align(data, plan, self.cleaning(loss, data, plan, for_user, reads_any))
        batch.group = group_of(loss)
        return batch

    def plan(self, loss: LossModule, data: TensorDictBase) -> Plan:
        heads, composite = self.heads(loss, data)
        known = remembered(data, lambda: (self, heads, composite, self.settings(loss, data, heads)))
        if not known:
            wanted, sums = self.wanted(loss, data, heads), self.sums_log_probs(composite)
            known.append(make_plan(data, heads, composite, wanted, self.lone_agent, sums))
        return known[0]

    def settings(self, loss: LossModule, data: TensorDictBase, heads: tuple[Head, ...]) -> Hashable:
        """All that `wanted` depends on, besides the heads and the keys and shapes of `data`."""
        return tuple(self.wanted(loss, data, heads))

    def cleaning(
        self,
        loss: LossModule,
        data: TensorDictBase,
        plan: Plan,
        for_user: bool = False,
        reads_any: bool = False,
    ) -> Cleaning:
        if not plan.masks:
            return Cleaning(False, for_user=for_user)
        needs_steps = self.needs_steps(loss, data)
        modules, reads = self.modules(loss), None
        if for_user:
            return Cleaning(False, needs_steps, True, None, not has_batch_norm(loss, *modules))
        if not reads_any and not has_users_code(type(loss)):
            keys = [*self.inputs(loss, modules), *[entry.key for entry in plan.entries]]
            reads = frozenset(
                keys + [join("next", key) for key in keys if needs_steps or self.always_reads_next]
            )
        replace = all([is_row_wise(network) for network in modules])  # noqa: C419
        return Cleaning(replace, needs_steps, False, reads, not (replace or has_batch_norm(*modules)))

    def specs(self, loss: LossModule) -> tuple[LossSpec, ...]:
        own = vars(loss).get("_shapes_spec")
        return (self.spec,) if own is None else (self.spec, own)

    def policy(self, loss: LossModule) -> str | None:
        return self.specs(loss)[-1].policy or self.spec.policy

    def networks(self, loss: LossModule) -> list[Network]:
        """The last one is the critic of the loss's own value estimator."""
        policy = self.policy(loss)
        found = [] if policy is None else [Network(policy, "policy")]
        value = "value" if hasattr(getattr(loss, "tensor_keys", None), "value") else "state_value"
        for spec in self.specs(loss)[::-1]:
            for field, default in ("q_networks", "action_value"), ("value_networks", value):
                required = None if spec is self.spec else f"LossSpec.{field}"
                # Values meet the scalars, which have agent axes. With none, nothing needs the axes.
                per_agent = True if spec.scalars or self.spec.scalars else None
                for name, key in networks_of(getattr(spec, field)):
                    found.append(
                        Network(
                            name,
                            "q" if field == "q_networks" else "value",
                            (Output(resolve(loss, key or default), per_agent, required),),
                        )
                    )
        return found

    def modules(self, loss: LossModule) -> list[Any]:
        """Every network that the loss runs."""
        return [
            plain(x)
            for network in self.networks(loss)
            if isinstance(x := getattr(loss, network.name), nn.Module)
        ]

    def inputs(self, loss: LossModule, modules: list[TensorDictModuleBase]) -> list[NestedKey]:
        """The entries that TorchRL's method and the networks may read, each without "next"."""
        named = [getattr(loss.tensor_keys, field.name) for field in fields(loss.tensor_keys)]
        named += [*_FLAGS, "steps_to_next_obs"]
        named += [getattr(network, "in_keys", None) for network in modules]
        keys = [key for some in named if some for key in (some if isinstance(some, list) else [some])]
        return [key if isinstance(key, str) else join(key) for key in keys]

    def keys(self, loss: LossModule, field: str) -> list[Any]:
        """The entries that a field of the specs names."""
        return [resolve(loss, key) for spec in self.specs(loss) for key in getattr(spec, field)]

    def prepare(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        """`batch`, or a shallow copy with entries added, before its shapes are planned."""
        return batch

    def wanted(self, loss: LossModule, data: TensorDictBase, heads: tuple[Head, ...]) -> list[Entry]:
        """The entries that the loss reads, besides the actions and log-probs of the heads."""
        own = [head.log_prob for head in heads]
        summed = [key for key in self.keys(loss, "log_probs") if not isinstance(key, list) and key not in own]
        masks = [Entry(key, "mask") for key in self.mask_keys(loss, data)]
        found = masks + self.scalars(loss) + [Entry(key, "log_prob") for key in summed]
        turn = vars(loss).get("_shapes_turn_key")
        return found if turn is None else [*found, _turn_entry(turn, heads[0].key, data)]

    def sums_log_probs(self, composite: bool) -> bool:
        """See `Plan`. A user's own loss sums the components itself, or means not to."""
        return False

    def log_prob(self, loss: LossModule, data: TensorDictBase) -> NestedKey | list[NestedKey] | None:
        keys = self.spec.log_probs or self.specs(loss)[-1].log_probs
        return resolve(loss, keys[0]) if keys else None

    def action(self, loss: LossModule) -> Any:
        given = self.specs(loss)[-1].action
        return resolve(loss, self.spec.action if given == "action" else given)

    def heads(self, loss: LossModule, data: TensorDictBase) -> tuple[tuple[Head, ...], bool]:
        """The stored actions, and whether the policy's distribution is a composite."""
        if (policy := self.policy(loss)) is not None:
            return policy_heads(getattr(loss, policy), self.action(loss), self.log_prob(loss, data))
        names = [name for spec in self.specs(loss) for name, _ in networks_of(spec.q_networks)]
        if not names:
            return (), False
        return (
            q_head(getattr(loss, names[0]), self.action(loss), getattr(loss, "action_space", None)),
        ), False

    def scalars(self, loss: LossModule) -> list[Entry]:
        found: dict[NestedKey, Entry] = {}
        for spec in self.specs(loss):
            for key in spec.scalars:
                path, entry = parts(key), resolve(loss, key)
                role: Role = "signal" if path[0] == "next" or path[-1] in _FLAGS else "scalar"
                if path[-1] in _FLAGS and spec is self.spec:  # a user's loss may compute `1 - done`
                    role = "flag"
                found.setdefault(entry, Entry(entry, role, (1,)))
        return list(found.values())

    def mask_keys(self, loss: LossModule, batch: TensorDictBase) -> list[NestedKey]:
        if (own := own_mask_keys(loss)) is not None:
            return [join(key) for key in own]
        key = loss_mask_key(loss)
        if key is None or key == "auto":
            return [] if key is None else list(LOSS_MASK_KEYS)
        if batch.get(key, None) is None:
            raise missing("loss_mask_key", key, batch, "Correct the key, or set it to None.")
        return [join(key)]

    def needs_steps(self, loss: LossModule, batch: TensorDictBase) -> bool:
        """Whether the loss computes returns, which run through excluded rows."""
        return True

    def run(
        self, loss: LossModule, batch: AlignedBatch, method: Callable[..., Any], data: TensorDictBase
    ) -> Any:
        """Run one of the loss's methods on the aligned batch."""
        return method(loss, data)

    def mask_metrics(
        self, loss: LossModule, batch: AlignedBatch, data: TensorDictBase, out: TensorDictBase
    ) -> None:
        """Correct the outputs that TorchRL takes over all rows. `data` holds what the loss wrote."""

    def required(self, loss: LossModule) -> list[NestedKey]:
        """The entries that a batch must have since the loss is wrapped, or has a mask of its own."""
        own, mask = vars(loss).get("_shapes_spec"), loss_mask_key(loss)
        keys = [] if own is None else [resolve(loss, key) for key in (*own.scalars, *own.log_probs)]
        keys = [key for key in keys if key not in (resolve(loss, "advantage"), resolve(loss, "value_target"))]
        keys += [] if mask is None or mask == "auto" else [mask]
        return [join(key) for key in keys if not isinstance(key, list)] + self.turn_keys(loss)

    def turn_keys(self, loss: LossModule) -> list[NestedKey]:
        """Any `turn_key`, where `ReadActionMask` writes it: beside the action, or its dict of heads."""
        key = vars(loss).get("_shapes_turn_key")
        if not isinstance(key, str):
            return [] if key is None else [join(key)]
        action = self.action(loss)
        path = parts(join(action[0] if isinstance(action, list) else action))
        return [join(*path[: path.index("action") if "action" in path else -1], key)]

    def in_keys(self, loss: LossModule, listed: Callable[[LossModule], list[NestedKey]]) -> list[NestedKey]:
        """The wrapped loss's `in_keys`, from those that its own class has `listed`."""
        keys = listed(loss)
        absent = [key for key in dict.fromkeys(self.required(loss)) if key not in keys]
        return [*keys, *absent] if absent else keys


def _turn_entry(key: NestedKey, action: NestedKey, data: TensorDictBase) -> Entry:
    """`key` at the root, or else in a group that holds the action."""
    places = [join(*parts(action)[:depth], key) for depth in range(len(parts(action)))]
    if not (found := [place for place in places if data.get(place, None) is not None]):
        raise missing("turn_key", key, data, "ReadActionMask(turn_key=...) writes it.")
    return Entry(found[0], "turn")
