"""Names the entry behind an error that a network raised."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor
from torch.compiler import is_compiling

from .._tensors import label, regular
from ..errors import ShapeError
from .batch.networks import MEMORIES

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
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        module, data = frame.f_locals.get("self"), frame.f_locals.get("tensordict")
        if isinstance(module, (TensorDictModule, *MEMORIES)) and isinstance(data, TensorDictBase):
            inputs = [regular(data, key) for key in module.in_keys]
            if isinstance(module, MEMORIES):
                if isinstance(inputs[0], Tensor) and inputs[0].ndim > data.ndim + 1:
                    raise _has_agent_axes(module, inputs[0], data) from error
                return  # an outer frame may be a subclass's, which folds the agents itself


def _has_agent_axes(module: TensorDictModuleBase, value: Tensor, data: TensorDictBase) -> ShapeError:
    key = label(module.in_keys[0])
    return ShapeError(
        f"{type(module).__name__} takes one vector a step, but {key} {list(value.shape)} has more axes after "
        f"the batch dims {list(data.shape)}.",
        fix="To share the module among agents, subclass it as examples/shared_lstm.py does. For a loss "
        "alone, you can fold them into the batch dims, before time:\n"
        '    agents = batch["agents"].copy().set("next", batch["next", "agents"])\n'
        '    agents["is_init"] = batch["is_init"].unsqueeze(-2).expand(*agents.shape, 1)\n'
        "    folded = agents.transpose(-1, -2)\n"
        '  Then give the networks and the loss their keys without "agents".',
        entry=key,
    )
