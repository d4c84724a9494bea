"""Reads from a network's structure which actions it takes, without running it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torchrl.modules
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)
from torch import distributions, nn

from ..._compat import has_hooks
from ..._tensors import join, parts, suffixed
from ...distributions import MaskedMultiCategorical
from ..batch.plan import Head

_ONE_HOT = (
    torchrl.modules.MaskedOneHotCategorical,
    torchrl.modules.OneHotCategorical,
    distributions.OneHotCategorical,
)
_JOINT = (
    MaskedMultiCategorical,
    torchrl.modules.TanhNormal,
    distributions.Independent,
    distributions.MultivariateNormal,
)
_STOCK_FORWARD = (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward)


def kind_of(cls: Any) -> str:
    cls = cls.func if isinstance(cls, partial) else cls
    if not isinstance(cls, type):
        return "other"
    if issubclass(cls, _ONE_HOT):
        return "one-hot"
    if issubclass(cls, distributions.Categorical):
        return "index"
    return "joint" if issubclass(cls, _JOINT) else "other"


def unwrapped(cls: Any, kwargs: Mapping[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
    """The class behind `functools.partial`, and every keyword argument that it will get."""
    kwargs = dict(kwargs or {})
    while isinstance(cls, partial) and not cls.args:
        cls, kwargs = cls.func, cls.keywords | kwargs
    return cls, kwargs


def constructor(module: ProbabilisticTensorDictModule) -> tuple[Any, dict[str, Any]]:
    return unwrapped(module.distribution_class, module.distribution_kwargs)


def is_composite(module: ProbabilisticTensorDictModule) -> bool:
    """Whether `module` takes its heads from a `distribution_map`."""
    cls, kwargs = constructor(module)
    return "distribution_map" in kwargs and isinstance(cls, type) and issubclass(cls, CompositeDistribution)


def steps(network: Any) -> list[Any]:
    """The modules that `network` runs in turn, opened just far enough to show those that pick an action."""
    if not isinstance(network, TensorDictSequential):
        return [network]
    found: list[nn.Module] = []
    for module in _children(network):
        # A policy's `get_dist` runs no hooks of the sequences that it opens; a Q-network's call does.
        can_open = isinstance(module, ProbabilisticTensorDictSequential) or not has_hooks(module)
        inner = steps(module) if can_open and type(module).forward in _STOCK_FORWARD else []
        found += inner if any([picks_action(step) for step in inner]) else [module]  # noqa: C419
    return found


def _children(network: Any) -> list[Any]:
    modules = network.module
    return [*(modules.values() if isinstance(modules, nn.ModuleDict) else modules)]


def is_stock(actor: Any) -> bool:
    """Whether `actor.get_dist` does nothing but run its `steps`."""
    if not isinstance(actor, ProbabilisticTensorDictSequential):
        return isinstance(actor, ProbabilisticTensorDictModule)
    for name in ("get_dist", "get_dist_params", "build_dist_from_params"):
        if getattr(type(actor), name) is not getattr(ProbabilisticTensorDictSequential, name):
            return False
    for child in _children(actor):
        if isinstance(child, ProbabilisticTensorDictSequential) and (
            type(child).forward not in _STOCK_FORWARD or not is_stock(child)
        ):
            return False
    return True


def run_step(module: Any, data: TensorDictBase) -> TensorDictBase:
    """Call `module`. One that does not work in place returns no batch dims, which are put back."""
    out = module(data)
    if out is not data and out.ndim < data.ndim:
        out.batch_size = data.batch_size
    return out


def picks_action(module: nn.Module) -> bool:
    return isinstance(module, (ProbabilisticTensorDictModule, torchrl.modules.QValueModule))


def components(
    module: ProbabilisticTensorDictModule,
) -> list[tuple[NestedKey, NestedKey, Any, Mapping[str, Any]]]:
    """For each head of a composite module: its action's key, its parameters' key, class and arguments."""
    kwargs = constructor(module)[1]
    names = {join(name): join(key) for name, key in (kwargs.get("name_map") or {}).items()}
    extra = {join(name): value for name, value in (kwargs.get("extra_kwargs") or {}).items()}
    return [
        (names.get(join(name), join(name)), join(name), *unwrapped(cls, extra.get(join(name))))
        for name, cls in kwargs["distribution_map"].items()
    ]


def policy_heads(actor: nn.Module, action: Any, log_prob: Any) -> tuple[tuple[Head, ...], bool]:
    """The heads that `actor.get_dist` covers, and whether it gives a composite distribution.

    `action` and `log_prob` are the loss's keys, each one key or a list of them.
    """
    modules = [step for step in steps(actor) if isinstance(step, ProbabilisticTensorDictModule)]
    actions = action if isinstance(action, list) else [action]
    if not modules:
        if len(actions) == 1:
            return (
                Head(join(actions[0]), log_prob[0] if isinstance(log_prob, list) else log_prob, "other"),
            ), False
        return tuple([Head(join(key), suffixed(join(key), "_log_prob"), "other") for key in actions]), True
    several = len(actions) > 1 or getattr(actor, "return_composite", False)
    composite = several or is_composite(modules[-1]) or _hides_heads(modules[-1], actions)
    heads = []
    for module in modules if several else modules[-1:]:
        if is_composite(module):
            for key, params, cls, _ in components(module):
                mask = join(module.in_keys[0], params, "mask")
                heads.append(Head(key, suffixed(key, "_log_prob"), kind_of(cls), mask))
            continue
        if composite and len(module.dist_sample_keys) > 1:
            heads += [
                Head(join(key), suffixed(join(key), "_log_prob"), "other") for key in module.dist_sample_keys
            ]
            continue
        key = join(module.dist_sample_keys[0] if composite else actions[0])
        stored = suffixed(key, "_log_prob") if composite else log_prob
        mask = dict(zip(module.dist_keys, module.in_keys, strict=True)).get("mask")
        stored, kwargs = stored[0] if isinstance(stored, list) else stored, constructor(module)[1]
        event_ndim = kwargs.get("event_dims") or kwargs.get("event_dim") or 1
        heads.append(Head(key, stored, kind_of(module.distribution_class), mask, event_ndim))
    return tuple(heads), composite


def _hides_heads(module: ProbabilisticTensorDictModule, actions: list[NestedKey]) -> bool:
    """Whether a function builds a composite: it samples several entries, or one inside the loss's action."""
    sample, action = parts(join(module.dist_sample_keys[0])), parts(join(actions[0]))
    return len(module.dist_sample_keys) > 1 or (len(sample) > len(action) and sample[: len(action)] == action)


def q_head(network: nn.Module, action: NestedKey, action_space: Any) -> Head:
    """The action of a loss that has Q-values and no policy. With nothing to say otherwise, it is an index."""
    picks = [step for step in steps(network) if isinstance(step, torchrl.modules.QValueModule)]
    if not isinstance(action_space, str):
        action_space = picks[-1].action_space if picks else "categorical"
    kind = {"categorical": "index", "one_hot": "one-hot", "one-hot": "one-hot"}.get(action_space, "joint")
    return Head(join(action), None, kind, picks[-1].action_mask_key if picks else None)
