"""Cutting a stack of matrices into equal tiles, and joining them again."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor


def tiles_along(length: int, size: int) -> int:
    """Return how many tiles of `size` are needed to cover `length`."""
    return -(-length // size)


def to_tiles(matrices: Tensor, rows: int, columns: int, fill: float = 0) -> Tensor:
    """Cut matrices into `[tiles, rows, columns]`, padding the tiles at an edge with `fill`."""
    for axis, size in ((1, rows), (2, columns)):
        padding = list(matrices.shape)
        padding[axis] = -padding[axis] % size
        if padding[axis]:
            matrices = paddle.concat([matrices, paddle.full(padding, fill, matrices.dtype)], axis)
    if rows > 1:
        across = matrices.shape[2] // columns
        matrices = matrices.reshape([-1, rows, across, columns]).transpose([0, 2, 1, 3])
    return matrices.reshape([-1, rows, columns])


def from_tiles(tiles: Tensor, shape: Sequence[int]) -> Tensor:
    """Join tiles back into matrices of `shape`, dropping the padding. Undoes `to_tiles`."""
    _, rows, columns = tiles.shape
    stacked, outputs, inputs = shape
    across = tiles_along(inputs, columns)
    if rows > 1:
        tiles = tiles.reshape([-1, across, rows, columns]).transpose([0, 2, 1, 3])
    padded = tiles.reshape([stacked, -1, across * columns])
    return padded if list(padded.shape) == list(shape) else padded[:, :outputs, :inputs]
