"""Builds a policy's distribution from aligned parameters, with one log-prob for each row of `S`."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from copy import copy
from functools import partial
from math import prod
from typing import Any

import torch
import torchrl.modules
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
)
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from .. import values
from .._compat import children, sampled
from .._tensors import join, keep, label, spread
from ..distributions.base import MaskedDistribution
from ..distributions.categorical import MaskedCategorical
from ..distributions.multi import MaskedMultiCategorical
from ..distributions.one_hot import MaskedOneHotCategorical
from ..errors import ShapeError
from ..kernels import Operands
from ..kernels.bits import as_table, private_copy
from ..shapes import Shape, squeezed
from .actions import check_stored
from .align import AlignedBatch, zero_invalid
from .networks import components, constructor, is_composite, run_step, runs_only_steps, steps
from .parameters import aligned_parameters, wrong_width
from .plan import USE_INDEPENDENT
from .subclass import shallow_copy

_OURS = {
    torchrl.modules.MaskedCategorical: MaskedCategorical,
    torchrl.modules.MaskedOneHotCategorical: MaskedOneHotCategorical,
}
_FUSED = (MaskedCategorical, MaskedOneHotCategorical, MaskedMultiCategorical)
# Its exponential is exactly 0, and it stays finite in half precision, so `probs * logits` is never NaN.
_FINITE_NEG_INF = -1e4
_TORCHRL_BUILD = (
    ProbabilisticTensorDictSequential.build_dist_from_params,
    ProbabilisticTensorDictModule.build_dist_from_params,
)
STORE_LOG_PROB = "Collect with return_log_prob=True, or name the entry with set_keys(sample_log_prob=...)."


class _Joint(CompositeDistribution):
    """A composite that knows of agent axes, which the stored actions' TensorDict may not."""

    stored: Mapping[NestedKey, Tensor]  # with summed log-probs, TorchRL passes only the first head's action

    def log_prob(self, sample: TensorDictBase) -> Any:
        size = sample.batch_size if sample.ndim > len(self.batch_shape) else self.batch_shape
        return super().log_prob(
            TensorDict({key: sample.get(key, self.stored[key]) for key in self.dists}, size)
        )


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
    dist = batch.run(lambda inputs: other.get_dist(inputs, *args, **kwargs), data)
    if other is not actor:  # it may have kept a count
        vars(actor).update({name: x for name, x in vars(other).items() if name != "build_dist_from_params"})
    return _adapt(batch, dist, tuple(data.batch_size))


def stored_distribution(
    batch: AlignedBatch, actor: TensorDictModuleBase, tensordict: TensorDictBase
) -> Distribution:
    """The same for `actor.build_dist_from_params(tensordict)`."""
    if getattr(type(actor), "build_dist_from_params", None) in _TORCHRL_BUILD:
        return _from_steps(batch, actor, tensordict, run=False)
    return _adapt(batch, actor.build_dist_from_params(tensordict), tuple(tensordict.batch_size))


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
            data = batch.run(partial(run_step, network), data)
        logits, mask = data.get(head.logits, None), data.get(head.mask, None)
        build = partial(_build_one, batch, last, data, head.key)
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
    return _total(batch, [part.log_prob(batch.entries[key]) for key, part in _heads(batch, dist).items()])


def stored_log_prob(batch: AlignedBatch, key: NestedKey | list[NestedKey]) -> Tensor | None:
    """The joint log-prob `[*S]` that is stored at `key`, or else for each head. None if there is none."""
    for keys in key if isinstance(key, list) else [key], [head.log_prob for head in batch.plan.heads]:
        found = [x for each in keys if each and (x := batch.entries.get(join(each))) is not None]
        if len(found) == len(keys):
            return _total(batch, found)
    return None


def log_ratio(batch: AlignedBatch, dist: Distribution, key: NestedKey | list[NestedKey]) -> Tensor:
    """`log_prob` less `stored_log_prob`."""
    if (stored := stored_log_prob(batch, key)) is None:
        raise ShapeError(f"The batch has no {key!r}.", fix=STORE_LOG_PROB)
    return log_prob(batch, dist) - stored


def divergence(batch: AlignedBatch, first: Distribution, second: Distribution, samples: int) -> Tensor:
    """`KL(first, second)`, `[*S]`. For a composite, or where there is no formula, `samples` estimate it."""
    with suppress(NotImplementedError):
        return distributions.kl_divergence(first, second)
    terms, others = [], _heads(batch, second)
    for key, part in _heads(batch, first).items():
        sample, own = sampled(part, samples)
        terms.append((own - others[key].log_prob(sample)).mean(0))
    return _total(batch, terms)


def _heads(batch: AlignedBatch, dist: Distribution) -> Mapping[NestedKey, Distribution]:
    return dist.dists if isinstance(dist, _Joint) else {batch.plan.heads[0].key: dist}


def _total(batch: AlignedBatch, terms: list[Tensor]) -> Tensor:
    """The sum over the heads, and over any axis that a head has after `S`."""
    ndim = len(batch.plan.batch) + len(batch.plan.agents)
    first, *others = [x.flatten(ndim).sum(-1) if x.ndim > ndim else x for x in terms]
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
                data = batch.run(partial(run_step, module), data)
            continue
        if not batch.plan.composite and module is modules[-1]:
            return _build_one(batch, module, data, keys[0])
        own = [part[0] for part in components(module)] if is_composite(module) else module.dist_sample_keys
        if own[0] in keys and isinstance(data.get(module.in_keys[0], None), TensorDictBase):
            found.update(_build_many(batch, module, data))
        elif own[0] in keys:
            found[own[0]] = _build_one(batch, module, data, own[0])
        if run and module is not modules[-1]:
            stored = {key: batch.inputs.get(key, None) for key in own}
            # A latent that the loss does not score is drawn again, since gradients flow through it.
            is_latent = own[0] not in keys and getattr(constructor(module)[0], "has_rsample", False)
            if is_latent or data.batch_size != batch.plan.batch or any(x is None for x in stored.values()):
                data = module(data)
            else:
                data = (data.copy() if own[0] in keys else data).update(stored)
    return _compose(batch, found, tuple(data.batch_size))


def _adapt(batch: AlignedBatch, dist: Any, size: Shape) -> Any:
    """Hold a distribution that the actor built in its own way to the same contract."""
    if isinstance(dist, CompositeDistribution):
        return _compose(
            batch, {key: _adopt(batch, part, key, size) for key, part in dist.dists.items()}, size
        )
    return _adopt(batch, dist, batch.plan.heads[0].key, size)


def _adopt(batch: AlignedBatch, dist: Any, key: NestedKey, size: Shape) -> Distribution:
    """Its mask was not filled in, so it may forbid the action that stands in for a move off turn."""
    dist, on_turn = _adapt_one(batch, dist, key, size), batch.on_turn
    if on_turn is None or batch.for_user or not isinstance(dist, MaskedDistribution):
        return dist
    return dist._rebatch(lambda tensor: keep(on_turn, tensor, tensor.dtype == torch.bool))


def _compose(batch: AlignedBatch, parts: dict[NestedKey, Distribution], size: Shape) -> Distribution:
    joint = _Joint.from_distributions(TensorDict({}, (*size, *batch.plan.agents)), parts)
    joint.stored = batch.entries
    return joint


def _build_many(
    batch: AlignedBatch, module: TensorDictModuleBase, data: TensorDictBase
) -> dict[NestedKey, Distribution]:
    size, built = tuple(data.batch_size), {}
    if constructor(module)[0] is not CompositeDistribution or not _builds_as_usual(module):
        dist = _adapt(batch, module.get_dist(data), size)
        return (
            dict(dist.dists)
            if isinstance(dist, CompositeDistribution)
            else {module.dist_sample_keys[0]: dist}
        )
    for key, name, cls, kwargs in components(module):
        at = join(module.in_keys[0], name)
        keys = {param: join(at, param) for param, _ in data[at].items()}
        params = _parameters(batch, data, keys, key, cls, kwargs)
        built[key] = _adapt_one(batch, _OURS.get(cls, cls)(**params, **kwargs), key, size)
    return built


def _parameters(
    batch: AlignedBatch,
    data: TensorDictBase,
    keys: dict[str, NestedKey],
    key: NestedKey,
    cls: Any,
    kwargs: Any,
) -> dict[str, Any]:
    """The aligned parameters of `cls`. Their values are checked here, before the distribution sees them."""
    with values.always_checking() if kwargs.get("validate_args") else nullcontext():
        params = aligned_parameters(batch, data, keys, key, cls)
        if isinstance(cls, type) and issubclass(cls, MaskedDistribution):
            _refuse_greedy(batch, params.get("temperature", kwargs.get("temperature", 1)))
    return params


def _refuse_greedy(batch: AlignedBatch, temperature: float | Tensor) -> None:
    """Once the mode moves, such a row's stored action has probability 0. Excluded rows hold 1 by now."""
    if batch.for_user or not batch.checks_actions:
        return
    is_greedy = temperature == 0
    if isinstance(is_greedy, Tensor) and not values.may_check(is_greedy):
        batch.invalid.append(is_greedy)
    elif is_greedy.any() if isinstance(is_greedy, Tensor) else is_greedy:
        raise ShapeError(
            "temperature is 0 in rows that the loss scores, but a greedy policy has no gradient to follow.",
            fix="Leave those rows out: make them False in the entry that turn_key names, or in a loss mask.",
            entry="temperature",
        )


def _builds_as_usual(module: TensorDictModuleBase) -> bool:
    return type(module).get_dist is ProbabilisticTensorDictModule.get_dist


def _build_one(
    batch: AlignedBatch, module: TensorDictModuleBase, data: TensorDictBase, key: NestedKey
) -> Distribution:
    cls, kwargs = constructor(module)
    names = [name if isinstance(name, str) else name[-1] for name in module.dist_keys]
    keys = dict(zip(names, module.in_keys, strict=True))
    params = _parameters(batch, data, keys, key, cls, kwargs)
    if _builds_as_usual(module):
        dist = _OURS.get(cls, cls)(**kwargs | params)
    else:
        dist = module.get_dist(
            data.copy().update({keys[name]: x for name, x in params.items() if x is not None})
        )
    return _adapt_one(batch, dist, key, tuple(data.batch_size))


def _adapt_one(batch: AlignedBatch, dist: Any, key: NestedKey, size: Shape) -> Distribution:
    """`dist` with one log-prob for each row, which no action in an excluded row can upset."""
    dist = _with_rows(batch, dist, key, size)
    entry, intact = batch.plan.action(key), batch.intact_in(size)
    if intact is None or not batch.for_user or isinstance(dist, CompositeDistribution):
        return dist
    plan, shape = batch.plan, (*size, *entry.agents, *entry.event)
    if entry.is_float and plan.head(key).kind not in ("index", "one-hot"):
        return dist  # it is finite, and a transform may know it by its identity

    def read(value: Tensor) -> Tensor:
        if value.shape != shape:
            return value
        is_action = dist.support.check(value).reshape(*size, *entry.agents, -1).all(-1)
        return zero_invalid(plan, entry, value, spread(intact, is_action) | is_action)

    return _reading(dist, read)


def _with_rows(batch: AlignedBatch, dist: Any, key: NestedKey, size: Shape) -> Distribution:
    action = batch.plan.action(key)
    rows = (*size, *action.agents)
    if type(dist) in _OURS and dist.num_samples == dist.logits.shape[-1]:
        dist = _OURS[type(dist)](dist.logits, mask=dist.mask, neg_inf=dist.neg_inf)
    if isinstance(dist, CompositeDistribution):
        return _adapt(batch, dist, size)
    if isinstance(dist, MaskedDistribution):
        if dist.batch_shape != rows and squeezed(dist.batch_shape) == squeezed(rows):
            dist = dist._rebatch(lambda tensor: tensor.reshape(*rows, tensor.shape[-1]))
        if batch.finite_logits and isinstance(dist, MaskedCategorical):
            dense = dist._dense()
            options: dict[str, Any] = {"neg_inf": _FINITE_NEG_INF, "validate_args": dist._rows.validate}
            dist = MaskedCategorical(dense.logits, mask=dense.mask, **options)
    if (masked := masked_part(dist)) is not None:
        # A user's method may score other actions, and those of excluded rows.
        masked._stored_as = label(key) if batch.checks_actions and not batch.for_user else None
    if isinstance(dist, (MaskedDistribution, distributions.Categorical, distributions.OneHotCategorical)):
        if dist.batch_shape == rows:
            if not isinstance(dist, MaskedDistribution) or (
                batch.for_user and isinstance(dist, MaskedCategorical)
            ):
                n = getattr(dist, "num_samples", None) or dist.param_shape[-1]
                check_stored(
                    batch, batch.plan.head(key), n, None if masked is None else masked._rows.validate
                )
            return dist
    elif dist.batch_shape[: len(rows)] == rows:
        shape = dist.batch_shape + dist.event_shape
        if squeezed(shape[len(rows) :]) != squeezed(action.event):
            raise wrong_width(batch, "its distribution", shape, prod(shape[len(rows) :]), action)
        if batch.plan.sums_log_probs and (components := len(dist.batch_shape) - len(rows)):
            dist = distributions.Independent(dist, components, validate_args=False)
        if shape[len(rows) :] == action.event:
            return dist
        stored = (*rows, *action.event)  # it has other size-1 axes
        return _reading(dist, lambda value: value.reshape(shape) if value.shape == stored else value)
    fix = (
        "Give each parameter those leading axes, and keep per-agent entries in a nested TensorDict whose "
        "batch size includes the agents."
    )
    raise ShapeError(
        f"The policy's {type(dist).__name__} has batch shape {list(dist.batch_shape)}, but {label(key)} "
        f"{list(batch.plan.shape(action))} has the rows {list(rows)}.",
        fix=USE_INDEPENDENT if dist.batch_shape[: len(rows)] == rows else fix,
    )


def masked_part(dist: Any) -> MaskedDistribution | None:
    """`dist`, or the distribution whose log-probs it sums, if that is one of ours."""
    while isinstance(dist, distributions.Independent):
        dist = dist.base_dist
    return dist if isinstance(dist, MaskedDistribution) else None


def _reading(dist: Distribution, read: Callable[[Tensor], Tensor]) -> Distribution:
    """A copy of `dist` that passes each action through `read` before it scores it."""
    other: Any = copy(dist)  # of the same class, which decides how entropy and KL are computed
    other.log_prob, other.entropy = lambda value: dist.log_prob(read(value)), dist.entropy
    return other
