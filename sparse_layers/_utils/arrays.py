"""Helpers for NumPy arrays, in which bfloat16 is held as `uint16` bits, as Paddle holds it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def support_of(array: Array) -> Array:
    """Return a bool array that is true wherever `array` is not zero."""
    # `uint16` holds bfloat16. The shift drops the sign bit, so that -0.0 counts as zero.
    return np.asarray((array << 1 if array.dtype == np.uint16 else array) != 0)


def is_weight(array: Array) -> bool:
    """Whether `array` is a non-empty matrix or kernel of floats or quantised integers."""
    numeric = array.dtype.kind == "f" or array.dtype in (np.uint16, np.int8)
    return numeric and array.ndim > 1 and array.size > 0
