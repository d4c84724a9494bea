"""`LossSpec`, the description of a loss that `wrap` works from, and its checks."""

import dataclasses
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from tensordict import NestedKey, TensorDictBase
from torch import nn
from torchrl.objectives import LossModule

from .._tensors import is_key, join, label, listed
from ..errors import ShapeError

Networks = str | Sequence[str] | Mapping[str, NestedKey]
_NETWORKS = "value_networks", "q_networks"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossSpec:
    """Tells `wrap` which networks a loss has, and which entries it reads.

    `S` stands for the batch dims, followed by any agent axes. Where the loss has `tensor_keys`, a key may be
    the name of one of them, also under `"next"`. It then follows `set_keys`.

    Attributes:
        policy: the attribute that holds the policy. Its `get_dist` gives results of shape `S`.
        value_networks: the attributes that hold value networks, or a dict from each to the entry that it
            writes. That is `"state_value"` by default, and gets the shape `S + [1]`.
        q_networks: the same for Q-networks. They write `"action_value"` by default, as `S + [n]`.
        action: the stored action's key, or a list of keys for a composite policy. An index has the shape `S`.
        scalars: the entries with one number a row. They are handed over as `S + [1]`.
        log_probs: the stored log-probs. They are handed over as `S`.
        writes: entries that the loss writes, such as `"td_error"`. They get 0 in excluded rows.

    Example:
        >>> from torchrl_shapes import LossSpec
        >>> LossSpec(policy="policy", scalars=["weight"]).scalars
        ('weight',)
    """

    policy: str | None = None
    value_networks: Networks = ()
    q_networks: Networks = ()
    action: NestedKey | list[NestedKey] = dataclasses.field(default="action", hash=False)
    scalars: Sequence[NestedKey] = ()
    log_probs: Sequence[NestedKey] = ()
    writes: Sequence[NestedKey] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.policy, str | None):
            raise _wrong("policy", self.policy, 'the name of an attribute, such as "actor"')
        normal: dict[str, Any] = {name: _networks(name, getattr(self, name)) for name in _NETWORKS}
        normal |= {name: _keys(name, getattr(self, name)) for name in ("scalars", "log_probs", "writes")}
        is_list = isinstance(self.action, list) and self.action
        actions = _keys("action", self.action if is_list else [self.action])
        normal["action"] = list(actions) if is_list else actions[0]
        for name, value in normal.items():
            object.__setattr__(self, name, value)


def resolve(loss: LossModule, key: Any) -> Any:
    """The entry that a key of a spec stands for."""
    names = getattr(loss, "tensor_keys", None)
    if isinstance(key, str):
        return joined(getattr(names, key, None) or key)
    if isinstance(key, list):
        return [resolve(loss, each) for each in key]
    return join("next", resolve(loss, key[1])) if len(key) == 2 and key[0] == "next" else key


def joined(key: Any) -> Any:
    """A key, or a list of keys, in the one form that TensorDict gives each."""
    if isinstance(key, list):
        return [join(x) for x in key]
    return join(key) if isinstance(key, tuple) and key else key


def _wrong(name: str, found: Any, wanted: str) -> ShapeError:
    shown = type(found).__name__ if callable(found) else repr(found)
    return ShapeError(f"LossSpec.{name} holds {shown}.", fix=f"Give {wanted}.", entry=f"LossSpec.{name}")


def _keys(name: str, given: Any) -> tuple[NestedKey, ...]:
    keys = [given] if isinstance(given, str) else given
    if not isinstance(keys, list | tuple) or not all(map(is_key, keys)):
        raise _wrong(name, given, 'a list of keys, such as ["weight", ("next", "reward")]')
    return tuple(map(join, keys))


def _networks(name: str, given: Any) -> tuple[tuple[str, NestedKey | None], ...]:
    given = list(given.items()) if isinstance(given, Mapping) else given
    items = [given] if isinstance(given, str) else given
    if isinstance(items, list | tuple):
        pairs = tuple(item if isinstance(item, tuple) else (item, None) for item in items)
        if all(len(x) == 2 and isinstance(x[0], str) and (x[1] is None or is_key(x[1])) for x in pairs):
            return pairs
    raise _wrong(name, given, 'names of attributes, such as ["critic"] or {"critic": "state_value"}')


def missing(setting: str, key: NestedKey, batch: TensorDictBase, fix: str) -> ShapeError:
    names = [label(name) for name in batch.keys(True, True)]
    near = get_close_matches(label(join(key)), names, cutoff=0.5) or names
    return ShapeError(
        f"{setting} names {key!r}, but the batch has no such entry.",
        fix=f"Nearest names: {', '.join(near)}. {fix}",
        entry=setting,
    )


_NO_ACTION = (
    "Name the stored action. If the loss reads none, leave `policy` and `q_networks` out of the spec."
)


def check_against_loss(spec: LossSpec, loss: LossModule) -> None:
    named = [] if spec.policy is None else [("policy", spec.policy)]
    named += [(field, name) for field in _NETWORKS for name, _ in getattr(spec, field)]
    for index, (field, name) in enumerate(named):
        network = getattr(loss, name, None)
        if name in [other for _, other in named[:index]]:
            found, fix = "another field names it too", "Name each network once."
        elif isinstance(getattr(type(loss), name, None), property):
            found, fix = "that is a property", "Name the attribute that holds the network."
        elif not isinstance(network, nn.Module):
            own = [key for key, x in vars(loss).items() if isinstance(x, nn.Module)]
            held = dict.fromkeys([*dict(loss.named_children()), *own])
            found, fix = f"{type(loss).__name__} has no such network", f"Name one of: {', '.join(held)}."
        elif field == "policy" and not hasattr(network, "get_dist"):
            found, fix = f"that {type(network).__name__} has no get_dist", "Put it in a ProbabilisticActor."
        elif field != "policy" and not hasattr(network, "out_keys"):
            found, fix = f"that {type(network).__name__} has no out_keys", "Put it in a TensorDictModule."
        else:
            continue
        raise ShapeError(f"LossSpec.{field} names {name!r}, but {found}.", fix=fix, entry=f"LossSpec.{field}")


def check_turn_key(key: NestedKey, loss: LossModule, takes_turn_key: bool) -> None:
    if not isinstance(key, str | tuple) or not join(key):
        raise ShapeError(
            f"turn_key is {key!r}.", fix='Give a key, such as ("agents", "on_turn").', entry="turn_key"
        )
    if not takes_turn_key:
        raise ShapeError(
            f"turn_key is for PPO, A2C, REINFORCE and V-trace, but this is a {type(loss).__name__}.",
            fix="Leave it out. A loss that learns values needs every row, since a defeat arrives in a "
            f"waiting player's: give its network {key!r} as an input. Only if the loss reads no reward, as "
            f"in cloning, set loss.loss_mask_key = {key!r}.",
            entry="turn_key",
        )


def check_against_batch(spec: LossSpec, loss: LossModule, batch: TensorDictBase) -> None:
    """An entry that is not found would not be aligned, and nothing else would say so."""
    # The loss's own value estimator may be about to write these.
    estimated = [resolve(loss, key) for key in ("advantage", "value_target")]
    actions = listed(spec.action) if spec.policy or spec.q_networks else []
    for field, keys in (("action", actions), ("scalars", spec.scalars), ("log_probs", spec.log_probs)):
        fix = _NO_ACTION if field == "action" else "Write a nested key as a tuple inside the list."
        for key in [key for given in keys for key in listed(resolve(loss, given))]:
            if batch.get(key, None) is None and join(key) not in estimated:
                raise missing(f"LossSpec.{field}", key, batch, fix)
