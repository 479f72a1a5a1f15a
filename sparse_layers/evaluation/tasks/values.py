"""Tasks whose answers are numbers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ..._utils.arrays import Array
from ..metrics import counted
from .base import Task


@dataclass(frozen=True)
class Embedding(Task):
    """Loses one minus the cosine of each sample, or of each token in a sequence of them."""

    name: ClassVar[str] = "embedding"
    unit: ClassVar[str] = "cosine"
    is_counted: ClassVar[bool] = False

    def answer(self, sample: Array) -> Array:
        return sample if sample.ndim == 2 else np.reshape(sample, (1, -1))

    def lost(self, new: Array, old: Array) -> tuple[Any, Any]:
        if new.shape != old.shape:
            return len(old), len(old)
        counts = counted(old)
        new, old = (np.where(counts, side, 0).astype(np.float64) for side in (new, old))
        with np.errstate(invalid="ignore"):
            norms = np.linalg.norm(new, axis=1) * np.linalg.norm(old, axis=1)
            cosines = np.where(norms == 0, (new == old).all(axis=1), (new * old).sum(1) / norms)
        return np.nan_to_num(1 - cosines, nan=1).clip(min=0).sum(), len(old)


@dataclass(frozen=True)
class Regression(Task):
    """Loses each channel's squared error as a share of its variance, which is 1 - R squared."""

    name: ClassVar[str] = "regression"
    unit: ClassVar[str] = "each channel's variance"
    is_counted: ClassVar[bool] = False

    variances: Array = field(default_factory=lambda: np.ones(1), compare=False)

    def answer(self, sample: Array) -> Array:
        return sample.reshape(-1, sample.shape[-1])

    def lost(self, new: Array, old: Array) -> tuple[Any, Any]:
        units = np.full(old.shape[1], len(old))
        if new.shape != old.shape:
            return units, units
        with np.errstate(invalid="ignore"):
            errors = np.where(counted(old), new.astype(np.float64) - old, 0)
        errors = np.nan_to_num(errors**2 / self.variances, nan=1, posinf=1)
        return errors.sum(axis=0), units
