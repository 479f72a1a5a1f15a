"""Scoring the candidates of `compress`: by the drop in their task, or by the user's function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from math import ceil, inf, isfinite, isnan
from typing import Any, NamedTuple

import paddle
from paddle import nn

from .._utils.progress import Clock
from ..data.batches import Batch, count_samples, dealt, shuffled
from ..data.examples import is_tensor_or_array, tensors_in
from ..evaluation.drops import Answers, Drop, Judge

ScoreFunction = Callable[[nn.Layer], Any]

_TURNS = (2, 1, 2, 0, 0)  # to fit, to steer, and for the verdict
_FOR_STEERING, _FOR_VERDICT = 0.04, 0.08  # of the time, for the dense model's pass
_MOST_BYTES = 2**28  # of the dense model's answers on one part
_ROOM = 4  # times the fewest samples are read whatever it takes, as those allow no loss at all


class Score(NamedTuple):
    """A model's score, and the drop that `max_drop` is held against, with a named metric's own."""

    value: float
    at_most: float
    drop: Drop | None = None


class _Part:
    """Some batches, and the dense model's answers on as many of them as there was room for."""

    def __init__(self, batches: list[Batch]) -> None:
        self.batches, self.answers = batches, list[Answers]()

    def read(
        self, judge: Judge, dense: nn.Layer, fewest: float, clock: Clock, share: float
    ) -> None:
        end, size, samples = clock.elapsed + share * clock.limit, 0, 0
        for batch, answers in zip(self.batches, judge.answers(self.batches, dense)):
            self.answers.append(answers)
            size += sum(array.nbytes for array in tensors_in(answers, is_tensor_or_array))
            samples += batch.samples
            if samples >= fewest and (clock.elapsed > end or size > _MOST_BYTES):
                break
        self.batches = self.batches[: len(self.answers)]


class TaskScorer:
    """Splits the data, and scores a model by its drop on the part that steers, or on the verdict's.

    Attributes:
        to_fit: The batches to calibrate on. The first, which is the default example, is among them.
        to_probe: Other batches, to measure the layers' costs on.

    Raises:
        ValueError: If the metric does not suit the outputs, or the data could not show `max_drop`.
    """

    def __init__(self, metric: str, dense: nn.Layer, batches: list[Batch], max_drop: float) -> None:
        self._judge, self._max_drop = Judge(metric, dense, batches, max_drop), max_drop
        to_fit, steering, verdict = dealt(batches[1:], _TURNS)
        self.to_fit, self._steering, self._verdict = (
            [*to_fit, batches[0]],
            _Part(steering),
            _Part(verdict),
        )
        self.to_probe = steering
        self._needed = self._judge.samples_needed(max_drop)
        if count_samples(verdict) < self._needed:
            total, given = ceil(self._needed / 0.4), count_samples(batches)
            advice = f"at least {total} samples" if total > given else "smaller batches"
            raise ValueError(
                f"data has {given} samples, of which {count_samples(verdict)} can be kept for the "
                f"verdict, and {self._needed} are needed to show a drop within {max_drop:g} even "
                f"if nothing is lost; {self._judge}. Give {advice}, and better {_ROOM * total} "
                "samples, or raise max_drop"
            )

    def __str__(self) -> str:
        return f"{self._judge}, and the drop may be {self._max_drop:.2%}"

    def start(self, dense: nn.Layer, clock: Clock) -> Score:
        """Take the dense model's answers, and return its score."""
        self._steering.read(self._judge, dense, 2 * self._needed, clock, _FOR_STEERING)
        self._verdict.read(self._judge, dense, _ROOM * self._needed, clock, _FOR_VERDICT)
        return Score(1, 0)

    def missed_classes(self) -> tuple[int, int] | None:
        return self._judge.missed_classes(self._steering.answers + self._verdict.answers)

    def steer(self, model: nn.Layer) -> Score:
        """Return the score that the verdict should give, from other samples."""
        return _score_of(self._steering_drop(model, count_samples(self._verdict.batches)))

    def _steering_drop(self, model: nn.Layer, later: int | None = None) -> Drop:
        return self._judge.drop(model, self._steering.batches, self._steering.answers, later)

    def verdict(self, model: nn.Layer, is_fitted: bool) -> Score:
        """Return the final score. A model that no data has shaped may be judged on any of it."""
        if not is_fitted and 2 * (early := self._steering_drop(model)).bound <= self._max_drop:
            return _score_of(early)
        parts = [self._verdict] if is_fitted else [self._verdict, self._steering]
        batches, answers = (
            [b for p in parts for b in p.batches],
            [a for p in parts for a in p.answers],
        )
        drop = self._judge.drop(model, batches, answers)
        if not is_fitted and drop.estimate < self._max_drop < drop.bound:
            more = self.to_fit[:-1][: len(batches)]
            drop = self._judge.drop(
                model, batches + more, chain(answers, self._judge.answers(more))
            )
        return _score_of(drop)


def _score_of(drop: Drop) -> Score:
    return Score(1 - drop.estimate, drop.bound, drop)


class FunctionScorer:
    """Scores a model by the user's function, which has its own samples. Higher is better."""

    def __init__(self, function: ScoreFunction, batches: Sequence[Batch], max_drop: float) -> None:
        self._function, self._max_drop, self.to_fit = function, max_drop, shuffled(batches)
        self.to_probe, self._dense = self.to_fit[::-1], 0.0

    def __str__(self) -> str:
        return f"the score is the given metric, and may drop by {self._max_drop:g}"

    def start(self, dense: nn.Layer, clock: Clock) -> Score:
        self._dense = self.steer(dense).value
        if not isfinite(self._dense):
            raise ValueError("metric gives no finite score for the dense model")
        return Score(self._dense, 0)

    def missed_classes(self) -> None:
        """The function is trusted to cover the classes that matter."""

    def steer(self, model: nn.Layer) -> Score:
        with paddle.no_grad():
            given = self._function(model)
        try:
            score = -inf if isnan(float(given)) else float(given)
        except (TypeError, ValueError):
            raise TypeError(f"metric must return one number, got {given!r}") from None
        return Score(score, round(self._dense - score, 12))
