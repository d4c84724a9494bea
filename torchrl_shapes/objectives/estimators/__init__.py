"""One call of a wrapped value estimator: order the steps, estimate, restore the layout."""

from .wrapped import SUPPORTED, AlignedEstimator

__all__ = ["SUPPORTED", "AlignedEstimator"]
