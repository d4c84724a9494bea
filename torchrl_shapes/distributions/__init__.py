"""Masked distributions: one a file, over the shared core in `base`."""

from . import kl  # registers the divergences
