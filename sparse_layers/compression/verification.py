"""The candidates of `compress`: exporting, scoring and timing each, and naming the winner."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from paddle import nn

from .._utils.progress import Clock
from ..deploy import serving
from ..evaluation.drops import Drop
from ..evaluation.predictors import Predictor, Served
from ..evaluation.running import call
from ..evaluation.timing import best_times
from ..reporting import Acceleration
from .candidates import Candidate
from .scoring import FunctionScorer, Score, TaskScorer

_LEAST_SPEEDUP = 1.05  # a smaller one is within the noise of the timing
_SLOW = 0.01  # seconds


class Verifier:
    """The candidates so far, from the dense model on. Each is scored as it would be served.

    Attributes:
        drops: The drop of each candidate that has had its verdict by a named metric.
        serving: How to serve the winner, once `fastest_of` has timed the candidates' exports.
    """

    def __init__(
        self,
        scorer: TaskScorer | FunctionScorer,
        max_drop: float,
        exports: serving.Exports,
        clock: Clock,
    ) -> None:
        self.max_drop, self.serving = max_drop, Acceleration()
        self._scorer, self._exports, self._clock = scorer, exports, clock
        self._by_name: dict[str, Candidate] = {}
        self._waiting: dict[str, nn.Layer] = {}  # for their verdicts
        self.drops: dict[str, Drop | None] = {}

    @property
    def candidates(self) -> list[Candidate]:
        return list(self._by_name.values())

    def add(self, name: str, model: nn.Layer, sparsity: float, is_fitted: bool = True) -> float:
        """Score and time a model, and return the drop that `max_drop` is held against.

        A model that is fitted to the data gets its verdict later, and only if it could win.
        """
        self._exports.keep_first(len(self._by_name))  # after a model that failed
        scorer, served, is_final = self._scorer, self._exports.add(model), True
        if isinstance(scorer, FunctionScorer):
            served = model
        if not self._by_name:
            if (
                isinstance(served, Predictor)
                and _eager_seconds(model, self._exports.example) > _SLOW
            ):
                self._exports.times()  # for its best setting, which can be five times as fast
            score = scorer.start(served, self._clock)
        elif isinstance(scorer, TaskScorer) and not is_fitted:
            score = scorer.verdict(served, is_fitted)
        else:
            score = scorer.steer(served)
            is_final = isinstance(scorer, FunctionScorer) or score.at_most > self.max_drop
        seconds, size = _eager_seconds(model, self._exports.example), serving.size_of(model)
        self._by_name[name] = Candidate(name, sparsity, score.value, None, seconds, size)
        self._waiting |= {} if is_final else {name: served}
        self._record(name, score, served, is_final)
        return score.at_most

    def ships_as(self, name: str, model: nn.Layer) -> None:
        """Give a candidate the size of another copy, which is returned in its place."""
        self._by_name[name] = replace(self._by_name[name], size=serving.size_of(model))

    def forget(self, name: str) -> None:
        """Let go of a candidate that can no longer win."""
        self._waiting.pop(name, None)

    def fastest_of(self, names: Collection[str]) -> Candidate:
        """Time all candidates together, and return the fastest of these whose verdict holds."""
        times = dict(zip(self._by_name, self._exports.times()))
        for name, by_setting in times.items():
            self._by_name[name] = replace(self._by_name[name], seconds=min(by_setting.values()))
        dense = self.candidates[0]
        gains = (c for c in self.candidates if _LEAST_SPEEDUP * c.seconds <= dense.seconds)
        ordered = (c.name for c in sorted(gains, key=lambda c: c.seconds) if c.name in names)
        best = next(filter(self._holds, ordered), dense.name)
        if times and not self._exports.as_onnx:
            self.serving = self._exports.advice(times[best], dense.seconds)
        return self._by_name[best]

    def _holds(self, name: str) -> bool:
        if isinstance(self._scorer, TaskScorer) and name in self._waiting:
            served = self._waiting.pop(name)
            self._record(name, self._scorer.verdict(served, is_fitted=True), served, is_final=True)
        return bool(self._by_name[name].holds)

    def _record(self, name: str, score: Score, served: nn.Layer, is_final: bool) -> None:
        if isinstance(served, Served):
            served.close()
        holds = score.at_most <= self.max_drop if is_final else None
        bound, self.drops[name] = score.drop.bound if score.drop else None, score.drop
        found = replace(self._by_name[name], score=score.value, holds=holds, bound=bound)
        self._by_name[name] = found
        outcome = {True: "holds", False: "loses too much", None: "may hold"}[holds]
        figures = score.drop or f"its score is {score.value:.4f}"
        self._clock.note(f"{name}, with {found.sparsity:.0%} pruned, {outcome}: {figures}")


def _eager_seconds(model: nn.Layer, example: Any) -> float:
    return best_times([partial(call, model, example)])[0]
