"""The private attributes and functions of PyTorch, TorchRL and Numba that the library depends on."""

from typing import Any

import torch
import torchrl._utils
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.compiler import is_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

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
