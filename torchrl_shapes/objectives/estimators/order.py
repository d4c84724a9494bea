"""Finds the order of a batch's steps, as far as one estimator needs it."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.objectives.value import GAE, TD0Estimator, TDLambdaEstimator, VTrace

from ... import time
from ..._tensors import PADDING, any_agent, has, join
from ...errors import ShapeError
from ...time import DONE, Fragments
from ...values import may_check
from ..batch import networks
from .critic import Estimator, needs_order


def has_memory(estimator: Estimator) -> bool:
    is_in_actor = isinstance(estimator, VTrace) and bool(networks.memories(estimator.actor_network))
    return is_in_actor or needs_order(estimator.value_network)


def looks_ahead(estimator: Estimator) -> bool:
    """Whether a result depends on later steps. If not, the steps may come in any order."""
    if isinstance(estimator, GAE | TDLambdaEstimator):
        return bool((trace := estimator.gamma * estimator.lmbda).any()) or trace.requires_grad
    return not isinstance(estimator, TD0Estimator)


def as_stored(
    batch: TensorDictBase, time_dim: int | None, done_key: NestedKey, with_starts: bool
) -> Fragments:
    """From the flags and the mask alone."""
    size, mask, starts = tuple(batch.batch_size), batch.get(PADDING, None), None
    axis = time.time_axis(batch, size, time_dim)[0]
    if with_starts:
        starts = (~any_agent(~batch.get(done_key).bool(), size)).roll(1, axis)
        starts.narrow(axis, 0, 1).fill_(True)
        starts = starts | any_agent(batch["is_init"].bool(), size) if has(batch, "is_init") else starts
    valid = None if mask is None else any_agent(mask.bool(), size)
    return Fragments(axis, valid, starts=starts, is_on_device=True)


@torch.compiler.disable
def found(
    estimator: Estimator,
    batch: TensorDictBase,
    time_dim: int | None,
    done_key: NestedKey,
    shifted: bool,
    finds_repeats: bool,
) -> Fragments:
    """By the rule in docs/sequences.md. To read `lmbda` on a GPU is a sync, so only a refusal asks for it."""
    size, network, done = tuple(batch.batch_size), estimator.value_network, batch.get(done_key)
    with_starts = has_memory(estimator)
    shifted = shifted and network is not None

    def find(is_ahead: bool) -> Fragments:
        is_needed = is_ahead or shifted or with_starts
        if not is_needed and (not finds_repeats or has(batch, PADDING) or has(batch, time.TRAJ_IDS)):
            return as_stored(batch, time_dim, done_key, False)
        keys = [] if network is None else network.in_keys
        if with_starts:  # a stored state may be stale
            keys = [key for key in keys if key not in networks.state_keys(networks.memories(network))]
        # The estimator's own flag may mark a lost life, or never be set. It then decides for itself whether
        # returns run on past an episode's end.
        has_own_flag = done_key[-1] != "done" and isinstance(batch.get(DONE, None), Tensor)
        steps = time.read_steps(batch, size, done_key=DONE if has_own_flag else done_key, observed=keys)
        if not may_check(done) and time_dim in (None, -1, len(size) - 1) and time.are_sequences(batch):
            fragments = time.of_sequences(steps)
        else:
            steps, axis = steps.on_host(), time.time_axis(batch, size, time_dim)[0]
            steps = time.without_repeats(steps, axis) if finds_repeats else steps
            lacks_next = shifted and any(key in batch and join("next", key) not in batch for key in keys)
            fragments = Fragments(axis, steps.valid)
            if is_needed:
                needs: time.Needs = "returns" if is_ahead else "runs" if lacks_next else "steps"
                fragments = time.find_fragments(batch, steps, time_dim, needs=needs, with_starts=with_starts)
        if done_key != DONE and not has_own_flag:  # the team's flag ends each agent's return
            ends = fragments.arrange(steps.done)
            fragments = fragments._replace(cuts=ends if fragments.cuts is None else ends | fragments.cuts)
        return fragments if done.is_cpu else fragments.to(done.device)

    if not isinstance(estimator, GAE | TDLambdaEstimator) or estimator.lmbda.is_cpu:
        return find(looks_ahead(estimator))
    try:
        return find(True)
    except ShapeError:
        if looks_ahead(estimator):
            raise
    return find(False)
