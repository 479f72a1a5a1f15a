"""What the search measures once, on the dense model: each option's cost and time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf

import numpy as np
from paddle import Tensor

from .._paddle import threads
from .._utils.progress import Clock
from .._utils.tensors import holding, nonzero
from ..calibration.channels import GroupCosts
from ..calibration.fisher import measure_fishers
from ..calibration.memory import within_memory
from ..calibration.statistics import Fit, Statistics, collect_statistics
from ..channels.planning import TracedChannels, plan_channels
from ..data.batches import Batch, first_samples
from ..deploy.kernels.layers import is_depthwise
from ..deploy.kernels.profile import Profile
from ..evaluation.divergence import Targets
from ..evaluation.timing import fastest_thread_count
from ..methods.admm import admm
from ..methods.problem import Fisher
from ..model.existing import why_not_sparse
from ..model.plan import plan_for
from ..model.selectors import selector_for
from ..model.weights import Weight
from ..patterns import Channels
from ..patterns.channel_groups import ChannelGroup, InputChannels
from ..patterns.channels import Ranking
from .costs import Curve, Levels, measure_curves
from .plan import GroupOptions, LayerOptions, Options, Way

CHANNELS = Channels(0.5, multiple=16)  # whole vectors, in any runtime

# Shares of the whole time: for one pass over the calibration data, for all the passes that measure
# layers and groups, and for comparing the solvers.
_FOR_A_PASS, _FOR_MEASURING, _FOR_SOLVERS = 0.02, 0.1, 0.015
_ENOUGH_SAMPLES, _MEASURED_SAMPLES = 4096, 64
_MEMORY = 2**31  # bytes, for the activations of a small model
_TIMED = (0.3, 0.6, 0.9)
# Pruning for less than this share of the model's time risks accuracy for a gain within the noise.
_LEAST_SAVING = 0.002
_LEAST_FIXED = 0.15  # of the time, for all that is not a weight's product
_FEWEST_KEPT, _MOST_COUNTS = 0.05, 64  # of a group's units; of its options
_COMPARED_SPARSITY, _COMPARED_SAMPLES = 0.6, 128
_CLEARLY_WORSE = 1.1  # K-FAC wins on most models, and the comparison is noisy


@dataclass(frozen=True)
class Scope:
    """What the search may do, to the weights of a profile's own model.

    Attributes:
        weights: Those that may be pruned.
        others: The rest.
        whole: Those of the rest that keep their outputs too.
        masked: The weights that had masks, which they keep unless they are pruned again.
        levels: The zeros that a kernel skips, or None if the result must do without kernels.
        may_prune: If not, the search only chooses which weights are int8.
    """

    profile: Profile
    weights: Sequence[Weight]
    others: Sequence[Weight]
    whole: Sequence[Weight]
    masked: Sequence[Weight]
    levels: Levels | None
    may_cut: bool
    may_prune: bool


@dataclass(eq=False)
class Measurements:
    """The search's knowledge of a model. Call the methods in their order, and then `release`.

    Attributes:
        batches: As many as there is time to calibrate each trial on.
        traced: The model's channels, unless none can be cut; `why_uncut` then says why.
        fits: Each measured weight at the lowest of the levels, fitted to the dense model's inputs.
        fishers: For calibrating by K-FAC; none if ADMM is clearly better.
        has_gradients: False if the model's backward pass has failed, or reached no layer.
    """

    scope: Scope
    clock: Clock
    batches: list[Batch] = field(default_factory=list)
    traced: TracedChannels | None = None
    why_uncut: str | None = None
    statistics: dict[Weight, Statistics] = field(default_factory=dict)
    fits: dict[Weight, Fit] = field(default_factory=dict)
    rankings: dict[ChannelGroup, Ranking] = field(default_factory=dict)
    fishers: dict[str, Fisher] = field(default_factory=dict)
    has_gradients: bool = True
    threads: int = field(default_factory=fastest_thread_count)
    _inputs: dict[Weight, InputChannels] = field(default_factory=dict)
    _layers: dict[Weight, LayerOptions] = field(default_factory=dict)
    _fixed: float = 0.0

    def collect(self, to_fit: Sequence[Batch], to_probe: Sequence[Batch]) -> None:
        """Find the channels, and take the layers' statistics and the outputs to compare with."""
        model, clock = self.scope.profile.model, self.clock
        if self.scope.may_cut and self.scope.may_prune:
            self._trace()
        usable = self._usable()
        held = within_memory(model, first_samples(to_fit, _ENOUGH_SAMPLES), _MEMORY)
        for batch in clock.at_most(_FOR_A_PASS * clock.limit, held):
            clock.tick(0, "reading the data")
            self.batches.append(batch)
        groups = len(self.traced.members) if self.traced else 0
        share = _FOR_MEASURING / max(1, 2 * (len(usable) + groups))
        probes = first_samples(to_probe, _MEASURED_SAMPLES)
        self._targets = Targets(model, clock.at_most(share * clock.limit, probes))
        weights = list(dict.fromkeys([*usable, *self._inputs]))
        with threads.using(self.threads):
            self.statistics, _ = collect_statistics(model, weights, {}, self.batches, clock)
        clock.note(f"collected the statistics of {len(self.statistics)} weights")

    def measure_layers(self, seconds: float) -> None:
        """Find the ways to run each weight, in a model whose best time so far is `seconds`."""
        profile, levels, clock = self.scope.profile, self.scope.levels, self.clock
        products = self.traced.products if self.traced else {}
        if not levels:
            work = sum(product.multiply_adds for product in products.values())
            for weight, product in products.items():
                own = (1 - _LEAST_FIXED) * seconds * product.multiply_adds / work
                self._layers[weight] = LayerOptions([Way(0, False, own)])
        else:
            usable = {w: self.statistics[w] for w in self._usable() if w in self.statistics}
            with threads.using(self.threads):
                curves = measure_curves(
                    profile.model, usable, levels, self._targets, clock, self.fits.__setitem__
                )
            for weight in dict.fromkeys([*curves, *products]):
                clock.tick(len(self._layers) / (len(curves) + 1), "timing kernels")
                if weight in curves:
                    self._layers[weight] = self._options(weight, curves[weight], levels, seconds)
                elif is_depthwise((costs := profile.of(weight)).layer) and not costs.obstacle:
                    fastest = min(profile.times(weight, [None]))
                    self._layers[weight] = LayerOptions([Way(0, False, fastest)])
            clock.note(f"measured {len(curves)} weights")
        unpruned = (
            [w.seconds for w in own.ways if not w.sparsity] for own in self._layers.values()
        )
        self._fixed = max(seconds - sum(map(min, unpruned)), _LEAST_FIXED * seconds)

    def settle_int8(self, unrounded: Sequence[Weight]) -> None:
        """Offer only int8 for all other weights, once that is known to cost next to nothing.

        A float32 layer among int8 ones also takes longer than its own time shows.
        """
        for weight, own in self._layers.items():
            if weight not in unrounded and (ways := [way for way in own.ways if way.is_int8]):
                self._layers[weight] = replace(own, ways=ways, rounding=0.0)

    def measure_channels(self) -> None:
        """Rank each group's units by their effect on the outputs."""
        if self.traced:
            with threads.using(self.threads):
                model = self.scope.profile.model
                costs = GroupCosts(model, self._inputs, self.statistics, self.clock)
                self.rankings = costs.effects(list(costs.rankings), self._targets)
            self.clock.note(f"measured {len(self.rankings)} groups of channels")

    def choose_solver(self, to_probe: Sequence[Batch]) -> None:
        """Prune some layers at once by ADMM and by K-FAC, and keep the Fishers if those help."""
        model, levels, clock = self.scope.profile.model, self.scope.levels, self.clock
        weights = [w for w, own in self._layers.items() if own.ways[-1].sparsity]
        if not (weights and levels):
            return
        with threads.using(self.threads):
            fishers = measure_fishers(model, weights, self.batches, clock.tick)
            self.has_gradients = bool(fishers) or len(weights) < 2
            compared = [weight for weight in weights if selector_for(weight) in fishers]
            # The quickest to solve come first, from all depths of the model.
            order = np.random.default_rng(0).permutation(len(compared))
            compared = sorted((compared[index] for index in order), key=_longest_side)
            changes: Sequence[list[tuple[Tensor | None, Tensor | None]]] = [], []
            for weight in clock.at_most(_FOR_SOLVERS * clock.limit, compared):
                clock.tick(1, "comparing solvers", weight.main_use.owner.name)
                own = self.statistics[weight]
                problem = own.problem(levels.pattern(_COMPARED_SPARSITY))
                for found, fisher in zip(changes, (None, fishers[selector_for(weight)])):
                    if fit := own.fit_of(admm(replace(problem, fisher=fisher))):
                        found += [(weight.tensor, fit.values), (own.bias, fit.bias)]
            probes, distances = first_samples(to_probe, _COMPARED_SAMPLES), []
            targets = Targets(model, clock.at_most(_FOR_SOLVERS * clock.limit / 3, probes))
            for found in changes:
                with holding(found):
                    distances.append(targets.distance_of(model, power=0.5))
        ratio = distances[1] / distances[0] if 0 < distances[0] < inf else 1
        clock.note(f"K-FAC leaves {ratio:.2f} of ADMM's error in {len(changes[0]) // 2} weights")
        if ratio < _CLEARLY_WORSE:
            self.fishers = fishers
            for weight in weights:
                curve = self._layers[weight].curve
                cheaper = replace(curve, gain=curve.gain * max(ratio, 0.25))
                self._layers[weight] = replace(self._layers[weight], curve=cheaper)

    def options(self) -> Options:
        """Return all that has been measured so far."""
        if self.why_uncut or not (self.traced and self.rankings):
            return Options(self._layers, {}, self._fixed)
        layers, members = dict(self._layers), self.traced.members
        for weight in layers.keys() & self.traced.products.keys():
            axes = []
            for units in self.traced.products[weight].axes:
                shares = {g: float(np.mean(units == members[g][0])) for g in self.rankings}
                axes.append({group: share for group, share in shares.items() if share})
            layers[weight] = replace(layers[weight], axes=axes)
        groups = {group: _group_options(group, own) for group, own in self.rankings.items()}
        return Options(layers, groups, self._fixed)

    def release(self) -> None:
        """Free what the trials do not need."""
        self.statistics, self.fits = {}, {}
        threads.release_memory()

    def _trace(self) -> None:
        scope = self.scope
        # Refitting a weight would fill in its zeros.
        sparse = {w for w in scope.weights if not why_not_sparse(nonzero(w.tensor))}
        try:
            plan = plan_for(
                [*scope.weights, *scope.others],
                [(set(scope.weights), CHANNELS)],
                dict.fromkeys(scope.others, "it may not be pruned")
                | dict.fromkeys(sparse, "it is sparse already"),
                set(scope.weights),
            )
            plan.excluded = {*scope.whole, *scope.masked, *sparse}
            model, example = scope.profile.model, scope.profile.example
            self.traced = plan_channels(model, plan, example, with_scales=False)
            self._inputs = plan.channels()
        except ValueError as error:
            self.why_uncut = str(error)

    def _usable(self) -> list[Weight]:
        """Return the weights that may be pruned and that a kernel can take."""
        profile = self.scope.profile
        costs = {w: profile.of(w) for w in self.scope.weights if self.scope.levels}
        return [
            weight
            for weight, own in costs.items()
            if not own.obstacle and (not profile.is_int8 or own.int8_error not in (None, inf))
        ]

    def _options(self, weight: Weight, curve: Curve, levels: Levels, total: float) -> LayerOptions:
        profile, is_int8 = self.scope.profile, self.scope.profile.is_int8
        dense, unpruned, *pruned = profile.times(weight, [None, *map(levels.pattern, _TIMED)])
        slope, intercept = map(float, np.polyfit(_TIMED, pruned, 1))
        ways = [Way(0, False, dense), *[Way(0, True, unpruned)] * is_int8]
        to_beat = min(way.seconds for way in ways) - _LEAST_SAVING * total
        for sparsity in levels.offered if self.scope.may_prune and slope < 0 else ():
            seconds = max(intercept + slope * sparsity, 0.5 * pruned[-1])
            if sparsity >= (_TIMED[0] if is_int8 else 0.5) and seconds < to_beat:
                ways.append(Way(sparsity, is_int8, seconds))
        return LayerOptions(ways, curve, curve.gain * (profile.of(weight).int8_error or 0) ** 2)


def _group_options(group: ChannelGroup, ranking: Ranking) -> GroupOptions:
    counts = np.array([n for n in CHANNELS.counts_for(group) if n >= _FEWEST_KEPT * group.size])
    counts = counts[:: -(-len(counts) // _MOST_COUNTS)]
    return GroupOptions(counts, np.cumsum([0, *ranking.losses])[group.size - counts])


def _longest_side(weight: Weight) -> int:
    """Return the size of the largest matrix that solving for a weight decomposes."""
    assert weight.main_use.layout is not None
    taps, outputs, inputs = weight.main_use.layout.stack
    return max(outputs, taps * inputs)
