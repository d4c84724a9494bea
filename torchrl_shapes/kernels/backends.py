"""Which back end serves a call: Numba on the CPU, Triton on CUDA, and the reference for the rest."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._private import are_plain, in_transform
from ..shapes import Shape
from . import self_check
from .bits import in_words
from .loss_reference import Tables
from .operands import Operands
from .pointers import BOOL, FLOAT32, readable
from .scan_tables import NUMBERS

_NAMES = ("auto", "reference", "numba", "triton")
_MODULES = {"numba": ".cpu", "triton": ".cuda"}
_DEFAULTS = {"cpu": "numba", "cuda": "triton"}
_CPU = torch.device("cpu")
_DTYPES = {"numba": (torch.float32, torch.bfloat16), "triton": (torch.float32, torch.bfloat16, torch.float16)}
_SETTINGS = (torch.float32, torch.float64, torch.int64)
_SCANNED = {*NUMBERS, torch.bool}
_MOST_ROWS = 2**27  # of a loss, whose Triton kernels index in int32


# A back end, a device and a dtype, and then the dtype of a dense op's second operand, or an op's name.
_Key = tuple[str, torch.device, torch.dtype, torch.dtype | str | None]


class _State(threading.local):
    def __init__(self) -> None:
        self.forced = "auto"
        self.last: str | None = None


state = _State()
# Why a `_Key` is off, or None if it passed for any heads. With heads after it, it passed for those.
_faults: dict[tuple[object, ...], str | None] = {}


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


def serving(given: Operands, action: Tensor | None = None, other: Operands | None = None) -> str:
    """Name the back end for these operands. `other`, which may be `given`, asks for those of `dense_ops`."""
    logits, other_dtype = given.logits, None
    tensors = [logits, given.mask if isinstance(given.mask, Tensor) else None, action]
    if other is not None:
        tensors += other.logits, other.mask if isinstance(other.mask, Tensor) else None
        other_dtype = other.logits.dtype
    is_compiled = torch.compiler.is_compiling()  # such code may serve any widths
    plain, nvec = (is_plain(*tensors), None) if is_compiled else (are_plain(*tensors), given.nvec)
    words = in_words(given.mask) or (other is not None and in_words(other.mask))
    return choose(state.forced, logits.device, logits.dtype, plain, other_dtype, nvec, words)


def can_loop(*tensors: Tensor | None) -> bool:
    """Whether a Numba loop that has no counterpart on other devices may run on these now."""
    if torch.compiler.is_compiling() or state.forced not in ("auto", "numba"):
        return False
    for x in tensors:
        if x is not None and not x.is_cpu:
            return False
    return _obstacle(("numba", _CPU, torch.float32, None), are_plain(*tensors)) is None


def run_loss(op: str, tables: Tables, shapes: tuple[Shape, ...], settings: Tables, *options: object) -> Any:
    """What a back end's function `op` gives, or None if none can read these now.

    The first of the `tables` is the loss mask. Any but the second may be None.
    """
    if torch.compiler.is_compiling() or not shapes[0] or not 0 < tables[1].numel() <= _MOST_ROWS:
        return None
    device, dtypes, held = tables[1].device, (BOOL, *[FLOAT32] * 4), []
    for x, shape, dtype in zip(tables, shapes, dtypes, strict=False):
        if x is not None and (x.dtype not in dtype or x.shape != shape or x.device != device):
            return None
    for x in settings:
        is_number = isinstance(x, Tensor) and not (x.ndim or x.requires_grad) and x.dtype in _SETTINGS
        if x is not None and not (is_number and (x.is_cpu or x.device == device)):
            return None
    if not are_plain(*tables, *settings) or (backend := _for_op(op, device)) is None:
        return None
    for x, shape, dtype in zip(tables, shapes, dtypes, strict=False):
        held.append(None if x is None else readable(f"an input of {op}", x, dtype, shape, device))
    return getattr(backend, op)(held, settings, *options)


def run_scan(tables: Tables, axis: int) -> tuple[Tensor, Tensor] | None:
    """The same for a back end's `scan`. Only the first table cannot be None."""
    if torch.compiler.is_compiling() or not are_plain(*tables) or not tables[0].numel():
        return None
    has_gradients = torch.is_grad_enabled()
    for x in tables:
        if x is not None and (x.dtype not in _SCANNED or (has_gradients and x.requires_grad)):
            return None
    return (backend := _for_op("scan", tables[0].device)) and backend.scan(tables, axis)


def _for_op(op: str, device: torch.device) -> Any:
    if (name := state.forced) == "auto":  # `device.type` is slow
        name = _DEFAULTS.get("cpu" if device == _CPU else device.type, "reference")
    key = name, device, torch.float32, op if name == "triton" else None
    return None if name == "reference" or (_faults.get(key, True) and _obstacle(key, True)) else load(name)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read the memory of these, now or when compiled code runs."""
    if not torch.compiler.is_compiling():
        return are_plain(*tensors)
    floats = [x for x in tensors if x is not None and x.is_floating_point()]
    tangents = [unpack_dual(x).tangent is not None for x in floats]
    return not (_is_exporting() or in_transform() or any(tangents))


@torch.compiler.assume_constant_result  # or torch 2.11 answers True whenever it compiles
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # torch.compile runs this once, when it traces
def choose(
    forced: str,
    device: torch.device,
    dtype: torch.dtype,
    plain: bool,
    other: torch.dtype | None = None,
    nvec: tuple[int, ...] | None = None,
    words: bool = False,
) -> str:
    """Name the back end for logits of this kind. `plain` says that their memory may be read directly.

    `other` is the dtype of a dense op's second operand. With no `nvec`, the choice holds for any heads.
    `words` says that a mask is packed in them.
    """
    name = _DEFAULTS.get(device.type, "reference") if forced == "auto" else forced
    if name != "reference" and (obstacle := _obstacle((name, device, dtype, other), plain, nvec, words)):
        if forced != "auto":
            raise RuntimeError(f"use_backend({name!r}) cannot serve this call: {obstacle}.")
        name = "reference"
    state.last = name
    return name


def _obstacle(key: _Key, plain: bool, nvec: Shape | None = None, words: bool = False) -> str | None:
    """Why a back end cannot serve, if it cannot."""
    if not plain:
        return "only the reference serves torch.func, forward mode, tracing, export and tensor subclasses"
    if key in _faults:
        return _faults[key]
    if (key, nvec, words) in _faults:
        return None
    name, device, dtype, other = key
    interpreted = name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if _DEFAULTS.get(device.type) != name and not interpreted:
        return f"the logits are on {device}"
    for each in dtype, other if isinstance(other, torch.dtype) else dtype:
        if each not in _DTYPES[name]:
            return f"the logits are {each}, and it takes {', '.join(map(str, _DTYPES[name]))}"
    try:
        obstacle = _first_use(key, nvec, words)
    except Exception as error:  # a broken compiler or driver can raise anything
        if _is_out_of_memory(error):
            obstacle = "its self-check ran out of memory, and will be tried again at the next call"
        else:
            obstacle = _faults[key] = f"it failed on first use with {type(error).__name__}: {error}"
    if obstacle and state.forced == "auto":
        message = f"Using the PyTorch reference for {dtype} on {device} in place of the {name} kernel"
        warnings.warn(f"{message}: {obstacle}", RuntimeWarning, stacklevel=2)
    return obstacle


def _first_use(key: _Key, nvec: Shape | None, words: bool) -> str | None:
    """Import a back end, and check the variants that `nvec` can run. Returns why that must wait, if it must.

    Checking a variant compiles it, so the others wait until they are needed. Numba's loops are not checked.
    """
    (name, device, dtype, other), backend = key, load(key[0])
    if name != "triton":
        _faults[key] = None
        return None
    for heads in backend.variants(nvec):
        if (key, heads, words) in _faults:
            continue
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "its self-check cannot run inside a CUDA graph capture, so make one call before capturing"
        if isinstance(other, str):
            self_check.of_op(backend, device, other)
            _faults[key] = None
            break
        if other is None:
            self_check.of_score(backend, device, dtype, heads, words)
        else:
            self_check.of_dense(backend, device, dtype, heads, words, other)
        _faults[key, heads, words] = None
    _faults[key, nvec, words] = None
    return None


def _is_out_of_memory(error: BaseException) -> bool:
    """A driver or Triton says so only in words, and `assert_close` raises another error from it."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    is_said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return is_said or (error.__cause__ is not None and _is_out_of_memory(error.__cause__))
