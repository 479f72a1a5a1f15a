"""The name, inputs and attributes of the custom operator in `csrc/operator.cc`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._paddle import custom

KIND = "sparse_layers_product"
SAME_PADDING = -1
_OPTIONAL = ("Bias", "Mean", "Variance", "Gamma", "Beta", "Residual")
INPUTS = ("X", "Packed", *(name + custom.OPTIONAL for name in _OPTIONAL))
ATTRIBUTES = ("inputs", "outputs", "window", "channels_last", "epsilon", "activation")
UNFUSED = {"epsilon": 0.0, "activation": "none"}


def short_name(slot: str) -> str:
    """Return an input slot's name in lower case, without Paddle's suffix for optional inputs."""
    return slot.removesuffix(custom.OPTIONAL).lower()


def arguments(values: Mapping[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the kind, inputs and attributes of an operator call, from values by short name."""
    inputs = {slot: values.get(short_name(slot)) for slot in INPUTS}
    return KIND, inputs, {name: values[name] for name in ATTRIBUTES}
