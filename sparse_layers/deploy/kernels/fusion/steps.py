"""Fusing the elementwise operators that follow a product into its operator."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from math import prod

from ...._paddle.operators import Operator, Value
from ....graph.graph import Graph
from ....graph.meanings import channel_axis, is_frozen_norm, main_input, operand, writes_in_place
from .. import operators
from .matching import is_identity_dropout, kernel_inputs, other_operand, scaling_of

_ACTIVATIONS = {name: name for name in ("relu", "relu6", "hardswish", "silu", "gelu", "sigmoid")}
_ACTIVATIONS["swish"] = "silu"


class _Stage(IntEnum):
    """The kernel applies affine steps, a residual, an activation, and then more affine steps."""

    FIRST = 0
    ADDED = 1
    ACTIVATED = 2


@dataclass(eq=False)
class _Chain:
    """A product, and the steps that are fused into it as far as the operator `last`."""

    graph: Graph
    product: Operator
    last: Operator
    operands: list[Value]
    steps: list[str]
    numbers: list[float]
    stage: _Stage = _Stage.FIRST

    @classmethod
    def starting_at(cls, op: Operator, graph: Graph) -> _Chain:
        steps, numbers = op.attributes["steps"].split(), list(op.attributes["numbers"])
        return cls(graph, op, op, kernel_inputs(op)[1:], steps, numbers)

    def call(self) -> operators.Call:
        x = main_input(self.product)
        operands = [value.live for value in self.operands]
        return operators.layer(x.live, operands, self.product.attributes, self.steps, self.numbers)

    def try_fuse(self, op: Operator) -> bool:
        """Fuse `op`, which reads the chain's output, and return whether that was possible."""
        fusers = is_identity_dropout, self._fuse_activation, self._fuse_affine, self._fuse_residual
        if writes_in_place(op) or not any(fuse(op) for fuse in fusers):
            return False
        self.last = op
        return True

    def _fuse_activation(self, op: Operator) -> bool:
        if op.kind == "hardsigmoid" and self.stage is _Stage.FIRST:
            self.steps += ["scale", "relu6", "scale"]
            self.numbers += [6 * op.attributes["slope"], 6 * op.attributes["offset"], 1 / 6, 0]
        elif op.kind in _ACTIVATIONS and self.stage < _Stage.ACTIVATED:
            is_tanh = op.attributes.get("approximate")
            self.steps.append("gelu_tanh" if is_tanh else _ACTIVATIONS[op.kind])
        else:
            return False
        self.stage = _Stage.ACTIVATED
        return True

    def _fuse_affine(self, op: Operator) -> bool:
        output = self.last.outputs[0]
        other = other_operand(op, output) if op.kind in ("add", "multiply") else None
        if other and self._is_per_channel(other):
            self._append(op.kind, other)
        elif (numbers := scaling_of(op, self.graph)) and op.keys("x") == [output.key]:
            self._append("scale")
            self.numbers += numbers
        elif is_frozen_norm(op) and self._normalizes_channels(op):
            self._append("standardize", operand(op, "mean"), operand(op, "variance"))
            self.numbers.append(op.attributes["epsilon"])
            for step, slot in (("multiply", "scale"), ("add", "bias")):
                if slot in op.inputs:
                    self._append(step, operand(op, slot))
        else:
            return False
        if self.stage is _Stage.ADDED:
            self.stage = _Stage.ACTIVATED
        return True

    def _fuse_residual(self, op: Operator) -> bool:
        output = self.last.outputs[0]
        other = other_operand(op, output) if op.kind == "add" else None
        if not other or other.shape != output.shape or self.stage is not _Stage.FIRST:
            return False
        self._append("residual", other)
        self.stage = _Stage.ADDED
        return True

    def _append(self, step: str, *operands: Value) -> None:
        self.steps.append(step)
        self.operands += operands

    def _is_per_channel(self, other: Value) -> bool:
        """Whether `other` holds one number for all outputs, or one for each output channel."""
        settings, shape = self.product.attributes, other.shape
        if len(shape) > len(self.last.outputs[0].shape) or min(shape, default=1) < 1:
            return False
        channel = -1 if settings["channels_last"] else -3
        along_channels = len(shape) >= -channel and shape[channel] == settings["outputs"]
        return prod(shape) == (settings["outputs"] if along_channels else 1)

    def _normalizes_channels(self, norm: Operator) -> bool:
        """Whether `norm` normalises the chain's output along its channel axis."""
        output = self.last.outputs[0]
        last = channel_axis(norm) == -1
        same_axis = last == self.product.attributes["channels_last"] or len(output.shape) == 2
        return same_axis and norm.keys("x") == [output.key]


def fuse_steps(graph: Graph) -> dict[Operator, operators.Call]:
    """Return the call that replaces the last operator of each chain of steps after a product."""
    chains: list[_Chain] = []
    open_chains: dict[Operator, list[_Chain]] = {}  # by the only reader of their output
    for op in graph.operators:
        # If two products are added, one fuses the add, and the other becomes its residual.
        chain = next((chain for chain in open_chains.pop(op, ()) if chain.try_fuse(op)), None)
        if writes_in_place(op):
            open_chains.clear()  # a fused product runs later than it did, at its last operator
        elif op.kind == operators.LAYER:
            chains.append(chain := _Chain.starting_at(op, graph))
        if chain and (reader := graph.only_reader(op)):
            open_chains.setdefault(reader, []).append(chain)
    return {chain.last: chain.call() for chain in chains if chain.last is not chain.product}
