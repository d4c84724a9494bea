"""What the structure of a network shows without running it: its actions, its memory, and if it mixes rows."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torchrl.modules
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from tensordict import nn as tensordict_nn
from tensordict.nn import ProbabilisticTensorDictModule as Sampler
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModuleBase, TensorDictSequential
from tensordict.nn.distributions import CompositeDistribution
from torch import distributions, nn
from torchrl.modules import GRUModule, LSTMModule

from ..._private import children, direct_modules, has_hooks, is_users, submodules
from ..._tensors import join, listed, parts, suffixed
from ..._versions import TransformerModule
from ...distributions.categorical import MaskedCategorical
from ...distributions.composite import MaskedComposite
from ...distributions.multi import MaskedMultiCategorical
from ...distributions.part import ONE_HOT
from ...distributions.plackett_luce import MaskedPlackettLuce
from ...layers import MaskedLinear
from .plan import Head

_JOINT = (
    MaskedMultiCategorical,
    MaskedPlackettLuce,
    torchrl.modules.TanhNormal,
    distributions.Independent,
    distributions.MultivariateNormal,
)
_ACTORS = (
    torchrl.modules.ProbabilisticActor,
    ProbabilisticTensorDictSequential,
    torchrl.modules.SafeProbabilisticTensorDictSequential,
)
_SAMPLERS = (torchrl.modules.SafeProbabilisticModule, Sampler)
_MASKED = (MaskedCategorical, torchrl.modules.MaskedCategorical)
_TORCHRL_FORWARD = (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward)

_GETTING_DIST = ("get_dist", "get_dist_params", "build_dist_from_params")

_WITH_STATE = (LSTMModule, GRUModule)
MEMORIES = (*_WITH_STATE, TransformerModule)  # the last keeps its past in a cache, and not in the batch


def _classes(package: Any, names: str) -> frozenset[type]:
    return frozenset(getattr(package, name) for name in names.split())


BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = _classes(nn, "LayerNorm RMSNorm")
_LEAVES = (
    _classes(nn, "Identity Linear Embedding Dropout")
    | _NORMS
    | _classes(nn, "ELU GELU LeakyReLU Mish ReLU SELU SiLU Sigmoid Softplus Tanh")
    | {MaskedLinear, *_WITH_STATE}
)
_ROW_WISE = _LEAVES.union(
    _classes(nn, "Sequential ModuleList ModuleDict"),
    _classes(tensordict_nn, "TensorDictModule TensorDictSequential"),
    _classes(tensordict_nn, "NormalParamExtractor AddStateIndependentNormalScale"),
    _classes(tensordict_nn, "ProbabilisticTensorDictModule ProbabilisticTensorDictSequential"),
    _classes(torchrl.modules, "SafeModule SafeSequential"),
    _classes(torchrl.modules, "SafeProbabilisticModule SafeProbabilisticTensorDictSequential"),
    _classes(torchrl.modules, "MLP ProbabilisticActor QValueActor QValueModule ValueOperator"),
)


class Proxy:
    """The base of an object that stands in for the network `_plain`."""

    __slots__ = ()
    _plain: TensorDictModuleBase


def plain(network: TensorDictModuleBase) -> TensorDictModuleBase:
    return network._plain if isinstance(network, Proxy) else network


def kind_of(cls: Any) -> str:
    cls = cls.func if isinstance(cls, partial) else cls
    if not isinstance(cls, type):
        return "other"
    if issubclass(cls, ONE_HOT):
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


def constructor(module: Sampler) -> tuple[Any, dict[str, Any]]:
    return unwrapped(module.distribution_class, module.distribution_kwargs)


def is_composite(module: Sampler) -> bool:
    """Whether `module` takes its heads from a `distribution_map`."""
    cls, kwargs = constructor(module)
    is_known = isinstance(cls, type) and issubclass(cls, CompositeDistribution | MaskedComposite)
    return is_known and "distribution_map" in kwargs


def steps(network: TensorDictModuleBase) -> list[Any]:
    """The modules that `network` runs in turn, opened just far enough to show those that pick an action."""
    if not isinstance(network, TensorDictSequential):
        return [network]
    found: list[nn.Module] = []
    for module in children(network):
        # A policy's `get_dist` runs no hooks of the sequences that it opens; a Q-network's call does.
        can_open = isinstance(module, ProbabilisticTensorDictSequential) or not has_hooks(module)
        inner = steps(module) if can_open and type(module).forward in _TORCHRL_FORWARD else []
        found += inner if any([picks_action(step) for step in inner]) else [module]
    return found


def runs_only_steps(actor: TensorDictModuleBase) -> bool:
    """Whether `actor.get_dist` does nothing but run its `steps`."""
    if not isinstance(actor, ProbabilisticTensorDictSequential):
        return isinstance(actor, Sampler)
    for name in _GETTING_DIST:
        if getattr(type(actor), name) is not getattr(ProbabilisticTensorDictSequential, name):
            return False
    for child in children(actor):
        if isinstance(child, ProbabilisticTensorDictSequential) and (
            type(child).forward not in _TORCHRL_FORWARD or not runs_only_steps(child)
        ):
            return False
    return not _has_own_get_dist(actor)


def _has_own_get_dist(actor: TensorDictModuleBase) -> bool:
    own = vars(actor)
    return "get_dist" in own or "get_dist_params" in own or "build_dist_from_params" in own


def builds_as_usual(module: Sampler) -> bool:
    """Whether `module.get_dist` only calls its `distribution_class`."""
    return type(module).get_dist is Sampler.get_dist and "get_dist" not in vars(module)


def run_step(
    module: Callable[..., TensorDictBase | None], data: TensorDictBase, /, *args: object, **kwargs: object
) -> TensorDictBase:
    """Call `module`. One that works in place may return nothing, and one that does not, no batch dims."""
    out = module(data, *args, **kwargs)
    if out is data or out is None or not is_tensor_collection(out):
        return data
    if out.ndim < data.ndim:
        out.batch_size = data.batch_size
    return out


def picks_action(module: nn.Module) -> bool:
    return isinstance(module, (Sampler, torchrl.modules.QValueModule))


def components(module: Sampler) -> list[tuple[NestedKey, NestedKey, Any, Mapping[str, Any]]]:
    """For each head of a composite module: its action's key, its parameters' key, class and arguments."""
    kwargs = constructor(module)[1]
    names = {join(name): join(key) for name, key in (kwargs.get("name_map") or {}).items()}
    extra = {join(name): value for name, value in (kwargs.get("extra_kwargs") or {}).items()}
    return [
        (names.get(join(name), join(name)), join(name), *unwrapped(cls, extra.get(join(name))))
        for name, cls in kwargs["distribution_map"].items()
    ]


def policy_heads(actor: TensorDictModuleBase, action: Any, log_prob: Any) -> tuple[tuple[Head, ...], bool]:
    """The heads that `actor.get_dist` covers, and whether it gives a composite distribution.

    `action` and `log_prob` are the loss's keys, each one key or a list of them.
    """
    if (usual := _usual_head(actor, action, log_prob)) is not None:
        return (usual,), False
    modules = [step for step in steps(actor) if isinstance(step, Sampler)]
    actions, given = listed(action), [join(key) for key in log_prob] if isinstance(log_prob, list) else []
    named = dict(zip(map(join, actions), given, strict=True)) if len(given) == len(actions) else {}

    def stored_at(key: NestedKey) -> NestedKey:
        usual = suffixed(key, "_log_prob")
        return usual if usual in given else named.get(key, usual)

    if not modules:
        if len(actions) == 1:
            return (Head(join(actions[0]), listed(log_prob)[0], "other"),), False
        return tuple([Head(join(key), stored_at(join(key)), "other") for key in actions]), True
    several = len(actions) > 1 or getattr(actor, "return_composite", False)
    composite = several or is_composite(modules[-1]) or _hides_heads(modules[-1], actions)
    heads = []
    for module in modules if several else modules[-1:]:
        if is_composite(module):
            for key, params, cls, _ in components(module):
                mask, is_known = join(module.in_keys[0], params, "mask"), _has_known_arguments(cls)
                heads.append(Head(key, stored_at(key), kind_of(cls), mask, is_mask_known=is_known))
            continue
        if composite and len(module.dist_sample_keys) > 1:
            heads += [Head(join(key), stored_at(join(key)), "other") for key in module.dist_sample_keys]
            continue
        key = join(module.dist_sample_keys[0] if composite else actions[0])
        stored, (cls, kwargs) = stored_at(key) if composite else listed(log_prob)[0], constructor(module)
        mask = dict(zip(module.dist_keys, module.in_keys, strict=True)).get("mask")
        is_known = _has_known_arguments(cls) and builds_as_usual(module)
        event_ndim = kwargs.get("event_dims") or kwargs.get("event_dim") or 1
        heads.append(Head(key, stored, kind_of(cls), mask, event_ndim, is_mask_known=is_known))
    return tuple(heads), composite


def _has_known_arguments(cls: Any) -> bool:
    return isinstance(cls, type) and not is_users(cls.__init__)  # type: ignore[misc]


def _usual_head(actor: TensorDictModuleBase, action: object, log_prob: object) -> Head | None:
    """For networks that end in a masked categorical, which has no argument but its logits and mask."""
    if type(plain(actor)) not in _ACTORS or isinstance(action, list) or isinstance(log_prob, list):
        return None
    *networks, last = children(actor)
    if type(last) not in _SAMPLERS or last.distribution_class not in _MASKED:
        return None
    if "get_dist" in vars(last) or _has_own_get_dist(actor):
        return None
    if not last.distribution_kwargs.keys() <= {"neg_inf"}:  # no legal action's log-prob depends on that one
        return None
    keys = dict(zip(last.dist_keys, last.in_keys, strict=True))
    if keys.keys() != {"logits", "mask"} or actor.return_composite or actor.partial_tolerant:
        return None
    for network in networks:
        if isinstance(network, ProbabilisticTensorDictSequential) or any(map(picks_action, steps(network))):
            return None
    return Head(join(action), log_prob, "index", keys["mask"], logits=keys["logits"])


def _hides_heads(module: Sampler, actions: list[NestedKey]) -> bool:
    """Whether a function builds a composite: it samples several entries, or one inside the loss's action."""
    sample, action = parts(join(module.dist_sample_keys[0])), parts(join(actions[0]))
    return len(module.dist_sample_keys) > 1 or (len(sample) > len(action) and sample[: len(action)] == action)


def q_head(network: TensorDictModuleBase, action: NestedKey, action_space: Any) -> Head:
    """The action of a loss that has Q-values and no policy. With nothing to say otherwise, it is an index."""
    picks = [step for step in steps(network) if isinstance(step, torchrl.modules.QValueModule)]
    if not isinstance(action_space, str):
        action_space = picks[-1].action_space if picks else "categorical"
    kind = {"categorical": "index", "one_hot": "one-hot", "one-hot": "one-hot"}.get(action_space, "joint")
    return Head(join(action), None, kind, picks[-1].action_mask_key if picks else None)


def is_row_wise(network: TensorDictModuleBase) -> bool:
    """Whether each row's output depends on that row alone, or on the earlier steps of its own fragment."""
    left = [plain(network)]
    for module in left:
        kind = type(module)
        if kind not in _ROW_WISE or has_hooks(module) or (kind in _WITH_STATE and is_bidirectional(module)):
            return False
        if kind in _NORMS and len(module.normalized_shape) > 1:  # it may span time
            return False
        if kind not in _LEAVES:
            inner = direct_modules(module)
            if not inner and isinstance(module, tensordict_nn.TensorDictModule):  # it holds a plain function
                return False
            left += inner
    return True


def is_bidirectional(network: TensorDictModuleBase) -> bool:
    return any([isinstance(x, nn.RNNBase) and x.bidirectional for x in submodules(network)])


def is_random(network: TensorDictModuleBase) -> bool:
    """Whether a row-wise network gives the same row another output each time."""
    return any([x.training for x in submodules(network) if isinstance(x, nn.Dropout)])


def memories(*networks: Any) -> list[Any]:
    """The modules that read time along the last batch axis, and restart where `"is_init"` is set."""
    return [x for network in networks for x in submodules(network) if isinstance(x, MEMORIES)]


def stateless(memories: Sequence[TensorDictModuleBase]) -> list[Any]:
    """Those of `memories` that can start only at the first step of an episode."""
    return [module for module in memories if not isinstance(module, _WITH_STATE)]


def state_keys(memories: Sequence[TensorDictModuleBase]) -> dict[NestedKey, NestedKey]:
    """Where `memories` read each state, and where they write it after a step."""
    pairs = [zip(module.in_keys[1:-1], module.out_keys[1:], strict=True) for module in memories]
    return {key: after for own in pairs for key, after in own}
