"""The private names of PyTorch, TensorDict, TorchRL and Numba that we rely on, and what each must mean."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.compiler import is_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torchrl.objectives import ClipPPOLoss, LossModule

# Whether `torch.jit.trace` runs, which makes sizes tensors. The public function is several times slower.
is_tracing = torch._C._is_tracing
# Whether `vmap`, `torch.func.grad` or a sibling is running.
in_transform = torch._C._are_functorch_transforms_active
_fake_mode = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)
_in_pre_dispatch = partial(torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch)


def version(tensor: Tensor) -> int:
    """A count that grows with each in-place write. It is 0 for an inference tensor, and when compiling."""
    return 0 if is_compiling() or tensor.is_inference() else tensor._version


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
    if torch._C._len_torch_dispatch_stack() and (get_proxy_mode() or _fake_mode() is not None):
        return False
    return not is_tracing() and not _in_pre_dispatch()


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read these through `data_ptr()`: nothing traces, transforms or fakes them."""
    if torch._C._are_functorch_transforms_active() or is_tracing() or _in_pre_dispatch():
        return False
    for x in tensors:
        if x is not None and (torch._C._dispatch_isTensorSubclassLike(x) or x._is_zerotensor() or x.is_neg()):
            return False
    return torch.autograd.forward_ad._current_level < 0  # spelt out, as each kernel's call comes here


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

# GRPO's `_log_weight` returns the scored positions last. It has three more steps, which take its means.
TOKEN_STEPS = ("_compute_policy_objective", "_kl_to_ref", "_aggregate_loss_value")

# The same for TorchRL's estimators.
VALUES = "_call_value_nets"  # (data=, params=, next_params=, single_call=, ...) -> value, next value, valid
NORMALIZE = "_normalize_advantage"  # of GAE: (advantage, valid, groups) -> advantage
SIGNALS = "_prepare_signals"  # of GAE: (reward, done, terminated, value) -> the first three
VALIDATE_RECURRENT = "_validate_recurrent_inputs"  # of GAE: (batch, time_dim), for `for_recurrent`
NEXT_VALUE = "_next_value"  # of the TD estimators: (batch, target params, kwargs=) -> next value

# The other methods that TorchRL's estimators call, and ours do not.
ESTIMATOR_HELPERS = """
    _apply_valid_boundaries _broadcast_optional _broadcast_to_agents _call_value_net_shifted _expand_to_match
    _fill_missing_next_inputs _get_time_dim _group_ids _mask_invalid_output _mask_shifted_output
    _prepare_shifted_tensordict _read_optional_mask _resolve_value_chunk_dim _sanitize_next_obs_nan
    _shifted_last_valid _split_value_net_input _valid_mask _zero_invalid_values
""".split()  # noqa: SIM905

# Attributes of TorchRL's losses and estimators.
ESTIMATOR = "_value_estimator"  # behind the property, or None until its first use
TENSOR_KEYS = "_tensor_keys"  # what `tensor_keys` returns
CLIP_BOUNDS = "_clip_bounds"  # the bounds of the log-ratio
HAS_CRITIC = "_has_critic"  # whether PPO has a value loss
ENTROPY_COEFFS = "_entropy_coeff_map"  # PPO's coefficient for each head, or None
SAC_ENSEMBLE = "_vmap_qnetworkN0"  # (batch, params) -> the Q-networks' outputs, [networks, *batch]
IQL_ENSEMBLE = "_vmap_qvalue_networkN0"  # the same

# The method of `PettingZooWrapper` that is the last to see the masks as the environment gave them.
PETTINGZOO_MASKS = "_update_action_mask"  # (batch, observations, infos) -> observations, infos
ENV_STEP = "_step"  # of an environment: (batch) -> what goes under "next"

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


def holds(network: torch.nn.Module, params: TensorDictBase) -> bool:
    """Whether each tensor of `params` is the very one that `network` has in its place."""
    pairs: list[tuple[Any, TensorDictBase]] = [(network, getattr(params, "_param_td", params))]
    for module, own in pairs:
        if module is None or type(own) is not TensorDict:
            return False
        for name, value in own._tensordict.items():
            if not isinstance(value, Tensor):
                pairs.append((module._modules.get(name), value))
            elif module._parameters.get(name) is not value and module._buffers.get(name) is not value:
                return False
    return True


def registries(module: torch.nn.Module) -> tuple[dict[Any, Any], ...]:
    """The very dicts in which `module` keeps its children, and then its hooks."""
    return module._modules, module._forward_hooks, module._forward_pre_hooks


def hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """The very dicts of the hooks of `module`: two for `forward`, and two for the backward pass."""
    return *registries(module)[1:], module._backward_hooks, module._backward_pre_hooks


def after_backward(function: Callable[[], None]) -> None:
    """From a hook of the backward pass: call `function` once that has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The hooks that now pack and unpack what autograd saves. An inner pair replaces them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def direct_modules(module: torch.nn.Module) -> list[torch.nn.Module]:
    """`module.children()`, which takes several times as long."""
    return [child for child in module._modules.values() if child is not None]


def own_buffers(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    """`module.named_buffers(recurse=False)`, which takes several times as long."""
    return [(name, buffer) for name, buffer in module._buffers.items() if buffer is not None]


def submodules(network: object) -> list[torch.nn.Module]:
    """The same as `network.modules()` in another order, and several times as fast. A function has none."""
    found = [network] if isinstance(network, torch.nn.Module) else []
    seen = set(map(id, found))
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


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


def clip_epsilons(loss: LossModule) -> tuple[Tensor, Tensor]:
    """How far ClipPPO's ratio may fall below 1, and rise above it. Its own property takes three ops."""
    if type(loss)._clip_bounds is not ClipPPOLoss._clip_bounds:
        low, high = (torch.as_tensor(x).expm1() for x in loss._clip_bounds)
        return (-low).nan_to_num(1), high
    if getattr(loss, "_asymmetric_clip", False):
        return loss.clip_epsilon_low, loss.clip_epsilon_high
    return (epsilon := loss.clip_epsilon), epsilon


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


_MASK_KEYS = getattr(LossModule, "_loss_mask_keys", None)


def own_mask_keys(loss: torch.nn.Module) -> tuple[NestedKey, ...] | None:
    """The loss masks that a subclass names in TorchRL's method for that. None if it has no such method."""
    method = getattr(type(loss), "_loss_mask_keys", _MASK_KEYS)
    return None if method is None or method is _MASK_KEYS else tuple(method(loss))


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
