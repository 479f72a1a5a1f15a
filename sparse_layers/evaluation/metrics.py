"""How far one model's outputs are from another's, as numbers. `drops` counts lost answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from paddle import nn

from .._utils.arrays import Array
from ..data.batches import Batch
from ..data.padding import without_padding
from .running import run

RULED_OUT = -5000  # models rule out a logit by adding -10,000 or less
_FEWEST_ROWS = 16  # from which a channel's variance is known
_OUTLIER = 10  # times the median value


@dataclass(frozen=True)
class Metric:
    """A loss between two models' outputs, which is 0 if they are equal. The worst output counts.

    Attributes:
        loss: The loss between a new and an old output of one shape.
        skips_reshaped: Whether an output whose shape has changed is left out, or counts as 1.
        labels: When integer outputs count: "always", "never", or "alone", for when no float output
            could be measured.
    """

    loss: Callable[[Array, Array], Any]
    skips_reshaped: bool = True
    labels: str = "alone"


class Difference(NamedTuple):
    """The result of a comparison."""

    loss: float | None  # of the worst output, with infinity for NaN; None if none was measured
    is_reshaped: bool  # whether the outputs differ in their shapes or their number


class Reference:
    """A model's `outputs` on some batches, which other models are compared with by one metric."""

    def __init__(self, model: nn.Layer, batches: Sequence[Batch], metric: Metric) -> None:
        self._batches, self._metric = batches, metric
        self.outputs = list(self._real_outputs(model))

    def compare(self, model: nn.Layer) -> Difference:
        """Run `model` on the batches, and return how far its outputs are from the reference's."""
        metric, is_reshaped = self._metric, False
        floats, labels = list[float](), list[float]()
        for actual, expected in zip(self._real_outputs(model), self.outputs):
            is_reshaped |= [new.shape for new in actual] != [old.shape for old in expected]
            for new, old in zip(actual, expected):
                losses = floats if _is_float(old) or metric.labels == "always" else labels
                if new.shape == old.shape and old.size:
                    losses.append(
                        float(np.nan_to_num(metric.loss(new, old), nan=np.inf, posinf=np.inf))
                    )
                elif new.shape != old.shape and not metric.skips_reshaped:
                    losses.append(1.0)
        measured = floats or (labels if metric.labels == "alone" else [])
        return Difference(max(measured, default=None), is_reshaped)

    def _real_outputs(self, model: nn.Layer) -> Iterator[list[Array]]:
        for batch, outputs in zip(self._batches, run(model, self._batches)):
            yield [without_padding(output, batch.real) for output in outputs]


def counted(expected: Array) -> Array:
    """Return which values of a float output count: all but logits that the model rules out."""
    is_finite = np.isfinite(expected)
    are_logits = np.abs(expected[is_finite & (expected > RULED_OUT)]).max(initial=0) < 1000
    is_ruled_out = (expected <= RULED_OUT) & are_logits
    return np.asarray(is_finite & ~is_ruled_out if not is_ruled_out.all() else is_finite)


def _is_float(output: Array) -> bool:
    return output.dtype.kind in "fc"


def _in_double(output: Array) -> Array:
    return output.astype(np.promote_types(output.dtype, np.float64))


def channel_variances(rows: Array) -> Array:
    """Return what each column's squared error is measured against: its variance, with a floor.

    A probability or an activation that stays near zero may move by many times its own spread.
    """
    is_bounded = (rows.min(axis=0) >= 0) & (rows.max(axis=0) <= 1)
    floors = np.where(is_bounded, 0.01, 1e-4 * np.square(rows.mean(axis=0)))
    return np.asarray(np.maximum(rows.var(axis=0), floors))


def relative_error(
    new: Array, old: Array, axes: Sequence[int] = (1, -1), is_centred: bool = False
) -> float:
    """Return the change as a share of the old values; for labels, the share that changed.

    That is the change's norm over theirs, or if it is larger, the root mean square over the
    channels of each one's change as a share of its spread. So neither an offset nor a few large
    channels can hide a change. With too few rows for that, it leaves out the outliers instead.

    Args:
        axes: Those that may hold the channels.
        is_centred: Whether the norm leaves out the mean, which logits may share.
    """
    if not _is_float(old):
        return float(np.mean(new != old))
    counts = counted(old)
    new, old = (np.where(counts, _in_double(side), 0) for side in (new, old))
    with np.errstate(invalid="ignore", over="ignore"):
        squares = np.square(np.abs(new - old))
    centre = old[counts].mean() if is_centred and counts.sum() > 1 else 0
    errors = [squares.sum() / (np.square(np.abs(old - centre))[counts].sum() or 1)]
    for axis in axes if old.ndim > 1 and old.dtype.kind == "f" else ():
        rows, changes = (
            np.moveaxis(a, axis, -1).reshape(-1, old.shape[axis]) for a in (old, squares)
        )
        if len(rows) >= _FEWEST_ROWS:
            errors.append(np.mean(changes.mean(axis=0) / channel_variances(rows)))
    if len(errors) == 1 and np.abs(old).max() > 1:
        is_usual = (old != 0) & (np.abs(old) <= _OUTLIER * np.median(np.abs(old[old != 0])))
        errors.append(squares[is_usual].sum() / np.square(np.abs(old[is_usual])).sum())
    return float(np.sqrt(np.max(errors)))


def changed_values(of_value: float, of_largest: float) -> Metric:
    """Return the metric for the share of values that have moved by more than rounding explains.

    A value may move by `of_value` times itself, plus `of_largest` times its output's largest.
    """

    def share(new: Array, old: Array) -> Any:
        largest = np.abs(_in_double(old[np.isfinite(old)])).max(initial=0)
        return 1 - np.isclose(new, old, of_value, of_largest * largest, equal_nan=True).mean()

    return Metric(share, skips_reshaped=False, labels="always")


# Rounding can flip a threshold, and with it a shape, so these leave such an output out.
RELATIVE_ERROR = Metric(relative_error)
CENTRED_ERROR = Metric(partial(relative_error, is_centred=True))
