"""Removing whole inputs of a layer by the Optimal Brain Surgeon, as in ZipLM (arXiv 2302.04089).

Removing the columns `S` of a weight `W`, and solving for the others again, adds the error
`trace(W[:, S] @ inverse(inverse(H)[S, S]) @ W[:, S].T)`, for the inputs' second moment `H`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
import paddle
from paddle import Tensor

from .._utils.arrays import Array
from ..patterns.channels import Ranking
from .problem import Problem, Solution, inverse_factor, inverse_of

_ROUNDS = 64  # each removes a few units at once; one at a time is no better, and far slower


@dataclass
class Surgeon:
    """Some columns of a layer's weight with their block of the inverse Hessian, unit by unit.

    The weight is scaled so that an error of 1 is the size of the layer's outputs.
    """

    weight: Tensor  # [columns, outputs]
    inverse: Tensor
    width: int = 1  # columns in each unit

    @classmethod
    def of(cls, problem: Problem) -> Surgeon:
        """Return the surgeon for all columns of an ungrouped layer."""
        scale, hessian = problem.scaled_hessian()
        weight = problem.weight * scale
        if fisher := problem.fisher:
            values, vectors = fisher.spectrum
            weight = paddle.matmul(vectors, weight * fisher.scale, transpose_x=True) * values.sqrt()
        weight = weight / ((weight @ hessian) * weight).sum().clip(min=1e-30).sqrt()
        return cls(weight[0].T.contiguous(), inverse_of(hessian)[0])

    def part(self, columns: Array) -> Surgeon:
        """Return the surgeon for the units whose columns are given, as `[units, width]`."""
        index = paddle.to_tensor(columns.ravel())
        return Surgeon(self.weight.gather(index), _block(self.inverse, index), columns.shape[1])

    def losses(self) -> Tensor:
        """Return the error of removing each unit alone."""
        units = np.arange(self.weight.shape[0]).reshape(-1, self.width)
        places = paddle.to_tensor((units[:, :, None] * units.size + units[:, None]).ravel())
        blocks = self.inverse.reshape([-1]).gather(places).reshape([-1, self.width, self.width])
        rows = self.weight.reshape([len(units), self.width, -1])
        if self.width == 1:
            return rows.square().sum(axis=[1, 2]) / blocks.reshape([-1])
        return (inverse_factor(blocks) @ rows).square().sum(axis=[1, 2])

    def remove(self, units: Array) -> Tensor:
        """Remove these units, update the other columns, and return the error that each adds."""
        columns = np.arange(self.weight.shape[0]).reshape(-1, self.width)
        gone, left = (
            paddle.to_tensor(c.ravel()) for c in (columns[units], np.delete(columns, units, 0))
        )
        factor = inverse_factor(_block(self.inverse, gone).unsqueeze(0))[0]
        errors = factor @ self.weight.gather(gone)
        if left.shape[0]:
            effects = factor @ self.inverse.gather(gone).gather(left, axis=1)
            self.weight = self.weight.gather(left) - paddle.matmul(
                effects, errors, transpose_x=True
            )
            self.inverse = _block(self.inverse, left) - paddle.matmul(
                effects, effects, transpose_x=True
            )
        return errors.reshape([len(units), -1]).square().sum(axis=1)


def removal_order(readers: Sequence[Surgeon]) -> Ranking:
    """Remove a group's units greedily from all the layers that read it, the cheapest first."""
    left = np.arange(readers[0].weight.shape[0] // readers[0].width)
    at_once, order, losses = ceil(len(left) / _ROUNDS), [], []
    while len(left):
        cheapest = np.argsort(sum(each.losses().numpy() for each in readers), kind="stable")[
            :at_once
        ]
        losses.append(sum(each.remove(cheapest).numpy() for each in readers))
        order.append(left[cheapest])
        left = np.delete(left, cheapest)
    return Ranking(np.concatenate(order), np.concatenate(losses).astype(np.float64))


def refit(problem: Problem) -> Solution:
    """Return the least-squares weight on the inputs that the problem's pattern keeps."""
    mask = problem.mask(paddle.ones_like(problem.weight))
    kept = mask[0, 0].nonzero().reshape([-1])
    scale, hessian = problem.scaled_hessian()
    target = (problem.weight * scale) @ hessian.gather(kept, axis=2)
    if problem.drift_moment is not None:
        target += (problem.drift_moment / scale).gather(kept, axis=2)
    solved = target @ inverse_of(_block(hessian[0], kept).unsqueeze(0))
    weight = paddle.scatter(paddle.zeros_like(problem.weight[0].T), kept, solved[0].T)
    return Solution(mask, weight.T.unsqueeze(0) / scale)


def _block(matrix: Tensor, index: Tensor) -> Tensor:
    """Return these rows and columns of a symmetric matrix."""
    return matrix.gather(index).gather(index, axis=1)
