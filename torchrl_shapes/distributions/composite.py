"""An action of several heads, of which some exist or are masked only by what others chose."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import composite_lp_aggregate
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch.distributions import Distribution, register_kl

from .._tensors import join, keep, label, spread, suffixed
from ..errors import ShapeError
from ..shapes import Shape, squeezed
from . import part
from .base import MaskedDistribution
from .part import Part
from .structure import When, head_named, is_among, read_structure

Choose = Callable[[NestedKey, Distribution, Tensor | None], Tensor]


class Played(NamedTuple):
    """A head, under what its parents chose. `used` is bool `[*rows]`, or None if it always is."""

    dist: Distribution
    action: Tensor
    used: Tensor | None


class MaskedComposite(Distribution):
    """An action with a type and arguments. An argument may count, and be masked, according to the type.

    It stands in for TensorDict's `CompositeDistribution`. A sample is a TensorDict `[*batch]` with an entry
    for each head. A head is *used* if each of its parents is used and has a value under which it counts.
    An unused head may store anything, and adds nothing to the log-prob or to a gradient.

    Args:
        params: a TensorDict `[*batch]`. Its entry for each head holds that head's arguments.
        distribution_map: the class of each head. A parent must pick one of several values.
        when: for a head, the values of its parents under which it counts.
        given: for a head, the parent that selects its arguments. One or more of those are then tables
            `[*batch, values of the parent, n]`.
        name_map: the key of a head's action, if it is not the head's name.
        extra_kwargs: further arguments for a head's class.

    Raises:
        ShapeError: a name is unknown, the heads depend on each other in a cycle, or a table does not fit.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_shapes import MaskedCategorical, MaskedComposite
        >>> kind = {"logits": torch.zeros(2), "mask": torch.ones(2)}
        >>> target = {"logits": torch.zeros(100), "mask": torch.ones(100)}
        >>> heads = {"kind": MaskedCategorical, "target": MaskedCategorical}
        >>> params = TensorDict(kind=kind, target=target)
        >>> dist = MaskedComposite(params, heads, when={"target": {"kind": [1]}})
        >>> dist.log_prob(TensorDict(kind=0, target=7))["target_log_prob"]
        tensor(0.)
        >>> dist.entropy()  # log(2) + log(100) / 2
        tensor(2.9957)
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    # Set by a wrapped loss: no head is used outside `_valid [*batch]`, and a forbidden action is an error.
    _valid: Tensor | None = None
    _refuses_forbidden = False

    def __init__(
        self,
        params: TensorDictBase,
        distribution_map: Mapping[NestedKey, Callable[..., Distribution]],
        *,
        when: When | None = None,
        given: Mapping[NestedKey, NestedKey] | None = None,
        name_map: Mapping[NestedKey, NestedKey] | None = None,
        extra_kwargs: Mapping[NestedKey, Mapping[str, Any]] | None = None,
    ) -> None:
        classes = {join(name): cls for name, cls in distribution_map.items()}
        self._structure = read_structure(list(classes), when, given)
        keys = {head_named(name, "name_map", classes): x for name, x in (name_map or {}).items()}
        options = {head_named(name, "extra_kwargs", classes): x for name, x in (extra_kwargs or {}).items()}
        self._keys = {name: join(keys.get(name, name)) for name in classes}
        parts = [
            Part(name, classes[name], _arguments(params, name), options.get(name, {}))
            for name in self._structure.order
        ]
        # An axis that every argument has cannot broadcast. It may be an undeclared batch of one.
        self._spare = (1,) * min([head.spare_axes(params.ndim) for head in parts])
        self._set_up([head.tidied((*params.batch_size, *self._spare)) for head in parts], params.batch_size)

    def _set_up(self, parts: list[Part], batch: Sequence[int]) -> None:
        structure = self._structure
        self._parts: dict[NestedKey, Part] = {}
        self._fixed: dict[NestedKey, Distribution] = {}  # the heads that are given no parent
        self._counts: dict[NestedKey, int] = {}  # the number of values of each parent
        super().__init__(torch.Size(batch), validate_args=False)
        for head in parts:
            name, parents = head.name, structure.allowed[head.name]
            rows = self._parts[next(iter(parents))].rows if parents else (*batch, *self._spare)
            head = head._replace(rows=rows)
            for parent, allowed in parents.items():
                self._check_parent(head, parent, allowed or ())
            if (source := structure.given.get(name)) is not None:
                head = head.given(source, self._counts[source], parents[source])
            else:
                head.require_no_table()
                self._fixed[name] = head.build()
            if any([name in own for own in structure.allowed.values()]):
                dist = self._fixed[name] if source is None else head.under_each(self._counts[source])
                self._counts[name] = _count(name, dist)
                head = head._replace(rows=tuple(dist.batch_shape)[: None if source is None else -1])
            self._parts[name] = head

    def _check_parent(self, head: Part, parent: NestedKey, allowed: Sequence[int]) -> None:
        count, rows = self._counts[parent], self._parts[parent].rows
        if wrong := [value for value in allowed if value not in range(count)]:
            raise ShapeError(
                f"when makes {label(head.name)} count if {label(parent)} is {wrong[0]!r}.",
                fix=f"Give whole numbers from 0 to {count - 1}.",
                entry="when",
            )
        if any([self._parts[x].rows != rows for x in self._structure.ancestors(head.name)]):
            raise ShapeError(
                f"Not all heads that {label(head.name)} depends on have the rows {list(rows)}.",
                fix="Give their logits the same axes before the last.",
                entry=label(head.name),
            )

    def _play(self, choose: Choose) -> dict[NestedKey, Played]:
        """Go through the heads, parents first. `choose` gives the action of each, by its key."""
        played: dict[NestedKey, Played] = {}
        index: dict[NestedKey, Tensor] = {}
        is_live: dict[NestedKey, Tensor] = {}
        for name, head in self._parts.items():
            used = self._valid
            for parent, allowed in self._structure.allowed[name].items():
                used = keep(used, is_live[parent])
                used = used if allowed is None else keep(used, is_among(index[parent], allowed))
            source, key = self._structure.given.get(name), self._keys[name]
            dist = self._fixed[name] if source is None else head.under(index[source])
            if dist.batch_shape[: len(head.rows)] != head.rows:
                raise ShapeError(
                    f"The head {label(name)} has batch shape {list(dist.batch_shape)}, but its rows are "
                    f"{list(head.rows)}.",
                    fix="Give each of its arguments those leading axes.",
                    entry=label(name),
                )
            played[key] = Played(dist, action := choose(key, dist, used), used)
            if name in self._counts:  # a parent with no legal value has chosen none
                index[name] = part.index_of(dist, action)
                is_empty = (
                    dist._rows.empty()[..., 0] if isinstance(dist, MaskedDistribution) else index[name] < 0
                )
                is_live[name] = keep(used, ~is_empty)
        return played

    def _draw(self, draw: Callable[[Distribution], Tensor]) -> TensorDictBase:
        def choose(_: NestedKey, dist: Distribution, used: Tensor | None) -> Tensor:
            # An unused head keeps its draw, which is legal and within its bounds. A Gaussian has none.
            return keep(used if part.is_unbounded(dist) else None, draw(dist))

        played = self._play(choose)
        return TensorDict({key: played[key].action for key in self._keys.values()}, self.batch_shape)

    def sample(self, sample_shape: Sequence[int] | None = None) -> TensorDictBase:
        """`[*sample_shape, *batch]`. Parents are drawn first, and every used value is legal."""
        dist = self.expand((*sample_shape, *self.batch_shape)) if sample_shape else self
        return dist._draw(lambda head: head.sample())

    @property
    def mode(self) -> TensorDictBase:
        """The mode of each head, under the modes of its parents."""
        return self._draw(lambda head: head.mode)

    @property
    def deterministic_sample(self) -> TensorDictBase:
        return self._draw(part.deterministic)

    def _stored(self, actions: TensorDictBase | Mapping[NestedKey, Tensor]) -> dict[NestedKey, Played]:
        """Each head with its stored action, or with a possible one where it is not used."""

        def choose(key: NestedKey, dist: Distribution, used: Tensor | None) -> Tensor:
            action, shape = actions.get(key, None), part.action_shape(dist)
            if action is None or squeezed(action.shape) != squeezed(shape):
                found = "missing" if action is None else list(action.shape)
                raise ShapeError(
                    f"The action {label(key)} is {found}, but its head gives {list(shape)}.",
                    fix="Pass the actions that this distribution sampled.",
                    entry=label(key),
                )
            action = action.reshape(shape)
            return action if used is None else torch.where(spread(used, action), action, part.possible(dist))

        return self._play(choose)

    def _log_probs(self, actions: TensorDictBase | Mapping[NestedKey, Tensor]) -> dict[NestedKey, Tensor]:
        found, batch = {}, (*self.batch_shape, *self._spare)
        for key, (dist, action, used) in self._stored(actions).items():
            if self._refuses_forbidden and hasattr(inner := part.without_sums(dist), "_stored_as"):
                inner._stored_as = label(key)
            log_prob = keep(used, dist.log_prob(action))
            found[key] = log_prob.reshape(batch + squeezed(log_prob.shape[len(batch) :]))
        return found

    def log_prob(self, value: TensorDictBase | Tensor) -> TensorDictBase | Tensor:
        """A TensorDict `[*sample, *batch]` with `"<action>_log_prob"` for each head, which is 0 if unused.

        Under `set_composite_lp_aggregate(True)` it is their sum, as a tensor.
        """
        keys, batch = list(self._keys.values()), self.batch_shape
        if isinstance(value, Tensor) and len(keys) > 1:
            raise ShapeError(
                f"log_prob got one tensor, but the action has the heads {', '.join(map(label, keys))}.",
                fix=f"Pass a TensorDict with all of them. In a loss, call set_keys(action={keys}).",
            )
        if isinstance(value, Tensor):
            return _summed(self._log_probs({keys[0]: value})[keys[0]], batch)
        has_samples = value.ndim > len(batch) and value.shape[value.ndim - len(batch) :] == batch
        dist = self.expand(value.shape) if has_samples else self
        found = dist._log_probs(value)
        if composite_lp_aggregate():
            return _total(found, dist.batch_shape)
        return TensorDict({suffixed(key, "_log_prob"): found[key] for key in keys}, dist.batch_shape)

    def entropy(self, samples_mc: int = 1) -> Tensor:
        """The joint entropy `[*batch]`. For a head with no formula, `samples_mc` samples estimate it."""
        return _total(self._entropies(samples_mc), self.batch_shape)

    def _entropies(self, samples: int) -> dict[NestedKey, Tensor]:
        return self._expected(lambda _, dist: part.entropy_of(dist, samples))

    def _all_cases(self, name: NestedKey) -> Distribution:
        source = self._structure.given.get(name)
        return self._fixed[name] if source is None else self._parts[name].under_each(self._counts[source])

    def _expected(self, term: Callable[[NestedKey, Distribution], Tensor]) -> dict[NestedKey, Tensor]:
        """`[*batch]` for each head: its `term`, or 0 if unused, averaged over what its ancestors choose."""
        found: dict[NestedKey, Tensor] = {}
        probs: dict[NestedKey, Tensor] = {}
        for name in self._parts:
            dist, chance = self._all_cases(name), self._structure.chance_of_use(name, probs)
            each = term(name, dist)
            if chance is not None:  # an impossible case may have an infinite term
                each = chance * keep(chance != 0, _summed(each, chance.shape))
            found[self._keys[name]] = _summed(each, self.batch_shape)
            if name in self._counts:
                probs[name] = part.probs_of(dist)
        return found

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "MaskedComposite":
        shape, ndim, new = tuple(batch_shape), len(self.batch_shape), copy(self)

        def expanded(x: Any) -> Any:
            return x.expand((*shape, *x.shape[ndim:])) if isinstance(x, Tensor) else x

        parts = self._parts.values()
        new._set_up(
            [x._replace(arguments={k: expanded(v) for k, v in x.arguments.items()}) for x in parts], shape
        )
        new._valid = expanded(self._valid)
        return new

    def __repr__(self) -> str:
        heads = ", ".join(map(label, self._keys.values()))
        return f"MaskedComposite({heads}, batch: {list(self.batch_shape)})"


@register_kl(MaskedComposite, MaskedComposite)
def _kl(p: MaskedComposite, q: MaskedComposite) -> Tensor:
    """`[*batch]`, by the chain rule."""
    if p._structure[1:] != q._structure[1:] or p._counts != q._counts or p.batch_shape != q.batch_shape:
        raise ShapeError(
            f"p is {p} and q is {q}, with other heads, parents or rows.",
            fix="Build both with the same distribution_map, when and given, on the same batch.",
        )
    return _total(p._expected(lambda name, dist: part.divergence_of(dist, q._all_cases(name))), p.batch_shape)


def _arguments(params: TensorDictBase, name: NestedKey) -> dict[str, Any]:
    own = params.get(name, None) if isinstance(params, TensorDictBase) else None
    if not isinstance(own, TensorDictBase):
        raise ShapeError(
            f"params holds no arguments for the head {label(name)}.",
            fix=f"Write each under the head's name, as in {join('params', name, 'logits')}.",
            entry=label(name),
        )
    found = dict(own.items())
    for key, argument in found.items():
        if not isinstance(argument, Tensor) and is_non_tensor(argument):
            raise ShapeError(
                f"The argument {key} of the head {label(name)} is {own[key]!r}, and not a tensor.",
                fix="Check that the batch has each of the network's in_keys, and give any constant in "
                "extra_kwargs.",
                entry=label(name),
            )
    return found


def _count(name: NestedKey, dist: Distribution) -> int:
    if (count := part.choices(dist)) is None:
        raise ShapeError(
            f"Other heads depend on {label(name)}, but a {type(dist).__name__} does not pick one of "
            "several values.",
            fix="Make each parent a MaskedCategorical or a MaskedOneHotCategorical.",
            entry=label(name),
        )
    return count


def _summed(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor.flatten(len(shape)).sum(-1) if tensor.ndim > len(shape) else tensor


def _total(terms: Mapping[NestedKey, Tensor], shape: Shape) -> Tensor:
    first, *others = [_summed(x, shape) for x in terms.values()]
    return sum(others, first)
