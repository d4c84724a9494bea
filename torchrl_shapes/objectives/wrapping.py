"""The wrapping of a loss or an estimator, and the making of a wrapped loss's class."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torchrl.objectives
from tensordict import NestedKey
from torch import nn
from torchrl.objectives import LossModule
from torchrl.objectives.multiagent import QMixerLoss
from torchrl.objectives.value import VTrace

from .._private import REDUCE, drop_repeated_wrappers, inner_loss
from .._versions import BCLoss, IPPOLoss, MAPPOLoss, exists, require, require_wrappable
from ..errors import warn
from . import processes, tokens
from .batch.kind import LossKind, required
from .estimators import forward as estimators
from .generic import q_learning
from .generic.cloning import Cloning
from .generic.context import LossContext
from .generic.distributional import DistributionalDQN
from .generic.qmix import QMix
from .generic.run import FORWARD, AlignedLoss, AlignedLossModule
from .on_policy import objectives
from .on_policy.forward import OnPolicy, with_our_methods
from .spec import LossSpec, check_against_loss, check_turn_key
from .subclass import Wrapped, around, beneath, builder, is_torchrls, shallow_copy, subclass, wrapped_class

_Module = TypeVar("_Module")
_KINDS: dict[type, LossKind] = {
    # These two normalise advantages along an agent axis, so there is one even for a single agent.
    IPPOLoss: OnPolicy(objectives.clip_ppo, lone_agent="if any entry has it"),
    MAPPOLoss: OnPolicy(objectives.clip_ppo, lone_agent="if any entry has it"),
    torchrl.objectives.A2CLoss: OnPolicy(objectives.a2c),
    torchrl.objectives.ClipPPOLoss: OnPolicy(objectives.clip_ppo),
    torchrl.objectives.KLPENPPOLoss: OnPolicy(objectives.kl_penalty, reads_outputs=True),
    torchrl.objectives.PPOLoss: OnPolicy(objectives.ppo),
    torchrl.objectives.ReinforceLoss: OnPolicy(objectives.reinforce),
    BCLoss: Cloning(),
    QMixerLoss: QMix(),
    torchrl.objectives.DiscreteCQLLoss: q_learning.CQL(),
    torchrl.objectives.DiscreteIQLLoss: q_learning.IQL(),
    torchrl.objectives.DiscreteSACLoss: q_learning.SAC(),
    torchrl.objectives.DistributionalDQNLoss: DistributionalDQN(),
    torchrl.objectives.DQNLoss: q_learning.DQN(),
}


def wrap_module(
    module: _Module,
    spec: LossSpec | None = None,
    turn_key: NestedKey | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
    find_order: bool | None = None,
) -> _Module:
    """`wrap`, for a loss or a value estimator. A new setting replaces an earlier one."""
    if not isinstance(spec, LossSpec | None):
        raise TypeError(f"spec must be a LossSpec, but is a {type(spec).__name__}.")
    if not isinstance(find_order, bool | None):
        raise TypeError(f"find_order must be True or False, but is {find_order!r}.")
    group = None if process_group is None else processes.Group(process_group)
    if isinstance(module, (*estimators.SUPPORTED, *tokens.SUPPORTED)):
        _refuse_settings(module, spec, turn_key)
        _ = module.tensor_keys  # built on first use, which PyTorch before 2.13 cannot compile
    elif isinstance(module, Wrapped) or kind_for(type(module)) or (spec and isinstance(module, nn.Module)):
        _check_settings(module, spec, turn_key, group)
    else:
        raise TypeError(_unknown(module))
    if not isinstance(module, Wrapped):
        module.__class__ = wrapped_class(cast(type, type(module)))
    if isinstance(module, AlignedLoss):
        vars(module).setdefault("_shapes_context", LossContext())
    settings = {"spec": spec, "turn_key": turn_key, "group": group, "find_order": find_order}
    vars(module).update({f"_shapes_{name}": x for name, x in settings.items() if x is not None})
    return module


def kind_for(cls: type) -> LossKind | None:
    """The kind of the nearest base class that has one."""
    return next((_KINDS[base] for base in cls.__mro__ if base in _KINDS), None)


def _refuse_settings(module: nn.Module, spec: LossSpec | None, turn_key: NestedKey | None) -> None:
    """For a value estimator, or a loss over tokens."""
    name = type(module).__name__
    if spec is None and turn_key is not None and isinstance(module, VTrace):
        check_turn_key(turn_key, module, True)
    elif spec is not None or turn_key is not None:
        raise TypeError(
            f"{name} takes no LossSpec and no turn_key. Leave them out."
            if isinstance(module, tokens.SUPPORTED)
            else f"{name} is a value estimator. None takes a LossSpec, and only VTrace takes a turn_key. "
            "Give them to the loss."
        )


def _check_settings(
    loss: LossModule, spec: LossSpec | None, turn_key: NestedKey | None, group: object
) -> None:
    name, kind = type(loss).__name__, kind_for(type(loss))
    if group is not None and kind is not None:
        require(kind.masks_since, f"process_group in {name}", "use PPO")
    require_wrappable(type(loss))
    if turn_key is not None:
        check_turn_key(turn_key, loss, kind is not None and kind.is_on_policy)
    if spec is not None:
        check_against_loss(spec, loss)
    if "forward" in vars(loss) and not isinstance(loss, Wrapped):
        found = f"This {name} has a `forward` of its own, which hides the wrapped one."
        warn(f"{found} Call wrap first, and replace `forward` afterwards.", stacklevel=3)


@builder.register(nn.Module)
def _wrapped_loss(cls: type[LossModule]) -> type:
    kind, base = kind_for(cls) or LossKind(), cls
    if has_our_forward := isinstance(kind, OnPolicy):
        base = with_our_methods(cls, next(x for x in cls.__mro__ if x in _KINDS))
    elif type(kind) is not LossKind and not is_torchrls(cls.forward):  # `super().forward` is its own call
        bases: list[LossModule] = [x for x in cls.__mro__ if issubclass(x, LossModule)]
        theirs = next(x for x in bases if is_torchrls(x.forward))
        base = beneath(cls, theirs, forward=around(theirs.forward, FORWARD))
    if hasattr(LossModule, REDUCE) and issubclass(cls, LossModule) and not has_our_forward:
        base = beneath(base, LossModule, **{REDUCE: processes.reduce_loss})
    mixin = AlignedLossModule if issubclass(cls, LossModule) else AlignedLoss
    attributes: dict[str, object] = {"_plain_class": cls, "_shapes_kind": kind}
    if isinstance(listed := getattr(cls, "in_keys", None), property) and (getter := listed.fget):
        attributes["in_keys"] = listed.getter(lambda loss: _in_keys(loss, getter))
    wrapped = subclass(base, (mixin,), kind.hooks, **attributes)
    if issubclass(cls, LossModule):
        drop_repeated_wrappers(wrapped)
    return wrapped


def _in_keys(loss: LossModule, listed: Callable[[LossModule], list[NestedKey]]) -> list[NestedKey]:
    """The wrapped loss's `in_keys`, from those that its own class has `listed`."""
    if isinstance(loss, torchrl.objectives.A2CLoss) and isinstance(actions := loss.tensor_keys.action, list):
        keys = listed(shallow_copy(loss, {"action": actions[0]})) + actions[1:]  # it cannot list several
    else:
        keys = listed(loss)
    absent = [key for key in dict.fromkeys(required(loss)) if key not in keys]
    return [*keys, *absent] if absent else keys


def _unknown(module: object) -> str:
    if inner_loss(module) is not module:
        return "Wrap the loss first, and then give it to torch.compile or DistributedDataParallel."
    if isinstance(module, partial):
        return (
            "wrap got a functools.partial. Build the loss first, and wrap the result. With Hydra's "
            "_partial_, build the trainer and call wrap(trainer)."
        )
    known = [
        ", ".join(sorted(cls.__name__ for cls in some if exists(cls)))
        for some in ([*_KINDS, *tokens.SUPPORTED], estimators.SUPPORTED)
    ]
    return (
        f"wrap cannot align a {type(module).__name__} on its own. Describe a loss, which must be an "
        "nn.Module, with a LossSpec that names its attributes and the entries that it reads:\n"
        '  wrap(loss, LossSpec(policy="actor", value_networks=["critic"], scalars=["advantage"]))\n'
        f"These and their subclasses need none.\n  Losses: {known[0]}\n  Value estimators: {known[1]}"
    )


class ClipPPOLoss(wrapped_class(torchrl.objectives.ClipPPOLoss)):  # type: ignore[misc]
    """TorchRL's `ClipPPOLoss`, already wrapped. It takes the same arguments, and a `loss_mask_key`.

    It takes a batch with the action and its log-prob `[*batch]`, and the advantage and value target
    `[*batch, 1]`. Size-1 axes after the batch dims do not matter.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import ProbabilisticActor
        >>> from torchrl_shapes import ClipPPOLoss, MaskedCategorical
        >>> net = TensorDictModule(torch.nn.Linear(3, 4), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(
        ...     net, ["logits", "mask"], distribution_class=MaskedCategorical, return_log_prob=True
        ... )
        >>> batch = TensorDict(observation=torch.ones(12, 3), mask=torch.ones(12, 1, 4), batch_size=[12])
        >>> with torch.no_grad():
        ...     batch = actor(batch).set("advantage", torch.ones(12, 1))
        >>> ClipPPOLoss(actor)(batch)["loss_objective"].detach()
        tensor(-1.)
    """

    def __init__(self, *args: Any, loss_mask_key: NestedKey | None = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loss_mask_key = loss_mask_key
