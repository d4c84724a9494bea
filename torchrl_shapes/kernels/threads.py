"""Shares rows among threads. Numba's own pools will not do: they abort on a fork or on two callers."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_GRAIN = 1 << 18  # logits that repay waking a thread
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_IMPORTED_IN = os.getpid()


def share(rows: int, n: int, run: Callable[..., None], *args: Any) -> None:
    """Call `run(first, last, *args)` on slices of rows that are `n` wide, in up to PyTorch's threads."""
    grains = min(rows * n // _GRAIN, rows)
    threads = min(torch.get_num_threads(), grains) if grains > 1 else 1
    if threads == 1:
        return run(0, rows, *args)
    slices = iter([(rows * i // threads, rows * (i + 1) // threads) for i in range(threads)])
    errors: list[BaseException] = []

    def work(_: object = None) -> None:
        try:
            for first, last in slices:
                run(first, last, *args)
        except BaseException as error:  # ctypes would drop it, and the rows would pass for written
            errors.append(error)

    # After an op, PyTorch's OpenMP threads spin on their cores for milliseconds, so it pays to use those very
    # threads. But they hang after a fork, and a smaller team than PyTorch's would have to be rebuilt.
    in_worker = os.getpid() != _IMPORTED_IN or multiprocessing.parent_process() is not None
    if threads == torch.get_num_threads() and not in_worker and _openmp():
        _openmp()(_CALLBACK(work), None, threads, 0)
    else:
        _run_in_pool(work, threads)
    if errors:
        raise errors[0]


@functools.cache
def _openmp() -> Any:
    """The call that opens a parallel region, if PyTorch has loaded an OpenMP library that offers it."""
    return getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchrl_shapes")


def _run_in_pool(work: Callable[[], None], threads: int) -> None:
    helpers = []
    with contextlib.suppress(RuntimeError):  # a pool takes no work once the main thread has ended
        for _ in range(threads - 1):
            helpers.append(_pool(os.getpid()).submit(work))
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
