"""Training a private copy of a sparse model towards a dense one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, dropwhile
from math import inf
from typing import Any

import paddle
from paddle import Tensor, nn

from ..._utils.progress import Clock
from ..._utils.tensors import nonzero, overwrite
from ...calibration.inputs import InputMoments, measure_inputs
from ...calibration.samples import groups_of, is_plain
from ...calibration.statistics import refittable_biases
from ...data.batches import Batch, first_samples, shuffled
from ...data.padding import without_padding
from ...evaluation.divergence import Targets
from ...evaluation.running import outputs_of
from ...model.backward import ready_for_backward
from ...model.interception import intercepting
from ...model.weights import Weight, list_layers, list_weights
from . import adjustments
from .losses import Losses

# Calibrated weights are near an optimum, and Adam's noise undoes that at rates a few times higher.
_LOWEST_RATE = 0.005
_RATE_FACTOR, _RATE_TRIALS = 4, 5
_SCALE_SAMPLES = 16
_WARM_UP = 0.05
_CHECKS = (0.15, 0.4, 0.7, 1.0)  # shares of the run
_DIVERGED = 1.5  # times the loss at the start


class Distillation:
    """One run of distillation. Both models are copies in eval mode, without masks.

    Args:
        masks: Where each of the student's sparse weights may change.
        targets: The teacher's outputs on held-out batches.
    """

    def __init__(
        self,
        student: nn.Layer,
        teacher: nn.Layer,
        masks: Mapping[Weight, Tensor],
        batches: Sequence[Batch],
        targets: Targets,
    ) -> None:
        self._student, self._batches, self._targets = student, batches, targets
        trained, scaling = (
            _trained(student, masks, batches[0]),
            first_samples(batches, _SCALE_SAMPLES),
        )
        layers = [weight.main_use.owner.layer for weight in trained]
        self._losses = Losses(student, teacher, layers, targets.divergence)
        self._adjustments = _adjustments_for(student, trained, scaling)
        self._variables = [each.variable for each in self._adjustments]
        starts = [list(map(float, self._losses(batch))) for batch in scaling]
        self._start = [sum(terms) / len(starts) or 1 for terms in zip(*starts)]

    def run(self, epochs: int, clock: Clock) -> tuple[float, float]:
        """Train for `epochs`, and leave the student at its best held-out loss.

        Returns:
            That loss before and after.
        """
        best, kept = (before := self._targets.distance_of(self._student)), None
        optimizer, rate, checks = self._new_optimizer(), self._first_rate(), list(_CHECKS)
        total, share = epochs * len(self._batches), 0.0
        order = chain.from_iterable(shuffled(self._batches, epoch) for epoch in range(epochs))
        for step, batch in enumerate(order, 1):
            clock.show(share, "distilling", f"held-out loss {best:.3g}")
            optimizer.set_lr(rate * min(step / (1 + _WARM_UP * total), 1 - share))
            self._backward(batch)
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
            share = step / total
            if share < checks[0]:
                continue
            with self._adjusted(with_gradients=False):
                loss = self._targets.distance_of(self._student)
            if loss < best:
                best, kept = loss, [variable.detach().clone() for variable in self._variables]
            elif loss > _DIVERGED * before:
                self._set_variables(kept)
                optimizer, rate = self._new_optimizer(), rate / _RATE_FACTOR
            checks = [check for check in checks if check > share]
        if kept:
            self._set_variables(kept)
            adjustments.commit(self._adjustments)
        return before, best

    def _first_rate(self) -> float:
        """Return the lowest rate, or a higher one if one batch's long step also helps another."""
        self._backward(self._batches[0])
        signs = [paddle.zeros_like(v) if v.grad is None else v.grad.sign() for v in self._variables]
        for variable in self._variables:
            variable.clear_gradient(set_to_zero=False)
        step, lowest = _LOWEST_RATE, inf
        for _ in range(_RATE_TRIALS):
            self._set_variables([-step * sign for sign in signs])
            with self._adjusted(with_gradients=False):
                loss = float(self._losses(self._batches[-1])[1])
            if not loss < lowest:
                break
            step, lowest = _RATE_FACTOR * step, loss
        self._set_variables(None)
        # Momentum carries a step on, so stay one factor below the best single step.
        return max(_LOWEST_RATE, step / _RATE_FACTOR**2)

    def _backward(self, batch: Batch) -> None:
        with ready_for_backward(self._student), self._adjusted(with_gradients=True):
            # The logarithm keeps one unusual batch from swamping the others.
            terms = zip(self._losses(batch, with_gradients=True), self._start)
            loss = paddle.add_n([(term / start).log1p() for term, start in terms])
            if not loss.stop_gradient:
                loss.backward()

    @contextmanager
    def _adjusted(self, with_gradients: bool) -> Iterator[None]:
        changes = adjustments.adjusted(self._student, self._adjustments)
        with paddle.set_grad_enabled(with_gradients), changes:
            yield

    def _new_optimizer(self) -> Any:
        return paddle.optimizer.Adam(0.0, beta2=0.99, epsilon=1e-12, parameters=self._variables)

    def _set_variables(self, values: list[Tensor] | None) -> None:
        for index, variable in enumerate(self._variables):
            overwrite(variable, values[index] if values else paddle.zeros_like(variable))


def _trained(model: nn.Layer, masks: Mapping[Weight, Tensor], batch: Batch) -> dict[Weight, Tensor]:
    """Return the weights to train, in the order in which they run, and where each may change.

    Dense products after the first sparse one can make up for it. Earlier ones are left alone, so
    that the backward pass can stop there.
    """
    order = []

    def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        order.append(layer)
        return forward()

    with intercepting(model.sublayers(include_self=True), record):
        outputs_of(model, batch)
    sparse = {weight.main_use.owner.layer: weight for weight in masks}
    weights = {w.main_use.owner.layer: w for w in list_weights(list_layers(model)) if _is_free(w)}
    weights |= sparse
    later = [weights[s] for s in dropwhile(lambda s: s not in sparse, order) if s in weights]
    return {w: masks[w] if w in masks else nonzero(w.tensor.detach()) for w in (*later, *masks)}


def _is_free(weight: Weight) -> bool:
    """Whether a weight is trainable, and belongs to one Linear or ungrouped convolution."""
    layer, *others = dict.fromkeys(use.owner.layer for use in weight.uses)
    is_product = not others and is_plain(layer) and groups_of(layer) == 1
    return is_product and not (weight.obstacle() or weight.tensor.stop_gradient)


def _adjustments_for(
    model: nn.Layer, masks: Mapping[Weight, Tensor], batches: Sequence[Batch]
) -> list[adjustments.Adjustment]:
    """Return the adjustments of these weights and of their biases."""
    moments = {weight: InputMoments() for weight in masks}
    by_layer = {use.owner.layer: moments[w] for w in masks for use in w.uses if use.layout}
    for batch in batches:
        measure_inputs(model, batch.inputs, by_layer, partial(without_padding, real=batch.real))
    biases = refittable_biases(model, list(masks))
    found = (adjustments.for_weight(w, masks[w], biases.get(w), moments[w]) for w in masks)
    return list(chain.from_iterable(found))
