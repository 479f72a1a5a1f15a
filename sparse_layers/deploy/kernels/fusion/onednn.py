"""Keeping a program clear of the faults that Paddle has when a predictor uses oneDNN.

Paddle keeps one flag for a thread: whether its oneDNN tensors are channels-last. Any operator in
that format sets it for good, and Paddle then turns the axes of tensors that were never turned.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import paddle
from paddle import nn

from ...._paddle import rewriting
from ...._paddle.operators import Operator, is_float32, key_of
from ....graph.graph import Graph
from ....graph.meanings import Family, channel_axis, family_of, is_known, main_input, operand
from .. import operators

# These and the convolutions read their format only to find the channels of their first input and
# their main output.
_WITH_FORMAT = {
    *(f"{kind}_interp" for kind in ("linear", "bilinear", "trilinear", "bicubic", "nearest")),
    *("pool2d", "pool3d", "lp_pool2d", "batch_norm", "sync_batch_norm", "group_norm", "lrn"),
    *("pad3d", "prelu", "affine_channel", "interp_antialias", "temporal_shift"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
_RESIZING = ("nearest_interp", "bilinear_interp")


def replace_resizing(graph: Graph) -> dict[Operator, operators.Call]:
    """Return the call that replaces each interpolation that oneDNN would take over.

    Its nearest neighbour is another than Paddle's, and on Paddle 3.3 it fails for any size.
    """
    calls = {}
    for op in graph.operators:
        is_float = op.kind in _RESIZING and is_float32(operand(op, "x"))
        # The oldest form of the operator has a single factor, and other rules.
        if is_float and isinstance(op.attributes["scale"], list):
            slots = {slot.replace("_", ""): [v.live for v in op.inputs[slot]] for slot in op.inputs}
            (x,), (size,) = slots["x"], slots.get("outsize", [None])
            (scale,) = slots.get("scaletensor") or slots.get("scale", [None])
            calls[op] = operators.resize(x, size, slots.get("sizetensor"), scale, op.attributes)
    return calls


def replace_leaky_relus(graph: Graph) -> dict[Hashable, Any]:
    """Write each leaky ReLU after one of Paddle's operators as a PReLU, and return those by key.

    Paddle 3.3 crashes as it fuses a leaky ReLU into a oneDNN operator. The old IR does not.
    """
    replaced = {}
    for op in graph.all_operators:
        if op.kind == "leaky_relu" and "negative_slope" in op.attributes and not op.overwrites:
            x = operand(op, "x")
            if is_known(op) and is_float32(x) and not rewriting.is_custom(x.live):
                with rewriting.inserting_before(op.live):
                    slope = paddle.full([1], op.attributes["negative_slope"], "float32")
                    replaced[op.outputs[0].key] = output = nn.functional.prelu(x.live, slope)
                op.outputs[0].live.replace_all_uses_with(output)
    return replaced


def put_channels_first(graph: Graph) -> dict[Hashable, Any]:
    """Run each channels-last operator of the traced program channels-first, between transposes.

    Returns the values that stand for those operators' outputs, by the outputs' keys.
    """
    last = [op for op in graph.all_operators if _has_format(op) and channel_axis(op) == -1]
    return {op.outputs[0].key: _transpose_around(op) for op in last}


def widen_disputed(graph: Graph) -> dict[Hashable, Any]:
    """Run in float64, which oneDNN lacks, what it defines otherwise than Paddle does.

    Returns the values that stand for those operators' outputs, by the outputs' keys.
    """
    found = [op for op in graph.all_operators if _is_disputed(op) and not op.overwrites]
    return {op.outputs[0].key: rewriting.run_in_float64(op, operand(op, "x")) for op in found}


def guard_inputs(graph: Graph) -> dict[Hashable, Any]:
    """Pass the traced program's inputs through the operator that clears another program's flag.

    A chain clears it too, and so saves that operator's copy. Returns the values that stand for the
    inputs, by the inputs' keys.
    """
    needed = graph.pruned()

    def is_guarded(key: Hashable) -> bool:
        by_chains = sum(op.kind == operators.CHAIN for _, op in needed.readers(key))
        return by_chains > 0 and by_chains == needed.reads(key)

    inputs = [value for value in rewriting.program_inputs() if not is_guarded(key_of(value))]
    return {key_of(value): rewriting.interpose(value, operators.INPUT) for value in inputs}


def _has_format(op: Operator) -> bool:
    return op.kind in _WITH_FORMAT or family_of(op) is Family.CONVOLUTION


def _is_disputed(op: Operator) -> bool:
    is_average = op.kind in ("pool2d", "pool3d") and op.attributes["pooling_type"] == "avg"
    is_disputed = op.kind == "round" or (is_average and _has_uneven_edges(op))
    return is_disputed and is_float32(operand(op, "x"))


def _has_uneven_edges(average: Operator) -> bool:
    """Whether an average counts padding that differs by side, or may have a window of padding."""
    found, sides = average.attributes, average.attributes["paddings"]
    if found["exclusive"]:
        return found["ceil_mode"] and any(sides)
    return found["ceil_mode"] or found["padding_algorithm"] == "SAME" or len(set(sides)) > 1


def _transpose_around(op: Operator) -> Any:
    x = main_input(op)
    old, last = op.attributes["data_format"], len(x.shape) - 1
    order = [0, last, *range(1, last)] if last > 1 else list(range(last + 1))
    return rewriting.run_transposed(op, x, order, f"NC{old[1:-1]}")
