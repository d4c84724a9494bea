"""`wrap`, for TorchRL's losses and value estimators."""

from .wrapping import ClipPPOLoss, wrap

__all__ = ["ClipPPOLoss", "wrap"]
