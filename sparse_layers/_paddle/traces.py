"""Tracing a call of a model into a static program, in either IR."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import paddle
from paddle import nn

from .operators import Value, framework, is_value, key_of, value_of
from .tracing import cleaning_up_failed_trace


class _Caller(nn.Layer):
    """A layer that only calls a model, since Paddle does not trace the outermost layer's hooks."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.model(*args, **kwargs)


def traced_program(
    model: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, list[Value], dict[Hashable, Any]]:
    """Return the program of a call, its outputs, and the model's tensors by their values' keys."""
    caller = _Caller(model)
    caller.training = model.training
    with cleaning_up_failed_trace():
        traced = paddle.jit.to_static(caller, full_graph=True).forward.get_concrete_program(
            args, kwargs
        )[0]
    program = traced.main_program
    results = [value_of(v) for v in paddle.utils.flatten(traced.outputs) if is_value(v)]
    if isinstance(program, framework.Program):
        return program, results, {tensor.name: tensor for tensor in traced.parameters}
    return program, results, {key_of(value): tensor for tensor, value in zip(*traced.parameters)}
