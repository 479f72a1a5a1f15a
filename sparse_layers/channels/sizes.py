"""Counting a graph's parameters and multiply-adds, with and without some of its units."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from math import prod
from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array
from .._utils.tables import with_prefix
from ..graph.layers.constants import Role
from ..graph.meanings import Family, family_of, main_input, operand
from .units import Units


class Size(NamedTuple):
    """A model's channels that could be removed, its parameters, and its weights' multiply-adds."""

    channels: int
    parameters: int
    multiply_adds: int


class Preview(NamedTuple):
    """A model's size before and after shrinking, and the new shapes of its tensors by name.

    Attributes:
        inputs: The shapes of the inputs that the multiply-adds are counted for.
    """

    before: Size
    after: Size
    shapes: dict[str, tuple[int, ...]]
    inputs: list[list[int]]

    def to_dict(self) -> dict[str, dict[str, int]]:
        return {"before": self.before._asdict(), "after": self.after._asdict()}

    def __str__(self) -> str:
        _, parameters, work = (
            f"{with_prefix(old)} to {with_prefix(new)} ({new / (old or 1):.0%})"
            for old, new in zip(self.before, self.after)
        )
        return (
            f"shrinking keeps {self.after.channels:,} of {self.before.channels:,} inner channels; "
            f"parameters go from {parameters}, and multiply-adds from {work} for inputs of "
            + " and ".join("x".join(map(str, shape)) for shape in self.inputs)
        )


def multiply_adds_of(units: Units) -> dict[Hashable, int]:
    """Return the multiply-adds that each constant takes part in, as a matrix or a kernel."""
    counts: Counter[Hashable] = Counter()
    for reader in (r for r in units.readers if family_of(r.op) is Family.PRODUCT):
        summed = reader.weight.shape[reader.weight_axis]
        counts[reader.weight.key] += prod(reader.op.outputs[0].shape) * summed
    for op in (op for op in units.ties if family_of(op) is Family.CONVOLUTION):
        kernel = operand(op, "filter")
        pixels = main_input(op) if op.kind.endswith("transpose") else op.outputs[0]
        if kernel.key in units.probe.constants:
            counts[kernel.key] += prod(pixels.shape) * prod(kernel.shape[1:])
    return counts


def kept_places(units: Units, key: Hashable, removed: Array) -> dict[int, Array]:
    """Return which places stay, for each axis of a value that loses some."""
    stays = np.append(~removed, True)
    flags = {axis: stays[own] for axis, own in units.axes_of(key).items()}
    return {axis: own for axis, own in flags.items() if not own.all()}


def shape_after(units: Units, key: Hashable, removed: Array) -> tuple[int, ...]:
    kept = kept_places(units, key, removed)
    sizes = enumerate(units.probe.shapes[key])
    return tuple(int(kept[axis].sum()) if axis in kept else size for axis, size in sizes)


def size_after(units: Units, removed: Array) -> Size:
    """Return the size of the graph without the `removed` units."""
    constants, shapes = units.probe.constants, units.probe.shapes
    read = {value.key for op in units.ties for value in op.operands()} & constants.keys()
    values = {key: prod(shape_after(units, key, removed)) for key in read}
    # By name, since a tied weight is read both as it is and transposed.
    parameters = {
        constants[key].name: values[key] for key in read if constants[key].role > Role.BUFFER
    }
    work = multiply_adds_of(units)
    return Size(
        sum(group.width * int((~removed[group.units]).sum()) for group in units.groups),
        sum(parameters.values()),
        sum(count * values[key] // prod(shapes[key]) for key, count in work.items() if count),
    )


def preview_of(units: Units, removed: Array) -> Preview:
    """Return what the graph would be without the `removed` units."""
    stored = units.probe.graph.stored.keys() & units.probe.constants.keys()
    changed = (key for key in units.probe.constants if kept_places(units, key, removed))
    shapes = {}
    for key in sorted(changed, key=stored.__contains__):
        shapes[units.probe.constants[key].name] = shape_after(units, key, removed)
    sizes = size_after(units, np.zeros_like(removed)), size_after(units, removed)
    return Preview(*sizes, shapes, [tensor.shape for tensor in units.probe.feed.values()])
