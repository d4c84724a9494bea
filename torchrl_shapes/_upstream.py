"""Every private name of PyTorch and TorchRL that the library depends on. Each one has a test."""

import torch
from torch import Tensor


def in_transform() -> bool:
    """Whether `vmap`, `torch.func.grad` or a sibling is running."""
    return torch._C._are_functorch_transforms_active()


def version(tensor: Tensor) -> int:
    """A count that grows with each in-place write. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether the values lie at `data_ptr()` and no dispatch mode is watching: not fake, batched, wrapped or lazy."""
    return not (
        torch._C._dispatch_isTensorSubclassLike(tensor)
        or torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0
        or tensor._is_zerotensor()
        or tensor.is_neg()
    )
