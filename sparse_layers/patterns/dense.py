"""The pattern that a gradual schedule starts from."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
from paddle import Tensor

from .base import Pattern


@dataclass(frozen=True)
class Dense(Pattern):
    """The pattern that keeps every weight."""

    def __str__(self) -> str:
        return "dense"

    @property
    def follows_axes(self) -> bool:
        return False

    def mask(self, scores: Tensor) -> Tensor:
        return paddle.ones(scores.shape, "bool")

    def fits(self, support: Tensor) -> bool:
        return True
