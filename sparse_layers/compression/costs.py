"""Measuring what pruning each weight costs a model's outputs, and what it saves in time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np
from paddle import nn

from .._utils.progress import Clock
from .._utils.tensors import holding
from ..calibration.fisher import measure_fishers
from ..calibration.memory import within_memory
from ..calibration.statistics import Statistics, collect_statistics
from ..data.batches import Batch, first_samples
from ..deploy.kernels.profile import Profile
from ..evaluation.divergence import Targets
from ..methods.admm import admm_sweep
from ..methods.problem import Fisher
from ..model.weights import Weight
from ..patterns import NM, Block, Channels, Pattern, Unstructured
from .plan import Option

_MEASURABLE_ERROR = 1e-4
_STEPS = 20
_MEASURED = (0.4, 0.7, 0.9)
# Shares of the whole time: for one pass over the calibration data, and for all layers' passes.
_FOR_A_PASS, _FOR_MEASURING = 0.02, 0.1
_ENOUGH_SAMPLES, _MEASURED_SAMPLES = 4096, 64
_MEMORY = 2**31  # bytes, for the activations of a small model
_TIMED = (0.3, 0.6, 0.9)
# Pruning for less than this share of the model's time risks accuracy for a gain within the noise.
_LEAST_SAVING = 0.002


class Levels:
    """The patterns that differ from one pattern only in their sparsity.

    Attributes:
        offered: The sparsities that a layer may get, in rising order.
        measured: The few of those at which layers are measured.
        is_continuous: Whether the sparsities between the offered ones exist too.
    """

    def __init__(self, like: Pattern) -> None:
        self._like, self.is_continuous = like, not isinstance(like, NM)
        steps = like.m if isinstance(like, NM) else _STEPS
        self.offered = tuple(step / steps for step in range(1, steps))
        nearest = {min(self.offered, key=lambda s: abs(s - wanted)) for wanted in _MEASURED}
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

    def cost(self, sparsity: float) -> float:
        """Return the cost at any sparsity. The root of the error is close to linear in it."""
        roots = np.maximum.accumulate(np.sqrt([0, *self.errors, 1]))
        return self.gain * float(np.interp(sparsity, [0, *self.sparsities, 1], roots)) ** 4


def measure_curves(
    model: nn.Layer,
    statistics: Mapping[Weight, Statistics],
    levels: Levels,
    targets: Targets,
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
                with holding([(weight.tensor, fit.values), (own.bias, fit.bias)]):
                    distance = targets.distance_of(model, power=0.5)
                gains.append(min(distance / errors[-1] ** 2, 1e20))
        # One measurement is noisy, so all of a layer's share one gain.
        seen = [gain for gain in gains if gain > 0]
        gain = float(np.exp(np.mean(np.log(seen)))) if seen else 0.0
        curves[weight] = Curve(gain, levels.measured, tuple(errors))
    return curves


class Measurements(NamedTuple):
    """What the search knows of a model before its first trial.

    Attributes:
        options: The ways to run each weight that a kernel can take. Their savings are seconds.
        fishers: For calibrating those weights.
        batches: As many as there is time to calibrate each trial on.
    """

    options: dict[Weight, list[Option]]
    fishers: dict[str, Fisher]
    batches: list[Batch]


def measure_options(
    profile: Profile,
    weights: Sequence[Weight],
    batches: Sequence[Batch],
    seconds: float,
    levels: Levels,
    clock: Clock,
) -> Measurements:
    """Measure these weights of a profile's own model, whose best time so far is `seconds`."""
    model = profile.model
    errors = {w: profile.of(w).int8_error for w in weights if not profile.of(w).obstacle}
    usable = [w for w in errors if not profile.is_int8 or errors[w] not in (None, inf)]
    used, held = [], within_memory(model, first_samples(batches, _ENOUGH_SAMPLES), _MEMORY)
    for batch in clock.at_most(_FOR_A_PASS * clock.limit, held):
        clock.tick(0, "reading the data")
        used.append(batch)
    fishers = measure_fishers(model, usable, used, clock.tick)
    statistics, _ = collect_statistics(model, usable, fishers, used, clock)
    runs = max(1, len(statistics) * len(levels.measured))
    probes = first_samples(used, _MEASURED_SAMPLES)
    targets = Targets(model, clock.at_most(_FOR_MEASURING * clock.limit / runs, probes))
    curves, options = measure_curves(model, statistics, levels, targets, clock), {}
    for index, (weight, curve) in enumerate(curves.items()):
        clock.tick(index / len(curves), "timing kernels")
        times = profile.times(weight, [None, *map(levels.pattern, _TIMED)])
        options[weight] = _options(curve, errors[weight], levels, times, seconds)
    clock.note(f"measured {len(options)} weights")
    return Measurements(options, fishers, used)


def _options(
    curve: Curve, int8_error: float | None, levels: Levels, times: list[float], total: float
) -> list[Option]:
    """Return a weight's options from its times. Without an error, none is int8."""
    is_int8 = int8_error is not None
    dense, unpruned, *pruned = times
    slope, intercept = np.polyfit(_TIMED, pruned, 1)
    rounding = curve.gain * (int8_error or 0) ** 2
    to_beat = (min(dense, unpruned) if is_int8 else dense) - _LEAST_SAVING * total
    return [Option(0, dense - unpruned, rounding, True)] * is_int8 + [
        Option(s, dense - intercept - slope * s, rounding + curve.cost(s), is_int8)
        for s in levels.offered
        if s >= (_TIMED[0] if is_int8 else 0.5) and slope < 0 and intercept + slope * s < to_beat
    ]
