"""Makes a function of the back ends an op of `torch.library`, which is how compiled code calls it."""

from collections.abc import Callable
from typing import Any

import torch

from . import backends
from .operands import unflat


def define(name: str, function: str, operands: int, rest: str, fake: Callable[..., Any]) -> Any:
    """The op takes `flat()` of each of its `operands`, and then the `rest` of its schema.

    That ends in the name of the back end whose `function` it calls.
    """

    def run(*args: Any) -> Any:
        backends.state.last = args[-1]
        given = [unflat(*args[3 * at : 3 * at + 3]) for at in range(operands)]
        return getattr(backends.load(args[-1]), function)(*given, *args[3 * operands : -1])

    flat = "".join(f"Tensor logits{at}, Tensor mask{at}, SymInt[] sizes{at}, " for at in range(operands))
    op = torch.library.custom_op(f"torchrl_shapes::{name}", run, mutates_args=(), schema=f"({flat}{rest}")
    op.register_fake(fake)
    return op
