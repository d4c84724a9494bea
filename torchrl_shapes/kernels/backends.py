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

from . import reference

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
    """Name the back end of this thread's latest log-prob, entropy or sample. None before the first."""
    return state.last


@functools.cache
def load(name: str) -> ModuleType:
    """Import a fused back end: a module with `forward`, `backward` and `sample`."""
    return importlib.import_module(_MODULES[name], __package__)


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
        action, drawn = backend.sample(logits, mask, 1, nvec, uniform(1, 5, len(nvec), dtype=torch.float64))
        inputs, weights = (logits, mask, action[0], 1, nvec), (uniform(5), uniform(5))
        log_prob, entropy, stats = backend.forward(*inputs)
        expected = reference.score(*inputs)
        torch.testing.assert_close(
            (log_prob, entropy, drawn[0]), (*expected, expected[0]), rtol=1e-4, atol=1e-4
        )
        torch.testing.assert_close(
            backend.backward(*inputs, stats, *weights),
            reference.gradient(*inputs, *weights),
            rtol=max(1e-4, 2 * torch.finfo(dtype).eps),
            atol=1e-5,
        )
