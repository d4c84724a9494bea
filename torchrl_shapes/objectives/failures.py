"""Names the entry behind an error that a network raised."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch.compiler import is_compiling

from .._tensors import regular
from ..errors import ShapeError
from . import recurrent

EXPLAINABLE = (AssertionError, IndexError, RuntimeError, ValueError)


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except EXPLAINABLE as error:
        explain(error)
        raise


def explain(error: Exception) -> None:
    """Raise a clearer error if a module raised `error` on an input that it is not made for."""
    if is_compiling() or isinstance(error, ShapeError):
        return
    recurrent.explain(error)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, data = frame.f_locals.get("self"), frame.f_locals.get("tensordict")
        if isinstance(module, TensorDictModule) and isinstance(data, TensorDictBase):
            for key in module.in_keys:
                regular(data, key)
