"""Masked distributions: one a file, over the shared core in `base`."""

from . import kl  # noqa: F401  (registers the divergences)
from .categorical import MaskedCategorical
from .composite import MaskedComposite
from .multi import MaskedMultiCategorical
from .one_hot import MaskedOneHotCategorical
from .plackett_luce import MaskedPlackettLuce

__all__ = [
    "MaskedCategorical",
    "MaskedComposite",
    "MaskedMultiCategorical",
    "MaskedOneHotCategorical",
    "MaskedPlackettLuce",
]
