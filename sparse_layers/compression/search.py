"""The search of `compress`: prune to a setting, verify it, and let the score place the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any, NamedTuple

from paddle import nn

from .._paddle import threads
from .._utils.copying import deep_copy
from .._utils.progress import Clock
from .._utils.tensors import count, nonzero, overwrite
from ..calibration.calibrating import calibrate
from ..data.batches import Batch
from ..deploy.kernels.convert import convert
from ..deploy.kernels.plan import plan_kernels
from ..deploy.kernels.profile import Profile, profile
from ..methods import SOLVERS, as_method
from ..model.backward import BACKWARD_ERRORS
from ..model.copies import matching_weights
from ..model.masking import apply_masks
from ..model.plan import Allocation, make_plan
from ..model.selectors import selector_for
from ..model.weights import Weight, list_layers
from ..patterns import EXISTING
from ..pruning import masks_for_plan
from .costs import Levels, Measurements, measure_options
from .distillation.distill import distill_within
from .plan import Option, first_trial, next_trial, settings_for
from .verification import Verifier

_MOST_TRIALS, _MOST_EPOCHS, _FINALISTS = 8, 4, 3
_AIM, _LAST_AIM = 0.8, 0.65  # of the allowed drop; the second if no trial holds and time is short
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


@dataclass(eq=False)
class Search:
    """Looks for the fastest setting that holds, for as long as there is time.

    Attributes:
        dense: The profile of the dense model, whose own copy every trial starts from.
        weights: The weights of that copy that may be pruned.
        masked: Its weights that had masks, which they keep unless they are pruned again.
        unrounded: Its weights that stay float32, unless the search measures what int8 costs them.
        may_prune: If not, it only chooses which weights are int8.
        held: The fastest few trials that may hold. Their times and verdicts are still to come.
        ran_out: Whether the time ran out before the search had settled.
        has_gradients: False if the model's backward pass has failed, or reached no layer.
    """

    dense: Profile
    weights: Sequence[Weight]
    masked: Sequence[Weight]
    unrounded: Sequence[Weight]
    levels: Levels
    verifier: Verifier
    clock: Clock
    may_prune: bool = True
    held: Sequence[Trial] = ()
    ran_out: bool = True
    has_gradients: bool = True

    def run(self, batches: Sequence[Batch], exponent: float) -> None:
        """Search, or raise `OutOfTime`. The drop should grow as the cost to `exponent`."""
        clock, max_drop = self.clock, self.verifier.max_drop
        seconds = min(candidate.seconds for candidate in self.verifier.candidates)
        found = measure_options(self.dense, self.weights, batches, seconds, self.levels, clock)
        self.has_gradients = bool(found.fishers) or len(found.options) < 2
        if not self.may_prune:
            for own in found.options.values():
                own[:] = [option for option in own if not option.sparsity]
        if self.dense.is_int8:
            seconds += sum(max(0, own[0].saving) for own in found.options.values())
        settings, drops = settings_for(found.options, seconds), dict[int, float]()
        index, near_miss = first_trial(settings, found.options), None
        while index is not None:
            name, setting, start = f"trial {len(drops) + 1}", settings[index].options, clock.elapsed
            sparse = self._pruned(setting, found)
            duration = clock.elapsed - start
            drops[index] = self._verify(name, setting, sparse)
            if max_drop < drops[index] <= _NEAR_MISS * max_drop:
                near_miss = f"{name}, distilled", setting, sparse
            del sparse
            aim = _AIM if self.held or clock.left > 2 * duration else _LAST_AIM
            is_last = len(drops) == _MOST_TRIALS
            index = None if is_last else next_trial(settings, drops, max_drop, aim, exponent)
            if clock.left < duration:
                break
        self.ran_out = index is not None
        del found
        if near_miss and any(option.sparsity for option in near_miss[1].values()):
            threads.release_memory()
            try:
                has_gained = distill_within(
                    near_miss[2], self.dense.model, batches, _MOST_EPOCHS, clock
                )
            except BACKWARD_ERRORS:
                self.has_gradients = has_gained = False
            if has_gained:
                self._verify(*near_miss)

    def _pruned(self, setting: Mapping[Weight, Option], found: Measurements) -> nn.Layer:
        """Return a copy of the model that is calibrated to `setting`.

        Each layer is fitted on the pruned model's inputs. From the stored statistics of the dense
        model, the errors in the outputs would be twice as large.
        """
        threads.release_memory()
        model = deep_copy(self.dense.model)
        patterns: dict[Weight, Any] = dict.fromkeys(self.masked, EXISTING)
        patterns |= {w: self.levels.pattern(o.sparsity) for w, o in setting.items() if o.sparsity}
        if by_name := {selector_for(weight): pattern for weight, pattern in patterns.items()}:
            plan = make_plan(list_layers(model), Allocation(by_name, list(by_name)), None, (), ())
            updates = masks_for_plan(plan, as_method(None))
            inputs = SOLVERS["kfac"], found.batches, found.fishers, self.clock.tick
            for bias, values in calibrate(model, updates, *inputs):
                overwrite(bias, values)
            apply_masks(plan, updates)
        threads.release_memory()
        return model

    def _verify(self, name: str, setting: Mapping[Weight, Option], sparse: nn.Layer) -> float:
        """Put a pruned model on the kernels, verify it as a candidate, and return its drop."""
        # The setting has weighed int8's error in each measured layer.
        measured = {id(weight.tensor) for weight in setting}
        kept = [weight for weight, option in setting.items() if not option.is_int8]
        kept += [weight for weight in self.unrounded if id(weight.tensor) not in measured]
        costs = profile(sparse, self.dense.example, self.dense.is_int8)
        plan = plan_kernels(costs, inf, matching_weights(costs.model, self.dense.model, kept))
        fast = convert(costs, plan).fast
        sparsity = sparsity_of(matching_weights(sparse, self.dense.model, self.weights))
        if (drop := self.verifier.add(name, fast, sparsity)) <= self.verifier.max_drop:
            for trial in self.held[: 1 - _FINALISTS]:
                self.verifier.forget(trial.name)
            self.held = [*self.held[1 - _FINALISTS :], Trial(name, setting, sparse, fast)]
        return drop


def sparsity_of(weights: Sequence[Weight]) -> float:
    total = sum(prod(weight.tensor.shape) for weight in weights)
    return 1 - sum(count(nonzero(weight.tensor)) for weight in weights) / total
