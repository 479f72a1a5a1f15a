"""Which axes each operator ties to each other, and which it is blind to the order of."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod

from .._paddle.operators import Operator, Value

Ties = Iterator[list[tuple[Value, int]]]  # a list of one is an axis that the operator is blind to


def ties_of(op: Operator) -> Ties:
    # What a write in place reaches is unknown, but a norm writes to its statistics alone.
    rule = None if op.overwrites and op.kind != "batch_norm" else _RULES.get(op.kind)
    for tie in rule(op) if rule else ():
        # Whatever a rule believes, axes of different or unknown lengths cannot share an order.
        if len({value.shape[axis] for value, axis in tie}) == 1 and tie[0][0].shape[tie[0][1]] > 0:
            yield tie


def name_of(op: Operator) -> str:
    """For an operator that pins an axis; a known one may do so only because it writes in place."""
    return f"{op.kind} in place" if op.overwrites and op.kind in _RULES else op.kind


def _first(op: Operator, *slots: str) -> Value:
    return next(op.inputs[slot][0] for slot in slots if slot in op.inputs)


def _blind(*values: Value) -> Ties:
    return ([(value, axis)] for value in values for axis in range(len(value.shape)))


def _broadcast(result: Value, values: list[Value], skip: int = 0) -> Ties:
    for axis in range(-1 - skip, -len(result.shape) - 1, -1):
        wide = [v for v in values if len(v.shape) >= -axis and v.shape[axis] != 1]
        yield [(value, axis) for value in (result, *wide)]


def _elementwise(op: Operator) -> Ties:
    result, values = (
        op.outputs[0],
        [v for slot, own in op.inputs.items() if slot != "shape" for v in own],
    )
    if "y" in op.inputs and op.attributes.get("axis", -1) != -1:
        # The old IR may align its second operand from a given axis.
        x, y = _first(op, "x"), _first(op, "y")
        missing = len(x.shape) - len(y.shape) - op.attributes["axis"]
        values = [x, replace(y, shape=y.shape + (1,) * missing)]
    yield from _broadcast(result, values)
    yield from _blind(*op.outputs[1:])


def _product(op: Operator) -> Ties:
    x, y, result = _first(op, "x", "input"), _first(op, "y", "weight"), op.outputs[0]
    given = op.attributes
    if len(x.shape) < 2 or len(y.shape) < 2:
        return
    x_in, x_out = (-2, -1) if given.get("transpose_x") else (-1, -2)
    y_in, y_out = (
        (-1, -2) if given.get("transpose_y") or given.get("transpose_weight") else (-2, -1)
    )
    bias = [(value, -1) for value in op.inputs.get("bias", ())]
    yield from (
        [(x, x_in), (y, y_in)],
        [(x, x_out), (result, -2)],
        [(y, y_out), (result, -1), *bias],
    )
    yield from _broadcast(result, [x, y], skip=2)


def _channel(op: Operator) -> int:
    return -1 if str(op.attributes.get("data_format", "")).endswith("C") else 1


def _convolution(op: Operator) -> Ties:
    x, kernel, result = _first(op, "input", "x"), _first(op, "filter"), op.outputs[0]
    channel, groups = _channel(op), op.attributes["groups"]
    inputs, outputs = (0, 1) if op.kind.endswith("transpose") else (1, 0)
    if groups == 1:
        yield from ([(x, channel), (kernel, inputs)], [(result, channel), (kernel, outputs)])
    elif groups == x.shape[channel]:
        yield [(x, channel), (kernel, 0), (result, channel)]


def _per_channel(op: Operator) -> Ties:
    x = _first(op, "x")
    vectors = [v for slot, values in op.inputs.items() if slot in _VECTORS for v in values]
    if (
        len(x.shape) > 1
        and op.attributes.get("groups", 1) == 1
        and op.attributes.get("mode") != "element"
    ):
        own = [(vector, 0) for vector in vectors if prod(vector.shape) > 1]
        yield [(x, _channel(op)), (op.outputs[0], _channel(op)), *own]


def _layer_norm(op: Operator) -> Ties:
    x, result = _first(op, "x"), op.outputs[0]
    vectors = [value for slot in ("scale", "bias") for value in op.inputs.get(slot, ())]
    if op.attributes["begin_norm_axis"] == len(x.shape) - 1:
        yield from _broadcast(result, [x, *vectors])


def _reduction(op: Operator) -> Ties:
    x, result, axes = _first(op, "x"), op.outputs[0], op.attributes.get("axis")
    if axes is None or not x.shape:
        return
    gone = {axis % len(x.shape) for axis in axes or range(len(x.shape))}
    left = [axis for axis in range(len(x.shape)) if axis not in gone]
    yield from ([(x, axis)] for axis in gone)
    for index, axis in enumerate(left):
        yield [(x, axis), (result, axis if len(result.shape) == len(x.shape) else index)]


def _transpose(op: Operator) -> Ties:
    for index, axis in enumerate(op.attributes["perm"]):
        yield [(_first(op, "x"), axis), (op.outputs[0], index)]


def _reshape(op: Operator) -> Ties:
    """An axis survives if it has the same length, and as many values before it."""
    x, result = _first(op, "x"), op.outputs[0]
    if min((*x.shape, *result.shape), default=0) > 0:
        found = {(prod(x.shape[:axis]), size): axis for axis, size in enumerate(x.shape)}
        for axis, size in enumerate(result.shape):
            if (key := (prod(result.shape[:axis]), size)) in found:
                yield [(x, found[key]), (result, axis)]


def _slice(op: Operator) -> Ties:
    x, dropped = _first(op, "input"), op.attributes.get("decrease_axis", [])
    if min([*op.attributes["axes"], *dropped], default=0) >= 0:
        left = [axis for axis in range(len(x.shape)) if axis not in dropped]
        for index, axis in enumerate(left):
            if axis not in op.attributes["axes"]:
                yield [(x, axis), (op.outputs[0], index)]


def _embedding(op: Operator) -> Ties:
    yield [(_first(op, "weight"), 1), (op.outputs[0], -1)]


def _uniform(op: Operator) -> Ties:
    """For an operator that reads no value of its inputs, and whose output has no order."""
    yield from _blind(*op.inputs.get("x", ()), *op.inputs.get("input", ()))
    if op.kind.startswith("full"):
        yield from _blind(*op.outputs)


_VECTORS = ("scale", "bias", "mean", "variance", "alpha")
_ELEMENTWISE = """
    add subtract multiply divide maximum minimum where scale cast assign share_data clip dropout
    expand relu relu6 leaky_relu elu selu celu gelu silu swish mish hardswish hardsigmoid
    hardtanh sigmoid tanh softplus softsign softmax log_softmax exp log abs square sqrt rsqrt
    pow erf
"""
_KINDS: dict[Callable[[Operator], Ties], str] = {
    _elementwise: _ELEMENTWISE,
    _product: "matmul linear_v2",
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
    _uniform: "full full_like shape shape64",
}
_RULES = {kind: rule for rule, kinds in _KINDS.items() for kind in kinds.split()}
