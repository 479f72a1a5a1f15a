"""The straight-through estimator: a masked weight whose gradient is not masked."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import paddle
from paddle import Tensor, nn

_LAYER_CALL_CODE = nn.Layer.__call__.__code__


class StraightThrough(paddle.autograd.PyLayer):
    """Returns `masked()` in forward, and passes the gradient to `weight` unchanged in backward."""

    @staticmethod
    def forward(context: Any, weight: Tensor, masked: Callable[[], Tensor]) -> Tensor:
        return masked()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def traced(weight: Any, mask: Any) -> Any:
    """Return `weight * mask` with a straight-through gradient, for a traced program.

    This uses plain operators, because Paddle cannot trace a PyLayer in a hook.
    """
    return weight - (weight - weight * mask).detach()


def is_in_forward() -> bool:
    """Whether the call stack contains a layer's call or a layer's `forward`.

    Code outside a forward pass wants the Parameter itself, not a masked copy. A pair of hooks would
    miss `layer.forward(x)` and a parent that reads `child.weight`, and an exception between the
    hooks would leave the answer wrong.
    """
    frame: Any = sys._getframe(1)
    while frame and not _runs_layer(frame):
        frame = frame.f_back
    return frame is not None


def calling_layer() -> nn.Layer | None:
    """Return the layer whose method, defined by the user as `generate` is, has led to this call."""
    frame: Any = sys._getframe(1)
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_method = frame.f_code.co_varnames[:1] == ("self",) and package != "paddle"
        if is_method and isinstance(layer := frame.f_locals.get("self"), nn.Layer):
            return layer
        frame = frame.f_back
    return None


def _runs_layer(frame: FrameType) -> bool:
    """Whether `frame` belongs to `Layer.__call__`, or to a `forward` method of a layer."""
    code = frame.f_code
    if code.co_name != "forward" or not code.co_argcount:
        return code is _LAYER_CALL_CODE
    owner = frame.f_locals.get(code.co_varnames[0])
    if not isinstance(owner, nn.Layer):
        return False
    # A helper function that takes a model as its first argument is not the model's method.
    methods = (vars(holder).get("forward") for holder in (owner, *type(owner).__mro__))
    return any(getattr(inspect.unwrap(m), "__code__", None) is code for m in methods if m)
