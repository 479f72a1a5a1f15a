"""Measuring how errors in each layer's outputs reach the model's outputs, by backward passes.

A random direction is drawn in the model's outputs, so no labels are needed. The second moment of
its gradient at a layer's outputs is the output factor of K-FAC (Martens and Grosse).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._utils.tables import listed
from .._utils.tensors import FLOAT_DTYPES, is_finite, widened
from .._utils.warnings import warn
from ..data.batches import Batch, first_samples, shuffled
from ..evaluation.divergence import Divergence
from ..evaluation.running import call, outputs_of
from ..methods.problem import Fisher, damped
from ..model.backward import BACKWARD_ERRORS, gradients_at, ready_for_backward
from ..model.interception import intercepting
from ..model.selectors import selector_for
from ..model.weights import Weight
from .inputs import channel_axis
from .output_layers import output_layers
from .samples import groups_of

_SAMPLES, _FEWEST_ROWS = 64, 2**12  # rows are the tokens or pixels of the layer with the most
_WIDEST = 4096  # every layer's matrix is held at once
# The gradients hold only near the dense model and on inputs like the data, so no direction is free.
_FLOOR, _DAMPING = 0.01, 0.3


def measure_fishers(
    model: nn.Layer,
    weights: Iterable[Weight],
    batches: Sequence[Batch],
    show: Callable[[float, str, str], None],
) -> dict[str, Fisher]:
    """Return the Fisher factor of each weight of a private copy that has one, by its selector.

    A head, whose outputs reach no other Linear or convolution, has none: its outputs may be classes
    that the data lacks. Layers that no gradient reaches have none either, with a warning.
    """
    by_layer = {use.owner.layer: w for w in weights for use in w.uses if use.layout}
    probe = _Probe(model, by_layer)
    batches, sums, rows = shuffled(batches), dict[Weight, Tensor](), 0
    enough = len(first_samples(batches, _SAMPLES))
    for index, batch in enumerate(batches):
        if index >= enough and rows >= _FEWEST_ROWS:
            break
        show(min(index / enough, 1), "measuring gradients", "")
        try:
            gradients = probe.gradients(batch, index)
        except BACKWARD_ERRORS as error:
            call(model, batch.inputs)  # a fault of the forward pass alone is the caller's to hear
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            warn(f"the model gives no gradients, so each layer is fitted by itself: {cause}")
            return {}
        for layer, gradient in gradients:
            sums[by_layer[layer]] = _second_moment(layer, gradient) + sums.get(by_layer[layer], 0)
        rows += max((prod(g.shape) // g.shape[channel_axis(s)] for s, g in gradients), default=0)
        rows = rows or _FEWEST_ROWS
    fishers = {}
    for weight in list(sums):
        show(1, "measuring gradients", weight.main_use.owner.name)
        if is_finite(total := sums.pop(weight)) and float(total.max()) > 0:
            fishers[selector_for(weight)] = _fisher_of(total)
    others = [by_layer[layer] for layer, is_head in probe.is_head.items() if not is_head]
    if missed := [weight for weight in others if selector_for(weight) not in fishers]:
        warn(
            "no finite gradient reaches these, so each is fitted by itself:"
            + listed(map(str, missed))
        )
    return fishers


class _Probe:
    """Takes gradients at the outputs of the `wanted` layers.

    Attributes:
        is_head: For each wanted layer that has run, whether it is a head.
    """

    def __init__(self, model: nn.Layer, wanted: dict[nn.Layer, Weight]) -> None:
        self._model, self._wanted = model, wanted
        self.is_head: dict[nn.Layer, bool] = {}

    def gradients(self, batch: Batch, seed: int) -> list[tuple[nn.Layer, Tensor]]:
        """Return the gradient of a random projection of the outputs at each call but a head's."""
        calls: list[tuple[nn.Layer, Tensor]] = []

        def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
            output = forward()
            if not _fits(output, layer, self._wanted[layer]):
                return output
            output.stop_gradient = False
            calls.append((layer, output))
            return output.clone()  # the model may go on to change it in place

        model = self._model
        with ready_for_backward(model), intercepting(self._wanted, record):
            with paddle.set_grad_enabled(True):
                outputs = outputs_of(model, batch, with_gradients=True)
                expected = [output.detach() for output in outputs]
                residuals = Divergence([expected]).residuals(outputs, expected)
            if not (residuals := [each for each in residuals if not each.stop_gradient]):
                raise ValueError("none of its outputs is a differentiable float tensor")
            draw = np.random.default_rng(seed).normal
            directions = [
                paddle.to_tensor(draw(0, prod(each.shape) ** -0.5, each.shape)).astype(each.dtype)
                for each in residuals
            ]
            reached = gradients_at(calls, residuals, model, directions)
        if new := [layer for layer, _ in calls if layer not in self.is_head]:
            heads = output_layers(model, batch) & {layer for layer, _ in reached}
            self.is_head |= {layer: layer in heads for layer in new}
        return [(layer, gradient) for layer, gradient in reached if not self.is_head[layer]]


def _fits(output: object, layer: nn.Layer, weight: Weight) -> bool:
    """Whether a layer's output is a float tensor with a channel for each row of the weight."""
    if not isinstance(output, Tensor) or output.dtype not in FLOAT_DTYPES or output.ndim < 2:
        return False
    assert weight.main_use.layout is not None
    rows = weight.main_use.layout.stack[1]
    is_matched = output.shape[channel_axis(layer)] == groups_of(layer) * rows
    return is_matched and rows <= _WIDEST and 0 not in output.shape


def _second_moment(layer: nn.Layer, gradient: Tensor) -> Tensor:
    """Return the sum of outer products, as `[groups, outputs, outputs]`. Samples count alike."""
    gradient = widened(gradient)
    gradient = gradient.moveaxis(1, -1) if channel_axis(layer) == 1 else gradient
    by_sample = gradient.reshape([gradient.shape[0], -1])
    # Some samples have gradients a thousand times as large as the others'.
    by_sample = by_sample / by_sample.square().sum(axis=1, keepdim=True).sqrt().clip(min=1e-30)
    groups = groups_of(layer)
    rows = by_sample.reshape([-1, groups, gradient.shape[-1] // groups]).transpose([1, 0, 2])
    return paddle.matmul(rows, rows, transpose_x=True)


def _fisher_of(moment: Tensor) -> Fisher:
    energies = paddle.diagonal(moment, axis1=1, axis2=2).unsqueeze(2)
    moment, scale = moment / energies.mean(), (energies / energies.mean() + _FLOOR).sqrt()
    matrix = damped((1 - _DAMPING) * moment / scale / scale.transpose([0, 2, 1]), _DAMPING)
    return Fisher(scale, matrix)
