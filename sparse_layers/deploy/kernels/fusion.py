"""Folding what follows a sparse layer into its operator, as a program is saved.

This reads the program itself, so it holds for any Python that built it. An eager model is not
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
    """A product's arguments, with those of the operators that it has taken in, up to `last`."""

    values: dict[str, Any]
    last: Operator

    def take(self, op: Operator) -> bool:
        """Take `op` in, if the operator can do that next: norm, then sum, then activation."""
        values, own = self.values, self.last.outputs[0].live
        if _is_idle_dropout(op):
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
            other = y if key_of(x) == key_of(own) else x
            if (tuple(other.shape), other.dtype) != (tuple(own.shape), own.dtype):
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
        own = self.last.outputs[0]
        last = norm.attributes["data_format"].endswith("C")
        same_axis = last == self.values["channels_last"] or len(own.shape) == 2
        return same_axis and norm.keys("x") == [own.key]


@paddle.jit.not_to_static
@_paddle.hidden_from_sot
def fuse_traced(model: nn.Layer, inputs: object, outputs: Any) -> Any:
    """A forward post-hook for the whole model."""
    # Only `jit.save` prunes the operators that were taken in; `to_static` would run them as well.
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
    """The products that can take something in, in the order in which they end."""
    growing: dict[Hashable, _Chain] = {}  # by the value that each now ends in
    ends: dict[int, _Chain] = {}
    for op in ops:
        keys = [value.key for value in op.operands()]
        waiting = [growing.pop(key) for key in keys if key in growing and readers[key] == 1]
        # Of two products that meet in a sum, one takes it, and the other is its residual.
        chain = next((chain for chain in waiting if chain.take(op)), None)
        if chain is not None:
            ends.pop(id(chain), None)
            ends[id(chain)] = chain
        elif op.overwrites and not _is_frozen_norm(op):
            growing.clear()  # a product moves down to its last operator, and must not pass this
        elif op.kind == product.KIND:
            chain = _Chain(_values_of(op), op)
        if chain is not None:
            growing[op.outputs[0].key] = chain
    return list(ends.values())


def _values_of(op: Operator) -> dict[str, Any]:
    inputs = {
        product.short_name(slot): _input(op, slot.lower(), str(position))
        for position, slot in enumerate(product.INPUTS)
    }
    return inputs | {name: op.attributes[name] for name in product.ATTRIBUTES}


def _input(op: Operator, *slots: str) -> Any:
    """Paddle's value in the first of these slots that is in use, if one is."""
    return next((op.inputs[slot][0].live for slot in slots if slot in op.inputs), None)


def _is_idle_dropout(op: Operator) -> bool:
    given = op.attributes
    return op.kind == "dropout" and given["is_test"] and given["mode"] == "upscale_in_train"


def _is_frozen_norm(op: Operator) -> bool:
    if op.kind != "batch_norm":
        return False
    given = op.attributes
    return given["use_global_stats"] or (given["is_test"] and not given["trainable_statistics"])
