"""Makes the rows that a loss mask excludes safe to run networks on: `0 * NaN` would reach the weights.

Such a row may be a real input, as a burn-in step or a dead agent's observation is. So it stays as it is, but
for the numbers that no real step holds. Where no network can need it, it becomes a copy of a valid row.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NestedKey, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor, nn

from .._private import own_buffers, submodules
from .._tensors import PADDING, any_agent, keep, label, lookup, parts, ragged, stacked, written
from ..shapes import Shape, squeezed
from ..values import is_free_to_read

# The scale of the data is the user's, so no fixed bound would do. Real rows are not this far from valid ones.
_OVERFLOW_FACTOR = 1e6
# Its exponential is exactly 0, and it stays finite in half precision, so its product with 0 is never NaN.
FINITE_NEG_INF = -1e4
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
    # A network may be hiding rows with huge numbers, and has no batch norm that they would swamp.
    keeps_sign: bool = False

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

    The second result is `valid`, or None if they were all replaced. `read` are the entries that the loss
    computes with.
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
            tensor = _finite(
                tensor, _rows_for(tensor, valid, team), keeps_sign=cleaning.keeps_sign and key not in read
            )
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


def _finite(tensor: Tensor, valid: Tensor, keeps_sign: bool) -> Tensor:
    """`tensor`, with 0 in place of NaN, infinity and numbers that may overflow, in the excluded rows.

    A network may hide a row with such a number, as in an attention bias. With `keeps_sign` it still does.
    """
    used = valid.reshape(-1, 1)
    table = tensor.reshape(len(used), -1)
    if is_free_to_read(table) and all(abs(x.item()) < _OVERFLOW_FACTOR for x in table.detach().aminmax()):
        return tensor
    size = table.detach().abs().to(torch.promote_types(table.dtype, torch.float32))
    scale = 1 + torch.where(used & (size < inf), size, 0).max()
    large = (-FINITE_NEG_INF * scale).clamp(max=torch.finfo(table.dtype).max).to(table.dtype)
    filler = table.detach().nan_to_num(0).sign() * large if keeps_sign else table.new_zeros(())
    return torch.where(used | (size < _OVERFLOW_FACTOR * scale), table, filler).reshape(tensor.shape)


def with_valid_row(tensor: Tensor, kept: Tensor, source: Tensor | None = None) -> Tensor:
    """`tensor`, with the first row of `source`, or else of `kept`, in each row that is not `kept`."""
    if not tensor.numel():
        return tensor
    table, source = tensor.reshape(kept.numel(), -1), (kept if source is None else source).reshape(-1)
    row = keep(source.any(), table.detach().index_select(0, source.byte().argmax(0, keepdim=True)), 1)
    return torch.where(kept.reshape(-1, 1), table, row).reshape(tensor.shape)


def _floats(
    data: TensorDictBase, valid: Tensor, ndim: int, only_ragged: bool
) -> Iterator[tuple[TensorDictBase, str, Tensor, Tensor]]:
    """Each float tensor, with what holds it, its key and its valid rows. Unlike agents come one by one."""
    team = any_agent(valid, tuple(data.shape[:ndim]))
    for key in list(data.keys()):
        entry = lookup(data, key)
        if isinstance(entry, TensorDictBase) and not is_non_tensor(entry):
            yield from _floats(entry, valid, ndim, only_ragged)
        elif entry is None and isinstance(data, LazyStackedTensorDict) and data.stack_dim >= ndim:
            for at, part in enumerate(data.tensordicts):
                if _has_floats(tensor := lookup(part, key)):
                    yield (
                        part,
                        key,
                        tensor,
                        valid.select(data.stack_dim, at) if valid.shape == data.shape else team,
                    )
        elif not only_ragged and _has_floats(entry):
            yield data, key, entry, _rows_for(entry, valid, team)


def _has_floats(entry: object) -> bool:
    return (
        isinstance(entry, Tensor)
        and entry.is_floating_point()
        and not entry.is_nested
        and bool(entry.numel())
    )


def _rows_for(tensor: Tensor, valid: Tensor, team: Tensor) -> Tensor:
    return valid if squeezed(tensor.shape)[: len(squeezed(valid.shape))] == squeezed(valid.shape) else team


def clean_ragged(data: TensorDictBase, valid: Tensor, keeps_sign: bool) -> None:
    """`clean`, in the shallow copy `data`, for the entries whose size differs between agents."""
    for holder, key, tensor, rows in _floats(data, valid, data.ndim, only_ragged=True):
        holder.set(key, _finite(tensor, rows, keeps_sign))


def without_padding(
    data: TensorDictBase, masks: Mapping[NestedKey, Tensor], valid: Tensor, needs_steps: bool
) -> TensorDictBase:
    """Put a valid row in place of each excluded one that is blank or not needed. `data` is our copy."""
    data.update(clean(data, masks, valid, Cleaning(True, needs_steps))[0])
    for holder, key, tensor, rows in _floats(data, valid, data.ndim, only_ragged=False):
        is_real = tensor.detach().reshape(*rows.shape, -1).ne(0).any(-1)
        if (is_real | ~rows).all():  # else zeros are usual here, as in a recurrent state
            holder.set(key, with_valid_row(tensor, rows | is_real, rows))
    return data


def without_non_finite(
    data: TensorDictBase, valid: Tensor, is_row_wise: bool, keeps_sign: bool = False
) -> TensorDictBase:
    """A shallow copy of `data` for a critic, whose rows stay in place. A row-wise one gets indices of 0."""
    cleaned = data.copy()
    for holder, key, tensor, rows in _floats(cleaned, valid, data.ndim, only_ragged=False):
        if tensor.device == valid.device:
            holder.set(key, _finite(tensor, rows, keeps_sign))
    for key, tensor in stacked(data) if is_row_wise else ():
        if tensor.device == valid.device and not tensor.is_floating_point() and tensor.dtype != torch.bool:
            cleaned.set(key, keep(valid, tensor))
    return cleaned


def run_despite_padding(
    network: nn.Module | None,
    run: Callable[[TensorDictBase], _Result],
    data: TensorDictBase,
    replaced: Callable[[TensorDictBase], TensorDictBase],
) -> _Result:
    """`run(data)`, or `run(replaced(data))` if that raises or writes NaN or infinity.

    No input shows that a network divides by a row of zeros, or cannot look up an index of -1. And one that
    reads across rows needs them as they are. The first run leaves no trace in the buffers of `network`.
    """
    given, generator = data.copy(), torch.get_rng_state()
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in submodules(network)
        for name, buffer in own_buffers(module)
    ]
    with suppress(IndexError, RuntimeError, ValueError):  # a fault that is not the padding's comes again
        first = run(data)
        new = written(given, first if isinstance(first, TensorDictBase) else data)
        outputs: list[Any] = [*new.values(), *(first if isinstance(first, tuple) else [first])]
        if all(x.detach().max() < inf for x in outputs if _has_floats(x)):
            return first
    for key in getattr(network, "in_keys", ()):
        if getattr(lookup(data, key), "is_nested", False):  # its rows cannot be replaced
            raise ragged(label(key), "is a jagged tensor, on which the network fails in a batch with padding")
    torch.set_rng_state(generator)
    for module, name, buffer, old in buffers:
        buffer.data.copy_(old)
        setattr(module, name, buffer)
    before = (given := replaced(given)).copy()
    second = run(given)
    data.update(written(before, given))
    return data if second is given else second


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
