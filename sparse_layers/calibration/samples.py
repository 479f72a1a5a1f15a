"""Turning a layer's input into samples: the vectors that its weight multiplies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._paddle.private import paddle_class_name
from .._utils.arrays import Array
from .._utils.tensors import FLOAT_DTYPES, widened
from ..data.batches import Batch
from ..data.padding import spread_over
from ..model.layer_types import CONVOLUTIONS, FUSED_LINEAR, LINEARS, TRANSPOSED, layouts_of

_PIECE_SIZE = 2**23  # values in one piece of samples
_ENOUGH_SAMPLES, _ENOUGH_PER_COLUMN = 2**15, 32  # more than both would barely change the moments


class Sampling(NamedTuple):
    """Which of one batch's samples count.

    Attributes:
        real: True for each token that is not padding, or None if none is.
        share: The batch's share of all the data.
        seed: For choosing among more samples than are needed.
    """

    real: Array | None
    share: float
    seed: int

    def chosen(self, grid: Sequence[int], columns: int) -> Array:
        """Return the flat positions in `grid` of the samples to use."""
        flags = spread_over(self.real, grid)
        places = np.arange(prod(grid)) if flags is None else np.flatnonzero(flags)
        enough = 1 + int(self.share * max(_ENOUGH_SAMPLES, _ENOUGH_PER_COLUMN * columns))
        if len(places) <= 2 * enough:
            return places
        return np.sort(np.random.default_rng(self.seed).choice(places, enough, replace=False))


def samplings_for(batches: Sequence[Batch]) -> list[Sampling]:
    total = sum(batch.size for batch in batches)
    return [Sampling(b.real, b.size / total if total else 1, i) for i, b in enumerate(batches)]


def groups_of(layer: nn.Layer) -> int:
    """Return a convolution's number of groups, or 1 for any other layer."""
    return _paddle.conv_groups(layer) if isinstance(layer, CONVOLUTIONS + TRANSPOSED) else 1


def is_plain(layer: nn.Layer) -> bool:
    """Whether the layer's output is known to be its input times its weight, plus its bias."""
    forward = getattr(layer.forward, "__func__", None)
    # Not the tensor-parallel Linears: a shard has only a part of the sum.
    fused: list[Any] = [c for c in type(layer).__mro__ if paddle_class_name(c) == FUSED_LINEAR]
    return any(forward is cls.forward for cls in (*LINEARS, *fused, *CONVOLUTIONS, *TRANSPOSED))


def can_sample(layer: nn.Layer, x: Tensor | None) -> bool:
    """Whether `x` is a float tensor whose shape fits the reduction axis of the layer's weight."""
    (layout,) = layouts_of(layer).values()
    if x is None or x.dtype not in FLOAT_DTYPES or not x.shape:
        return False
    if isinstance(layer, CONVOLUTIONS + TRANSPOSED):
        channels = x.shape[-1 if _paddle.is_channels_last(layer) else 1 % x.ndim]
        return x.ndim == len(layout.shape) and channels == groups_of(layer) * layout.stack[2]
    return x.shape[-1] == layout.stack[2]


def samples(layer: nn.Layer, x: Tensor, sampling: Sampling) -> Iterator[Tensor]:
    """Yield the vectors that the layer's weight multiplies, as `[groups, samples, columns]`.

    Large inputs come in several pieces. Columns are in the order that `Problem` uses.
    """
    if 0 in x.shape:
        return
    groups, grid = groups_of(layer), x.shape[:-1]
    if isinstance(layer, CONVOLUTIONS + TRANSPOSED):
        x = x if _paddle.is_channels_last(layer) else x.transpose([0, *range(2, x.ndim), 1])
        window = _windows(layer, x.shape[1:-1])
        starts = np.arange(x.shape[0]).reshape(-1, *[1] * window.ndim) * prod(x.shape[1:-1])
        grid, places = [x.shape[0], *window.shape[:-1]], np.where(window < 0, -1, window + starts)
    else:
        places = np.arange(prod(grid))
    rows, places = widened(x).reshape([-1, x.shape[-1]]), places.reshape(prod(grid), -1)
    taps, columns = places.shape[1], places.shape[1] * x.shape[-1] // groups
    places = places[sampling.chosen(grid, columns)]
    if (places < 0).any():
        rows = paddle.concat([rows, paddle.zeros_like(rows[:1])])
    size = max(1, _PIECE_SIZE // (groups * columns))
    for start in range(0, len(places), size):
        index = paddle.to_tensor(places[start : start + size].reshape(-1) % rows.shape[0])
        piece = paddle.gather(rows, index).reshape([-1, taps, groups, columns // taps])
        yield (piece if groups == 1 else piece.transpose([2, 0, 1, 3])).reshape(
            [groups, -1, columns]
        )


def output_samples(
    layer: nn.Layer, y: Tensor, sampling: Sampling, columns: int
) -> Iterator[Tensor]:
    """Yield the rows of an ungrouped layer's outputs that belong to the pieces from `samples`."""
    if isinstance(layer, CONVOLUTIONS + TRANSPOSED) and not _paddle.is_channels_last(layer):
        y = y.transpose([0, *range(2, y.ndim), 1])
    rows, places = widened(y).reshape([-1, y.shape[-1]]), sampling.chosen(y.shape[:-1], columns)
    size = max(1, _PIECE_SIZE // columns)
    for start in range(0, len(places), size):
        yield paddle.gather(rows, paddle.to_tensor(places[start : start + size])).unsqueeze(0)


def _windows(layer: nn.Layer, size: Sequence[int]) -> Array:
    """Return the input pixel under each kernel position of each output pixel; -1 in the padding.

    The layer's own convolution runs on an image of pixel numbers, so padding, stride, dilation and
    transposition are exactly Paddle's.
    """
    kernel, is_last = layer.weight.shape[2:], _paddle.is_channels_last(layer)
    taps, is_transposed = prod(kernel), isinstance(layer, TRANSPOSED)
    sides = [1, taps] if is_transposed else [taps, 1]
    identity = paddle.eye(taps, dtype="float64").reshape([*sides, *kernel])
    numbers = paddle.arange(1, prod(size) + 1, dtype="float64")
    numbers = numbers.reshape([1, *size, 1] if is_last else [1, 1, *size])
    base = next(cls for cls in CONVOLUTIONS + TRANSPOSED if isinstance(layer, cls))
    found = base.forward(_paddle.ungrouped_like(layer, base, identity), numbers).numpy()[0]
    return np.rint(found if is_last else np.moveaxis(found, 0, -1)).astype(np.int64) - 1
