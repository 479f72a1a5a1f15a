"""The mean and variance of each input channel of a layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import nn

from .. import _paddle
from .._utils.arrays import Array
from .._utils.tensors import FLOAT_DTYPES, to_array
from ..data.examples import tensors_in
from ..evaluation.running import call
from ..model.interception import intercepting
from ..model.layer_types import CONVOLUTIONS, TRANSPOSED

_MIN_TOKENS = 16  # with fewer, whatever is fitted to the moments would fit those tokens alone


@dataclass
class InputMoments:
    """The number of tokens that a weight has seen, and each input channel's sum and squared sum."""

    tokens: int = 0
    total: Any = 0.0
    squares: Any = 0.0

    def add(self, layer: nn.Layer, x: Array) -> None:
        """Count the tokens of an input of `layer`."""
        axis = channel_axis(layer)
        if x.ndim < 2 or not x.size or np.shape(self.total) not in ((), (x.shape[axis],)):
            return
        tokens = np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]).astype(np.float64)
        self.tokens += len(tokens)
        with np.errstate(invalid="ignore"):
            self.total = self.total + tokens.sum(axis=0)
        self.squares = self.squares + np.square(tokens).sum(axis=0)

    def mean_and_variance(self) -> Array | None:
        """Return both for each channel, as two rows, or None if too little is known of them."""
        if self.tokens < _MIN_TOKENS or not 0 < np.sum(self.squares) < np.inf:
            return None
        mean, power = self.total / self.tokens, self.squares / self.tokens
        variance = np.maximum(power - mean**2, 0)
        # A channel that is constant or silent on these tokens may not be so later.
        return np.stack([mean, variance + 0.1 * variance.mean() + 1e-4 * power.mean()])


def channel_axis(layer: nn.Layer) -> int:
    """Return the axis of the channels in a layer's input and output."""
    is_first = isinstance(layer, CONVOLUTIONS + TRANSPOSED) and not _paddle.is_channels_last(layer)
    return 1 if is_first else -1


def measure_inputs(
    model: nn.Layer,
    example: Any,
    moments: Mapping[nn.Layer, InputMoments],
    select: Callable[[Any], Any] = lambda x: x,
) -> None:
    """Run `model` on `example`, and add each of these layers' inputs, through `select`."""

    def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        x = next(tensors_in([args, kwargs]), None)
        if x is not None and x.dtype in FLOAT_DTYPES:
            moments[layer].add(layer, to_array(select(x) if channel_axis(layer) == -1 else x))
        return forward()

    with intercepting(moments, record):
        call(model, example)
