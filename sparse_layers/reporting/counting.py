"""How many times each value of a weight is multiplied when the model runs on an example."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from math import prod
from typing import Any

import paddle
from paddle import nn

from .. import _paddle
from ..model.examples import call
from ..model.interception import intercepting
from ..model.layer_types import CONVOLUTIONS, TRANSPOSED
from ..model.weights import list_layers
from ..patterns.layout import Layout

Shape = tuple[int, ...]


class LayerShapes:
    """The shapes that went into and came out of each layer, from one run of a copy of the model."""

    def __init__(self, model: nn.Layer, example: Any) -> None:
        # A copy, so that no statistic moves, no zero is repaired and nothing hides in a trace.
        copied = _paddle.untraced_copy(model)
        copied.eval()
        originals = {
            theirs.layer: ours.layer
            for ours, theirs in zip(list_layers(model), list_layers(copied))
        }
        self._shapes: dict[nn.Layer, list[tuple[Shape, Shape]]] = defaultdict(list)

        def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
            result = forward()
            shapes = _first_shape([*args, *kwargs.values()]), _first_shape([result])
            self._shapes[originals[layer]].append(shapes)
            return result

        with intercepting(originals, record):
            call(copied, example)

    def tokens(self, layer: nn.Layer, layout: Layout) -> int | None:
        """The vectors that met a weight of this layer; None if its inputs do not show that."""
        _, outputs, inputs = layout.stack
        total = 0
        for before, after in self._shapes[layer]:
            if isinstance(layer, TRANSPOSED):
                total += prod(before) // (inputs * _paddle.conv_groups(layer))
            elif isinstance(layer, CONVOLUTIONS):
                total += prod(after) // (outputs * _paddle.conv_groups(layer))
            elif before[-1:] == (inputs,):
                total += prod(before[:-1])
            else:
                return None
        return total if self._shapes[layer] else None


def _first_shape(values: list[Any]) -> Shape:
    return next((tuple(v.shape) for v in values if isinstance(v, paddle.Tensor)), ())
