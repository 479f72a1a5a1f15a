"""The moments of one layer's inputs, and the problem and errors computed from them."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..methods.problem import Problem
from ..methods.symmetric import Strips
from ..patterns import Pattern


class Moments:
    """Running sums of a layer's input samples `x` and of the drift, for one weight `W`.

    The drift is the dense model's output minus `W x`. The mean of the first samples is subtracted
    from every sample, so that centring later loses no precision.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        groups, outputs, columns = weight.shape
        self.count = 0
        self._origin = self._x = paddle.zeros([groups, 1, columns], weight.dtype)
        self._products = Strips(groups, columns, weight.dtype)
        self._drift = paddle.zeros([groups, 1, outputs], weight.dtype)
        self._drift_x, self._drift_squares = (
            paddle.zeros_like(weight),
            paddle.zeros([], weight.dtype),
        )
        self.paired = True  # whether every sample came with the dense model's matching sample
        self._gap, self._gap_squares = paddle.zeros_like(self._x), paddle.zeros([], weight.dtype)

    def add(self, x: Tensor, dense: Tensor | None, owed: Tensor | None = None) -> None:
        """Add samples `x` to the sums, with the dense model's matching samples if there are any.

        `owed` is further drift, such as that of a residual stream.
        """
        x = x.astype(self.weight.dtype)
        if not self.count:
            self._origin = x.mean(axis=1, keepdim=True)
        shifted = x - self._origin
        self.count += x.shape[1]
        self._x = self._x + shifted.sum(axis=1, keepdim=True)
        self._products.add(shifted)
        self.paired = self.paired and dense is not None
        if self.paired and dense is not None:
            gap = dense.astype(x.dtype) - x
            self._gap = self._gap + gap.sum(axis=1, keepdim=True)
            self._gap_squares += paddle.dot(gap.reshape([-1]), gap.reshape([-1]))
            drift = paddle.matmul(gap, self.weight, transpose_y=True)
            drift = drift if owed is None else drift + owed.astype(drift.dtype)
            self._drift = self._drift + drift.sum(axis=1, keepdim=True)
            self._drift_x.add_(paddle.matmul(drift, shifted, transpose_x=True))
            self._drift_squares += drift.square().sum()

    def finish(self) -> None:
        """Turn the sums into means and covariances."""
        offset = self._x / self.count
        self._xx = self._products.take() / self.count - _outer(offset, offset)
        # If a model selects or sorts rows, the pruned and dense samples may be unrelated. Their
        # difference then has twice the variance of the input; for matching rows it has far less.
        gap = self._gap_squares / self.count - (self._gap / self.count).square().sum()
        variance = paddle.diagonal(self._xx, axis1=1, axis2=2).sum()
        self.is_mismatched = self.paired and bool(gap > variance > 0)
        self.paired = self.paired and not self.is_mismatched
        drift_scale = self.paired / self.count
        self.mean, self._drift = self._origin + offset, self._drift * drift_scale
        self._drift_squares *= drift_scale
        self._drift_x = self._drift_x * drift_scale - _outer(self._drift, offset)

    def are_finite(self) -> bool:
        return math.isfinite(float(self._xx.sum() + self._drift_squares))

    def energies(self, centred: bool) -> Tensor:
        """Return each input's mean square, or with `centred` its variance."""
        variances = paddle.diagonal(self._xx, axis1=1, axis2=2).unsqueeze(1)
        return (variances if centred else variances + self.mean.square()).clip(min=0)

    def problem(self, pattern: Pattern, taps: int, centred: bool) -> Problem:
        """Return the `Problem` for a solver. With `centred`, the moments exclude the means."""
        second, drift = self._xx, self._drift_x
        if not centred:
            second, drift = (
                second + _outer(self.mean, self.mean),
                drift + _outer(self._drift, self.mean),
            )
        return Problem(
            self.weight, pattern, taps, self.count, second, drift if self.paired else None
        )

    def shortfall(self, pruned: Tensor) -> Tensor:
        """Return the mean of the dense outputs minus those of `pruned`, which a bias can cancel."""
        return self._drift + paddle.matmul(self.mean, self.weight - pruned, transpose_y=True)

    def error(self, pruned: Tensor, with_bias: bool) -> float:
        """Return the norm of the output error of `pruned` over the norm of the dense outputs.

        The original bias is left out. With `with_bias`, a refitted bias removes the mean error.
        """
        dense_square = self._mean_squared_error(paddle.zeros_like(pruned), False)
        return (
            math.sqrt(self._mean_squared_error(pruned, with_bias) / dense_square)
            if dense_square
            else 0.0
        )

    def _mean_squared_error(self, pruned: Tensor, centred: bool) -> float:
        """Return the mean squared output error of `pruned`, without its mean if `centred`."""
        weight_change = self.weight - pruned
        total = (weight_change * (weight_change @ self._xx + 2 * self._drift_x)).sum()
        total += self._drift_squares - self._drift.square().sum()
        return max(0.0, float(total if centred else total + self.shortfall(pruned).square().sum()))


def _outer(one: Tensor, other: Tensor) -> Tensor:
    """Return the outer product of two row vectors, for each group."""
    return paddle.matmul(one, other, transpose_x=True)
