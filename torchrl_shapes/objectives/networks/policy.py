"""Builds a policy's distribution from aligned parameters, with one log-prob for each row of `S`."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from functools import partial
from math import prod
from typing import Any

import torch
import torchrl.modules
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictModule
from torch import Tensor, distributions
from torch.distributions import Distribution

from ... import values
from ..._tensors import join, keep, label, spread
from ...distributions import MaskedCategorical, MaskedOneHotCategorical
from ...distributions.base import MaskedDistribution
from ...errors import ShapeError
from ...shapes import Shape, squeezed
from ..batch.actions import check_stored, stored_action
from ..batch.aligned import blank
from ..batch.call import Call
from ..batch.plan import USE_INDEPENDENT
from .heads import components, constructor, is_composite, run_step, steps
from .parameters import aligned_parameters, wrong_width

_OURS = {
    torchrl.modules.MaskedCategorical: MaskedCategorical,
    torchrl.modules.MaskedOneHotCategorical: MaskedOneHotCategorical,
}
# Its exponential is exactly 0, and it stays finite in half precision, so `probs * logits` is never NaN.
_FINITE_NEG_INF = -1e4


class _Joint(CompositeDistribution):
    """A composite that knows of agent axes, which the stored actions' TensorDict may not."""

    stored: Mapping[NestedKey, Tensor]  # with summed log-probs, TorchRL passes only the first head's action

    def log_prob(self, sample: TensorDictBase) -> Any:
        batch = sample.batch_size if sample.ndim > len(self.batch_shape) else self.batch_shape
        return super().log_prob(
            TensorDict({key: sample.get(key, self.stored[key]) for key in self.dists}, batch)
        )


def get_dist(call: Call, actor: Any, data: TensorDictBase, run: bool = True) -> Distribution:
    """Run `actor` on `data`, or with `run=False` read its stored outputs, and build its distribution.

    A head that depends on an earlier head sees the stored action, not a fresh sample.
    """
    found: dict[NestedKey, Distribution] = {}
    modules = steps(actor)
    keys = [head.key for head in call.layout.heads]
    if getattr(actor, "return_composite", False):
        data = data.copy()
    for module in modules:
        if not isinstance(module, ProbabilisticTensorDictModule):
            tolerant = getattr(actor, "partial_tolerant", False)
            if run and not (tolerant and any(data.get(key, None) is None for key in module.in_keys)):
                data = call.run(partial(run_step, module), data)
            continue
        if not call.layout.composite and module is modules[-1]:
            return _build_one(call, module, data, keys[0])
        own = [part[0] for part in components(module)] if is_composite(module) else module.dist_sample_keys
        if own[0] in keys and isinstance(data.get(module.in_keys[0], None), TensorDictBase):
            found.update(_build_many(call, module, data))
        elif own[0] in keys:
            found[own[0]] = _build_one(call, module, data, own[0])
        if run and module is not modules[-1]:
            stored = {key: call.batch.inputs.get(key, None) for key in own}
            # A latent that the loss does not score is drawn again, since gradients flow through it.
            is_latent = own[0] not in keys and getattr(constructor(module)[0], "has_rsample", False)
            if is_latent or data.batch_size != call.layout.batch or any(x is None for x in stored.values()):
                data = module(data)
            else:
                data = (data.copy() if own[0] in keys else data).update(stored)
    return _compose(call, found, tuple(data.batch_size))


def adapt(call: Call, dist: Any, batch: Shape) -> Any:
    """Hold a distribution that the actor built in its own way to the same contract."""
    if isinstance(dist, CompositeDistribution):
        return _compose(
            call, {key: _adopt(call, part, key, batch) for key, part in dist.dists.items()}, batch
        )
    return _adopt(call, dist, call.layout.heads[0].key, batch)


def _adopt(call: Call, dist: Any, key: NestedKey, batch: Shape) -> Distribution:
    """Its mask was not filled in, so it may forbid the action that stands in for a move off turn."""
    dist, on_turn = _adapt_one(call, dist, key, batch), call.batch.on_turn
    if on_turn is None or not call.is_stock or not isinstance(dist, MaskedDistribution):
        return dist
    return dist._rebatch(lambda tensor: keep(on_turn, tensor, tensor.dtype == torch.bool))


def _compose(call: Call, parts: dict[NestedKey, Distribution], batch: Shape) -> Distribution:
    joint = _Joint.from_distributions(TensorDict({}, (*batch, *call.layout.agents)), parts)
    joint.stored = call.batch.entries
    return joint


def _build_many(call: Call, module: Any, data: TensorDictBase) -> dict[NestedKey, Distribution]:
    batch, built = tuple(data.batch_size), {}
    if constructor(module)[0] is not CompositeDistribution or not _is_stock(module):
        dist = adapt(call, module.get_dist(data), batch)
        return (
            dict(dist.dists)
            if isinstance(dist, CompositeDistribution)
            else {module.dist_sample_keys[0]: dist}
        )
    for key, name, cls, kwargs in components(module):
        at = join(module.in_keys[0], name)
        keys = {param: join(at, param) for param, _ in data[at].items()}
        params = _parameters(call, data, keys, key, cls, kwargs)
        built[key] = _adapt_one(call, _OURS.get(cls, cls)(**params, **kwargs), key, batch)
    return built


def _parameters(
    call: Call, data: TensorDictBase, keys: dict[str, NestedKey], key: NestedKey, cls: Any, kwargs: Any
) -> dict[str, Any]:
    """The aligned parameters of `cls`. Their values are checked here, before the distribution sees them."""
    with values.always_checking() if kwargs.get("validate_args") else nullcontext():
        params = aligned_parameters(call, data, keys, key, cls)
        if isinstance(cls, type) and issubclass(cls, MaskedDistribution):
            _refuse_greedy(call, params.get("temperature", kwargs.get("temperature", 1)))
    return params


def _refuse_greedy(call: Call, temperature: float | Tensor) -> None:
    """Once the mode moves, such a row's stored action has probability 0. Excluded rows hold 1 by now."""
    if not call.is_stock or not call.checks_actions:
        return
    is_greedy = temperature == 0
    if isinstance(is_greedy, Tensor) and not values.may_check(is_greedy):
        call.record.doubts.append(is_greedy)
    elif is_greedy.any() if isinstance(is_greedy, Tensor) else is_greedy:
        raise ShapeError(
            "temperature is 0 in rows that the loss scores, but a greedy policy has no gradient to follow.",
            fix="Leave those rows out: make them False in the entry that turn_key names, or in a loss mask.",
            entry="temperature",
        )


def _is_stock(module: Any) -> bool:
    return type(module).get_dist is ProbabilisticTensorDictModule.get_dist


def _build_one(call: Call, module: Any, data: TensorDictBase, key: NestedKey) -> Distribution:
    cls, kwargs = constructor(module)
    names = [name if isinstance(name, str) else name[-1] for name in module.dist_keys]
    keys = dict(zip(names, module.in_keys, strict=True))
    params = _parameters(call, data, keys, key, cls, kwargs)
    if _is_stock(module):
        dist = _OURS.get(cls, cls)(**kwargs | params)
    else:
        dist = module.get_dist(
            data.copy().update({keys[name]: x for name, x in params.items() if x is not None})
        )
    return _adapt_one(call, dist, key, tuple(data.batch_size))


def _adapt_one(call: Call, dist: Any, key: NestedKey, batch: Shape) -> Distribution:
    """`dist` with one log-prob for each row, which no action in an excluded row can upset."""
    dist, entry, intact = (
        _with_rows(call, dist, key, batch),
        stored_action(call, key),
        call.batch.intact_in(batch),
    )
    if intact is None or call.is_stock or isinstance(dist, CompositeDistribution):
        return dist
    layout, shape = call.layout, (*batch, *entry.agents, *entry.event)
    if entry.tensor.is_floating_point() and layout.head(key).kind not in ("index", "one-hot"):
        return dist  # it is finite, and a transform may know it by its identity

    def read(value: Tensor) -> Tensor:
        if value.shape != shape:
            return value
        is_action = dist.support.check(value).reshape(*batch, *entry.agents, -1).all(-1)
        return blank(layout, entry, value, spread(intact, is_action) | is_action)

    return _reading(dist, read)


def _with_rows(call: Call, dist: Any, key: NestedKey, batch: Shape) -> Distribution:
    action = stored_action(call, key)
    rows = (*batch, *action.agents)
    if type(dist) in _OURS and dist.num_samples == dist.logits.shape[-1]:
        dist = _OURS[type(dist)](dist.logits, mask=dist.mask, neg_inf=dist.neg_inf)
    if isinstance(dist, CompositeDistribution):
        return adapt(call, dist, batch)
    if isinstance(dist, MaskedDistribution):
        if dist.batch_shape != rows and squeezed(dist.batch_shape) == squeezed(rows):
            dist = dist._rebatch(lambda tensor: tensor.reshape(*rows, tensor.shape[-1]))
        if call.finite_logits and isinstance(dist, MaskedCategorical):
            dense = dist._dense()
            options: dict[str, Any] = {"neg_inf": _FINITE_NEG_INF, "validate_args": dist._rows.validate}
            dist = MaskedCategorical(dense.logits, mask=dense.mask, **options)
    if (masked := masked_part(dist)) is not None:
        # A user's method may score other actions, and those of excluded rows.
        masked._stored_as = label(key) if call.checks_actions and call.is_stock else None
    if isinstance(dist, (MaskedDistribution, distributions.Categorical, distributions.OneHotCategorical)):
        if dist.batch_shape == rows:
            if not isinstance(dist, MaskedDistribution) or (
                not call.is_stock and isinstance(dist, MaskedCategorical)
            ):
                n = getattr(dist, "num_samples", None) or dist.param_shape[-1]
                check_stored(
                    call, call.layout.head(key), n, None if masked is None else masked._rows.validate
                )
            return dist
    elif dist.batch_shape[: len(rows)] == rows:
        shape = dist.batch_shape + dist.event_shape
        if squeezed(shape[len(rows) :]) != squeezed(action.event):
            raise wrong_width("its distribution", shape, prod(shape[len(rows) :]), action)
        if call.layout.joins and (components := len(dist.batch_shape) - len(rows)):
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
        f"{list(action.tensor.shape)} has the rows {list(rows)}.",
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
