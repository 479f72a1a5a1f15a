"""What the shapes and values of one output say of its task and its class axis."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import log, sqrt
from typing import Any

import numpy as np

from ..._utils.arrays import Array
from ...data.batches import Batch
from ...data.examples import is_tensor_or_array, tensors_in
from ..metrics import RULED_OUT, channel_variances
from .base import Task, class_chances
from .classes import Classifier, Flags, Recogniser, Segmenter, Tagger
from .objects import ProbabilityMap
from .values import Embedding, Regression

_FEW_CLASSES, _MANY_CHANNELS = 16, 64
_UNEVEN = 30  # times the spread of the narrower channels, from which on those are hidden
_SURE = 0.999  # the probability that a model which has learnt its task gives most of its answers
_MOST_VALUES = 2**22  # that are looked at


class Output:
    """One of a model's outputs on several batches, and what its shapes and values suggest."""

    def __init__(self, index: int, arrays: Sequence[Array], batches: Sequence[Batch]) -> None:
        arrays = [np.atleast_1d(array) for array in arrays]
        self.index, self.is_float = index, arrays[0].dtype.kind == "f"
        pairs = list(zip(arrays, batches))
        self.is_time_major = all(
            a.ndim == 3 and a.shape[1] == b.samples != len(a) for a, b in pairs
        )
        arrays = [array.swapaxes(0, 1) if self.is_time_major else array for array in arrays]
        self.arrays = [a[:, None] if a.ndim == 1 and self.is_float else a for a in arrays]
        self.shape, self._batches = max(self.arrays, key=np.size).shape, batches

    @cached_property
    def axis(self) -> int:
        """The axis of the classes or channels: 1 or -1."""
        if len(self.shape) < 3 or not self.is_float:
            return -1
        for axis in (-1, 1):
            if self.shape[axis] > 1 and _sum_to_one(self.rows_along(axis)):
                return axis
        is_fixed = [len({array.shape[axis] for array in self.arrays}) == 1 for axis in (1, -1)]
        if is_fixed[0] != is_fixed[1]:
            return 1 if is_fixed[0] else -1
        if len(self.shape) == 3:
            return self._axis_of_sequences()
        _, first, *middle, last = self.shape
        is_last = 2 * last <= min(first, *middle) or first == middle[0] != last
        return -1 if is_last and first > 1 else 1

    def _axis_of_sequences(self) -> int:
        """Return the axis that is not time, if both have a fixed size."""
        if self._has_tokens_along(1) or self._has_tokens_along(2):
            return -1 if self._has_tokens_along(1) else 1
        given = tensors_in(self._batches[0].inputs, is_tensor_or_array)
        shapes = [each.shape for each in given if len(each.shape) == 3]
        is_kept = [any(shape[axis] == self.shape[axis] for shape in shapes) for axis in (1, -1)]
        if is_kept[0] != is_kept[1]:
            return -1 if is_kept[0] else 1
        # Classes differ in their mean score, and steps in time do not.
        first, last = (_counted(self.rows_along(axis)).mean(axis=0).std() for axis in (1, -1))
        return 1 if first > 4 * last and self.shape[1] > 1 else -1

    @cached_property
    def rows(self) -> Array:
        """Some of its values, as `[positions, channels]`."""
        return self.rows_along(self.axis)

    @cached_property
    def likely(self) -> str | None:
        """The task that it serves, or None if it could serve several."""
        rows, width = self.rows, self.rows.shape[1]
        if not self.is_float or (width > 1 and (_sum_to_one(rows) or _are_logarithms(rows))):
            return self.choosing
        if width > 1 and np.allclose(np.linalg.norm(rows, axis=1), 1, atol=0.01):
            return "embedding"
        if is_bounded(rows):
            is_sure = np.median(np.abs(2 * rows - 1)) > 0.5
            if len(self.shape) == 2:
                return "classifier" if width == 1 else "multilabel" if is_sure else "regression"
            return "map" if is_sure and not self._has_tokens_along(1) else "regression"
        if width == 1:
            return None
        if self.has_uneven_channels:
            return "regression"
        if rows.min() >= 0:
            return "embedding" if width > _FEW_CLASSES else "regression"
        if len(self.shape) == 2 and _are_logits_of_flags(rows):
            return "multilabel"
        if len(self.shape) == 4 and width == 3 and not self._is_confident:
            return None  # such as a picture
        if width <= _FEW_CLASSES or (width <= _MANY_CHANNELS and self._is_confident):
            return self.choosing
        if len(np.unique(rows.argmax(axis=1))) <= min(3, len(rows) // 4):
            return "embedding"  # with a few channels that are always large
        return self.choosing if self._is_peaked else None if self._is_confident else "embedding"

    @property
    def choosing(self) -> str:
        """The task that it serves, if it chooses classes."""
        axes = len(self.shape) - self.is_float
        if axes == 2 and self._has_tokens_along(2 if self.axis == 1 else 1):
            return "tagger"
        if axes == 1 or (axes == 2 and self.shape[1] == 1):
            return "classifier"
        return "recogniser" if axes == 2 else "segmenter"

    @property
    def possible(self) -> list[str]:
        """The tasks that could read it."""
        axes, has_choice = len(self.shape) - self.is_float, self.has_argmax
        suits = {
            "classifier": axes == 1 or has_choice,
            "multilabel": self.is_float and has_choice,
            "tagger": axes <= 2 and has_choice,
            "recogniser": axes == 2 and has_choice,
            "segmenter": axes >= 3 - has_choice,
            "map": self.is_float and axes >= 2,
            "embedding": self.is_float and (has_choice or axes > 1),
            "regression": self.is_float,
        }
        return [name for name in suits if suits[name]]

    @property
    def is_per_sample(self) -> bool:
        """Whether it has an entry for each sample, and is not the same for all."""
        pairs = zip(self.arrays, self._batches)
        return all(len(a) == batch.samples for a, batch in pairs) and np.ptp(self.rows, 0).any()

    @property
    def has_argmax(self) -> bool:
        return not self.is_float or self.rows.shape[1] > 1

    @cached_property
    def has_uneven_channels(self) -> bool:
        """Whether some channels dwarf the others, as coordinates beside scores do."""
        sizes = np.sqrt(np.square(self._counted_rows).mean(axis=0))
        if len(self.rows) < 8 or len(sizes) > _MANY_CHANNELS or is_bounded(self.rows):
            return False
        return bool(sizes.max() > _UNEVEN * np.quantile(sizes[sizes > 0], 0.25))

    def task(self, name: str) -> Task:
        """Return the task of this name, set up to read this output."""
        rows, width = self.rows, self.rows.shape[1]
        given: dict[str, Any] = {"axis": self.axis, "is_time_major": self.is_time_major}
        if name == "embedding":
            return Embedding((self.index,), **given)
        if name == "regression":
            return Regression((self.index,), variances=_variances(self._counted_rows), **given)
        given["is_logits"] = self._is_logits
        if name == "map":
            return ProbabilityMap((self.index,), is_weighed=True, **given)
        given["classes"] = width if self.is_float and width > 1 else None
        if name == "multilabel" or (name == "classifier" and self.is_float and self._has_flags):
            chances = class_chances(rows[..., None], self._is_logits)
            return Flags((self.index,), is_weighed=np.median(chances.max(axis=-1)) > 0.75, **given)
        # Scores that are never sure may lack a temperature, and then say nothing of accuracy.
        given["is_weighed"] = self.is_float and self._is_confident
        if name == "recogniser":
            commonest = np.bincount(rows.argmax(axis=1)).argmax()
            blank = int(commonest) if self.is_float and commonest in (0, width - 1) else None
            # PaddleOCR puts it last. If that is another character, it is only one among many.
            space = width - 1 if blank == 0 and width > _MANY_CHANNELS else None
            return Recogniser((self.index,), blank=blank, space=space, **given)
        kind = {"classifier": Classifier, "tagger": Tagger, "segmenter": Segmenter}[name]
        sharpness = self._sharpness() if given["is_weighed"] else 1
        return kind((self.index,), sharpness=sharpness, **given)

    def _sharpness(self) -> float:
        """Return the least factor on the logits with which the model is sure of half its answers.

        Label smoothing makes a model right more often than it says, so its near ties are not ties.
        """
        factor = 1.0
        while np.median(class_chances(self.rows, self._is_logits, factor).max(axis=1)) < _SURE:
            factor *= 1.1
        return factor

    @cached_property
    def _is_logits(self) -> bool:
        return self.is_float and not is_bounded(self.rows)

    @property
    def _has_flags(self) -> bool:
        return self.rows.shape[1] > 1 and is_bounded(self.rows) and not _sum_to_one(self.rows)

    @cached_property
    def _counted_rows(self) -> Array:
        return _counted(self.rows)

    @cached_property
    def _is_confident(self) -> bool:
        """Whether the likeliest class mostly lies nearer to certainty than to a blind guess."""
        if self._has_flags:
            return False
        chances = class_chances(self.rows, self._is_logits)
        return bool(np.median(chances.max(axis=1)) > (1 + 1 / chances.shape[1]) / 2)

    @property
    def _is_peaked(self) -> bool:
        """Whether a row's largest value mostly stands out further than it would in noise."""
        rows = self._counted_rows
        heights = (rows.max(axis=1) - rows.mean(axis=1)) / (rows.std(axis=1) + 1e-30)
        return bool(np.median(heights) > sqrt(2 * log(rows.shape[1])) + 0.75)

    def _has_tokens_along(self, axis: int) -> bool:
        """Whether an input of tokens, or their mask, has this output's samples and this axis."""

        def grids(batch: Batch) -> list[tuple[int, ...]]:
            given = tensors_in(batch.inputs, is_tensor_or_array)
            ids = [tuple(each.shape) for each in given if "float" not in str(each.dtype).lower()]
            return ids if batch.real is None else [*ids, batch.real.shape]

        pairs = zip(self.arrays, self._batches)
        return all(a.ndim > axis and (len(a), a.shape[axis]) in grids(batch) for a, batch in pairs)

    def rows_along(self, axis: int) -> Array:
        """Return some of its real positions as rows, with the channels from `axis`."""
        tables = []
        for array, batch in zip(self.arrays, self._batches):
            array = np.moveaxis(array, axis, -1) if self.is_float else array[..., None]
            if batch.real is not None and array.shape[: batch.real.ndim] == batch.real.shape:
                array = array[batch.real]
            if array.size and array.shape[-1] == (self.shape[axis] if self.is_float else 1):
                rows = array.reshape(-1, array.shape[-1])
                most = max(1, _MOST_VALUES // len(self.arrays) // rows.shape[1])
                tables.append(rows[np.random.default_rng(0).permutation(len(rows))[:most]])
        return np.concatenate(tables).astype(np.float64) if tables else np.empty((0, 1))


def is_bounded(values: Array) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1.001)


def _sum_to_one(rows: Array) -> bool:
    return is_bounded(rows) and bool(np.allclose(rows.sum(axis=1), 1, atol=0.01))


def _are_logarithms(rows: Array) -> bool:
    return bool(rows.max() <= 0) and _sum_to_one(np.exp(rows))


def _are_logits_of_flags(rows: Array) -> bool:
    """Whether rows often say yes more than once, and few logits lie between the noes and yeses."""
    if np.mean((rows > 0).sum(axis=1) > 1) < 0.1:
        return False
    yes = np.median(rows[rows > 0])
    unsure, sure = (np.sum(np.abs(rows - centre) < yes / 2) for centre in (0, yes))
    return bool(2 * unsure < sure)


def _counted(rows: Array) -> Array:
    return np.where(np.isfinite(rows) & (rows > RULED_OUT), rows, 0)


def _variances(rows: Array) -> Array:
    """Return each column's variance. Only a constant, or a score that stays near 0, has a floor."""
    own, is_score = rows.var(axis=0), np.array(list(map(is_bounded, rows.T)))
    floors = 0.01 * own[is_score].max(initial=0) * is_score
    varies = own > 1e-10 * np.square(rows.mean(axis=0))
    return np.where(varies, np.maximum(own, floors), channel_variances(rows))
