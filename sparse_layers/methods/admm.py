"""Layer-wise ADMM, after Boža (arXiv 2401.02938) and ALPS (Meng et al., arXiv 2406.07831).

A dense iterate fits the outputs, a sparse one is its projection on the pattern, and a growing
penalty pulls the two together. Unlike in SparseGPT, any weight can compensate for any other.

Given the Fisher matrix of the layer's outputs, it minimises the error in the model's outputs
instead, in the K-FAC approximation: the curvature is that matrix times the inputs' second moment.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from ..patterns import Pattern
from .problem import Fisher, Problem, Solution, damped, eigen, inverse_of, masked

# With smaller penalties the mask changes at random, and with larger ones it stops changing.
_PENALTIES = [0.1 * 1.5**stage for stage in range(5)]
_STEPS = 10  # for each penalty; a new penalty costs a matrix inverse
_KFAC_PENALTIES = np.geomspace(0.1, 0.6, 20).tolist()  # one step each, since a new one is free
_REFINING_STEPS = 5
_SWEEP_PENALTY, _SWEEP_STEPS, _SWEEP_REFINING_STEPS = 0.25, 4, 2


def admm(problem: Problem) -> Solution:
    """Return the mask and the refitted weight that ADMM finds for one layer."""
    state = _iterates_for(problem)
    penalties, steps = (_KFAC_PENALTIES, 1) if problem.fisher else (_PENALTIES, _STEPS)
    for penalty in penalties:
        state.set_penalty(penalty)
        state.advance(problem, steps)
    return state.solution(problem, _REFINING_STEPS)


def admm_sweep(problem: Problem, patterns: Sequence[Pattern]) -> Iterator[Solution]:
    """Yield a rough solution for each of these ever sparser patterns, from one matrix inverse."""
    state = _iterates_for(problem)
    state.set_penalty(_SWEEP_PENALTY)
    for pattern in patterns:
        state.advance(replace(problem, pattern=pattern), _SWEEP_STEPS)
        yield state.solution(problem, _SWEEP_REFINING_STEPS)


def _iterates_for(problem: Problem) -> _Iterates:
    return _KroneckerIterates(problem, problem.fisher) if problem.fisher else _Iterates(problem)


class _Iterates:
    """The state of ADMM, for inputs that are scaled to the same energy.

    With that scaling, a weight's magnitude shows its importance.
    """

    def __init__(self, problem: Problem) -> None:
        self.scale, self.hessian = problem.scaled_hessian()
        self.sparse = problem.weight * self.scale
        self.target = self.sparse @ self.hessian
        if problem.drift_moment is not None:
            self.target += problem.drift_moment / self.scale
        self.multiplier, self.penalty = paddle.zeros_like(self.sparse), 1.0

    def set_penalty(self, penalty: float) -> None:
        self._prepare(penalty)
        self.multiplier *= self.penalty / penalty
        self.penalty = penalty

    def advance(self, problem: Problem, steps: int) -> None:
        for _ in range(steps):
            proposal = self._fitted_near(self.sparse - self.multiplier).add_(self.multiplier)
            allowed = problem.on_support(proposal)
            self.mask = problem.mask(allowed.square())
            self.sparse = masked(allowed, self.mask)
            self.multiplier = proposal.subtract_(self.sparse)

    def solution(self, problem: Problem, steps: int) -> Solution:
        """Return the sparse iterate, with its kept values refined by conjugate gradient steps."""
        weight, kept = self.sparse, problem.on_support(self.mask.astype(self.sparse.dtype))
        residual = direction = (self.target - self._curvature_times(weight)) * kept
        squared_norm = self._dot(residual, residual)
        for _ in range(steps):
            change = self._curvature_times(direction) * kept
            step = squared_norm / self._dot(direction, change)
            weight, residual = weight + step * direction, residual - step * change
            squared_norm, previous_norm = self._dot(residual, residual), squared_norm
            direction = residual + squared_norm / previous_norm * direction
        return Solution(self.mask, weight / self.scale)

    def _prepare(self, penalty: float) -> None:
        inverse = inverse_of(damped(self.hessian, penalty))
        self.constant_term, self.inverse = self.target @ inverse, penalty * inverse

    def _fitted_near(self, anchor: Tensor) -> Tensor:
        """Return the dense weight with the least error plus penalty on its distance to `anchor`."""
        return (anchor @ self.inverse).add_(self.constant_term)

    def _curvature_times(self, weight: Tensor) -> Tensor:
        return weight @ self.hessian

    def _dot(self, one: Tensor, other: Tensor) -> Tensor:
        """Return a product for each part of the weight that can be solved alone: here, each row."""
        return (one * other).sum(axis=2, keepdim=True).clip(min=1e-30)


class _KroneckerIterates(_Iterates):
    """The same with outputs that are scaled to the same importance, and coupled by the Fisher.

    The curvature is diagonal in the eigenvectors of its two factors.
    """

    def __init__(self, problem: Problem, fisher: Fisher) -> None:
        super().__init__(problem)
        self.fisher, (values, self.vectors) = fisher, eigen(self.hessian)
        output_values, self.output_vectors = fisher.spectrum
        self.values = output_values * values.transpose([0, 2, 1])
        self.scale, self.sparse = self.scale * fisher.scale, self.sparse * fisher.scale
        self.target = fisher.matrix @ (self.target * fisher.scale)
        self.rotated_target = self._rotated(self.target)

    def _prepare(self, penalty: float) -> None:
        self.divisors = self.values + penalty

    def _fitted_near(self, anchor: Tensor) -> Tensor:
        rotated = (self.penalty * self._rotated(anchor)).add_(self.rotated_target) / self.divisors
        return paddle.matmul(self.output_vectors @ rotated, self.vectors, transpose_y=True)

    def _rotated(self, weight: Tensor) -> Tensor:
        return paddle.matmul(self.output_vectors, weight, transpose_x=True) @ self.vectors

    def _curvature_times(self, weight: Tensor) -> Tensor:
        return self.fisher.matrix @ weight @ self.hessian

    def _dot(self, one: Tensor, other: Tensor) -> Tensor:
        return (one * other).sum(axis=[1, 2], keepdim=True).clip(min=1e-30)
