"""The straight-through estimator: a masked weight whose gradient is not masked."""

from __future__ import annotations

import sys
from collections.abc import Callable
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
    """Whether the call stack contains a layer call or a function named `forward`.

    Code outside a forward pass wants the Parameter itself, not a masked copy. A pair of hooks would
    miss `layer.forward(x)` and a parent that reads `child.weight`, and an exception between the
    hooks would leave the answer wrong.
    """
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not _LAYER_CALL_CODE and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame is not None
