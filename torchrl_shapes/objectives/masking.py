"""Makes the rows that a loss mask excludes safe to run networks on: `0 * NaN` would reach the weights.

Such a row may hold what no real step does: NaN, infinity, and numbers that overflow. All of these count as
non-finite here.
"""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from .._tensors import PADDING, any_agent, keep, parts, stacked, written
from ..shapes import Shape, squeezed
from ..values import is_free_to_read

# The scale of the data is the user's, so no fixed bound would do. Real rows are not this far from valid ones.
_OVERFLOW_FACTOR = 1e6
_Result = TypeVar("_Result")


class Cleaning(NamedTuple):
    """What may be done to excluded rows."""

    # Rows that only a network which reads ahead or across rows could need become copies of a valid one.
    replace: bool
    # Returns are still to be computed through the excluded rows.
    needs_steps: bool = True
    # A user's method computes the loss, and may read an entry in an excluded row.
    for_user: bool = False
    # The entries and groups that the loss and its networks read, or None if that is unknown.
    reads: frozenset[NestedKey] | None = None

    def covers(self, key: NestedKey) -> bool:
        if self.reads is None or key in self.reads:
            return True
        return not isinstance(key, str) and self.covers(key[0] if len(key) == 2 else key[:-1])


def clean(
    data: TensorDictBase,
    masks: Mapping[NestedKey, Tensor],
    valid: Tensor,
    cleaning: Cleaning,
    read: Container[NestedKey] = (),
) -> tuple[dict[NestedKey, Tensor], Tensor | None]:
    """The tensors of `data`, such that the rows that `valid [*S]` excludes are harmless.

    Such a row may be a real input, as a burn-in step or a dead agent's observation is, so unless it is
    replaced only what is not finite becomes 0. The second result is `valid`, or None if they were all
    replaced. `read` are the entries that the loss computes with.
    """
    batch, cleaned, free = tuple(data.batch_size), {}, is_free_to_read(valid)
    team, source, any_kept = any_agent(valid, batch), None, None
    all_replaced = False
    if cleaning.replace:
        kept = _kept_rows(data, masks, team, cleaning.needs_steps)
        source, any_kept = _sources(team, kept, free)
        all_replaced = free and any_kept is None and (kept is valid or not keep(kept, ~valid).any())
    for key, tensor in stacked(data):
        if not cleaning.covers(key) or tensor.device != valid.device or not tensor.numel():
            continue
        if key in masks or parts(key)[-1] == "is_init":  # a copied start makes a recurrent module split rows
            continue
        if not all_replaced and tensor.is_floating_point():
            per_agent = squeezed(tensor.shape)[: len(squeezed(valid.shape))] == squeezed(valid.shape)
            zero = _zero_non_finite if cleaning.replace or key in read else _zero_nan
            tensor = zero(tensor, valid if per_agent else team)
        if source is not None:
            tensor = keep(any_kept, _take(tensor, source, len(batch)))
        cleaned[key] = tensor
    return cleaned, None if all_replaced else valid


def _sources(team: Tensor, kept: Tensor, is_free: bool) -> tuple[Tensor, Tensor | None]:
    """The flat row that each is to hold: its own if `kept`, else a valid one.

    The second result is whether any row is kept, or None if that is certain.
    """
    if is_free and (flags := team.numpy().ravel())[best := flags.argmax()]:  # NumPy is faster on a few rows
        return torch.from_numpy(np.where(kept.numpy().ravel(), np.arange(len(flags)), best)), None
    first = (2 * team + kept).flatten().byte().argmax()
    return torch.where(kept.flatten(), torch.arange(team.numel(), device=team.device), first), kept.any()


def rows_of(valid: Tensor | None, tensor: Tensor, batch: Shape) -> Tensor | None:
    """`valid [*S]`, or `[*batch]` for a tensor that has no agent axes."""
    return valid if valid is None or tensor.shape[: valid.ndim] == valid.shape else any_agent(valid, batch)


def _take(tensor: Tensor, rows: Tensor, ndim: int) -> Tensor:
    if ndim == 1:
        return tensor.index_select(0, rows)
    return tensor.reshape(len(rows), -1).index_select(0, rows).view_as(tensor)


def _kept_rows(
    data: TensorDictBase, masks: Mapping[NestedKey, Tensor], team: Tensor, needs_steps: bool
) -> Tensor:
    """Bool `[*batch]`: the rows that may affect a valid one, in a network that only looks back."""
    batch = tuple(data.batch_size)
    are_single_steps = len(batch) == 1 and data.get("is_init", None) is None
    if are_single_steps and not needs_steps:
        return team
    real = any_agent(masks[PADDING], batch) if PADDING in masks else torch.ones_like(team)
    if are_single_steps or not batch:
        return real
    time = data.names.index("time") if "time" in data.names else -1
    return real.flip(time).cumsum(time).flip(time) > 0


def _zero_non_finite(tensor: Tensor, valid: Tensor) -> Tensor:
    table, used = tensor.reshape(valid.numel(), -1), valid.reshape(-1, 1)
    size = table.detach().abs().float()
    limit = _OVERFLOW_FACTOR * (1 + torch.where(used & (size < inf), size, 0).max())
    return torch.where(used | (size < limit), table, 0).reshape(tensor.shape)


def _zero_nan(tensor: Tensor, valid: Tensor) -> Tensor:
    """For an unknown network, `-inf` or a huge number may mark what it is not to attend to."""
    table = tensor.reshape(valid.numel(), -1)
    return torch.where(valid.reshape(-1, 1) | (table < inf), table, 0).reshape(tensor.shape)


def without_non_finite(data: TensorDictBase, valid: Tensor, is_row_wise: bool) -> TensorDictBase:
    """A shallow copy of `data` whose padding has no NaN, and for a row-wise network nothing non-finite."""
    cleaned = data.copy()
    for key, tensor in stacked(data):
        if tensor.device != valid.device:
            continue
        if not tensor.is_floating_point():
            if is_row_wise and tensor.dtype != torch.bool:
                cleaned.set(key, keep(valid, tensor))
        elif not is_free_to_read(tensor) or not tensor.detach().sum().isfinite():
            cleaned.set(key, keep(valid, tensor) if is_row_wise else _zero_nan(tensor, valid))
    return cleaned


def run_despite_padding(
    network: Callable[[TensorDictBase], _Result],
    data: TensorDictBase,
    masks: Mapping[NestedKey, Tensor],
    valid: Tensor,
    cleaning: Cleaning,
) -> _Result:
    """`network(data)`, and if that fails, again with a valid row in place of each excluded one."""
    if not is_free_to_read(valid):  # a failure then surfaces as it is
        return network(data)

    def attempt(inputs: TensorDictBase) -> tuple[_Result, bool]:
        before, out = inputs.copy(), network(inputs)
        return out, _is_sound(before, out if isinstance(out, TensorDictBase) else inputs)

    given, first = data.copy(), None
    with suppress(IndexError, RuntimeError, ValueError):  # a fault that is not the padding's comes again
        first, is_done = attempt(data)
        if is_done:
            return first
    given.update(clean(given, masks, valid, cleaning._replace(replace=True, reads=None))[0])
    before = given.copy()
    second, is_done = attempt(given)
    if first is not None and not is_done:
        return first
    data.update(written(before, given))
    return data if second is given else second


def _is_sound(before: TensorDictBase, after: TensorDictBase) -> bool:
    """Whether what a network wrote is finite. Scores may hold `-inf`, unless the inputs held it too."""
    outputs = [x for x in written(before, after).values() if x.is_floating_point() and not x.isfinite().all()]
    if not outputs:
        return True
    return all(bool((x < inf).all()) for x in outputs) and not any(
        x.isneginf().any() for x in _floats(before)
    )


def _floats(data: TensorDictBase) -> list[Tensor]:
    return [x for _, x in stacked(data) if x.is_floating_point()]


class GuardGradient(torch.autograd.Function):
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
