"""Checks a user's `LossSpec` against the loss and the batch. Each error names the field."""

from typing import Any

from tensordict import NestedKey, TensorDictBase
from torch import nn

from ..._tensors import join
from ...errors import ShapeError
from ..spec import LossSpec, networks_of, resolve
from .adapter import missing
from .adapters import adapter_of

_NO_ACTION = (
    "Name the stored action. If the loss reads none, leave `policy` and `q_networks` out of the spec."
)


def check_against_loss(spec: LossSpec, loss: Any) -> None:
    named = [] if spec.policy is None else [("policy", spec.policy)]
    named += [
        (field, name)
        for field in ("value_networks", "q_networks")
        for name, _ in networks_of(getattr(spec, field))
    ]
    for index, (field, name) in enumerate(named):
        network = getattr(loss, name, None)
        if name in [other for _, other in named[:index]]:
            found, fix = "another field names it too", "Name each network once."
        elif isinstance(getattr(type(loss), name, None), property):
            found, fix = "that is a property", "Name the attribute that holds the network."
        elif not isinstance(network, nn.Module):
            held = dict.fromkeys(
                [
                    *dict(loss.named_children()),
                    *(k for k, x in vars(loss).items() if isinstance(x, nn.Module)),
                ]
            )
            found, fix = f"{type(loss).__name__} has no such network", f"Name one of: {', '.join(held)}."
        elif field == "policy" and not hasattr(network, "get_dist"):
            found, fix = f"that {type(network).__name__} has no get_dist", "Put it in a ProbabilisticActor."
        elif field != "policy" and not hasattr(network, "out_keys"):
            found, fix = f"that {type(network).__name__} has no out_keys", "Put it in a TensorDictModule."
        else:
            continue
        raise ShapeError(f"LossSpec.{field} names {name!r}, but {found}.", fix=fix, entry=f"LossSpec.{field}")


def check_turn_key(key: NestedKey, loss: Any) -> None:
    if not isinstance(key, str | tuple) or not join(key):
        raise ShapeError(
            f"turn_key is {key!r}.", fix='Give a key, such as ("agents", "on_turn").', entry="turn_key"
        )
    if not getattr(adapter_of(type(loss)), "takes_turn_key", False):
        raise ShapeError(
            f"turn_key is for PPO, A2C and REINFORCE, but this is a {type(loss).__name__}.",
            fix=f"To leave the other rows out of every term, set loss.loss_mask_key = {key!r}.",
            entry="turn_key",
        )


def check_against_batch(spec: LossSpec, loss: Any, batch: TensorDictBase) -> None:
    """An entry that is not found would not be aligned, and nothing else would say so."""
    # The loss's own value estimator may be about to write these.
    estimated = [resolve(loss, key) for key in ("advantage", "value_target")]
    actions = (
        (spec.action if isinstance(spec.action, list) else [spec.action])
        if spec.policy or spec.q_networks
        else []
    )
    for field, keys in (("action", actions), ("scalars", spec.scalars), ("log_probs", spec.log_probs)):
        for given in keys:
            resolved = resolve(loss, given)
            for key in resolved if isinstance(resolved, list) else [resolved]:
                if batch.get(key, None) is None and join(key) not in estimated:
                    fix = (
                        _NO_ACTION if field == "action" else "Write a nested key as a tuple inside the list."
                    )
                    raise missing(f"LossSpec.{field}", key, batch, fix)
