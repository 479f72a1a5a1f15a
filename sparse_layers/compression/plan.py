"""Choosing an option for each layer at the least cost, and the setting to try next."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import log
from typing import NamedTuple, TypeVar

import numpy as np

from ..model.weights import Weight

Key = TypeVar("Key", bound=Hashable)

_FIRST_SPARSITY = 0.55  # the first trial saves as much time as this would in every layer
_SMALLEST_GAIN = 0.015  # of the time; a smaller step is not worth a trial
_LARGEST_GROWTH = 5  # of the cost from one trial to the next


class Option(NamedTuple):
    """A way to run one layer, with what it saves (weights or seconds) and costs the outputs."""

    sparsity: float = 0.0
    saving: float = 0.0
    cost: float = 0.0
    is_int8: bool = False


class Setting(NamedTuple):
    """An option for each weight, with their total cost and the whole model's time, roughly."""

    options: Mapping[Weight, Option]
    cost: float
    seconds: float


def upgrades(options: Mapping[Key, Sequence[Option]]) -> list[tuple[Key, Option]]:
    """Return moves of one layer to its next option, in rising order of cost per saving.

    Every layer starts at `Option()`. If costs add up, the choices after any number of moves have
    the least cost for their saving.
    """
    moves = [(price, key, option) for key in options for price, option in _hull(options[key])]
    return [(key, option) for _, key, option in sorted(moves, key=lambda move: move[0])]


def settings_for(options: Mapping[Weight, Sequence[Option]], seconds: float) -> list[Setting]:
    """Return the settings worth trying, from the most accurate to the fastest.

    `seconds` is the time of the whole model in float32, roughly.
    """
    chosen = [dict.fromkeys(options, Option())]
    for weight, option in upgrades(options):
        chosen.append({**chosen[-1], weight: option})
    savings = [sum(option.saving for option in each.values()) for each in chosen]
    seconds = max(seconds, 1.2 * savings[-1])
    return [
        Setting(each, sum(option.cost for option in each.values()) + 1e-30, seconds - saving)
        for each, saving in zip(chosen, savings)
    ]


def first_trial(
    settings: Sequence[Setting], options: Mapping[Weight, Sequence[Option]]
) -> int | None:
    """Return the index of the setting to try first, or None if none would gain enough."""
    mild = ([o.saving for o in own if o.sparsity <= _FIRST_SPARSITY] for own in options.values())
    wanted = settings[0].seconds - sum(max([0, *savings]) for savings in mild)
    useful = _useful(settings, 0, len(settings))
    return next((i for i in useful if settings[i].seconds <= wanted), max(useful, default=None))


def next_trial(
    settings: Sequence[Setting],
    drops: Mapping[int, float],
    max_drop: float,
    aim: float,
    exponent: float,
) -> int | None:
    """Return the index of the setting whose drop should be `aim` times the allowed one, or None.

    Args:
        drops: The drop of each setting that was tried, by its index; at least one.
        exponent: The drop is taken to grow as the cost to this power, until two trials bracket it.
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
        cost = costs[0] + min((wanted - found[0]) / exponent, log(_LARGEST_GROWTH))
    useful = _useful(settings, low, high)
    return min(useful, key=lambda index: abs(log(settings[index].cost) - cost), default=None)


def _useful(settings: Sequence[Setting], low: int, high: int) -> list[int]:
    """Return the settings between two indices whose times differ clearly from those of both."""
    slowest = (1 - _SMALLEST_GAIN) * settings[low].seconds
    fastest = (1 + _SMALLEST_GAIN) * settings[high].seconds if high < len(settings) else 0
    return [index for index in range(low + 1, high) if fastest < settings[index].seconds < slowest]


def _hull(options: Sequence[Option]) -> Iterator[tuple[float, Option]]:
    """Yield the options on the lower convex hull, each with its cost per further saving."""
    last, price = Option(), 0.0
    while further := [option for option in options if option.saving > last.saving]:
        prices = [(option.cost - last.cost) / (option.saving - last.saving) for option in further]
        last, price = further[prices.index(min(prices))], max(price, min(prices))
        yield price, last
