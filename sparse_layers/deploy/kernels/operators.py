"""Calls of the custom operators that `csrc/operator.cc` declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._paddle import custom

LAYER = "sparse_layers_layer"
INPUT = "sparse_layers_input"
CHAIN = "sparse_layers_chain"
POOL, LAYER_NORM = "sparse_layers_pool", "sparse_layers_layer_norm"
ATTENTION = "sparse_layers_attention"
GEOMETRY = ("inputs", "outputs", "window", "channels_last")
SAME_PADDING = -1
CHAIN_INPUT, OPERAND = -1, -2  # what a `Link` reads, other than an earlier one's output


class Call(NamedTuple):
    """An operator's kind, with its inputs and attributes in the order that it declares."""

    kind: str
    inputs: dict[str, Any]
    attributes: dict[str, Any]


def layer(
    x: Any,
    operands: Sequence[Any],
    geometry: Mapping[str, Any],
    steps: Sequence[str] = (),
    numbers: Sequence[float] = (),
) -> Call:
    """Return the product of `x` and the packed weight `operands[0]`, followed by `steps`.

    The steps take the other operands and the numbers, in order.
    """
    attributes = {name: geometry[name] for name in GEOMETRY}
    attributes.update(steps=" ".join(steps), numbers=list(map(float, numbers)))
    return Call(LAYER, {"X": x, "Operands" + custom.LIST: list(operands)}, attributes)


class Link(NamedTuple):
    """One layer of a chain. `csrc/op_chain.h` explains the fields."""

    kind: int
    source: int
    second: int = OPERAND
    third: int = OPERAND
    inputs: int = 0
    outputs: int = 0
    window: Sequence[int] = ()
    steps: str = ""


def chain(
    x: Any,
    links: Sequence[Link],
    operands: Sequence[Any],
    factors: Any,
    lengths: Sequence[int],
    numbers: Sequence[float],
) -> Call:
    """Return the output of the last of `links`.

    They take the operands, the numbers, and these lengths of the vector `factors`, in order.
    """
    inputs = {"X": x, "Operands" + custom.LIST: list(operands), "Factors": factors}
    attributes = {
        "links": [n for link in links for n in (*link[:6], *(link.window or [0] * 10))],
        "steps": [link.steps for link in links],
        "numbers": list(map(float, numbers)),
        "lengths": list(lengths),
    }
    return Call(CHAIN, inputs, attributes)


def pool(x: Any, window: Sequence[int]) -> Call:
    """Return the maximum of each window, or with an empty window the mean of each plane."""
    return Call(POOL, {"X": x}, {"window": list(window)})


def average_pool(x: Any, window: Sequence[int]) -> Call:
    """Return the mean of each window, in which padding counts as zeros."""
    return Call("sparse_layers_average_pool", {"X": x}, {"window": list(window)})


def gate(x: Any, factors: Any) -> Call:
    """Return each plane of the images `x` times its own factor."""
    return Call("sparse_layers_gate", {"X": x, "Factors": factors}, {})


def softmax(x: Any) -> Call:
    """Return the softmax along the last axis."""
    return Call("sparse_layers_softmax", {"X": x}, {})


def layer_norm(x: Any, gamma: Any, beta: Any, epsilon: float) -> Call:
    """Return layer normalisation along the last axis."""
    inputs = {"X": x, "Gamma": gamma, "Beta": beta}
    return Call(LAYER_NORM, inputs, {"epsilon": float(epsilon)})


def attention(q: Any, k: Any, v: Any, mask: Any, axes: Sequence[int], scale: float) -> Call:
    """Return `softmax(scale * q k^T + mask) v`. `csrc/op_attention.h` explains `axes`."""
    inputs = {"Q": q, "K": k, "V": v, "Mask" + custom.OPTIONAL: mask}
    return Call(ATTENTION, inputs, {"axes": list(axes), "scale": float(scale)})


def resize(x: Any, size: Any, sides: Any, scale: Any, settings: Mapping[str, Any]) -> Call:
    """Return what Paddle's `nearest_interp` or `bilinear_interp` gives without oneDNN.

    `settings` are that operator's attributes. The three optional inputs take precedence over them.
    """
    optional = {"Size": size, "Sides" + custom.LIST: sides, "Scale": scale}
    inputs = {"X": x} | {slot + custom.OPTIONAL: value for slot, value in optional.items()}
    attributes = {
        "method": settings["interp_method"],
        "axes": settings["data_format"],
        "output": [settings[f"out_{axis}"] for axis in "dhw"],
        "factors": " ".join(map(repr, settings["scale"])),  # an attribute cannot hold doubles
        "align_corners": settings["align_corners"],
        "align_mode": settings["align_mode"],
    }
    return Call("sparse_layers_resize", inputs, attributes)
