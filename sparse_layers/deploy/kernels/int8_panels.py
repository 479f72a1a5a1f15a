"""The panels of an int8 packed weight. docs/kernel-internals.md defines the layout.

A column here is a quad: the weights of four inputs, as one 32-bit word.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from ..._utils.arrays import Array

_LANES = 16
_HEADER = np.dtype(
    [
        ("first_column", "<u4"),
        *((name, "u1") for name in ("lanes", "is_dense", "is_first", "is_last")),
        ("counts", "u1", 4),
        ("digest", "<u4"),
        ("rows", "u1", _LANES),
    ]
)
_STEP = np.dtype([("columns", "u1", _LANES), ("values", "<i4", _LANES)])
_DENSE_STEP = np.dtype([("values", "<i4", _LANES)])
# Dense steps need no columns, so they are smaller than steps that skip a few zeros.
_DENSE_ABOVE = 0.85


def block_width(columns: int, density: float) -> int:
    """Return the number of columns in a block, so that the blocks come out equal.

    Only a single token reads these blocks, and its part of one must fit the registers. A very
    sparse weight gains more from wide blocks, which have fewer slices.
    """
    widest = 128 if density <= 0.25 else 64
    blocks = -(-columns // widest)
    return -(-columns // blocks)


def encode(panel: Array, width: int) -> Iterator[bytes]:
    """Yield the bytes of a panel's slices: up to 16 rows each, in blocks of `width` columns."""
    rows, columns = panel.shape
    for first in range(0, columns, width):
        block = np.pad(panel[:, first : first + width], ((0, -rows % _LANES), (0, 0)))
        is_dense = np.count_nonzero(block) > _DENSE_ABOVE * rows * block.shape[1]
        counts = (
            np.full(len(block), block.shape[1]) if is_dense else np.count_nonzero(block, axis=1)
        )
        # Rows with similar counts share a slice, so that little padding is needed.
        order = np.argsort(-counts, kind="stable")
        counts, by_slice = counts[order], block[order].reshape(-1, _LANES, block.shape[1])
        steps = np.empty((len(by_slice), counts[0]), _DENSE_STEP if is_dense else _STEP)
        if not is_dense:
            kept = np.argsort(by_slice == 0, axis=2, kind="stable")[..., : counts[0]]
            steps["columns"], by_slice = kept.swapaxes(1, 2), np.take_along_axis(by_slice, kept, 2)
        steps["values"] = by_slice.swapaxes(1, 2)
        # The first block starts each row's sums and the last finishes them, so both list all rows.
        is_first, is_last = first == 0, first + width >= columns
        listed = rows if is_first or is_last else min(rows, np.count_nonzero(counts))
        for start in range(0, listed, _LANES):
            lanes = slice(start, start + _LANES)
            flags = min(_LANES, listed - start), is_dense, is_first, is_last
            header = np.array((first, *flags, counts[lanes][::4], 0, order[lanes]), _HEADER)
            yield header.tobytes() + steps[start // _LANES, : counts[start]].tobytes()


def with_digest(data: bytes, weight: Array) -> bytes:
    """Return a panel whose first slice holds a CRC of the whole weight.

    The kernels tell weights apart by their checksums, which a reordering would leave the same.
    """
    header = np.frombuffer(data, _HEADER, 1).copy()
    header["digest"] = zlib.crc32(weight.tobytes())
    return header.tobytes() + data[_HEADER.itemsize :]


def decode(data: bytes, out: Array) -> None:
    """Decode the slices of one panel, and write their non-zero quads into the matrix `out`."""
    offset = 0
    while offset < len(data):
        (header,) = np.frombuffer(data, _HEADER, 1, offset)
        kind = _DENSE_STEP if header["is_dense"] else _STEP
        steps = np.frombuffer(data, kind, header["counts"][0], offset + _HEADER.itemsize)
        offset += _HEADER.itemsize + steps.nbytes
        step, lane = np.nonzero(steps["values"])
        columns = step if header["is_dense"] else steps["columns"][step, lane].astype(np.int64)
        out[header["rows"][lane], columns + header["first_column"]] = steps["values"][step, lane]
