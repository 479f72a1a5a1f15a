"""An array as its kept values, and one bit for each position."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .arrays import Array

_CHUNK = 2**16  # positions whose indices stay in the cache


def packed_bytes(size: int, kept: int, item_size: int) -> int:
    return kept * item_size + bitmap_bytes(size)


def bitmap_bytes(size: int) -> int:
    return -(-size // 8)


def pack(array: Array, kept: Array) -> tuple[Array, Array]:
    """The values where `kept` is true, in C order, and its bits, the first lowest."""
    flat, flags = array.reshape(-1), kept.reshape(-1)
    values = np.empty(np.count_nonzero(flags), array.dtype)
    for chunk, indices, run in _runs(flags):
        flat[chunk].take(indices, out=values[run], mode="clip")
    return values, np.packbits(flags, bitorder="little")


def flags_of(bitmap: Array, size: int) -> Array:
    return np.unpackbits(bitmap, count=size, bitorder="little").view(bool)


def spread(values: Array, flags: Array, out: Array) -> Array:
    """Fill the flat `out` with `values` where `flags` is true, and with zeros elsewhere."""
    for chunk, indices, run in _runs(flags):
        part = out[chunk]
        part.fill(0)
        part[indices] = values[run]
    return out


def _runs(flags: Array) -> Iterator[tuple[slice, Array, slice]]:
    # Indexing with the flags themselves branches on each, and takes several times as long.
    done = 0
    for start in range(0, len(flags), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        (indices,) = flags[chunk].nonzero()
        yield chunk, indices, slice(done, done + len(indices))
        done += len(indices)
