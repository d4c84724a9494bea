"""Runs a user's loss without leaving a trace on it, or on any random generator."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Seed every generator, and put back its state afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for device in devices:
                torch.cuda.default_generators[device].manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _Undo(TorchFunctionMode):
    """Takes back writes to tensors: a function cannot be copied, but its networks have buffers."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        targets = [*args[1:], *kwargs.values()] if name.endswith("_norm") else args[:writes]
        self.saved += [(x, x.detach().clone()) for x in targets if isinstance(x, Tensor) and x.is_leaf]
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for tensor, old in reversed(self.saved):
            if tensor.shape == old.shape and not tensor.equal(old):
                tensor.data.copy_(old)


def attempt(loss: Any, batch: TensorDictBase, watcher: Any = None) -> Tensor | Exception:
    """Run `loss` on `batch`, both copied. Returns its losses and gradients as a vector, or the error."""
    is_module = isinstance(loss, nn.Module)
    loss, batch = deepcopy(loss) if is_module else loss, batch.clone()
    try:
        with isolated(), torch.enable_grad():
            if is_module and watcher is None:
                return _numbers(loss, loss(batch))
            with _Undo(), watcher or _Undo():
                loss(batch)
            return torch.zeros(0)
    except Exception as error:  # whatever the user's code raises is a result
        return error


def _numbers(loss: nn.Module, out: Any) -> Tensor:
    is_named = isinstance(out, (TensorDictBase, dict))
    terms = [value for key, value in out.items() if str(key).startswith("loss")] if is_named else [out]
    terms = [term.mean() for term in terms if isinstance(term, Tensor)]
    parameters = [parameter for parameter in loss.parameters() if parameter.requires_grad]
    if parameters and any(term.requires_grad for term in terms):
        terms += torch.autograd.grad(torch.stack(terms).sum(), parameters, materialize_grads=True)
    return torch.cat([torch.zeros(0), *(term.detach().flatten().float().cpu() for term in terms)])


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def harm(found: Tensor | Exception, right: Tensor) -> str | None:
    """What a run did wrong, to follow the words "Plain TorchRL", or None."""
    if isinstance(found, Exception):
        return f"raises {describe(found)[:200].rstrip('.')}"
    if right.isfinite().all() and not found.isfinite().all():
        return "gives NaN or infinity"
    if found.shape != right.shape or not torch.allclose(found, right, 1e-3, 1e-5, equal_nan=True):
        return "gives a wrong loss or gradient, without an error"
    return None
