"""Measuring what each way to run a layer costs the outputs, and saves in time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
from paddle import nn

from ..calibration.batches import Batch
from ..calibration.fisher import measure_fishers
from ..calibration.outputs import reference_for
from ..calibration.splitting import first_samples
from ..methods.problem import Fisher
from ..model.examples import call
from ..model.weights import Weight
from ..reporting import LayerReport
from .allocation import Option
from .clock import Clock
from .costs import Curve, collect_statistics, measure_curves
from .kernel_times import KernelTimer
from .levels import Levels

# Shares of the whole time: for one pass over the calibration data, and for all layers' passes.
_FOR_A_PASS, _FOR_MEASURING = 0.02, 0.1
_ENOUGH_SAMPLES, _MEASURED_SAMPLES = 4096, 64
_TIMED = (0.3, 0.6, 0.9)
# Pruning for less than this share of the model's time risks accuracy for a gain within the noise.
_LEAST_SAVING = 0.002

Int8Report = Mapping[tuple[str, str], LayerReport]  # by layer and weight; empty for float32


class Survey(NamedTuple):
    """What the search knows of a model before its first trial.

    Attributes:
        options: The ways to run each weight that a kernel can take. Their savings are seconds.
        fishers: For calibrating those weights.
        batches: As many as there is time to calibrate each trial on.
    """

    options: dict[Weight, list[Option]]
    fishers: dict[str, Fisher]
    batches: list[Batch]


def survey(
    model: nn.Layer,
    weights: Sequence[Weight],
    batches: Sequence[Batch],
    example: Any,
    seconds: float,
    int8: Int8Report,
    levels: Levels,
    clock: Clock,
) -> Survey:
    """Measure these weights of a private copy, whose best time on `example` so far is `seconds`."""
    timer = KernelTimer(model, example, weights)
    errors = {w: entry.int8_error for w in timer.weights if (entry := int8.get(key_of(w)))}
    usable = [w for w in timer.weights if not int8 or errors.get(w) not in (None, inf)]
    used = []
    for batch in clock.at_most(_FOR_A_PASS * clock.limit, first_samples(batches, _ENOUGH_SAMPLES)):
        clock.tick(0, "reading the data")
        call(model, batch.inputs)
        used.append(batch)
    fishers = measure_fishers(model, usable, used, clock.tick)
    statistics, _ = collect_statistics(model, usable, fishers, used, clock)
    runs = max(1, len(statistics) * len(levels.measured))
    probes = first_samples(used, _MEASURED_SAMPLES)
    reference = reference_for(model, clock.at_most(_FOR_MEASURING * clock.limit / runs, probes))
    curves, options = measure_curves(model, statistics, levels, reference, clock), {}
    for index, (weight, curve) in enumerate(curves.items()):
        clock.tick(index / len(curves), "timing kernels")
        times = timer.times(weight, [None, *map(levels.pattern, _TIMED)], bool(int8))
        options[weight] = _options(curve, errors.get(weight), levels, times, seconds)
    clock.progress.note(f"measured {len(options)} weights")
    return Survey(options, fishers, used)


def key_of(weight: Weight) -> tuple[str, str]:
    return weight.main_use.owner.name, weight.main_use.attribute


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
