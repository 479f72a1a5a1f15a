"""The search of `compress`: prune to a setting, judge it, and let the score place the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf, prod
from typing import Any, NamedTuple

from paddle import nn

from .._paddle import threads
from .._utils.copying import deep_copy
from .._utils.tensors import count, nonzero, overwrite
from ..calibration import calibrate
from ..calibration.batches import Batch
from ..deploy.kernels import accelerate
from ..methods import SOLVERS, as_method
from ..model.backward import BACKWARD_ERRORS
from ..model.copies import matching_weights
from ..model.masking import apply_masks
from ..model.plan import Allocation, make_plan
from ..model.selectors import selector_for
from ..model.weights import Weight, list_layers
from ..patterns import EXISTING
from ..pruning import masks_for_plan
from .allocation import Option
from .clock import Clock
from .contest import Contest
from .distilling import distill_within
from .frontier import Frontier
from .levels import Levels
from .options import Int8Report, Survey, key_of, survey

_MOST_TRIALS, _MOST_EPOCHS = 8, 4
_AIM, _LAST_AIM = 0.85, 0.7  # of the allowed drop; the second if no trial holds and time is short
_NEAR_MISS = 1.5  # times the allowed drop; distilling seldom wins back more


class Trial(NamedTuple):
    """A copy of the model with masks, and its accelerated copy."""

    name: str
    setting: Mapping[Weight, Option]
    sparse: nn.Layer
    fast: nn.Layer

    @property
    def is_pruned(self) -> bool:
        return any(option.sparsity for option in self.setting.values())


class Search:
    """Looks for the fastest setting that holds, for as long as there is time.

    Args:
        model: A copy without masks, which every trial starts from.
        weights: Its weights that may be pruned.
        masked: Its weights that had masks, which they keep unless they are pruned again.

    Attributes:
        held: The fastest trials that have held, at most two, since their times are not final.
        ran_out: Whether the time ran out before the search had settled.
        has_gradients: False if the model's backward pass has failed, or reached no layer.
    """

    def __init__(
        self,
        model: nn.Layer,
        weights: list[Weight],
        masked: Sequence[Weight],
        int8: Int8Report,
        levels: Levels,
        contest: Contest,
        clock: Clock,
    ) -> None:
        self._model, self._weights, self._masked, self._int8 = model, weights, masked, int8
        self._levels, self._contest, self._clock = levels, contest, clock
        self.held: list[Trial] = []
        self.ran_out = self.has_gradients = True

    def run(self, batches: Sequence[Batch], exponent: float) -> None:
        """Search, or raise `OutOfTime`. The drop should grow as the cost to `exponent`."""
        clock, contest, start = self._clock, self._contest, self._clock.elapsed
        seconds = min(candidate.seconds for candidate in contest.candidates)
        facts = contest.example, seconds, self._int8, self._levels, clock
        found = survey(self._model, self._weights, batches, *facts)
        self.has_gradients = bool(found.fishers) or len(found.options) < 2
        saved = sum(max(0, own[0].saving) for own in found.options.values() if self._int8)
        frontier = Frontier(found.options, seconds + saved)
        duration, near_miss = (clock.elapsed - start) / 2, None  # a guess, until a trial shows it
        for number in range(1, _MOST_TRIALS + 1):
            aim = _AIM if self.held or clock.left > 2 * duration else _LAST_AIM
            if (moves := frontier.next_trial(contest.max_drop, aim, exponent)) is None:
                self.ran_out = False
                break
            if number > 1 and clock.left < duration:
                break
            start, setting = clock.elapsed, frontier.setting(moves)
            sparse = self._pruned(setting, found)
            duration = clock.elapsed - start
            drop = self._judge(f"trial {number}", setting, sparse)
            frontier.record(moves, drop)
            if contest.max_drop < drop <= _NEAR_MISS * contest.max_drop:
                near_miss = f"trial {number}, distilled", setting, sparse
            del sparse
        else:
            self.ran_out = False
        del found
        if near_miss and any(option.sparsity for option in near_miss[1].values()):
            threads.release_memory()
            try:
                has_gained = distill_within(near_miss[2], self._model, batches, _MOST_EPOCHS, clock)
            except BACKWARD_ERRORS:
                self.has_gradients = has_gained = False
            if has_gained:
                self._judge(*near_miss)

    def _pruned(self, setting: Mapping[Weight, Option], found: Survey) -> nn.Layer:
        """Return a copy of the model that is calibrated to `setting`.

        Each layer is fitted on the pruned model's inputs. From the stored statistics of the dense
        model, the errors in the outputs would be twice as large.
        """
        threads.release_memory()
        model = deep_copy(self._model)
        patterns: dict[Weight, Any] = dict.fromkeys(self._masked, EXISTING)
        patterns |= {w: self._levels.pattern(o.sparsity) for w, o in setting.items() if o.sparsity}
        if by_name := {selector_for(weight): pattern for weight, pattern in patterns.items()}:
            plan = make_plan(list_layers(model), Allocation(by_name, list(by_name)), None, (), ())
            updates = masks_for_plan(plan, as_method(None))
            inputs = SOLVERS["kfac"], found.batches, found.fishers, self._clock.tick
            for bias, values in calibrate(model, updates, *inputs):
                overwrite(bias, values)
            apply_masks(plan, updates)
        threads.release_memory()
        return model

    def _judge(self, name: str, setting: Mapping[Weight, Option], sparse: nn.Layer) -> float:
        """Enter the accelerated model in the contest, and return its drop."""
        fast = self._accelerated(sparse, setting)
        sparsity = sparsity_of(matching_weights(sparse, self._model, self._weights))
        candidate = self._contest.enter(name, fast, sparsity)
        if candidate.holds:
            self.held = [*self.held[-1:], Trial(name, setting, sparse, fast)]
        return self._contest.drop_of(candidate.score)

    def _accelerated(self, sparse: nn.Layer, setting: Mapping[Weight, Option]) -> nn.Layer:
        example = self._contest.example
        if not self._int8:
            return accelerate(sparse, example, tune=False)
        # The frontier has weighed the error of each measured layer. The rest keep the usual limit.
        measured = set(map(key_of, setting))
        kept = [selector_for(weight) for weight, option in setting.items() if not option.is_int8]
        kept += [
            ".".join(filter(None, key))
            for key, entry in self._int8.items()
            if key not in measured and entry.precision != "int8"
        ]
        return accelerate(
            sparse, example, precision="int8", max_error=inf, keep_float32=kept, tune=False
        )


def sparsity_of(weights: Sequence[Weight]) -> float:
    total = sum(prod(weight.tensor.shape) for weight in weights)
    return 1 - sum(count(nonzero(weight.tensor)) for weight in weights) / total
