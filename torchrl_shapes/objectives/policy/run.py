"""Runs a policy's networks, and scores the stored actions under its distribution."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential
from tensordict.nn import TensorDictModuleBase as Module
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from ..._tensors import listed, regular
from ..._versions import sampled
from ...distributions.categorical import MaskedCategorical
from ...distributions.composite import MaskedComposite
from ...errors import ShapeError
from ...rows import Rows, require_tensors
from ..batch.align import Batch, run_network
from ..batch.networks import components, constructor, is_composite, runs_only_steps, steps
from ..subclass import shallow_copy
from .heads import Joint, adapt, build_many, build_one, compose
from .parameters import aligned_parameters

_TORCHRL_BUILD = (
    ProbabilisticTensorDictSequential.build_dist_from_params,
    ProbabilisticTensorDictModule.build_dist_from_params,
)


def distribution(
    batch: Batch, actor: Module, data: TensorDictBase, *args: object, **kwargs: object
) -> Distribution:
    """What `actor.get_dist(data)` gives, but built from aligned parameters."""
    if runs_only_steps(actor) and not args and not kwargs:
        return _from_steps(batch, actor, data)
    other = actor
    if isinstance(actor, nn.Module) and hasattr(type(actor), "build_dist_from_params"):
        # An override that calls `super()` then gets its distribution from us.
        other = shallow_copy(actor, build_dist_from_params=partial(stored_distribution, batch, actor))
    dist = run_network(batch, actor, data, lambda inputs: other.get_dist(inputs, *args, **kwargs))
    if other is not actor:  # it may have kept a count
        vars(actor).update({name: x for name, x in vars(other).items() if name != "build_dist_from_params"})
    return adapt(batch, dist, tuple(data.batch_size))


def stored_distribution(batch: Batch, actor: Module, tensordict: TensorDictBase) -> Distribution:
    """The same for `actor.build_dist_from_params(tensordict)`."""
    if getattr(getattr(actor, "build_dist_from_params", None), "__func__", None) in _TORCHRL_BUILD:
        return _from_steps(batch, actor, tensordict, run=False)
    return adapt(batch, actor.build_dist_from_params(tensordict), tuple(tensordict.batch_size))


def scores(batch: Batch, data: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Run the usual actor, which needs no distribution. Returns the log-prob and the entropy, `[*S]`.

    They may be anything in an excluded row, and the log-prob of a bad action is NaN or `-inf`.
    """
    plan, head = batch.plan, batch.plan.heads[0]
    for network in plan.actor or ():
        data = run_network(batch, network, data)
    logits, mask, action = regular(data, head.logits), data.get(head.mask, None), batch.entries[head.key]
    if not (isinstance(logits, Tensor) and isinstance(mask, Tensor)):
        require_tensors(logits, mask)
    is_paired = logits.shape == mask.shape and logits.shape[:-1] == action.shape and mask.dtype == torch.bool
    if not is_paired or (batch.policy_rows is not None and not plan.is_row_wise):
        keys = {"logits": head.logits, "mask": head.mask}
        logits, mask = aligned_parameters(batch, data, keys, head.key, MaskedCategorical).values()
    log_prob, entropy = (rows := Rows(logits, mask)).score(action.unsqueeze(-1))
    return log_prob, rows.entropy() if entropy is None else entropy


def log_prob(batch: Batch, dist: Distribution) -> Tensor:
    """The joint log-prob `[*S]` of the stored actions."""
    if isinstance(dist, MaskedComposite):
        return _total(batch, list(dist._log_probs(batch.entries).values()))
    return _total(batch, [part.log_prob(batch.entries[key]) for key, part in _heads(batch, dist).items()])


def stored_log_prob(batch: Batch, error: Callable[[str], Exception] = KeyError) -> Tensor:
    """The joint log-prob `[*S]` that is stored at the loss's key, or else for each head."""
    plan = batch.plan
    if plan.log_probs:
        return _total(batch, map(batch.entries.__getitem__, plan.log_probs))
    for head in plan.heads:  # a log-prob is planned with its action, so that is blamed first
        plan.action(head.key)
    absent = [key for key in listed(plan.log_prob) if key not in batch.entries]
    raise error(
        f"The batch has no {', '.join(repr(key) for key in absent)}. Collect with "
        "return_log_prob=True, or name the entry with set_keys(sample_log_prob=...)."
    )


def log_ratio(batch: Batch, dist: Distribution) -> Tensor:
    stored = stored_log_prob(batch, ShapeError)
    return log_prob(batch, dist) - stored


def divergence(batch: Batch, first: Distribution, second: Distribution, samples: int) -> Tensor:
    """`KL(first, second)`, `[*S]`. For a composite, or where there is no formula, `samples` estimate it."""
    with suppress(NotImplementedError):
        return _total(batch, [distributions.kl_divergence(first, second)])
    terms, others = [], _heads(batch, second)
    for key, part in _heads(batch, first).items():
        sample, own = sampled(part, samples)
        terms.append((own - others[key].log_prob(sample)).mean(0))
    return _total(batch, terms)


def _heads(batch: Batch, dist: Distribution) -> Mapping[NestedKey, Distribution]:
    return dist.dists if isinstance(dist, Joint) else {batch.plan.heads[0].key: dist}


def _total(batch: Batch, terms: Iterable[Tensor]) -> Tensor:
    """The sum over the heads, and over any axis that a head has after `S`."""
    rows, found = batch.plan.batch + batch.plan.agents, []
    for x in terms:
        found.append(x.reshape(*rows, -1).sum(-1) if x.ndim > len(rows) else x)
    return sum(found[1:], found[0])


def _from_steps(batch: Batch, actor: Module, data: TensorDictBase, run: bool = True) -> Distribution:
    """Run `actor` on `data`, or with `run=False` read its stored outputs, and build its distribution.

    A head that depends on an earlier head sees the stored action, not a fresh sample.
    """
    found: dict[NestedKey, Distribution] = {}
    layers = steps(actor)
    keys = [head.key for head in batch.plan.heads]
    if getattr(actor, "return_composite", False):
        data = data.copy()
    for module in layers:
        if not isinstance(module, ProbabilisticTensorDictModule):
            tolerant = getattr(actor, "partial_tolerant", False)
            if run and not (tolerant and any(data.get(key, None) is None for key in module.in_keys)):
                data = run_network(batch, module, data)
            continue
        if not batch.plan.composite and module is layers[-1]:
            return build_one(batch, module, data, keys[0])
        own = [part[0] for part in components(module)] if is_composite(module) else module.dist_sample_keys
        if own[0] in keys and isinstance(data.get(module.in_keys[0], None), TensorDictBase):
            found.update(build_many(batch, module, data))
        elif own[0] in keys:
            found[own[0]] = build_one(batch, module, data, own[0])
        if run and module is not layers[-1]:
            stored = {key: batch.inputs.get(key, None) for key in own}
            # A latent that the loss does not score is drawn again, since gradients flow through it.
            is_latent = own[0] not in keys and getattr(constructor(module)[0], "has_rsample", False)
            if is_latent or data.batch_size != batch.plan.batch or any(x is None for x in stored.values()):
                data = module(data)
            else:
                data = (data.copy() if own[0] in keys else data).update(stored)
    return compose(batch, found, tuple(data.batch_size))
