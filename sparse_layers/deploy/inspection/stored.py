"""A weight as a file holds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..._utils.arrays import Array, support_of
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
