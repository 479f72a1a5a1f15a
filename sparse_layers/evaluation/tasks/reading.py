"""Reading the task and the class axis from a model's outputs. docs/metrics.md lists the rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np

from ..._utils.arguments import as_keyword
from ..._utils.arrays import Array
from ...data.batches import Batch
from .base import Task
from .objects import Detector, ListedDetector
from .outputs import Output, is_bounded

TASKS = (
    "classifier",
    "multilabel",
    "tagger",
    "recogniser",
    "segmenter",
    "detector",
    "map",
    "embedding",
    "regression",
)
METRICS = ("auto", *TASKS, "argmax", "cosine")


def metric_name(metric: object) -> str:
    """Return `metric` as one of `METRICS`, or raise with those."""
    name = str(as_keyword(metric)).replace("recognizer", "recogniser")
    if isinstance(metric, str) and name in METRICS:
        return name
    error = ValueError if isinstance(metric, str) else TypeError
    raise error(f"metric must be one of {_quoted(METRICS)}, got {metric!r}")


def tasks_for(metric: str, batches: Sequence[Batch], outputs: Sequence[list[Array]]) -> list[Task]:
    """Return the tasks that `metric` stands for, given the dense model's outputs on some batches.

    Raises:
        ValueError: If the outputs are ambiguous, or the metric cannot read them.
    """
    found = [Output(index, arrays, batches) for index, arrays in enumerate(zip(*outputs))]
    shapes = [list(output.shape) for output in found]
    if any(output.is_float and np.isnan(output.rows).any() for output in found):
        raise ValueError("the dense model gives NaN on the data")
    if detector := _detector(found, is_named=metric == "detector"):
        if metric not in ("auto", "argmax", "detector", "regression"):
            raise ValueError(
                f'the outputs are boxes with scores, whose loss metric="{metric}" cannot see; '
                'use metric="detector"'
            )
        if metric != "regression":
            rest = [o for o in found if metric == "auto" and o.index not in detector.outputs]
            beside = [o.task("regression") for o in rest if o.is_float and o.is_per_sample]
            return [replace(detector, is_weighed=metric != "argmax"), *beside]
    found = [output for output in found if output.rows.size]
    floats = [output for output in found if output.is_float]
    tasks: list[Task | None]
    if metric == "argmax":
        tasks = [output.task(output.choosing) for output in found if output.has_argmax]
        tasks = [task and replace(task, is_weighed=False) for task in tasks]
    elif metric == "auto":
        if unclear := [output for output in floats if not output.likely]:
            raise ValueError(
                f"an output of shape {list(unclear[0].shape)} could serve several tasks; name one "
                f"as the metric: {_quoted(unclear[0].possible)}"
            )
        tasks = [output.task(str(output.likely)) for output in floats or found]
        if floats and not any(task and task.classes for task in tasks):  # no scores for the labels
            tasks += [o.task(o.choosing) for o in found if not o.is_float and o.is_per_sample]
    else:
        name = "embedding" if metric == "cosine" else metric
        if name == "embedding" and any(output.has_uneven_channels for output in floats):
            raise ValueError(
                f'some channels of the outputs are so large that metric="{metric}" cannot see a '
                'loss in the others; use metric="regression"'
            )
        meant = [output for output in floats if output.likely == metric] or floats or found
        tasks = [output.task(name) for output in meant if name in output.possible]
    if not tasks:
        lack = "have no argmax" if metric == "argmax" else f'do not suit metric="{metric}"'
        others = dict.fromkeys(name for output in found for name in output.possible)
        raise ValueError(f"outputs of shape {shapes} {lack}; use {_quoted([*others, 'auto'])}")
    return list(filter(None, tasks))


def _detector(outputs: list[Output], is_named: bool) -> Detector | None:
    """Return the task that reads these outputs as boxes with scores, if they are that."""
    floats = [output for output in outputs if output.is_float and len(output.shape) in (2, 3)]
    for output in (output for output in floats if output.shape[-1] == 6):
        rows = output.rows_along(-1)
        for columns in ((0, 1, 2, 3, 4, 5), (5, 4, 0, 1, 2, 3)):
            labels, scores = rows[:, columns[:2]].T if len(rows) else np.zeros((2, 0))
            if (labels % 1 == 0).all() and is_bounded(scores[labels >= 0]):
                counts = [o.index for o in outputs if _counts_rows(o, output)]
                return ListedDetector((output.index, *counts[:1]), columns=columns)
    anchored = [output for output in floats if len(output.shape) == 3]
    for output, axis in ((output, axis) for output in anchored for axis in (-1, 1)):
        rows = output.rows_along(axis)
        has_pixels = rows.shape[1] > 4 and rows[:, :4].max(axis=0).min() > 2
        if (has_pixels or (is_named and rows.shape[1] > 4 and len(anchored) == 1)) and is_bounded(
            rows[:, 4:]
        ):
            centred = _is_centred(rows[:, :4])
            return Detector((output.index,), axis, rows.shape[1] - 4, is_centred=centred)
    for scores, boxes in permutations(anchored, 2):
        if boxes.shape[2] == 4 and boxes.shape[1] in scores.shape[1:]:
            sides, axis = boxes.rows_along(-1), -1 if scores.shape[1] == boxes.shape[1] else 1
            if np.median(sides, axis=0).min() > 0 and (is_bounded(sides) or np.median(sides) > 5):
                is_logits = not is_bounded(scores.rows_along(axis))
                indices, classes = (scores.index, boxes.index), scores.shape[axis]
                return Detector(indices, axis, classes, is_logits, is_centred=_is_centred(sides))
    return None


def _counts_rows(counts: Output, rows: Output) -> bool:
    pairs = zip(counts.arrays, rows.arrays)
    return not counts.is_float and all(c.ndim == 1 and c.sum() in (len(r), 0) for c, r in pairs)


def _is_centred(boxes: Array) -> bool:
    """Whether rows of four are centres and sizes. Corners would be in order."""
    return bool(np.mean((boxes[:, 2:] >= boxes[:, :2]).all(axis=1)) < 0.9)


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)
