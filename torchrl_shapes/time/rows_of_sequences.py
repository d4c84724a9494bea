"""The timeline of what `to_sequences` gave, read on the batch's own device and so without a host sync."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..excluded import any_agent
from .evidence import DONE, MASK

# Where each step came from. It is stored in every step, so that it survives shuffling and replay buffers.
SOURCE = ("collector", "source")
_INDEX = (*SOURCE, "index")


def are_sequences(batch: TensorDictBase) -> bool:
    """Whether `batch` has the entries of such rows, and its last axis is still their time."""
    has_entries = all([batch.get(key, None) is not None for key in (_INDEX, MASK, DONE)])  # noqa: C419
    return has_entries and batch.ndim > 1 and batch.names[-1] == "time"


class SequenceTimeline:
    """The members of `Timeline` for steps that lie along the last axis. Its tensors are on their device.

    Each row is one fragment, unless rows were joined since: then an episode ends, or the source goes back.
    """

    is_interleaved = False

    def __init__(self, batch: TensorDictBase, also: Tensor | None = None) -> None:
        self.also = also
        self.axis = self.time_dim = batch.ndim - 1
        index = batch[_INDEX]
        self.valid = any_agent(batch[MASK].bool(), tuple(batch.batch_size))
        self.done = batch[DONE].reshape(*index.shape, -1).bool().all(-1)
        before, after, never = index[..., :-1], index[..., 1:], torch.zeros_like(self.done[..., :1])
        joined = (before >= 0) & (after > before) & ~self.done[..., :-1]
        # A state may run on into padding, and a restart there would make a recurrent module split the row.
        self.follows: Tensor = torch.cat([never, joined | (after < 0)], -1)
        self.ends = self.valid & ~torch.cat([joined & self.valid[..., 1:], never], -1)
