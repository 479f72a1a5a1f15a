"""Which axes of a traced model must be reordered together, and which must not be at all.

Tied axes share one order, and a pinned axis keeps its order. Every axis that no rule mentions is
pinned, so an unknown operator is safe.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence

from .._paddle.operators import Value
from .._paddle.traces import Trace
from .rules import name_of, ties_of

Axis = tuple[Hashable, int]
# These operators compute nothing. An operator that reads a combined list has its parts as inputs.
_DECLARATIONS = ("data", "parameter", "combine")


class ChannelGraph:
    """The sets of axes that must share one order, as a union-find over all traced values.

    A parameter or buffer is keyed by its name, so it is the same node in every trace. `used` holds
    the names of those that some operator uses.
    """

    def __init__(self, traces: Sequence[Trace], movable: Container[str]) -> None:
        self._parents: dict[Axis, Axis] = {}
        self.used: set[str] = set()
        pinned = [
            pin
            for index, trace in enumerate(traces)
            for pin in self._add_trace(index, trace, movable)
        ]
        self._pins = {self.root(axis): why for axis, why in reversed(pinned)}

    def _add_trace(
        self, index: int, trace: Trace, movable: Container[str]
    ) -> Iterator[tuple[Axis, str]]:
        """Join the tied axes of one trace, and yield each axis that cannot move, with a reason."""

        def axes_of(value: Value) -> list[Axis]:
            key = trace.stored.get(value.key, (index, value.key))
            return [(key, axis) for axis in range(len(value.shape))]

        for value in trace.results:
            yield from ((axis, "they are an output of the model") for axis in axes_of(value))
        ops = [op for op in trace.operators if op.kind not in _DECLARATIONS]
        computed = {value.key for op in ops for value in op.outputs}
        for op in ops:
            covered = set()
            for tie in ties_of(op):
                first, *others = axes = [axes_of(value)[axis] for value, axis in tie]
                covered.update(axes)
                for other in others:
                    self._parents[self.root(other)] = self.root(first)
            for value in [*op.operands(), *op.outputs]:
                name = trace.stored.get(value.key)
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
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = self._parents.get(parent, parent)
            axis = parent
        return axis

    def why_pinned(self, root: Axis) -> str | None:
        """Return why the axes in the set of `root` cannot be reordered, or None if they can."""
        return self._pins.get(root)
