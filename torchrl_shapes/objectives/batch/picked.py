"""Follows the rows of a batch while a user's `forward` picks or reorders them, or takes one group.

The loss masks are entries, so they go wherever the rows go. An equal shape shows nothing: a shuffle keeps it.
"""

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from ..._tensors import join, parts, stacked
from ...shapes import Shape
from .aligned import AlignedBatch


def is_part(data: TensorDictBase, batch: AlignedBatch) -> bool:
    """Whether `data` holds some of the very tensors of `batch`, as `batch["next"]` does."""
    if data.batch_size[: batch.inputs.ndim] != batch.inputs.batch_size:
        return False
    held = [x for _, x in stacked(batch.inputs)] + list(batch.entries.values())
    return any([x is y for _, x in stacked(data) for y in held])  # noqa: C419


def agents_in(data: TensorDictBase, batch: AlignedBatch) -> Shape | None:
    """The agent axes that follow the batch dims of `data`, or None if nothing shows them."""
    layout, size = batch.layout, tuple(data.batch_size)
    agents = layout.agents
    if not agents or size == layout.batch + agents:
        return ()
    if size == layout.batch and is_part(data, batch):
        return agents
    found = [x.batch_size[len(size) :] for x in data.values() if isinstance(x, TensorDictBase)]
    for entry in layout.entries:
        path = parts(entry.key)
        for key in [entry.key, join(*path[1:])] if path[0] == "next" else [entry.key]:
            if isinstance(tensor := data.get(key, None), Tensor):
                found.append(tensor.shape[len(size) : tensor.ndim - len(entry.event)])
    return agents if agents in found else None


def masks_of(data: TensorDictBase, batch: AlignedBatch) -> tuple[dict[NestedKey, Tensor], list[NestedKey]]:
    """The loss masks for the rows of `data`, and the keys of those that exclude rows and cannot be found."""
    masks = {key: mask for key in batch.layout.mask_keys if (mask := data.get(key, None)) is not None}
    lost = [] if batch.valid is None else [key for key in batch.masks if key not in masks]
    if not lost or not is_part(data, batch):
        return masks, lost
    for key in lost:
        mask = batch.entries[key]
        spare = data.batch_size[mask.ndim :]  # a group's agents, if the loss knows of none
        masks[key] = mask.reshape(mask.shape + (1,) * len(spare)).expand(mask.shape + spare)
    return masks, []


def narrowed(batch: AlignedBatch, data: TensorDictBase, agents: Shape) -> AlignedBatch:
    """`batch` for the rows of `data`. No row is excluded unless that is known."""
    layout, size, valid = batch.layout, tuple(data.batch_size), None
    masks, lost = masks_of(data, batch)
    if batch.valid is not None and not lost:
        for mask in masks.values():
            if mask.shape == size + agents:
                valid = mask.bool() if valid is None else valid & mask.bool()
    taken = len(layout.agents) - len(agents)
    entries = tuple([entry._replace(agents=entry.agents[taken:]) for entry in layout.entries])
    return batch._replace(
        layout=layout._replace(batch=size, agents=agents, entries=entries),
        inputs=data,
        entries={key: data.get(key, tensor) for key, tensor in batch.entries.items()},
        masks=(),
        valid=valid,
        intact=valid,
        on_turn=None,
    )
