"""Which back end serves a call: Numba on the CPU, Triton on CUDA, and the reference for the rest."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from math import inf, nan
from types import ModuleType

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.testing import assert_close as close

from .._upstream import are_plain, in_transform
from . import reference
from .operands import Operands

_NAMES = ("auto", "reference", "numba", "triton")
_MODULES = {"numba": ".cpu", "triton": ".cuda"}
_DEFAULTS = {"cpu": "numba", "cuda": "triton"}
_DTYPES = {
    "numba": (torch.float32, torch.bfloat16),
    "triton": (torch.float32, torch.bfloat16, torch.float16),
}


class _State(threading.local):
    def __init__(self) -> None:
        self.forced = "auto"
        self.last: str | None = None


state = _State()
_faults: dict[tuple[str, torch.device, torch.dtype], str | None] = {}


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a back end in this thread: `"reference"`, `"numba"` or `"triton"`. `"auto"` is the default.

    A call that the forced back end cannot serve raises a `RuntimeError` with the reason.
    """
    if name not in _NAMES:
        raise ValueError(f"Unknown back end {name!r}. Choose from {', '.join(map(repr, _NAMES))}.")
    previous, state.forced = state.forced, name
    try:
        yield
    finally:
        state.forced = previous


def last_backend() -> str | None:
    """Name the back end of this thread's latest call of a kernel. None before the first."""
    return state.last


@functools.cache
def load(name: str) -> ModuleType:
    """Import a fused back end: a package with the functions of `cpu`."""
    return importlib.import_module(_MODULES[name], __package__)


def serving(given: Operands, action: Tensor | None = None) -> str:
    """Check the operands, and name the back end for them."""
    given.check(action)
    logits, mask = given.logits, given.mask if isinstance(given.mask, Tensor) else None
    return choose(state.forced, logits.device, logits.dtype, is_plain(logits, mask, action))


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
def choose(forced: str, device: torch.device, dtype: torch.dtype, plain: bool) -> str:
    """Name the back end for logits of this kind. `plain` says that their memory may be read directly."""
    name = _DEFAULTS.get(device.type, "reference") if forced == "auto" else forced
    if name != "reference" and (obstacle := _obstacle(name, device, dtype, plain)):
        if forced != "auto":
            raise RuntimeError(f"use_backend({name!r}) cannot serve this call: {obstacle}.")
        name = "reference"
    state.last = name
    return name


def _obstacle(name: str, device: torch.device, dtype: torch.dtype, plain: bool) -> str | None:
    if not plain:
        return "only the reference serves torch.func, forward mode, tracing, export and tensor subclasses"
    key = name, device, dtype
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
            _self_check(backend, device, dtype)
        _faults[key] = None
    except Exception as error:  # a broken compiler or driver can raise anything
        _faults[key] = f"it failed on first use with {type(error).__name__}: {error}"
        if state.forced == "auto":
            message = f"Using the PyTorch reference for {dtype} on {device} in place of the {name} kernel"
            warnings.warn(f"{message}: {_faults[key]}", RuntimeWarning, stacklevel=2)
    return _faults[key]


def _self_check(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
    """Compare each tile size with the reference, with a fully masked row and a fully masked first tile."""
    generator = torch.Generator(device).manual_seed(0)  # the caller's random stream must not move

    def uniform(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.rand(shape, generator=generator, device=device, dtype=dtype)

    for nvec in ((7,), (300,), (3, 2500)):
        logits, mask = (4 * uniform(5, sum(nvec))).to(dtype), uniform(5, sum(nvec)) < 0.5
        mask[0], mask[1, :-2], mask[1:, -1], logits[2, 0] = False, False, True, -inf
        logits.masked_fill_(~mask, nan)
        q, rtol = Operands(logits, mask, 1, nvec), max(1e-4, 2 * torch.finfo(dtype).eps)
        action, drawn = backend.sample(q, uniform(1, 5, len(nvec), dtype=torch.float64))
        log_prob, entropy, stats = backend.forward(q, action[0])
        expected, weights = reference.score(q, action[0]), (uniform(5), uniform(5))
        close((log_prob, entropy, drawn[0]), (*expected, expected[0]), rtol=1e-4, atol=1e-4)
        found = backend.backward(q, action[0], stats, *weights)
        close(found, reference.gradient(q, action[0], *weights), rtol=rtol, atol=1e-5)
        for floor in None, -inf:
            close(backend.softmax(q, floor), reference.softmax(q, floor), rtol=1e-4, atol=1e-5)
        _check_divergence(backend, q, q._replace(logits=logits * 2), True, weights[0], rtol)
        _check_divergence(
            backend, q, q._replace(logits=reference.softmax(q, None) ** 2), False, weights[0], rtol
        )


def _check_divergence(
    backend: ModuleType, q: Operands, p: Operands, is_kl: bool, d_result: Tensor, rtol: float
) -> None:
    result, stats = backend.divergence(q, p, is_kl)
    close(result, reference.divergence(q, p, is_kl), rtol=1e-4, atol=1e-4)
    found = [backend.divergence_backward(q, p, is_kl, stats, d_result, of_p) for of_p in (False, True)]
    close(found, reference.divergence_gradients(q, p, is_kl, d_result), rtol=rtol, atol=1e-5)
