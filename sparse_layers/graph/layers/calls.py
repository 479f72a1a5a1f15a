"""Running the operators of a loaded model: Paddle's own, and those that call its members."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import nn

from ... import _paddle
from ..._paddle.operators import Operator, Unsupported, Value

Function = Callable[..., list[Any]]


def own_operator(
    function: Function, inputs: list[Value], outputs: list[Value], **attributes: Any
) -> Operator:
    """Return an operator that runs a function of this module, with `attributes` as keywords.

    If one of them is `member`, the function first gets the model's layer or tensor of that name.
    """
    return Operator(function.__name__, {"x": inputs}, outputs, attributes, recipe=_Own(function))


def function_for(op: Operator) -> Function:
    """Return the function from an operator's operands to its outputs, or raise `Unsupported`."""
    if op.recipe is None:
        raise Unsupported(op.kind)
    return op.recipe.function_for(op)


class _Own(NamedTuple):
    """The recipe of an `own_operator`."""

    function: Function

    def function_for(self, op: Operator) -> Function:
        return partial(self.function, **{k: v for k, v in op.attributes.items() if k != "member"})


def scale_by_number(x: Any, scale: float, shift: float) -> list[Any]:
    """Multiply by a number or add one, several times as fast as Paddle's broadcasting."""
    return [paddle.scale(x, scale, shift)]


def divide_by_number(x: Any, divisor: float) -> list[Any]:
    """Divide by a number. A product with the reciprocal would round differently."""
    return [x / paddle.full([], divisor, x.dtype)]


def read_tensor(tensor: Any) -> list[Any]:
    return [tensor]


def call_layer(layer: nn.Layer, x: Any, flatten_from: int | None = None) -> list[Any]:
    """Call a Linear or an Embedding, after merging the axes from `flatten_from` on."""
    return [layer(x if flatten_from is None else x.flatten(flatten_from))]


def call_convolution(
    layer: nn.Layer, x: Any, axis: int, channels: int, output_size: list[int]
) -> list[Any]:
    """Call a convolution whose input has `channels` along `axis`."""
    if not paddle.in_dynamic_mode():
        _paddle.declare_size(x, axis, channels)
    return [layer(x, output_size=list(output_size)) if output_size else layer(x)]


def call_recurrent(layer: nn.Layer, x: Any, *rest: Any, states: int) -> list[Any]:
    """Call a recurrent layer on an input, its initial states and perhaps the lengths."""
    output, final = layer(x, list(rest[:states]), *rest[states:])
    return [output, *paddle.utils.flatten(final)]


def add(x: Any, y: Any) -> list[Any]:
    return [x + y]


def split(x: Any, sections: list[int], axis: int) -> list[Any]:
    return list(paddle.split(x, sections, axis))


def rescale_sizes(sizes: Any, ratios: list[tuple[int, int]]) -> list[Any]:
    """Multiply each integer of a tensor by a fraction that leaves it whole."""

    def listed(numbers: tuple[int, ...]) -> Any:
        parts = [paddle.full(sizes.shape and [1], number, sizes.dtype) for number in numbers]
        return paddle.concat(parts) if parts[1:] else parts[0]

    numerators, denominators = map(listed, zip(*ratios))
    return [sizes * numerators // denominators]
