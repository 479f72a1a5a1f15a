"""A weight's reduction axis, found from the operators of a program that read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from .._paddle.operators import Operator
from ..patterns.layout import Layout

# For each matrix product, its two operands as (input slot, attribute that transposes the input).
_X, _Y = ("x", "transpose_x"), ("y", "transpose_y")
_PRODUCTS = {
    **dict.fromkeys(["matmul", "mul", "addmm", "fused_gemm_epilogue", "gemm_epilogue"], (_X, _Y)),
    **dict.fromkeys(["fc", "linear_v2"], (("input", ""), ("weight", "transpose_weight"))),
}
_CONVOLUTIONS = ("conv2d", "depthwise_conv2d", "conv3d")
_LOOKUPS = ("embedding", "c_embedding")
# Operators whose output is a copy of the input's values, such as AMP's casts.
_COPIES = ("cast", "assign", "share_data", "transpose")


@dataclass(frozen=True)
class OperatorUse:
    """How one matrix product, convolution or embedding lookup reads a weight."""

    layout: Layout | None  # None for an embedding's lookup
    groups: int | None = None  # None unless the operator is a convolution
    transposed: bool = False  # whether the operator is a transposed convolution


class UseIndex:
    """An index from each value of a program to the operators that read the value."""

    def __init__(self, operators: Iterable[Operator]) -> None:
        self._readers = defaultdict(list)
        for operator in operators:
            for slot in operator.inputs:
                for key in operator.keys(slot):
                    self._readers[key].append((slot, operator))

    def of(self, key: Hashable, shape: tuple[int, ...]) -> list[OperatorUse]:
        """Return the uses of the weight `key`, including those via casts, copies and transposes."""
        return list(self._follow(key, shape, tuple(range(len(shape))), {key}))

    def _follow(
        self, key: Hashable, shape: tuple[int, ...], axes: tuple[int, ...], seen: set[Hashable]
    ) -> Iterator[OperatorUse]:
        """Yield the uses of the value `key`, which is a weight or a copy, and of its copies.

        `shape` is the weight's own shape, and `axes` is the order of the weight's axes in this
        value.
        """
        for slot, operator in self._readers.get(key, ()):
            kind, attributes = operator.kind, operator.attributes
            if kind in _COPIES and slot == "x":
                result, order = operator.outputs[0].key, attributes.get("perm") or range(len(axes))
                # In the old IR a copy may write back to its source.
                if result not in seen and len(order) == len(axes):
                    seen.add(result)
                    yield from self._follow(result, shape, tuple(axes[i] for i in order), seen)
            elif kind in _PRODUCTS and len(shape) > 1:
                for is_right, (name, flag) in enumerate(_PRODUCTS[kind]):
                    if slot == name:
                        transposed = bool(attributes.get(flag))
                        axis = axes[-2 if bool(is_right) != transposed else -1]
                        yield OperatorUse(Layout.along(shape, axis))
            elif kind.removesuffix("_transpose") in _CONVOLUTIONS and slot == "filter":
                if axes == tuple(sorted(axes)):
                    groups, transposed = attributes["groups"], kind not in _CONVOLUTIONS
                    layout = Layout.convolution(shape, groups, transposed=transposed)
                    yield OperatorUse(layout, groups, transposed)
            elif kind in _LOOKUPS:
                yield OperatorUse(None)
