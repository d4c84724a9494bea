"""What we rely on in other libraries: their private names, and the differences between TorchRL's versions.

docs/versions.md lists those differences.
"""

import importlib.metadata
import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torchrl
import torchrl._utils
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.compiler import is_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torchrl.objectives import A2CLoss, LossModule, ReinforceLoss
from torchrl.objectives.value import VTrace

from .errors import ShapeError, ShapeWarning

# Standardises an advantage, but for the given dims.
standardize = torchrl._utils._standardize

# Whether `torch.jit.trace` runs, which makes sizes tensors. The public function is several times slower.
is_tracing = torch._C._is_tracing


def in_transform() -> bool:
    """Whether `vmap`, `torch.func.grad` or a sibling is running."""
    return torch._C._are_functorch_transforms_active()


def version(tensor: Tensor) -> int:
    """A count that grows with each in-place write. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def is_parameter(tensor: Tensor) -> bool:
    """Whether `tensor` is an `nn.Parameter` or a view of one."""
    if type(tensor) is Tensor and tensor._base is None:  # `isinstance` is slow for this class
        return False
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return torch.autograd.forward_ad._current_level >= 0


def given_probs(dist: torch.distributions.Categorical) -> Tensor | None:
    """The probabilities that `dist` was built from, or None if it was built from logits."""
    return dist._param if dist._param is vars(dist).get("probs") else None


def has_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the values of `tensor`: they exist, and no trace would freeze them."""
    if is_compiling() or in_transform() or type(tensor) is FakeTensor:
        return False
    if torch._C._len_torch_dispatch_stack() and (get_proxy_mode() or _in_fake_mode()):
        return False
    return not is_tracing() and not _in_pre_dispatch()


def _in_pre_dispatch() -> bool:
    return torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0


def _in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read these through `data_ptr()`: nothing traces, transforms or fakes them."""
    if in_transform() or is_tracing() or _in_pre_dispatch():
        return False
    for x in tensors:
        if x is not None and (torch._C._dispatch_isTensorSubclassLike(x) or x._is_zerotensor() or x.is_neg()):
            return False
    return not in_forward_mode()


# Methods of TorchRL's losses and estimators that wrapping intercepts, with what is relied on.
LOG_WEIGHT = "_log_weight"  # -> log-ratio [*S, 1], distribution, KL estimate [*S, 1], log of a further weight
ENTROPY = "_get_entropy"  # -> [*S, 1], or a TensorDict of heads
CRITIC_INPUTS = "_critic_loss_inputs"  # (target, value, old value) -> the same, normalised
STANDARDIZE = "_standardize_advantage"  # (advantage, batch) -> advantage
SCALE = "_scale_advantage"  # (advantage, batch, update=) -> advantage
VALUES = "_call_value_nets"  # (data=, params=, next_params=, single_call=, ...) -> value, next value, valid
REDUCE = "_reduce_loss"  # (terms, tensordict=, mask=, weights=) -> the loss
NORMALIZE = "_normalize_advantage"  # of GAE: (advantage, valid, groups) -> advantage
SIGNALS = "_prepare_signals"  # of GAE: (reward, done, terminated, value) -> the first three
NEXT_VALUE = "_next_value"  # of the TD estimators: (batch, target params, kwargs=) -> next value

# The other methods that TorchRL's estimators call, and ours do not.
ESTIMATOR_HELPERS = """
    _apply_valid_boundaries _broadcast_optional _broadcast_to_agents _call_value_net_shifted _expand_to_match
    _fill_missing_next_inputs _get_time_dim _group_ids _mask_invalid_output _mask_shifted_output
    _prepare_shifted_tensordict _read_optional_mask _resolve_value_chunk_dim _sanitize_next_obs_nan
    _shifted_last_valid _split_value_net_input _valid_mask _zero_invalid_values
""".split()  # noqa: SIM905

# The constructor arguments of the losses and estimators whose `forward` we replace.
ARGUMENTS = """
    actor actor_network advantage_key advantage_norm agent_dim auto_reset_env average_adv average_gae
    average_rewards beta c_thresh clip_epsilon clip_value critic critic_coeff critic_network deactivate_vmap
    decrement delay_actor delay_value device differentiable dtarg entropy_bonus entropy_coeff functional gamma
    group_key increment lmbda log_explained_variance loss_critic_type max_importance_ratio normalize_advantage
    normalize_advantage_exclude_dims num_chunk num_chunks reduction rho_thresh samples_mc_entropy
    samples_mc_kl separate_losses shifted shifted_budget skip_existing time_dim value_chunk_dim
    value_chunk_size value_key value_network value_norm value_target_key vectorized
""".split()  # noqa: SIM905

# Attributes of TorchRL's losses and estimators.
TENSOR_KEYS = "_tensor_keys"  # what `tensor_keys` returns
CLIP_BOUNDS = "_clip_bounds"  # the bounds of the log-ratio
DETACHED_CRITIC = "_cached_critic_network_params_detached"  # the parameters that PPO gives its estimator
SAC_ENSEMBLE = "_vmap_qnetworkN0"  # (batch, params) -> the Q-networks' outputs, [networks, *batch]
IQL_ENSEMBLE = "_vmap_qvalue_networkN0"  # the same

# The method of `PettingZooWrapper` that is the last to see the masks as the environment gave them.
PETTINGZOO_MASKS = "_update_action_mask"  # (batch, observations, infos) -> observations, infos

# The hooks of a `Transform`, which TorchRL documents for subclasses.
TRANSFORM_HOOKS = ("_inv_call", "_reset", "_reset_env_preprocess", "_step")

# Where a function that Numba compiles keeps its cache.
NUMBA_CACHE = "_cache"

# What `MaskedCategorical` sets or overrides, since the members that it inherits read them.
CATEGORICAL_STATE = ("_mask", "_num_events", "_padding_side", "_padding_value", "_param", "_sparse_mask")


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` does more than run its `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def inner_env(wrapper: Any) -> Any:
    """The environment inside one of TorchRL's wrappers, which takes longer than a step to forward a name."""
    return wrapper._env


def uncompiled(module: object) -> object:
    """The module inside what `torch.compile` returned, or `module` itself."""
    return getattr(module, "_orig_mod", module)


_NAME = str(torchrl.__version__ or importlib.metadata.version("torchrl"))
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
    CRITIC_INPUTS: (0, 13),
    REDUCE: (0, 13),
    STANDARDIZE: (0, 13),
    SCALE: (0, 14),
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


_REPLACED = tuple(f"torchrl.objectives.{name}" for name in ("a2c", "multiagent", "ppo", "reinforce", "value"))


@cache
def unknown_arguments(cls: type) -> tuple[inspect.Parameter, ...]:
    """The arguments that TorchRL's constructors of `cls` take, and that our `forward` knows nothing of."""
    theirs = [base for base in cls.__mro__ if base.__module__.startswith(_REPLACED)]
    named = [x for base in theirs for x in list(inspect.signature(base.__init__).parameters.values())[1:]]  # type: ignore[misc]
    named = [x for x in named if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    return tuple({x.name: x for x in named if x.name not in ARGUMENTS}.values())


def refuse_unknown_arguments(module: torch.nn.Module) -> None:
    """A later TorchRL may add a setting that only its own `forward` would follow."""
    cls: type = type(module)
    for argument in () if is_compiling() else unknown_arguments(cls):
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
    return getattr(estimator, VALUES)(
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
    return getattr(estimator, NORMALIZE)(advantage, valid, **options)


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
    if _ADDED[STANDARDIZE] <= VERSION:
        return getattr(loss._plain_class, STANDARDIZE)(loss, advantage, data)
    return standardize(advantage, loss.normalize_advantage_exclude_dims)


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
            params = getattr(twin, DETACHED_CRITIC)
            twin.value_estimator(data, params=params, target_params=twin.target_critic_network_params)
        data[key] = standardize(data[key]) if data[key].numel() > 1 else data[key]
    settings = {
        "reduction": "none",
        "normalize_advantage": False,
        REDUCE: lambda terms, *_, **__: terms,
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
