"""`wrap`, for losses and value estimators."""

from .generic.context import valid_mean
from .spec import LossSpec
from .wrapping import ClipPPOLoss, wrap

__all__ = ["ClipPPOLoss", "LossSpec", "valid_mean", "wrap"]
