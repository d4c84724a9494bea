"""A second device for machines that have none. It computes on the CPU, and counts syncs and launches.

Its tensors say that they are on "meta", so the library takes the path that it takes on a GPU. A sync is what
`torch.cuda.set_sync_debug_mode` reports: reading a value, a shape that depends on values, or a blocking copy.
A launch is any op that is more than a view or an allocation, or one of our kernels.
"""

import importlib.util
import os
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map

from torchrl_shapes.kernels import backends

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_TRITON = importlib.util.find_spec("triton") is not None
DEVICE = torch.device("meta")
aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.is_nonzero, aten.nonzero}
READS |= {aten.masked_select, aten._unique2, aten.unique_consecutive, aten.unique_dim, aten.bincount}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WITH_LENGTHS = {aten._pack_padded_sequence}  # these keep the lengths of sequences on the CPU
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
syncs, launches = [], []


def note_sync():
    frames = [x for x in traceback.extract_stack() if "/torch/" not in x.filename and x.filename != __file__]
    syncs.append(" < ".join(f"{x.filename.split('/')[-1]}:{x.lineno}" for x in frames[:-4:-1]))


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, **layout, device=DEVICE)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"Remote({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    op, given = func.overloadpacket, [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_remote, target = any(isinstance(x, Remote) for x in given), kwargs.get("device")
    if not is_remote and target != DEVICE:
        return func(*args, **kwargs)
    on_host = [x for x in given if not isinstance(x, Remote) and x.ndim]
    stays = target in (None, DEVICE)
    if op is aten._to_copy:
        is_sync = not stays or (not is_remote and not kwargs.get("non_blocking"))
    elif op is aten.copy_:
        is_sync, stays = bool(on_host) and not any(args[2:]), isinstance(args[0], Remote)
    elif op in INDEXING and isinstance(args[0], Remote):
        is_sync = any(x is not None and (x.dtype == torch.bool or x.is_cpu) for x in args[1])
    elif op in WITH_LENGTHS:
        is_sync = False
    elif on_host and is_remote:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    else:
        is_sync = op in READS
    if is_sync:
        note_sync()
    if not func.is_view and op not in ALLOCATIONS and op is not aten._unsafe_view:
        launches.append(op.__name__)
    options = kwargs | {"device": torch.device("cpu")} if target else kwargs
    held, options = tree_map(lambda x: x.held if isinstance(x, Remote) else x, (args, options))
    out = func(*held, **options)
    if not stays:
        return args[0] if op is aten.copy_ else out
    if op in WITH_LENGTHS:
        return Remote(out[0]), out[1]
    out = tree_map(lambda x: Remote(x) if isinstance(x, torch.Tensor) else x, out)
    return return_and_correct_aliasing(func, args, kwargs, out) if is_remote else out


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


class FromData(TorchFunctionMode):
    """These would drop their data before the dispatcher sees it, since the device is "meta"."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor:
            func, args, kwargs = (
                torch.tensor,
                args[1:],
                {"device": args[0].device, "dtype": args[0].dtype} | kwargs,
            )
        is_made_there = func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta"
        if is_made_there and not isinstance(args[0], Remote):
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if (
            func is torch.Tensor.__setitem__
            and isinstance(args[0], Remote)
            and isinstance(args[2], int | float)
        ):
            args = (*args[:2], args[0].new_full((), args[2]))
        return func(*args, **kwargs)


class Recorded:
    """Stands in for a Triton kernel. Without the interpreter, its results stay unwritten."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*args, **options):
            launches.append(f"triton {self.kernel.fn.__name__}")
            if INTERPRETED:
                with _disable_current_modes():
                    self.kernel[grid](*(x.held if isinstance(x, Remote) else x for x in args), **options)

        return launch


@contextmanager
def with_triton():
    """Make `kernels/cuda` serve the simulated device, as it serves a GPU."""
    from torchrl_shapes.kernels import cuda

    def are_plain(*tensors, check=backends.are_plain):
        with _disable_current_modes():
            return check(*(x.held if isinstance(x, Remote) else x for x in tensors))

    patches = [
        mock.patch.dict(backends._DEFAULTS, {DEVICE.type: "triton"}),
        mock.patch.dict(backends._faults),
        mock.patch.object(backends, "self_check"),  # it would count as launches and syncs
    ]
    for name, module in list(sys.modules.items()):
        if name.startswith("torchrl_shapes.kernels."):
            if hasattr(module, "are_plain"):
                patches.append(mock.patch.object(module, "are_plain", are_plain))
            for kernel in (x for x in vars(module).values() if isinstance(x, cuda.Kernel)):
                patches += [mock.patch.object(kernel, key, Recorded(x)) for key, x in vars(kernel).items()]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        stack.callback(cuda._kept_bounds.cache_clear)
        yield


@contextmanager
def other_device(name):
    """Gives the device, which is real for "cuda". Under `TRITON_INTERPRET=1` either runs our kernels."""
    if name == "cuda":
        yield torch.device(name)
        return
    with FromData(), Factories(), with_triton() if INTERPRETED else nullcontext():
        yield DEVICE


def host_syncs(device, call):
    """Where `call` makes the host wait for the device."""
    if device == DEVICE:
        syncs.clear()
        call()
        return list(syncs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{x.filename}:{x.lineno}" for x in caught if "called a synchronizing" in str(x.message)]
