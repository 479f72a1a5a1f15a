"""Packing an array as its kept values and a bitmap with one bit per position."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .arrays import Array

_CHUNK = 2**16  # positions per chunk, few enough that their indices fit in the CPU cache


def packed_bytes(size: int, kept: int, item_size: int) -> int:
    """Return the bytes needed for `kept` values plus a bitmap of `size` positions."""
    return kept * item_size + bitmap_bytes(size)


def bitmap_bytes(size: int) -> int:
    """Return the bytes needed for a bitmap of `size` positions."""
    return -(-size // 8)


def pack(array: Array, kept: Array) -> tuple[Array, Array]:
    """Return the values where `kept` is true, in C order, and `kept` as a little-endian bitmap."""
    flat, flags = array.reshape(-1), kept.reshape(-1)
    values = np.empty(np.count_nonzero(flags), array.dtype)
    for chunk, indices, packed in _chunks(flags):
        flat[chunk].take(indices, out=values[packed], mode="clip")
    return values, np.packbits(flags, bitorder="little")


def flags_of(bitmap: Array, size: int) -> Array:
    """Unpack a little-endian bitmap into a flat bool array of length `size`."""
    return np.unpackbits(bitmap, count=size, bitorder="little").view(bool)


def spread(values: Array, flags: Array, out: Array) -> Array:
    """Fill the flat `out` with `values` where `flags` is true, and with zeros elsewhere."""
    for chunk, indices, packed in _chunks(flags):
        part = out[chunk]
        part.fill(0)
        part[indices] = values[packed]
    return out


def _chunks(flags: Array) -> Iterator[tuple[slice, Array, slice]]:
    """Yield for each chunk: its slice, its true flags' indices, and its slice of packed values."""
    # Indexing with the flags themselves branches on each, and takes several times as long.
    done = 0
    for start in range(0, len(flags), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        (indices,) = flags[chunk].nonzero()
        yield chunk, indices, slice(done, done + len(indices))
        done += len(indices)
