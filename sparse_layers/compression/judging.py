"""Scoring a candidate of `compress` against the dense model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import isfinite
from typing import Any, Union

import numpy as np
import paddle
from paddle import nn

from .._utils.arguments import as_keyword
from .._utils.arrays import Array
from .._utils.tensors import to_array
from ..calibration.batches import Batch
from ..calibration.outputs import outputs_of
from ..model.examples import counted

Metric = Union[str, Callable[[nn.Layer], Any]]
NAMES = ("cosine", "argmax")


def checked_metric(metric: object) -> Metric:
    if callable(metric) or (isinstance(metric, str) and as_keyword(metric) in NAMES):
        return metric if callable(metric) else str(as_keyword(metric))
    error = ValueError if isinstance(metric, str) else TypeError
    raise error(
        f'metric must be "cosine", "argmax" or a function from a model to a score, got {metric!r}'
    )


class Judge:
    """Scores models by a metric. Higher is better.

    Attributes:
        dense_score: The dense model's score.
        decisions: For `"argmax"`, the number of positions that are compared; otherwise None.
        basis: What the scores are, as text.
    """

    def __init__(self, metric: Metric, dense: nn.Layer, batches: Iterable[Batch]) -> None:
        self._metric, self.decisions = metric, None
        if callable(metric):
            self.dense_score, self.basis = self.score(dense), "the given metric"
            if not isfinite(self.dense_score):
                raise ValueError("metric gives no finite score for the dense model")
            return
        self._expected = [(batch, self._digests(dense, batch)) for batch in batches]
        samples = sum(batch.samples for batch, _ in self._expected)
        what = "cosine" if metric == "cosine" else "agreement"
        self.dense_score, self.basis = (
            1.0,
            f"{what} with the dense model on {samples} held-out samples",
        )
        if metric == "argmax":
            self.decisions = sum(min(d.size for d in digests) for _, digests in self._expected)
            if self.decisions > samples:
                each = self.decisions / samples
                self.basis += f" of {each:.0f} positions each (whole samples agree less often)"

    def score(self, model: nn.Layer) -> float:
        """Return the score of the model's worst output, with minus infinity for NaN."""
        if callable(self._metric):
            with paddle.no_grad():
                given = self._metric(model)
            try:
                found = float(given)
            except (TypeError, ValueError):
                raise TypeError(f"metric must return one number, got {given!r}") from None
        else:
            compare = _cosines if self._metric == "cosine" else _agreements
            scores = [map(compare, self._digests(model, b), old) for b, old in self._expected]
            by_output = [np.concatenate(output) for output in zip(*scores)]
            found = np.min([output.mean() for output in by_output if output.size] or [1])
        return -np.inf if np.isnan(found) else float(found)

    def _digests(self, model: nn.Layer, batch: Batch) -> list[Array]:
        """Return what the metric needs of each output."""
        arrays = [to_array(tensor) for tensor in outputs_of(model, batch)]
        if self._metric == "cosine":
            return [a for a in arrays if a.dtype.kind == "f"] or arrays
        choices = [a for a in arrays if a.dtype.kind != "f" or (a.ndim and a.shape[-1] > 1)]
        if not choices:
            shapes = [list(array.shape) for array in arrays]
            raise ValueError(f'outputs of shape {shapes} have no argmax; use metric="cosine"')
        return [_argmax(array) if array.dtype.kind == "f" else array for array in choices]


def _argmax(scores: Array) -> Array:
    return np.where(np.isnan(scores).any(axis=-1), np.nan, scores.argmax(axis=-1))


def _agreements(new: Array, old: Array) -> Array:
    return np.ravel(new == old) if new.shape == old.shape else np.zeros(max(1, old.size))


def _cosines(new: Array, old: Array) -> Array:
    """Return the cosine of each sample, or of the whole batch if a sample is a single number."""
    if new.shape != old.shape or not old.size:
        return np.array([float(new.shape == old.shape)])
    rows = len(old) if old.ndim and old.size > len(old) else 1
    counts = counted(old) if old.dtype.kind == "f" else True
    new, old = (np.where(counts, a, 0).reshape(rows, -1).astype(np.float64) for a in (new, old))
    norms = np.linalg.norm(new, axis=1) * np.linalg.norm(old, axis=1)
    with np.errstate(invalid="ignore"):
        return np.where(norms == 0, (new == old).all(axis=1), (new * old).sum(axis=1) / norms)
