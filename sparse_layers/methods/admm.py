"""Layer-wise ADMM, after Boža (arXiv 2401.02938) and ALPS (Meng et al., arXiv 2406.07831).

A dense iterate fits the outputs, a sparse one is its projection on the pattern, and a growing
penalty pulls the two together. Unlike in SparseGPT, any weight can compensate for any other.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from .problem import Problem, Solution, damped, inverse_factor, masked

# With smaller penalties the mask changes at random, and with larger ones it stops changing.
_PENALTIES = [0.1 * 1.5**stage for stage in range(5)]
_STEPS = 10  # for each penalty; a new penalty costs a matrix inverse
_REFINING_STEPS = 5
# Damping pulls towards the dense weights. It grows when there are few samples for each column.
_LEAST_DAMPING, _DAMPING_PER_COLUMN = 0.01, 0.1
# Inputs that are nearly dead count as having this share of the mean energy.
_ENERGY_FLOOR = 1e-3


def admm(problem: Problem) -> Solution:
    """Return the mask and the refitted weight that ADMM finds for one layer."""
    energies = problem.energies()
    # Once all inputs are scaled to the same energy, a weight's magnitude shows its importance.
    scale = (energies + _ENERGY_FLOOR * energies.mean(axis=2, keepdim=True)).clip(min=1e-30).sqrt()
    damping = max(_LEAST_DAMPING, _DAMPING_PER_COLUMN * scale.shape[2] / problem.samples)
    hessian = damped(problem.second_moment / scale / scale.transpose([0, 2, 1]), damping)
    dense = problem.weight * scale
    target = dense @ hessian
    if problem.drift_moment is not None:
        target += problem.drift_moment / scale

    sparse, multiplier = dense, paddle.zeros_like(dense)
    for penalty, next_penalty in zip(_PENALTIES, [*_PENALTIES[1:], 1.0]):
        factor = inverse_factor(damped(hessian, penalty))
        inverse = paddle.matmul(factor, factor, transpose_x=True)
        constant_term, inverse = target @ inverse, penalty * inverse
        for _ in range(_STEPS):
            proposal = ((sparse - multiplier) @ inverse).add_(constant_term).add_(multiplier)
            mask = problem.mask(proposal.square())
            sparse = masked(proposal, mask)
            multiplier = proposal.subtract_(sparse)
        multiplier *= penalty / next_penalty
    return Solution(mask, _refine_kept_weights(sparse, mask, hessian, target) / scale)


def _refine_kept_weights(weight: Tensor, mask: Tensor, hessian: Tensor, target: Tensor) -> Tensor:
    """Return `weight` with its kept values refined by a few conjugate gradient steps.

    Each output row is solved separately, for `weight @ hessian = target` on the kept entries.
    """

    def dot(one: Tensor, other: Tensor) -> Tensor:
        return (one * other).sum(axis=2, keepdim=True).clip(min=1e-30)

    kept = mask.astype(weight.dtype)
    residual = direction = (target - weight @ hessian) * kept
    squared_norm = dot(residual, residual)
    for _ in range(_REFINING_STEPS):
        change = (direction @ hessian) * kept
        step = squared_norm / dot(direction, change)
        weight, residual = weight + step * direction, residual - step * change
        squared_norm, previous_norm = dot(residual, residual), squared_norm
        direction = residual + squared_norm / previous_norm * direction
    return weight
