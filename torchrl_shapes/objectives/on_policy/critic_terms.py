"""Runs the critic of an on-policy loss, and gives the value loss with its metrics."""

from torch import Tensor
from torchrl.objectives import A2CLoss, LossModule, PPOLoss

from ... import kernels
from ..._private import CRITIC_INPUTS, HAS_CRITIC
from ..._tensors import label, regular
from ..._versions import with_params
from ...kernels.loss_reference import Tables
from ..batch.align import Batch, meet, run_network
from ..batch.layout import comes_once
from ..subclass import shallow_copy
from . import normalisers
from .call import CRITIC_ROWS, TEAM_ROWS, apart, handed_over, in_group, once, reduced, rows_of, stored


def outputs(loss: LossModule, batch: Batch, name: str) -> dict[str, Tensor]:
    if batch.plan.overridden:  # any of them may have edited the batch
        terms, *metrics = loss._shapes_run_step(batch, "loss_critic", handed_over(batch))
        is_by_team = _which(batch) == TEAM_ROWS or terms.ndim <= len(batch.plan.batch + batch.plan.agents)
        which = TEAM_ROWS if is_by_team and batch.plan.agents else CRITIC_ROWS
        total = reduced(loss, batch, once(batch, terms) if which == TEAM_ROWS else terms, which)
    else:
        total, *metrics = value_loss(loss, batch, loss.reduction)
        total = total if batch.group is None else in_group(loss, batch, total, _which(batch))
    out = {name: total}
    for key, metric in zip(("value_clip_fraction", "explained_variance"), metrics, strict=False):
        if metric is not None:
            out[key] = metric
    return out


def value_loss(loss: LossModule, batch: Batch, reduction: str) -> Tables:
    """The value loss, the share of clipped values, and the explained variance."""
    plan, key, is_ppo = batch.plan, batch.plan.keys["value"], isinstance(loss, PPOLoss)
    target, clip = stored(batch, "value_target", "Run a value estimator, which writes it."), loss.clip_value
    if clip is not None and key not in batch.entries and clip:  # callers know this error by TorchRL's words
        loss._shapes_base.loss_critic(loss, batch.data)
    old = None if clip is None else batch.entries.get(key)
    if is_ppo and loss.separate_losses:
        batch.data, target, old = batch.data.detach(), target.detach(), None if old is None else old.detach()
    network = plan.networks[-1]
    with with_params(loss.critic_network_params if loss.functional else None, network):
        out = run_network(batch, network, batch.data if is_ppo else apart(network, batch.data))
    value = regular(out, key)
    if value is None or (value is batch.entries.get(key) and key not in getattr(network, "out_keys", [key])):
        raise KeyError(f"The critic wrote no {label(key)}. Name its output with set_keys(value=...).")
    value, rows = meet(batch, key, value, plan.batch, plan.agents, (1,)), batch.critic_rows
    if reduction == "none":  # a user's method may go on to read it
        batch.data.set(key, value)
    if plan.team_wide and _which(batch) == TEAM_ROWS:
        rows, target, value = rows_of(batch, TEAM_ROWS), once(batch, target), once(batch, value)
        old = None if old is None else once(batch, old)
    if CRITIC_INPUTS in loss._shapes_steps:
        if (rows is not None or batch.group is not None) and getattr(loss, "value_norm", None) is not None:
            normalisers.update(loss.value_norm, target, rows, batch.group)
            loss = shallow_copy(loss, value_norm=shallow_copy(loss.value_norm, update=lambda _: None))
        target, value, old = getattr(loss, CRITIC_INPUTS)(target, value, old)
    has_coeff = getattr(loss, HAS_CRITIC) if is_ppo else isinstance(loss, A2CLoss)
    settings = None if old is None else clip, loss.critic_coeff if has_coeff else None
    options = loss.loss_critic_type, reduction, is_ppo and loss.log_explained_variance
    return kernels.value_loss((rows, value, target, None if clip is None else old), settings, *options)


def _which(batch: Batch) -> int:
    """A central critic's error from a team's target counts once for each step."""
    plan, value = batch.plan, batch.met.get(batch.plan.keys["value"])
    is_central = value is not None and comes_once(value.stored, plan.agents)
    return TEAM_ROWS if is_central and plan.keys["value_target"] in plan.team_wide else CRITIC_ROWS
