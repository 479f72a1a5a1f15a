"""A masked weight whose gradient is not masked."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

_CALL = nn.Layer.__call__.__code__


class StraightThrough(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, weight: Tensor, masked: Callable[[], Tensor]) -> Tensor:
        return masked()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def traced(weight: Any, mask: Any) -> Any:
    """The same in plain operators, since Paddle cannot trace a PyLayer in a hook."""
    return weight - (weight - weight * mask).detach()


def is_in_forward() -> bool:
    """Whether a layer is running, and not code that wants the Parameter itself.

    A pair of hooks could tell that too, but would miss `layer.forward(x)` and a parent that reads
    `child.weight`, and an exception between them would leave the answer wrong.
    """
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not _CALL and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame is not None
