"""Finding the residual stream that a layer's output is added to.

A layer that is refitted to the dense model's *sum* also repairs what earlier layers left in the
stream, so errors do not add up. The graph shows which value is added. An eager pass can only see
the inputs and outputs of layers, so the two are matched by their values on the example.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from .._paddle.operators import Operator, Value
from .._utils.arrays import Array
from .._utils.tensors import FLOAT_DTYPES, to_array
from ..channels.planning import TracedChannels
from ..channels.units import Reader
from ..data.examples import tensors_in
from ..evaluation.running import call
from ..graph.layers.affine import affine_of
from ..graph.layers.calls import call_layer, own_operator
from ..graph.layers.loaded import LoadedProgram
from ..graph.meanings import Family, channel_axis, family_of
from ..model.interception import intercepting
from ..model.weights import Weight
from ..tracing.probes import Probe

_COMPARED = 1024  # values of a tensor
_DAMPING = 1e-3  # so that an output which a norm all but silences takes no part


class Residual(NamedTuple):
    """Where a residual shows in an eager pass.

    Attributes:
        is_output: Whether it is the output of `source`, or else its first input.
        factors: What turns each of its channels into the units of the refitted layer's outputs.
    """

    source: nn.Layer
    is_output: bool
    factors: Array


def find_residuals(
    copy: nn.Layer, traced: TracedChannels, layers: Mapping[Weight, nn.Layer]
) -> dict[nn.Layer, Residual]:
    """Return the residual of each of these layers of a private copy that has one in time."""
    probe = traced.units.probe
    sums = {
        layer: found
        for weight, layer in layers.items()
        if len(traced.readers[weight]) == 1
        and (found := _sum_after(probe, traced.readers[weight][0]))
    }
    if not sums:
        return {}
    if isinstance(copy, LoadedProgram):
        _show_summands(copy)
    keys = {key for key, _ in sums.values()}
    expected = {key: _fingerprint(tensor) for key, tensor in probe.run() if key in keys}
    calls, seen = Counter[nn.Layer](), list[tuple[nn.Layer, bool, Array]]()
    seen_before: dict[nn.Layer, int] = {}

    def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        calls[layer] += 1
        if (x := next(tensors_in([args, kwargs]), None)) is not None:
            seen.append((layer, False, _fingerprint(x)))
        seen_before[layer] = len(seen)
        if isinstance(output := forward(), Tensor):
            seen.append((layer, True, _fingerprint(output)))
        return output

    with intercepting(copy.sublayers(), record):
        call(copy, traced.example)
    residuals = {}
    for layer, (key, factors) in sums.items():
        for source, is_output, values in seen[: seen_before.get(layer, 0)]:
            if calls[source] == calls[layer] == 1 and _are_same(values, expected[key]):
                residuals[layer] = Residual(source, is_output, factors)
    return residuals


def _sum_after(probe: Probe, reader: Reader) -> tuple[Hashable, Array] | None:
    """Return what is added to a product after its bias and norm, and the factors for that."""
    op: Operator | None = probe.graph.writer(reader.op.outputs[0])
    shape, scale = reader.op.outputs[0].shape, np.ones(1)
    is_first = family_of(reader.op) is Family.CONVOLUTION and channel_axis(reader.op) == 1
    axis = 1 - len(shape) if is_first else -1
    while op and (after := probe.graph.only_reader(op)):
        own = op.outputs[0].key
        affine = affine_of(after, probe.constants)
        if affine and affine.axis in (None, axis):
            op, scale = after, scale * affine.scale
        elif after.kind == "add":
            (other,) = (value.key for value in after.operands() if value.key != own)
            factors = scale / (scale**2 + _DAMPING * np.mean(scale**2) + 1e-30)
            fits = other not in probe.constants and probe.shapes[other] == shape
            return (other, factors.reshape(-1, *[1] * (-1 - axis))) if fits else None
        else:
            break
    return None


def _show_summands(model: LoadedProgram) -> None:
    """Pass each value that a loaded model adds through a layer, as soon as it is computed."""
    graph = model.graph
    added = {value.key for op in graph.operators if op.kind == "add" for value in op.operands()}
    operators = []
    for op in graph.operators:
        operators.append(op)
        if (result := op.outputs[0]).key in added:
            name, early = f"summand_{len(operators)}", Value((result.key, "early"), result.shape)
            model.add_sublayer(name, nn.Identity())
            operators[-1] = replace(op, outputs=[early, *op.outputs[1:]])
            operators.append(own_operator(call_layer, [early], [result], member=name))
    model.set_graph(replace(graph, operators=operators))


def _fingerprint(tensor: Tensor) -> Array:
    """Return a float tensor's shape, followed by some of its values."""
    if tensor.dtype not in FLOAT_DTYPES or 0 in tensor.shape:
        return np.zeros(0)
    flat = tensor.reshape([-1])
    places = np.random.default_rng(0).integers(flat.shape[0], size=_COMPARED)
    return np.concatenate([tensor.shape, to_array(flat.gather(paddle.to_tensor(places)))])


def _are_same(one: Array, other: Array) -> bool:
    if one.shape != other.shape or not np.array_equal(one[:-_COMPARED], other[:-_COMPARED]):
        return False
    change, size = (np.linalg.norm(each[-_COMPARED:]) for each in (one - other, other))
    return bool(change <= 1e-3 * size)
