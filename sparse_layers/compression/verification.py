"""Scoring and timing the candidates of `compress`, and naming the fastest that holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import inf, isfinite, isnan, prod
from pathlib import Path
from typing import Any, Union

import paddle
from paddle import nn

from .._paddle import tensors_of
from .._utils.arguments import as_keyword
from .._utils.progress import Clock
from ..data.batches import Batch
from ..deploy import serving
from ..evaluation.metrics import METRICS, Metric, Reference
from ..evaluation.running import call, check_has_outputs
from ..evaluation.timing import best_times
from ..reporting import Acceleration, report
from .candidates import Candidate

ScoreFunction = Callable[[nn.Layer], Any]
MetricLike = Union[str, ScoreFunction]

_SHORTEST_SERVED = 2e-3  # seconds; a faster model's time in a predictor is mostly overhead


def checked_metric(metric: object) -> Metric | ScoreFunction:
    if callable(metric):
        return metric
    if isinstance(metric, str) and as_keyword(metric) in METRICS:
        return METRICS[str(as_keyword(metric))]
    error = ValueError if isinstance(metric, str) else TypeError
    names = ", ".join(f'"{name}"' for name in METRICS)
    raise error(f"metric must be {names} or a function from a model to a score, got {metric!r}")


class Scorer:
    """Scores models by the user's metric. Higher is better.

    Attributes:
        dense_score: The dense model's score.
        decisions: For a discrete metric, the number of answers that are compared; otherwise None.
        basis: What the scores are, as text.
    """

    def __init__(
        self, metric: Metric | ScoreFunction, dense: nn.Layer, batches: Iterable[Batch]
    ) -> None:
        self.score: Callable[[nn.Layer], float]
        self.decisions: int | None = None
        if not isinstance(metric, Metric):
            self.score, self.basis = partial(_score_by_function, metric), "the given metric"
            self.dense_score = self.score(dense)
            if not isfinite(self.dense_score):
                raise ValueError("metric gives no finite score for the dense model")
            return
        reference = Reference(dense, batches, metric)
        check_has_outputs(reference.digests[0])
        self.score, self.dense_score = lambda model: 1 - (reference.compare(model).loss or 0), 1.0
        samples = sum(batch.samples for batch in reference.batches)
        self.basis = f"{metric.name} with the dense model on {samples} held-out samples"
        if metric.is_discrete:
            self.decisions = sum(min(each.size for each in own) for own in reference.digests)
            if self.decisions > samples:
                each = self.decisions / samples
                self.basis += f" of {each:.0f} positions each (whole samples agree less often)"


def _score_by_function(function: ScoreFunction, model: nn.Layer) -> float:
    """Return the function's score as a number, with minus infinity for NaN."""
    with paddle.no_grad():
        given = function(model)
    try:
        score = float(given)
    except (TypeError, ValueError):
        raise TypeError(f"metric must return one number, got {given!r}") from None
    return -inf if isnan(score) else score


class Verifier:
    """The candidates so far. Each is timed eagerly, and at the end all together in the predictor.

    Attributes:
        timing_note: How the times were taken.
    """

    def __init__(
        self, scorer: Scorer, max_drop: float, example: Any, folder: Path, clock: Clock
    ) -> None:
        self.max_drop, self.example = max_drop, example
        self.candidates: list[Candidate] = []
        self.timing_note = "timed in eager mode"
        self._scorer, self._clock = scorer, clock
        self._exports = serving.Exports(folder, example)

    def verify(self, name: str, model: nn.Layer, sparsity: float) -> Candidate:
        """Score and time a model. The first must be the dense one."""
        score = self._scorer.score(model) if self.candidates else self._scorer.dense_score
        holds, seconds = self.drop_of(score) <= self.max_drop, _eager_seconds(model, self.example)
        size = sum(prod(tensor.shape) * tensor.element_size() for tensor in tensors_of(model))
        self.candidates.append(Candidate(name, sparsity, score, holds, seconds, size))
        if self.candidates[0].seconds >= _SHORTEST_SERVED:
            self._exports.add(model)
        verdict = "holds" if holds else "loses too much"
        self._clock.note(f"{name}, with {sparsity:.0%} zeros, scores {score:.4f} and {verdict}")
        return self.candidates[-1]

    def drop_of(self, score: float) -> float:
        return round(self._scorer.dense_score - score, 12)

    def fastest_of(self, models: Mapping[str, nn.Layer]) -> Candidate:
        """Return the fastest of the candidates that `models` names, and note how to serve it."""
        times, record = self._exports.times(), Acceleration()
        for index, by_setting in enumerate(times):
            seconds = min(by_setting.values())
            self.candidates[index] = replace(self.candidates[index], seconds=seconds)
        best = min((c for c in self.candidates if c.name in models), key=lambda c: c.seconds)
        if times:
            record = serving.advice(times[self.candidates.index(best)], self.candidates[0].seconds)
            self.timing_note = str(record.serving)
        elif self._exports.failure:
            self.timing_note += f"; {self._exports.failure}"
        model = models[best.name]
        replace(record, output_error=report(model).output_error).leave_on(model)
        return best


def _eager_seconds(model: nn.Layer, example: Any) -> float:
    return best_times([partial(call, model, example)])[0]
