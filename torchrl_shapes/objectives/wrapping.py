"""The public way in."""

from functools import cache
from typing import TypeVar

import torchrl.objectives

from . import estimators, losses
from .subclass import Wrapped
from .table import TABLE, needs_of

_Module = TypeVar("_Module")


@cache
def wrapped_class(cls: type) -> type:
    if needs := needs_of(cls):
        return losses.aligned_class(cls, needs)
    if issubclass(cls, estimators.SUPPORTED):
        return estimators.aligned_class(cls)
    names = [", ".join(sorted(base.__name__ for base in bases)) for bases in (TABLE, estimators.SUPPORTED)]
    raise TypeError(
        f"wrap cannot align a {cls.__name__}. It takes an instance of one of these, or of a subclass.\n"
        f"  Losses: {names[0]}\n  Value estimators: {names[1]}"
    )


def wrap(module: _Module) -> _Module:
    """Make a TorchRL loss or value estimator right on any layout, in place, and return it.

    It stays the same object, with the same attributes and `state_dict`. Its networks are not changed.

    Raises:
        TypeError: `module` is not supported. The message lists what is.
    """
    if not isinstance(module, Wrapped):
        cls: type = type(module)
        module.__class__ = wrapped_class(cls)
        if isinstance(module, losses.AlignedLoss):
            module._view_networks()
    return module


class ClipPPOLoss(wrapped_class(torchrl.objectives.ClipPPOLoss)):  # type: ignore[misc]
    """TorchRL's `ClipPPOLoss`, with the same arguments, already wrapped."""
