"""Turning a layer's input into samples: the vectors that its weight multiplies."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._paddle.private import paddle_class_name
from .._utils.tensors import FLOAT_DTYPES, batches, widened
from ..methods.problem import to_stack
from ..model.layer_types import CONVOLUTIONS, FUSED_LINEAR, LINEARS, TRANSPOSED, layouts_of
from ..patterns.layout import Layout

_PIECE_SIZE = 2**23  # values in one piece of samples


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


def samples(layer: nn.Layer, x: Tensor) -> Iterator[Tensor]:
    """Yield the vectors that the layer's weight multiplies, as `[groups, samples, columns]`.

    Large inputs come in several pieces. Columns are in the order that `Problem` uses.
    """
    if 0 in x.shape:
        return
    if not isinstance(layer, CONVOLUTIONS + TRANSPOSED):
        for piece in batches(x.reshape([-1, x.shape[-1]]), _PIECE_SIZE):
            yield widened(piece).unsqueeze(0)
        return
    # The layer's own convolution with an identity for a weight gives each output's window, so
    # padding, stride, dilation and transposition are exactly Paddle's.
    x, groups, kernel = widened(x), groups_of(layer), layer.weight.shape[2:]
    inputs, transposed = layouts_of(layer)["weight"].stack[2], isinstance(layer, TRANSPOSED)
    columns = inputs * prod(kernel)
    sides = (groups * inputs, columns) if transposed else (groups * columns, inputs)
    identity = to_stack(paddle.eye(columns, dtype=x.dtype).tile([groups, 1, 1]), prod(kernel))
    weight = Layout.convolution((*sides, *kernel), groups, transposed=transposed).to_stored(
        identity
    )
    base = next(cls for cls in CONVOLUTIONS + TRANSPOSED if isinstance(layer, cls))
    window_layer = object.__new__(base)
    vars(window_layer).update(vars(layer))
    _paddle.set_tables(window_layer, {"weight": weight, "bias": None}, {})
    for piece in batches(x, _PIECE_SIZE // prod(kernel)):
        windows = base.forward(window_layer, piece)
        if not _paddle.is_channels_last(layer):
            windows = windows.transpose([0, *range(2, x.ndim), 1])
        yield windows.reshape([-1, groups, columns]).transpose([1, 0, 2])
