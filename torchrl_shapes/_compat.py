"""What we rely on in other libraries: their private names, and the differences between TorchRL's versions.

docs/versions.md lists those differences.
"""

import importlib.metadata
import inspect
import re
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from math import inf, log1p
from typing import Any

import torch
import torchrl
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.compiler import is_compiling
from torch.distributions import Distribution
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torchrl.objectives import A2CLoss, ClipPPOLoss, LossModule, ReinforceLoss
from torchrl.objectives.value import VTrace

from .errors import ShapeError, ShapeWarning

# Whether `torch.jit.trace` runs, which makes sizes tensors. The public function is several times slower.
is_tracing = torch._C._is_tracing
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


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
    return torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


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


# The steps of TorchRL's actor-critic losses that a subclass may override, with what is relied on.
NORMALIZE_ADVANTAGE = "_maybe_normalize_advantage"  # (advantage, batch, update_norm=) -> advantage
STANDARDIZE = "_standardize_advantage"  # (advantage, batch) -> advantage
SCALE = "_scale_advantage"  # (advantage, batch, update=) -> advantage
LOG_WEIGHT = "_log_weight"  # -> log-ratio [*S, 1], distribution, KL estimate [*S, 1], log of a further weight
CURRENT_LOG_PROB = "_get_cur_log_prob"  # only `_log_weight` calls it
LOG_PROBS = "_log_probs"  # of A2C: (batch) -> log-prob [*S, 1], distribution
ENTROPY = "_get_entropy"  # -> [*S, 1], or a TensorDict of heads
ENTROPY_BONUS = "get_entropy_bonus"  # of A2C: (distribution) -> [*S, 1]
WEIGH_ENTROPY = "_weighted_loss_entropy"  # (entropy) -> the terms of its loss
CRITIC_INPUTS = "_critic_loss_inputs"  # (target, value, old value) -> the same, normalised
REDUCE = "_reduce_loss"  # (terms, tensordict=, mask=, weights=) -> the loss
ACTOR_CRITIC_STEPS = (
    *(NORMALIZE_ADVANTAGE, STANDARDIZE, SCALE, LOG_WEIGHT, CURRENT_LOG_PROB, LOG_PROBS),
    *(ENTROPY, ENTROPY_BONUS, WEIGH_ENTROPY, "loss_critic", CRITIC_INPUTS, REDUCE),
)

# The same for TorchRL's estimators.
VALUES = "_call_value_nets"  # (data=, params=, next_params=, single_call=, ...) -> value, next value, valid
NORMALIZE = "_normalize_advantage"  # of GAE: (advantage, valid, groups) -> advantage
SIGNALS = "_prepare_signals"  # of GAE: (reward, done, terminated, value) -> the first three
VALIDATE_RECURRENT = (
    "_validate_recurrent_inputs"  # of GAE: (batch, time_dim), checks `for_recurrent`'s entries
)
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
HAS_CRITIC = "_has_critic"  # whether PPO has a value loss
ENTROPY_COEFFS = "_entropy_coeff_map"  # PPO's coefficient for each head, or None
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


def is_users(code: object) -> bool:
    """Whether a function or class comes from none of the libraries whose conventions we know."""
    library = (getattr(code, "__module__", None) or "").partition(".")[0]
    return library not in ("torch", "tensordict", "torchrl", "torchrl_shapes")


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` does more than run the `forward` of its class."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in module.__dict__


def inner_env(wrapper: Any) -> Any:
    """The environment inside one of TorchRL's wrappers, which takes longer than a step to forward a name."""
    return wrapper._env


def batch_hooks(trainer: Any) -> list[Any]:
    """The hooks of a `Trainer` that a batch passes through on its way to the loss."""
    stages = trainer._batch_process_ops, trainer._pre_epoch_ops, trainer._process_optim_batch_ops
    return [hook for stage in stages for hook, _ in stage]


def uncompiled(module: object) -> object:
    """The module inside what `torch.compile` returned, or `module` itself."""
    return getattr(module, "_orig_mod", module)


def inner_loss(loss: object) -> Any:
    """`loss`, without any `torch.compile` and `DistributedDataParallel` around it."""
    loss = uncompiled(loss)
    return uncompiled(loss.module) if isinstance(loss, torch.nn.parallel.DistributedDataParallel) else loss


_NAME = str(torchrl.__version__ or importlib.metadata.version("torchrl"))
# Nightly builds are numbered by date, and so count as the latest.
VERSION = tuple(map(int, re.findall(r"\d+", _NAME)[:3]))

# The shifted pass of an estimator keeps the batch's rows, and says which steps got a value.
HAS_SHIFTED_BUDGET = VERSION >= (0, 13)
# Losses leave out the rows that a mask excludes, and PPO refuses an advantage that would broadcast.
HAS_LOSS_MASKS = VERSION >= (0, 14)
# PPO has `delay_actor` and `max_importance_ratio`.
HAS_DELAYED_ACTOR = VERSION >= (0, 14)

SHIFTED_VALID = "shifted_valid"
LOSS_MASK_KEYS = [("collector", "mask")] + [SHIFTED_VALID] * HAS_SHIFTED_BUDGET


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


_UNCHANGED = nullcontext()


def with_params(params: TensorDictBase | None, network: torch.nn.Module) -> AbstractContextManager[object]:
    """A context in which `network` has `params`. Swapping them costs more than a small network does."""
    if params is None or _holds(network, getattr(params, "_param_td", params)):
        return _UNCHANGED
    return params.to_module(network, **({"preserve_module_state": False} if VERSION >= (0, 13) else {}))


def _holds(network: torch.nn.Module, params: TensorDictBase) -> bool:
    """Whether each tensor of `params` is the very one that `network` has in its place."""
    pairs: list[tuple[torch.nn.Module | None, TensorDictBase]] = [(network, params)]
    for module, own in pairs:
        if module is None or type(own) is not TensorDict:
            return False
        for name, value in own._tensordict.items():
            if not isinstance(value, Tensor):
                pairs.append((module._modules.get(name), value))
            elif module._parameters.get(name) is not value and module._buffers.get(name) is not value:
                return False
    return True


def direct_modules(module: torch.nn.Module) -> list[torch.nn.Module]:
    """`module.children()`, which takes several times as long."""
    return [child for child in module._modules.values() if child is not None]


def own_buffers(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    """`module.named_buffers(recurse=False)`, which takes several times as long."""
    return [(name, buffer) for name, buffer in module._buffers.items() if buffer is not None]


def submodules(network: object) -> list[torch.nn.Module]:
    """The same as `network.modules()` in another order, and several times as fast. A function has none."""
    found = [network] if isinstance(network, torch.nn.Module) else []
    seen = {id(module) for module in found}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


_TRACES_ATTRIBUTES = torch.__version__ >= "2.13"


def attributes(loss: torch.nn.Module) -> dict[str, object]:
    """`vars(loss)`. An older `torch.compile` cannot list it, and gets the networks that TorchRL put there."""
    if _TRACES_ATTRIBUTES or not is_compiling():
        return vars(loss)
    names = [name.removesuffix("_params") for name, _ in loss.named_children()]
    return {name: getattr(loss, name) for name in names if hasattr(loss, name)}


def written_forward(cls: type[LossModule]) -> Callable[..., object]:
    """The `forward` of `cls`, without the wrapper that TorchRL adds for each subclass."""
    method = cls.forward
    while getattr(method, "__code__", None) is LossModule.forward.__code__:
        method = method.__wrapped__
    return method


def drop_repeated_wrappers(cls: type[LossModule]) -> None:
    """Each of those wrappers sets the same modes, and takes its time."""
    written = written_forward(cls)
    while cls.forward is not written and cls.forward.__wrapped__ is not written:
        cls.forward = cls.forward.__wrapped__


def clip_bounds(loss: LossModule) -> tuple[Any, Any]:
    """The bounds of ClipPPO's log-ratio. An epsilon over 1 has no lower one, where TorchRL has NaN."""
    low, high = getattr(loss, CLIP_BOUNDS)
    return low.masked_fill(low.isnan(), -inf) if isinstance(low, Tensor) else low, high


def constant_clip_bounds(loss: LossModule) -> tuple[float, float] | None:
    """`clip_bounds`, or None unless they are two constant numbers."""
    epsilon = loss._buffers.get("clip_epsilon")
    is_usual = epsilon is not None and type(loss)._clip_bounds is ClipPPOLoss._clip_bounds
    if is_usual and _is_number(epsilon) and (size := epsilon.item()) < 1:
        return log1p(-size), log1p(size)  # TorchRL's property takes three ops
    low, high = clip_bounds(loss)
    return (float(low), float(high)) if _is_number(low) and _is_number(high) else None


def _is_number(x: Tensor | float) -> bool:
    return not isinstance(x, Tensor) or (x.numel() == 1 and x.is_cpu and not x.requires_grad)


def estimator_params(loss: LossModule) -> TensorDictBase | None:
    """The critic's parameters for the loss's own estimator. PPO and A2C each have a property for them."""
    for name in ("_cached_critic_network_params_detached", "_cached_detach_critic_network_params"):
        if hasattr(type(loss), name):
            return getattr(loss, name)
    return loss.critic_network_params.detach() if loss.functional else None


def children(sequence: TensorDictSequential) -> list[TensorDictModuleBase]:
    """The modules of `sequence`, which its public attributes take much longer to list."""
    held = sequence._modules.get("module")
    return [*(sequence.module if held is None else held._modules.values())]


def loss_mask_key(loss: torch.nn.Module) -> NestedKey | None:
    return getattr(loss, "loss_mask_key", "auto")


_MASK_KEYS = getattr(LossModule, "_loss_mask_keys", None)


def own_mask_keys(loss: torch.nn.Module) -> tuple[NestedKey, ...] | None:
    """The loss masks that a subclass names in TorchRL's method for that. None if it has no such method."""
    method = getattr(type(loss), "_loss_mask_keys", _MASK_KEYS)
    return None if method is None or method is _MASK_KEYS else tuple(method(loss))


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


def bessel(estimator: Any) -> int:
    """What GAE takes from the count to standardise. Two versions take nothing after a shifted pass."""
    is_shifted = estimator.shifted and estimator.value_network is not None
    return 0 if is_shifted and (0, 13) <= VERSION < (0, 15) else 1


def value_results(value: Tensor, next_value: Tensor) -> tuple[Tensor | None, ...]:
    """What an estimator expects of the method that evaluates its critic."""
    return (value, next_value, None) if HAS_SHIFTED_BUDGET else (value, next_value)


def composite_entropy(dist: Any, samples: int) -> Tensor:
    """For A2C. The versions that lack this function cannot wrap that loss."""
    return torchrl.modules.distributions.utils.composite_entropy(dist, samples)


def as_logged(out: dict[str, Tensor], loss: LossModule) -> dict[str, Tensor]:
    """ClipPPO's outputs. Older versions reduce the effective sample size, and log no ratios."""
    if VERSION >= (0, 13):
        return out
    share = out["ESS"].squeeze()
    out["ESS"] = share if loss.reduction == "none" else getattr(share, loss.reduction)()
    return {name: x for name, x in out.items() if VERSION >= (0, 12) or not name.endswith("_ratio")}


def sampled(dist: Distribution, count: int) -> tuple[Tensor, Tensor]:
    """Samples and their log-probs. Later versions score a squashed sample before it is rounded."""
    if VERSION >= (0, 14):
        return torchrl.modules.distributions.utils.sample_and_log_prob(dist, (count,))
    return (sample := dist.sample((count,))), dist.log_prob(sample)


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
