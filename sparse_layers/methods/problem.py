"""What a calibrated method solves for one layer, and the algebra that the methods share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..patterns import Pattern
from .symmetric import Strips

_MAX_DIRECT_SIZE = 128  # larger matrices are split in half before Paddle factorises them
# Damping pulls towards the dense weights. It grows when there are few samples for each column.
_LEAST_DAMPING, _DAMPING_PER_COLUMN = 0.01, 0.1
# Inputs that are nearly dead count as having this share of the mean energy.
_ENERGY_FLOOR = 1e-3


@dataclass(frozen=True)
class Fisher:
    """How much an error in a layer's outputs changes the model's outputs, up to a constant.

    An error `e` costs `f @ matrix @ f`, for `f = scale * e`. Every tensor starts with the groups.

    Attributes:
        scale: Each output's importance, as a column.
        matrix: The damped correlation of the outputs' gradients.
    """

    scale: Tensor
    matrix: Tensor

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The matrix's eigenvalues, as a column, and its eigenvectors."""
        return eigen(self.matrix)


@dataclass(frozen=True)
class Problem:
    """One layer's task: find a sparse `V` with `V x` close to `W x + drift` on its inputs `x`.

    The drift is the dense model's output minus `W x`, caused by pruning earlier layers. Weights are
    `[groups, outputs, columns]`. A convolution's columns run over the input channels at each kernel
    position in turn. Moments are means over the samples.
    """

    weight: Tensor
    pattern: Pattern
    taps: int  # kernel positions
    samples: int
    second_moment: Tensor  # of x, `[groups, columns, columns]`; centred if a bias will be refitted
    drift_moment: Tensor | None  # of drift and x, in the weight's shape; centred if the above is
    fisher: Fisher | None = None  # without it, an error in any output counts the same
    support: Tensor | None = None  # false where the weight was pruned before, and must stay zero

    def mask(self, scores: Tensor) -> Tensor:
        """Return the pattern's mask for these scores, with N:M groups along the input channels."""
        return to_columns(self.pattern.mask(to_stack(scores, self.taps)), self.taps)

    def on_support(self, values: Tensor) -> Tensor:
        """Return `values` with zeros where the weight must stay zero."""
        return values if self.support is None else masked(values, self.support)

    def error(self, pruned: Tensor) -> float:
        """Return the size of the change in the outputs over their own size, without the drift."""
        return float((self._cost(self.weight - pruned) / (self._own_cost or 1)) ** 0.5)

    @cached_property
    def _own_cost(self) -> float:
        return self._cost(self.weight)

    def _cost(self, change: Tensor) -> float:
        change = change * self.fisher.scale if self.fisher else change
        weighed = self.fisher.matrix @ change if self.fisher else change
        return max(0.0, float((weighed * (change @ self.second_moment)).sum()))

    def scaled_hessian(self) -> tuple[Tensor, Tensor]:
        """Return the size of each input, and the damped second moment of the inputs over that."""
        energies = self.energies()
        floor = _ENERGY_FLOOR * energies.mean(axis=2, keepdim=True)
        scale = (energies + floor).clip(min=1e-30).sqrt()
        damping = max(_LEAST_DAMPING, _DAMPING_PER_COLUMN * scale.shape[2] / self.samples)
        return scale, damped(self.second_moment / scale / scale.transpose([0, 2, 1]), damping)

    def energies(self) -> Tensor:
        """Return the mean square of each input, as `[groups, 1, columns]`."""
        return paddle.diagonal(self.second_moment, axis1=1, axis2=2).unsqueeze(1).clip(min=0)


class Solution(NamedTuple):
    """A solver's mask and pruned weight, both `[groups, outputs, columns]`."""

    mask: Tensor
    weight: Tensor


@dataclass(frozen=True)
class Solver:
    """A pruning method that uses calibration data."""

    solve: Callable[[Problem], Solution]
    # Whether the solver also compensates for the drift caused by pruning earlier layers.
    follows_dense_model: bool = False
    needs_fisher: bool = False


def to_columns(stack: Tensor, taps: int) -> Tensor:
    """Convert a `Layout`'s `[groups * taps, outputs, inputs]` to `[groups, outputs, columns]`."""
    if taps == 1:
        return stack
    _, outputs, inputs = stack.shape
    by_output = stack.reshape([-1, taps, outputs, inputs]).transpose([0, 2, 1, 3])
    return by_output.reshape([-1, outputs, taps * inputs])


def to_stack(matrices: Tensor, taps: int) -> Tensor:
    """Convert `[groups, outputs, columns]` to a `Layout`'s `[groups * taps, outputs, inputs]`."""
    if taps == 1:
        return matrices
    groups, outputs, _ = matrices.shape
    by_tap = matrices.reshape([groups, outputs, taps, -1]).transpose([0, 2, 1, 3])
    return by_tap.reshape([groups * taps, outputs, -1])


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Return `values` with zeros where `mask` is false."""
    return values * mask.astype(values.dtype)


def damped(matrices: Tensor, amount: Tensor | float) -> Tensor:
    """Return the matrices with `amount` added to their diagonals."""
    return matrices + amount * paddle.eye(matrices.shape[1], dtype=matrices.dtype)


def eigen(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, as a column, and eigenvectors of positive semidefinite matrices."""
    # On a CPU, Paddle's own `eigh` takes 25 times as long.
    values, vectors = np.linalg.eigh(matrices.numpy())
    return paddle.to_tensor(values.clip(min=0)[..., None]), paddle.to_tensor(vectors)


def inverse_of(matrices: Tensor) -> Tensor:
    """Return the inverse of each positive definite matrix."""
    product = Strips(matrices.shape[0], matrices.shape[1], matrices.dtype)
    product.add(inverse_factor(matrices), is_lower_triangular=True)
    return product.take()


def inverse_factor(matrices: Tensor) -> Tensor:
    """Return the inverse of the lower Cholesky factor of each positive definite matrix.

    Large matrices are split in half recursively, so most of the work is matrix products. On a CPU,
    Paddle's factorisations of large matrices are many times slower than its products.
    """
    size = matrices.shape[1]
    if size <= _MAX_DIRECT_SIZE:
        return paddle.tril(paddle.linalg.inv(paddle.linalg.cholesky(matrices)))
    half = size // 2
    first = inverse_factor(matrices[:, :half, :half])
    below = paddle.matmul(matrices[:, half:, :half], first, transpose_y=True)
    second = inverse_factor(
        matrices[:, half:, half:] - paddle.matmul(below, below, transpose_y=True)
    )
    zeros = paddle.zeros([len(matrices), half, size - half], matrices.dtype)
    rows = [first, zeros], [-(second @ (below @ first)), second]
    return paddle.concat([paddle.concat(row, axis=2) for row in rows], axis=1)
