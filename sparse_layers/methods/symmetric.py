"""Symmetric products, at about half the work: only strips up to the diagonal are computed."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

_HEIGHT = 384  # the least for a strip; lower ones save no more time


class Strips:
    """A running sum of `x.T @ x`, for `x` as `[groups, rows, columns]`."""

    def __init__(self, groups: int, columns: int, dtype: object) -> None:
        edges = np.linspace(0, columns, max(1, columns // _HEIGHT) + 1).astype(int).tolist()
        self._spans = list(zip(edges, edges[1:]))
        self._strips = [paddle.zeros([groups, b - a, b], dtype) for a, b in self._spans]

    def add(self, x: Tensor, is_lower_triangular: bool = False) -> None:
        for strip, (start, end) in zip(self._strips, self._spans):
            top = start if is_lower_triangular else 0
            strip.add_(paddle.matmul(x[:, top:, start:end], x[:, top:, :end], transpose_x=True))

    def take(self) -> Tensor:
        """Return the whole matrices. That frees the strips, so nothing more can be added."""
        rows = []
        for start, end in self._spans:
            own = self._strips.pop(0)
            mirrored = [strip[:, :, start:end].transpose([0, 2, 1]) for strip in self._strips]
            rows.append(paddle.concat([own, *mirrored], axis=2))
        return paddle.concat(rows, axis=1)
