"""Recognising the operators that multiply by a weight, and describing the layer for each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ..._paddle.operators import Operator, Value
from ..._utils.arrays import Array
from ..._utils.tensors import FLOAT_DTYPES, to_array
from .. import meanings
from ..meanings import Family, main_input, operand
from .affine import Affine, by_numbers
from .calls import call_convolution, call_layer, call_recurrent, own_operator
from .constants import Constant, Role
from .members import add_layer

_RECURRENT = {
    "LSTM": nn.LSTM,
    "GRU": nn.GRU,
    "RNN_TANH": partial(nn.SimpleRNN, activation="tanh"),
    "RNN_RELU": partial(nn.SimpleRNN, activation="relu"),
}
_RECURRENT_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


@dataclass(frozen=True)
class Product:
    """An operator that a Linear, a convolution or an Embedding can stand for.

    Attributes:
        weight: The key of the weight, which `is_transposed` relative to the layer's.
        layer: Makes the layer, given the keywords for its parameters.
        call: Makes the operator that calls the layer, given its inputs, outputs and `member`.
        axis: The axis of the output channels, from the end; None if the layer has no bias.
        spread: Gives a number for each output channel the shape that scales the weight.
        own: What the operator itself does after the product.
    """

    x: Value
    weight: Hashable
    layer: Callable[..., nn.Layer]
    call: Callable[..., Operator]
    axis: int | None = None
    outputs: int = 0
    spread: Callable[[Array], Array] = np.asarray
    own: Affine | None = None
    is_transposed: bool = False


def product_of(op: Operator, constants: Mapping[Hashable, Constant]) -> Product | None:
    """Return the product that an operator computes, if it has a weight that a layer can hold."""
    if not meanings.is_known(op):
        return None
    if meanings.family_of(op) is Family.CONVOLUTION:
        return _convolution(op, constants)
    if meanings.family_of(op) is Family.PRODUCT:
        return _linear(op, constants)
    return _embedding(op, constants) if meanings.family_of(op) is Family.LOOKUP else None


def is_weight(constant: Constant | None) -> bool:
    """Whether a constant was a float parameter, and no buffer such as a Fourier basis."""
    return bool(constant and constant.role > Role.BUFFER and constant.value.dtype in FLOAT_DTYPES)


def _convolution(op: Operator, constants: Mapping[Hashable, Constant]) -> Product | None:
    found, key = op.attributes, operand(op, "filter").key
    settings = [value.key for value in op.inputs.get("output_size", ())]
    if not is_weight(constants.get(key)) or not all(k in constants for k in settings):
        return None
    first, second, *kernel = constants[key].value.shape
    groups, is_last = max(found["groups"], 1), meanings.channel_axis(op) == -1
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
    call = partial(own_operator, call_convolution, axis=axis, channels=inputs, output_size=size)
    cls = getattr(nn, f"Conv{len(kernel)}D{'Transpose' if is_transposed else ''}")
    layer = partial(cls, inputs, outputs, kernel, **options)
    return Product(main_input(op), key, layer, call, axis, outputs, spread)


def _linear(op: Operator, constants: Mapping[Hashable, Constant]) -> Product | None:
    (left, transposes_input), (right, is_transposed) = meanings.factors_of(op)
    x, weight = operand(op, left), operand(op, right)
    biases = [constants.get(key) for key in op.keys("bias")]
    if transposes_input or not (all(biases) and is_weight(constants.get(weight.key))):
        return None
    shape = constants[weight.key].value.shape
    if len(shape) != 2 or x.key in constants:
        return None
    inputs, outputs = shape[::-1] if is_transposed else shape
    call = partial(own_operator, call_layer, flatten_from=meanings.flattened_from(op))
    own = by_numbers(x, op.attributes.get("alpha", 1), 0)
    for bias in filter(None, biases):
        shift = to_array(bias.value).astype(np.float64).ravel()
        if shift.size != 1 and bias.value.shape not in ([outputs], [1, outputs]):
            return None
        own = own._replace(shift=shift, axis=-1, role=bias.role)
    layer = partial(nn.Linear, inputs, outputs)
    return Product(x, weight.key, layer, call, -1, outputs, np.asarray, own, is_transposed)


def _embedding(op: Operator, constants: Mapping[Hashable, Constant]) -> Product | None:
    ids, key = main_input(op), operand(op, "weight").key
    # The oldest form of the operator drops the last axis of its ids.
    if not is_weight(constants.get(key)) or len(op.outputs[0].shape) != len(ids.shape) + 1:
        return None
    padding = op.attributes["padding_idx"]
    layer = partial(nn.Embedding, *constants[key].value.shape, None if padding < 0 else padding)
    return Product(ids, key, layer, partial(own_operator, call_layer))


def blank_layer(product: Product) -> nn.Layer:
    """Return a product's layer with no bias, without drawing any random numbers."""
    zeros = paddle.ParamAttr(initializer=nn.initializer.Constant(0))
    no_bias = {} if product.axis is None else {"bias_attr": False}
    return product.layer(weight_attr=zeros, **no_bias)


def add_recurrent(
    model: nn.Layer, op: Operator, constants: Mapping[Hashable, Constant]
) -> Operator | None:
    """If `op` is an `rnn` with stored weights, add its layer to `model` and return the call."""
    if meanings.family_of(op) is not Family.RECURRENT or not meanings.is_known(op):
        return None
    found = op.attributes
    slots = {slot.replace("_", ""): values for slot, values in op.inputs.items()}
    if not all(is_weight(constants.get(value.key)) for value in slots["weightlist"]):
        return None
    weights = [constants[value.key] for value in slots["weightlist"]]
    zeros = nn.initializer.Constant(0)
    layer = _RECURRENT[found["mode"]](
        weights[0].value.shape[1],
        found["hidden_size"],
        found["num_layers"],
        direction="bidirect" if found["is_bidirec"] else "forward",
        time_major=True,
        **{f"{name}_attr": paddle.ParamAttr(initializer=zeros) for name in _RECURRENT_PARAMETERS},
    )
    parameters = layer.parameters(include_sublayers=False)
    # The operator takes all the weights, and then all the biases.
    for parameter, weight in zip(sorted(parameters, key=lambda p: p.ndim == 1), weights):
        parameter.set_value(weight.value)
        parameter.stop_gradient = weight.role is not Role.TRAINABLE
    states, name = slots["prestate"], add_layer(model, weights[0], layer)
    inputs = [main_input(op), *states, *slots.get("sequencelength", ())]
    return own_operator(call_recurrent, inputs, op.outputs, member=name, states=len(states))
