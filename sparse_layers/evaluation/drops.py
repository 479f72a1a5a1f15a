"""What a model loses against a dense one in its task's own unit, with an upper bound."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import ceil, inf, sqrt
from typing import Any, NamedTuple

import numpy as np
from paddle import nn

from .._utils.arrays import Array
from ..data.batches import Batch, count_samples, first_samples, shuffled
from .running import check_has_outputs, run
from .tasks.base import Task
from .tasks.outputs import Output
from .tasks.reading import tasks_for

Answers = list[list[Any]]  # on one batch: for each task, each sample's answer

_Z = 1.2816  # the 90% quantile of the normal distribution
_NONE_SEEN = 2.31  # events that are still likely, at 90%, if none was seen
_FEWEST_READ, _READ_SAMPLES, _READ_VALUES = 8, 128, 2**24  # from which the task is read
_FEWEST_IN_GROUP, _BOUNDED_GROUP = 2, 1000  # samples
_BLIND = 0.01


class Drop(NamedTuple):
    """The loss in the task and the group of samples that fare worst.

    Attributes:
        estimate: The share of the task's units that should be lost.
        bound: What `max_drop` is held against: the largest of the one-sided 90% upper bounds for
            all the data and for each large group, and of the estimates for the small groups.
        overall: The estimate and the bound for all the data.
        group: The data file or input size that `bound` is of; None for all the data.
        by_group: The estimate for each of those, if there are several.
    """

    estimate: float
    bound: float
    task: Task
    samples: int
    overall: tuple[float, float]
    group: str | None
    by_group: dict[str, float]

    def __str__(self) -> str:
        estimate, bound = self.overall
        text = (
            f"the drop is {estimate:.2%} of {self.task.unit}, and at most {bound:.2%} with 90% "
            f"confidence ({self.samples} samples)"
        )
        if self.group is None:
            return text
        own = self.by_group[self.group]
        return f"{text}; on {self.group} it is {own:.2%}, and the verdict takes {self.bound:.2%}"


class Judge:
    """Reads the tasks from a dense model's outputs, and measures other models' drop in them.

    Args:
        metric: One of `METRICS`.
        batches: Data, of which a few samples are run to read the tasks.
        max_drop: The metric must see at least this much if each sample got another's answer.

    Raises:
        ValueError: If the outputs are ambiguous, or a named metric could not see a loss.
    """

    def __init__(
        self, metric: str, dense: nn.Layer, batches: Sequence[Batch], max_drop: float = 0
    ) -> None:
        self._dense, outputs, size = dense, [], 0
        batches = first_samples(shuffled(batches), _READ_SAMPLES)
        for batch, found in zip(batches, run(dense, batches)):
            check_has_outputs(found)
            outputs.append(found)
            size += batch.size + sum(array.size for array in found)
            if size > _READ_VALUES and count_samples(batches[: len(outputs)]) >= _FEWEST_READ:
                break
        batches = batches[: len(outputs)]
        self.tasks = tasks_for(metric, batches, outputs)
        self._outputs, self.units_per_sample = len(outputs[0]), inf
        for index, task in enumerate(self.tasks):
            answers = [a for o, b in zip(outputs, batches) for a in task.answers(o, b.real)]
            lost, units = _table([task.lost(*pair) for pair in zip(answers[1:] + answers, answers)])
            if task.is_counted:
                each = units.sum(axis=0).max() / count_samples(batches)
                self.units_per_sample = min(self.units_per_sample, each)
            if len(answers) >= _FEWEST_READ and _estimate(lost, units) <= max(max_drop, _BLIND):
                arrays = [found[task.outputs[0]] for found in outputs]
                self.tasks[index] = _instead_of(
                    task, metric, Output(task.outputs[0], arrays, batches)
                )
        if not any(task.is_counted for task in self.tasks):
            self.units_per_sample = inf

    def __str__(self) -> str:
        """Say how the outputs are read."""
        text = "the outputs are read as " + " and ".join(dict.fromkeys(map(str, self.tasks)))
        read = {index for task in self.tasks for index in task.outputs}
        rest = [index for index in range(self._outputs) if index not in read]
        return text + (f", without the outputs at {rest}" if rest else "")

    def samples_needed(self, max_drop: float) -> float:
        """Return the fewest samples whose bound can be within `max_drop`, if nothing is lost."""
        units = max_drop * self.units_per_sample
        return max(2, ceil(_NONE_SEEN / units)) if units > 0 else inf

    def answers(self, batches: Sequence[Batch], model: nn.Layer | None = None) -> Iterator[Answers]:
        """Yield a model's answers on each batch; by default, the dense model's."""
        for batch, outputs in zip(batches, run(self._dense if model is None else model, batches)):
            if len(outputs) <= max(max(task.outputs) for task in self.tasks):
                raise ValueError(
                    f"the model returns {len(outputs)} tensors, fewer than the dense one"
                )
            yield [task.answers(outputs, batch.real) for task in self.tasks]

    def drop(
        self,
        model: nn.Layer,
        batches: Sequence[Batch],
        expected: Iterable[Answers] | None = None,
        later_samples: int | None = None,
    ) -> Drop:
        """Return what a model loses on these batches.

        Args:
            expected: The dense model's `answers` on them. By default, it runs alongside.
            later_samples: The size of a later test, if the bound is to foretell that one's.
        """
        counts: list[list[tuple[Any, Any]]] = [[] for _ in self.tasks]
        groups: list[dict[str, list[int]]] = [defaultdict(list) for _ in self.tasks]
        expected = self.answers(batches) if expected is None else expected
        for batch, actual, dense in zip(batches, self.answers(batches, model), expected):
            for task, new, old, found, members in zip(self.tasks, actual, dense, counts, groups):
                for group in batch.groups:
                    members[group] += range(len(found), len(found) + len(old))
                if len(new) == len(old):
                    found += map(task.lost, new, old)
                else:
                    found += [(task.lost(answer, answer)[1],) * 2 for answer in old]
        samples = count_samples(batches)
        scale = samples / (later_samples or samples)
        drops = (_drop_of(*each, samples, scale) for each in zip(self.tasks, counts, groups))
        return max(drops, key=lambda drop: drop.bound)

    def missed_classes(self, answers: Sequence[Answers]) -> tuple[int, int] | None:
        """Return how many classes such data reaches, and how many there are, if it misses most.

        Classes that more of the same data would reach count too, by Chao's estimate.
        """
        for index, task in enumerate(self.tasks):
            samples = (answer for batch in answers for answer in batch[index])
            seen = Counter(label for answer in samples for label in task.classes_in(answer))
            by_count = Counter(seen.values())
            reached = len(seen) + by_count[1] * (by_count[1] - 1) // (2 * by_count[2] + 2)
            if task.classes and 2 * reached < task.classes:
                return reached, task.classes
        return None


def _instead_of(task: Task, metric: str, output: Output) -> Task:
    """Return what to count for a task in which all samples have nearly the same answer."""
    if metric == "auto" and output.is_float and task.name not in ("detector", "map"):
        return output.task("regression")
    raise ValueError(
        f"as {task}, the samples all have nearly the same answer, so metric="
        f'"{metric}" cannot see a loss; give data with more variety, or use metric="regression"'
    )


def _drop_of(
    task: Task,
    counts: list[tuple[Any, Any]],
    groups: dict[str, list[int]],
    samples: int,
    scale: float,
) -> Drop:
    lost, units = _table(counts)
    event = scale * task.is_counted
    overall = _estimate(lost, units), upper_bound(lost, units, event)
    by_group: dict[str, float] = {}
    figures: dict[str | None, tuple[float, float]] = {None: overall}
    for group, members in groups.items():
        if not _FEWEST_IN_GROUP <= len(members) < len(lost):
            continue
        own, had = lost[members], units[members]
        by_group[group] = _estimate(own, had)
        if len(members) >= _BOUNDED_GROUP:
            figures[group] = by_group[group], upper_bound(own, had, event)
        else:  # where one unlucky sample is no evidence
            own[own.sum(axis=1).argmax()] = 0
            figures[group] = (_estimate(own, had),) * 2
    name = max(figures, key=lambda group: figures[group][1])
    estimate = max(estimate for estimate, _ in figures.values())
    return Drop(estimate, max(figures[name][1], estimate), task, samples, overall, name, by_group)


def _table(counts: Sequence[tuple[Any, Any]]) -> tuple[Array, Array]:
    """Return the lost units and all units as `[samples, classes]` arrays."""
    tables = np.zeros((2, len(counts), max((np.size(lost) for lost, _ in counts), default=1)))
    for index, (lost, units) in enumerate(counts):
        tables[:, index, : np.size(lost)] = np.reshape([lost, units], (2, -1))
    return tables[0], tables[1]


def _shares(counts: Array, units: Array) -> Array:
    """Return each sample's part in the mean over the classes of `counts` as a share of `units`."""
    totals = units.sum(axis=0)
    return np.asarray(counts @ (1 / np.maximum(totals, 1)) / max(1, np.count_nonzero(totals)))


def _estimate(lost: Array, units: Array) -> float:
    return min(float(_shares(lost, units).sum()), 1)


def upper_bound(lost: Array, units: Array, event: float = 1) -> float:
    """Return a one-sided 90% bound on the share of units that is lost.

    This is the gamma interval of Fay and Feuer. It adds one more event as large as the largest
    that was seen, and at least `event` units. The variance is that between whole samples, since the
    tokens or pixels of one are lost together.
    """
    shares, count = _shares(lost, units), len(lost)
    if count < 2 and not event:  # nothing shows how samples differ
        return 1.0
    rates = lost.sum(axis=0) / np.maximum(units.sum(axis=0), 1)
    variance = np.square(shares - _shares(rates * units, units)).sum() * count / max(1, count - 1)
    unit = 1 / max(1, units.sum() / max(1, np.count_nonzero(units.sum(axis=0))))
    extra = max(shares.max(initial=0) * min(event or 1, 1), event * unit)
    if not (mean := shares.sum() + extra):
        return 0.0
    spread = sqrt(variance + extra**2) / mean / 3
    quantile = mean * (1 - spread**2 + _Z * spread) ** 3  # by Wilson and Hilferty
    return min(float(quantile), 1)
