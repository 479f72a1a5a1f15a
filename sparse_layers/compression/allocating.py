"""Sharing a total sparsity among layers at the least cost."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Option(NamedTuple):
    """A sparsity for one layer, with the weights that it saves and what it costs the outputs."""

    sparsity: float = 0.0
    saving: float = 0.0
    cost: float = 0.0


def upgrades(options: Mapping[Key, Sequence[Option]]) -> list[tuple[Key, Option]]:
    """Return moves of one layer to its next option, in rising order of cost per saving.

    Every layer starts at `Option()`. If costs add up, the choices after any number of moves have
    the least cost for their saving.
    """
    moves = [(price, key, option) for key in options for price, option in _hull(options[key])]
    return [(key, option) for _, key, option in sorted(moves, key=lambda move: move[0])]


def _hull(options: Sequence[Option]) -> Iterator[tuple[float, Option]]:
    """Yield the options on the lower convex hull, each with its cost per further saving."""
    last, price = Option(), 0.0
    while further := [option for option in options if option.saving > last.saving]:
        prices = [(option.cost - last.cost) / (option.saving - last.saving) for option in further]
        last, price = further[prices.index(min(prices))], max(price, min(prices))
        yield price, last
