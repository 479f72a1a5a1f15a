"""Pruning methods: they score a weight, or solve for its mask and values from layer inputs."""

from __future__ import annotations

from typing import Any, Callable, Union

import numpy as np
import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.arguments import as_keyword
from .._utils.tensors import is_finite, magnitude, widened
from .._utils.warnings import warn
from ..masks.distributed import Replicas
from .admm import admm
from .problem import Solver
from .sparsegpt import sparsegpt
from .wanda import wanda

ScoreFunction = Callable[[Tensor], Any]
MethodLike = Union[str, ScoreFunction, None]
# Takes a Parameter and the values to score for it; returns finite scores of the same shape.
Method = Callable[[Tensor, Tensor], Tensor]

SOLVERS = {
    "wanda": Solver(wanda),
    "sparsegpt": Solver(sparsegpt),
    "admm": Solver(admm, follows_dense_model=True),
    "kfac": Solver(admm, follows_dense_model=True, needs_fisher=True),
}


class BadScores(ValueError):
    """A user's score function returned unusable scores. The caller adds the layer's name."""


def solver_for(method: object, has_data: bool) -> Solver | None:
    """Return the solver of a calibrated method, or None if `method` does not use data.

    With data, the default is ADMM. Raise if needed data is missing, and warn if data is unused.
    """
    name = "admm" if method is None and has_data else as_keyword(method)
    solver = SOLVERS.get(name) if isinstance(name, str) else None
    if solver and not has_data:
        raise ValueError(f'method="{name}" needs data=, a few batches of the model\'s inputs')
    if has_data and not solver:
        as_method(method)
        warn("this method does not use data; leave method out to use it")
    return solver


def as_method(method: object) -> Method:
    """Return the scoring function for `method`: magnitude, or a user's function with checks."""
    if method is None or (isinstance(method, str) and as_keyword(method) == "magnitude"):
        return lambda parameter, values: magnitude(values)
    if callable(method):
        replicas = Replicas()
        return lambda parameter, values: replicas.agreed(
            parameter, _checked_scores(_call_score_function(method, parameter, values), values)
        )
    error = ValueError if isinstance(method, str) else TypeError
    names = ", ".join(f'"{name}"' for name in ("magnitude", *SOLVERS))
    raise error(f"method must be {names} or a function from a weight to scores, got {method!r}")


def _call_score_function(function: ScoreFunction, parameter: Tensor, values: Tensor) -> object:
    """Call a user's score function on `parameter`, temporarily set to `values`.

    The function gets the real Parameter, so it can read the name and gradient. The stored values
    are restored afterwards, which also undoes any write by the function.
    """
    stored = _paddle.alias(parameter).clone()
    try:
        if values is not parameter:
            paddle.assign(values, _paddle.alias(parameter))
        scores = function(parameter)
        return scores.detach().clone() if isinstance(scores, Tensor) else scores
    finally:
        paddle.assign(stored, _paddle.alias(parameter))


def _checked_scores(scores: object, weight: Tensor) -> Tensor:
    """Return a user's scores as a float tensor on the weight's device, or raise `BadScores`."""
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
