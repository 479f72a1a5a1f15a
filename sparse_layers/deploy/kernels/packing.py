"""Packing a weight for the kernels. docs/kernel-internals.md defines the layout.

A weight comes as float32 matrices `[groups * taps, rows, channels]`, as a `Layout` gives them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import IntEnum

import numpy as np

from ..._utils.arrays import Array
from . import float_panels, int8_panels, rounding

VERSION = 2
QUAD = 4  # the inputs that one int8 dot product takes
_MAGIC = b"SLKERNEL"
_LINE = 64
_PANEL_ROWS = 256
_HEADER_WORDS = 6
_LARGEST_SUM = (2**31 - 1) // 255  # of a row's absolute integers, for its dot products to fit


class Kind(IntEnum):
    """How a weight is stored, and so which kernel multiplies by it."""

    FLOAT32 = 0
    INT8 = 1
    DEPTHWISE = 2


def pack(matrices: Array, groups: int) -> Array:
    """Pack a weight's non-zeros as float32."""
    width = float_panels.block_width(np.count_nonzero(matrices) / matrices.size)
    panels = _panels(_by_row(matrices, groups), float_panels.encode, width)
    return _sealed(Kind.FLOAT32, matrices.shape, groups, panels)


def pack_depthwise(matrices: Array, groups: int) -> Array:
    """Pack the whole float32 weight of a convolution with one input channel in each group."""
    table = _by_row(matrices, groups).astype("<f4").tobytes()
    return _sealed(Kind.DEPTHWISE, matrices.shape, groups, [], table)


def pack_int8(matrices: Array, groups: int, moments: Array | None = None) -> Array:
    """Round a weight to int8, with a scale for each output, and pack its non-zero quads.

    With `moments`, each input channel's mean and variance, rounding keeps the outputs' means.

    Raises:
        ValueError: If the weight is not finite, or its sums could overflow. The message says which.
    """
    weight = _by_row(_padded_to_quads(matrices), groups)
    if not np.isfinite(weight).all():
        raise ValueError("it holds NaN or infinity")
    scales = rounding.scales_of(weight)
    steps = weight / scales
    if moments is not None:
        for rows, inputs in zip(steps, _by_column(moments, groups, len(matrices) // groups)):
            rows[:] = rounding.round_keeping_mean(rows, *inputs)
    integers = np.rint(steps).astype(np.int8, order="C")
    if np.abs(integers).sum(axis=2, dtype=np.int64).max() > _LARGEST_SUM:
        raise ValueError("it has too many inputs for 32-bit sums")
    quads = integers.view("<i4")
    width = int8_panels.block_width(quads.shape[2], np.count_nonzero(quads) / quads.size)
    table = scales.tobytes() + integers.sum(axis=2, dtype="<i4").tobytes()
    panels = _panels(quads, int8_panels.encode, width)
    panels[0] = int8_panels.with_digest(panels[0], quads)
    return _sealed(Kind.INT8, matrices.shape, groups, panels, table, width)


def share_of_zero_quads(matrices: Array) -> float:
    """Return the share of a weight that the int8 kernel can skip."""
    quads = _padded_to_quads(matrices != 0).reshape(-1, QUAD)
    return 1 - np.count_nonzero(quads.view("<i4")) / len(quads)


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


def sizes_of(packed: Array) -> list[int]:
    """Return a packed weight's groups, rows and channels in a group, and kernel positions."""
    return np.frombuffer(packed[:_LINE].tobytes(), "<u4", 4, len(_MAGIC) + 4).tolist()


def unpack(packed: Array) -> tuple[Array, int]:
    """Return a packed weight's matrices and number of groups. An int8 weight gives its integers."""
    if not is_intact(packed):
        raise ValueError("a weight that is packed for the sparse kernels is damaged")
    data = packed.tobytes()
    version = int(np.frombuffer(data, "<u4", 1, len(_MAGIC))[0])
    groups, rows, channels, taps = sizes_of(packed)
    if not 1 <= version <= VERSION:
        raise ValueError(f"its kernels' weights have version {version}; upgrade sparse_layers")
    if groups * rows * channels * taps > max(2**24, 1000 * len(data)):
        raise ValueError("a weight that is packed for the sparse kernels claims an absurd size")
    kind = Kind(int(np.frombuffer(data, "<u2", 1, 28)[0]))
    if kind is Kind.DEPTHWISE:
        dense = np.frombuffer(data, "<f4", groups * rows * taps, 8 * (_HEADER_WORDS + 1))
    elif kind is Kind.INT8:
        quads = np.zeros((groups, rows, taps * -(-channels // QUAD)), "<i4")
        dense = _read_panels(data, int8_panels.decode, quads).view(np.int8)
    else:
        floats = np.zeros((groups, rows, taps * channels), np.float32)
        dense = _read_panels(data, float_panels.decode, floats)
    by_tap = dense.reshape(groups, rows, taps, -1)[..., :channels].swapaxes(1, 2)
    return by_tap.reshape(-1, rows, channels), groups


def _by_column(moments: Array, groups: int, taps: int) -> Array:
    """Return the means and variances `[2, inputs]` as `[groups, 2, columns]`, padded like a row."""
    by_group = moments.reshape(2, groups, -1).swapaxes(0, 1)
    padded = np.pad(by_group, ((0, 0), (0, 0), (0, -by_group.shape[2] % QUAD)), mode="edge")
    return np.tile(padded, taps)


def _padded_to_quads(matrices: Array) -> Array:
    """Return a contiguous copy of the matrices, with zeros up to a multiple of four channels."""
    padded = np.pad(matrices, ((0, 0), (0, 0), (0, -matrices.shape[2] % QUAD)))
    return np.ascontiguousarray(padded)


def _by_row(matrices: Array, groups: int) -> Array:
    """Return the weight as `[groups, rows, taps * channels]`."""
    _, rows, channels = matrices.shape
    return matrices.reshape(groups, -1, rows, channels).swapaxes(1, 2).reshape(groups, rows, -1)


def _panels(
    weight: Array, encode: Callable[[Array, int], Iterator[bytes]], width: int
) -> list[bytes]:
    """Encode each panel of `[groups, rows, columns]`, in blocks of `width` columns."""
    starts = range(0, weight.shape[1], _PANEL_ROWS)
    return [b"".join(encode(g[row : row + _PANEL_ROWS], width)) for g in weight for row in starts]


def _read_panels(data: bytes, decode: Callable[[bytes, Array], None], out: Array) -> Array:
    """Decode every panel of a packed weight into `out`, of the shape `[groups, rows, columns]`."""
    per_group = -(-out.shape[1] // _PANEL_ROWS)
    bounds = np.frombuffer(data, "<u8", len(out) * per_group + 1, 8 * _HEADER_WORDS).tolist()
    for index, (start, end) in enumerate(zip(bounds, bounds[1:])):
        group, panel = divmod(index, per_group)
        decode(data[start:end], out[group, panel * _PANEL_ROWS :])
    return out


def _sealed(
    kind: Kind,
    shape: tuple[int, ...],
    groups: int,
    panels: list[bytes],
    table: bytes = b"",
    width: int = 0,
) -> Array:
    """Join a header, the directory of panels, a table and the panels, with their checksums."""
    (stacked, rows, channels), body = shape, b"".join(panels)
    start = -(-(8 * (_HEADER_WORDS + len(panels) + 1) + len(table)) // _LINE) * _LINE
    bounds = np.cumsum([start, *map(len, panels)]).astype("<u8")
    version = 1 if kind is Kind.FLOAT32 else VERSION
    sizes = np.array(
        [version, groups, rows, channels, stacked // groups, kind | width << 16], "<u4"
    )
    head = [_MAGIC, sizes.tobytes(), _word(_checksum(body)), bytes(8), bounds.tobytes(), table]
    head[3] = _word(-_checksum(b"".join(head).ljust(start, b"\0")))
    return np.frombuffer(b"".join(head).ljust(start, b"\0") + body, np.uint8)


def _checksum(data: bytes) -> int:
    """Return the sum of the 64-bit words of `data`, modulo 2^64."""
    return int(np.frombuffer(data, "<u8").sum(dtype=np.uint64))


def _word(value: int) -> bytes:
    """Encode `value`, modulo 2^64, as eight little-endian bytes."""
    return (value % 2**64).to_bytes(8, "little")
