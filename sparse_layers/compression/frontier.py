"""The settings that `compress` may try, from the most accurate to the fastest."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf, log

import numpy as np

from ..model.weights import Weight
from .allocation import Option, upgrades

_FIRST_SPARSITY = 0.55  # the first trial saves as much time as this would in every layer
_SMALLEST_GAIN = 0.015  # of the time; a smaller step is not worth a trial
_LARGEST_GROWTH = 5  # of the cost from one trial to the next


class Frontier:
    """A setting is a number of moves, each of which speeds up one layer at the lowest price.

    Args:
        options: Each weight's options.
        seconds: The time of the whole model in float32, roughly.
    """

    def __init__(self, options: Mapping[Weight, list[Option]], seconds: float) -> None:
        self._moves, self._weights = upgrades(options), list(options)
        settings = [self.setting(moves).values() for moves in range(len(self._moves) + 1)]
        self._costs = np.array([sum(o.cost for o in s) for s in settings]) + 1e-30
        savings = np.array([sum(option.saving for option in s) for s in settings])
        self._seconds = max(seconds, 1.2 * savings[-1]) - savings
        mild = (
            [o.saving for o in own if o.sparsity <= _FIRST_SPARSITY] for own in options.values()
        )
        self._first = int(np.searchsorted(savings, sum(max([0, *own]) for own in mild)))
        self._drops: dict[int, float] = {}

    def setting(self, moves: int) -> dict[Weight, Option]:
        return dict.fromkeys(self._weights, Option()) | dict(self._moves[:moves])

    def record(self, moves: int, drop: float) -> None:
        self._drops[moves] = drop

    def next_trial(self, max_drop: float, aim: float, exponent: float) -> int | None:
        """Return the setting whose drop should be `aim` times the allowed one, or None to stop.

        The drop is taken to grow as the cost to the power `exponent`, until two trials bracket it.
        """
        low = max((moves for moves, drop in self._drops.items() if drop <= max_drop), default=0)
        high = min((moves for moves in self._drops if moves > low), default=len(self._costs))
        seconds = self._seconds
        useful = [
            m for m in range(low + 1, high) if seconds[m] < (1 - _SMALLEST_GAIN) * seconds[low]
        ]
        if high in self._drops:
            useful = [m for m in useful if seconds[m] > (1 + _SMALLEST_GAIN) * seconds[high]]
        if not useful or not self._drops:
            return min(useful, key=lambda moves: abs(moves - self._first), default=None)
        wanted, floor = log(aim * max_drop + 1e-12), 0.01 * max_drop + 1e-12
        known = [moves for moves in (low, high) if moves in self._drops]
        costs = np.log(self._costs[known])
        drops = np.log(np.clip([self._drops[moves] for moves in known], floor, 1e3 * floor + 1))
        if len(known) == 2:
            cost = np.interp(wanted, drops, costs)
        else:
            step = (wanted - drops[0]) / exponent
            cost = costs[0] + np.clip(step, -inf, log(_LARGEST_GROWTH))
        return min(useful, key=lambda moves: abs(log(self._costs[moves]) - cost))
