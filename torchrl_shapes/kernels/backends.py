"""Which back end serves a call: Numba on the CPU, Triton on CUDA, and the reference for the rest."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._compat import are_plain, in_transform
from . import self_check
from .operands import Operands

_NAMES = ("auto", "reference", "numba", "triton")
_MODULES = {"numba": ".cpu", "triton": ".cuda"}
_DEFAULTS = {"cpu": "numba", "cuda": "triton"}
_CPU = torch.device("cpu")
_DTYPES = {
    "numba": (torch.float32, torch.bfloat16),
    "triton": (torch.float32, torch.bfloat16, torch.float16),
}


class _State(threading.local):
    def __init__(self) -> None:
        self.forced = "auto"
        self.last: str | None = None


state = _State()
_faults: dict[tuple[str, torch.device, torch.dtype, bool], str | None] = {}


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a back end in this thread: `"reference"`, `"numba"` or `"triton"`. `"auto"` is the default.

    A call that the forced back end cannot serve raises a `RuntimeError` with the reason.

    Example:
        >>> import torch
        >>> from torchrl_shapes import last_backend, masked_entropy, use_backend
        >>> with use_backend("reference"):
        ...     entropy = masked_entropy(torch.zeros(2, 3), None)
        >>> last_backend()
        'reference'
    """
    if name not in _NAMES:
        raise ValueError(f"Unknown back end {name!r}. Choose from {', '.join(map(repr, _NAMES))}.")
    previous, state.forced = state.forced, name
    try:
        yield
    finally:
        state.forced = previous


def last_backend() -> str | None:
    """Name the back end of this thread's latest call of a kernel. None before the first.

    Example:
        >>> import torch
        >>> from torchrl_shapes import last_backend, masked_entropy
        >>> entropy = masked_entropy(torch.zeros(2, 3), None)
        >>> last_backend()
        'numba'
    """
    return state.last


@functools.cache
def load(name: str) -> ModuleType:
    """Import a fused back end: a package with the functions of `cpu`."""
    return importlib.import_module(_MODULES[name], __package__)


def serving(given: Operands, action: Tensor | None = None, is_dense: bool = False) -> str:
    """Name the back end for these operands. `is_dense` asks for the kernels of `dense_ops`."""
    logits, mask = given.logits, given.mask if isinstance(given.mask, Tensor) else None
    name = choose(state.forced, logits.device, logits.dtype, is_plain(logits, mask, action), is_dense)
    if name == "reference":  # the others check each tensor as they take its pointer
        given.check(action)
    return name


def can_loop(*tensors: Tensor | None) -> bool:
    """Whether a Numba loop that has no counterpart on other devices may run on these now."""
    if torch.compiler.is_compiling() or state.forced not in ("auto", "numba"):
        return False
    for x in tensors:
        if x is not None and not x.is_cpu:
            return False
    return _obstacle("numba", _CPU, torch.float32, are_plain(*tensors), False) is None


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read the memory of these, now or when compiled code runs."""
    if not torch.compiler.is_compiling():
        return are_plain(*tensors)
    tangents = [
        unpack_dual(x).tangent is not None for x in tensors if x is not None and x.is_floating_point()
    ]
    return not (_is_exporting() or in_transform() or any(tangents))


@torch.compiler.assume_constant_result  # or torch 2.11 answers True whenever it compiles
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # torch.compile runs this once, when it traces
def choose(forced: str, device: torch.device, dtype: torch.dtype, plain: bool, is_dense: bool = False) -> str:
    """Name the back end for logits of this kind. `plain` says that their memory may be read directly."""
    name = _DEFAULTS.get(device.type, "reference") if forced == "auto" else forced
    if name != "reference" and (obstacle := _obstacle(name, device, dtype, plain, is_dense)):
        if forced != "auto":
            raise RuntimeError(f"use_backend({name!r}) cannot serve this call: {obstacle}.")
        name = "reference"
    state.last = name
    return name


def _obstacle(name: str, device: torch.device, dtype: torch.dtype, plain: bool, is_dense: bool) -> str | None:
    if not plain:
        return "only the reference serves torch.func, forward mode, tracing, export and tensor subclasses"
    key = name, device, dtype, is_dense  # each check compiles its kernels, so it waits until they are needed
    if key in _faults:
        return _faults[key]
    interpreted = name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if _DEFAULTS.get(device.type) != name and not interpreted:
        return f"the logits are on {device}"
    if dtype not in _DTYPES[name]:
        return f"the logits are {dtype}, and it takes {', '.join(map(str, _DTYPES[name]))}"
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "its self-check cannot run inside a CUDA graph capture, so make one call before capturing"
    try:
        backend = load(name)
        if name == "triton":
            (self_check.of_dense if is_dense else self_check.of_score)(backend, device, dtype)
        _faults[key] = None
    except Exception as error:  # a broken compiler or driver can raise anything
        _faults[key] = f"it failed on first use with {type(error).__name__}: {error}"
        if state.forced == "auto":
            message = f"Using the PyTorch reference for {dtype} on {device} in place of the {name} kernel"
            warnings.warn(f"{message}: {_faults[key]}", RuntimeWarning, stacklevel=2)
    return _faults[key]
