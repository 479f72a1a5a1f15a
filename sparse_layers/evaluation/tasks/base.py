"""What every task does, and how much a changed answer counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..._utils.arrays import Array

_STEEPNESS = 32  # fitted to the labelled losses of PP-OCRv4 on lines that no benchmark tests on


@dataclass(frozen=True)
class Task:
    """A way to read some of a model's outputs as answers, and to count those that are lost.

    Attributes:
        name: What `metric=` calls the task.
        unit: What its drop is a share of.
        is_counted: Whether units are kept or lost one by one, so that few of them say little.
        outputs: The positions of the outputs that it reads.
        axis: The axis of the classes or channels in its main output.
        classes: How many classes there are, if the outputs show that.
        is_logits: Whether scores have yet to pass a softmax or a sigmoid.
        is_weighed: Whether a changed answer counts by `cost_of_change`. If not, it counts whole.
        sharpness: What its logits are multiplied by first, if the model is never sure.
        is_time_major: Whether the samples lie along the second axis.
    """

    name: ClassVar[str]
    unit: ClassVar[str]
    is_counted: ClassVar[bool] = True

    outputs: tuple[int, ...]
    axis: int = -1
    classes: int | None = None
    is_logits: bool = False
    is_weighed: bool = False
    sharpness: float = 1
    is_time_major: bool = False

    def answers(self, outputs: Sequence[Array], real: Array | None) -> list[Any]:
        """Return what `lost` needs of each sample, from all outputs on a batch."""
        output = np.atleast_1d(outputs[self.outputs[0]])
        output = output[..., None] if output.ndim == 1 and output.dtype.kind == "f" else output
        output = output.swapaxes(0, 1) if self.is_time_major else output
        output = np.moveaxis(output, self.axis, -1) if output.dtype.kind == "f" else output
        if real is not None and output.shape[: real.ndim] == real.shape:
            return [self.answer(sample[flags]) for sample, flags in zip(output, real)]
        if real is not None and len(output) == real.size != len(real):  # a row for each token
            output = output[real.ravel()]
        return list(map(self.answer, output))

    def answer(self, sample: Array) -> Any:
        """Return the answer in one sample's output, whose classes or channels are last."""
        raise NotImplementedError

    def lost(self, new: Any, old: Any) -> tuple[Any, Any]:
        """Return the units that one sample has lost, and those that it had.

        Each may be an array with an entry for each class, whose shares are then averaged.
        """
        raise NotImplementedError

    def classes_in(self, answer: Any) -> Array:
        """Return the classes that an answer holds."""
        return np.empty(0, int)

    def cost_of_change(self, own: Any, other: Any) -> Any:
        """Return the accuracy that a changed answer should cost, from 0 to 1.

        The dense model gave its own answer the probability `own`, and the new one `other`. Their
        difference is the cost if those probabilities are right. They are too low for long answers,
        so an answer that is far less likely than the model's own costs nearly all in any case.
        """
        if not self.is_weighed:
            return np.ones(np.shape(own))
        return np.maximum(own - other, cost_of_ratio(own, other))

    def __str__(self) -> str:
        plain = ", by plain agreement" if self.is_counted and not self.is_weighed else ""
        first = ", with the channels first" if self.axis == 1 else ""
        return f"{self.name} ({self.unit}{plain}{first})"


def cost_of_ratio(own: Any, other: Any) -> Any:
    """Return nearly 1 if `other` is a small part of `own`, and nearly 0 from a tenth of it on."""
    return (1 - np.minimum(other / np.maximum(own, np.finfo(float).tiny), 1)) ** _STEEPNESS


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def softmax(logits: Array) -> Array:
    """Return the softmax along the last axis. A row that holds NaN or infinity gives NaN."""
    with np.errstate(invalid="ignore"):
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def class_chances(scores: Array, is_logits: bool, sharpness: float = 1) -> Array:
    """Return the classes' probabilities along the last axis. A single score is that of yes."""
    if scores.shape[-1] == 1:
        scores = np.concatenate([np.zeros_like(scores) if is_logits else 1 - scores, scores], -1)
    if is_logits:
        return softmax(sharpness * scores)
    return scores if sharpness == 1 else softmax(sharpness * np.log(scores.clip(min=1e-30)))
