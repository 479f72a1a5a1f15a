"""The speed, threads and memory of the CPU libraries that Paddle bundles."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle

_MKL, _PROCESSOR_VARIABLE = "libmklml_intel.so", "MKL_DEBUG_CPU_TYPE"


def choose_fast_products() -> None:
    """On an AMD processor, make MKL take its AVX kernels, which are three to five times as fast.

    MKL chooses once, at the process's first product. The environment is left as it was, so that a
    child process times a predictor as the user's own would run.
    """
    if sys.platform != "linux" or _PROCESSOR_VARIABLE in os.environ:
        return
    words = set(Path("/proc/cpuinfo").read_text().split())
    if {"AuthenticAMD", "avx2", "fma"} <= words:
        os.environ[_PROCESSOR_VARIABLE] = "7" if "avx512bw" in words else "5"
        try:
            square = paddle.to_tensor([[1.0] * 8] * 8, "float32", paddle.CPUPlace())
            paddle.matmul(square, square)
        finally:
            del os.environ[_PROCESSOR_VARIABLE]


@contextmanager
def using(count: int) -> Iterator[None]:
    """Inside the block, this thread's matrix products run on `count` threads."""
    set_threads = _find_c_function(_MKL, "MKL_Set_Num_Threads_Local") or (lambda count: 0)
    before = set_threads(count)
    try:
        yield
    finally:
        set_threads(before)


def rest_when_idle() -> None:
    """Make this thread's OpenMP workers sleep when idle, instead of spinning on needed cores."""
    _call_if_available("libiomp5.so", "kmp_set_blocktime", 0)


def release_memory() -> None:
    """Release MKL's unused buffers and glibc's free heap memory.

    Both are kept per thread, so other threads would not reuse them.
    """
    _call_if_available(_MKL, "MKL_Free_Buffers")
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
