"""Choosing as many batches as calibration can hold in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any

from paddle import nn

from ..data.batches import Batch
from ..data.examples import tensors_in
from ..evaluation.running import call
from ..model.interception import intercepting
from ..model.weights import list_layers, list_weights

_FEWEST_SAMPLES = 16
_HELD = 4  # of a batch's largest activation: a layer's input and its block's, dense and pruned
_PER_WEIGHT = 25  # times the size of the weights, which the solvers need anyway


def within_memory(model: nn.Layer, batches: Iterable[Batch], least: int) -> Iterator[Batch]:
    """Run and yield batches until their activations fill `least` bytes; more in a large model."""
    weights = [weight for weight in list_weights(list_layers(model)) if weight.main_use.layout]
    left = max(least, _PER_WEIGHT * 4 * sum(prod(weight.tensor.shape) for weight in weights))
    sizes, samples = list[int](), 0

    def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        output = forward()
        sizes.extend(prod(each.shape) * each.element_size() for each in tensors_in([args, output]))
        return output

    for batch in batches:
        with intercepting({weight.main_use.owner.layer for weight in weights}, record):
            call(model, batch.inputs)
        yield batch
        left, samples = left - _HELD * max(sizes, default=0), samples + batch.samples
        sizes.clear()
        if left < 0 and samples >= _FEWEST_SAMPLES:
            return
