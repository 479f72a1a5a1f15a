"""Methods give each weight its scores."""

from __future__ import annotations

from typing import Any, Callable, Union

import numpy as np
import paddle
from paddle import Tensor

from .. import _paddle
from ..distributed import Replicas
from ..tensors import is_finite, magnitude, widened

ScoreFunction = Callable[[Tensor], Any]
MethodLike = Union[str, ScoreFunction, None]
# Takes a Parameter and the values to score in its place; returns finite scores of that shape.
Method = Callable[[Tensor, Tensor], Tensor]


class BadScores(ValueError):
    """A user's function returned something unusable. The caller knows for which layer."""


def as_method(method: object) -> Method:
    if method is None or (isinstance(method, str) and method == "magnitude"):
        return lambda parameter, values: magnitude(values)
    if callable(method):
        replicas = Replicas()
        return lambda parameter, values: replicas.agreed(
            parameter, _checked(_call(method, parameter, values), values)
        )
    error = ValueError if isinstance(method, str) else TypeError
    raise error(f'method must be "magnitude" or a function from a weight to scores, got {method!r}')


def _call(function: ScoreFunction, parameter: Tensor, values: Tensor) -> object:
    """Show `function` the real Parameter, for its name and gradient, and undo any write to it."""
    stored = parameter.detach().clone()
    try:
        if values is not parameter:
            paddle.assign(values, _paddle.alias(parameter))
        scores = function(parameter)
        return scores.detach().clone() if isinstance(scores, Tensor) else scores
    finally:
        paddle.assign(stored, _paddle.alias(parameter))


def _checked(scores: object, weight: Tensor) -> Tensor:
    if isinstance(scores, np.ndarray):
        # Paddle lacks most unsigned types, and reads uint16 as bfloat16.
        scores = scores if scores.dtype == np.float32 else scores.astype(np.float64)
    elif not isinstance(scores, Tensor):
        raise BadScores(f"method must return a tensor or an array, got {type(scores).__name__}")
    result = widened(_paddle.copy_beside(scores, weight))
    if list(result.shape) != list(weight.shape):
        raise BadScores(
            f"method returned scores of shape {list(result.shape)}, not {list(weight.shape)}"
        )
    if not is_finite(result):
        raise BadScores("method returned scores that hold NaN or infinity")
    return result
