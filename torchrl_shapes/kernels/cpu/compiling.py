"""How the loops are compiled and cached."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from ..._private import NUMBA_CACHE

helper = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
_SHARED_CODE = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


class _ForgivingCache(FunctionCache):
    """A cache only saves time, so a file that is cut short or cannot be written costs only a compilation."""

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except Exception:  # unpickling damaged bytes can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *args: Any) -> None:
        with suppress(Exception):  # it reads the index first
            super().save_overload(*args)


def loop(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache it."""
    # Numba's cache watches only the function's own file, but names its entries after the function.
    function.__qualname__ += f"_{_SHARED_CODE:x}"
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache is writable
        setattr(compiled, NUMBA_CACHE, _ForgivingCache(function))
    return compiled
