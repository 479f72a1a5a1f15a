"""Rewriting a graph without some of its units: its weights, its shapes and its size constants."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import count
from math import prod
from typing import Any

import numpy as np
import paddle

from .._paddle.operators import Operator, Value
from .._utils.arrays import Array
from .._utils.tensors import to_array
from ..graph.graph import Graph, Stored
from ..graph.layers import calls
from ..graph.layers.constants import Role
from ..graph.meanings import Family, channel_axis, family_of, main_input
from .dead import Removal
from .rules import slices_of
from .sizes import kept_places, shape_after
from .units import Units

# The operators that are told the sizes of their result, and the attribute that holds those.
_SIZES = {
    "reshape": "shape",
    "expand": "shape",
    "expand_as": "target_shape",
    "tile": "repeat_times",
}


def cut(units: Units, removal: Removal) -> Graph:
    """Return the probed graph without these units. Its open sizes stay open."""
    return _Cutter(units, removal).graph()


class _Cutter:
    def __init__(self, units: Units, removal: Removal) -> None:
        self._units, self._probe, self._removal = units, units.probe, removal
        self._readers = {reader.op: reader for reader in units.readers}
        self._stored: dict[Hashable, Stored] = {}
        self._tensors: dict[Hashable, Array] = {}
        self._added: list[Operator] = []  # which go before the operator that is being rewritten
        self._numbers = count()

    def graph(self) -> Graph:
        source, replaced = self._probe.graph, {}
        for op, sized in self._probe.operators.items():
            self._added = []
            rewritten = list(self._rewritten(op, sized))
            replaced[op] = [*self._added, *rewritten]
        computed = (value for op in replaced for value in op.outputs)
        shapes = {value.key: self._smaller(value) for value in computed if self._kept(value)}
        graph = source.rewritten(operators=replaced, values=shapes).pruned()
        stored, tensors = {**source.stored, **self._stored}, {**source.tensors, **self._tensors}
        read = [key for key in tensors if graph.reads(key)]
        return replace(
            graph, stored={k: stored[k] for k in read}, tensors={k: tensors[k] for k in read}
        )

    def _rewritten(self, op: Operator, sized: Operator) -> Iterator[Operator]:
        """Yield what takes the place of `op`. `sized` is its copy with the probe's shapes."""
        if not any(map(self._kept, (*op.operands(), *op.outputs))):
            yield op
            return
        inputs = {slot: list(map(self._constant_or_same, own)) for slot, own in op.inputs.items()}
        new, result = replace(op, inputs=inputs), sized.outputs[0]
        x = result if family_of(op) is Family.EINSUM else main_input(sized)
        if op.kind in ("shape", "shape64"):
            yield from self._with_source_shape(new, x)
        elif family_of(op) is Family.SPLIT and (axis := _split_axis(sized)) in self._kept(x):
            sections = [self._shape(part)[axis] for part in op.outputs]
            yield calls.own_operator(
                calls.split, [main_input(new)], op.outputs, sections=sections, axis=axis
            )
        elif op.kind in _SIZES:
            yield self._resized(new, x, result)
        elif family_of(op) is Family.SLICE:
            yield _with(new, **self._bounds(sized))
        elif op.attributes.get("groups", 1) > 1 and family_of(op) is not Family.SHUFFLE:
            yield _with(
                new, groups=int(op.attributes["groups"] * self._shares(x)[channel_axis(op)])
            )
        else:
            yield from self._with_offset(new, sized)

    def _kept(self, value: Value) -> dict[int, Array]:
        return kept_places(self._units, value.key, self._removal.removed)

    def _shape(self, value: Value) -> tuple[int, ...]:
        return shape_after(self._units, value.key, self._removal.removed)

    def _shares(self, value: Value) -> list[Fraction]:
        """Return the share of each axis that stays."""
        sizes = zip(self._shape(value), self._probe.shapes[value.key])
        return [Fraction(new, old) if old else Fraction(1) for new, old in sizes]

    def _smaller(self, value: Value) -> Value:
        kept = self._kept(value)
        sizes = enumerate(value.shape)
        return Value(
            value.key, tuple(int(kept[a].sum()) if a in kept and n > 0 else n for a, n in sizes)
        )

    def _constant_or_same(self, value: Value) -> Value:
        """Return a smaller stored tensor for a constant that loses places, or else the value."""
        constant, key = self._probe.constants.get(value.key), (value.key, "cut")
        if constant is None or not (kept := self._kept(value)):
            return value
        if key not in self._tensors:
            array = constant.value.numpy()
            for axis, flags in kept.items():
                array = array.compress(flags, axis)
            trainable = constant.role is Role.TRAINABLE if constant.role_is_known else None
            self._store(key, constant.name, array, trainable)
        return Value(key, self._tensors[key].shape)

    def _store(self, key: Hashable, name: str, array: Array, trainable: bool | None) -> None:
        self._stored[key], self._tensors[key] = Stored(name, array.shape, None, trainable), array

    def _fresh(self, shape: tuple[int, ...]) -> Value:
        return Value(("resized", next(self._numbers)), shape)

    def _with_source_shape(self, op: Operator, x: Value) -> Iterator[Operator]:
        """Have `shape` still give the source's sizes, on which a scale or a mean may depend."""
        result, shares = op.outputs[0], self._shares(x)
        readers = [reader for _, reader in self._probe.graph.readers(result.key)]
        parts = [slices_of(r).get(0) if family_of(r) is Family.SLICE else None for r in readers]
        if all(part and set(shares[part]) <= {1} for part in parts):
            yield op
        else:
            actual = self._fresh(result.shape)
            yield replace(op, outputs=[actual])
            yield _rescaling(actual, result, [1 / share for share in shares])

    def _resized(self, op: Operator, x: Value, result: Value) -> Operator:
        """Return an operator with the new sizes of its result, whether given or computed."""
        shares, name = self._shares(result), _SIZES[op.kind]
        if op.kind == "tile":
            shares = [new / old for new, old in zip(shares, self._shares(x))]
        if given := op.attributes.get(name):
            pairs = zip(given, shares[-len(given) :])
            op = _with(op, **{name: [int(n * share) if n > 0 else n for n, share in pairs]})
        is_sizes = [slot for slot in op.inputs if slot not in ("x", "y")]
        sizes = {slot: self._rescaled(op.inputs[slot], shares) for slot in is_sizes}
        return replace(op, inputs=op.inputs | sizes)

    def _rescaled(self, values: Sequence[Value], shares: Sequence[Fraction]) -> list[Value]:
        """Return tensors that together list sizes, with each size multiplied by its share."""
        sizes = [self._probe.integers[value.key] for value in values]
        left, result = list(shares[len(shares) - sum(map(len, sizes)) :]), []
        for value, own in zip(values, sizes):
            # 0 and -1 stand for sizes that the operator works out itself.
            factors = [share if size > 0 else Fraction(1) for size, share in zip(own, left)]
            del left[: len(own)]
            if set(factors) == {1}:
                result.append(value)
                continue
            writer, new = self._probe.graph.writer(value), self._fresh(value.shape)
            # Constants stay constants, so that Paddle still knows the size of each axis.
            if writer and writer.kind == "full" and len(own) == 1 and not writer.operands():
                self._added.append(
                    _with(replace(writer, outputs=[new]), value=float(own[0] * factors[0]))
                )
            elif writer and family_of(writer) is Family.CONCAT:
                parts = {"x": self._rescaled(writer.inputs["x"], factors)}
                self._added.append(replace(writer, inputs=writer.inputs | parts, outputs=[new]))
            else:
                self._added.append(_rescaling(value, new, factors))
            result.append(new)
        return result

    def _bounds(self, sized: Operator) -> dict[str, list[int]]:
        """Return a slice's starts and ends among the places that stay."""
        kept, bounds = self._kept(main_input(sized)), dict[str, list[int]]()
        for name, side in (("starts", 0), ("ends", 1)):
            for index, (axis, part) in enumerate(slices_of(sized).items()):
                if part and axis in kept:
                    own = bounds.setdefault(name, list(sized.attributes[name]))
                    own[index] = int(kept[axis][: part.indices(len(kept[axis]))[side]].sum())
        return bounds

    def _with_offset(self, op: Operator, sized: Operator) -> Iterator[Operator]:
        """Yield an operator, and for a product the sum that its constant inputs used to add."""
        reader, levels = self._readers.get(sized), self._removal.offsets.get(sized)
        kept = self._kept(reader.x).get(reader.x_axis) if reader else None
        if reader is None or levels is None or kept is None or not levels[~kept].any():
            yield op
            return
        constant, result = self._probe.constants[reader.weight.key], op.outputs[0]
        shift = np.tensordot(levels * ~kept, to_array(constant.value), (0, reader.weight_axis))
        if not (shift := shift.reshape(len(shift), -1).sum(axis=1)).any():
            yield op
            return
        rank = len(result.shape)
        axis = channel_axis(op) % rank if family_of(op) is Family.CONVOLUTION else rank - 1
        shift = shift[self._kept(result).get(axis, slice(None))].reshape(
            -1, *[1] * (rank - 1 - axis)
        )
        product, bias = self._fresh(self._smaller(result).shape), self._fresh(shift.shape)
        array = paddle.to_tensor(shift).astype(constant.value.dtype).numpy()
        self._store(bias.key, f"{constant.name}_offset", array, constant.role is Role.TRAINABLE)
        yield replace(op, outputs=[product])
        yield replace(
            calls.own_operator(calls.add, [], [result]), inputs={"x": [product], "y": [bias]}
        )


def _with(op: Operator, **attributes: Any) -> Operator:
    return replace(op, attributes=op.attributes | attributes)


def _rescaling(sizes: Value, result: Value, shares: Sequence[Fraction]) -> Operator:
    ratios = [share.as_integer_ratio() for share in shares]
    return calls.own_operator(calls.rescale_sizes, [sizes], [result], ratios=ratios)


def _split_axis(op: Operator) -> int | None:
    """Return the axis along which a split's parts are shorter, if they keep all axes."""
    whole, part = main_input(op).shape, op.outputs[0].shape
    is_shorter = len(whole) == len(part) and prod(part) < prod(whole)
    return [old == new for old, new in zip(whole, part)].index(False) if is_shorter else None
