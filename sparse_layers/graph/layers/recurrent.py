"""Turning the `rnn` operator into an `nn.LSTM`, `nn.GRU` or `nn.SimpleRNN`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial

import paddle
from paddle import nn

from ..._paddle.operators import Operator
from ..meanings import Family, family_of, is_known, main_input
from .calls import call_recurrent, own_operator
from .constants import Constant, Role
from .members import add_layer
from .products import is_weight

_LAYERS = {
    "LSTM": nn.LSTM,
    "GRU": nn.GRU,
    "RNN_TANH": partial(nn.SimpleRNN, activation="tanh"),
    "RNN_RELU": partial(nn.SimpleRNN, activation="relu"),
}
_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def add_recurrent(
    model: nn.Layer, op: Operator, constants: Mapping[Hashable, Constant]
) -> Operator | None:
    """If `op` is an `rnn` with stored weights, add its layer to `model` and return the call."""
    if family_of(op) is not Family.RECURRENT or not is_known(op):
        return None
    found = op.attributes
    slots = {slot.replace("_", ""): values for slot, values in op.inputs.items()}
    if not all(is_weight(constants.get(value.key)) for value in slots["weightlist"]):
        return None
    weights = [constants[value.key] for value in slots["weightlist"]]
    zeros = nn.initializer.Constant(0)
    layer = _LAYERS[found["mode"]](
        weights[0].value.shape[1],
        found["hidden_size"],
        found["num_layers"],
        direction="bidirect" if found["is_bidirec"] else "forward",
        time_major=True,
        **{f"{name}_attr": paddle.ParamAttr(initializer=zeros) for name in _PARAMETERS},
    )
    parameters = layer.parameters(include_sublayers=False)
    # The operator takes all the weights, and then all the biases.
    for parameter, weight in zip(sorted(parameters, key=lambda p: p.ndim == 1), weights):
        parameter.set_value(weight.value)
        parameter.stop_gradient = weight.role is not Role.TRAINABLE
    states, name = slots["prestate"], add_layer(model, weights[0], layer)
    inputs = [main_input(op), *states, *slots.get("sequencelength", ())]
    return own_operator(call_recurrent, inputs, op.outputs, member=name, states=len(states))
