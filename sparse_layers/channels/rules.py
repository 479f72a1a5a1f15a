"""Rules that say, for each family of operators, which axes must share one order.

A rule yields ties: lists of axes that can be reordered only together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod

from .._paddle.operators import Operator, Value
from ..graph import meanings
from ..graph.meanings import Family, main_input, operand

# A tie with a single axis means that the order of that axis does not matter to the operator.
Ties = Iterator[list[tuple[Value, int]]]


def ties_of(op: Operator) -> Ties:
    """Yield the lists of axes that `op` requires to share one order; none if `op` has no rule."""
    # An in-place write may affect unknown values, but batch norm writes only to its statistics.
    rule = None if op.overwrites and op.kind != "batch_norm" else _RULES.get(meanings.family_of(op))
    for tie in rule(op) if rule else ():
        # Even if a rule ties them, axes of different or unknown lengths cannot share an order.
        if len({value.shape[axis] for value, axis in tie}) == 1 and tie[0][0].shape[tie[0][1]] > 0:
            yield tie


def name_of(op: Operator) -> str:
    """Return the operator's name for a message, with "in place" if that disabled its rule."""
    return f"{op.kind} in place" if op.overwrites and meanings.family_of(op) in _RULES else op.kind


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
    result = op.outputs[0]
    values = [v for slot, own in op.inputs.items() if slot != "shape" for v in own]
    if "y" in op.inputs and op.attributes.get("axis", -1) != -1:
        # The old IR may align its second operand from a given axis.
        x, y = operand(op, "x"), operand(op, "y")
        missing = len(x.shape) - len(y.shape) - op.attributes["axis"]
        values = [x, replace(y, shape=y.shape + (1,) * missing)]
    yield from _broadcast(result, values)
    yield from _any_order(*op.outputs[1:])


def _matmul(op: Operator) -> Ties:
    """Tie the axes of a matrix product: the two reduced axes, the rows, columns and batch axes."""
    (left, transposes_x), (right, transposes_y) = meanings.factors_of(op)
    x, y, result = operand(op, left), operand(op, right), op.outputs[0]
    is_plain = meanings.is_known(op) and meanings.flattened_from(op) is None
    if not is_plain or len(x.shape) < 2 or len(y.shape) < 2:
        return
    x_in, x_out = (-2, -1) if transposes_x else (-1, -2)
    y_in, y_out = (-1, -2) if transposes_y else (-2, -1)
    bias = [(value, -1) for value in op.inputs.get("bias", ())]
    yield from (
        [(x, x_in), (y, y_in)],
        [(x, x_out), (result, -2)],
        [(y, y_out), (result, -1), *bias],
    )
    yield from _broadcast(result, [x, y], skip=2)


def _convolution(op: Operator) -> Ties:
    """Tie a convolution's channels to its kernel's axes, if it is ungrouped or depthwise."""
    x, kernel, result = main_input(op), operand(op, "filter"), op.outputs[0]
    channel, groups = meanings.channel_axis(op), op.attributes["groups"]
    inputs, outputs = (0, 1) if op.kind.endswith("transpose") else (1, 0)
    if groups == 1:
        yield from ([(x, channel), (kernel, inputs)], [(result, channel), (kernel, outputs)])
    elif groups == x.shape[channel]:
        yield [(x, channel), (kernel, 0), (result, channel)]


def _per_channel(op: Operator) -> Ties:
    """Tie the channel axes of the input, the output and per-channel vectors such as a scale."""
    x = operand(op, "x")
    vectors = [v for slot, values in op.inputs.items() if slot in _VECTORS for v in values]
    if (
        len(x.shape) > 1
        and op.attributes.get("groups", 1) == 1
        and op.attributes.get("mode") != "element"
    ):
        vector_axes = [(vector, 0) for vector in vectors if prod(vector.shape) > 1]
        yield [
            (x, meanings.channel_axis(op)),
            (op.outputs[0], meanings.channel_axis(op)),
            *vector_axes,
        ]


def _layer_norm(op: Operator) -> Ties:
    """Tie the input, output, scale and bias of a layer norm over the last axis only."""
    x, result = operand(op, "x"), op.outputs[0]
    vectors = [value for slot in ("scale", "bias") for value in op.inputs.get(slot, ())]
    if op.attributes["begin_norm_axis"] == len(x.shape) - 1:
        yield from _broadcast(result, [x, *vectors])


def _reduction(op: Operator) -> Ties:
    """Tie each axis that a reduction keeps to the result's. Reduced axes may have any order."""
    x, result, axes = operand(op, "x"), op.outputs[0], op.attributes.get("axis")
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
        yield [(operand(op, "x"), axis), (op.outputs[0], index)]


def _reshape(op: Operator) -> Ties:
    """Tie the input and output axes that a reshape leaves intact.

    An axis is intact if its length and the product of the lengths before it do not change.
    """
    x, result = operand(op, "x"), op.outputs[0]
    if min((*x.shape, *result.shape), default=0) > 0:
        found = {(prod(x.shape[:axis]), size): axis for axis, size in enumerate(x.shape)}
        for axis, size in enumerate(result.shape):
            if (key := (prod(result.shape[:axis]), size)) in found:
                yield [(x, found[key]), (result, axis)]


def _slice(op: Operator) -> Ties:
    """Tie each axis that is not sliced to the matching axis of the result."""
    x, dropped = operand(op, "input"), op.attributes.get("decrease_axis", [])
    if min([*op.attributes["axes"], *dropped], default=0) >= 0:
        left = [axis for axis in range(len(x.shape)) if axis not in dropped]
        for index, axis in enumerate(left):
            if axis not in op.attributes["axes"]:
                yield [(x, axis), (op.outputs[0], index)]


def _embedding(op: Operator) -> Ties:
    """Tie the columns of an embedding table to the last axis of the result."""
    yield [(operand(op, "weight"), 1), (op.outputs[0], -1)]


def _shape_only(op: Operator) -> Ties:
    """Mark axes as free to reorder for an operator that reads only shapes, or fills a constant."""
    yield from _any_order(*op.inputs.get("x", ()), *op.inputs.get("input", ()))
    if op.kind.startswith("full"):
        yield from _any_order(*op.outputs)


_VECTORS = ("scale", "bias", "mean", "variance", "alpha")
_RULES: dict[Family | None, Callable[[Operator], Ties]] = {
    Family.PRODUCT: _matmul,
    Family.CONVOLUTION: _convolution,
    Family.LOOKUP: _embedding,
    Family.ELEMENTWISE: _elementwise,
    Family.COPY: _elementwise,
    Family.CAST: _elementwise,
    Family.PER_CHANNEL: _per_channel,
    Family.LAYER_NORM: _layer_norm,
    Family.REDUCTION: _reduction,
    Family.TRANSPOSE: _transpose,
    Family.RESHAPE: _reshape,
    Family.SLICE: _slice,
    Family.SHAPE_ONLY: _shape_only,
}
