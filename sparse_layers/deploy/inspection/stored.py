"""A weight as a file holds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..._utils.arrays import Array, dtype_of, support_of
from ...patterns.layout import Layout


@dataclass(frozen=True)
class StoredWeight:
    """One weight in a file: its names, shape, size and layouts.

    `support()` computes the non-zero flags when called, so only one weight's are in memory at once.
    """

    names: tuple[str, ...]  # the first is shown, and `--exclude` matches any
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    support: Callable[[], Array]
    layouts: tuple[Layout, ...]  # one for each way in which the weight is multiplied
    spared: str | None = None  # why `sparsify` would leave the weight dense
    note: str | None = None
    is_unreadable: bool = False  # then its zeros are unknown, and `note` says why

    @classmethod
    def of(
        cls,
        names: tuple[str, ...],
        load: Callable[[], Array],
        layouts: tuple[Layout, ...],
        spared: str | None,
    ) -> StoredWeight:
        """Describe a weight that is stored as the plain array which `load` returns."""
        array = load()
        size, dtype = array.nbytes, dtype_of(array)
        return cls(names, array.shape, dtype, size, lambda: support_of(load()), layouts, spared)

    @classmethod
    def unreadable(
        cls, names: tuple[str, ...], shape: tuple[int, ...], dtype: str, size: int, why: str
    ) -> StoredWeight:
        """Describe a weight whose zeros cannot be found. It counts as dense, and fails a check."""
        ones = partial(np.broadcast_to, True, shape)
        return cls(names, shape, dtype, size, ones, (), note=why, is_unreadable=True)
