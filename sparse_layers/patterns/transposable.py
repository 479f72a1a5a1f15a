"""Transposable N:M masks: exactly `n` kept weights in each row and column of a square tile."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from itertools import combinations, product

import numpy as np
import paddle
from paddle import Tensor

from .._utils.tensors import batch_size, batches

# A 4 x 4 tile has at most 90 such masks. A 5 x 5 tile has 2,040 and a 6 x 6 tile 297,200.
_EXHAUSTIVE_LIMIT = 4
# Solving tiles needs much working memory, so their batches are smaller than usual by this factor.
_BATCH_DIVISOR = 4
_BALANCING_SWEEPS = 4


def balanced_masks(tiles: Tensor, n: int) -> Tensor:
    """Return a bool mask for each `[m, m]` tile that keeps `n` in every row and column.

    The sum of the kept scores is optimal for small `m`, and close to optimal otherwise.
    """
    solve = _exhaustive_masks if tiles.shape[1] <= _EXHAUSTIVE_LIMIT else _approximate_masks
    return paddle.concat([solve(piece, n) for piece in _in_batches(tiles)])


def greedy_masks(tiles: Tensor, n: int, whole: Tensor) -> Tensor:
    """Return a bool mask for each tile, greedily keeping at most `n` in each row and column.

    In the tiles where `whole` is true, rows and columns are then filled up to exactly `n`.
    """
    masks = paddle.concat([_take_greedily(piece, n) for piece in _in_batches(tiles)])
    underfilled = paddle.nonzero(whole & (masks.sum(axis=[1, 2]) < n * tiles.shape[1])).flatten()
    if underfilled.shape[0]:
        scores = paddle.gather(tiles, underfilled).astype("float64")
        masks.scatter_(underfilled, _fill_short_lines(paddle.gather(masks, underfilled), scores, n))
    return masks.astype("bool")


def _in_batches(tiles: Tensor) -> Iterator[Tensor]:
    """Yield the tiles in batches, as float64."""
    # The greedy search takes m * m steps for any batch size, so large tiles need large batches.
    for piece in batches(
        tiles, max(batch_size(tiles) // _BATCH_DIVISOR, 1024 * tiles.shape[1] ** 2)
    ):
        # float64 keeps sums of scores from rounding, and a GPU from multiplying in TF32.
        yield piece.astype("float64")


@cache
def _all_masks(n: int, m: int) -> list[list[float]]:
    """Return every `m` x `m` mask with `n` ones in each row and column, each flattened."""
    rows = [[float(i in kept) for i in range(m)] for kept in combinations(range(m), n)]
    tiles = np.array(list(product(rows, repeat=m)))
    return tiles[(tiles.sum(axis=1) == n).all(axis=1)].reshape(-1, m * m).tolist()


def _exhaustive_masks(tiles: Tensor, n: int) -> Tensor:
    """Return the highest-scoring transposable mask of each tile, by trying every mask."""
    m = tiles.shape[1]
    masks = paddle.to_tensor(_all_masks(n, m), dtype="float64", place=tiles.place)
    totals = paddle.matmul(tiles.reshape([-1, m * m]), masks, transpose_y=True)
    return paddle.gather(masks, totals.argmax(axis=1)).reshape(tiles.shape).astype("bool")


def _approximate_masks(tiles: Tensor, n: int) -> Tensor:
    """Return a nearly optimal transposable mask for each tile, by a greedy search."""
    return _fill_short_lines(_take_greedily(_balance_scores(tiles, n), n), tiles, n).astype("bool")


def _balance_scores(tiles: Tensor, n: int) -> Tensor:
    """Shift the scores of rows and columns in turn, until about `n` in each are positive.

    Every mask keeps `n` in each row and column, so the shifts do not change which mask is best.
    They only bring the greedy search closer to that mask.
    """
    for _ in range(2 * _BALANCING_SWEEPS):
        cutoff = tiles.topk(n + 1, axis=2)[0][:, :, n - 1 :].mean(axis=2, keepdim=True)
        tiles = (tiles - cutoff).transpose([0, 2, 1])
    return tiles


def _take_greedily(tiles: Tensor, n: int) -> Tensor:
    """Return 0/1 masks that keep cells from the highest score down, at most `n` per line.

    A line is a row or a column of a tile. Some lines may end with fewer than `n`.
    """
    total, m, _ = tiles.shape
    order = tiles.reshape([total, m * m]).argsort(axis=1, descending=True)
    # One flat tensor counts the free slots of all lines: each tile's rows, then its columns.
    start = paddle.arange(0, total * 2 * m, 2 * m, dtype="int32")
    cells_by_step = order.astype("int32").t()
    rows = cells_by_step // m
    lines_by_step = paddle.concat([start + rows, start + m + (cells_by_step - rows * m)], axis=1)
    free_slots = paddle.full([total * 2 * m], n, "float32")
    taken = []
    for lines in lines_by_step.unbind():
        left = paddle.gather(free_slots, lines).reshape_([2, total])
        take = paddle.minimum(*left.unbind()).clip_(max=1)
        free_slots.scatter_(lines, left.subtract_(take).flatten_())
        taken.append(take)
    cells = paddle.zeros([total, m * m], "float32")
    cells = cells.put_along_axis(order, paddle.stack(taken, axis=1), axis=1)
    return cells.astype(tiles.dtype).reshape(tiles.shape)


def _fill_short_lines(masks: Tensor, tiles: Tensor, n: int) -> Tensor:
    """Return the masks with every row and column filled up to `n` kept cells.

    Each round adds one cell to each unfinished tile, by the exchange that gains the most score. For
    a row r and a column c that keep fewer than n, a kept cell (i, j) is replaced by (r, j) and (i,
    c). Such a cell always exists: r lacks some column j, which is full, and c lacks one of the n
    rows that j has.
    """
    total, m, _ = tiles.shape
    while True:
        in_rows, in_columns = masks.sum(axis=2), masks.sum(axis=1)
        unfinished = (in_rows.min(axis=1) < n).astype("float64").reshape([total, 1, 1])
        if not float(unfinished.max()):
            return masks
        r, c = _one_hot(in_rows.argmin(axis=1), m), _one_hot(in_columns.argmin(axis=1), m)
        r, c = r.unsqueeze(2), c.unsqueeze(1)

        gain = _row_plus_column(tiles, r, c) - tiles
        allowed = (masks == 1) & (_row_plus_column(masks, r, c) == 0)
        gain = paddle.where(allowed, gain, paddle.full_like(gain, -math.inf))
        cell = gain.reshape([total, m * m]).argmax(axis=1)
        i, j = _one_hot(cell // m, m).unsqueeze(2), _one_hot(cell % m, m).unsqueeze(1)
        masks = masks + unfinished * (r * j + i * c - i * j)


def _row_plus_column(values: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Return `values[r, j] + values[i, c]` at each (i, j), for the one-hot row r and column c."""
    return (values * row).sum(axis=1, keepdim=True) + (values * column).sum(axis=2, keepdim=True)


def _one_hot(indices: Tensor, size: int) -> Tensor:
    return paddle.nn.functional.one_hot(indices, size).astype("float64")
