"""A weight as a file holds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..._utils.bitmaps import Array
from ...patterns.layout import Layout
from ..packed_format import dtype_of


@dataclass(frozen=True)
class StoredWeight:
    """Its non-zeros are found on demand, one weight at a time."""

    names: tuple[str, ...]  # the first is shown, and `--exclude` matches any
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    support: Callable[[], Array]
    layouts: tuple[Layout, ...]  # one for each way in which it is multiplied
    spared: str | None = None  # why `sparsify` would leave it dense
    note: str | None = None

    @classmethod
    def of(
        cls, names: tuple[str, ...], array: Array, layouts: tuple[Layout, ...], spared: str | None
    ) -> StoredWeight:
        support = lambda: support_of(array)  # noqa: E731
        return cls(names, array.shape, dtype_of(array), array.nbytes, support, layouts, spared)


def support_of(array: Array) -> Array:
    # `uint16` holds bfloat16, whose top bit is a sign that a zero may have too.
    return np.asarray((array << 1 if array.dtype == np.uint16 else array) != 0)


def is_weight(array: Array) -> bool:
    """Whether this is a matrix or a kernel of floats, or of quantised integers."""
    numeric = array.dtype.kind == "f" or array.dtype in (np.uint16, np.int8)
    return numeric and array.ndim > 1 and array.size > 0
