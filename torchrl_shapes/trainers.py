"""Wraps what one of TorchRL's trainers holds, and checks the first batch that its loss gets."""

import inspect
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from tensordict import NestedKey, TensorDictBase
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrl.envs import EnvBase
from torchrl.objectives.value import ValueEstimatorBase, VTrace
from torchrl.trainers import Trainer

from ._private import batch_hooks, inner_loss, uncompiled
from .diagnostics import check
from .errors import ShapeWarning
from .objectives import ESTIMATORS, LossSpec, wrap_module

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_SECOND_CRITIC = (
    "The trainer's {} has a critic that neither its loss nor its optimizer holds, so the advantages come "
    "from a network that never trains. Give it loss_module.critic_network. With Hydra, which builds a new "
    "network for each use of a config, leave out the trainer's gae and set its gamma and lmbda."
)
_SECOND_ACTOR = (
    "\n\nThe collector has an actor of its own, which gets the loss's weights only after the first batch. "
    "Build the actor once, and give it to both."
)
_NOT_AVERAGED = (
    "The trainer's loss has a process_group, but a trainer does not average gradients, so each process may "
    "train a model of its own. Set trainer.loss_module = DistributedDataParallel(trainer.loss_module)."
)


def wrap_trainer(
    trainer: Trainer,
    spec: LossSpec | None,
    turn_key: NestedKey | None,
    group: "ProcessGroup | None",
    find_order: bool | None,
) -> None:
    loss = wrap_module(inner_loss(trainer.loss_module), spec, turn_key, group, find_order)
    for estimator in dict.fromkeys(_estimators(trainer)):
        wrap_module(estimator, None, turn_key if isinstance(estimator, VTrace) else None, group, find_order)
        own = _trainable(estimator.value_network)
        if own and own.isdisjoint(_trained(trainer, loss)):
            warnings.warn(_SECOND_CRITIC.format(type(estimator).__name__), ShapeWarning, stacklevel=3)
    # A learner in another process takes no hooks.
    if getattr(trainer, "learner_backend", "local") == "local" and "_shapes_check" not in vars(trainer):
        vars(trainer)["_shapes_check"] = first = _FirstBatchCheck(trainer)
        trainer.register_op("pre_optim_steps", first.register)
    if group is not None and "_shapes_check" in vars(trainer):
        vars(trainer)["_shapes_check"].has_group = True


class _FirstBatchCheck:
    """It is no module of the trainer, so checkpoints stay as they are."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.is_registered, self.is_done = trainer, False, False
        self.has_group = False

    def register(self) -> None:
        """Once training runs, so that this comes after every hook that shapes the batch."""
        if not self.is_registered:
            self.is_registered = True
            self.trainer.register_op("process_optim_batch", self.check_batch)

    def check_batch(self, batch: TensorDictBase) -> TensorDictBase:
        if self.is_done or batch is None:
            return batch
        self.is_done = True
        loss, collector = inner_loss(self.trainer.loss_module), self.trainer.collector
        if self.has_group and not isinstance(uncompiled(self.trainer.loss_module), DistributedDataParallel):
            warnings.warn(_NOT_AVERAGED, ShapeWarning, stacklevel=2)
        env = vars(collector).get("env")
        report = check(batch, loss, env if isinstance(env, EnvBase) else None)
        if not report.ok:
            playing = _trainable(getattr(collector, "policy", None))
            is_apart = playing and playing.isdisjoint(_trained(self.trainer, loss))
            cause = _SECOND_ACTOR if is_apart and any(x.kind == "log-prob" for x in report.findings) else ""
            warnings.warn(f"The trainer's first batch fails {report}{cause}", ShapeWarning, stacklevel=2)
        return batch


def _estimators(trainer: Trainer) -> Iterator[ValueEstimatorBase]:
    """Those in the trainer's hooks, its collector's `postproc` and its replay buffer's transform."""
    hooks = [inspect.unwrap(hook) for hook in batch_hooks(trainer)]
    holders = [vars(hook).get("value_estimator", hook) for hook in hooks if hasattr(hook, "__dict__")]
    holders.append(getattr(trainer.collector, "postproc", None))
    holders.append(getattr(getattr(trainer, "replay_buffer", None), "transform", None))
    for holder in map(inspect.unwrap, holders):
        if isinstance(holder, nn.Module):
            yield from (module for module in holder.modules() if isinstance(module, ESTIMATORS))


def _trainable(network: object) -> set[torch.Tensor]:
    return {x for x in network.parameters() if x.requires_grad} if isinstance(network, nn.Module) else set()


def _trained(trainer: Trainer, loss: nn.Module) -> set[torch.Tensor]:
    groups = getattr(trainer.optimizer, "param_groups", ())
    return _trainable(loss).union(*(group["params"] for group in groups))
