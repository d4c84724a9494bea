"""Wraps what one of TorchRL's trainers holds, and checks the first batch that its loss gets."""

import inspect
from collections.abc import Iterator

import torch
import torch.distributed as dist
from tensordict import NestedKey, TensorDictBase
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrl.envs import EnvBase
from torchrl.objectives.value import ValueEstimatorBase, VTrace
from torchrl.trainers import Trainer

from ._private import after_backward, batch_hooks, inner_loss, uncompiled
from .diagnostics import check
from .errors import warn
from .objectives import ESTIMATORS, LossSpec, wrap_module

_SECOND_CRITIC = (
    "The trainer's {} has a critic that neither its loss nor its optimizer holds, so the advantages come "
    "from a network that never trains. Give it loss_module.critic_network. With Hydra, which builds a new "
    "network for each use of a config, leave out the trainer's gae and set its gamma and lmbda."
)
_SECOND_ACTOR = (
    "\n\nThe collector has an actor of its own, which gets the loss's weights only after the first batch. "
    "Build the actor once, and give it to both."
)


def wrap_trainer(
    trainer: Trainer,
    spec: LossSpec | None,
    turn_key: NestedKey | None,
    group: "dist.ProcessGroup | None",
    find_order: bool | None,
) -> None:
    loss = wrap_module(inner_loss(trainer.loss_module), spec, turn_key, group, find_order)
    for estimator in dict.fromkeys(_estimators(trainer)):
        wrap_module(estimator, None, turn_key if isinstance(estimator, VTrace) else None, group, find_order)
        own = _trainable(estimator.value_network)
        if own and own.isdisjoint(_trained(trainer, loss)):
            warn(_SECOND_CRITIC.format(type(estimator).__name__), stacklevel=3)
    # A learner in another process takes no hooks.
    if getattr(trainer, "learner_backend", "local") == "local" and "_shapes_check" not in vars(trainer):
        vars(trainer)["_shapes_check"] = first = _FirstBatchCheck(trainer)
        trainer.register_op("pre_optim_steps", first.register)
    if group is not None and "_shapes_check" in vars(trainer) and "_shapes_average" not in vars(trainer):
        vars(trainer)["_shapes_average"] = _GradientAverage(trainer, group)


class _GradientAverage:
    """Keeps the processes' models equal. `DistributedDataParallel` would take the place of the loss, in which
    TorchRL's hooks, weight updates and checkpoints look things up.
    """

    def __init__(self, trainer: Trainer, group: "dist.ProcessGroup") -> None:
        self.trainer, self.group, self.is_stepping, self.is_queued = trainer, group, False, False
        loss = inner_loss(trainer.loss_module)
        self.parameters = list(_trained(trainer, loss))
        for tensor in dict.fromkeys([*self.parameters, *loss.parameters(), *loss.buffers()]):
            dist.broadcast(tensor.detach(), group=group, group_src=0)
        for parameter in self.parameters:
            parameter.register_post_accumulate_grad_hook(self.queue)
        trainer.register_op("process_optim_batch", self.begin)
        trainer.register_op("post_optim", self.end)

    def begin(self, batch: TensorDictBase) -> TensorDictBase:
        self.is_stepping = not isinstance(uncompiled(self.trainer.loss_module), DistributedDataParallel)
        return batch

    def end(self) -> None:
        self.is_stepping = False

    def queue(self, _: torch.Tensor) -> None:
        if self.is_stepping and not self.is_queued:
            self.is_queued = True
            after_backward(self.average)

    def average(self) -> None:
        """In one collective, before the trainer clips. A parameter that no process used keeps no gradient."""
        self.is_queued = False
        own = [torch.zeros_like(x) if x.grad is None else x.grad for x in self.parameters]
        is_used = own[0].new_tensor([x.grad is not None for x in self.parameters])
        dist.all_reduce(total := torch.cat([*[x.flatten() for x in own], is_used]), group=self.group)
        *means, is_used = (total / self.group.size()).split([*[x.numel() for x in own], len(own)])
        for parameter, grad, mean, share in zip(self.parameters, own, means, is_used.tolist(), strict=True):
            parameter.grad = grad.copy_(mean.view(grad.shape)) if share else None


class _FirstBatchCheck:
    """It is no module of the trainer, so checkpoints stay as they are."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.is_registered, self.is_done = trainer, False, False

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
        env = vars(collector).get("env")
        try:
            report = check(batch, loss, env if isinstance(env, EnvBase) else None)
        except Exception as error:  # it must not stop a training that works without it
            warn(f"The trainer's first batch was not checked: {error!r}")
            return batch
        if not report.ok:
            playing = _trainable(getattr(collector, "policy", None))
            is_apart = playing and playing.isdisjoint(_trained(self.trainer, loss))
            cause = _SECOND_ACTOR if is_apart and any(x.kind == "log-prob" for x in report.findings) else ""
            warn(f"The trainer's first batch fails {report}{cause}")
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


def _trained(trainer: Trainer, loss: nn.Module) -> dict[torch.Tensor, None]:
    """In the same order in every process."""
    others = [x for group in getattr(trainer.optimizer, "param_groups", ()) for x in group["params"]]
    return dict.fromkeys(x for x in (*loss.parameters(), *others) if x.requires_grad)
