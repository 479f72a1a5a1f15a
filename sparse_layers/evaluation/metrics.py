"""How far one model's outputs are from another's. Every check and score uses these metrics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from paddle import nn

from .._utils.arrays import Array
from ..data.batches import Batch
from .running import run

RULED_OUT = -5000  # models rule out a logit by adding -10,000 or less


@dataclass(frozen=True)
class Metric:
    """A loss between two models' outputs, which is 0 if they are equal. The worst output counts.

    Attributes:
        name: What a score of one minus the loss is called, or else what the loss is.
        losses: The loss of each unit, such as a sample, given a new and an old output of one shape.
        digest: What is kept of one batch's outputs for `losses`.
        pool: Makes one number of an output's losses on all batches.
        skips_reshaped: Whether an output whose shape has changed is left out. If not, all its units
            are lost.
        counts_labels: Whether integer outputs count even if a float output could be measured.
        is_discrete: Whether each unit is simply kept or lost, so that few units say little.
    """

    name: str
    losses: Callable[[Array, Array], Any]
    digest: Callable[[list[Array]], list[Array]] = list
    pool: Callable[[Array], Any] = np.mean
    skips_reshaped: bool = False
    counts_labels: bool = False
    is_discrete: bool = False


class Difference(NamedTuple):
    """The result of a comparison."""

    loss: float | None  # of the worst output, with infinity for NaN; None if none was measured
    is_reshaped: bool  # whether the outputs differ in their shapes or their number


class Reference:
    """A model's outputs on some batches, which other models are compared with by one metric.

    Each model is a layer, or the prefix of an exported model.

    Attributes:
        digests: What the metric keeps of the outputs, for each of `batches`.
    """

    def __init__(self, model: nn.Layer | Path, batches: Iterable[Batch], metric: Metric) -> None:
        to_run, to_keep = tee(batches)  # so that `batches` may end when its time is up
        self.digests = list(map(metric.digest, run(model, to_run)))
        self.batches, self.metric = list(to_keep), metric

    def compare(self, model: nn.Layer | Path) -> Difference:
        """Run `model` on the batches, and return how far its outputs are from the reference's."""
        metric, is_reshaped = self.metric, False
        losses: dict[tuple[int, bool], list[Array]] = defaultdict(list)
        for outputs, expected in zip(run(model, self.batches), self.digests):
            actual = metric.digest(outputs)
            is_reshaped |= [new.shape for new in actual] != [old.shape for old in expected]
            for index, (new, old) in enumerate(zip(actual, expected)):
                if (found := self._losses(new, old)).size:
                    losses[index, metric.counts_labels or _is_float(old)].append(found)
        measured = [key for key in losses if key[1]] or list(losses)
        pooled = (float(metric.pool(np.concatenate(losses[key]))) for key in measured)
        worst = max((np.inf if np.isnan(loss) else loss for loss in pooled), default=None)
        return Difference(worst, is_reshaped)

    def _losses(self, new: Array, old: Array) -> Array:
        if new.shape == old.shape:
            return np.ravel(self.metric.losses(new, old) if old.size else [])
        if self.metric.skips_reshaped:
            return np.empty(0)
        return np.ones(np.size(self.metric.losses(old, old)) if old.size else 1)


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


def _cosine_distances(new: Array, old: Array) -> Array:
    """Return 1 - cosine for each sample, or for the whole batch if a sample is a single number."""
    rows = len(old) if old.ndim and old.size > len(old) else 1
    counts = counted(old) if _is_float(old) else True
    new, old = (np.where(counts, a, 0).reshape(rows, -1).astype(np.float64) for a in (new, old))
    norms = np.linalg.norm(new, axis=1) * np.linalg.norm(old, axis=1)
    with np.errstate(invalid="ignore"):
        return 1 - np.where(norms == 0, (new == old).all(axis=1), (new * old).sum(axis=1) / norms)


def _answers(outputs: list[Array]) -> list[Array]:
    """Return the labels among the outputs, and the argmax of each that has a choice, or NaN."""
    choices = [a for a in outputs if not _is_float(a) or (a.ndim and a.shape[-1] > 1)]
    if outputs and not choices:
        shapes = [list(array.shape) for array in outputs]
        raise ValueError(f'outputs of shape {shapes} have no argmax; use metric="cosine"')
    return [
        np.where(np.isnan(a).any(axis=-1), np.nan, a.argmax(axis=-1)) if _is_float(a) else a
        for a in choices
    ]


def _relative_error(new: Array, old: Array, is_centred: bool = False) -> Any:
    """Return the change as a share of the old output's norm; for labels, the share that changed."""
    if not _is_float(old):
        return np.mean(new != old)
    counts = counted(old)
    new, old = _in_double(new[counts]), _in_double(old[counts])
    centre = old.mean() if is_centred and old.size > 1 else 0
    return np.linalg.norm(new - old) / (np.linalg.norm(old - centre) or 1)


def changed_values(of_value: float, of_largest: float) -> Metric:
    """Return the metric for the share of values that have moved by more than rounding explains.

    A value may move by `of_value` times itself, plus `of_largest` times its output's largest.
    """

    def share(new: Array, old: Array) -> Any:
        largest = np.abs(_in_double(old[np.isfinite(old)])).max(initial=0)
        return 1 - np.isclose(new, old, of_value, of_largest * largest, equal_nan=True).mean()

    return Metric("changed values", share, pool=np.max, counts_labels=True)


def floats_only(outputs: list[Array]) -> list[Array]:
    return list(filter(_is_float, outputs))


# Rounding can flip a threshold, and with it a shape, so these two leave such an output out.
RELATIVE_ERROR = Metric("relative error", _relative_error, pool=np.max, skips_reshaped=True)
# Without the mean, which would hide the change in logits that share an offset.
CENTRED_ERROR = replace(RELATIVE_ERROR, losses=partial(_relative_error, is_centred=True))
# The metrics that users name, in `compress` and on the command line.
METRICS = {
    "cosine": Metric("cosine", _cosine_distances),
    "argmax": Metric("agreement", np.not_equal, _answers, counts_labels=True, is_discrete=True),
}
