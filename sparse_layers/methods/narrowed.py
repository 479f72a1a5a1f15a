"""Pruning a weight that also loses whole channels, so that its blocks line up once it is shrunk."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import paddle
from paddle import Tensor

from .._utils.arrays import Array
from ..patterns import Pattern
from .admm import admm
from .problem import Fisher, Problem, Solution
from .surgeon import refit


@dataclass(frozen=True, eq=False)
class Narrowed(Pattern):
    """The inputs and outputs of an ungrouped layer that stay, and a pattern among those alone.

    The other outputs are not pruned here: no later layer will read them. It serves on the CPU only.
    """

    inputs: Array
    outputs: Array
    inner: Pattern | None

    def mask(self, scores: Tensor) -> Tensor:
        mask = np.broadcast_to(self.inputs, scores.shape).copy()
        if self.inner:
            places = self._places(scores)
            mask[places] = self.inner.mask(paddle.to_tensor(scores.numpy()[places])).numpy()
        return paddle.to_tensor(mask)

    def fits(self, support: Tensor) -> bool:
        flags = support.numpy()
        is_inside = not self.inner or self.inner.fits(paddle.to_tensor(flags[self._places(flags)]))
        return is_inside and not flags[..., ~self.inputs].any()

    def _places(self, stack: Tensor | Array) -> tuple[Array, ...]:
        return np.ix_(np.ones(stack.shape[0], bool), self.outputs, self.inputs)


def refit_and_prune(problem: Problem) -> Solution:
    """Solve by ADMM. A `Narrowed` weight is refitted, and then solved in its smaller shape."""
    if not isinstance(pattern := problem.pattern, Narrowed):
        return admm(problem)
    whole = refit(replace(problem, pattern=replace(pattern, inner=None)))
    if not pattern.inner:
        return whole
    columns, rows, fisher = np.tile(pattern.inputs, problem.taps), pattern.outputs, problem.fisher

    def part(matrices: Tensor, rows: Array, columns: Array) -> Tensor:
        return paddle.to_tensor(matrices.numpy()[0][np.ix_(rows, columns)][None])

    if fisher:
        fisher = Fisher(part(fisher.scale, rows, np.ones(1, bool)), part(fisher.matrix, rows, rows))
    # Around the refitted weight, the error is the same quadratic with no drift.
    smaller = replace(
        problem,
        weight=part(whole.weight, rows, columns),
        pattern=pattern.inner,
        second_moment=part(problem.second_moment, columns, columns),
        drift_moment=None,
        fisher=fisher,
    )
    arrays = [each.numpy() for each in whole]
    for array, solved in zip(arrays, admm(smaller)):
        array[0][np.ix_(rows, columns)] = solved.numpy()[0]
    return Solution(*map(paddle.to_tensor, arrays))
