"""Follows the rows of a batch while a user's `forward` picks or reorders them, or takes one group."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ...nested import stacked
from .aligned import AlignedBatch

# In the batch that a user's `forward` gets: bool `[*S]`. As an entry, it goes wherever the rows go.
VALID_ROWS = "_valid_rows"


def new_mark(batch: AlignedBatch) -> Tensor:
    """The entry `VALID_ROWS` of `batch`."""
    if batch.valid is not None:
        return batch.valid
    device = next((x.device for x in batch.entries.values()), batch.inputs.device)
    return torch.ones(batch.layout.batch + batch.layout.agents, dtype=torch.bool, device=device)


def mark_of(data: TensorDictBase, batch: AlignedBatch, mark: Tensor) -> Tensor | None:
    """Which rows of `data` count, or None if nothing shows. An equal shape does not: a shuffle keeps it."""
    if (own := data.get(VALID_ROWS, None)) is not None:
        return own
    if data.ndim < batch.inputs.ndim or mark.shape[: data.ndim] != data.batch_size:
        return None
    held = [x for _, x in stacked(batch.inputs)] + list(batch.entries.values())
    is_part = any([x is y for _, x in stacked(data) for y in held])  # noqa: C419
    return mark if is_part else None


def narrowed(batch: AlignedBatch, data: TensorDictBase, mark: Tensor | None) -> AlignedBatch:
    """`batch` for the rows of `data`, whose batch dims may include the agents."""
    layout, size = batch.layout, tuple(data.batch_size)
    if mark is not None:
        taken = max(len(layout.agents) - (mark.ndim - len(size)), 0)
    else:
        is_group = len(size) > len(layout.batch) and size[len(size) - len(layout.agents) :] == layout.agents
        taken = len(layout.agents) if is_group else 0
    entries = tuple([entry._replace(agents=entry.agents[taken:]) for entry in layout.entries])
    valid = None if batch.valid is None else mark
    return batch._replace(
        layout=layout._replace(batch=size, agents=layout.agents[taken:], entries=entries),
        inputs=data,
        entries={key: data.get(key, tensor) for key, tensor in batch.entries.items()},
        masks=(),
        valid=valid,
        intact=valid,
    )
