"""Measuring what pruning each weight costs a model's outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor, nn

from .._utils.tensors import overwrite
from ..calibration.batches import Batch, samplings_for
from ..calibration.outputs import Reference
from ..calibration.statistics import Statistics, refittable_biases, why_unobservable
from ..methods.admm import admm_sweep
from ..methods.problem import Fisher
from ..model.examples import call, tensors_in
from ..model.interception import intercepting
from ..model.selectors import selector_for
from ..model.weights import Weight
from .clock import Clock
from .levels import Levels

_MEASURABLE_ERROR = 1e-4


@dataclass(frozen=True)
class Curve:
    """What one weight's sparsity costs: `gain` times the square of its own outputs' error.

    Attributes:
        gain: The divergence of the model's outputs for each unit of that square.
        errors: The layer's relative error at each of `sparsities`.
    """

    gain: float
    sparsities: tuple[float, ...]
    errors: tuple[float, ...]

    def cost(self, sparsity: float) -> float:
        """Return the cost at any sparsity. The root of the error is close to linear in it."""
        roots = np.maximum.accumulate(np.sqrt([0, *self.errors, 1]))
        return self.gain * float(np.interp(sparsity, [0, *self.sparsities, 1], roots)) ** 4


def collect_statistics(
    model: nn.Layer,
    weights: list[Weight],
    fishers: Mapping[str, Fisher],
    batches: Sequence[Batch],
    clock: Clock,
) -> tuple[dict[Weight, Statistics], dict[Weight, str]]:
    """Return each weight's statistics, from one pass, or the reason why it has none."""
    reasons = {weight: reason for weight in weights if (reason := why_unobservable(weight))}
    biases = refittable_biases(model, weights)
    found = {
        weight: Statistics(weight, biases.get(weight), fishers.get(selector_for(weight)))
        for weight in weights
        if weight not in reasons
    }
    by_layer = {use.owner.layer: found[w] for w in found for use in w.uses if use.layout}

    def observe(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        by_layer[layer].add(layer, next(tensors_in([args, kwargs]), None), None, sampling)
        return forward()

    with intercepting(by_layer, observe):
        for batch, sampling in zip(batches, samplings_for(batches)):
            clock.tick(sampling.seed / len(batches), "collecting statistics")
            call(model, batch.inputs)
    reasons |= {weight: reason for weight in found if (reason := found[weight].finish())}
    return {weight: found[weight] for weight in found if weight not in reasons}, reasons


def measure_curves(
    model: nn.Layer,
    statistics: Mapping[Weight, Statistics],
    levels: Levels,
    reference: Reference,
    clock: Clock,
) -> dict[Weight, Curve]:
    """Prune each weight on its own to a few sparsities, and compare the model's outputs."""
    curves, patterns = {}, list(map(levels.pattern, levels.measured))
    for index, (weight, own) in enumerate(statistics.items()):
        errors, gains, problem = [], [], own.problem(patterns[0])
        for solution in admm_sweep(problem, patterns):
            clock.tick(index / len(statistics), "measuring layers", weight.main_use.owner.name)
            fit = own.fit_of(solution)
            errors.append(problem.error(solution.weight) if fit else 1.0)
            if fit and errors[-1] > _MEASURABLE_ERROR:
                with _with_values([(weight.tensor, fit.values), (own.bias, fit.bias)]):
                    distance = reference.distance_of(model, power=0.5)
                gains.append(min(distance / errors[-1] ** 2, 1e20))
        # One measurement is noisy, so all of a layer's share one gain.
        seen = [gain for gain in gains if gain > 0]
        gain = float(np.exp(np.mean(np.log(seen)))) if seen else 0.0
        curves[weight] = Curve(gain, levels.measured, tuple(errors))
    return curves


@contextmanager
def _with_values(changes: Iterable[tuple[Tensor | None, Tensor | None]]) -> Iterator[None]:
    """Inside the block, each tensor that is given holds other values."""
    with ExitStack() as stack:
        for tensor, values in changes:
            if tensor is not None and values is not None:
                stack.callback(overwrite, tensor, tensor.detach().clone())
                overwrite(tensor, values)
        yield
