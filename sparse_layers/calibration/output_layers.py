"""Finding a model's output layers: the Linears and convolutions that feed no other one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import paddle
from paddle import Tensor, nn

from .._utils.tensors import FLOAT_DTYPES
from ..data.batches import Batch
from ..data.examples import tensors_in
from ..evaluation.running import call
from ..model.backward import BACKWARD_ERRORS, gradients_at, ready_for_backward
from ..model.copies import inference_copy, matching_weights
from ..model.interception import intercepting
from ..model.weights import Weight, list_layers, list_weights


def output_weights(model: nn.Layer, weights: Sequence[Weight], batch: Batch) -> list[Weight]:
    """Return those of `weights` that an output layer uses. Only a copy of the model runs."""
    if not weights:
        return []
    with inference_copy(model) as copy:
        last, pairs = (
            output_layers(copy, batch),
            zip(weights, matching_weights(copy, model, weights)),
        )
    return [weight for weight, own in pairs if any(use.owner.layer in last for use in own.uses)]


def output_layers(model: nn.Layer, batch: Batch) -> set[nn.Layer]:
    """Return the output layers of a private copy. Without gradients, that is the last to run."""
    products = {u.owner.layer for w in list_weights(list_layers(model)) for u in w.uses if u.layout}
    calls, inputs = list[tuple[nn.Layer, Tensor]](), list[Tensor]()

    def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        inputs.extend(tensors_in((args, kwargs)))
        if not isinstance(output := forward(), Tensor) or output.dtype not in FLOAT_DTYPES:
            return output
        # Cut off, so that a gradient only has to pass the operators between two layers.
        calls.append((layer, start := output.detach()))
        start.stop_gradient = False
        return start.clone()  # the model may go on to change it in place

    with suppress(*BACKWARD_ERRORS), ready_for_backward(model), intercepting(products, record):
        with paddle.set_grad_enabled(True):
            call(model, batch.inputs, with_gradients=True)
            fed = [each.sum() for each in inputs if not each.stop_gradient]
        if feeding := {layer for layer, _ in gradients_at(calls, fed, model)}:
            return {layer for layer, _ in calls} - feeding
    calls.clear()
    with intercepting(products, record):
        call(model, batch.inputs)
    return {layer for layer, _ in calls[-1:]}
