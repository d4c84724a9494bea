"""Reads a distribution's parameters in the shapes that the stored action asks for."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from ..._tensors import aligned_rows, any_agent, keep, label, regular, spread
from ...distributions.base import MaskedDistribution
from ...errors import ShapeError
from ...shapes import Shape, fit, squeezed, width
from ..batch.align import Batch, action_mask, meet
from ..batch.layout import not_an_index
from ..batch.networks import kind_of
from ..batch.padding import with_valid_row
from ..batch.plan import Entry

# Parameters that are known to hold one number for each component of an action.
_ELEMENTWISE = ("loc", "scale", "concentration", "concentration0", "concentration1", "rate", "df", "param")
# Its exponential is exactly 0, and it stays finite in half precision, so its product with 0 is never NaN.
FINITE_NEG_INF = -1e4
Keys = Mapping[str, NestedKey]  # the entry of each argument


class _GuardGradient(torch.autograd.Function):
    """The identity, but a gradient that is not finite becomes 0 where `valid` is False."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, valid: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0] | grad.isfinite(), grad, 0), None


def guarded(batch: Batch, output: Tensor, size: Shape) -> Tensor:
    """A network's `output [*S, ...]`, safe from the NaN that the loss's maths may make in excluded rows."""
    whole = batch.whole or batch
    is_cleaned = whole.plan.is_row_wise and not batch.for_user
    if whole.critic_rows is None or not output.requires_grad or is_cleaned:
        return output
    valid, own = batch.valid_in(size), whole.plan.batch
    if valid is None and size[1:] == own:  # an ensemble's
        valid = whole.critic_rows.expand(size[:1] + whole.critic_rows.shape)
    elif valid is None and prod(size) == prod(own):
        # A copy that lost the masks. A wrong guess costs nothing, as finite gradients are never changed.
        valid = any_agent(whole.critic_rows, own).reshape(size)
    if valid is None:
        return output
    return _GuardGradient.apply(output, spread(aligned_rows(valid, output, size), output))


def stored_parameters(batch: Batch, data: TensorDictBase, keys: Keys) -> dict[str, Any]:
    """The entries of `data` at `keys` in their own shapes, with a valid row's in place of mere padding."""
    size = tuple(data.batch_size)
    valid, params = batch.scored_in(size), _read(batch, data, keys)
    for name, x in params.items():
        if valid is not None and isinstance(x, Tensor) and x.numel():
            params[name] = _without_padding(x, valid, any_agent(valid, size))
    return params


def _without_padding(x: Tensor, valid: Tensor, team: Tensor) -> Tensor:
    """A user's code may read across agents, so what an excluded agent really holds must stay."""
    x, own, rows = with_valid_row(x, team), squeezed(x.shape), squeezed(valid.shape)
    if valid.numel() == team.numel() or own[: len(rows)] != rows:
        return x
    table, used = x.reshape(valid.numel(), -1), valid.reshape(-1, 1)
    if table.requires_grad:
        table = _GuardGradient.apply(table, used)
    is_blank = ((table == 0) | (table == -1) | (table <= FINITE_NEG_INF)).all(-1, keepdim=True)
    if own == rows:  # a scale for each agent is replaced, but not a flag, or a vector of the team's
        is_blank = is_blank & ~(used & (table <= 0)).any() & (used & (table != 1)).any()
    return with_valid_row(table, used | ~is_blank, used).reshape(x.shape)


def without_stray_axes(params: Mapping[str, Any], size: Shape, agents: Shape) -> dict[str, Any]:
    """`params`, less each size-1 axis between the rows and the last axis."""

    def shape(x: Tensor) -> Shape:
        rest = tuple(x.shape[len(size) :])
        own = squeezed(rest[:-1])
        has_agents = own[: len(squeezed(agents))] == squeezed(agents)
        return size + (agents + own[len(squeezed(agents)) :] if has_agents else own) + rest[-1:]

    stray = {name: x for name, x in params.items() if isinstance(x, Tensor) and 1 in x.shape[len(size) : -1]}
    return {**params, **{name: x.reshape(shape(x)) for name, x in stray.items()}}


def _read(batch: Batch, data: TensorDictBase, keys: Keys) -> dict[str, Any]:
    params, size = {name: regular(data, at) for name, at in keys.items()}, tuple(data.batch_size)
    tensors = {name: x for name, x in params.items() if isinstance(x, Tensor) and batch.for_user}
    return params | {name: guarded(batch, x, size) for name, x in tensors.items()}


def aligned_parameters(
    batch: Batch, data: TensorDictBase, keys: Keys, key: NestedKey, cls: Any, mask_as_bool: bool = True
) -> dict[str, Any]:
    """The arguments of `cls` for the action `key`, read from `data` at `keys`."""
    action, size = batch.plan.action(key), tuple(data.batch_size)
    params, valid = _read(batch, data, keys), batch.scored_in(size)
    tensors = {name: x for name, x in params.items() if isinstance(x, Tensor)}
    if "temperature" in tensors and isinstance(cls, type) and issubclass(cls, MaskedDistribution):
        rows = meet(batch, keys["temperature"], tensors.pop("temperature"), size, action.agents, ())
        params["temperature"] = keep(valid, rows, 1)
    scores = "logits" if "logits" in tensors else "probs"
    if scores not in tensors:
        is_unsummed = not batch.plan.sums_log_probs and kind_of(cls) == "other"
        if is_unsummed and _is_one_number(tensors, size, action):
            action = action._replace(event=())
        for name, tensor in tensors.items():
            aligned = _align_continuous(batch, name, keys[name], tensor, size, action)
            params[name] = tensor if aligned is None else _filled(valid, aligned, size, action)
        return params

    def own_axes(name: str) -> int:
        return len(squeezed(tensors[name].shape[len(size) :])) - len(squeezed(action.agents))

    if kind_of(cls) in ("joint", "other") and own_axes(scores) > 1:  # such as heads under `Independent`
        return params | {name: _filled(valid, tensor, size, action) for name, tensor in tensors.items()}

    def classes(name: str) -> int:
        return width(tensors[name].shape, size, action.agents)

    n = classes(scores)
    legal = next((name for name in ("mask", "bitmask") if name in tensors), "indices")
    # Agents may share logits only if their masks show that they are agents.
    share = legal in tensors and own_axes(legal) > 0
    if kind_of(cls) == "index" and n > 1 and not share and not own_axes(scores):
        other = f"the batch of {label(keys[scores])} {list(tensors[scores].shape)}"
        raise not_an_index(key, batch.plan.shape(action), other)
    aligned = meet(batch, keys[scores], tensors[scores], size, action.agents, (n,), share)
    params[scores] = keep(valid, aligned, 1)
    if "mask" in tensors:
        given = keys["mask"], tensors["mask"], size, action.agents
        mask = action_mask(batch, *given, n) if mask_as_bool else meet(batch, *given, (n,))
        params["mask"] = keep(valid, mask, 1)
    for name, fill in ("bitmask", -1), ("indices", 0):
        if name in tensors:
            listed = meet(batch, keys[name], tensors[name], size, action.agents, (classes(name),))
            params[name] = keep(valid, listed, fill)
    return params


def _is_one_number(params: Mapping[str, Tensor], size: Shape, action: Entry) -> bool:
    """Whether the policy has no axis for an action of width 1, so that its log-prob has none either."""
    return action.event == (1,) and next(iter(params.values())).shape == (*size, *action.agents)


def _filled(valid: Tensor | None, tensor: Tensor, size: Shape, action: Entry) -> Tensor:
    """Ones in the excluded rows: they are a valid location, scale, logit or mask."""
    rows = (*size, *action.agents)
    return keep(valid if tensor.shape[: len(rows)] == rows else None, tensor, 1)


def _align_continuous(
    batch: Batch, name: str, key: NestedKey, tensor: Tensor, size: Shape, action: Entry
) -> Tensor | None:
    """Return a parameter as `[*S, *event]` or `[*S, 1]`, or None if it has a form of its own."""
    rest, agents = squeezed(tensor.shape[len(size) :]), squeezed(action.agents)
    if name not in _ELEMENTWISE and tensor.ndim > len(size) + len(action.agents) + len(action.event):
        return None  # such as a covariance matrix, whose size-1 axes count
    if rest == agents + squeezed(action.event):
        if name == "loc" and squeezed(action.event):
            _refuse_possible_agents(batch, key, tensor, action)
        return meet(batch, key, tensor, size, action.agents, action.event)
    if name != "loc" and rest == agents:
        return meet(batch, key, tensor, size, action.agents, (1,) * len(action.event))
    if name not in ("loc", "scale") or len(rest) > len(agents) + len(action.event):
        return None  # such as the components of a mixture
    if name == "scale" and tensor.ndim == len(size) + len(action.agents) + len(action.event):
        fit(label(key), tensor.shape, size, action.agents, action.event, True)
        return tensor
    raise wrong_width(batch, label(key), tensor.shape, prod(rest[len(agents) :]), action)


def _refuse_possible_agents(batch: Batch, key: NestedKey, loc: Tensor, action: Entry) -> None:
    """`[B, k, 1]` everywhere may be one action with a stray axis, or `k` agents with one number each."""
    log_prob = batch.plan.head(action.key).log_prob
    stored = [batch.plan.shape(entry) for entry in batch.plan.entries if entry.key == log_prob]
    ends_in_one = [shape[-1] == 1 for shape in (loc.shape, batch.plan.shape(action), *stored)]
    if action.event[-1] != 1 and False not in ends_in_one and all(prod(x) == loc.numel() for x in stored):
        raise ShapeError(
            f"{label(action.key)} {list(batch.plan.shape(action))} and {label(key)} {list(loc.shape)} "
            f"can be one action of width {prod(action.event)}, or as many agents.",
            fix="For one action, squeeze the last axis. For agents, keep their entries in a nested "
            "TensorDict whose batch size includes them.",
            entry=label(action.key),
        )


def wrong_width(batch: Batch, name: str, shape: Shape, head: int, action: Entry) -> ShapeError:
    size = prod(action.event)
    return ShapeError(
        f"The policy head is {head} wide, as {name} {list(shape)} shows, but {label(action.key)} "
        f"{list(batch.plan.shape(action))} is {size} wide.",
        fix=f"Give the last layer {size} outputs for each parameter: {2 * size} before a "
        "NormalParamExtractor.",
        entry=name,
    )
