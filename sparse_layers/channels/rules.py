"""Rules that say, for each family of operators, which of their axes hold the same channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum, auto
from math import prod
from typing import NamedTuple

import numpy as np

from .._paddle.operators import Operator, Value
from .._utils.arrays import Array
from ..graph import meanings
from ..graph.meanings import Family, main_input, operand


class Use(Enum):
    """What an operator does with the channels of a tie."""

    PASSED = auto()  # each goes its own way
    SUMMED = auto()  # the two factors of a product are multiplied along them, and summed
    BATCHED = auto()  # each has a matrix product of its own, as an attention head has
    MIXED = auto()  # each takes part in the others' results, so none can be removed
    FACTOR = auto()  # a reshape splits the first axis; only one of its factors can lose channels


class Tie(NamedTuple):
    """Axes that hold the same channels. An axis that no tie mentions must stay as it is.

    Attributes:
        labels: For each axis, a number for each of its places. Places with one number go or stay
            together. If None, the axes are of one length and match place by place. Only such axes
            can be reordered.
    """

    axes: list[tuple[Value, int]]
    use: Use = Use.PASSED
    labels: list[Array] | None = None


Ties = Iterator[Tie]


def ties_of(op: Operator) -> Ties:
    """Yield the ties between the axes of `op`; none if it has no rule."""
    # An in-place write may affect unknown values, but batch norm writes only to its statistics.
    rule = None if op.overwrites and op.kind != "batch_norm" else _RULES.get(meanings.family_of(op))
    for tie in rule(op) if rule else ():
        sizes = [value.shape[axis] for value, axis in tie.axes]
        expected = sizes[:1] * len(sizes) if tie.labels is None else list(map(len, tie.labels))
        if sizes == expected and min(sizes) > 0:
            yield tie


def name_of(op: Operator) -> str:
    """Return the operator's name for a message, with "in place" if that disabled its rule."""
    return f"{op.kind} in place" if op.overwrites and meanings.family_of(op) in _RULES else op.kind


def _alone(*values: Value, use: Use = Use.PASSED) -> Ties:
    """Give each axis of these values a tie of its own, since the order in it does not matter."""
    return (Tie([(value, axis)], use) for value in values for axis in range(len(value.shape)))


def _in_runs(count: int, *axes: tuple[Value, int]) -> Tie:
    """Tie axes that each consist of `count` equal runs of channels, run by run."""
    sizes = [value.shape[axis] for value, axis in axes]
    return Tie(list(axes), labels=[np.arange(size) * count // size for size in sizes])


def _broadcast(result: Value, values: list[Value], skip: int = 0, use: Use = Use.PASSED) -> Ties:
    """Tie each axis of `result` to the axes of `values` that broadcasting aligns with it.

    Axes of length 1 in `values`, and the last `skip` axes, are left out.
    """
    for axis in range(-1 - skip, -len(result.shape) - 1, -1):
        aligned = [v for v in values if len(v.shape) >= -axis and v.shape[axis] != 1]
        yield Tie([(value, axis) for value in (result, *aligned)], use)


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
    yield from _alone(*op.outputs[1:])


def _softmax(op: Operator) -> Ties:
    x = operand(op, "x")
    for axis in range(len(x.shape)):
        is_mixed = axis == op.attributes["axis"] % len(x.shape)
        yield Tie([(x, axis), (op.outputs[0], axis)], Use.MIXED if is_mixed else Use.PASSED)


def _along_axis(op: Operator) -> Ties:
    """Tie the axes other than those that an operator works along."""
    x, result, along = main_input(op), op.outputs[0], op.attributes.get("axis")
    along = [along] if isinstance(along, int) else along
    if along and len(x.shape) == len(result.shape) > 0 and not op.attributes.get("flatten"):
        others = set(range(len(x.shape))) - {axis % len(x.shape) for axis in along}
        yield from (Tie([(x, axis), (result, axis)]) for axis in sorted(others))


def _matmul(op: Operator) -> Ties:
    """Tie the axes of a matrix product: the two reduced axes, the rows, columns and batch axes."""
    (left, transposes_x), (right, transposes_y) = meanings.factors_of(op)
    x, y, result = operand(op, left), operand(op, right), op.outputs[0]
    is_plain = op.kind == "bmm" or (meanings.is_known(op) and meanings.flattened_from(op) is None)
    if not is_plain or len(x.shape) < 2 or len(y.shape) < 2:
        return
    x_in, x_out = (-2, -1) if transposes_x else (-1, -2)
    y_in, y_out = (-1, -2) if transposes_y else (-2, -1)
    bias = [(value, -1) for value in op.inputs.get("bias", ())]
    yield Tie([(x, x_in), (y, y_in)], Use.SUMMED)
    yield from (Tie([(x, x_out), (result, -2)]), Tie([(y, y_out), (result, -1), *bias]))
    yield from _broadcast(result, [x, y], skip=2, use=Use.BATCHED if y.shape[2:] else Use.PASSED)


def _einsum(op: Operator) -> Ties:
    """Tie the axes of each letter in an equation that names every axis."""
    terms = op.attributes["equation"].replace(" ", "").replace("->", ",").split(",")
    values = [*op.operands(), op.outputs[0]]
    if list(map(len, terms)) != [len(value.shape) for value in values] or "." in "".join(terms):
        return
    for letter in dict.fromkeys("".join(terms)):
        axes = [(v, i) for v, term in zip(values, terms) for i, s in enumerate(term) if s == letter]
        is_everywhere = len(axes) == len(values) > 2
        use = Use.BATCHED if is_everywhere else Use.PASSED
        yield Tie(axes, use if letter in terms[-1] else Use.MIXED)


def _convolution(op: Operator) -> Ties:
    """Tie a convolution's channels to its kernel's axes. A grouped one loses whole groups."""
    x, kernel, result = main_input(op), operand(op, "filter"), op.outputs[0]
    channel, groups = meanings.channel_axis(op), op.attributes["groups"]
    inputs, outputs = (0, 1) if op.kind.endswith("transpose") else (1, 0)
    axes = [(x, channel), (kernel, 0), (result, channel)]
    if groups == 1:
        yield Tie([(x, channel), (kernel, inputs)], Use.SUMMED)
        yield Tie([(result, channel), (kernel, outputs)])
    else:
        is_depthwise = groups == x.shape[channel] == result.shape[channel]
        yield Tie(axes) if is_depthwise else _in_runs(groups, *axes)


def _per_channel(op: Operator) -> Ties:
    """Tie the channel axes of the input, the output and per-channel vectors such as a scale."""
    x, channel = operand(op, "x"), meanings.channel_axis(op)
    vectors = [v for slot, values in op.inputs.items() if slot in _VECTORS for v in values]
    if op.kind == "prelu" and op.attributes["mode"] == "all":
        yield from _broadcast(op.outputs[0], [x])
    elif len(x.shape) > 1 and op.attributes.get("mode") != "element":
        axes = [(x, channel), (op.outputs[0], channel)]
        axes += [(vector, 0) for vector in vectors if prod(vector.shape) > 1]
        if (groups := op.attributes.get("groups")) is None:
            yield Tie(axes)
        else:
            yield Tie(axes, Use.MIXED) if groups == 1 else _in_runs(groups, *axes)


def _layer_norm(op: Operator) -> Ties:
    """Tie the input, output, scale and bias of a layer norm over the last axis only."""
    x, result = operand(op, "x"), op.outputs[0]
    vectors = [value for slot in ("scale", "bias") for value in op.inputs.get(slot, ())]
    if op.attributes["begin_norm_axis"] == len(x.shape) - 1:
        last, *others = _broadcast(result, [x, *vectors])
        yield from (last._replace(use=Use.MIXED), *others)


def _reduction(op: Operator) -> Ties:
    """Tie each axis that a reduction keeps to the result's. Reduced axes may have any order."""
    x, result, axes = operand(op, "x"), op.outputs[0], op.attributes.get("axis")
    if axes is None or not x.shape:
        return
    axes = [axes] if isinstance(axes, int) else axes
    reduced = {axis % len(x.shape) for axis in axes or range(len(x.shape))}
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    yield from (Tie([(x, axis)], Use.MIXED) for axis in reduced)
    for index, axis in enumerate(kept):
        yield Tie([(x, axis), (result, axis if len(result.shape) == len(x.shape) else index)])


def _transpose(op: Operator) -> Ties:
    """Tie each input axis to the output axis that it becomes."""
    for index, axis in enumerate(op.attributes["perm"]):
        yield Tie([(operand(op, "x"), axis), (op.outputs[0], index)])


def _reshape(op: Operator) -> Ties:
    """Tie the axes that a reshape leaves intact, and each other axis to its factors.

    An axis spans from the product of the lengths before it to that product times its own length.
    It is intact if an axis on the other side has its span, and a factor if one encloses its span.
    """
    sides = operand(op, "x"), op.outputs[0]
    if min((size for value in sides for size in value.shape), default=0) <= 0:
        return
    spans = [
        {(prod(v.shape[:axis]), prod(v.shape[: axis + 1])): axis for axis in range(len(v.shape))}
        for v in sides
    ]
    for span in (span for span in spans[1] if span in spans[0]):
        yield Tie([(sides[0], spans[0][span]), (sides[1], spans[1][span])])
    for whole, other in ((0, 1), (1, 0)):
        for (start, end), axis in spans[whole].items():
            for (first, last), factor in spans[other].items():
                size, total = last // first, end // start
                if 1 < size < total and first % start == end % last == 0:
                    labels = [np.arange(total) // (end // last) % size, np.arange(size)]
                    yield Tie([(sides[whole], axis), (sides[other], factor)], Use.FACTOR, labels)


def _shuffle(op: Operator) -> Ties:
    """Tie the channels that a shuffle makes neighbours, or turns into one channel's pixels."""
    axes = [(value, meanings.channel_axis(op)) for value in (operand(op, "x"), op.outputs[0])]
    sizes = [value.shape[axis] for value, axis in axes]
    if op.kind == "channel_shuffle":
        places, groups = np.arange(sizes[0]), op.attributes["groups"]
        yield Tie(axes, labels=[places % max(1, sizes[0] // groups), places // groups])
    else:
        yield _in_runs(min(sizes), *axes)


def _repeat(op: Operator) -> Ties:
    """Tie each place of the result to the place that it is a copy of."""
    x, result = operand(op, "x"), op.outputs[0]
    if len(x.shape) != len(result.shape) or (op.kind != "tile" and len(op.operands()) > 1):
        return
    for axis, (old, new) in enumerate(zip(x.shape, result.shape)):
        axes = [(x, axis), (result, axis)]
        if old == new:
            yield Tie(axes)
        elif op.kind != "tile":
            yield _in_runs(old, *axes)
        elif old > 1:
            yield Tie(axes, labels=[np.arange(old), np.arange(new) % old])
        else:
            yield Tie(axes[1:])


def slices_of(op: Operator) -> dict[int, slice | None]:
    """Return what a slice takes of each axis that it names; None if the program computes that."""
    found, rank = op.attributes, len(main_input(op).shape)
    axes = [axis % rank for axis in found["axes"]]
    if len(op.operands()) > 1:
        return dict.fromkeys(axes)
    steps = found.get("strides") or [1] * len(axes)
    return dict(zip(axes, map(slice, found["starts"], found["ends"], steps)))


def _slice(op: Operator) -> Ties:
    """Tie each axis that is left to the matching axis of the result."""
    x, result, taken = main_input(op), op.outputs[0], slices_of(op)
    dropped = [axis % len(x.shape) for axis in op.attributes.get("decrease_axis", [])]
    for index, axis in enumerate(axis for axis in range(len(x.shape)) if axis not in dropped):
        axes, places = [(x, axis), (result, index)], np.arange(x.shape[axis])
        if axis not in taken:
            yield Tie(axes)
        elif (part := taken[axis]) and part.step == 1:
            yield Tie(axes, labels=[places, places[part]])


def _parts(whole: Value, parts: list[Value], stacked: int | None) -> Ties:
    """Tie the axes of a tensor to those of its parts, which lack its axis `stacked` if given."""
    axes = list(range(len(whole.shape)))
    if len(parts[0].shape) < len(axes) and isinstance(stacked, int):
        del axes[stacked]
    if any(len(part.shape) != len(axes) for part in parts):
        return
    for index, axis in enumerate(axes):
        sizes, size = [part.shape[index] for part in parts], whole.shape[axis]
        tied = [(whole, axis), *((part, index) for part in parts)]
        if set(sizes) == {size}:
            yield Tie(tied)
        elif sum(sizes) == size:
            places = np.arange(size)
            yield Tie(tied, labels=[places, *np.split(places, np.cumsum(sizes[:-1]))])


def _concat(op: Operator) -> Ties:
    yield from _parts(op.outputs[0], op.inputs["x"], op.attributes.get("axis"))


def _split(op: Operator) -> Ties:
    yield from _parts(main_input(op), op.outputs, op.attributes.get("axis"))


def _gated(op: Operator) -> Ties:
    """Tie a gate to what it multiplies: a second input, or the second half of the only one."""
    x, result = operand(op, "x"), op.outputs[0]
    if "y" in op.inputs:
        yield from _elementwise(op)
    else:
        places = np.arange(result.shape[-1])
        yield Tie([(x, -1), (result, -1)], labels=[np.tile(places, 2), places])
        yield from _broadcast(result, [x], skip=1)


def _embedding(op: Operator) -> Ties:
    """Tie the columns of an embedding table to the last axis of the result."""
    yield Tie([(operand(op, "weight"), 1), (op.outputs[0], -1)])


def _shape_only(op: Operator) -> Ties:
    """Free the order of the axes of an operator that reads only shapes, or fills a constant."""
    read, result = [*op.inputs.get("x", ()), *op.inputs.get("input", ())], op.outputs[0]
    yield from _alone(*read)
    if op.kind == "full":
        yield from _alone(result, use=Use.MIXED)
    elif op.kind == "full_like":
        yield from _alone(result)
        for axis, size in enumerate(result.shape):
            yield _in_runs(size, (read[0], axis), (result, axis))


_VECTORS = ("scale", "bias", "mean", "variance", "alpha")
_RULES: dict[Family | None, Callable[[Operator], Ties]] = {
    Family.PRODUCT: _matmul,
    Family.EINSUM: _einsum,
    Family.CONVOLUTION: _convolution,
    Family.LOOKUP: _embedding,
    Family.ELEMENTWISE: _elementwise,
    Family.SOFTMAX: _softmax,
    Family.ALONG_AXIS: _along_axis,
    Family.COPY: _elementwise,
    Family.CAST: _elementwise,
    Family.PER_CHANNEL: _per_channel,
    Family.LAYER_NORM: _layer_norm,
    Family.REDUCTION: _reduction,
    Family.TRANSPOSE: _transpose,
    Family.RESHAPE: _reshape,
    Family.SHUFFLE: _shuffle,
    Family.REPEAT: _repeat,
    Family.SLICE: _slice,
    Family.CONCAT: _concat,
    Family.SPLIT: _split,
    Family.GATED: _gated,
    Family.SHAPE_ONLY: _shape_only,
}
