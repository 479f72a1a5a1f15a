"""The panels of a float32 packed weight. docs/kernel-internals.md defines the layout."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._utils.arrays import Array

_LANES = 16
_WINDOW_COLUMNS = 16
_STEP = np.dtype([("columns", "u1", _LANES), ("values", "<f4", _LANES)])
_WINDOW = np.dtype([("columns", "<u4", _LANES), ("values", "<f4", (8, _LANES))])


def block_width(density: float) -> int:
    """Return the number of columns in a block, for a weight of this density.

    A narrow block keeps its activations in the first-level cache. A wide one loads and stores each
    row's sums less often, which matters more when rows have few non-zeros.
    """
    return 16 * round(2.8 / max(density, 0.03) ** 0.5)


def encode(panel: Array, width: int) -> Iterator[bytes]:
    """Yield the bytes of a panel's slices: up to 16 rows each, in blocks of `width` columns."""
    for first in range(0, panel.shape[1], width):
        block = panel[:, first : first + width]
        block = np.pad(block, ((0, -len(block) % _LANES), (0, 0)))
        counts = np.count_nonzero(block, axis=1)
        # Rows with similar non-zero counts share a slice, so that little padding is needed.
        order = np.argsort(-counts, kind="stable").astype(np.uint8)
        block, counts = block[order], counts[order]
        windowed = _suits_windows(block[counts > 0])
        parts = _encode_windows(block) if windowed else _encode_steps(block, counts[0])
        for lane in range(0, np.count_nonzero(counts), _LANES):
            slice_rows = slice(lane, lane + _LANES)
            used = parts[lane // _LANES, : None if windowed else counts[lane]]
            fields = np.array(
                [first, len(used), np.count_nonzero(counts[slice_rows]), windowed], "<u4"
            )
            yield fields.tobytes() + order[slice_rows].tobytes() + used.tobytes()


def _encode_steps(block: Array, longest: int) -> Array:
    """Encode a block as `[slices, longest]` steps, each with one non-zero from each of 16 rows.

    A row with fewer than `longest` non-zeros is padded with zeros.
    """
    by_slice = block.reshape(-1, _LANES, block.shape[1])
    columns = np.argsort(by_slice == 0, axis=2, kind="stable")[..., :longest]
    steps = np.empty((len(by_slice), longest), _STEP)
    steps["columns"] = columns.swapaxes(1, 2)
    steps["values"] = np.take_along_axis(by_slice, columns, axis=2).swapaxes(1, 2)
    return steps


def _suits_windows(rows: Array) -> bool:
    """Whether every eight columns hold at most four non-zeros, and nearly all hold four."""
    if not rows.size or rows.shape[1] % _WINDOW_COLUMNS:
        return False
    counts = np.count_nonzero(rows.reshape(-1, 8), axis=1)
    return bool(counts.max() == 4 and counts.mean() > 3.6)


def _encode_windows(block: Array) -> Array:
    """Encode a block as `[slices, windows]` windows, each with 8 of 16 columns for 16 rows."""
    by_window = block.reshape(len(block) // _LANES, _LANES, -1, _WINDOW_COLUMNS).swapaxes(1, 2)
    halves = (by_window == 0).reshape(*by_window.shape[:3], 2, 8)
    columns: Array = np.argsort(halves, axis=4, kind="stable")[..., :4] + np.array([[0], [8]])
    columns = columns.reshape(*by_window.shape[:3], 8)
    windows = np.empty(by_window.shape[:2], _WINDOW)
    windows["columns"] = (columns << np.arange(0, 32, 4)).sum(axis=3)
    windows["values"] = np.take_along_axis(by_window, columns, axis=3).swapaxes(2, 3)
    return windows


def decode(data: bytes, out: Array) -> None:
    """Decode the slices of one panel, and write their non-zeros into the dense matrix `out`."""
    offset = 0
    while offset < len(data):
        first, count, _, windowed = np.frombuffer(data, "<u4", 4, offset).tolist()
        rows = np.frombuffer(data, np.uint8, _LANES, offset + 16)
        parts = np.frombuffer(data, _WINDOW if windowed else _STEP, count, offset + 16 + _LANES)
        offset += 16 + _LANES + parts.nbytes
        columns, values = parts["columns"].astype(np.int64), parts["values"]
        if windowed:
            columns = columns[:, None] >> np.arange(0, 32, 4)[:, None] & 15
            columns += _WINDOW_COLUMNS * np.arange(count)[:, None, None]
        nonzero = values != 0
        out[np.broadcast_to(rows, nonzero.shape)[nonzero], first + columns[nonzero]] = values[
            nonzero
        ]
