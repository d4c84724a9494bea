"""Masked distributions: one a file, over the shared core in `base`."""

from . import kl  # registers the divergences
from .categorical import MaskedCategorical
from .composite import MaskedComposite
from .multi import MaskedMultiCategorical
from .one_hot import MaskedOneHotCategorical
from .plackett_luce import MaskedPlackettLuce
