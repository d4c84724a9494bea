"""One call of a wrapped loss, and the adapters that describe TorchRL's own losses."""

from .adapters import ADAPTERS, adapter_of
from .wrapped import AlignedLoss, attach

__all__ = ["ADAPTERS", "AlignedLoss", "adapter_of", "attach"]
