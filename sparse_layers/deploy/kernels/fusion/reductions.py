"""Replacing pooling, gating, softmax and layer norm, whose own CPU kernels in Paddle are slow."""

from __future__ import annotations

from collections.abc import Container
from itertools import permutations

from ...._paddle.operators import Operator, Value, is_float32
from ....graph.graph import Graph
from ....graph.meanings import main_input, operand
from .. import operators

_KINDS = ("pool2d", "layer_norm", "softmax", "multiply")
_SQUEEZES = (operators.LAYER, "pool2d", "relu", "swish", "silu", "sigmoid", "hardsigmoid")


def replace_reductions(graph: Graph, fused: Container[Operator]) -> dict[Operator, operators.Call]:
    """Return the call that replaces each suitable operator. `fused` holds the fused products."""

    def follows_kernel(value: Value) -> bool:
        source = graph.writer(value)
        return source is not None and (source in fused or source.kind == operators.LAYER)

    calls = {}
    for op in graph.operators:
        if op.kind not in _KINDS or op in fused or not graph.can_merge(op):
            continue
        x, call = operand(op, "x"), None
        if op.kind == "layer_norm":
            call = _layer_norm(op)
        elif op.kind == "multiply":
            call = _gate(op, graph) if all(map(follows_kernel, op.operands())) else None
        # After a dense convolution, oneDNN does these well in its own layout.
        elif follows_kernel(x):
            call = _pool(op) if op.kind == "pool2d" else _softmax(op)
        if call and is_float32(x):
            calls[op] = call
    return calls


def _softmax(op: Operator) -> operators.Call | None:
    x = operand(op, "x")
    return operators.softmax(x.live) if op.attributes["axis"] in (-1, len(x.shape) - 1) else None


def _gate(op: Operator, graph: Graph) -> operators.Call | None:
    """Return the call for squeeze-and-excitation: images times factors from their own means."""
    for x, factors in permutations((operand(op, "x"), operand(op, "y"))):
        if len(x.shape) != 4 or x.shape[1] < 0 or tuple(factors.shape[1:]) != (x.shape[1], 1, 1):
            continue
        # Only the factors' origin shows that the two have the same number of images.
        step = graph.writer(factors)
        while step and step.kind in _SQUEEZES:
            source = main_input(step)
            if source.key == x.key:
                return operators.gate(x.live, factors.live)
            step = graph.writer(source)
    return None


def _layer_norm(op: Operator) -> operators.Call | None:
    """Return the call for a layer norm along the last axis, with a weight and a bias."""
    x, factors = operand(op, "x"), [*op.inputs.get("scale", ()), *op.inputs.get("bias", ())]
    if op.attributes["begin_norm_axis"] != len(x.shape) - 1 or sum(map(is_float32, factors)) != 2:
        return None
    return operators.layer_norm(x.live, factors[0].live, factors[1].live, op.attributes["epsilon"])


def _pool(op: Operator) -> operators.Call | None:
    """Return the call for global or plain pooling of channels-first images."""
    found, x = op.attributes, operand(op, "x").live
    size = list(map(int, found.get("kernel_size", ())))
    if found["data_format"] != "NCHW" or len(size) != 2 or found["global_pooling"]:
        return None
    if found["adaptive"]:
        return operators.pool(x, []) if (found["pooling_type"], size) == ("avg", [1, 1]) else None
    is_plain = found["padding_algorithm"] == "EXPLICIT" and not found["ceil_mode"]
    is_average = found["pooling_type"] == "avg"
    # Paddle's own kernels disagree on how padding counts in an average.
    if (is_average and any(found["paddings"])) or not is_plain:
        return None
    sides = found["paddings"]
    padding = zip(sides, sides) if len(sides) == 2 else zip(sides[::2], sides[1::2])
    axes = zip(size, found["strides"], padding)
    window = [n for k, stride, pads in axes for n in (k, stride, 1, *pads)]
    return operators.average_pool(x, window) if is_average else operators.pool(x, window)
