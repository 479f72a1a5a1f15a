"""Packing a weight for the kernels. docs/kernel-internals.md defines the layout."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._utils.arrays import Array

VERSION = 1
_MAGIC = b"SLKERNEL"
_LINE = 64
_PANEL_ROWS = 256
_LANES = 16
_WINDOW_COLUMNS = 16
_HEADER_WORDS = 6
_STEP = np.dtype([("columns", "u1", _LANES), ("values", "<f4", _LANES)])
_WINDOW = np.dtype([("columns", "<u4", _LANES), ("values", "<f4", (8, _LANES))])


def pack(matrices: Array, groups: int) -> Array:
    """Pack float32 `[groups * taps, rows, channels]`, as a `Layout` gives it, into bytes."""
    stacked, rows, channels = matrices.shape
    taps = stacked // groups
    by_group = matrices.reshape(groups, taps, rows, channels).swapaxes(1, 2)
    width = _block_width(np.count_nonzero(matrices) / matrices.size)
    panels = [
        b"".join(_encode_slices(group[row : row + _PANEL_ROWS].reshape(-1, taps * channels), width))
        for group in by_group
        for row in range(0, rows, _PANEL_ROWS)
    ]
    body = b"".join(panels)
    start = _round_up(8 * (_HEADER_WORDS + len(panels) + 1), _LINE)
    bounds = np.cumsum([start, *map(len, panels)]).astype("<u8")
    shape = np.array([VERSION, groups, rows, channels, taps, 0], "<u4")
    head = [_MAGIC, shape.tobytes(), _word(_checksum(body)), bytes(8), bounds.tobytes()]
    head[3] = _word(-_checksum(b"".join(head)))
    return np.frombuffer(b"".join(head).ljust(start, b"\0") + body, np.uint8)


def is_packed(array: Array) -> bool:
    """Whether `array` is a byte vector that starts with a packed weight's signature."""
    return array.dtype == np.uint8 and array.ndim == 1 and array[:8].tobytes() == _MAGIC


def is_intact(packed: Array) -> bool:
    """Whether the signature and both checksums of a packed weight are right."""
    data = packed.tobytes()
    if len(data) < _LINE or len(data) % 8 or not data.startswith(_MAGIC):
        return False
    panel_checksum, _, start = map(int, np.frombuffer(data, "<u8", count=3, offset=32))
    if start % _LINE or start > len(data):
        return False
    return _checksum(data[:start]) == 0 and _checksum(data[start:]) == panel_checksum


def unpack(packed: Array) -> tuple[Array, int]:
    """Return the matrices and the number of groups of a packed weight. The inverse of `pack`."""
    if not is_intact(packed):
        raise ValueError("a weight that is packed for the sparse kernels is damaged")
    data = packed.tobytes()
    version, groups, rows, channels, taps = map(int, np.frombuffer(data, "<u4", 5, len(_MAGIC)))
    if version != VERSION:
        raise ValueError(f"its kernels' weights have version {version}; upgrade sparse_layers")
    if groups * rows * channels * taps > max(2**24, 1000 * len(data)):
        raise ValueError("a weight that is packed for the sparse kernels claims an absurd size")
    per_group = -(-rows // _PANEL_ROWS)
    bounds = np.frombuffer(data, "<u8", groups * per_group + 1, 8 * _HEADER_WORDS).tolist()
    dense = np.zeros((groups, rows, taps * channels), np.float32)
    for index, (start, end) in enumerate(zip(bounds, bounds[1:])):
        group, panel = divmod(index, per_group)
        _read_panel(data[start:end], dense[group, panel * _PANEL_ROWS :])
    by_tap = dense.reshape(groups, rows, taps, channels).swapaxes(1, 2)
    return by_tap.reshape(-1, rows, channels), groups


def _read_panel(data: bytes, out: Array) -> None:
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


def _block_width(density: float) -> int:
    """Return the number of columns in a block, for a weight of this density.

    A narrow block keeps its activations in the first-level cache. A wide one loads and stores each
    row's sums less often, which matters more when rows have few non-zeros.
    """
    return 16 * round(2.8 / max(density, 0.03) ** 0.5)


def _encode_slices(panel: Array, width: int) -> Iterator[bytes]:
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


def _checksum(data: bytes) -> int:
    """Return the sum of the 64-bit words of `data`, modulo 2^64."""
    return int(np.frombuffer(data, "<u8").sum(dtype=np.uint64))


def _word(value: int) -> bytes:
    """Encode `value`, modulo 2^64, as eight little-endian bytes."""
    return (value % 2**64).to_bytes(8, "little")


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
