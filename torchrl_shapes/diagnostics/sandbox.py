"""Runs a user's loss without leaving a trace on it, or on any random generator."""

import random
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensorclass
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from .._private import hook_tables, is_users
from .._tensors import as_tensor, label, parts, stacked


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
            yield from tensors(tensor, (*path, *parts(key)))
    elif isinstance(data, (Mapping, list, tuple)):
        for key, value in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from tensors(value, (*path, str(key)))
    elif isinstance(data, (Tensor, np.ndarray)) and path:
        yield path[0] if len(path) == 1 else path, as_tensor(data)


class _Detaching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copied(thing: Any, hooked: list[nn.Module] | None = None) -> Any:
    """A deep copy, also of tensors with a graph. It lacks the user's hooks, whose effects no copy contains.

    The modules that lost a hook of their `forward` are added to `hooked`.
    """
    if isinstance(thing, TensorDictBase):
        return thing.detach().clone()
    copies: dict[int, Any] = {}
    with _Detaching():
        found = deepcopy(thing, copies)
    for module in (x for x in copies.values() if isinstance(x, nn.Module)):
        for at, table in enumerate(hook_tables(module)):
            for key in [key for key, hook in table.items() if is_users(hook)]:
                del table[key]
                if hooked is not None and at < 2:
                    hooked.append(module)
    return found


@contextmanager
def _restoring_modules() -> Iterator[Iterable[nn.Module]]:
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
            yield saved.keys()
        finally:
            for module, (buffers, gradients) in reversed(saved.items()):
                for name, buffer, old in buffers:
                    buffer.data.copy_(old)
                    setattr(module, name, buffer)
                for parameter, gradient in gradients:
                    parameter.grad = gradient


def outcome(loss: Any, batch: Any) -> dict[str, Tensor] | Exception:
    """Run `loss` on `batch`, both copied. Returns its terms and gradients by name, or the error."""
    loss, batch = copied(loss), copied(batch)
    try:
        with isolated(), torch.enable_grad():
            if isinstance(loss, nn.Module):
                terms = _terms(loss(batch))
                return terms | _gradients(terms, dict(loss.named_parameters()))
            with _restoring_modules() as called:
                terms = _terms(loss(batch))
                parameters = {
                    f"{type(module).__name__}.{name} (module {at})": parameter
                    for at, module in enumerate(called)
                    for name, parameter in module.named_parameters(recurse=False)
                }
                own = {f"the gradient of {at}": x.grad for at, x in parameters.items() if x.grad is not None}
                return terms | (own or _gradients(terms, parameters))  # it may have called backward itself
    except Exception as error:  # whatever the user's code raises is a result
        return error


def attempt(loss: Any, batch: Any) -> Tensor | Exception:
    """The `outcome` as one vector."""
    found = outcome(loss, batch)
    if isinstance(found, Exception):
        return found
    return torch.cat([torch.zeros(0), *(x.detach().flatten().float().cpu() for x in found.values())])


def watch(loss: Any, batch: Any, watcher: AbstractContextManager[Any]) -> Exception | None:
    """Run `loss` on `batch`, both copied, inside `watcher`. Returns its error."""
    loss, batch = copied(loss), copied(batch)
    try:
        restoring = nullcontext() if isinstance(loss, nn.Module) else _restoring_modules()
        with isolated(), torch.enable_grad(), restoring, watcher:
            loss(batch)
    except Exception as error:
        return error
    return None


def _terms(out: Any) -> dict[str, Tensor]:
    """What is minimised: the entries whose name starts with "loss", else those with a gradient, else all."""
    out = out.to_tensordict(retain_none=False) if is_tensorclass(out) else out
    entries = tensors(out if isinstance(out, TensorDictBase | Mapping) else {"loss": out})
    found = {label(key): tensor for key, tensor in entries if tensor.is_floating_point()}
    terms = {name: x for name, x in found.items() if name.startswith("loss")}
    terms = terms or {name: x for name, x in found.items() if x.requires_grad} or found
    return {name: term.mean() for name, term in terms.items()}


def _gradients(terms: dict[str, Tensor], parameters: dict[str, Any]) -> dict[str, Tensor]:
    learned = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    if not learned or not any(term.requires_grad for term in terms.values()):
        return {}
    total = torch.stack(list(terms.values())).sum()
    gradients = torch.autograd.grad(total, list(learned.values()), materialize_grads=True)
    return {f"the gradient of {name}": x for name, x in zip(learned, gradients, strict=True)}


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
