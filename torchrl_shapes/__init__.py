"""Action masks, time axes and losses for TorchRL that are right on any tensor layout."""

from .diagnostics import Finding, Report, check
from .distributions.categorical import MaskedCategorical
from .distributions.composite import MaskedComposite
from .distributions.multi import MaskedMultiCategorical
from .distributions.one_hot import MaskedOneHotCategorical
from .distributions.plackett_luce import MaskedPlackettLuce
from .errors import ShapeError, ShapeWarning
from .functional import masked_cross_entropy, masked_entropy, masked_log_prob, masked_log_prob_and_entropy
from .kernels import last_backend, use_backend
from .last_layer import masked_linear_log_prob_and_entropy
from .layers import MaskedLinear
from .modules import DistributionalQValueActor
from .objectives import ClipPPOLoss, LossSpec, valid_mean
from .ranking import top_mask
from .time import from_sequences, from_time_major, initial_state, to_sequences, to_time_major
from .transforms import ReadActionMask
from .wrapping import wrap

__all__ = [
    "ClipPPOLoss",
    "DistributionalQValueActor",
    "Finding",
    "LossSpec",
    "MaskedCategorical",
    "MaskedComposite",
    "MaskedLinear",
    "MaskedMultiCategorical",
    "MaskedOneHotCategorical",
    "MaskedPlackettLuce",
    "ReadActionMask",
    "Report",
    "ShapeError",
    "ShapeWarning",
    "check",
    "from_sequences",
    "from_time_major",
    "initial_state",
    "last_backend",
    "masked_cross_entropy",
    "masked_entropy",
    "masked_linear_log_prob_and_entropy",
    "masked_log_prob",
    "masked_log_prob_and_entropy",
    "to_sequences",
    "to_time_major",
    "top_mask",
    "use_backend",
    "valid_mean",
    "wrap",
]
