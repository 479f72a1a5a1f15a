"""Finding the units that cannot affect a graph's outputs, from the zeros in its weights.

A unit is dead if every product that reads it multiplies it by zeros, or gets only zeros from it,
or gets a constant that can move into that product's bias.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._paddle.operators import Operator
from .._utils.arrays import Array
from .._utils.tensors import nonzero, to_array
from ..graph.meanings import Family, family_of, main_input, multiplied_by
from ..patterns import NM, Block, Pattern
from ..patterns.detection import pattern_satisfied
from ..patterns.layout import Layout
from .rules import Use
from .units import Reader, Units

_SIZED = (Family.RESHAPE, Family.REPEAT, Family.SLICE, Family.SPLIT)  # whose other inputs are sizes


class Removal(NamedTuple):
    """Which units go, and for some readers the constant that each removed input held."""

    removed: Array
    offsets: dict[Operator, Array]


def dead_units(units: Units) -> Removal:
    """Return the units that can go without changing the outputs. Each group keeps at least one."""
    levels = _ConstantChannels(units).levels
    is_needed, offsets = np.zeros(units.count + 1, bool), {}
    for reader in units.readers:
        if (own := units.on(reader.x, reader.x_axis)) is None:
            continue
        is_read = _has_values(units.probe.constants[reader.weight.key].value, reader.weight_axis)
        level = levels.get(reader.x.key, np.full(len(own), np.nan))
        is_needed[own[is_read & (np.isnan(level) if _takes_offset(reader) else level != 0)]] = True
        offsets[reader.op] = np.nan_to_num(level)
    for group in units.groups:
        is_needed[group.units[0]] |= not is_needed[group.units].any()
    is_needed[-1] = True
    _keep_patterns_aligned(units, is_needed)
    return Removal(~is_needed[:-1], offsets)


def _has_values(tensor: Tensor, axis: int) -> Array:
    """Return whether each slice along an axis has a non-zero."""
    flags = np.moveaxis(nonzero(tensor).numpy(), axis, 0)
    return np.asarray(flags.any(axis=tuple(range(1, flags.ndim))))


def _takes_offset(reader: Reader) -> bool:
    """Whether a constant input adds the same to every place of the product's outputs."""
    op, found = reader.op, reader.op.attributes
    if family_of(op) is Family.PRODUCT:
        is_plain = len(reader.weight.shape) == 2 and found.get("alpha", 1) == 1
        return is_plain and main_input(op).key == reader.x.key
    is_padded = any(found["paddings"]) or found["padding_algorithm"] == "SAME"
    return not is_padded and not op.kind.endswith("transpose")


class _ConstantChannels:
    """Follows the channels that do not depend on the input, such as those of a zeroed filter.

    The operators show which channels those are, and one run shows their values.

    Attributes:
        levels: For each value that has such channels, the one number that each of its channels
            holds, or NaN.
    """

    def __init__(self, units: Units) -> None:
        self._units, self._constants = units, units.probe.constants
        self._fixed: dict[Hashable, set[int]] = {}
        self._zero: dict[Hashable, set[int]] = {}
        self.levels: dict[Hashable, Array] = {}
        for key, tensor in units.probe.run():
            if key in units.writers and len(axes := units.axes_of(key)) == 1:
                ((axis, own),) = axes.items()
                if fixed := self._fixed_in(units.writers[key], key, set(own[own >= 0].tolist())):
                    rows = np.moveaxis(to_array(tensor), axis, 0).reshape(len(own), -1)
                    is_level = np.isin(own, list(fixed)) & _is_uniform(rows)
                    level = np.where(is_level, rows[:, :1].sum(axis=1), np.nan)
                    self._fixed[key], self.levels[key] = fixed, level
                    self._zero[key] = fixed - set(own[level != 0].tolist())

    def _fixed_in(self, op: Operator, key: Hashable, held: set[int]) -> set[int]:
        """Return which of the units in an operator's result do not depend on the input."""
        computed = [value for value in op.operands() if value.key not in self._constants]
        if family_of(op) in _SIZED:
            computed = [main_input(op)]
        silenced = set[int]().union(*self._zeros_of_factors(op, key))
        if any(tie.use is Use.SUMMED for tie in self._units.ties[op]):
            return held & silenced
        fixed = set(held)
        for value in computed:
            own = self._fixed.get(value.key, set())
            if family_of(op) is Family.CONCAT:
                axes = self._units.axes_of(value.key).values()
                fixed -= {unit for units in axes for unit in units.tolist()} - own
            else:
                fixed &= own
        return held & (fixed | silenced)

    def _zeros_of_factors(self, op: Operator, key: Hashable) -> Iterator[set[int]]:
        """Yield the units that are zero in each value that an operator multiplies by."""
        keys = {value.key for value in multiplied_by(op)}
        for tie in self._units.ties[op]:
            is_result = any(value.key == key for value, _ in tie.axes)
            for value, axis in tie.axes if is_result else ():
                if value.key not in keys or (own := self._units.on(value, axis)) is None:
                    continue
                if value.key in self._constants:
                    is_used = _has_values(self._constants[value.key].value, axis % len(value.shape))
                    yield set(own.tolist()) - set(own[is_used].tolist())
                else:
                    yield self._zero.get(value.key, set())


def _is_uniform(rows: Array) -> Array:
    """Whether each row holds one finite number, but for rounding."""
    return np.asarray(
        np.isclose(rows, rows[:, :1], 1e-6, 0).all(axis=1) & np.isfinite(rows).all(axis=1)
    )


def _keep_patterns_aligned(units: Units, is_needed: Array) -> None:
    """Keep the units whose removal would shift a weight's N:M groups or blocks."""
    runs = [run for reader in units.readers for run in _aligned_runs(units, reader, is_needed)]
    while partial := [
        run[is_needed[run].any(axis=1)] for run in runs if _is_cut_through(run, is_needed)
    ]:
        for members in partial:
            is_needed[members] = True


def _is_cut_through(runs: Array, is_needed: Array) -> bool:
    return bool((is_needed[runs].any(axis=1) != is_needed[runs].all(axis=1)).any())


def _aligned_runs(units: Units, reader: Reader, is_needed: Array) -> Iterator[Array]:
    """Yield a weight's units in rows that must go together, for each axis with a pattern."""
    weight, inputs = units.probe.constants[reader.weight.key].value, reader.weight_axis
    axes = {
        a: own for a, own in units.axes_of(reader.weight.key).items() if not is_needed[own].all()
    }
    if not axes or inputs > 1:
        return
    support = nonzero(weight)
    live = support.numpy()
    for axis in (0, 1):
        live = live.compress(_has_values(support, axis), axis)
    if not live.size or live.mean() > 0.9:
        return
    pattern, left = _pattern_in(support, inputs), support.numpy()
    for axis, own in axes.items():
        left = left.compress(is_needed[own], axis)
    after = _pattern_in(paddle.to_tensor(left), inputs)
    sides = pattern.shape if isinstance(pattern, Block) else (1, 1)
    if isinstance(after, Block) and prod(after.shape) > prod(sides):
        return  # its blocks were laid out for the shrunk weight, as `compress` does
    sides = (1, pattern.m) if isinstance(pattern, NM) else sides
    for axis, own in axes.items():
        side = sides[axis == inputs]
        yield np.pad(own, (0, -len(own) % side), "edge").reshape(-1, side)


def _pattern_in(support: Tensor, inputs: int) -> Pattern | None:
    layout = Layout.convolution(support.shape, 1, transposed=inputs == 0)
    return pattern_satisfied(layout.to_matrices(support))
