"""The search of `compress`: prune to a setting, verify it, and let the score place the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from paddle import nn

from .._utils.progress import Clock
from ..model.weights import Weight
from .applying import calibrated, from_statistics, to_ship
from .measuring import CHANNELS, Measurements, Scope
from .parts import sparsity_of
from .plan import Options, Setting, Way, first_trial, next_trial
from .scoring import FunctionScorer, TaskScorer
from .verification import Verifier

_MOST_TRIALS, _FINALISTS = 8, 3
_AIM, _LAST_AIM = 0.8, 0.65  # of the allowed drop; the second if no trial holds and time is short
_UNIFORM_CHANNELS = replace(CHANNELS, sparsity=0.25)
# The line favours the costs that were measured too low, so it reaches the uniform model's drop at
# this share of that model's cost.
_OPTIMISM = 0.6
# What shrinking or the user's metric may raise, if the model must keep its class or its sizes.
_SHRINKING_ERRORS = (AttributeError, RuntimeError, TypeError, ValueError)


class Trial(NamedTuple):
    """A copy of the model with masks, and that copy as it would be shipped."""

    name: str
    setting: Setting
    sparse: nn.Layer
    fast: nn.Layer


@dataclass(eq=False)
class Search:
    """Looks for the fastest setting that holds, for as long as there is time.

    Attributes:
        unrounded: The weights that dense int8 left in float32.
        int8_drop: What that model loses.
        held: The fastest few trials that may hold. Their times and verdicts are still to come.
        ran_out: Whether the time ran out before the search had settled.
    """

    scope: Scope
    unrounded: Sequence[Weight]
    int8_drop: float
    verifier: Verifier
    clock: Clock
    held: Sequence[Trial] = ()
    ran_out: bool = True

    def __post_init__(self) -> None:
        self.found = Measurements(self.scope, self.clock)
        self._count = 0

    def run(self, scorer: TaskScorer | FunctionScorer) -> None:
        """Search, or raise `OutOfTime`. The cheap steps come first."""
        found, max_drop = self.found, self.verifier.max_drop
        found.collect(scorer.to_fit, scorer.to_probe)
        found.measure_layers(min(candidate.seconds for candidate in self.verifier.candidates))
        if 2 * self.int8_drop <= max_drop:
            found.settle_int8(self.unrounded)
        uniform = self._try_uniform() if self.scope.levels else None
        found.measure_channels()
        uniform = uniform if self.scope.levels else self._try_uniform()
        found.choose_solver(scorer.to_probe)
        found.release()
        while not self._follow(found.options(), uniform):
            self.clock.note("going on with all channels")

    def _try_uniform(self) -> tuple[float, float] | None:
        """Try one mild sparsity wherever it saves time, and return its cost and its drop."""
        options, levels = self.found.options(), self.scope.levels
        ways = self._ways(options, levels.measured[0] if levels else 0)
        setting = options.setting(
            ways, {g: _UNIFORM_CHANNELS.uniform_count(g) for g in options.groups}
        )
        if not setting.is_pruned:
            return None
        drop = self._verify("uniform", setting, from_statistics(setting, self.found))
        return None if drop is None else (_OPTIMISM * setting.cost, drop)

    def _ways(self, options: Options, sparsity: float) -> dict[Weight, Way]:
        """Return dense int8's way for each weight, with this sparsity where that is on offer."""
        ways = {}
        for weight, own in options.layers.items():
            offered = [way for way in own.ways if way.sparsity in (0, sparsity)]
            ways[weight] = offered[0 if weight in self.unrounded else -1]
        return ways

    def _follow(self, options: Options, uniform: tuple[float, float] | None) -> bool:
        """Run trials along the best settings. Return False if the model could not be shrunk."""
        clock, max_drop = self.clock, self.verifier.max_drop
        start, *line = options.line()
        known = [trial.setting for trial in self.held]
        known += [options.setting(self._ways(options, 0))] * (self.int8_drop <= max_drop)
        start = min([start, *known], key=lambda setting: setting.seconds)
        settings = [start, *(setting for setting in line if setting.seconds < start.seconds)]
        cost, drop = uniform or (settings[len(settings) // 2].cost, max_drop)
        growth = (_LAST_AIM * max_drop + 1e-12) / min(max(drop, 0.1 * max_drop, 1e-12), 1e6)
        index, drops = first_trial(settings, cost * growth), dict[int, float]()
        while index is not None:
            found, duration = self._try(settings[index])
            if found is None:
                return False
            drops[index] = found
            aim = _AIM if self.held or clock.left > 2 * duration else _LAST_AIM
            is_last = self._count >= _MOST_TRIALS
            index = None if is_last else next_trial(settings, drops, max_drop, aim)
            if clock.left < duration:
                break
        self.ran_out = index is not None
        return True

    def _try(self, setting: Setting) -> tuple[float | None, float]:
        """Calibrate to a setting, and return what `_verify` does and the seconds before that."""
        self._count, began = self._count + 1, self.clock.elapsed
        sparse = calibrated(setting, self.found)
        duration = self.clock.elapsed - began
        return self._verify(f"trial {self._count}", setting, sparse), duration

    def _verify(self, name: str, setting: Setting, sparse: nn.Layer) -> float | None:
        """Add a candidate and return its drop, or None if it fails once it is shrunk."""
        # The setting has weighed int8's error in each measured layer.
        float32 = [weight for weight, way in setting.ways.items() if not way.is_int8]
        float32 += [weight for weight in self.unrounded if weight not in setting.ways]
        try:
            fast = to_ship(sparse, self.scope, float32)
            drop = self.verifier.add(name, fast, sparsity_of(fast, self.scope.weights))
        except _SHRINKING_ERRORS as error:
            if not setting.cuts_channels:
                raise
            cause = error.__cause__ or error
            self.found.why_uncut = f"the shrunk model failed. {type(cause).__name__}: {cause}"
            return None
        if drop <= self.verifier.max_drop:
            for old in self.held[: 1 - _FINALISTS]:
                self.verifier.forget(old.name)
            self.held = [*self.held[1 - _FINALISTS :], Trial(name, setting, sparse, fast)]
        return drop
