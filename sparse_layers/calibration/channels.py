"""Choosing the channels to prune from data. `calibrate` then refits the layers that read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
from paddle import nn

from .. import _paddle
from .._utils.progress import Clock
from .._utils.tensors import holding
from ..data.batches import Batch, first_samples, shuffled
from ..evaluation.divergence import Targets
from ..masks.update import MaskUpdate, kept_magnitude
from ..methods.surgeon import Surgeon, refit, removal_order
from ..model.copies import inference_copy, matching_weights
from ..model.plan import Plan
from ..model.weights import Weight
from ..patterns.channel_groups import ChannelGroup, InputChannels
from ..patterns.channels import Channels, KeptInputs, Ranking
from ..patterns.dense import Dense
from .fisher import measure_fishers
from .statistics import Statistics, collect_statistics

_MEASURED = (0.4, 0.7)  # the shares of a group that are pruned to measure its effect
_FEWEST_SAMPLES, _FEWEST_VALUES = 32, 4096  # of the inputs that it is measured on
_MEASURABLE_ERROR = 1e-8


class GroupCosts:
    """What removing each group's units costs, on a private copy of a model.

    Args:
        inputs: The groups that each of the copy's weights reads.

    Attributes:
        rankings: For each group whose readers all have statistics. A loss is the sum of the
            readers' squared errors, each as a share of its outputs.
    """

    def __init__(
        self,
        model: nn.Layer,
        inputs: Mapping[Weight, InputChannels],
        statistics: Mapping[Weight, Statistics],
        clock: Clock,
    ) -> None:
        self._model, self._inputs, self._clock = model, inputs, clock
        self._statistics = {weight: own for weight, own in statistics.items() if weight in inputs}
        self.readers: dict[ChannelGroup, list[Weight]] = defaultdict(list)
        for weight, own in inputs.items():
            for group in own.columns:
                self.readers[group].append(weight)
        self.rankings = dict(self._rank())

    def gain(self, group: ChannelGroup, targets: Targets) -> float:
        """Return the divergence of the model's outputs for each unit of the group's loss."""
        ranking, gains = self.rankings[group], []
        for count in {
            min(max(1, round(share * group.size)), group.size - 1) for share in _MEASURED
        }:
            kept = {group: ranking.flags(group.size - count)}
            changes = []
            for weight in self.readers[group]:
                own = self._statistics[weight]
                only = replace(
                    self._inputs[weight], columns={group: self._inputs[weight].columns[group]}
                )
                if fit := own.solve(KeptInputs.of(only.flags(kept)), refit):
                    changes += [(weight.tensor, fit.values), (own.bias, fit.bias)]
            with holding(changes):
                distance = min(targets.distance_of(self._model, power=0.5), 1e20)
            if (loss := ranking.losses[:count].sum()) > _MEASURABLE_ERROR and distance > 0:
                gains.append(distance / loss)
        # One measurement is noisy, so all of a group's share one gain.
        return float(np.exp(np.mean(np.log(gains)))) if gains else 0.0

    def effects(
        self, groups: Sequence[ChannelGroup], targets: Targets
    ) -> dict[ChannelGroup, Ranking]:
        """Return these groups' rankings, with their losses as divergences of the outputs."""
        found = {}
        for index, group in enumerate(groups):
            self._clock.tick(index / len(groups), "measuring channels", self._name(group))
            order, losses = self.rankings[group]
            found[group] = Ranking(order, losses * self.gain(group, targets))
        return found

    def _rank(self) -> Iterator[tuple[ChannelGroup, Ranking]]:
        """Rank each group as soon as its last reader has been inverted, which bounds the memory."""
        parts: dict[ChannelGroup, list[Surgeon]] = defaultdict(list)
        for index, (weight, statistics) in enumerate(self._statistics.items()):
            self._clock.tick(
                index / len(self._statistics), "ranking channels", weight.main_use.owner.name
            )
            problem, inputs = statistics.problem(Dense()), self._inputs[weight]
            whole = Surgeon.of(problem)
            for group, columns in inputs.columns.items():
                taps = np.arange(problem.taps)[:, None] * inputs.size
                parts[group].append(whole.part((columns[:, None] + taps).reshape(group.size, -1)))
                if len(parts[group]) == len(self.readers[group]):
                    yield group, removal_order(parts.pop(group))

    def _name(self, group: ChannelGroup) -> str:
        return self.readers[group][0].main_use.owner.name


@contextmanager
def costs_on_a_copy(
    model: nn.Layer, plan: Plan, batches: Sequence[Batch], with_fisher: bool, title: str
) -> Iterator[tuple[GroupCosts, nn.Layer, Mapping[Weight, str]]]:
    """Yield the costs of a plan's groups, the copy that they run, and why weights have none."""
    inputs = plan.channels()
    with inference_copy(model) as copy, _paddle.without_tf32(), closing(Clock(title)) as clock:
        copied = dict(zip(matching_weights(copy, model, inputs), inputs.values()))
        fishers = measure_fishers(copy, copied, batches, clock.tick) if with_fisher else {}
        statistics, reasons = collect_statistics(copy, list(copied), fishers, batches, clock)
        yield GroupCosts(copy, copied, statistics, clock), copy, reasons


def choose_channels(
    model: nn.Layer,
    plan: Plan,
    updates: dict[Weight, MaskUpdate],
    batches: Sequence[Batch],
    with_fisher: bool,
) -> None:
    """Replace the masks that `Channels` chose by magnitude with those that the data favours.

    A group keeps the first choice if one of its readers shows no usable inputs.
    """
    inputs = plan.channels()
    with costs_on_a_copy(model, plan, batches, with_fisher, "sparsify") as (costs, copy, _):
        for pattern, weights in plan.groups:
            if not isinstance(pattern, Channels):
                continue
            groups = dict.fromkeys(group for weight in weights for group in inputs[weight].columns)
            rankings = {group: costs.rankings[group] for group in groups if group in costs.rankings}
            if pattern.allocation == "global":
                rankings = costs.effects(list(rankings), Targets(copy, enough_to_measure(batches)))
            kept = pattern.kept_units(rankings)
            for weight in weights:
                updates[weight] = _with_kept_units(weight, updates[weight], inputs[weight], kept)


def enough_to_measure(batches: Sequence[Batch]) -> list[Batch]:
    """Return a few batches: more of short sentences than of images."""
    batches = shuffled(batches)
    by_size = int(np.searchsorted(np.cumsum([batch.size for batch in batches]), _FEWEST_VALUES)) + 1
    return batches[: max(by_size, len(first_samples(batches, _FEWEST_SAMPLES)))]


def _with_kept_units(
    weight: Weight,
    update: MaskUpdate,
    inputs: InputChannels,
    kept: Mapping[ChannelGroup, np.ndarray],
) -> MaskUpdate:
    assert isinstance(update.pattern, KeptInputs)
    before = {group: update.pattern.flags[own[:, 0]] for group, own in inputs.columns.items()}
    share = KeptInputs.of(inputs.flags({**before, **kept}), update.pattern.parent)
    with _paddle.computing_on(weight.tensor):
        mask = share.stored_mask(update.mask.astype("float32"), update.layout)
        return MaskUpdate(update.layout, share, mask, kept_magnitude(weight.values(), mask))
