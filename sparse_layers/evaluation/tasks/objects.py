"""Tasks that find objects: as boxes, or as the regions of a probability map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..._utils.arrays import Array
from .base import Task, sigmoid

# Pipelines keep an object from one of these scores on, so the drop is the mean at both.
_THRESHOLDS = (0.3, 0.5)
_SAME_OBJECT = 0.5  # intersection over union
_LOWEST_SCORE, _MOST_BOXES = 0.1, 300


class Boxes(NamedTuple):
    """An image's boxes in falling order of their scores, with corners as x1, y1, x2, y2."""

    labels: Array
    scores: Array
    corners: Array

    def take(self, index: Any) -> Boxes:
        return Boxes(*(part[index] for part in self))

    def overlaps(self, other: Boxes) -> Array:
        """Return the intersection over union of each pair of boxes; 0 between two classes."""
        a, b = self.corners[:, None], other.corners[None]
        sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
        both = sides.clip(min=0).prod(axis=-1)
        either = sum((each[..., 2:] - each[..., :2]).prod(axis=-1) for each in (a, b)) - both
        shares = np.where((a == b).all(axis=-1), 1, both / np.maximum(either, 1e-30))
        return np.asarray(np.nan_to_num(shares) * (self.labels[:, None] == other.labels))


@dataclass(frozen=True)
class _Finder(Task):
    def cost_at(self, scores: Array, threshold: float) -> float:
        """Return the cost of objects that crossed a threshold, given their dense scores."""
        above = scores * (1 - threshold)
        chances = above / (above + (1 - scores) * threshold)  # a half at the threshold
        own = np.maximum(chances, 1 - chances)
        return float(self.cost_of_change(own, 1 - own).sum())


@dataclass(frozen=True)
class Detector(_Finder):
    """Loses each box that has no match in the other model's, on either side.

    This reads a score for each anchor and class, and runs NMS itself. The boxes are the first four
    channels, or else a second output.

    Attributes:
        is_centred: Whether a box is its centre and size, and not its corners.
    """

    name: ClassVar[str] = "detector"
    unit: ClassVar[str] = "boxes"

    is_centred: bool = False

    def answers(self, outputs: Sequence[Array], real: Array | None) -> list[Any]:
        scores = np.moveaxis(outputs[self.outputs[0]], self.axis, -1)
        if len(self.outputs) == 1:
            return list(map(self._suppressed, scores[..., :4], scores[..., 4:]))
        return list(map(self._suppressed, outputs[self.outputs[1]], scores))

    def _suppressed(self, boxes: Array, scores: Array) -> Boxes:
        scores, boxes = sigmoid(scores) if self.is_logits else scores, boxes.astype(np.float64)
        if self.is_centred:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        anchors, labels = np.nonzero(scores >= _LOWEST_SCORE)
        found = _best_first(Boxes(labels, scores[anchors, labels], boxes[anchors]), 4 * _MOST_BOXES)
        is_near, is_kept = found.overlaps(found) > _SAME_OBJECT, np.ones(len(found.scores), bool)
        for index in range(len(is_kept)):
            is_kept[index + 1 :] &= ~(is_kept[index] & is_near[index, index + 1 :])
        return _best_first(found.take(is_kept), _MOST_BOXES)

    def lost(self, new: Boxes, old: Boxes) -> tuple[Any, Any]:
        overlaps, lost = old.overlaps(new), []
        dense_scores = (old.scores[:, None] * (overlaps >= _SAME_OBJECT)).max(axis=0, initial=0)
        for threshold in _THRESHOLDS:
            is_free, missed = new.scores >= threshold, []
            for score, row in zip(old.scores, overlaps):
                if score >= threshold and (row * is_free).max(initial=0) >= _SAME_OBJECT:
                    is_free[(row * is_free).argmax()] = False
                elif score >= threshold:
                    missed.append(score)
            lost.append(self.cost_at(np.array([*missed, *dense_scores[is_free]]), threshold))
        return lost, [np.sum(old.scores >= threshold) for threshold in _THRESHOLDS]

    def classes_in(self, answer: Boxes) -> Array:
        return np.unique(answer.labels[answer.scores >= _THRESHOLDS[0]])


@dataclass(frozen=True)
class ListedDetector(Detector):
    """Reads a detector's rows after NMS. A second output has the number of each image's rows.

    Attributes:
        columns: Where a row has its class, its score and the four sides of its box.
    """

    columns: tuple[int, ...] = (0, 1, 2, 3, 4, 5)

    def answers(self, outputs: Sequence[Array], real: Array | None) -> list[Any]:
        rows = outputs[self.outputs[0]]
        if rows.shape[-1] != len(self.columns):  # as Paddle returns for no box at all
            rows = np.empty((0, len(self.columns)))
        ends: Any = np.cumsum(outputs[self.outputs[1]])[:-1] if self.outputs[1:] else []
        images = rows if rows.ndim == 3 else np.split(rows, ends)
        tables = (image[:, self.columns].astype(np.float64) for image in images)
        return [_best_first(Boxes(t[:, 0], t[:, 1], t[:, 2:]), _MOST_BOXES) for t in tables]


def _best_first(boxes: Boxes, most: int) -> Boxes:
    return boxes.take(np.argsort(-boxes.scores, kind="stable")[:most])


@dataclass(frozen=True)
class ProbabilityMap(_Finder):
    """Loses each connected region that has no match in the other model's map, whatever its size."""

    name: ClassVar[str] = "map"
    unit: ClassVar[str] = "regions"

    def answers(self, outputs: Sequence[Array], real: Array | None) -> list[Any]:
        maps = outputs[self.outputs[0]]
        maps = np.moveaxis(maps, self.axis, 1) if maps.ndim > 3 else maps[:, None]
        maps = np.nan_to_num(sigmoid(maps) if self.is_logits else maps)
        # The channels lie below each other, with an empty row between them.
        apart = np.pad(maps.astype(np.float16), [(0, 0)] * (maps.ndim - 2) + [(0, 1), (0, 0)])
        return list(apart.reshape(len(maps), -1, maps.shape[-1]))

    def lost(self, new: Array, old: Array) -> tuple[Any, Any]:
        new, lost, units = new if new.shape == old.shape else np.zeros_like(old), [], []
        for threshold in _THRESHOLDS:
            is_either = (old > threshold) | (new > threshold)
            before, after = (regions_of(side > threshold)[is_either] for side in (old, new))
            sizes = np.bincount(before, minlength=1), np.bincount(after, minlength=1)
            pairs, shared = np.unique(before * len(sizes[1]) + after, return_counts=True)
            own, other = np.divmod(pairs, len(sizes[1]))
            is_overlap = (own > 0) & (other > 0)
            is_match = is_overlap & (
                shared > _SAME_OBJECT * (sizes[0][own] + sizes[1][other] - shared)
            )
            missed = np.setdiff1d(own[own > 0], own[is_match])
            added = np.setdiff1d(other[other > 0], other[is_overlap])
            scores = [
                np.bincount(numbers, old[is_either], 1)[chosen] / size[chosen]
                for numbers, size, chosen in zip((before, after), sizes, (missed, added))
            ]
            lost.append(self.cost_at(np.concatenate(scores), threshold))
            units.append(np.count_nonzero(sizes[0][1:]))
        return lost, units


def regions_of(flags: Array) -> Array:
    """Give each connected region of a bool image a number above 0. Diagonal pixels do not touch."""
    is_start = flags & ~np.pad(flags, [(0, 0), (1, 0)])[:, :-1]
    runs = np.cumsum(is_start).reshape(flags.shape) * flags
    is_link = flags[1:] & flags[:-1] & (is_start[1:] | is_start[:-1])
    upper, lower, numbers = (
        runs[:-1][is_link],
        runs[1:][is_link],
        np.arange(runs.max(initial=0) + 1),
    )
    while (numbers[upper] != numbers[lower]).any():
        ends = numbers[upper], numbers[lower]
        np.minimum.at(numbers, np.maximum(*ends), np.minimum(*ends))
        while (numbers[numbers] != numbers).any():
            numbers = numbers[numbers]
    return np.asarray(numbers[runs])
