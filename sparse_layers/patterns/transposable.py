"""Masks with exactly `n` in each row and each column of a square tile."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from itertools import combinations, product

import numpy as np
import paddle
from paddle import Tensor

from .._utils.tensors import batches

# A 4 x 4 tile has at most 90 such masks. A 5 x 5 tile has 2,040 and a 6 x 6 tile 297,200.
_EXHAUSTIVE_LIMIT = 4
# Tiles are solved in batches of this many weights, which bounds the working memory.
_BATCH_WEIGHTS = 2**17
_BALANCING_SWEEPS = 4


def balanced_masks(tiles: Tensor, n: int) -> Tensor:
    """Return a bool mask for each `[m, m]` tile: the best for small `m`, else close to it."""
    solve = _best if tiles.shape[1] <= _EXHAUSTIVE_LIMIT else _near_best
    return paddle.concat([solve(piece, n) for piece in _in_batches(tiles)])


def greedy_masks(tiles: Tensor, n: int, whole: Tensor) -> Tensor:
    """Take each tile's highest scores first, then fill short lines in the tiles marked `whole`."""
    masks = paddle.concat([_take_greedily(piece, n) for piece in _in_batches(tiles)])
    short = paddle.nonzero(whole & (masks.sum(axis=[1, 2]) < n * tiles.shape[1])).flatten()
    if short.shape[0]:
        scores = paddle.gather(tiles, short).astype("float64")
        masks.scatter_(short, _fill_short_lines(paddle.gather(masks, short), scores, n))
    return masks.astype("bool")


def _in_batches(tiles: Tensor) -> Iterator[Tensor]:
    # Greedy choice takes m * m steps however few tiles it gets, so large tiles need large batches.
    for piece in batches(tiles, max(_BATCH_WEIGHTS, 1024 * tiles.shape[1] ** 2)):
        # float64 keeps sums of scores from rounding, and a GPU from multiplying in TF32.
        yield piece.astype("float64")


@cache
def _all_masks(n: int, m: int) -> list[list[float]]:
    rows = [[float(i in kept) for i in range(m)] for kept in combinations(range(m), n)]
    tiles = np.array(list(product(rows, repeat=m)))
    return tiles[(tiles.sum(axis=1) == n).all(axis=1)].reshape(-1, m * m).tolist()


def _best(tiles: Tensor, n: int) -> Tensor:
    m = tiles.shape[1]
    masks = paddle.to_tensor(_all_masks(n, m), dtype="float64", place=tiles.place)
    totals = paddle.matmul(tiles.reshape([-1, m * m]), masks, transpose_y=True)
    return paddle.gather(masks, totals.argmax(axis=1)).reshape(tiles.shape).astype("bool")


def _near_best(tiles: Tensor, n: int) -> Tensor:
    return _fill_short_lines(_take_greedily(_balanced(tiles, n), n), tiles, n).astype("bool")


def _balanced(tiles: Tensor, n: int) -> Tensor:
    """Shift rows and columns in turn until about `n` scores in each are positive.

    Every mask takes `n` from each line, so the shifts do not change which mask is best; they
    only make the greedy order a better guide to it.
    """
    for _ in range(2 * _BALANCING_SWEEPS):
        edge = tiles.topk(n + 1, axis=2)[0][:, :, n - 1 :].mean(axis=2, keepdim=True)
        tiles = (tiles - edge).transpose([0, 2, 1])
    return tiles


def _take_greedily(tiles: Tensor, n: int) -> Tensor:
    """Take each tile's cells from the highest down, while their row and column have room."""
    total, m, _ = tiles.shape
    order = tiles.reshape([total, m * m]).argsort(axis=1, descending=True)
    # Each tile's counts of free places lie in one flat tensor: its rows, then its columns.
    start = paddle.arange(0, total * 2 * m, 2 * m, dtype="int32")
    turns = order.astype("int32").t()
    rows = turns // m
    lines_by_turn = paddle.concat([start + rows, start + m + (turns - rows * m)], axis=1)
    room = paddle.full([total * 2 * m], n, "float32")
    taken = []
    for lines in lines_by_turn.unbind():
        left = paddle.gather(room, lines).reshape_([2, total])
        take = paddle.minimum(*left.unbind()).clip_(max=1)
        room.scatter_(lines, left.subtract_(take).flatten_())
        taken.append(take)
    cells = paddle.zeros([total, m * m], "float32")
    cells = cells.put_along_axis(order, paddle.stack(taken, axis=1), axis=1)
    return cells.astype(tiles.dtype).reshape(tiles.shape)


def _fill_short_lines(masks: Tensor, tiles: Tensor, n: int) -> Tensor:
    """Add one weight to each unfinished tile in every round, by its most profitable exchange.

    For a short row r and a short column c, a kept cell (i, j) gives way to (r, j) and (i, c). One
    always exists: r lacks some column j, which is full, and c lacks one of the n rows that j has.
    """
    total, m, _ = tiles.shape
    while True:
        in_rows, in_columns = masks.sum(axis=2), masks.sum(axis=1)
        unfinished = (in_rows.min(axis=1) < n).astype("float64").reshape([total, 1, 1])
        if not float(unfinished.max()):
            return masks
        r, c = _one_hot(in_rows.argmin(axis=1), m), _one_hot(in_columns.argmin(axis=1), m)
        r, c = r.unsqueeze(2), c.unsqueeze(1)

        gain = _cross(tiles, r, c) - tiles
        allowed = (masks == 1) & (_cross(masks, r, c) == 0)
        gain = paddle.where(allowed, gain, paddle.full_like(gain, -math.inf))
        cell = gain.reshape([total, m * m]).argmax(axis=1)
        i, j = _one_hot(cell // m, m).unsqueeze(2), _one_hot(cell % m, m).unsqueeze(1)
        masks = masks + unfinished * (r * j + i * c - i * j)


def _cross(values: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """At each (i, j), `values[r, j] + values[i, c]` for the one-hot row r and column c."""
    return (values * row).sum(axis=1, keepdim=True) + (values * column).sum(axis=2, keepdim=True)


def _one_hot(indices: Tensor, size: int) -> Tensor:
    return paddle.nn.functional.one_hot(indices, size).astype("float64")
