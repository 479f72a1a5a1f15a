"""Tasks that choose a class: for a sample, each token, each frame of a line, or each pixel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..._utils.arrays import Array
from .base import Task, class_chances, cost_of_ratio

_NO_CLASS = -1  # where the scores hold NaN


class Choices(NamedTuple):
    """The likeliest few classes at each position, best first, as `[positions, few]` arrays."""

    labels: Array
    chances: Array

    @property
    def best(self) -> Array:
        return self.labels[:, 0]

    def chance_of(self, labels: Any) -> Array:
        """Return each position's probability of a label. Beyond the few, it is an upper limit."""
        is_match = self.labels == np.reshape(labels, (-1, 1))
        rest = np.minimum(self.chances[:, -1], 1 - self.chances.sum(axis=1)).clip(min=0)
        return np.where(is_match.any(axis=1), (self.chances * is_match).sum(axis=1), rest)


@dataclass(frozen=True)
class Classifier(Task):
    """Loses a sample whose class changes."""

    name: ClassVar[str] = "classifier"
    unit: ClassVar[str] = "samples"
    kept_choices: ClassVar[int] = 8

    def answer(self, sample: Array) -> Choices:
        if sample.dtype.kind != "f":
            labels = np.reshape(sample, (-1, 1)).astype(np.int64)
            return Choices(labels, np.broadcast_to(1.0, labels.shape))
        scores = sample.reshape(-1, sample.shape[-1]).astype(np.promote_types(sample.dtype, "f4"))
        chances = class_chances(scores, self.is_logits, self.sharpness)
        scores = chances if scores.shape[1] == 1 else scores
        few = min(self.kept_choices, scores.shape[1])
        labels = np.argpartition(-scores, few - 1, axis=1)[:, :few]
        order = np.lexsort((labels, -np.take_along_axis(scores, labels, axis=1)))
        labels = np.take_along_axis(labels, order, axis=1).astype(np.int32)
        chances = np.take_along_axis(chances, labels, axis=1)
        labels[np.isnan(scores).any(axis=1)] = _NO_CLASS
        return Choices(labels, np.nan_to_num(chances))

    def lost(self, new: Choices, old: Choices) -> tuple[Any, Any]:
        return self.costs(new, old).sum(), len(old.best)

    def costs(self, new: Choices, old: Choices) -> Array:
        """Return what each position has lost."""
        if len(new.best) != len(old.best):
            return np.ones(len(old.best))
        costs = self.cost_of_change(old.chances[:, 0], old.chance_of(new.best))
        return np.where(new.best == _NO_CLASS, 1, costs * (new.best != old.best))

    def classes_in(self, answer: Choices) -> Array:
        return np.unique(answer.best)


@dataclass(frozen=True)
class Tagger(Classifier):
    """Loses each real token whose class changes."""

    name: ClassVar[str] = "tagger"
    unit: ClassVar[str] = "real tokens"


@dataclass(frozen=True)
class Segmenter(Classifier):
    """Loses each class's share of its intersection over union, so that small classes count too."""

    name: ClassVar[str] = "segmenter"
    unit: ClassVar[str] = "IoU by class"
    kept_choices: ClassVar[int] = 2

    def lost(self, new: Choices, old: Choices) -> tuple[Any, Any]:
        costs, before = self.costs(new, old), old.best.clip(min=0)
        after = new.best.clip(min=0) if len(new.best) == len(before) else before
        size, moved = 1 + max(before.max(initial=0), after.max(initial=0)), after != before
        lost = np.bincount(before, costs, size) + np.bincount(after, costs * moved, size)
        return lost, np.bincount(before, minlength=size) + np.bincount(after, moved, size)


@dataclass(frozen=True)
class Recogniser(Classifier):
    """Loses a line whose text changes. With a `blank`, the frames are decoded as CTC does.

    Attributes:
        space: The class of a space. A near tie on spaces is no loss, as in PaddleOCR's metric.
    """

    name: ClassVar[str] = "recogniser"
    unit: ClassVar[str] = "lines"

    blank: int | None = None
    space: int | None = None

    def lost(self, new: Choices, old: Choices) -> tuple[Any, Any]:
        if len(new.best) != len(old.best) or _NO_CLASS in new.best:
            return 1, 1
        own, other = self._text(old), self._text(new)
        if np.array_equal(own, other):
            return 0, 1
        if not self.is_weighed:
            return 1, 1
        is_spacing = np.array_equal(own[own != self.space], other[other != self.space])
        cost = cost_of_ratio if is_spacing else self.cost_of_change
        return cost(self._chance(own, old), self._chance(other, old)), 1

    def _text(self, frames: Choices) -> Array:
        if self.blank is None:
            return frames.best
        is_new = np.diff(frames.best, prepend=self.blank) != 0
        return np.asarray(frames.best[is_new & (frames.best != self.blank)])

    def _chance(self, text: Array, frames: Choices) -> float:
        """Return the probability of a text, summed over all the frames that decode to it."""
        if self.blank is None:
            return float(np.prod(frames.chance_of(text), dtype=np.float64))
        states = np.full(2 * len(text) + 1, self.blank)
        states[1::2] = text
        may_skip = states[2:] != states[:-2]
        paths = np.zeros(len(states))
        paths[0] = 1
        for chances in np.stack([frames.chance_of(state) for state in states], axis=1):
            arriving = paths.copy()
            arriving[1:] += paths[:-1]
            arriving[2:] += paths[:-2] * may_skip
            paths = arriving * chances
        return float(paths[-2:].sum())


@dataclass(frozen=True)
class Flags(Task):
    """Each output says yes or no by itself. It loses a sample if any of them changes."""

    name: ClassVar[str] = "multilabel"
    unit: ClassVar[str] = "samples"

    def answer(self, sample: Array) -> Array:
        return class_chances(sample.reshape(-1, 1).astype(np.float64), self.is_logits)[:, 1]

    def lost(self, new: Array, old: Array) -> tuple[Any, Any]:
        if new.shape != old.shape or np.isnan(new).any():
            return 1, 1
        own = np.maximum(old, 1 - old)[(new > 0.5) != (old > 0.5)]
        return self.cost_of_change(own, 1 - own).max(initial=0), 1

    def classes_in(self, answer: Array) -> Array:
        return np.flatnonzero(answer > 0.5)
