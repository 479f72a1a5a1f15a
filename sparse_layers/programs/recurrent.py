"""Turning the `rnn` operator into an `nn.LSTM`, `nn.GRU` or `nn.SimpleRNN`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial

import paddle
from paddle import nn

from .._paddle.graphs import Node
from .._paddle.operators import has_only
from .constants import Constant, Role
from .members import add_layer
from .products import is_weight
from .steps import RecurrentStep

_LAYERS = {
    "LSTM": nn.LSTM,
    "GRU": nn.GRU,
    "RNN_TANH": partial(nn.SimpleRNN, activation="tanh"),
    "RNN_RELU": partial(nn.SimpleRNN, activation="relu"),
}
_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_KNOWN = (
    "x input prestate pre_state weightlist weight_list sequencelength sequence_length "
    "dropout_state_in dropout_prob is_bidirec input_size hidden_size num_layers mode seed is_test"
)


def add_recurrent(
    model: nn.Layer, node: Node, constants: Mapping[Hashable, Constant]
) -> RecurrentStep | None:
    """If `node` is an `rnn` with stored weights, add its layer to `model` and return its step."""
    if node.operator.kind != "rnn" or not has_only(node.operator, _KNOWN):
        return None
    found = node.operator.attributes
    slots = {slot.replace("_", ""): node.operator.keys(slot) for slot in node.operator.inputs}
    if not all(is_weight(constants.get(key)) for key in slots["weightlist"]):
        return None
    weights = [constants[key] for key in slots["weightlist"]]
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
    x, states = slots.get("input") or slots["x"], slots["prestate"]
    reads = (*x, *states, *slots.get("sequencelength", ()))
    writes = (*node.results["out"], *node.results["state"])
    return RecurrentStep(reads, writes, add_layer(model, weights[0], layer), len(states))
