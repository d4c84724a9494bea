"""Wrapped losses and value estimators."""

from .estimators.forward import SUPPORTED as ESTIMATORS
from .generic.context import valid_mean
from .spec import LossSpec
from .wrapping import ClipPPOLoss, wrap_module
