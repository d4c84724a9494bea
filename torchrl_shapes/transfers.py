"""Copies between the host and another device, with as few waits as possible."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host, without waiting. Apple's devices may read the source after it is freed."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """All of `tensors` on the CPU, after one wait for each device."""
    found = list(tensors)
    for device in {x.device for x in tensors if not x.is_cpu}:
        places = [at for at, x in enumerate(tensors) if x.device == device]
        parts = [tensors[at].flatten().contiguous().view(torch.uint8) for at in places]
        copies = torch.cat(parts).cpu().split([len(part) for part in parts])
        for at, copy in zip(places, copies, strict=True):
            found[at] = copy.clone().view(tensors[at].dtype).reshape(tensors[at].shape)
    return found
