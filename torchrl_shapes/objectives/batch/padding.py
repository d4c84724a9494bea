"""Runs networks on a batch with excluded rows, whose `0 * NaN` must not reach the weights.

A row-wise network gets copies of a valid row. Any other may need an excluded row, as attention needs its
bias, and so gets what the user stored, with 0 for NaN.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from math import inf
from typing import Any, TypeVar

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from ..._private import has_values, is_parameter, own_buffers, saved_tensor_hooks, submodules, version
from ..._tensors import PADDING, any_agent, join, keep, label, lookup, ragged, rows_for, written
from ...errors import ShapeError
from ...values import is_free_to_read, may_check
from .networks import BATCH_NORMS
from .plan import KeyTree

# The scale of the data is the user's, so no fixed bound would do. Real rows are not this far from valid ones.
_HUGE = 1e6
_LARGEST = 1e18
_Result = TypeVar("_Result")
_Run = Callable[[TensorDictBase], Any]
_Place = tuple[TensorDictBase, tuple[str, ...], Tensor, Tensor]


def _places(data: TensorDictBase, valid: Tensor, ndim: int, keys: KeyTree, at: Any = ()) -> Iterator[_Place]:
    """Each tensor among `keys`, with what holds it, its path and `valid`. Unlike agents come one by one."""
    for key in list(data.keys()) if keys is None else keys:
        entry = lookup(data, key)
        if isinstance(entry, Tensor):
            if entry.device == valid.device and not entry.is_nested and entry.numel():
                yield data, (*at, key), entry, valid
        elif isinstance(entry, TensorDictBase) and not is_non_tensor(entry):
            yield from _places(entry, valid, ndim, None if keys is None else keys[key], (*at, key))
        elif entry is None and isinstance(data, LazyStackedTensorDict) and data.stack_dim >= ndim:
            team = any_agent(valid, tuple(data.shape[:ndim]))
            for index, part in enumerate(data.tensordicts):
                own = valid.select(data.stack_dim, index) if valid.shape == data.shape else team
                yield from _places(part, own, ndim, {key: None}, at)


def _zero_unless(is_fine: Tensor, tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor`, with 0 wherever it is not fine outside `rows`."""
    is_kept = is_fine.reshape(rows.numel(), -1) | rows.reshape(-1, 1)
    return torch.where(is_kept.view(tensor.shape), tensor, 0)


def _floats(data: TensorDictBase, valid: Tensor, keys: KeyTree = None) -> list[_Place]:
    """The `_places` of the float tensors, each with its own `rows_for`."""
    found = [place for place in _places(data, valid, data.ndim, keys) if place[2].is_floating_point()]
    return [(holder, path, x, rows_for(own, x, tuple(data.batch_size))) for holder, path, x, own in found]


def with_valid_row(tensor: Tensor, kept: Tensor, source: Tensor | None = None, fill: int = 1) -> Tensor:
    """`tensor`, with a row of `source`, or else of `kept`, in each other row. With none, that is `fill`."""
    if not tensor.numel():
        return tensor
    table = tensor.reshape(kept.numel(), -1)
    has_any, first = (kept if source is None else source).reshape(-1).max(0, keepdim=True)
    row = keep(has_any, table.detach().index_select(0, first), fill)
    return torch.where(kept.reshape(-1, 1), table, row).reshape(tensor.shape)


def without_nan(data: TensorDictBase, valid: Tensor, keys: KeyTree = None) -> TensorDictBase:
    """A shallow copy of `data` for any network: NaN is 0 in the rows that `valid [*S]` excludes."""
    for holder, path, x, own in _floats(data := data.copy(), valid, keys):
        if not is_free_to_read(x) or x.detach().sum().isnan():
            holder.set(path[-1], _zero_unless(x == x, x, own))
    return data


def needed_steps(
    data: TensorDictBase, valid: Tensor, looks_back: bool, needs_steps: bool, time: int | None = None
) -> Tensor | None:
    """Bool `[*batch]`: the steps that a return runs through, or a state. None if only valid ones matter."""
    if not (looks_back or needs_steps):
        return None
    team, mask = any_agent(valid, batch := tuple(data.batch_size)), data.get(PADDING, None)
    real = torch.ones_like(team) if mask is None else team | any_agent(mask.bool(), batch)
    if not (looks_back and batch):
        return real
    time = time if time is not None else data.names.index("time") if "time" in data.names else -1
    return real.flip(time).cumsum(time).flip(time) > 0


def with_copies(
    data: TensorDictBase, valid: Tensor, needed: Tensor | None, keys: KeyTree = None, masks: Container = ()
) -> TensorDictBase:
    """A shallow copy of `data` for row-wise networks: each step that `valid [*S]` excludes is a valid one.

    The steps `needed [*batch]` stay, and so do the excluded agents of a valid step. There 0 replaces only
    what no layer can take: NaN, a number whose square overflows, and a negative index.
    """
    data, batch = data.copy(), tuple(data.batch_size)
    for holder, path, x, own in _places(data, valid, len(batch), keys):
        if path[-1] == "is_init" or join(path) in masks:  # a copied start would split a row
            continue
        team = any_agent(own, batch)
        if (needed is not None or team is not own) and x.dtype.is_signed:
            is_fine = x.abs() < _LARGEST if x.is_floating_point() else x >= 0
            x = _zero_unless(is_fine, x, rows_for(own, x, batch))
        holder.set(path[-1], with_valid_row(x, team if needed is None else needed, team, fill=0))
    return data


def guarded(
    network: object, run: Callable[[], _Result], data: TensorDictBase, valid: Tensor, flags: list[Tensor]
) -> _Result:
    """`run()`, in which `network` gets the excluded rows of `data` as stored.

    Their infinities reach no gradient. If they swamp a batch norm, its statistics are put back, and that is
    an error or one of the `flags`.
    """
    norms = [x for x in submodules(network) if isinstance(x, BATCH_NORMS) and x.training]
    tables = _floats(data, valid) if norms else []
    kept = [[x.clone() for _, x in own_buffers(norm)] for norm in norms if tables]
    with _finite_saved_tensors() if has_values(valid) and torch.is_grad_enabled() else nullcontext():
        out = run()
    if not tables:
        return out
    sizes = [(x.detach().abs().float().reshape(at.numel(), -1), at.reshape(-1, 1)) for *_, x, at in tables]
    scale = 1 + torch.stack([torch.where(rows & (x < inf), x, 0).max() for x, rows in sizes]).max()
    is_huge = torch.stack([(~rows & (x > _HUGE * scale)).any() for x, rows in sizes])
    # An attention bias that only hides rows leaves the variances alone. With none kept, we cannot tell.
    limit, unknown = (_HUGE**0.25 * scale) ** 2, is_huge.new_zeros(())
    pairs = list(zip(norms, kept, strict=True))
    is_calm = [(own_buffers(norm)[1][1] - old[1] < limit).all() if old else unknown for norm, old in pairs]
    is_swamped = is_huge.any() & ~torch.stack(is_calm).all()
    for norm, old in pairs:
        for (_, buffer), before in zip(own_buffers(norm), old, strict=True):
            buffer.data.copy_(torch.where(is_swamped, before, buffer))
    if not may_check(is_swamped):
        flags.append(is_swamped)
    elif is_swamped:
        name = label(join(tables[int(is_huge.byte().argmax())][1]))
        raise ShapeError(
            f"{name} is infinite or huge in excluded rows, and a batch norm in training mode counts those.",
            fix="Replace it with a LayerNorm. Store 0 in them only if its statistics may count those zeros.",
            entry=name,
        )
    return out


def _finite_saved_tensors() -> AbstractContextManager[object]:
    """An excluded row's gradient of 0 then meets only finite numbers. Any outer hooks still run."""
    outer = saved_tensor_hooks()

    def pack(x: Tensor) -> tuple[Any, int, bool]:
        is_dense = x.layout == torch.strided and not x.is_nested and x.numel() > 0
        is_activation = is_dense and x.is_floating_point() and x.itemsize > 1 and not is_parameter(x)
        return x.detach() if outer is None else outer[0](x), version(x), is_activation

    def unpack(packed: tuple[Any, int, bool]) -> Tensor:
        x = packed[0] if outer is None else outer[1](packed[0])
        if outer is None and version(x) != packed[1]:  # under hooks, autograd does not look
            raise RuntimeError(
                f"A tensor {list(x.shape)} saved for backward was modified by an inplace operation."
            )
        if not packed[2]:
            return x
        # With the same strides, which fused attention requires, and which keep an expanded tensor small.
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        return x.as_strided((span,), (1,)).nan_to_num().as_strided(x.shape, x.stride())

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def run_as_stored(
    network: Any, run: _Run, data: TensorDictBase, valid: Tensor, needs_steps: bool, flags: list[Tensor]
) -> Any:
    """`run(data)`, for a network that is not row-wise."""
    twice = partial(_at_most_twice, network, run, data, valid, needs_steps)
    return guarded(network, twice if is_free_to_read(valid) else lambda: run(data), data, valid, flags)


def _at_most_twice(network: Any, run: _Run, data: TensorDictBase, valid: Tensor, needs_steps: bool) -> Any:
    """No input shows that a network divides by a row of zeros, or cannot look up an index of -1.

    So if it raises, or gives NaN in excluded rows alone, it runs again on copies of a valid row. That run
    counts only if it changes no number that the first gave a valid row.
    """

    def outputs(before: TensorDictBase, after: TensorDictBase, result: Any) -> list[Tensor]:
        after = result if isinstance(result, TensorDictBase) else after
        found = [*written(before, after).values(), *(result if isinstance(result, tuple) else [result])]
        found = [x.detach() for x in found if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
        return [x.movedim(0, -1) for x in found] if after.ndim > data.ndim else found  # an ensemble's axis

    def in_valid_rows(found: list[Tensor]) -> list[Tensor]:
        size, kept = tuple(data.batch_size), []
        for x in found:
            own = rows_for(valid, x, size) if x.shape[: len(size)] == size else valid.new_ones(1)
            kept.append(x.reshape(own.numel(), -1)[own.flatten()].flatten())
        return kept

    given, undo, wanted = data.copy(), _restorer(network), None
    with suppress(IndexError, RuntimeError, ValueError):  # a fault that is not the padding's comes again
        found = outputs(given, data, first := run(data))
        if all(x.max() < inf for x in found) or not all((x < inf).all() for x in in_valid_rows(found)):
            return first
        wanted, redo = in_valid_rows(found), _restorer(network)
    for key in getattr(network, "in_keys", ()):
        if getattr(lookup(data, key), "is_nested", False):  # its rows cannot be replaced
            raise ragged(label(key), "is a jagged tensor, on which the network fails in a batch with padding")
    undo()
    needed = needed_steps(data, valid, data.ndim > 1 or "is_init" in data, needs_steps)
    copies = with_copies(given, valid, needed)
    for holder, path, x, own in _floats(copies, valid):  # the steps that stayed may be blank too
        is_real = x.reshape(*own.shape, -1).ne(0).any(-1)
        if (is_real | ~own).all():  # else zeros are usual here, as in a recurrent state
            holder.set(path[-1], with_valid_row(x, own | is_real, own))
    before = copies.copy()
    found = in_valid_rows(outputs(before, copies, second := run(copies)))
    if wanted is not None and not all(map(partial(torch.allclose, atol=1e-6), found, wanted)):
        redo()
        return first
    data.update(written(before, copies))
    return data if second is copies else second


def _restorer(network: object) -> Callable[[], None]:
    """A function that takes the random generator and the buffers of `network` back to where they are now."""
    generator = torch.get_rng_state()
    buffers = [
        (x, *named, named[1].detach().clone()) for x in submodules(network) for named in own_buffers(x)
    ]

    def restore() -> None:
        torch.set_rng_state(generator)
        for module, name, buffer, old in buffers:
            buffer.data.copy_(old)
            setattr(module, name, buffer)

    return restore
