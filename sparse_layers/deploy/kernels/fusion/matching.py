"""What several fusions look for in a graph."""

from __future__ import annotations

from ...._paddle.custom import LIST, OPTIONAL
from ...._paddle.operators import Operator, Value, is_float32
from ....graph.graph import Graph
from ....graph.meanings import is_inference_dropout, operand, scale_and_shift


def scaling_of(op: Operator, graph: Graph) -> tuple[float, float] | None:
    """Return `(a, b)` if `op` computes `a * x + b`, as a division does but for rounding."""
    if op.kind != "divide":
        return scale_and_shift(op)
    filled = graph.writer(operand(op, "y"))
    if not filled or filled.kind != "full" or filled.outputs[0].shape:
        return None
    divisor = filled.attributes["value"]
    return (1 / divisor, 0) if 1e-30 < abs(divisor) < 1e30 and graph.can_merge(filled, op) else None


def kernel_inputs(op: Operator) -> list[Value]:
    """Return the inputs of an operator that a chain can hold, in the order that it declares."""
    named = ("x", "gamma", "beta", f"operands{LIST}", "q", "k", "v", f"mask{OPTIONAL}")
    slots = [*map(str.lower, named), *"0123"]  # the old IR's, and PIR's
    return [value for slot in slots for value in op.inputs.get(slot, ())]


def other_operand(op: Operator, own: Value) -> Value | None:
    """Return the float32 operand of an elementwise operator that is not `own`."""
    x, y = operand(op, "x"), operand(op, "y")
    other = y if x.key == own.key else x
    aligns_last_axes = op.attributes.get("axis", -1) == -1
    return other if aligns_last_axes and is_float32(other) else None


def is_identity_dropout(op: Operator) -> bool:
    """Whether `op` is a dropout that returns its input unchanged, as in inference."""
    return is_inference_dropout(op) and op.attributes["mode"] == "upscale_in_train"
