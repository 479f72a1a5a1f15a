"""How many times each value of a weight is multiplied when the model runs on an example."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from math import prod
from typing import Any

import paddle
from paddle import nn

from .. import _paddle
from ..evaluation.running import call
from ..model.copies import inference_copy, unwrapped
from ..model.interception import intercepting
from ..model.layer_types import CONVOLUTIONS, TRANSPOSED
from ..model.weights import list_layers
from ..patterns.layout import Layout

Shape = tuple[int, ...]


class LayerShapes:
    """The input and output shapes of each layer, from one forward pass of a copy of the model."""

    def __init__(self, model: nn.Layer, example: Any) -> None:
        originals: dict[nn.Layer, nn.Layer] = {}
        self._shapes: dict[nn.Layer, list[tuple[Shape, Shape]]] = defaultdict(list)

        def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
            result = forward()
            shapes = _first_shape([*args, *kwargs.values()]), _first_shape([result])
            self._shapes[originals[layer]].append(shapes)
            return result

        with inference_copy(model) as copied:
            pairs = zip(list_layers(copied), list_layers(unwrapped(model)))
            originals |= {in_copy.layer: in_model.layer for in_copy, in_model in pairs}
            with intercepting(originals, record):
                call(copied, example)

    def tokens(self, layer: nn.Layer, layout: Layout) -> int | None:
        """Return how many input vectors the layer's weight multiplied, over all calls.

        Return None if the layer did not run, or if its input does not fit the reduction axis.
        """
        _, outputs, inputs = layout.stack
        total = 0
        for input_shape, output_shape in self._shapes[layer]:
            if isinstance(layer, TRANSPOSED):
                total += prod(input_shape) // (inputs * _paddle.conv_groups(layer))
            elif isinstance(layer, CONVOLUTIONS):
                total += prod(output_shape) // (outputs * _paddle.conv_groups(layer))
            elif input_shape[-1:] == (inputs,):
                total += prod(input_shape[:-1])
            else:
                return None
        return total if self._shapes[layer] else None


def _first_shape(values: list[Any]) -> Shape:
    """Return the shape of the first tensor in `values`, or `()` if there is none."""
    return next((tuple(v.shape) for v in values if isinstance(v, paddle.Tensor)), ())
