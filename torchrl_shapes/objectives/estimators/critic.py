"""Gets the value of each observation and next observation from an estimator's critic.

There are two routes: one pass with the next observations inserted, or two passes. Batches and values are in
the caller's layout.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod
from typing import TypeAlias

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, skip_existing
from torch import Tensor
from torchrl.envs import step_mdp
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import hold_out_net
from torchrl.objectives.value import ValueEstimatorBase as Estimator

from ..._tensors import any_agent, join, keep, label, rows_differ, stacked, take
from ..._versions import with_params
from ...errors import ShapeError
from ...shapes import Shape
from ...time import Fragments
from ...values import is_free_to_read
from ..batch import networks, padding
from ..batch.align import flagged
from ..batch.recurrent import in_time_order
from ..subclass import finds_order

Params: TypeAlias = TensorDictBase | None
Values = tuple[Tensor, Tensor]
Critic = Callable[[TensorDictBase], Tensor]
Route = Callable[[TensorDictBase], Values]
_PIECE = 4096  # rows for one call, so that the activations stay in the cache


def needs_order(network: TensorDictModuleBase | None) -> bool:
    """Whether we restart `network` at each fragment. One that reads ahead has no state to restart from."""
    return bool(networks.memories(network)) and not networks.is_bidirectional(network)


def values(
    estimator: Estimator, batch: TensorDictBase, fragments: Fragments, params: Params, next_params: Params
) -> Values:
    """The values of the observations under `params`, and of the next ones under `next_params`."""
    network, data = estimator.value_network, _inputs(estimator, batch)
    if 0 in batch.batch_size:
        return (_call(estimator, data),) * 2
    if fragments.starts is not None and needs_order(network):
        route = partial(_recurrent, estimator, fragments)
    elif estimator.shifted and batch.ndim:
        route = partial(_shifted, estimator, fragments)
    else:
        route = partial(_unshifted, estimator, fragments.axis)
        is_cast = torch.is_autocast_enabled("cpu") and not estimator.deactivate_vmap
        if is_cast and not _is_narrow(*network.parameters()):
            # TorchRL's `vmap` gives float32 values, and bfloat16 ones are too coarse to take differences of.
            data = data.apply(lambda x: x.float() if _is_narrow(x) else x)
            route = torch.autocast("cpu", enabled=False)(route)

    def evaluate(data: TensorDictBase) -> Values:
        with _using(params, network):
            found = route(data)
        if next_params is None or next_params is params:
            return found
        with _using(next_params, network):
            return found[0], route(data)[1]

    return _despite_padding(evaluate, network, data, fragments)


def _is_narrow(*tensors: Tensor) -> bool:
    return any(x.dtype in (torch.bfloat16, torch.float16) for x in tensors)


def next_values(estimator: Estimator, batch: TensorDictBase, fragments: Fragments, params: Params) -> Tensor:
    """The values of the next observations alone, for `value_estimate`."""
    network = estimator.value_network
    if needs_order(network):
        data, evaluate = _inputs(estimator, batch), partial(_recurrent, estimator, fragments, only_next=True)
    else:
        data, evaluate = step_mdp(batch, keep_other=False), lambda x: (_call(estimator, x.clone()),) * 2  # type: ignore[assignment]
        _require_next(network, batch, data)
    with _using(params, network):
        return _despite_padding(evaluate, network, data, fragments)[1]


def _using(params: Params, network: TensorDictModuleBase) -> AbstractContextManager[object]:
    """A context in which `network` has `params`, or else its own with no gradient."""
    if params is not None:
        return with_params(params, network)
    return hold_out_net(network) if torch.is_grad_enabled() else nullcontext()


def _inputs(estimator: Estimator, batch: TensorDictBase) -> TensorDictBase:
    keys, wanted = estimator.tensor_keys, [*estimator.value_network.in_keys]
    if skip_existing() and keys.value in batch and join("next", keys.value) in batch:
        wanted.append(keys.value)
    after = batch["next"].select(*wanted, keys.done, keys.terminated, strict=False)
    return batch.select(*wanted, "step_count", strict=False).update({"next": after})


def _despite_padding(
    evaluate: Route, network: TensorDictModuleBase, data: TensorDictBase, fragments: Fragments
) -> Values:
    if (valid := fragments.valid) is None:
        return evaluate(data)
    if networks.is_row_wise(network):
        needed = padding.needed_steps(data, valid, needs_order(network), False, fragments.axis)
        return evaluate(padding.with_copies(data, valid, needed))
    flags: list[Tensor] = []
    data = padding.without_nan(data, valid)
    value, after = padding.run_as_stored(network, evaluate, data, valid, False, flags)
    return flagged(flags, value), flagged(flags, after)


def _call(estimator: Estimator, data: TensorDictBase) -> Tensor:
    out, key = estimator.value_network(data := data.copy()), estimator.tensor_keys.value
    if (value := (out if isinstance(out, TensorDictBase) else data).get(key, None)) is None:
        raise ShapeError(
            f"The critic wrote no {label(key)}.", fix="Name its output with set_keys(value=...)."
        )
    return value


def _chunking(estimator: Estimator) -> tuple[int | None, int | None]:
    return getattr(estimator, "num_chunks", None), getattr(estimator, "value_chunk_size", None)


def _call_in_chunks(estimator: Estimator, data: TensorDictBase, dim: int | None = None) -> Tensor:
    count, size = _chunking(estimator)
    if count is None and size is None:
        return _call(estimator, data)
    dim = estimator.value_chunk_dim if dim is None else dim
    if not -data.ndim <= dim < data.ndim:
        raise ShapeError(
            f"value_chunk_dim={dim} is out of bounds for batch size {list(data.shape)}.",
            fix="Pass one of its axes.",
            entry="value_chunk_dim",
        )
    dim %= data.ndim
    chunks = data.split(size, dim) if count is None else data.tensor_split(min(count, data.shape[dim]), dim)
    return torch.cat([_call(estimator, chunk) for chunk in chunks], dim)


def _now_and_next(estimator: Estimator, data: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    keys = *estimator.value_network.in_keys, estimator.tensor_keys.value
    now, after = data.select(*keys, strict=False), data["next"].select(*keys, strict=False)
    if (is_init := now.get("is_init", None)) is not None:  # a network of the user's may restart there
        after["is_init"] = torch.maximum(is_init, after.get("is_init", is_init))
    return now, after


def _without_nan(after: TensorDictBase, now: TensorDictBase) -> TensorDictBase:
    """NaN marks a next observation that was not stored. As in TorchRL, the step's own stands in for it."""
    for key, tensor in list(stacked(after)):
        own = now.get(key, None)
        if own is None or own.shape != tensor.shape or not tensor.is_floating_point():
            continue
        if not is_free_to_read(tensor) or tensor.sum().isnan():
            after[key] = torch.where(tensor.isnan(), own, tensor)
    return after


def _needs_next(keys: Estimator.default_keys, data: TensorDictBase, cuts: Tensor) -> Tensor:
    """Bool `[*batch]`: a return stops here, and some agent bootstraps."""
    batch, done = tuple(data.batch_size), data["next", keys.done].bool()
    goes_on = ~data.get(("next", keys.terminated), done).bool()
    truncated = done & goes_on.reshape(done.shape) if done.numel() == goes_on.numel() else done
    return (any_agent(truncated, batch) | cuts) & any_agent(goes_on, batch)


def _one_pass(
    critic: Critic, now: TensorDictBase, after: TensorDictBase, slots: Tensor, axis: int, spare: int | None
) -> Values:
    """Run `critic` once, with the next observation inserted after each step of `slots` and after the last.

    Each row grows by the same number of places, at least `spare`. With None it doubles, which spares a host
    sync. The places left over hold zeros, and are marked in `"is_init"` as a new episode.
    """
    batch, length, count = tuple(now.batch_size), now.shape[axis], now.numel()
    step = torch.arange(count, device=slots.device).view(batch)
    slots = slots.long().index_fill(axis, step.new_full((1,), length - 1), 1)
    place = (slots + 1).cumsum(axis) - slots - 1
    longer = 2 * length if spare is None else max(length + spare, int(place.max()) + 2)
    source = step.new_full((*batch[:axis], longer, *batch[axis + 1 :]), -1)
    source = source.scatter(axis, place + slots, step + count).scatter(axis, place, step)

    after = now.copy().update(_without_nan(after.select(*now.keys(True, True), strict=False), now))
    data = take(torch.cat([now.reshape(-1), after.reshape(-1)]), 1, source.clamp(min=0))
    for key, tensor in list(stacked(data)):
        data[key] = keep(source >= 0, tensor, key == "is_init")
    data.names = now.names if any(now.names) else None

    value = critic(data)
    place = place.reshape(batch + (1,) * (value.ndim - len(batch))).expand(batch + value.shape[len(batch) :])
    return value.gather(axis, place), value.gather(axis, place + 1)


def _spare(estimator: Estimator, slots: Tensor, least: int) -> int | None:
    if finds_order(estimator) or (is_free_to_read(slots) and networks.is_row_wise(estimator.value_network)):
        return least
    return None


def _shifted(estimator: Estimator, fragments: Fragments, data: TensorDictBase) -> Values:
    data = fragments.arrange(data)
    ends = fragments.ends(data["next", estimator.tensor_keys.done].new_zeros(data.shape, dtype=torch.bool))
    valid = None if fragments.valid is None else fragments.arrange(fragments.valid)
    slots = keep(valid, _needs_next(estimator.tensor_keys, data, ends))
    critic = partial(_call_in_chunks, estimator, dim=None if fragments.order is None else 0)
    spare = _spare(estimator, slots, getattr(estimator, "shifted_budget", 1))
    value, next_value = _one_pass(critic, *_now_and_next(estimator, data), slots, fragments.axis, spare)
    return fragments.restore(value), fragments.restore(next_value)


def _unshifted(estimator: Estimator, axis: int, data: TensorDictBase) -> Values:
    """Two passes, or for a network whose rows are independent, one over the distinct observations.

    The network gets copies, which it may change in place.
    """
    network, (now, after) = estimator.value_network, _now_and_next(estimator, data)
    _require_next(network, now, after)
    is_whole = data.ndim and _chunking(estimator) == (None, None)
    if is_whole and networks.is_row_wise(network) and not networks.is_random(network):
        pairs = {key: (tensor, after.get(key)) for key, tensor in stacked(now)}
        if pairs and all([_are_comparable(*pair) for pair in pairs.values()]):
            return _distinct(estimator, pairs, tuple(now.batch_size), axis)
    after = _without_nan(after, now).clone()
    return _call_in_chunks(estimator, now.clone()), _call_in_chunks(estimator, after)


def _distinct(estimator: Estimator, pairs: dict[NestedKey, Values], batch: Shape, axis: int) -> Values:
    """Run the critic on each observation, and on each next one that is not the following step's."""
    count, stride = prod(batch), prod(batch[axis + 1 :])
    flat, is_new = {}, np.arange(count) >= count - stride
    for key, (now, after) in pairs.items():
        now, after = flat[key] = now.flatten(0, len(batch) - 1), after.flatten(0, len(batch) - 1)
        is_new[:-stride] |= rows_differ(after[:-stride], now[stride:]).numpy()
    rows = torch.from_numpy(np.flatnonzero(is_new))

    # The last piece takes the further rows too, since a call costs as much as hundreds of rows.
    pieces = {}
    for key, (now, after) in flat.items():
        further = after.index_select(0, rows)
        if further.is_floating_point() and further.sum().isnan():
            further = torch.where(further.isnan(), now.index_select(0, rows), further)
        pieces[key] = torch.cat([now, further]).tensor_split([*range(_PIECE, count, _PIECE)])
    values = []
    for piece in zip(*pieces.values(), strict=True):
        values.append(_call(estimator, TensorDict(dict(zip(pieces, piece, strict=True)), [len(piece[0])])))
    found = torch.cat(values)
    value, shape = found[:count], (*batch, *found.shape[1:])
    return value.reshape(shape), value.roll(-stride, 0).index_copy(0, rows, found[count:]).reshape(shape)


def _are_comparable(own: Tensor, following: Tensor) -> bool:
    is_alike = own.shape == following.shape and own.dtype == following.dtype
    return is_alike and is_free_to_read(own) and not (own.requires_grad or following.requires_grad)


def _require_next(network: TensorDictModuleBase, now: TensorDictBase, after: TensorDictBase) -> None:
    """The network would get None for a missing entry, which a default argument hides."""
    if keys := [key for key in network.in_keys if key in now and key not in after]:
        names = [label(join("next", key)) for key in keys]
        raise ShapeError(
            f"The batch has no {', '.join(names)}, which the critic needs for the next values.",
            fix="Store it, or pass shifted=True to the estimator.",
            entry=names[0],
        )


def _recurrent(
    estimator: Estimator, fragments: Fragments, data: TensorDictBase, only_next: bool = False
) -> Values:
    """Run a critic from the stored state of each fragment, with time last."""
    network, critic = estimator.value_network, partial(_call, estimator)
    rows, starts, valid, restore = in_time_order(network, data, fragments)
    (now, after), memories = _now_and_next(estimator, rows), networks.memories(network)
    states = networks.state_keys(memories)
    lacks_next = any(key in now and key not in after for key in network.in_keys if key not in states)
    # One pass is cheaper, but its extra places would show in a module that mixes along time on its own.
    # Counting those places is a host sync too.
    is_cheaper = networks.is_row_wise(network) and not fragments.is_on_device
    with set_recurrent_mode(True):
        if estimator.shifted or is_cheaper or networks.stateless(memories) or lacks_next:
            ends = starts.roll(-1, -1)
            if valid is not None:  # a state may run on into padding, but a next value must not come from it
                ends = valid & (ends | (valid.flip(-1).cumsum(-1).flip(-1) == 1))
            slots = ends & _needs_next(estimator.tensor_keys, rows, ends) if estimator.shifted else ends
            after["is_init"] = torch.zeros_like(now["is_init"])
            spare = _spare(estimator, slots, 1)
            value, next_value = _one_pass(critic, now, after, slots, rows.ndim - 1, spare)
        else:
            # The stored next states may be stale or blank, so take one step from the stored states.
            with set_recurrent_mode(False):
                first = now.exclude(estimator.tensor_keys.value).clone()
                stepped = network(first.set("is_init", torch.zeros_like(now["is_init"])))
            after = _without_nan(after, now).set("is_init", now["is_init"])
            after.update({key: stepped[at] if at in stepped else rows[at] for key, at in states.items()})
            next_value = critic(after.clone())
            value = next_value if only_next else critic(now.clone())
    return restore(value), restore(next_value)
