"""Which channels of a graph can be removed, and which must be removed together.

A unit is the smallest set of places, on all axes of all tensors, that can go at once: one channel
of a convolution with its norm and its readers' columns, or all of an attention head.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._paddle.operators import Operator, Value
from .._utils.arrays import Array
from .._utils.sets import DisjointSets
from ..graph.meanings import Family, family_of
from ..tracing.probes import Probe
from .groups import Axis
from .rules import Tie, Use, ties_of

_WHOLE = -1  # in place of a unit, for a channel that must stay


class Reader(NamedTuple):
    """A product that sums over the channels of `x`, with the axes that it sums over."""

    op: Operator
    x: Value
    x_axis: int
    weight: Value
    weight_axis: int


class Group(NamedTuple):
    """Units that lie on the same axes, with as many places on each.

    Attributes:
        width: The fewest places that a unit has on an axis of a weight: 1, or a head's size.
    """

    units: Array
    width: int


class Units:
    """The units of a graph, numbered from 0 up to `count`.

    Attributes:
        ties: Those of each operator that depends on the input. The operators have real shapes.
        writers: The one among those that computes each value.
        readers: The products of a computed value and a constant.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe, self._sets = probe, DisjointSets[Axis]()
        self.ties = {op: _cutting_ties(op) for op in probe.operators.values()}
        self.writers = {value.key: op for op in self.ties for value in op.outputs}
        self.readers: list[Reader] = []
        for ties in self.ties.values():
            for tie in (tie for tie in ties if tie.labels is None):
                self._sets.join(map(_axis, tie.axes))
        stored = ((key, axis) for key in probe.constants for axis in range(len(probe.shapes[key])))
        self._of_constants = set(map(self._sets.root, stored))
        self._reasons: dict[Axis, str] = {}
        for axis, reason in self._pins():
            self._reasons.setdefault(self._sets.root(axis), reason)
        links = [t for ts in self.ties.values() for t in ts if t.labels and t.use is Use.PASSED]
        self._number([*links, *self._chosen_factors()])

    def on(self, value: Value, axis: int) -> Array | None:
        """Return the unit of each place on an axis, with -1 if it must stay; None if all must."""
        return self._units.get(self._root((value, axis)))

    def axes_of(self, key: Hashable) -> dict[int, Array]:
        """Return what `on` gives for each axis of a value that has units."""
        value = Value(key, self.probe.shapes[key])
        found = {axis: self.on(value, axis) for axis in range(len(value.shape))}
        return {axis: units for axis, units in found.items() if units is not None}

    def why_whole(self, value: Value, axis: int) -> str:
        """Return why an axis has no unit."""
        return self._reasons.get(self._root((value, axis)), "there is only one")

    def is_sized_by(self, keys: Iterable[Hashable], axis: Axis) -> bool:
        """Whether an axis must have the length of an axis of one of these values."""
        axes = ((key, own) for key in keys for own in range(len(self.probe.shapes[key])))
        return self._sets.root(axis) in map(self._sets.root, axes)

    def _root(self, place: tuple[Value, int]) -> Axis:
        return self._sets.root(_axis(place))

    def _pins(self) -> Iterator[tuple[Axis, str]]:
        """Yield each axis that must stay whole, with the reason, and note the readers."""
        graph, shapes, constants = self.probe.graph, self.probe.shapes, self.probe.constants
        ends: list[tuple[Hashable, str]] = [
            (spec.name, "they come from the model's input") for spec in graph.inputs
        ]
        ends += [(value.key, "they are an output of the model") for value in graph.outputs]
        for key, reason in ends:
            yield from (((key, axis), reason) for axis in range(len(shapes[key])))
        for op, ties in self.ties.items():
            covered = {_axis(place) for tie in ties for place in tie.axes}
            for value in (*op.operands(), *op.outputs):
                for axis in {(value.key, axis) for axis in range(len(value.shape))} - covered:
                    yield axis, f"they pass through {op.kind}, which needs all of them"
            for tie in ties:
                if tie.use is Use.MIXED:
                    yield _axis(tie.axes[0]), f"they pass through {op.kind}, which mixes them"
                elif tie.use is Use.SUMMED:
                    x, weight = sorted(tie.axes, key=lambda place: place[0].key in constants)
                    if weight[0].key in constants:
                        self.readers.append(
                            Reader(op, x[0], _axis(x)[1], weight[0], _axis(weight)[1])
                        )
                    else:
                        yield _axis(x), "they are summed in a product of two computed values"

    def _chosen_factors(self) -> Iterator[Tie]:
        """Yield one factor for each axis that a reshape splits or merges, and pin the others.

        Attention's reshapes choose first, and take the heads. Any other takes its longest factor.
        """
        choices: dict[tuple[Operator, Axis], list[Tie]] = defaultdict(list)
        heads = set()
        for op, ties in self.ties.items():
            heads |= {self._root(tie.axes[0]) for tie in ties if tie.use is Use.BATCHED}
            for tie in (tie for tie in ties if tie.use is Use.FACTOR):
                choices[op, _axis(tie.axes[0])].append(tie)

        def free(options: list[Tie]) -> list[Tie]:
            return [t for t in options if self._reasons.keys().isdisjoint(map(self._root, t.axes))]

        def of_heads(options: list[Tie]) -> list[Tie]:
            return [
                t for side in (1, 0) for t in free(options) if self._root(t.axes[side]) in heads
            ]

        left = list(choices.values())
        while left:
            # Settled ones come first, since their pins narrow the others' choices.
            pending = (
                each for test in (lambda o: not free(o), of_heads) for each in filter(test, left)
            )
            options = next(pending, left[0])
            left = [each for each in left if each is not options]
            longest = sorted(free(options), key=lambda tie: -tie.axes[1][0].shape[tie.axes[1][1]])
            chosen = next(iter(of_heads(options) or longest), None)
            roots = {self._root(place) for tie in options for place in tie.axes}
            reason = next(filter(None, map(self._reasons.get, sorted(roots, key=str))), None)
            if chosen:
                heads |= set(map(self._root, chosen.axes)) if of_heads(options) else set()
                roots -= set(map(self._root, chosen.axes))
                reason = "a reshape makes them a part of other channels"
                yield chosen
            self._reasons = dict.fromkeys(roots, reason or "") | self._reasons

    def _number(self, links: list[Tie]) -> None:
        """Join the places that `links` label alike, and number the units that no pin reaches."""
        sizes = {
            self._root(place): place[0].shape[place[1]]
            for ties in self.ties.values()
            for tie in ties
            for place in tie.axes
        }
        places = DisjointSets[tuple[Axis, int]]()
        for link in links:
            roots = list(map(self._root, link.axes))
            if not all(root in self._reasons for root in roots):
                by_label = defaultdict(list)
                for root, labels in zip(roots, link.labels or ()):
                    for index, label in enumerate(labels.tolist()):
                        by_label[label].append((root, 0 if root in self._reasons else index))
                for same in by_label.values():
                    places.join(same)
        pinned = {places.root((root, 0)): reason for root, reason in self._reasons.items()}
        numbers: dict[tuple[Axis, int], int] = {}
        self._units: dict[Axis, Array] = {}
        for root in (
            root for root, size in sizes.items() if size > 1 and root not in self._reasons
        ):
            found = [places.root((root, index)) for index in range(sizes[root])]
            units = [_WHOLE if p in pinned else numbers.setdefault(p, len(numbers)) for p in found]
            if max(units) == _WHOLE:
                self._reasons[root] = pinned[found[0]]
            else:
                self._units[root] = np.array(units)
        self.count, self.groups = len(numbers), self._grouped()

    def _grouped(self) -> list[Group]:
        signatures = defaultdict(list)
        for root, units in self._units.items():
            for unit, places in Counter(units[units != _WHOLE].tolist()).items():
                signatures[unit].append((root, places))
        members = defaultdict(list)
        for unit, signature in sorted(signatures.items()):
            members[tuple(signature)].append(unit)
        return [
            Group(
                np.array(units),
                min((n for root, n in key if root in self._of_constants), default=1),
            )
            for key, units in members.items()
        ]


def _axis(place: tuple[Value, int]) -> Axis:
    value, axis = place
    return value.key, axis % len(value.shape)


def _cutting_ties(op: Operator) -> list[Tie]:
    """Return an operator's ties, unless it has a second result that they do not follow."""
    return [] if op.outputs[1:] and family_of(op) is not Family.SPLIT else list(ties_of(op))
