"""Disjoint sets, also known as union-find."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class DisjointSets(Generic[Item]):
    """Sets that can be joined. An item that was never joined is a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def join(self, items: Iterable[Item]) -> None:
        """Merge the sets of these items."""
        roots = list(map(self.root, items))
        self._parents.update(dict.fromkeys(roots[1:], roots[0]) if roots else {})

    def root(self, item: Item) -> Item:
        """Return the representative of the item's set."""
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = self._parents.get(parent, parent)
            item = parent
        return item
