"""`compare`: what one model loses and gains against another."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from paddle import nn

from .._utils import files
from .._utils.tables import format_table, html_table, printable, with_prefix
from ..data.batches import Batch, read_batches
from ..data.examples import describe
from ..data.padding import TokenMask
from ..evaluation.drops import Judge
from ..evaluation.predictors import Predictor, Served
from ..evaluation.running import call, run
from ..evaluation.tasks.reading import metric_name
from ..evaluation.timing import best_times
from ..model.copies import inference_copy
from . import serving
from .kernels.building import load_kernels

_GROUPS_SHOWN = 8


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Prints as a table.

    Attributes:
        drop: The estimated share of the task's units that the candidate loses, in the worst group.
        bound: A one-sided 90% upper bound on that share.
        metric: The task that the drop is of, such as "classifier".
        by_group: The drop in each data file and input size, if there are several.
        seconds: The reference's and the candidate's time on the example, each at its best setting.
        sizes: The bytes of their tensors.
        notes: Lines on how they were scored and timed.
    """

    drop: float
    bound: float
    metric: str
    by_group: Mapping[str, float]
    seconds: tuple[float, float]
    sizes: tuple[int, int]
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float:
        return self.seconds[0] / self.seconds[1]

    def _rows(self) -> list[list[str]]:
        sides = zip(("reference", "candidate"), self.seconds, (1, self.speedup), self.sizes)
        return [["model", "time", "speed-up", "size"]] + [
            [name, f"{1000 * seconds:.3g} ms", f"{speedup:.2f}x", with_prefix(size, "B")]
            for name, seconds, speedup, size in sides
        ]

    def __repr__(self) -> str:
        return "\n".join([format_table(self._rows(), range(1, 4)), *map(printable, self.notes)])

    def _repr_html_(self) -> str:
        return html_table(self._rows(), range(1, 4), "; ".join(self.notes))


def compare(
    reference: nn.Layer | files.PathLike,
    candidate: nn.Layer | files.PathLike,
    data: Iterable[Any],
    *,
    metric: str = "auto",
    example: Any = None,
    token_mask: TokenMask = None,
) -> Comparison:
    """Measure what `candidate` loses and gains against `reference`, however it was made.

    Both run in Paddle's predictor, so a layer is exported first. An `.onnx` file runs in ONNX
    Runtime. Neither is changed.

    Args:
        reference: The dense model: a layer, or an exported model's folder, prefix or file.
        candidate: The same for the other model, which takes the same inputs.
        data: Batches of real inputs without labels, as for `sparsify`. Use none that the candidate
            was calibrated or trained on.
        metric: `"auto"`, or one of the names that `compress` takes.
        example: The input to time them on. By default, the first batch.
        token_mask: Which tokens are real, as for `sparsify`.

    Returns:
        A result with `drop`, its upper `bound`, `metric`, `speedup` and `sizes`, which prints.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: If a model fails on the data, or its outputs could serve several tasks.

    Example:
        >>> assert compare("rec_infer", "rec_fast", batches).bound <= 0.01
    """
    metric = metric_name(metric)
    with ExitStack() as stack:
        models = [_model_of(side, stack) for side in (reference, candidate)]
        batches = read_batches(data, models[0], token_mask)
        example = batches[0].inputs if example is None else example
        judge = Judge(metric, models[0], batches)
        _check_alike(judge, models[0], models[1], Batch(example))
        exports = serving.Exports(stack.enter_context(files.scratch_folder()), example, batches)
        dense, other = map(exports.add, models)
        times = exports.times()
        drop = judge.drop(other, batches, judge.answers(batches, dense))
        works = [partial(call, model, example) for model in models]
        old, new = [min(each.values()) for each in times] or best_times(works)
    worst = sorted(drop.by_group.items(), key=lambda item: -item[1])[:_GROUPS_SHOWN]
    notes = [str(judge), str(drop), *(f"  {share:.2%} on {group}" for group, share in worst)]
    if times and isinstance(other, Predictor):
        notes.append(str(exports.advice(times[1], old).serving))
    sizes = serving.size_of(models[0]), serving.size_of(models[1])
    lines = (*notes, *exports.notes())
    return Comparison(
        drop.estimate, drop.bound, drop.task.name, drop.by_group, (old, new), sizes, lines
    )


def _check_alike(judge: Judge, reference: nn.Layer, candidate: nn.Layer, example: Batch) -> None:
    """Raise unless the candidate takes the reference's inputs, and scores as many classes."""
    (old,) = run(reference, [example])
    try:
        (new,) = run(candidate, [example])
    except ValueError as error:
        raise ValueError(
            f"the candidate failed on {describe(example.inputs)}, which the reference takes; both "
            f"need the same inputs.\n{error.__cause__}"
        ) from error
    for task in (task for task in judge.tasks if task.classes and task.outputs[0] < len(new)):
        shapes = [list(side[task.outputs[0]].shape) for side in (old, new)]
        if len(shapes[0]) != len(shapes[1]) or shapes[0][task.axis] != shapes[1][task.axis]:
            raise ValueError(
                f"the reference gives scores of shape {shapes[0]}, and the candidate {shapes[1]}"
            )


def _model_of(given: nn.Layer | files.PathLike, stack: ExitStack) -> nn.Layer:
    """Return an exported model in its runtime, or a copy of a layer in eval mode."""
    if isinstance(given, (str, os.PathLike)):
        given = serving.opened(files.as_path(given))
    if isinstance(given, Served):
        if isinstance(given, Predictor) and given.needs_kernels:
            load_kernels()
        return given
    if not isinstance(given, nn.Layer):
        raise TypeError(f"expected a layer or an exported model's path, got {type(given).__name__}")
    return stack.enter_context(inference_copy(given))
