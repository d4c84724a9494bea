"""The differences between versions of TorchRL and PyTorch. docs/versions.md lists those that users see."""

import importlib.metadata
import inspect
import re
import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
import torchrl
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution
from torchrl.objectives import A2CLoss, LossModule, ReinforceLoss
from torchrl.objectives.llm import GRPOLoss
from torchrl.objectives.value import VTrace

from ._private import NORMALIZE, holds
from .errors import ShapeError, warn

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
# fresh action, V-trace's recursion differs from its definition, BCLoss has other keys, and GRPO does
# not say which positions it scores.
_WRAPPED_SINCE = {(0, 14): (A2CLoss, BCLoss, VTrace), (0, 14, 1): (GRPOLoss, ReinforceLoss)}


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
    return max((needed for needed, some in _WRAPPED_SINCE.items() if issubclass(cls, some)), default=())


def can_wrap(cls: type) -> bool:
    return _needed_to_wrap(cls) <= VERSION


def require_wrappable(cls: type) -> None:
    require(_needed_to_wrap(cls), f"Wrapping {cls.__name__}", "use PPO with GAE")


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
        found = f"TorchRL {_NAME} gives {cls.__name__} the argument {argument.name}, which wrap ignores."
        fix = "Leave it at its default, or upgrade torchrl_shapes."
        if not hasattr(module, argument.name):  # so whether it was given cannot be seen
            warn(f"{found} {fix}")
        elif (value := getattr(module, argument.name)) is not argument.default and (
            isinstance(value, Tensor) or value != argument.default
        ):
            raise ShapeError(found, fix=fix, entry=argument.name)


_UNCHANGED = nullcontext()


def with_params(params: TensorDictBase | None, network: torch.nn.Module) -> AbstractContextManager[object]:
    """A context in which `network` has `params`. Swapping them costs more than a small network does."""
    if params is None or holds(network, params):
        return _UNCHANGED
    return params.to_module(network, **({"preserve_module_state": False} if VERSION >= (0, 13) else {}))


_TRACES_ATTRIBUTES = torch.__version__ >= "2.13"


def attributes(loss: torch.nn.Module) -> dict[str, object]:
    """`vars(loss)`. An older `torch.compile` cannot list it, and gets the networks that TorchRL put there."""
    if _TRACES_ATTRIBUTES or not is_compiling():
        return vars(loss)
    names = [name.removesuffix("_params") for name, _ in loss.named_children()]
    return {name: getattr(loss, name) for name in names if hasattr(loss, name)}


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
