"""Every difference between the versions of TorchRL that the library supports. docs/versions.md lists them."""

import importlib
import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
import torchrl
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.objectives import A2CLoss, LossModule, ReinforceLoss
from torchrl.objectives.value import VTrace

from . import _upstream
from .errors import ShapeError, ShapeWarning

_NAME = str(torchrl.__version__ or version("torchrl"))
# Nightly builds are numbered by date, and so count as the latest.
VERSION = tuple(map(int, re.findall(r"\d+", _NAME)[:3]))

# The shifted pass of an estimator keeps the batch's rows, and says which steps got a value.
HAS_SHIFTED_BUDGET = VERSION >= (0, 13)
# Losses leave out the rows that a mask excludes, and PPO refuses an advantage that would broadcast.
HAS_LOSS_MASKS = VERSION >= (0, 14)

# Keeps a collector from adding transforms to its environment, and from warning that it may.
COLLECTOR_OPTIONS = {"auto_register_policy_transforms": False} if VERSION >= (0, 13) else {}
LOSS_MASK_KEYS = [("collector", "mask")] + ["shifted_valid"] * HAS_SHIFTED_BUDGET

# The methods that wrapping intercepts, where TorchRL has them, by the version that added them.
_ADDED = {
    _upstream.CRITIC_INPUTS: (0, 13),
    _upstream.REDUCE: (0, 13),
    _upstream.STANDARDIZE: (0, 13),
    _upstream.SCALE: (0, 14),
}


def _optional(module: str, name: str) -> Any:
    """A class of a later TorchRL, or else one of that name of which nothing is an instance."""
    with suppress(ImportError, AttributeError):
        return getattr(importlib.import_module(f"torchrl.{module}"), name)
    return type(name, (), {})


BCLoss = _optional("objectives", "BCLoss")
IPPOLoss = _optional("objectives.multiagent", "IPPOLoss")
MAPPOLoss = _optional("objectives.multiagent", "MAPPOLoss")
MultiAgentGAE = _optional("objectives.value", "MultiAgentGAE")
PercentileValueNorm = _optional("modules.value_norm", "PercentileValueNorm")
PopArtValueNorm = _optional("modules.value_norm", "PopArtValueNorm")
RunningValueNorm = _optional("modules.value_norm", "RunningValueNorm")
TransformerModule = _optional("modules", "TransformerModule")

# When each can first be wrapped. Before, A2C has no entropy for our distributions, REINFORCE scores a
# fresh action, V-trace's recursion differs from its definition, and BCLoss has other keys.
_WRAPPED_SINCE = {A2CLoss: (0, 14), BCLoss: (0, 14), ReinforceLoss: (0, 14, 1), VTrace: (0, 14)}


def exists(cls: type) -> bool:
    return cls.__module__ != __name__


def require(needed: tuple[int, ...], what: str, otherwise: str) -> None:
    """Raise on an older TorchRL than `needed`. `otherwise` is the way round."""
    if needed > VERSION:
        later = ".".join(map(str, needed))
        raise ShapeError(
            f"{what} needs TorchRL {later} or later, but {_NAME} is installed.",
            fix=f"Upgrade TorchRL, or {otherwise}.",
            entry="torchrl",
        )


def _needed_to_wrap(cls: type) -> tuple[int, ...]:
    return max((needed for base, needed in _WRAPPED_SINCE.items() if issubclass(cls, base)), default=())


def can_wrap(cls: type) -> bool:
    return _needed_to_wrap(cls) <= VERSION


def require_wrappable(cls: type) -> None:
    require(_needed_to_wrap(cls), f"Wrapping {cls.__name__}", "use PPO with GAE")


@cache
def unknown_arguments(cls: type) -> tuple[inspect.Parameter, ...]:
    """The arguments that TorchRL's constructors of `cls` take, and that our `forward` knows nothing of."""
    theirs = [base for base in cls.__mro__ if base.__module__.startswith("torchrl.objectives.")]
    named = [x for base in theirs for x in list(inspect.signature(base.__init__).parameters.values())[1:]]  # type: ignore[misc]
    named = [x for x in named if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    return tuple({x.name: x for x in named if x.name not in _upstream.ARGUMENTS}.values())


def refuse_unknown_arguments(module: Any) -> None:
    """A later TorchRL may add a setting that only its own `forward` would follow."""
    for argument in () if torch.compiler.is_compiling() else unknown_arguments(type(module)):
        found = (
            f"TorchRL {_NAME} gives {type(module).__name__} the argument {argument.name}, which wrap ignores."
        )
        fix = "Leave it at its default, or upgrade torchrl_shapes."
        if not hasattr(module, argument.name):  # so whether it was given cannot be seen
            warnings.warn(f"{found} {fix}", ShapeWarning, stacklevel=2)
        elif (value := getattr(module, argument.name)) is not argument.default and (
            isinstance(value, Tensor) or value != argument.default
        ):
            raise ShapeError(found, fix=fix, entry=argument.name)


def existing(hooks: Mapping[str, Any]) -> dict[str, Any]:
    """`hooks`, less those around a method that this version does not have yet."""
    return {name: hook for name, hook in hooks.items() if _ADDED.get(name, VERSION) <= VERSION}


def with_params(params: TensorDictBase, network: Any) -> Any:
    """A context in which `network` has `params`."""
    return params.to_module(network, **({"preserve_module_state": False} if VERSION >= (0, 13) else {}))


def contiguous(data: TensorDictBase) -> TensorDictBase:
    """`data.contiguous()`, which in older versions empties the entries that are not tensors."""
    dense = data.contiguous()
    for key in data.keys(True) if VERSION < (0, 14) else ():
        if is_non_tensor(entry := data.get(key)):
            dense.set(key, entry)
    return dense


def group_ids(estimator: Any, data: TensorDictBase) -> Tensor | None:
    key = estimator.group_key if VERSION >= (0, 14) else None
    return None if key is None else data[key]


def call_value_nets(
    estimator: Any, data: TensorDictBase, params: Any, target_params: Any
) -> tuple[Tensor, ...]:
    """Call the estimator's method that runs its critic, as TorchRL's `forward` does."""
    return getattr(estimator, _upstream.VALUES)(
        data=data,
        params=params,
        next_params=params if target_params is None else target_params,
        single_call=estimator.shifted,
        value_key=estimator.tensor_keys.value,
        detach_next=True,
        vmap_randomness=estimator.vmap_randomness,
    )


def normalized(estimator: Any, advantage: Tensor, valid: Tensor | None, data: TensorDictBase) -> Tensor:
    """Call GAE's method that standardises advantages, as TorchRL's `forward` does."""
    options = {"groups": group_ids(estimator, data)} if VERSION >= (0, 14) else {}
    return getattr(estimator, _upstream.NORMALIZE)(advantage, valid, **options)


def value_results(value: Tensor, next_value: Tensor) -> tuple[Tensor | None, ...]:
    """What an estimator expects of the method that evaluates its critic."""
    return (value, next_value, None) if HAS_SHIFTED_BUDGET else (value, next_value)


def composite_entropy(dist: Any, samples: int) -> Tensor:
    """For A2C. The versions that lack this function cannot wrap that loss."""
    return torchrl.modules.distributions.utils.composite_entropy(dist, samples)


def logged_ess(share: Tensor, reduction: str) -> Tensor:
    """The effective sample size as PPO logs it: for each agent, or in older versions reduced."""
    return share if VERSION >= (0, 13) else _reduced(share, None, reduction)


def refuse_in_plain_loss(found: str) -> None:
    """Raise if a repaired shape would reach an older loss, which broadcasts it with no check of its own."""
    if HAS_LOSS_MASKS:
        return
    frames = (frame for frame, _ in traceback.walk_stack(None))
    if any(isinstance(frame.f_locals.get("self"), LossModule) for frame in frames):
        raise ShapeError(
            f"{found} An unwrapped loss of TorchRL {_NAME} may broadcast them against other entries.",
            fix="Use torchrl_shapes.wrap(loss).",
        )


def standardized(loss: Any, advantage: Tensor, data: TensorDictBase) -> Tensor:
    """What plain PPO makes of `advantage`."""
    if _ADDED[_upstream.STANDARDIZE] <= VERSION:
        return getattr(loss._plain_class, _upstream.STANDARDIZE)(loss, advantage, data)
    return _upstream.standardize(advantage, loss.normalize_advantage_exclude_dims)


def forward_with_masks(
    twin: Any,
    forward: Callable[..., TensorDictBase],
    data: TensorDictBase,
    standardize: Callable[[Tensor], Tensor],
    rows: Callable[[str], Tensor | None],
) -> TensorDictBase:
    """The `forward` of PPO before `HAS_LOSS_MASKS`, over the rows that count.

    Args:
        twin: a second object over the loss's attributes, which may be changed.
        standardize: normalises an advantage.
        rows: for the name of a term, the rows `[*S]` that count, or None for all.
    """
    reduction, key = twin.reduction, twin.tensor_keys.advantage
    if twin.normalize_advantage and (key in data or twin.critic_network is not None):
        data = data.copy()
        if key not in data:
            params = getattr(twin, _upstream.DETACHED_CRITIC)
            twin.value_estimator(data, params=params, target_params=twin.target_critic_network_params)
        data[key] = standardize(data[key]) if data[key].numel() > 1 else data[key]
    settings = {
        "reduction": "none",
        "normalize_advantage": False,
        _upstream.REDUCE: lambda terms, *_, **__: terms,
    }
    vars(twin).update(settings)
    out = forward(twin, data)
    reduced = [name for name in out.keys() if name.startswith("loss_")]  # noqa: SIM118
    for name in reduced:
        out[name] = _reduced(out[name], rows(name), reduction)
    if "ESS" in out:
        out["ESS"] = logged_ess(out["ESS"], reduction)
    return out


def _reduced(terms: Tensor, rows: Tensor | None, reduction: str) -> Tensor:
    if rows is not None:
        rows = rows.reshape(rows.shape + (1,) * (terms.ndim - rows.ndim)).expand(terms.shape)
        terms = torch.where(rows, terms, 0)
    if reduction == "mean":
        return terms.mean() if rows is None else terms.sum() / rows.sum().clamp_min(1)
    return terms.sum() if reduction == "sum" else terms
