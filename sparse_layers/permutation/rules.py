"""Rules that say, for each kind of operator, which axes must share one order.

A rule yields ties: lists of axes that can be reordered only together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod

from .._paddle.operators import Operator, Value

# A tie with a single axis means that the order of that axis does not matter to the operator.
Ties = Iterator[list[tuple[Value, int]]]


def ties_of(op: Operator) -> Ties:
    """Yield the lists of axes that `op` requires to share one order; none if `op` has no rule."""
    # An in-place write may affect unknown values, but batch norm writes only to its statistics.
    rule = None if op.overwrites and op.kind != "batch_norm" else _RULES.get(op.kind)
    for tie in rule(op) if rule else ():
        # Even if a rule ties them, axes of different or unknown lengths cannot share an order.
        if len({value.shape[axis] for value, axis in tie}) == 1 and tie[0][0].shape[tie[0][1]] > 0:
            yield tie


def name_of(op: Operator) -> str:
    """Return the operator's name for a message, with "in place" if that disabled its rule."""
    return f"{op.kind} in place" if op.overwrites and op.kind in _RULES else op.kind


def _first_input(op: Operator, *slots: str) -> Value:
    """Return the first value in the first of these input slots that the operator has."""
    return next(op.inputs[slot][0] for slot in slots if slot in op.inputs)


def _any_order(*values: Value) -> Ties:
    """Mark every axis of these values as free to reorder, by a tie of that axis alone."""
    return ([(value, axis)] for value in values for axis in range(len(value.shape)))


def _broadcast(result: Value, values: list[Value], skip: int = 0) -> Ties:
    """Tie each axis of `result` to the axes of `values` that broadcasting aligns with it.

    Axes of length 1 in `values`, and the last `skip` axes, are left out.
    """
    for axis in range(-1 - skip, -len(result.shape) - 1, -1):
        aligned = [v for v in values if len(v.shape) >= -axis and v.shape[axis] != 1]
        yield [(value, axis) for value in (result, *aligned)]


def _elementwise(op: Operator) -> Ties:
    """Tie the matching axes of an elementwise operator's inputs and result."""
    result, values = (
        op.outputs[0],
        [v for slot, own in op.inputs.items() if slot != "shape" for v in own],
    )
    if "y" in op.inputs and op.attributes.get("axis", -1) != -1:
        # The old IR may align its second operand from a given axis.
        x, y = _first_input(op, "x"), _first_input(op, "y")
        missing = len(x.shape) - len(y.shape) - op.attributes["axis"]
        values = [x, replace(y, shape=y.shape + (1,) * missing)]
    yield from _broadcast(result, values)
    yield from _any_order(*op.outputs[1:])


def _matmul(op: Operator) -> Ties:
    """Tie the axes of a matrix product: the two reduced axes, the rows, columns and batch axes."""
    x, y, result = _first_input(op, "x", "input"), _first_input(op, "y", "weight"), op.outputs[0]
    attributes = op.attributes
    if len(x.shape) < 2 or len(y.shape) < 2:
        return
    x_in, x_out = (-2, -1) if attributes.get("transpose_x") else (-1, -2)
    y_in, y_out = (
        (-1, -2)
        if attributes.get("transpose_y") or attributes.get("transpose_weight")
        else (-2, -1)
    )
    bias = [(value, -1) for value in op.inputs.get("bias", ())]
    yield from (
        [(x, x_in), (y, y_in)],
        [(x, x_out), (result, -2)],
        [(y, y_out), (result, -1), *bias],
    )
    yield from _broadcast(result, [x, y], skip=2)


def _channel_axis(op: Operator) -> int:
    """Return the index of the channel axis in the operator's data format."""
    return -1 if str(op.attributes.get("data_format", "")).endswith("C") else 1


def _convolution(op: Operator) -> Ties:
    """Tie a convolution's channels to its kernel's axes, if it is ungrouped or depthwise."""
    x, kernel, result = _first_input(op, "input", "x"), _first_input(op, "filter"), op.outputs[0]
    channel, groups = _channel_axis(op), op.attributes["groups"]
    inputs, outputs = (0, 1) if op.kind.endswith("transpose") else (1, 0)
    if groups == 1:
        yield from ([(x, channel), (kernel, inputs)], [(result, channel), (kernel, outputs)])
    elif groups == x.shape[channel]:
        yield [(x, channel), (kernel, 0), (result, channel)]


def _per_channel(op: Operator) -> Ties:
    """Tie the channel axes of the input, the output and per-channel vectors such as a scale."""
    x = _first_input(op, "x")
    vectors = [v for slot, values in op.inputs.items() if slot in _VECTORS for v in values]
    if (
        len(x.shape) > 1
        and op.attributes.get("groups", 1) == 1
        and op.attributes.get("mode") != "element"
    ):
        vector_axes = [(vector, 0) for vector in vectors if prod(vector.shape) > 1]
        yield [(x, _channel_axis(op)), (op.outputs[0], _channel_axis(op)), *vector_axes]


def _layer_norm(op: Operator) -> Ties:
    """Tie the input, output, scale and bias of a layer norm over the last axis only."""
    x, result = _first_input(op, "x"), op.outputs[0]
    vectors = [value for slot in ("scale", "bias") for value in op.inputs.get(slot, ())]
    if op.attributes["begin_norm_axis"] == len(x.shape) - 1:
        yield from _broadcast(result, [x, *vectors])


def _reduction(op: Operator) -> Ties:
    """Tie each axis that a reduction keeps to the result's. Reduced axes may have any order."""
    x, result, axes = _first_input(op, "x"), op.outputs[0], op.attributes.get("axis")
    if axes is None or not x.shape:
        return
    reduced = {axis % len(x.shape) for axis in axes or range(len(x.shape))}
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    yield from ([(x, axis)] for axis in reduced)
    for index, axis in enumerate(kept):
        yield [(x, axis), (result, axis if len(result.shape) == len(x.shape) else index)]


def _transpose(op: Operator) -> Ties:
    """Tie each input axis to the output axis that it becomes."""
    for index, axis in enumerate(op.attributes["perm"]):
        yield [(_first_input(op, "x"), axis), (op.outputs[0], index)]


def _reshape(op: Operator) -> Ties:
    """Tie the input and output axes that a reshape leaves intact.

    An axis is intact if its length and the product of the lengths before it do not change.
    """
    x, result = _first_input(op, "x"), op.outputs[0]
    if min((*x.shape, *result.shape), default=0) > 0:
        found = {(prod(x.shape[:axis]), size): axis for axis, size in enumerate(x.shape)}
        for axis, size in enumerate(result.shape):
            if (key := (prod(result.shape[:axis]), size)) in found:
                yield [(x, found[key]), (result, axis)]


def _slice(op: Operator) -> Ties:
    """Tie each axis that is not sliced to the matching axis of the result."""
    x, dropped = _first_input(op, "input"), op.attributes.get("decrease_axis", [])
    if min([*op.attributes["axes"], *dropped], default=0) >= 0:
        left = [axis for axis in range(len(x.shape)) if axis not in dropped]
        for index, axis in enumerate(left):
            if axis not in op.attributes["axes"]:
                yield [(x, axis), (op.outputs[0], index)]


def _embedding(op: Operator) -> Ties:
    """Tie the columns of an embedding table to the last axis of the result."""
    yield [(_first_input(op, "weight"), 1), (op.outputs[0], -1)]


def _shape_only(op: Operator) -> Ties:
    """Mark axes as free to reorder for an operator that reads only shapes, or fills a constant."""
    yield from _any_order(*op.inputs.get("x", ()), *op.inputs.get("input", ()))
    if op.kind.startswith("full"):
        yield from _any_order(*op.outputs)


_VECTORS = ("scale", "bias", "mean", "variance", "alpha")
_ELEMENTWISE = """
    add subtract multiply divide maximum minimum where scale cast assign share_data clip dropout
    expand relu relu6 leaky_relu elu selu celu gelu silu swish mish hardswish hardsigmoid
    hardtanh sigmoid tanh softplus softsign softmax log_softmax exp log abs square sqrt rsqrt
    pow erf
"""
_KINDS: dict[Callable[[Operator], Ties], str] = {
    _elementwise: _ELEMENTWISE,
    _matmul: "matmul linear_v2",
    _convolution: """
        conv2d conv3d depthwise_conv2d conv2d_transpose conv3d_transpose depthwise_conv2d_transpose
    """,
    _per_channel: """
        batch_norm instance_norm group_norm prelu pool2d pool3d pad3d
        nearest_interp bilinear_interp bicubic_interp
    """,
    _layer_norm: "layer_norm",
    _reduction: "sum mean max min",
    _transpose: "transpose",
    _reshape: "reshape flatten squeeze unsqueeze",
    _slice: "slice",
    _embedding: "embedding",
    _shape_only: "full full_like shape shape64",
}
_RULES = {kind: rule for rule, kinds in _KINDS.items() for kind in kinds.split()}
