"""Reducing the CPU time and memory held by idle threads that have run Paddle's CPU libraries."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

import paddle


def rest_when_idle() -> None:
    """Make this thread's OpenMP workers sleep when idle, instead of spinning on needed cores."""
    _call_if_available("libiomp5.so", "kmp_set_blocktime", 0)


def release_memory() -> None:
    """Release MKL's unused buffers and glibc's free heap memory.

    Both are kept per thread, so other threads would not reuse them.
    """
    _call_if_available("libmklml_intel.so", "MKL_Free_Buffers")
    _call_if_available(None, "malloc_trim", 0)


def _call_if_available(library: str | None, name: str, *arguments: int) -> None:
    """Call a C function of one of Paddle's bundled libraries. Do nothing if it is unavailable."""
    if function := _find_c_function(library, name):
        function(*arguments)


@functools.cache
def _find_c_function(library: str | None, name: str) -> Any:
    """Return the C function `name` from one of Paddle's bundled libraries, or None if missing.

    With `library=None`, look in the running process. The result is always None outside Linux.
    """
    if sys.platform != "linux":
        return None
    path = library and str(Path(paddle.sysconfig.get_lib(), library))
    try:
        return getattr(ctypes.CDLL(path, os.RTLD_LAZY), name, None)
    except OSError:
        return None
