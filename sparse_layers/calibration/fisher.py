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

from .._utils.tensors import FLOAT_DTYPES, is_finite, widened
from .._utils.warnings import warn
from ..methods.problem import Fisher, damped, eigen
from ..model.backward import ready_for_backward
from ..model.inputs import channel_axis
from ..model.interception import intercepting
from ..model.selectors import selector_for
from ..model.weights import Weight, list_layers, list_weights
from .batches import Batch
from .outputs import Divergence, outputs_of
from .samples import groups_of
from .splitting import first_samples, shuffled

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

    The layer that runs last has none: its outputs are the model's own, and may be classes that the
    data lacks. If the model passes back no gradients, there is a warning.
    """
    by_layer = {use.owner.layer: w for w in weights for use in w.uses if use.layout}
    products = {u.owner.layer for w in list_weights(list_layers(model)) for u in w.uses if u.layout}
    batches, sums, rows = shuffled(batches), dict[Weight, Tensor](), 0
    enough = len(first_samples(batches, _SAMPLES))
    divergence = Divergence([outputs_of(model, batches[0])])
    for index, batch in enumerate(batches):
        if index >= enough and rows >= _FEWEST_ROWS:
            break
        show(min(index / enough, 1), "measuring gradients", "")
        try:
            gradients = _gradients(model, batch, products, by_layer, divergence, index)
        except (RuntimeError, ValueError, NotImplementedError, OSError) as error:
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
    return fishers


def _gradients(
    model: nn.Layer,
    batch: Batch,
    products: Iterable[nn.Layer],
    wanted: dict[nn.Layer, Weight],
    divergence: Divergence,
    seed: int,
) -> list[tuple[nn.Layer, Tensor]]:
    """Return the gradient of a random projection of the outputs at each call of a wanted layer."""
    calls: list[tuple[nn.Layer, Tensor | None]] = []

    def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        output = forward()
        if layer not in wanted or not _fits(output, layer, wanted[layer]):
            calls.append((layer, None))
            return output
        output.stop_gradient = False
        calls.append((layer, output))
        return output.clone()  # the model may go on to change it in place

    with ready_for_backward(model), intercepting(products, record), paddle.set_grad_enabled(True):
        outputs = outputs_of(model, batch, with_gradients=True)
        watched = [(s, t) for s, t in calls if t is not None and s is not calls[-1][0]]
        if not watched:
            return []
        residuals = divergence.residuals(outputs, [output.detach() for output in outputs])
        if not (residuals := [each for each in residuals if not each.stop_gradient]):
            raise ValueError("none of its outputs is a differentiable float tensor")
        draw = np.random.default_rng(seed).normal
        directions = [
            paddle.to_tensor(draw(0, prod(each.shape) ** -0.5, each.shape)).astype(each.dtype)
            for each in residuals
        ]
        found = paddle.grad(residuals, [t for _, t in watched], directions, allow_unused=True)
    return [(layer, g.detach()) for (layer, _), g in zip(watched, found) if g is not None]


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
    return Fisher(scale, matrix, *eigen(matrix))
