"""Helpers for NumPy arrays of stored weights.

NumPy has no bfloat16 or float8. The first is held as `uint16` bits, as Paddle holds it, and the
second as `uint8` bits under a dtype from `float8`.
"""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")


def float8(kind: str) -> np.dtype[Any]:
    """Return the dtype for the bits of a float8 type, such as `"e4m3fn"`."""
    return np.dtype("u1", metadata={"name": f"float8_{kind}"})


def dtype_of(array: Array) -> str:
    """Return the name of the type that an array's values have."""
    usual = "bfloat16" if array.dtype == np.uint16 else array.dtype.name
    return dict(array.dtype.metadata or {}).get("name", usual)


def cast_floats(array: Array, dtype: str) -> Array:
    """Return `array` rounded to another of `FLOAT_TYPES`; raise OverflowError if it cannot be."""
    values = _from_bfloat16(array) if array.dtype == np.uint16 else array
    with np.errstate(over="ignore"):
        result = rounded = values.astype("float32" if dtype == "bfloat16" else dtype)
    if dtype == "bfloat16":
        bits = np.where(np.isnan(rounded), np.float32("nan"), rounded).view(np.uint32)
        # To the nearest, and to the even one of two that are equally near.
        result = np.asarray((bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16, np.uint16)
        rounded = _from_bfloat16(result)
    if (np.isinf(rounded) & np.isfinite(values)).any():
        raise OverflowError(f"a value is too large for {dtype}")
    return result


def _from_bfloat16(bits: Array) -> Array:
    return np.asarray(bits.astype(np.uint32) << 16, np.uint32).view(np.float32)


def support_of(array: Array) -> Array:
    """Return a bool array that is true wherever `array` is not zero. -0.0 is a zero."""
    holds_bits = array.dtype.kind == "u" and "float" in dtype_of(array)
    return np.asarray((array << 1 if holds_bits else array) != 0)  # the shift drops the sign bit


def is_quantised(array: Array) -> bool:
    """Whether `array` holds numbers of one byte or less, as only a quantised tensor does."""
    return array.itemsize == 1 and array.dtype != bool


def is_weight(array: Array) -> bool:
    """Whether `array` is a non-empty matrix or kernel of floats or quantised numbers."""
    numeric = "float" in dtype_of(array) or is_quantised(array)
    return numeric and array.ndim > 1 and array.size > 0


def mapped(path: Path) -> Any:
    """Return a file's bytes as a read-only memory map, which the system pages in as needed."""
    with path.open("rb") as file:
        is_empty = not path.stat().st_size  # which cannot be mapped
        return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
