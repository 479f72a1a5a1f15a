"""Tracing a model into a flat list of operators, in either IR."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn

from .operators import (
    Operator,
    Value,
    blocks_of,
    framework,
    in_block,
    is_value,
    key_of,
    value_of,
    within,
)
from .tracing import cleaning_up_failed_trace


@dataclass(frozen=True)
class Trace:
    """A traced model: its operators, stored tensors and outputs, and the program that owns them."""

    operators: list[Operator]
    stored: dict[Hashable, str]  # the tensor's name, for each value that is a parameter or a buffer
    results: list[Value]
    program: Any


class _Caller(nn.Layer):
    """A layer that only calls a model, since Paddle does not trace the outermost layer's hooks."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.model(*args, **kwargs)


def trace(model: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    """Trace a call of `model` with `to_static`. Pass a copy, since tracing modifies the model."""
    caller = _Caller(model)
    caller.training = model.training
    with cleaning_up_failed_trace():
        traced = paddle.jit.to_static(caller, full_graph=True).forward.get_concrete_program(
            args, kwargs
        )[0]
    program = traced.main_program
    results = [value_of(v) for v in paddle.utils.flatten(traced.outputs) if is_value(v)]
    stored: dict[Hashable, str]
    if isinstance(program, framework.Program):
        stored = {tensor.name: tensor.name for tensor in traced.parameters}
    else:
        stored = {key_of(value): tensor.name for tensor, value in zip(*traced.parameters)}
    # Keep the program alive: freeing it frees the Paddle objects that the operators refer to.
    return Trace(list(within(program.global_block())), stored, results, program)


def values_needed(traced: Trace) -> set[Hashable]:
    """Return the key of each value that the results depend on. An input's key is its name."""
    needed = {value.key for value in traced.results}
    for operator in reversed(in_block(traced.program.global_block())):
        if not needed.isdisjoint(value.key for value in operator.outputs):
            nested = (inner for block in blocks_of(operator) for inner in within(block))
            needed.update(value.key for op in (operator, *nested) for value in op.operands())
    return needed
