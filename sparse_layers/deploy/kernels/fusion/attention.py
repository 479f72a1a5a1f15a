"""Recognising `softmax(scale * q k^T + mask) v`, with the transposes and dropout around it."""

from __future__ import annotations

from ...._paddle.operators import Operator, Value, is_float32
from ....graph.graph import Graph
from ....graph.meanings import operand
from .. import operators
from .matching import is_identity_dropout, other_operand, scaling_of

_IN_ORDER = [0, 1, 2, 3]


def fuse_attention(graph: Graph) -> dict[Operator, operators.Call]:
    """Return the call that replaces the last operator of each attention."""
    calls = {}
    for op in graph.operators:
        if op.kind == "softmax" and op.attributes["axis"] in (-1, 3):
            match = _Match(graph)
            if (call := match.around(op)) and graph.can_merge(*match.ops):
                calls[match.ops[-1]] = call
    return calls


class _Match:
    """Walks outwards from a softmax, and collects the operators and the scale that it passes."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.scale = graph, 1.0
        self.ops: list[Operator] = []

    def around(self, softmax: Operator) -> operators.Call | None:
        """Return the call that computes the attention around `softmax`, if there is one."""
        scores, mask = self._without_mask(operand(softmax, "x"))
        first = self._product_behind(scores)
        if not first or first.attributes["transpose_x"]:
            return None
        self.ops += [first, softmax]
        while (second := self.graph.only_reader(self.ops[-1])) and is_identity_dropout(second):
            self.ops.append(second)
        weights = [self.ops[-1].outputs[0].key]
        if not second or second.kind != "matmul" or second.keys("x") != weights:
            return None
        q, q_axes = self._source(operand(first, "x"), _IN_ORDER, is_scaled=True)
        k_order = _IN_ORDER if first.attributes["transpose_y"] else [0, 1, 3, 2]
        k, k_axes = self._source(operand(first, "y"), k_order, is_scaled=True, any_order=True)
        v_order = [0, 1, 3, 2] if second.attributes["transpose_y"] else _IN_ORDER
        v, v_axes = self._source(operand(second, "y"), v_order, any_order=True)
        if second.attributes["transpose_x"] or not all(map(_is_heads, (q, k, v))):
            return None
        if (mask and len(mask.shape) > 4) or second.attributes.get("alpha", 1) != 1:
            return None
        self.scale *= first.attributes.get("alpha", 1)
        self.ops.append(second)
        y_axes, after = _IN_ORDER, self.graph.only_reader(second)
        if after and after.kind == "transpose" and _order_of(after)[3] == 3:
            y_axes = [_order_of(after).index(axis) for axis in _IN_ORDER]
            self.ops.append(after)
        axes = [*q_axes, *k_axes, *v_axes, *y_axes]
        return operators.attention(q.live, k.live, v.live, mask and mask.live, axes, self.scale)

    def _without_mask(self, scores: Value) -> tuple[Value, Value | None]:
        """Split masked scores into the scores and the mask that is added to them, if any."""
        if add := self.graph.only_writer(scores, "add"):
            for term in (operand(add, "x"), operand(add, "y")):
                if _Match(self.graph)._product_behind(term) and (mask := other_operand(add, term)):
                    self.ops.append(add)
                    return term, mask
        return scores, None

    def _product_behind(self, scores: Value) -> Operator | None:
        """Return the product that gives `scores`, once it is scaled."""
        while op := self._take_scale(scores):
            scores = operand(op, "x")
        return self.graph.only_writer(scores, "matmul")

    def _source(
        self, value: Value, axes: list[int], is_scaled: bool = False, any_order: bool = False
    ) -> tuple[Value, list[int]]:
        """Follow `value` back through transposes, and through scalings if `is_scaled`.

        Returns the value there, and which of its axes are `axes` of the given one. The last axis
        stays last unless `any_order` is true.
        """
        while len(value.shape) == 4:
            op = self.graph.only_writer(value, "transpose")
            if op and (any_order or _order_of(op)[3] == 3):
                axes = [_order_of(op)[axis] for axis in axes]
                self.ops.append(op)
            elif not (is_scaled and (op := self._take_scale(value))):
                break
            value = operand(op, "x")
        return value, axes

    def _take_scale(self, value: Value) -> Operator | None:
        """Take in and return the operator that gives `value`, if it multiplies by a number."""
        op = self.graph.only_writer(value, "scale", "divide")
        numbers = op and scaling_of(op, self.graph)
        if not op or not numbers or numbers[1]:
            return None
        self.scale *= numbers[0]
        self.ops.append(op)
        return op


def _is_heads(value: Value) -> bool:
    return len(value.shape) == 4 and is_float32(value)


def _order_of(transpose: Operator) -> list[int]:
    return [axis % 4 for axis in transpose.attributes["perm"]]
