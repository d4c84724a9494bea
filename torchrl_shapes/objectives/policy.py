"""Runs a policy's networks, and scores the stored actions under its distribution."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
)
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from .._private import children
from .._tensors import join, regular
from .._versions import sampled
from ..distributions.base import MaskedDistribution
from ..distributions.categorical import MaskedCategorical
from ..distributions.composite import MaskedComposite
from ..distributions.multi import MaskedMultiCategorical
from ..distributions.one_hot import MaskedOneHotCategorical
from ..errors import ShapeError
from ..kernels import Operands
from ..kernels.bits import as_table, private_copy
from .align import AlignedBatch
from .heads import Joint, adapt, build_many, build_one, compose
from .networks import (
    components,
    constructor,
    is_composite,
    runs_only_steps,
    steps,
)
from .subclass import shallow_copy

_FUSED = (MaskedCategorical, MaskedOneHotCategorical, MaskedMultiCategorical)
_TORCHRL_BUILD = (
    ProbabilisticTensorDictSequential.build_dist_from_params,
    ProbabilisticTensorDictModule.build_dist_from_params,
)
STORE_LOG_PROB = "Collect with return_log_prob=True, or name the entry with set_keys(sample_log_prob=...)."


def distribution(
    batch: AlignedBatch, actor: TensorDictModuleBase, data: TensorDictBase, *args: object, **kwargs: object
) -> Distribution:
    """What `actor.get_dist(data)` gives, but built from aligned parameters."""
    if runs_only_steps(actor) and not args and not kwargs:
        return _from_steps(batch, actor, data)
    other = actor
    if isinstance(actor, nn.Module) and hasattr(type(actor), "build_dist_from_params"):
        # An override that calls `super()` then gets its distribution from us.
        other = shallow_copy(actor, build_dist_from_params=partial(stored_distribution, batch, actor))
    dist = batch.run(actor, data, lambda inputs: other.get_dist(inputs, *args, **kwargs))
    if other is not actor:  # it may have kept a count
        vars(actor).update({name: x for name, x in vars(other).items() if name != "build_dist_from_params"})
    return adapt(batch, dist, tuple(data.batch_size))


def stored_distribution(
    batch: AlignedBatch, actor: TensorDictModuleBase, tensordict: TensorDictBase
) -> Distribution:
    """The same for `actor.build_dist_from_params(tensordict)`."""
    if getattr(getattr(actor, "build_dist_from_params", None), "__func__", None) in _TORCHRL_BUILD:
        return _from_steps(batch, actor, tensordict, run=False)
    return adapt(batch, actor.build_dist_from_params(tensordict), tuple(tensordict.batch_size))


def operands(
    batch: AlignedBatch, actor: TensorDictModuleBase, data: TensorDictBase
) -> tuple[tuple[Operands, Tensor] | None, Callable[[], Distribution]]:
    """Run `actor`. Returns the arguments of `kernels.score`, if any, and a function for the distribution.

    The usual actor needs no distribution, as long as its logits and mask need no aligning.
    """
    plan, head = batch.plan, batch.plan.heads[0]
    action = batch.entries.get(head.key)
    if head.logits is None or action is None or batch.filled_rows(plan.batch) is not None:
        dist = distribution(batch, actor, data)
    else:
        *networks, last = children(actor)
        for network in networks:
            data = batch.run(network, data)
        logits, mask = regular(data, head.logits), data.get(head.mask, None)
        build = partial(build_one, batch, last, data, head.key)
        is_paired = type(logits) is type(mask) is Tensor and logits.shape == mask.shape and logits.numel()
        if is_paired and mask.dtype == torch.bool and logits.shape[:-1] == action.shape:
            table = logits if logits.ndim == 2 else logits.reshape(-1, logits.shape[-1])
            given = Operands(table, as_table(private_copy(mask)), 1, (table.shape[1],))
            return (given, action.reshape(-1, 1)), build
        dist = build()
    if not isinstance(dist, MaskedDistribution) or type(dist) not in _FUSED or dist._indices is not None:
        return None, lambda: dist
    if action is None or action.requires_grad:  # the distribution's caller refuses it
        return None, lambda: dist
    return (dist._rows.operands(), dist._decode(action).reshape(-1, len(dist._rows.nvec))), lambda: dist


def log_prob(batch: AlignedBatch, dist: Distribution) -> Tensor:
    """The joint log-prob `[*S]` of the stored actions."""
    if isinstance(dist, MaskedComposite):
        return _total(batch, list(dist._log_probs(batch.entries).values()))
    return _total(batch, [part.log_prob(batch.entries[key]) for key, part in _heads(batch, dist).items()])


def stored_log_prob(batch: AlignedBatch, key: NestedKey | list[NestedKey]) -> Tensor | None:
    """The joint log-prob `[*S]` that is stored at `key`, or else for each head. None if there is none."""
    for keys in key if isinstance(key, list) else [key], [head.log_prob for head in batch.plan.heads]:
        found = [x for each in keys if each and (x := batch.entries.get(join(each))) is not None]
        if len(found) == len(keys):
            return _total(batch, found)
    return None


def missing_log_prob(batch: AlignedBatch, key: NestedKey | list[NestedKey]) -> str:
    """What `stored_log_prob` did not find. A log-prob is planned with its action, so that comes first."""
    for head in batch.plan.heads:
        batch.plan.action(head.key)
    absent = [each for each in (key if isinstance(key, list) else [key]) if join(each) not in batch.entries]
    return f"The batch has no {', '.join(map(repr, absent))}."


def log_ratio(batch: AlignedBatch, dist: Distribution, key: NestedKey | list[NestedKey]) -> Tensor:
    """`log_prob` less `stored_log_prob`."""
    if (stored := stored_log_prob(batch, key)) is None:
        raise ShapeError(missing_log_prob(batch, key), fix=STORE_LOG_PROB)
    return log_prob(batch, dist) - stored


def divergence(batch: AlignedBatch, first: Distribution, second: Distribution, samples: int) -> Tensor:
    """`KL(first, second)`, `[*S]`. For a composite, or where there is no formula, `samples` estimate it."""
    with suppress(NotImplementedError):
        return _total(batch, [distributions.kl_divergence(first, second)])
    terms, others = [], _heads(batch, second)
    for key, part in _heads(batch, first).items():
        sample, own = sampled(part, samples)
        terms.append((own - others[key].log_prob(sample)).mean(0))
    return _total(batch, terms)


def _heads(batch: AlignedBatch, dist: Distribution) -> Mapping[NestedKey, Distribution]:
    return dist.dists if isinstance(dist, Joint) else {batch.plan.heads[0].key: dist}


def _total(batch: AlignedBatch, terms: list[Tensor]) -> Tensor:
    """The sum over the heads, and over any axis that a head has after `S`."""
    rows = batch.plan.batch + batch.plan.agents
    first, *others = [x.reshape(*rows, -1).sum(-1) if x.ndim > len(rows) else x for x in terms]
    return sum(others, first)


def _from_steps(
    batch: AlignedBatch, actor: TensorDictModuleBase, data: TensorDictBase, run: bool = True
) -> Distribution:
    """Run `actor` on `data`, or with `run=False` read its stored outputs, and build its distribution.

    A head that depends on an earlier head sees the stored action, not a fresh sample.
    """
    found: dict[NestedKey, Distribution] = {}
    modules = steps(actor)
    keys = [head.key for head in batch.plan.heads]
    if getattr(actor, "return_composite", False):
        data = data.copy()
    for module in modules:
        if not isinstance(module, ProbabilisticTensorDictModule):
            tolerant = getattr(actor, "partial_tolerant", False)
            if run and not (tolerant and any(data.get(key, None) is None for key in module.in_keys)):
                data = batch.run(module, data)
            continue
        if not batch.plan.composite and module is modules[-1]:
            return build_one(batch, module, data, keys[0])
        own = [part[0] for part in components(module)] if is_composite(module) else module.dist_sample_keys
        if own[0] in keys and isinstance(data.get(module.in_keys[0], None), TensorDictBase):
            found.update(build_many(batch, module, data))
        elif own[0] in keys:
            found[own[0]] = build_one(batch, module, data, own[0])
        if run and module is not modules[-1]:
            stored = {key: batch.inputs.get(key, None) for key in own}
            # A latent that the loss does not score is drawn again, since gradients flow through it.
            is_latent = own[0] not in keys and getattr(constructor(module)[0], "has_rsample", False)
            if is_latent or data.batch_size != batch.plan.batch or any(x is None for x in stored.values()):
                data = module(data)
            else:
                data = (data.copy() if own[0] in keys else data).update(stored)
    return compose(batch, found, tuple(data.batch_size))
