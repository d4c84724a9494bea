"""What a kind of loss reads from a batch. Its `LossSpec` and the user's say most of that."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, cast

from tensordict import NestedKey, TensorDictBase
from torch import nn
from torchrl.objectives import LossModule

from ..._private import own_mask_keys
from ..._tensors import has, join, listed, parts
from ..._versions import LOSS_MASK_KEYS
from ..spec import LossSpec, missing, resolve
from ..subclass import Hook
from .align import Batch
from .networks import plain, policy_heads, q_head
from .plan import Entry, Head, LoneAgent, Plan, Role

FLAGS = ("done", "terminated", "truncated")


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


class LossKind:
    """It has no state. This class serves a loss that has only the user's `LossSpec`."""

    spec = LossSpec()
    methods: tuple[str, ...] = ()  # public ones besides `forward` that take a batch
    hooks: Mapping[str, Hook] = MappingProxyType({})  # run around the loss's methods of these names
    handed_on: tuple[str, ...] = ()  # entries that one of `methods` leaves in the batch for another
    ensembles: tuple[str, ...] = ()  # networks that the loss runs through a function
    lone_agent: LoneAgent = "if every entry has it"
    is_on_policy = False  # it runs our `forward`
    reads_outputs = False  # it reads what the actor wrote during collection
    masks_since = (0, 14)  # the first TorchRL with which excluded rows can be left out of the loss
    finite_logits = False
    target_is_per_agent = True  # that of the loss's own value estimator

    def networks(self, loss: LossModule) -> list[Network]:
        """The last one is the critic of the loss's own value estimator."""
        policy = policy_name(self, loss)
        found = [] if policy is None else [Network(policy, "policy")]
        value = "value" if hasattr(getattr(loss, "tensor_keys", None), "value") else "state_value"
        for spec in _specs(self, loss)[::-1]:
            # Values meet the scalars, which have agent axes. With none, nothing needs the axes.
            per_agent = True if spec.scalars or self.spec.scalars else None
            for field, default in ("q_networks", "action_value"), ("value_networks", value):
                required = None if spec is self.spec else f"LossSpec.{field}"
                for name, key in getattr(spec, field):
                    output = Output(resolve(loss, key or default), per_agent, required)
                    found.append(Network(name, "q" if field == "q_networks" else "value", (output,)))
        return found

    def reads(self, loss: LossModule, data: TensorDictBase) -> Plan:
        """The first part of the plan. A user's own loss sums an action's log-probs, or means not to."""
        specs, action, policy = _specs(self, loss), _action(self, loss), policy_name(self, loss)
        log_probs, composite = spec_keys(self, loss, "log_probs"), False
        heads: tuple[Head, ...] = ()
        log_prob = log_probs[0] if log_probs else None
        if policy is not None:
            heads, composite = policy_heads(getattr(loss, policy), action, log_prob)
        elif names := [name for spec in specs for name in dict(cast(Any, spec.q_networks))]:
            heads = (q_head(getattr(loss, names[0]), action, getattr(loss, "action_space", None)),)
        scalars: dict[NestedKey, Entry] = {}
        for spec in specs:
            for key in spec.scalars:
                path, entry = parts(key), resolve(loss, key)
                role: Role = "signal" if path[0] == "next" or path[-1] in FLAGS else "scalar"
                if path[-1] in FLAGS and spec is self.spec:  # a user's loss may compute `1 - done`
                    role = "flag"
                scalars.setdefault(entry, Entry(entry, role, (1,)))
        wanted = [*[Entry(key, "mask") for key in loss_masks(loss, data)], *scalars.values()]
        wanted += other_entries(loss, data, heads, log_probs)
        return Plan(heads, composite, tuple(wanted), log_prob, sums_log_probs=self.is_on_policy)

    def prepare(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        """`batch`, or a shallow copy with entries added, before it is planned."""
        return batch

    def run(self, loss: LossModule, batch: Batch, method: Callable[..., Any], data: TensorDictBase) -> Any:
        """Run one of the loss's methods on the aligned batch."""
        return method(loss, data)

    def mask_metrics(self, loss: LossModule, batch: Batch, data: TensorDictBase, out: TensorDictBase) -> None:
        """Correct the outputs that TorchRL takes over all rows. `data` holds what the loss wrote."""


def _specs(kind: LossKind, loss: LossModule) -> tuple[LossSpec, ...]:
    own = vars(loss).get("_shapes_spec")
    return (kind.spec,) if own is None else (kind.spec, own)


def _action(kind: LossKind, loss: LossModule) -> Any:
    return resolve(loss, _specs(kind, loss)[-1].action)


def policy_name(kind: LossKind, loss: LossModule) -> str | None:
    return _specs(kind, loss)[-1].policy or kind.spec.policy


def spec_keys(kind: LossKind, loss: LossModule, field: str) -> list[Any]:
    """The entries that a field of the specs names."""
    return [resolve(loss, key) for spec in _specs(kind, loss) for key in getattr(spec, field)]


def modules(kind: LossKind, loss: LossModule) -> list[Any]:
    """Every network that the loss runs."""
    found = [getattr(loss, name) for name in (*[x.name for x in kind.networks(loss)], *kind.ensembles)]
    return [plain(x) for x in found if isinstance(x, nn.Module)]


def loss_masks(loss: LossModule, batch: TensorDictBase) -> list[NestedKey]:
    """Where `loss` looks for loss masks."""
    if (own := own_mask_keys(loss)) is not None:
        return [join(key) for key in own]
    key = getattr(loss, "loss_mask_key", "auto")
    if key is None or key == "auto":
        return [] if key is None else list(LOSS_MASK_KEYS)
    if not has(batch, key):
        raise missing("loss_mask_key", key, batch, "Correct the key, or set it to None.")
    return [join(key)]


def other_entries(
    loss: nn.Module, data: TensorDictBase, heads: tuple[Head, ...], log_probs: Any
) -> list[Entry]:
    """The stored `log_probs` that are no one head's, and any `turn_key`: at the root, or by the action."""
    own = [head.log_prob for head in heads]
    found = [Entry(key, "log_prob") for key in log_probs if not isinstance(key, list) and key not in own]
    if (turn := vars(loss).get("_shapes_turn_key")) is None:
        return found
    path = parts(heads[0].key)
    places = [join(*path[:depth], turn) for depth in range(len(path))]
    if not (places := [place for place in places if has(data, place)]):
        raise missing("turn_key", turn, data, "ReadActionMask(turn_key=...) writes it.")
    return [*found, Entry(places[0], "turn")]


def turn_keys(loss: nn.Module, action: Any) -> list[NestedKey]:
    """Any `turn_key`, where `ReadActionMask` writes it: beside the `action`, or its dict of heads."""
    key = vars(loss).get("_shapes_turn_key")
    if not isinstance(key, str):
        return [] if key is None else [join(key)]
    path = parts(join(listed(action)[0]))
    return [join(*path[: path.index("action") if "action" in path else -1], key)]


def required(loss: LossModule) -> list[NestedKey]:
    """The entries that a batch must have since the loss is wrapped, or has a mask of its own."""
    own, mask = vars(loss).get("_shapes_spec"), getattr(loss, "loss_mask_key", "auto")
    keys = [] if own is None else [resolve(loss, key) for key in (*own.scalars, *own.log_probs)]
    keys = [key for key in keys if key not in (resolve(loss, "advantage"), resolve(loss, "value_target"))]
    keys += [] if mask is None or mask == "auto" else [join(mask)]
    turns = turn_keys(loss, _action(loss._shapes_kind, loss))
    return [key for key in keys if not isinstance(key, list)] + turns
