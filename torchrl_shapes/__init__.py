"""Action masks, time axes and losses for TorchRL that are right on any tensor layout."""

from .distributions import MaskedCategorical, MaskedMultiCategorical, MaskedOneHotCategorical
from .errors import ShapeError, ShapeWarning
from .functional import masked_entropy, masked_log_prob, masked_log_prob_and_entropy

__all__ = [
    "MaskedCategorical",
    "MaskedMultiCategorical",
    "MaskedOneHotCategorical",
    "ShapeError",
    "ShapeWarning",
    "masked_entropy",
    "masked_log_prob",
    "masked_log_prob_and_entropy",
]
