"""Action masks, time axes and losses for TorchRL that are right on any tensor layout."""

from .errors import ShapeError, ShapeWarning

__all__ = ["ShapeError", "ShapeWarning"]
