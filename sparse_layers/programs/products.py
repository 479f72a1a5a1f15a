"""Recognising the operators that multiply by a weight, and describing the layer for each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .._paddle.operators import Operator, has_only, operand
from .._utils.arrays import Array
from .._utils.tensors import FLOAT_DTYPES, to_array
from .affine import Affine, by_numbers
from .constants import Constant, Role
from .steps import ConvolutionStep, LayerStep, Step

_CONVOLUTIONS = {
    "conv2d": nn.Conv2D,
    "conv3d": nn.Conv3D,
    "conv2d_transpose": nn.Conv2DTranspose,
    "conv3d_transpose": nn.Conv3DTranspose,
}
# For each kind of matrix product, the slots of its input and its weight.
_LINEARS = {
    **dict.fromkeys(["matmul", "legacy_matmul", "mul", "matmul_with_flatten"], ("x", "y")),
    **dict.fromkeys(["fc", "linear_v2"], ("input", "weight")),
}
_KNOWN_IN_CONVOLUTIONS = (
    "x input filter output_size output_padding strides paddings padding_algorithm dilations groups "
    "data_format"
)
_KNOWN_IN_LINEARS = (
    "x y input weight bias alpha transpose_x transpose_y transpose_weight x_num_col_dims "
    "in_num_col_dims"
)
# All but the first four say how the table trains.
_KNOWN_IN_EMBEDDINGS = (
    "x ids weight padding_idx is_test sparse is_sparse grad_inplace is_distributed remote_prefetch "
    "entry entry_config table_class table_names trainer_id epmap height_sections"
)


@dataclass(frozen=True)
class Product:
    """An operator that a Linear, a convolution or an Embedding can stand for.

    Attributes:
        weight: The key of the weight, which `is_transposed` relative to the layer's.
        layer: Makes the layer, given the keywords for its parameters.
        step: Makes the step that calls it, from its reads, its writes and its name.
        axis: The axis of the output channels, from the end; None if the layer has no bias.
        spread: Gives a number for each output channel the shape that scales the weight.
        own: What the operator itself does after the product.
    """

    x: Hashable
    weight: Hashable
    layer: Callable[..., nn.Layer]
    step: Callable[..., Step]
    axis: int | None = None
    outputs: int = 0
    spread: Callable[[Array], Array] = np.asarray
    own: Affine | None = None
    is_transposed: bool = False


def product_of(op: Operator, constants: Mapping[Hashable, Constant]) -> Product | None:
    """Return the product that an operator computes, if it has a weight that a layer can hold."""
    kind = op.kind.removeprefix("depthwise_")
    if kind in _CONVOLUTIONS and has_only(op, _KNOWN_IN_CONVOLUTIONS):
        return _convolution(op, _CONVOLUTIONS[kind], constants)
    if kind in _LINEARS and has_only(op, _KNOWN_IN_LINEARS):
        return _linear(op, constants)
    is_embedding = kind == "embedding" and has_only(op, _KNOWN_IN_EMBEDDINGS)
    return _embedding(op, constants) if is_embedding else None


def is_weight(constant: Constant | None) -> bool:
    """Whether a constant was a float parameter, and no buffer such as a Fourier basis."""
    return bool(constant and constant.role > Role.BUFFER and constant.value.dtype in FLOAT_DTYPES)


def _convolution(
    op: Operator, cls: Callable[..., nn.Layer], constants: Mapping[Hashable, Constant]
) -> Product | None:
    found, key = op.attributes, operand(op, "filter").key
    x = operand(op, "input" if "input" in op.inputs else "x")
    settings = [value.key for value in op.inputs.get("output_size", ())]
    if not is_weight(constants.get(key)) or not all(k in constants for k in settings):
        return None
    first, second, *kernel = constants[key].value.shape
    groups, is_last = max(found["groups"], 1), found["data_format"].endswith("C")
    spatial = "DHW"[-len(kernel) :]
    is_explicit = found["padding_algorithm"] == "EXPLICIT"
    options: dict[str, Any] = {
        "stride": list(found["strides"]),
        "padding": list(found["paddings"]) if is_explicit else found["padding_algorithm"],
        "dilation": list(found["dilations"]),
        "groups": groups,
        "data_format": f"N{spatial}C" if is_last else f"NC{spatial}",
    }
    size = [int(n) for k in settings for n in to_array(constants[k].value).ravel()]
    size = size or found.get("output_size") or []
    if is_transposed := op.kind.endswith("_transpose"):
        inputs, outputs = first, groups * second
        options["output_padding"] = 0 if size else list(found["output_padding"]) or 0
    else:
        inputs, outputs = groups * second, first

    def spread(numbers: Array) -> Array:
        by_channel = numbers[:, None]
        if is_transposed:  # whose weight is [inputs, outputs of one group, ...]
            by_channel = numbers.reshape(groups, -1).repeat(inputs // groups, axis=0)
        return by_channel.reshape(*by_channel.shape, *[1] * len(kernel))

    axis = -1 if is_last else -1 - len(kernel)
    step = partial(ConvolutionStep, axis=axis, channels=inputs, output_size=tuple(size))
    layer = partial(cls, inputs, outputs, kernel, **options)
    return Product(x.key, key, layer, step, axis, outputs, spread)


def _linear(op: Operator, constants: Mapping[Hashable, Constant]) -> Product | None:
    found = op.attributes
    x, weight = (operand(op, slot) for slot in _LINEARS[op.kind])
    biases = [constants.get(key) for key in op.keys("bias")]
    if found.get("transpose_x") or not (all(biases) and is_weight(constants.get(weight.key))):
        return None
    shape = constants[weight.key].value.shape
    if len(shape) != 2 or x.key in constants:
        return None
    is_transposed = bool(found.get("transpose_y") or found.get("transpose_weight"))
    inputs, outputs = shape[::-1] if is_transposed else shape
    leading = found.get("x_num_col_dims", found.get("in_num_col_dims", len(x.shape) - 1))
    step = partial(LayerStep, flatten_from=leading if leading < len(x.shape) - 1 else None)
    own = by_numbers(x.key, found.get("alpha", 1), 0)
    for bias in filter(None, biases):
        shift = to_array(bias.value).astype(np.float64).ravel()
        if shift.size != 1 and bias.value.shape not in ([outputs], [1, outputs]):
            return None
        own = own._replace(shift=shift, axis=-1, role=bias.role)
    layer = partial(nn.Linear, inputs, outputs)
    return Product(x.key, weight.key, layer, step, -1, outputs, np.asarray, own, is_transposed)


def _embedding(op: Operator, constants: Mapping[Hashable, Constant]) -> Product | None:
    ids, key = operand(op, "ids" if "ids" in op.inputs else "x"), operand(op, "weight").key
    # The oldest form of the operator drops the last axis of its ids.
    if not is_weight(constants.get(key)) or len(op.outputs[0].shape) != len(ids.shape) + 1:
        return None
    padding = op.attributes["padding_idx"]
    layer = partial(nn.Embedding, *constants[key].value.shape, None if padding < 0 else padding)
    return Product(ids.key, key, layer, LayerStep)


def blank_layer(product: Product) -> nn.Layer:
    """Return a product's layer with no bias, without drawing any random numbers."""
    zeros = paddle.ParamAttr(initializer=nn.initializer.Constant(0))
    no_bias = {} if product.axis is None else {"bias_attr": False}
    return product.layer(weight_attr=zeros, **no_bias)
