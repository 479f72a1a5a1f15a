"""Which axes of a model's graph must be reordered together, and which must not be at all.

Tied axes share one order, and a pinned axis keeps its order. Every axis that no rule mentions is
pinned, so an unknown operator is safe.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence

from .._paddle.operators import Value
from .._utils.sets import DisjointSets
from ..graph.graph import Graph
from .rules import name_of, ties_of

Axis = tuple[Hashable, int]


class ChannelGroups:
    """The sets of axes that must share one order, as a union-find over the values of graphs.

    A parameter or buffer is keyed by its name, so it is the same node in every graph. `used` holds
    the names of those that some operator uses.
    """

    def __init__(self, graphs: Sequence[Graph], movable: Container[str]) -> None:
        self._sets = DisjointSets[Axis]()
        self.used: set[str] = set()
        pinned = [pin for i, graph in enumerate(graphs) for pin in self._add(i, graph, movable)]
        self._pins = {self.root(axis): why for axis, why in reversed(pinned)}

    def _add(self, index: int, graph: Graph, movable: Container[str]) -> Iterator[tuple[Axis, str]]:
        """Join the tied axes of one graph, and yield each axis that cannot move, with a reason."""
        names = {key: stored.name for key, stored in graph.stored.items()}

        def axes_of(value: Value) -> list[Axis]:
            key = names.get(value.key, (index, value.key))
            return [(key, axis) for axis in range(len(value.shape))]

        for value in graph.outputs:
            yield from ((axis, "they are an output of the model") for axis in axes_of(value))
        computed = {value.key for op in graph.all_operators for value in op.outputs}
        for op in graph.all_operators:
            covered = set()
            for tie in (tie for tie in ties_of(op) if tie.labels is None):
                axes = [axes_of(value)[axis] for value, axis in tie.axes]
                covered.update(axes)
                self._sets.join(axes)
            for value in [*op.operands(), *op.outputs]:
                name = names.get(value.key)
                self.used.update([name] if name else [])
                for axis in axes_of(value):
                    if name and name not in movable:
                        yield axis, "they meet a tensor that is neither a parameter nor a buffer"
                    elif not name and value.key not in computed:
                        yield axis, "they come from the model's input"
                    elif axis not in covered:
                        yield axis, f"they pass through {name_of(op)}, where order matters"

    def root(self, axis: Axis) -> Axis:
        """Return the representative of the set of axes that are tied to `axis`."""
        return self._sets.root(axis)

    def why_pinned(self, root: Axis) -> str | None:
        """Return why the axes in the set of `root` cannot be reordered, or None if they can."""
        return self._pins.get(root)
