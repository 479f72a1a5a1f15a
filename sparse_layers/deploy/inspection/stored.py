"""A weight as a file holds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..._utils.arrays import Array, support_of
from ...patterns.layout import Layout
from ..packed_format import dtype_of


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

    @classmethod
    def of(
        cls, names: tuple[str, ...], array: Array, layouts: tuple[Layout, ...], spared: str | None
    ) -> StoredWeight:
        """Describe a weight that is stored as a plain dense array."""
        support = lambda: support_of(array)  # noqa: E731
        return cls(names, array.shape, dtype_of(array), array.nbytes, support, layouts, spared)
