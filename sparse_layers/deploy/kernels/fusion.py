"""Fusing the operators that follow a sparse layer into its operator, while a program is saved.

Fusion reads the traced program, so it works whatever Python code built that. An eager model is not
fused: one example cannot show what else would read a layer's output on another input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn

from ... import _paddle
from ..._paddle import rewriting
from ..._paddle.operators import Operator, is_value, key_of
from . import product

_ACTIVATIONS = {
    "relu": "relu",
    "relu6": "relu6",
    "hardswish": "hardswish",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
}


@dataclass
class _Chain:
    """A sparse product and the operators fused into it.

    `values` holds the fused operator's arguments, and `last` is the last operator in the chain.
    """

    values: dict[str, Any]
    last: Operator

    def try_fuse(self, op: Operator) -> bool:
        """Fuse `op` into the chain if possible, and return whether it was fused.

        The kernel applies a batch norm, a residual add and an activation, in that order only.
        """
        values, output = self.values, self.last.outputs[0].live
        if _is_identity_dropout(op):
            pass
        elif values["activation"] != "none":
            return False
        elif op.kind in _ACTIVATIONS and not op.overwrites:
            tanh = op.attributes.get("approximate")
            values["activation"] = "gelu_tanh" if tanh else _ACTIVATIONS[op.kind]
        elif values["residual"] is not None:
            return False
        elif op.kind == "add" and not op.overwrites:
            x, y = _input(op, "x"), _input(op, "y")
            other = y if key_of(x) == key_of(output) else x
            if (tuple(other.shape), other.dtype) != (tuple(output.shape), output.dtype):
                return False
            values["residual"] = other
        elif _is_frozen_norm(op) and values["mean"] is None and self._is_along_outputs(op):
            values.update(mean=_input(op, "mean"), variance=_input(op, "variance"))
            values.update(gamma=_input(op, "scale"), beta=_input(op, "bias"))
            values["epsilon"] = op.attributes["epsilon"]
        else:
            return False
        self.last = op
        return True

    def _is_along_outputs(self, norm: Operator) -> bool:
        """Whether `norm` normalises the chain's output along its channel axis."""
        output = self.last.outputs[0]
        last = norm.attributes["data_format"].endswith("C")
        same_axis = last == self.values["channels_last"] or len(output.shape) == 2
        return same_axis and norm.keys("x") == [output.key]


@paddle.jit.not_to_static
@_paddle.hidden_from_sot
def fuse_traced(model: nn.Layer, inputs: object, outputs: Any) -> Any:
    """Fuse norms, residual adds and activations into the sparse products of a traced program.

    This is a forward post-hook for the whole model. It acts only during `paddle.jit.save`.
    """
    # Only `jit.save` removes the operators that were fused; `to_static` would run them as well.
    if not _paddle.is_saving():
        return None
    readers = rewriting.readers()
    readers.update(key_of(value) for value in paddle.utils.flatten(outputs) if is_value(value))
    replaced: dict[Hashable, Any] = {}

    def current(value: Any) -> Any:
        return replaced.get(key_of(value), value) if is_value(value) else value

    for chain in _chains(rewriting.open_operators(), readers):
        values = {name: current(value) for name, value in chain.values.items()}
        replaced[chain.last.outputs[0].key] = rewriting.replace(
            chain.last, *product.arguments(values)
        )
    return paddle.utils.map_structure(current, outputs)


def _chains(ops: list[Operator], readers: Counter[Hashable]) -> list[_Chain]:
    """Return the chains that fuse at least one operator, ordered by their last operator."""
    open_chains: dict[Hashable, _Chain] = {}  # keyed by each chain's current output
    fused: dict[int, _Chain] = {}
    for op in ops:
        keys = [value.key for value in op.operands()]
        candidates = [
            open_chains.pop(key) for key in keys if key in open_chains and readers[key] == 1
        ]
        # If two products are added, one fuses the add, and the other becomes its residual.
        chain = next((chain for chain in candidates if chain.try_fuse(op)), None)
        if chain is not None:
            fused.pop(id(chain), None)
            fused[id(chain)] = chain
        elif op.overwrites and not _is_frozen_norm(op):
            # A fused product runs at its last operator, so it must not cross an in-place write.
            open_chains.clear()
        elif op.kind == product.KIND:
            chain = _Chain(_arguments_of(op), op)
        if chain is not None:
            open_chains[op.outputs[0].key] = chain
    return list(fused.values())


def _arguments_of(op: Operator) -> dict[str, Any]:
    """Return a sparse product's inputs and attributes, keyed by their short names."""
    inputs = {
        product.short_name(slot): _input(op, slot.lower(), str(position))
        for position, slot in enumerate(product.INPUTS)
    }
    return inputs | {name: op.attributes[name] for name in product.ATTRIBUTES}


def _input(op: Operator, *slots: str) -> Any:
    """Return Paddle's value in the first of `slots` that `op` has, or None."""
    return next((op.inputs[slot][0].live for slot in slots if slot in op.inputs), None)


def _is_identity_dropout(op: Operator) -> bool:
    """Whether `op` is a dropout that returns its input unchanged, as in inference."""
    attributes = op.attributes
    return (
        op.kind == "dropout" and attributes["is_test"] and attributes["mode"] == "upscale_in_train"
    )


def _is_frozen_norm(op: Operator) -> bool:
    """Whether `op` is a batch norm that uses its stored statistics, not the batch's."""
    if op.kind != "batch_norm":
        return False
    attributes = op.attributes
    return attributes["use_global_stats"] or (
        attributes["is_test"] and not attributes["trainable_statistics"]
    )
