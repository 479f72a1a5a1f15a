"""`profile`: what each weight would cost on a kernel, in int8's error and in time."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import inf, sqrt
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from ... import _paddle
from ...calibration.inputs import InputMoments, channel_axis, measure_inputs
from ...calibration.samples import groups_of
from ...evaluation.metrics import relative_error
from ...evaluation.running import call
from ...evaluation.timing import best_times
from ...model.copies import inference_copy
from ...model.interception import intercepting
from ...model.weights import Weight, list_layers, list_weights
from ...patterns import Pattern
from ...reporting import LayerReport, report
from . import layers, packing
from .building import load_kernels

Forward = Callable[[Tensor], object]
Shapes = Mapping[tuple[int, ...], int]  # the number of calls on each input shape


@dataclass(eq=False)
class LayerCosts:
    """One weight of a profile's model. Its times are measured when they are first read.

    Attributes:
        entry: What `report` says of the weight before it has a kernel.
        shapes: What each of the weight's layers ran on; empty if there is an `obstacle`.
        obstacle: Why no kernel can run the weight, however slowly.
        in_int8: The weight packed as int8, if that was asked for and is possible.
        int8_error: The change that this makes to the layers' outputs, by `relative_error`.
        int8_obstacle: Why the weight cannot be int8, whatever error is allowed.
    """

    weight: Weight
    entry: LayerReport
    shapes: dict[nn.Layer, Shapes]
    obstacle: str | None
    in_int8: Tensor | None = None
    int8_error: float | None = None
    int8_obstacle: str | None = None

    @property
    def layer(self) -> nn.Layer:
        return self.weight.main_use.owner.layer

    @cached_property
    def in_float32(self) -> Tensor:
        return layers.pack_weight(self.layer)

    @cached_property
    def float32_speedup(self) -> float:
        return self._speedup(self.in_float32)

    @cached_property
    def int8_speedup(self) -> float:
        return self._speedup(self.in_int8)

    def _speedup(self, packed: Tensor) -> float:
        busiest = max(self.shapes, key=lambda layer: sum(self.shapes[layer].values()))
        return speedup(busiest.forward, _on_kernel(busiest, packed), self.shapes[busiest])


@dataclass(eq=False)
class Profile:
    """The costs of a model's weights on one example.

    Attributes:
        model: The private copy that they were measured on, in eval mode and without masks.
    """

    model: nn.Layer
    example: Any
    is_int8: bool
    layers: list[LayerCosts]
    _known_times: dict[Hashable, list[float]] = field(default_factory=dict)

    def of(self, weight: Weight) -> LayerCosts:
        """Return the costs of a weight of `model`."""
        return next(costs for costs in self.layers if costs.weight.tensor is weight.tensor)

    def times(self, weight: Weight, patterns: Sequence[Pattern | None]) -> list[float]:
        """Return a weight's seconds in Paddle, and then on the kernel if pruned to each pattern.

        Layers of one shape share their times.
        """
        shapes = self.of(weight).shapes
        times = [self._times(layer, own, patterns) for layer, own in shapes.items() if own]
        return list(map(float, np.sum(times, axis=0)))

    def _times(self, layer: nn.Layer, shapes: Shapes, patterns: Sequence[Any]) -> list[float]:
        key = repr((layers.kernel_for(layer).attributes, sorted(shapes.items()), patterns))
        if key not in self._known_times:
            pack = packing.pack_int8 if self.is_int8 else packing.pack
            pack = packing.pack_depthwise if layers.is_depthwise(layer) else pack
            matrices, forwards = layers.matrices_of(layer), [layer.forward]
            scores = paddle.to_tensor(matrices).abs()
            for pattern in patterns:
                kept = matrices * pattern.mask(scores).numpy() if pattern else matrices
                forwards.append(_on_kernel(layer, paddle.to_tensor(pack(kept, groups_of(layer)))))
            self._known_times[key] = layer_times(forwards, shapes)
        return self._known_times[key]


def profile(model: nn.Layer, example: Any, int8: bool) -> Profile:
    """Run a copy of `model` on `example`, and return what its weights would cost on the kernels.

    Raises:
        ValueError: If the model fails on the example.
    """
    patterns = {(entry.name, entry.weight): entry.pattern for entry in report(model).layers}
    with inference_copy(model) as copy:
        unpacked = (entry for entry in report(copy).layers if entry.kernel != "sparse")
        entries, found = dict(zip(list_weights(list_layers(copy)), unpacked)), []
        convertible = (w for w in entries if not _why_unconvertible(w))
        ran, read = _usage(copy, example, {s for w in convertible for s in layers_of(w)})
        for weight, entry in entries.items():
            owners, obstacle = layers_of(weight), _why_unconvertible(weight)
            if not obstacle and read.intersection(owners):
                obstacle = "the model reads its weight outside the layer"
            elif not obstacle and not any(ran[layer] for layer in owners):
                obstacle = "did not run on the example"
            shapes = {} if obstacle else {layer: ran[layer] for layer in owners}
            entry = replace(entry, pattern=patterns.get((entry.name, entry.weight)), speedup=None)
            found.append(LayerCosts(weight, entry, shapes, obstacle))
        if int8:
            usable = (costs for costs in found if not costs.obstacle)
            _try_int8(copy, example, [c for c in usable if not layers.is_depthwise(c.layer)])
    return Profile(copy, example, int8, found)


def speedup(dense: Forward, sparse: Forward, shapes: Shapes) -> float:
    """Return dense time divided by sparse time."""
    dense_time, sparse_time = layer_times([dense, sparse], shapes)
    return dense_time / sparse_time


def layer_times(forwards: Sequence[Forward], shapes: Shapes) -> list[float]:
    """Return the seconds that each function takes for all the calls in `shapes`."""
    inputs = [paddle.ones(shape, "float32") for shape in shapes]
    times = best_times([partial(forward, x) for forward in forwards for x in inputs])
    return list(map(float, np.reshape(times, (len(forwards), -1)) @ list(shapes.values())))


def _on_kernel(layer: nn.Layer, packed: Tensor) -> Forward:
    load_kernels()
    return partial(layers.kernel_for(layer).run, packed=packed, bias=layer.bias)


def layers_of(weight: Weight) -> list[nn.Layer]:
    """Return the distinct layers that use `weight`, the main one first."""
    return list(dict.fromkeys(use.owner.layer for use in (weight.main_use, *weight.uses)))


def _usage(
    model: nn.Layer, example: Any, watched: Collection[nn.Layer]
) -> tuple[dict[nn.Layer, Shapes], set[nn.Layer]]:
    """Return the shapes that these layers ran on, and those whose weight something else read."""
    shapes, read = {layer: Counter[tuple[int, ...]]() for layer in watched}, set[nn.Layer]()

    class Parameters(OrderedDict[str, Any]):
        layer: nn.Layer

        def __getitem__(self, name: str) -> Any:
            if name == "weight":
                read.add(self.layer)
            return super().__getitem__(name)

    def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        was_read, output = layer in read, forward()
        if not was_read:
            read.discard(layer)  # the layer's own read does not count
        shapes[layer].update(tuple(x.shape) for x in (*args, *kwargs.values()))
        return output

    with ExitStack() as stack, intercepting(watched, record):
        for layer in watched:
            own, buffers = _paddle.own_parameters(layer), _paddle.own_buffers(layer)
            stack.callback(_paddle.set_tables, layer, own, buffers)
            _paddle.set_tables(layer, tracked := Parameters(own), buffers)
            tracked.layer = layer
        call(model, example)
    return dict(shapes), read


def _why_unconvertible(weight: Weight) -> str | None:
    """Return why a weight's layers rule out a kernel, or None."""
    for use in weight.uses:
        if reason := layers.why_unconvertible(use.owner.layer, use.attribute):
            return reason if use is weight.main_use else f"shared with {use.owner}"
    return None


def _try_int8(model: nn.Layer, example: Any, weights: list[LayerCosts]) -> None:
    """Pack these weights as int8, and measure the error of each on its float32 inputs."""
    if not weights:
        return
    load_kernels()
    moments = {costs: InputMoments() for costs in weights}
    measure_inputs(model, example, {s: moments[costs] for costs in weights for s in costs.shapes})
    for costs in weights:
        try:
            fitted_to = moments[costs].mean_and_variance()
            costs.in_int8 = layers.pack_int8(costs.layer, fitted_to)
        except ValueError as error:
            costs.int8_obstacle = str(error)
    errors = {costs: list[float]() for costs in weights if costs.in_int8 is not None}
    by_layer = {layer: costs for costs in errors for layer in costs.shapes}

    def compare(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        costs, kernel, x = by_layer[layer], layers.kernel_for(layer), [*args, *kwargs.values()][0]
        output = forward()
        # Without the bias, which is exact and would hide the error if it were large.
        rounded = kernel.run(x, costs.in_int8, None)
        exact = (rounded - (kernel.run(x, costs.in_int8, layer.bias) - output)).numpy()
        if exact.size:
            error = relative_error(rounded.numpy(), exact, [channel_axis(layer)])
            errors[costs].append(error if np.isfinite(exact).all() else inf)
        return output

    with intercepting(by_layer, compare):
        call(model, example)
    for costs, by_call in errors.items():
        costs.int8_error = sqrt(sum(error**2 for error in by_call) / max(1, len(by_call)))
        if not costs.int8_error < inf:
            costs.int8_error, costs.int8_obstacle = inf, "its outputs on the example are not finite"
