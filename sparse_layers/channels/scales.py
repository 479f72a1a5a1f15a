"""Finding the stored tensors that set the size of a layer's input channels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Optional

import numpy as np
from paddle import Tensor

from .._paddle.operators import Operator
from .._utils.arrays import Array
from ..graph.meanings import Family, family_of, multiplied_by
from ..patterns.channel_groups import Scale
from .rules import Use
from .units import Reader, Units

TensorOf = Callable[[Hashable], Optional[Tensor]]

_GATES = ("sigmoid", "hardsigmoid", "softmax")  # whose results say nothing of a channel's size
_RECTIFIERS = ("relu", "relu6", "leaky_relu", "hardswish", "swish", "silu", "gelu", "mish")


def scales_before(units: Units, reader: Reader, tensor_of: TensorOf) -> Iterator[list[Scale]]:
    """Yield the scales along each path to a reader, back to the nearest norm or producing weight.

    Args:
        tensor_of: Gives the model's own tensor for the key of a constant.
    """
    read = units.axes_of(reader.x.key)[reader.x_axis]
    pending, seen = [(reader.x.key, list[Scale](), False)], {reader.x.key}
    while pending:
        key, path, is_rectified = pending.pop()
        op, axes = units.writers.get(key), units.axes_of(key).values()
        if (
            not op
            or op.kind in _GATES
            or not any(np.isin(own[own >= 0], read).any() for own in axes)
        ):
            continue
        path = [*path, *_scales_in(units, op, read, tensor_of, is_rectified)]
        is_summing = any(reader.op is op for reader in units.readers)
        if is_summing or op.kind.endswith("_norm") or family_of(op) is Family.LOOKUP:
            yield from [path] if path else []
            continue
        new = [value.key for value in op.operands() if value.key not in seen]
        pending += [
            (key, path, is_rectified or op.kind in _RECTIFIERS) for key in dict.fromkeys(new)
        ]
        seen.update(new)


def _scales_in(
    units: Units, op: Operator, read: Array, tensor_of: TensorOf, is_rectified: bool
) -> Iterator[Scale]:
    """Yield the stored tensors by which an operator multiplies the units in `read`."""
    summed = [place for tie in units.ties[op] if tie.use is Use.SUMMED for place in tie.axes]
    shift = next(map(tensor_of, op.keys("bias")), None) if op.kind.endswith("_norm") else None
    for value in multiplied_by(op):
        if (tensor := tensor_of(value.key)) is None:
            continue
        for axis, own in units.axes_of(value.key).items():
            # The graph may have transposed or reshaped the stored tensor.
            stored = [index for index, size in enumerate(tensor.shape) if size == len(own)]
            if stored and {(value, axis), (value, axis - len(value.shape))}.isdisjoint(summed):
                places = np.full(units.count + 1, -1)
                places[own[own >= 0]] = np.flatnonzero(own >= 0)
                stored_axis = axis if axis in stored else stored[0]
                yield Scale(tensor, stored_axis, places[read], shift, is_rectified)
