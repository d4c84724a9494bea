"""Runs a user's loss without leaving a trace on it, or on any random generator."""

import random
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..nested import as_tensor, stacked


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


def tensors(data: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[Any, Tensor]]:
    """Each numeric entry of a TensorDict, or of nested dicts and lists, with its key."""
    if isinstance(data, TensorDictBase):
        for key, tensor in stacked(data):
            yield from tensors(tensor, (*path, *((key,) if isinstance(key, str) else key)))
    elif isinstance(data, (Mapping, list, tuple)):
        for key, value in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from tensors(value, (*path, str(key)))
    elif isinstance(data, (Tensor, np.ndarray)) and path:
        yield path[0] if len(path) == 1 else path, as_tensor(data)


def copied(thing: Any) -> Any:
    """A deep copy, also of modules and batches that hold tensors with a graph."""
    held = [vars(module) for module in thing.modules()] if isinstance(thing, nn.Module) else thing
    memo = {id(x): x.detach().clone() for _, x in tensors(held) if not x.is_leaf}
    return thing.detach().clone() if isinstance(thing, TensorDictBase) else deepcopy(thing, memo)


@contextmanager
def _restoring_modules() -> Iterator[None]:
    """Put back the buffers and gradients of each module that is called: a function cannot be copied."""
    saved: dict[nn.Module, tuple[Any, Any]] = {}
    thread = threading.get_ident()

    def save(module: nn.Module, _: Any) -> None:
        if threading.get_ident() == thread and module not in saved:
            buffers = [(name, x, x.detach().clone()) for name, x in module.named_buffers(recurse=False)]
            saved[module] = buffers, [(x, x.grad) for x in module.parameters(recurse=False)]
            for parameter in module.parameters(recurse=False):
                parameter.grad = None

    with register_module_forward_pre_hook(save):
        try:
            yield
        finally:
            for module, (buffers, gradients) in reversed(saved.items()):
                for name, buffer, old in buffers:
                    buffer.data.copy_(old)
                    setattr(module, name, buffer)
                for parameter, gradient in gradients:
                    parameter.grad = gradient


def attempt(loss: Any, batch: Any, watcher: Any = None) -> Tensor | Exception:
    """Run `loss` on `batch`, both copied. Returns its losses and gradients as a vector, or the error."""
    loss, batch = copied(loss), copied(batch)
    try:
        with isolated(), torch.enable_grad():
            if isinstance(loss, nn.Module) and watcher is None:
                return _numbers(loss, loss(batch))
            with (
                nullcontext() if isinstance(loss, nn.Module) else _restoring_modules(),
                watcher or nullcontext(),
            ):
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
