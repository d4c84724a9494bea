"""Makes the plan of a loss for a kind of batch, and keeps it until the loss or its networks change."""

from collections.abc import Hashable, Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import chain, repeat
from operator import is_
from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import is_non_tensor
from torch import Tensor, nn
from torch.compiler import is_compiling
from torchrl.objectives import LossModule

from ..._private import children, is_tracing, own_mask_keys, registries, submodules
from ..._tensors import has, join, listed, parts
from ..spec import LossSpec, check_against_batch, joined
from ..subclass import finds_order, has_users_code
from .kind import FLAGS, LossKind, modules, policy_name
from .layout import lay_out
from .networks import is_row_wise, memories, plain
from .plan import KeyTree, Plan

_MOST_PLANS = 64  # each batch with a jagged tensor is of a new kind
_OPTIONS = ("distribution_kwargs", "distribution_map", "name_map")  # each may hold the next


def plan_for(kind: LossKind, loss: LossModule, data: TensorDictBase) -> Plan:
    """The plan of the last batch that differed from `data` in no more than its size, or else a new one."""
    if is_compiling() or is_tracing():  # the compiler has guards of its own
        return make_plan(kind, loss, data)
    size, kept = data.batch_size, vars(loss).get("_shapes_plans")
    if kept is None or len(kept) > _MOST_PLANS:
        kept = vars(loss)["_shapes_plans"] = _Plans()
    try:
        plan, guard = kept.get(key := _structure(data, len(size)), (None, None))
    except (RuntimeError, TypeError):  # a ragged or symbolic shape
        return make_plan(kind, loss, data)
    if plan is None or not guard.holds(loss):
        plan = make_plan(kind, loss, data)
        is_deep = bool(plan.masks or plan.turn or has(data, "is_init"))
        guard = _Guard(loss, modules(kind, loss), is_deep)
    elif plan.batch == size:
        return plan
    kept[key] = (plan := plan._replace(batch=tuple(size))), guard
    return plan


class _Plans(dict[Hashable, Any]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy or a pickle of the loss plans anew


def _structure(data: TensorDictBase, ndim: int) -> tuple[Hashable, ...]:
    found: list[Hashable] = [ndim, data.batch_size[ndim:]]
    for key, value in data.items():
        if isinstance(value, Tensor):
            found += key, value.shape[ndim:], value.dtype
        else:
            found += key, None if is_non_tensor(value) else _structure(value, ndim)
    return tuple(found)


class _Guard:
    """The very objects that a plan was made from: the settings, children and hooks of the loss's modules.

    Numbers and tensors are read at each call, so a schedule or a counter changes no plan. What lies inside a
    TensorDict module matters only to padding and restarts, for which the guard `is_deep`.
    """

    def __init__(self, loss: LossModule, networks: list[Any], is_deep: bool) -> None:
        watched = object if is_deep else (TensorDictModuleBase, nn.ModuleList, nn.ModuleDict)
        found: list[Any] = [x for network in networks for x in submodules(network) if isinstance(x, watched)]
        # The loss holds this object, so its own attributes are looked up anew: a cycle would keep it alive.
        self.own = [name for name, x in vars(loss).items() if _is_setting(x)]
        self.methods = [*getattr(loss, "_shapes_steps", ())]
        self.masks = own_mask_keys(loss)
        holders = [vars(x) for x in found if isinstance(x, TensorDictModuleBase)]
        for name in _OPTIONS:
            holders += [x[name] for x in holders if isinstance(x.get(name), dict)]
        holders.append(getattr(getattr(loss, "tensor_keys", None), "__dict__", {}))
        pairs = [(x, name) for x in holders for name in x if name in _OPTIONS or _is_setting(x[name])]
        self.holders, self.names = [holder for holder, _ in pairs], [name for _, name in pairs]
        self.lists: list[Iterable[object]] = [x[name] for x, name in pairs if isinstance(x[name], list)]
        self.lists += [registries(x)[0].values() for x in (loss, *found)]
        self.sized = [*holders, *[each for x in found for each in (vars(x), *registries(x)[1:])]]
        self.seen: tuple[list[int], list[object]] | None = None
        self.holds(loss)

    def holds(self, loss: LossModule) -> bool:
        cls, own = type(loss), vars(loss)
        settings = chain(map(own.get, self.own), map(dict.get, self.holders, self.names), *self.lists)
        found = [cls, *map(getattr, repeat(cls), self.methods), *settings]
        sizes = [len(own), len(found), *map(len, self.sized)]
        self.seen = self.seen or (sizes, found)
        is_same = sizes == self.seen[0] and all(map(is_, found, self.seen[1]))
        return is_same and (self.masks is None or self.masks == own_mask_keys(loss))


def _is_setting(x: object) -> bool:
    if isinstance(x, list | tuple):
        return all(isinstance(key, str) or _is_setting(key) for key in x)
    return x is None or callable(x) or isinstance(x, bool | str | Enum | LossSpec)


def make_plan(kind: LossKind, loss: LossModule, data: TensorDictBase) -> Plan:
    cls, own, networks = type(loss), vars(loss), modules(kind, loss)
    if (spec := own.get("_shapes_spec")) is not None:
        check_against_batch(spec, loss, data)
    plan, named = lay_out(kind.reads(loss, data), data, kind.lone_agent), getattr(loss, "tensor_keys", None)
    steps, is_usual = getattr(cls, "_shapes_steps", {}), plan.heads and plan.heads[0].logits is not None
    masks = [head.mask for head in plan.heads if head.is_mask_known and head.mask and has(data, head.mask)]
    masks = [key for key in masks if isinstance(data.get(key), Tensor) and data.get(key).is_floating_point()]
    plan = plan._replace(
        keys={x.name: joined(getattr(named, x.name)) for x in (fields(named) if is_dataclass(named) else ())},
        networks=(plain(loss.actor_network), plain(loss.critic_network)) if kind.is_on_policy else (),
        memories=tuple(memories(*networks)) if has(data, "is_init") else (),
        finds_order=finds_order(loss),
        actor=tuple(children(getattr(loss, policy_name(kind, loss) or ""))[:-1]) if is_usual else None,
        float_masks=tuple(masks) if len(masks) == len(plan.heads) else (),
        overridden=tuple([name for name, x in steps.items() if name in own or getattr(cls, name) is not x]),
        finite_logits=kind.finite_logits,
        trials={},
    )
    if not plan.masks and plan.turn is None:
        return plan
    is_known = not (plan.overridden or has_users_code(cls))
    inputs = _inputs(kind, plan, networks) if is_known else None
    return plan._replace(is_row_wise=all([is_row_wise(network) for network in networks]), inputs=inputs)


def _inputs(kind: LossKind, plan: Plan, networks: list[Any]) -> KeyTree:
    """The entries that the networks may read, and that TorchRL's method or an estimator may."""
    keys: list[Any] = [key for network in networks for key in getattr(network, "in_keys", ())]
    if plan.actor is not None and kind.is_on_policy:  # the ops take the mask of an excluded row as it is
        keys = [key for key in keys if key != plan.heads[0].mask]
        keys += [key for network in (*plan.actor, *networks[1:]) for key in network.in_keys]
    keys += getattr(networks[0], "out_keys", ()) if kind.reads_outputs else ()
    if plan.needs_steps or not kind.is_on_policy:
        keys += [key for some in plan.keys.values() for key in listed(some)]
        keys = [*[key for key in keys if key], *FLAGS, "steps_to_next_obs"]
        keys += [join("next", key) for key in keys]
    return _tree([parts(join(key)) for key in keys])


def _tree(paths: list[tuple[NestedKey, ...]]) -> KeyTree:
    if () in paths:
        return None
    return {name: _tree([path[1:] for path in paths if path[0] == name]) for name, *_ in paths}
