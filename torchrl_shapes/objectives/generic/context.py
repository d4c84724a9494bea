"""Finds the batch of the loss that runs in this thread, and follows its rows through a user's `forward`.

The loss masks are entries, so they go wherever the rows go. An equal shape shows nothing: a shuffle keeps it.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.module_tracker import ModuleTracker

from ..._tensors import any_agent, join, label, lookup, parts, stacked
from ..._versions import LOSS_MASK_KEYS
from ...errors import ShapeError, warn
from ...kernels.loss_reference import mean
from ...rows import quietly
from ...shapes import Shape, squeezed
from ...values import excusing, read_mask
from ..batch.align import Batch, conform

_Result = TypeVar("_Result")


class LossContext(threading.local):
    """Where the proxies of a loss's networks find this thread's batch. Between calls they do nothing."""

    def __init__(self) -> None:
        self.batch: Batch | None = None
        self.inner_calls = 0  # how often a user's `forward` reached the one below it
        self.replayed: weakref.ref[Batch] | None = None  # the batch whose backward pass began last

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LossContext, ()

    def current(self) -> Batch | None:
        """The running batch, or the one for which `checkpoint` now runs a network again."""
        if self.batch is None:
            return self.replayed() if self.replayed is not None and _ENGINE.is_bw else None
        if is_under_checkpoint():
            (self.batch.whole or self.batch).is_checkpointed = True
        return self.batch


# The context of whichever loss runs in this thread. `valid_mean` is not told the loss.
running = LossContext()
_ENGINE = ModuleTracker()


def within(
    context: LossContext, batch: Batch | None, run: Callable[..., _Result], /, *args: Any, **kwargs: Any
) -> _Result:
    """Call `run` with `batch` as the running one."""
    before = context.batch, context.replayed, running.batch, running.replayed
    context.batch, context.replayed = running.batch, running.replayed = batch, None
    try:
        valid = batch.critic_rows if batch and batch.for_user else None
        with nullcontext() if is_compiling() else excusing(valid):
            return quietly(run, *args, **kwargs)
    finally:
        context.batch, context.replayed, running.batch, running.replayed = before


def is_under_checkpoint() -> bool:
    """Whether the innermost `within` reached here through PyTorch's `checkpoint`."""
    frame = None if is_compiling() else inspect.currentframe()
    while frame is not None and frame.f_code is not within.__code__:
        if frame.f_globals is vars(torch.utils.checkpoint):
            return True
        frame = frame.f_back
    return False


def replay_in_backward(context: LossContext, batch: Batch, out: Any) -> None:
    """Make `batch` the current one once a gradient reaches `out`, a result of its call.

    Autograd runs later nodes first, so it finishes with one call of a loss before it starts on another.
    """

    def begin(_: Tensor) -> None:
        context.replayed = running.replayed = weakref.ref(batch)

    if isinstance(out, Tensor) and out.grad_fn is not None:
        out.register_hook(begin)
    elif is_tensor_collection(out) or isinstance(out, Mapping | tuple | list):
        for result in out if isinstance(out, tuple | list) else out.values():
            replay_in_backward(context, batch, result)


def with_batch_size(batch: Batch, data: TensorDictBase) -> TensorDictBase:
    """`data`, or a shallow copy with the batch dims that a bare `TensorDict(observation=x)` left out."""
    whole = batch.whole or batch
    size, found = whole.plan.batch, dict(stacked(data)) if data.ndim < len(whole.plan.batch) else {}
    for key, tensor in found.items():
        if isinstance(own := lookup(whole.inputs, key), Tensor):  # it has as many axes after its rows
            size = tuple(tensor.shape[: max(tensor.ndim - own.ndim + len(size), 0)])
            break
    if not found or len(size) <= data.ndim or not all([x.shape[: len(size)] == size for x in found.values()]):
        return data
    sized = data.copy()
    sized.batch_size = size
    return sized


def rows_in(batch: Batch, data: TensorDictBase) -> Batch | None:
    """`batch`, for the rows that a user's method gives to a network. None if their axes are unknown."""
    if not batch.for_user or data is batch.inputs:
        return batch
    if data.batch_size == batch.plan.batch and _is_part(data, batch):
        return batch
    whole = batch.whole or batch
    is_bare = bool(whole.plan.batch) and not data.ndim
    if is_bare and not [key for key, _ in stacked(data) if lookup(whole.inputs, key) is not None]:
        return None
    return None if (agents := _agents_in(data, whole)) is None else _narrowed(whole, data, agents)


def _is_part(data: TensorDictBase, batch: Batch) -> bool:
    """Whether `data` holds some of the very tensors of `batch`, as `batch["next"]` does."""
    if data.batch_size[: batch.inputs.ndim] != batch.inputs.batch_size:
        return False
    held = [x for _, x in stacked(batch.inputs)] + list(batch.entries.values())
    own = [x for _, x in stacked(data)]
    if not is_compiling() and _ENGINE.is_bw:  # `checkpoint` detaches its inputs
        return any(x.data_ptr() == y.data_ptr() and x.shape == y.shape for x in own for y in held)
    return any([x is y for x in own for y in held])


def _agents_in(data: TensorDictBase, batch: Batch) -> Shape | None:
    """The agent axes that follow the batch dims of `data`, or None if nothing shows them."""
    plan, size = batch.plan, tuple(data.batch_size)
    agents = plan.agents
    if not agents or size == plan.batch + agents:
        return ()
    if size == plan.batch and _is_part(data, batch):
        return agents
    found = [x.batch_size[len(size) :] for x in data.values() if isinstance(x, TensorDictBase)]
    for entry in plan.entries:
        path = parts(entry.key)
        for key in [entry.key, join(*path[1:])] if path[0] == "next" else [entry.key]:
            if isinstance(tensor := data.get(key, None), Tensor):
                found.append(tensor.shape[len(size) : tensor.ndim - len(entry.event)])
    return agents if agents in found else None


def _masks_of(data: TensorDictBase, batch: Batch) -> tuple[dict[NestedKey, Tensor], list[NestedKey]]:
    """The loss masks for the rows of `data`, and the keys of those that exclude rows and cannot be found."""
    keys = [entry.key for entry in batch.plan.wanted if entry.role == "mask"]
    masks = {key: mask for key in keys if (mask := data.get(key, None)) is not None}
    lost = [] if batch.critic_rows is None else [x.key for x in batch.plan.masks if x.key not in masks]
    if not lost or not _is_part(data, batch):
        return masks, lost
    for key in lost:
        mask = batch.entries[key]
        spare = data.batch_size[mask.ndim :]  # a group's agents, if the loss knows of none
        masks[key] = mask.reshape(mask.shape + (1,) * len(spare)).expand(mask.shape + spare)
    return masks, []


def _narrowed(batch: Batch, data: TensorDictBase, agents: Shape) -> Batch:
    """`batch` for the rows of `data`. No row is excluded unless that is known."""
    plan, size, valid = batch.plan, tuple(data.batch_size), None
    masks, lost = _masks_of(data, batch)
    if batch.critic_rows is not None and not lost:
        for mask in masks.values():
            if mask.shape == size + agents:
                valid = mask.bool() if valid is None else valid & mask.bool()
    taken = len(plan.agents) - len(agents)
    entries = tuple([entry._replace(agents=entry.agents[taken:]) for entry in plan.entries])
    plan = plan._replace(batch=size, agents=agents, entries=entries, masks=())
    narrowed = replace(batch, plan=plan, inputs=data, whole=batch, critic_rows=valid, policy_rows=valid)
    return replace(narrowed, entries={key: data.get(key, tensor) for key, tensor in batch.entries.items()})


def valid_mean(terms: Tensor, batch: TensorDictBase) -> Tensor:
    """The mean of `terms` over the rows of `batch` that count, or 0 if none does.

    Whatever an excluded row holds, NaN too, adds nothing to the value and gets a gradient of 0. In a wrapped
    loss the loss's own masks decide. Elsewhere `("collector", "mask")` and `"shifted_valid"` do.
    In a loss with a `process_group`, it is the mean over the rows of all its processes.

    Args:
        terms: one number for each row, `[*batch]` or `[*batch, *agents]`, with any size-1 axes.
        batch: the TensorDict that the terms were computed from.

    Raises:
        ShapeError: `terms` does not have the rows of `batch`, as after an outer product.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_shapes import valid_mean
        >>> batch = TensorDict({("collector", "mask"): torch.tensor([True, True, False])}, [3])
        >>> valid_mean(torch.tensor([1.0, 2.0, torch.nan]), batch)
        tensor(1.5000)
    """
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"batch must be a TensorDict, but is a {type(batch).__name__}.")
    size, masks, agents = tuple(batch.batch_size), *_masks_and_agents(batch)
    groups = [value for value in batch.values() if isinstance(value, TensorDictBase)]
    axes = [squeezed(x.shape[len(size) :]) for x in (*masks.values(), *groups)]
    fitting = [own for own in (agents, *axes, ()) if squeezed(terms.shape) == squeezed(size + own)]
    if not fitting:
        raise ShapeError(
            f"terms {list(terms.shape)} do not have the batch's rows {list(size + agents)}.",
            fix="An extra axis usually comes from an outer product, such as a scalar [..., 1] times a "
            "log-prob [...]: use `.squeeze(-1)` on the scalar. Sum over any axis that is meant.",
            entry="terms",
        )
    agents = fitting[0] or next((own for own in axes[: len(masks)] if own), ())
    valid = terms.new_ones(size + agents, dtype=torch.bool)
    for key, mask in masks.items():
        valid = valid & conform(key, read_mask(mask, label(key))[0], size, agents, ())
    valid = valid if fitting[0] else any_agent(valid, size)
    own, whole = mean(valid, terms.reshape(valid.shape)), running.current()
    return own if whole is None or whole.group is None else whole.group.mean(own, valid.sum())


def _masks_and_agents(batch: TensorDictBase) -> tuple[dict[NestedKey, Tensor], Shape]:
    whole = running.current()
    if whole is None or not whole.for_user:
        return {key: mask for key in LOSS_MASK_KEYS if (mask := batch.get(key, None)) is not None}, ()
    masks, lost = _masks_of(batch, whole)
    if lost and not is_compiling():
        warn(
            f"valid_mean got a TensorDict {list(batch.batch_size)} without {' and '.join(map(label, lost))}, "
            "which excludes rows of the loss's batch. We count all its rows. If it is a copy of some "
            "entries, pass the batch that they came from. Give other data a mask that is all True.",
            stacklevel=3,
        )
    return masks, squeezed(_agents_in(batch, whole) or ())
