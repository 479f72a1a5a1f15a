"""Measuring what pruning each weight costs a model's outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from paddle import nn

from .._utils.arrays import Array
from .._utils.progress import Clock
from .._utils.tensors import holding
from ..calibration.statistics import Fit, Statistics
from ..evaluation.divergence import Targets
from ..methods.admm import admm_sweep
from ..model.weights import Weight
from ..patterns import NM, Block, Channels, Pattern, Unstructured

_MEASURABLE_ERROR = 1e-4
_STEPS = 20


class Levels:
    """The patterns that differ from one pattern only in their sparsity.

    Attributes:
        offered: The sparsities that a layer may get, in rising order.
        measured: The few of those at which layers are measured.
        is_continuous: Whether the sparsities between the offered ones exist too.
    """

    def __init__(self, like: Pattern, measured: Sequence[float] = (0.4, 0.7, 0.9)) -> None:
        self._like, self.is_continuous = like, not isinstance(like, NM)
        steps = like.m if isinstance(like, NM) else _STEPS
        self.offered = tuple(step / steps for step in range(1, steps))
        nearest = {min(self.offered, key=lambda s: abs(s - wanted)) for wanted in measured}
        self.measured = self.offered if steps <= 4 else tuple(sorted(nearest))

    def pattern(self, sparsity: float) -> Pattern:
        like = self._like
        if isinstance(like, NM):
            return NM(round(like.m * (1 - sparsity)), like.m, transposable=like.transposable)
        if isinstance(like, Channels):
            return Channels(sparsity, multiple=like.multiple)
        return Block(sparsity, like.shape) if isinstance(like, Block) else Unstructured(sparsity)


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

    def cost(self, sparsity: float | Array) -> Array:
        """Return the cost at any sparsity. The root of the error is close to linear in it."""
        roots = np.maximum.accumulate(np.sqrt([0, *self.errors, 1]))
        return np.asarray(self.gain * np.interp(sparsity, [0, *self.sparsities, 1], roots) ** 4)


def measure_curves(
    model: nn.Layer,
    statistics: Mapping[Weight, Statistics],
    levels: Levels,
    targets: Targets,
    clock: Clock,
    keep: Callable[[Weight, Fit], object] = lambda weight, fit: None,
) -> dict[Weight, Curve]:
    """Prune each weight on its own to a few sparsities, and compare the model's outputs.

    Args:
        keep: Is given each weight's fit at the lowest of those sparsities.
    """
    curves, patterns = {}, list(map(levels.pattern, levels.measured))
    for index, (weight, own) in enumerate(statistics.items()):
        errors, gains, problem = list[float](), [], own.problem(patterns[0])
        for solution in admm_sweep(problem, patterns):
            clock.tick(index / len(statistics), "measuring layers", weight.main_use.owner.name)
            fit = own.fit_of(solution)
            if fit and not errors:
                keep(weight, fit)
            errors.append(problem.error(solution.weight) if fit else 1.0)
            if fit and errors[-1] > _MEASURABLE_ERROR:
                with holding([(weight.tensor, fit.values), (own.bias, fit.bias)]):
                    distance = targets.distance_of(model, power=0.5)
                gains.append(min(distance / errors[-1] ** 2, 1e20))
        # One measurement is noisy, so all of a layer's share one gain.
        seen = [gain for gain in gains if gain > 0]
        gain = float(np.exp(np.mean(np.log(seen)))) if seen else 0.0
        curves[weight] = Curve(gain, levels.measured, tuple(errors))
    return curves
