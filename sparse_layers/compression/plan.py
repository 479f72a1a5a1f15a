"""The settings that save the most time for their cost, and which of them to try next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import log, prod
from typing import Any, NamedTuple

import numpy as np

from .._utils.arrays import Array
from ..model.weights import Weight
from ..patterns.channel_groups import ChannelGroup
from .costs import Curve

_SMALLEST_GAIN = 0.025  # of the time; a smaller step is not worth a trial
_LARGEST_GROWTH = 5  # of the cost from one trial to the next
_PRICES = np.geomspace(1e-7, 1e3, 140)  # the cost that all of the layers' time would be worth
_SHARES = np.linspace(0, 1, 41)
_ROUNDS = 2  # of choosing each group's count again, given those of the others

Counts = Mapping[ChannelGroup, Any]  # the units that stay; an array stands for several choices


class Way(NamedTuple):
    """A way to run one layer, and its time with all its channels."""

    sparsity: float
    is_int8: bool
    seconds: float


@dataclass(frozen=True)
class LayerOptions:
    """The ways to run one weight, and what they cost the outputs.

    Attributes:
        ways: The first is the most accurate.
        rounding: The cost of int8.
        axes: For each axis that can lose channels, the share of it that a unit of each group has.
    """

    ways: Sequence[Way]
    curve: Curve = field(default_factory=lambda: Curve(0, (), ()))
    rounding: float = 0.0
    axes: Sequence[Mapping[ChannelGroup, float]] = ()

    def share_left(self, counts: Counts) -> Any:
        """Return the share of the weight that these counts leave."""
        lost = (sum((g.size - counts[g]) * each for g, each in a.items()) for a in self.axes)
        return prod(1 - share for share in lost)

    def cost(self, way: Way, share: Any) -> Array:
        """Return the cost of a way. Lost channels have used up the weight's cheapest zeros."""
        zeros = self.curve.cost(1 - share * (1 - way.sparsity)) - self.curve.cost(1 - share)
        return zeros + self.rounding * way.is_int8


class GroupOptions(NamedTuple):
    """The numbers of units that a group may keep, from all of them down, and the cost of each."""

    counts: Array
    costs: Array


class Setting(NamedTuple):
    """A way for each weight and a count for each group, with their cost and the time, roughly."""

    ways: Mapping[Weight, Way]
    counts: Counts
    cost: float
    seconds: float

    @property
    def cuts_channels(self) -> bool:
        return any(count < group.size for group, count in self.counts.items())

    @property
    def is_pruned(self) -> bool:
        return self.cuts_channels or any(way.sparsity for way in self.ways.values())


@dataclass(frozen=True)
class Options:
    """All that the search can choose. Costs are taken to add up, and so are times.

    Attributes:
        fixed: The seconds that no choice changes.
    """

    layers: Mapping[Weight, LayerOptions]
    groups: Mapping[ChannelGroup, GroupOptions]
    fixed: float

    def setting(self, ways: Mapping[Weight, Way], counts: Counts | None = None) -> Setting:
        """Return the setting with these choices. By default, every channel stays."""
        counts = dict(counts or {group: group.size for group in self.groups})
        cost, seconds = 1e-30, self.fixed
        for group, own in self.groups.items():
            cost += np.interp(-counts[group], -own.counts, own.costs)
        for weight, layer in self.layers.items():
            share = layer.share_left(counts)
            cost += float(layer.cost(ways[weight], share))
            seconds += share * ways[weight].seconds
        return Setting(ways, counts, float(cost), float(seconds))

    def line(self) -> list[Setting]:
        """Return the settings worth trying, from the most accurate to the fastest.

        Each has the least sum of cost and time, at some price for a second.
        """
        layers, counts = self.layers, {group: group.size for group in self.groups}
        costs = {w: np.array([o.cost(way, _SHARES) for way in o.ways]) for w, o in layers.items()}
        times = {w: np.outer([way.seconds for way in o.ways], _SHARES) for w, o in layers.items()}
        touched = {g: [w for w in layers if any(g in a for a in layers[w].axes)] for g in counts}
        settings = [self.setting({weight: own.ways[0] for weight, own in layers.items()})]
        for price in _PRICES / (sum(own[:, -1].min() + own[0, -1] for own in times.values()) or 1):
            totals = {weight: costs[weight] + price * times[weight] for weight in layers}
            least = {weight: own.min(axis=0) for weight, own in totals.items()}
            for group in _ROUNDS * list(counts):
                tried: Counts = {**counts, group: self.groups[group].counts}
                total = self.groups[group].costs + sum(
                    np.interp(layers[w].share_left(tried), _SHARES, least[w])
                    for w in touched[group]
                )
                counts[group] = int(tried[group][total.argmin()])
            ways = {}
            for weight, own in layers.items():
                column = max(1, round(own.share_left(counts) * (len(_SHARES) - 1)))
                ways[weight] = own.ways[totals[weight][:, column].argmin()]
            if (setting := self.setting(ways, counts)).seconds < settings[-1].seconds:
                settings.append(setting._replace(cost=max(setting.cost, settings[-1].cost)))
        return settings


def first_trial(settings: Sequence[Setting], cost: float) -> int | None:
    """Return the index of the setting that is nearest to a cost, or None if none gains enough."""
    return _nearest(settings, log(cost), 0, len(settings))


def next_trial(
    settings: Sequence[Setting], drops: Mapping[int, float], max_drop: float, aim: float
) -> int | None:
    """Return the index of the setting whose drop should be `aim` times the allowed one, or None.

    Until two trials bracket that drop, it is taken to be in proportion to the cost.

    Args:
        drops: The drop of each setting that was tried, by its index; at least one.
    """
    low = max((index for index, drop in drops.items() if drop <= max_drop), default=0)
    high = min((index for index in drops if index > low), default=len(settings))
    wanted, floor = log(aim * max_drop + 1e-12), 0.01 * max_drop + 1e-12
    known = [index for index in (low, high) if index in drops]
    costs = np.log([settings[index].cost for index in known])
    found = np.log(np.clip([drops[index] for index in known], floor, 1e3 * floor + 1))
    if len(known) == 2:
        cost = np.interp(wanted, found, costs)
    else:
        cost = costs[0] + min(wanted - found[0], log(_LARGEST_GROWTH))
    return _nearest(settings, cost, low, high)


def _nearest(settings: Sequence[Setting], log_cost: float, low: int, high: int) -> int | None:
    """Choose among the settings between two indices whose times differ clearly from both."""
    slowest = (1 - _SMALLEST_GAIN) * settings[low].seconds
    fastest = (1 + _SMALLEST_GAIN) * settings[high].seconds if high < len(settings) else 0
    useful = (i for i in range(low + 1, high) if fastest < settings[i].seconds < slowest)
    return min(useful, key=lambda index: abs(log(settings[index].cost) - log_cost), default=None)
