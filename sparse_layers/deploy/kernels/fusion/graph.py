"""A traced block's operators, linked by their values, and tests for common operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from itertools import accumulate

from ...._paddle.operators import (
    Operator,
    Value,
    has_only,
    is_float32,
    is_frozen_norm,
    is_inference_dropout,
    operand,
    scale_and_shift,
)

# The inputs and attributes that the pass takes into account, for the kinds that it matches by name.
_KNOWN = {
    **dict.fromkeys(["relu", "relu6", "hardswish", "silu", "swish", "sigmoid"], "x"),
    **dict.fromkeys(["add", "multiply", "divide"], "x y axis"),
    "full": "shape dtype value str_value place place_type force_cpu",
    "gelu": "x approximate",
    "hardsigmoid": "x slope offset",
    "layer_norm": "x scale bias epsilon begin_norm_axis",
    "matmul": "x y transpose_x transpose_y alpha",
    "pool2d": "x kernel_size strides paddings padding_algorithm ceil_mode exclusive data_format "
    "pooling_type global_pooling adaptive",
    "softmax": "x axis",
    "transpose": "x perm axis",
}


class Graph:
    """The operators of one block, in order. `readers` counts all reads of each value.

    An operator with an input or attribute that the pass does not know has the kind "unknown".
    """

    def __init__(self, operators: list[Operator], readers: Counter[Hashable]) -> None:
        operators = [op if _is_known(op) else replace(op, kind="unknown") for op in operators]
        self.operators, self.readers = operators, readers
        self._position = {op: index for index, op in enumerate(operators)}
        self._writer = {op.outputs[0].key: op for op in operators if op.outputs}
        self._reader = {value.key: op for op in operators for value in op.operands()}
        self._overwrites = [0, *accumulate(map(writes_in_place, operators))]

    def writer(self, value: Value) -> Operator | None:
        """Return the operator whose main output is `value`."""
        return self._writer.get(value.key)

    def only_writer(self, value: Value, *kinds: str) -> Operator | None:
        """Return the writer of `value`, if it is of one of `kinds` and the value is read once."""
        op = self.writer(value)
        return op if op and op.kind in kinds and self.readers[value.key] == 1 else None

    def only_reader(self, op: Operator) -> Operator | None:
        """Return the operator that reads the main output of `op`, if nothing else does."""
        key = op.outputs[0].key
        return self._reader.get(key) if self.readers[key] == 1 else None

    def scale_and_shift(self, op: Operator) -> tuple[float, float] | None:
        """Return `(a, b)` if `op` computes `a * x + b`, as a division does but for rounding."""
        if op.kind != "divide":
            return scale_and_shift(op)
        filled = self.writer(operand(op, "y"))
        if not filled or filled.kind != "full" or filled.outputs[0].shape:
            return None
        divisor = filled.attributes["value"]
        return (
            (1 / divisor, 0) if 1e-30 < abs(divisor) < 1e30 and self.can_merge(filled, op) else None
        )

    def in_line_with(self, kind: str) -> set[Operator]:
        """Return the operators before and after those of `kind`, up to a `detach` after them."""
        found: set[Operator] = set()
        needed: set[Hashable] = set()
        for op in reversed(self.operators):
            if op.kind == kind or any(value.key in needed for value in op.outputs):
                found.add(op)
                needed.update(value.key for value in op.operands())
        reached: set[Hashable] = set()
        for op in self.operators:
            follows = any(value.key in reached for value in op.operands())
            if op.kind == kind or (follows and not op.kind.startswith("share_data")):
                found.add(op)
                reached.update(value.key for value in op.outputs)
        return found

    def can_merge(self, *ops: Operator) -> bool:
        """Whether `ops` can all run where the last runs: no write in place comes between them."""
        places = [self._position[op] for op in ops]
        is_ordered = places[-1] == max(places)
        others_read = any(self.readers[value.key] for op in ops for value in op.outputs[1:])
        unchanged = self._overwrites[min(places)] == self._overwrites[places[-1] + 1]
        return is_ordered and unchanged and not others_read


def _is_known(op: Operator) -> bool:
    return op.kind not in _KNOWN or has_only(op, _KNOWN[op.kind])


def writes_in_place(op: Operator) -> bool:
    """Whether `op` may change a value. A frozen norm only lists its statistics as outputs."""
    return op.overwrites and not is_frozen_norm(op)


def other_operand(op: Operator, own: Value) -> Value | None:
    """Return the float32 operand of an elementwise operator that is not `own`."""
    x, y = operand(op, "x"), operand(op, "y")
    other = y if x.key == own.key else x
    aligns_last_axes = op.attributes.get("axis", -1) == -1
    return other if aligns_last_axes and is_float32(other) else None


def is_identity_dropout(op: Operator) -> bool:
    """Whether `op` is a dropout that returns its input unchanged, as in inference."""
    return is_inference_dropout(op) and op.attributes["mode"] == "upscale_in_train"
