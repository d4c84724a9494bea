"""Builds the distribution of each head of a policy, with one log-prob for each row of `S`."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from math import prod
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictModule
from tensordict.nn import TensorDictModuleBase as Module
from torch import Tensor, distributions
from torch.distributions import Distribution

from ... import values
from ..._private import is_users
from ..._tensors import join, keep, label, parts, spread, stacked
from ...distributions.base import MaskedDistribution
from ...distributions.categorical import MaskedCategorical
from ...distributions.composite import MaskedComposite
from ...distributions.part import OURS, without_sums
from ...distributions.plackett_luce import MaskedPlackettLuce
from ...errors import ShapeError
from ...shapes import Shape, squeezed
from ..batch.align import Batch, zero_excluded
from ..batch.layout import USE_INDEPENDENT
from ..batch.networks import builds_as_usual, components, constructor
from ..batch.padding import with_valid_row
from . import user_distributions as users
from .actions import check_stored
from .parameters import FINITE_NEG_INF, Keys, aligned_parameters, guarded, without_stray_axes, wrong_width


class Joint(CompositeDistribution):
    """A composite that knows of agent axes, which the stored actions' TensorDict may not."""

    stored: Mapping[NestedKey, Tensor]  # with summed log-probs, TorchRL passes only the first head's action

    def log_prob(self, sample: TensorDictBase) -> Any:
        size = sample.batch_size if sample.ndim > len(self.batch_shape) else self.batch_shape
        actions = {key: sample.get(key, self.stored[key]) for key in self.dists}
        return super().log_prob(TensorDict(actions, size))


def adapt(batch: Batch, dist: Any, size: Shape) -> Any:
    """Hold a distribution that the actor built in its own way to the same contract."""
    if isinstance(dist, CompositeDistribution):
        return compose(batch, {key: _adopt(batch, part, key, size) for key, part in dist.dists.items()}, size)
    if isinstance(dist, MaskedComposite):
        return _adopt_structured(batch, dist, size)
    return _adopt(batch, dist, batch.plan.heads[0].key, size)


def _adopt(batch: Batch, dist: Any, key: NestedKey, size: Shape) -> Distribution:
    """Its mask was not filled in, so it may forbid the action that stands in for an excluded one."""
    dist, own = _fused(batch, dist, key, size), batch.scored_in(size)
    if own is not None and isinstance(dist, MaskedDistribution) and dist.batch_shape[: own.ndim] == own.shape:
        dist = dist._rebatch(lambda tensor: keep(own, tensor, tensor.dtype == torch.bool))
    return _adapt_one(batch, dist, key, size)


def compose(batch: Batch, parts: dict[NestedKey, Distribution], size: Shape) -> Distribution:
    for part in parts.values():
        if isinstance(part, MaskedComposite) and len(parts) == 1:
            return part
        if isinstance(part, MaskedComposite):
            raise ShapeError(
                "The policy has a MaskedComposite and other heads, which TensorDict cannot score together.",
                fix="Make them all heads of the MaskedComposite.",
            )
    joint = Joint.from_distributions(TensorDict({}, (*size, *batch.plan.agents)), parts)
    joint.stored = batch.entries
    return joint


def build_many(batch: Batch, module: Module, data: TensorDictBase) -> dict[NestedKey, Distribution]:
    size, built = tuple(data.batch_size), {}
    if constructor(module)[0] is MaskedComposite and builds_as_usual(module):
        return {module.dist_sample_keys[0]: _build_structured(batch, module, data)}
    if constructor(module)[0] is not CompositeDistribution or not builds_as_usual(module):
        dist = adapt(batch, module.get_dist(data), size)
        if isinstance(dist, CompositeDistribution):
            return dict(dist.dists)
        return {module.dist_sample_keys[0]: dist}
    for key, name, cls, kwargs in components(module):
        at = join(module.in_keys[0], name)
        keys = {param: join(at, param) for param, _ in data.get(at).items()}
        built[key] = _build(batch, module, data, keys, key, cls, kwargs)
    return built


def build_one(batch: Batch, module: Module, data: TensorDictBase, key: NestedKey) -> Distribution:
    names = [name if isinstance(name, str) else name[-1] for name in module.dist_keys]
    keys = dict(zip(names, module.in_keys, strict=True))
    return _build(batch, module, data, keys, key, *constructor(module))


def _build(
    batch: Batch, module: Module, data: TensorDictBase, keys: Keys, key: NestedKey, cls: Any, kwargs: Any
) -> Distribution:
    """The distribution of the action `key`, whose arguments lie in `data` at `keys`."""

    def build(params: users.Arguments) -> Distribution:
        if builds_as_usual(module):
            return OURS.get(cls, cls)(**{**kwargs, **params})
        inputs = {keys[name]: x for name, x in params.items() if x is not None}
        return module.get_dist(_holding(data, inputs))

    with values.always_checking() if kwargs.get("validate_args") else nullcontext():
        if is_users(cls) or not builds_as_usual(module):
            params, takes = users.arguments(batch, data, keys, key, cls, build)
        else:
            params, takes = aligned_parameters(batch, data, keys, key, cls), None
        if isinstance(cls, type) and issubclass(cls, MaskedDistribution):
            _refuse_greedy(batch, params.get("temperature", kwargs.get("temperature", 1)))
    dist = _adapt_one(batch, build(params), key, size := tuple(data.batch_size), takes)
    if takes is None or (valid := batch.scored_in(size)) is None or isinstance(dist, CompositeDistribution):
        return dist
    return users.scoring_only(valid, dist)


def _holding(data: TensorDictBase, entries: dict[NestedKey, Tensor]) -> TensorDictBase:
    """A shallow copy of `data` with `entries`. If a trial has repeated rows of those, the rest follows."""
    for axis, size in enumerate(next(iter(entries.values())).shape[: data.ndim] if entries else ()):
        if size != data.shape[axis]:
            data = data[(*[slice(None)] * axis, torch.arange(size) % data.shape[axis])]
    return data.copy().update(entries)


def _refuse_greedy(batch: Batch, temperature: float | Tensor) -> None:
    """Once the mode moves, such a row's stored action has probability 0. Excluded rows hold 1 by now."""
    if batch.for_user or not batch.checks_actions:
        return
    is_greedy = temperature == 0
    if isinstance(is_greedy, Tensor) and not values.may_check(is_greedy):
        batch.flags.append(is_greedy)
    elif is_greedy.any() if isinstance(is_greedy, Tensor) else is_greedy:
        raise ShapeError(
            "temperature is 0 in rows that the loss scores, but a greedy policy has no gradient to follow.",
            fix="Leave those rows out: make them False in the entry that turn_key names, or in a loss mask.",
            entry="temperature",
        )


def _adapt_one(
    batch: Batch, dist: Any, key: NestedKey, size: Shape, takes: Shape | None = None
) -> Distribution:
    """`dist` with one log-prob for each row, which no action in an excluded row can upset.

    `takes` is the shape after the batch dims in which a user's distribution is known to take its action.
    """
    if isinstance(dist, CompositeDistribution | MaskedComposite):
        return adapt(batch, dist, size)
    if (masked := masked_part(dist := _fused(batch, dist, key, size))) is not None:
        # A user's method may score other actions, and those of excluded rows.
        masked._stored_as = label(key) if batch.checks_actions and not batch.for_user else None
    if isinstance(masked, MaskedPlackettLuce):  # for which zeros are no action
        masked._excluded = _excluded_rows(batch, size, masked.batch_shape)
    if users.scores_itself(dist):
        expected = users.expected_of(batch, key, size)
        takes = users.action_shape(batch, dist, expected) if takes is None else takes
        dist = users.with_aligned_results(dist, expected, takes, batch.plan.sums_log_probs)
    else:
        dist = _with_rows(batch, dist, key, size)
    entry, valid = batch.plan.action(key), batch.valid_in(size)
    if valid is None or not batch.for_user:
        return dist
    plan, shape = batch.plan, (*size, *entry.agents, *entry.event)
    if entry.is_float and plan.head(key).kind not in ("index", "one-hot"):
        return dist  # it is finite, and a transform may know it by its identity

    def read(value: Tensor) -> Tensor:
        if value.shape != shape:
            return value
        kept = valid
        with suppress(AttributeError, NotImplementedError):  # a user's distribution may declare no support
            is_action = dist.support.check(value).reshape(*size, *entry.agents, -1).all(-1)
            kept = spread(valid, is_action) | is_action
        return zero_excluded(plan, entry, value, kept)

    return _reading(dist, read)


def _excluded_rows(batch: Batch, size: Shape, shape: Shape) -> Tensor | None:
    """Bool `[*shape]`: the rows in which we put zeros in place of the stored action."""
    kept = batch.valid_in(size) if batch.for_user else batch.scored_in(size)
    if kept is None or squeezed(shape)[: len(squeezed(kept.shape))] != squeezed(kept.shape):
        return None
    return ~kept.reshape(-1, 1).expand(-1, prod(shape) // max(kept.numel(), 1)).reshape(shape)


def _fused(batch: Batch, dist: Any, key: NestedKey, size: Shape) -> Any:
    """Our class in place of TorchRL's masked one, and with the batch shape `S`. Any other `dist` as it is."""
    rows = (*size, *batch.plan.action(key).agents)
    if type(dist) in OURS and dist.num_samples == dist.logits.shape[-1]:
        dist = OURS[type(dist)](dist.logits, mask=dist.mask, neg_inf=dist.neg_inf)
    if not isinstance(dist, MaskedDistribution):
        return dist
    has_stray_axes = dist.batch_shape != rows and squeezed(dist.batch_shape) == squeezed(rows)
    if has_stray_axes and (batch.plan.finite_logits or not users.scores_itself(dist)):
        dist = dist._rebatch(lambda tensor: tensor.reshape(*rows, tensor.shape[-1]))
    if batch.plan.finite_logits and isinstance(dist, MaskedCategorical):
        dense = dist._dense()
        options: dict[str, Any] = {"neg_inf": FINITE_NEG_INF, "validate_args": dist._rows.validate}
        dist = MaskedCategorical(dense.logits, mask=dense.mask, **options)
    return dist


def _with_rows(batch: Batch, dist: Any, key: NestedKey, size: Shape) -> Distribution:
    """For a library's distribution, whose batch and event shapes say what it takes and gives."""
    action, masked = batch.plan.action(key), masked_part(dist)
    rows, shape = (*size, *action.agents), dist.batch_shape + dist.event_shape
    if isinstance(dist, users.ONE_CHOICE):
        if dist.batch_shape == rows:
            if masked is None or (batch.for_user and isinstance(dist, MaskedCategorical)):
                n = getattr(dist, "num_samples", None) or dist.param_shape[-1]
                validate = None if masked is None else masked._rows.validate
                check_stored(batch, batch.plan.head(key), n, validate)
            return dist
    elif dist.batch_shape[: len(rows)] == rows:
        if squeezed(shape[len(rows) :]) != squeezed(action.event):
            raise wrong_width(batch, "its distribution", shape, prod(shape[len(rows) :]), action)
        if batch.plan.sums_log_probs and (components := len(dist.batch_shape) - len(rows)):
            dist = distributions.Independent(dist, components, validate_args=False)
        if shape[len(rows) :] == action.event:
            return dist
        stored = (*rows, *action.event)  # it has other size-1 axes
        return _reading(dist, lambda value: value.reshape(shape) if value.shape == stored else value)
    expected, declared = users.expected_of(batch, key, size), squeezed(dist.batch_shape)
    has_stray_axes = declared == squeezed(rows) or not isinstance(dist, users.ONE_CHOICE)
    has_stray_axes = has_stray_axes and squeezed(shape) == squeezed(rows + action.event)
    if has_stray_axes and shape[: len(size)] == size and not expected.is_exact:
        return users.with_aligned_results(dist, expected, shape[len(size) :], batch.plan.sums_log_probs)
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
    return inner if isinstance(inner := without_sums(dist), MaskedDistribution) else None


def _reading(dist: Distribution, read: Callable[[Tensor], Tensor]) -> Distribution:
    """A copy of `dist` that passes each action through `read` before it scores it."""
    return users.with_methods(dist, lambda value: dist.log_prob(read(value)), dist.entropy)


def _build_structured(
    batch: Batch, module: ProbabilisticTensorDictModule, data: TensorDictBase
) -> MaskedComposite:
    """From the parameters in `data`, with a valid row's in each excluded one."""
    size, agents, at = tuple(data.batch_size), batch.plan.agents, module.in_keys[0]
    params, valid = data.get(at, None), batch.scored_in(size)
    rows = size + agents
    if isinstance(params, TensorDictBase) and (params.shape != rows or batch.policy_rows is not None):
        found = dict(stacked(params))
        if params.shape != rows:
            found = without_stray_axes(found, size, agents)
            found = {key: _for_each_agent(key, x, size, agents) for key, x in found.items()}
        found = {key: x if valid is None else with_valid_row(x, valid) for key, x in found.items()}
        found = {key: guarded(batch, x, size) for key, x in found.items()}
        data = TensorDict({join(at): TensorDict(found, rows)}, size)
    return _adopt_structured(batch, module.get_dist(data), size)


def _for_each_agent(key: NestedKey, x: Tensor, size: Shape, agents: Shape) -> Tensor:
    rest = tuple(x.shape[len(size) :])
    is_shared = rest == agents and parts(key)[-1] in ("mask", "logits", "probs")
    is_own = rest[: len(agents)] == agents and not is_shared
    return x if is_own else x.reshape(size + (1,) * len(agents) + rest).expand(size + agents + rest)


def _adopt_structured(batch: Batch, dist: MaskedComposite, size: Shape) -> MaskedComposite:
    if dist.batch_shape != (rows := size + batch.plan.agents):
        raise ShapeError(
            f"The policy's MaskedComposite has batch shape {list(dist.batch_shape)}, but the rows are "
            f"{list(rows)}.",
            fix="Keep its params in a nested TensorDict whose batch size includes the agents.",
        )
    dist._valid = batch.scored_in(size)
    dist._refuses_forbidden = batch.checks_actions and not batch.for_user
    return dist
