"""The weights of a graph, and the reduction axis of each, from the operators that read it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._paddle.operators import Operator
from .._utils.arrays import Array, is_weight, support_of
from ..model.layer_types import LOOKED_UP, TIED, why_convolution_dense
from ..patterns.layout import Layout
from .graph import Graph
from .meanings import Family, factors_of, family_of

_COPIES = (Family.COPY, Family.CAST)
# These keep a weight's zeros in place too. Conv1D unsqueezes a last axis onto its weight.
_ZERO_PRESERVING = ("unsqueeze", "quantize_linear", "dequantize_linear")


@dataclass(frozen=True)
class OperatorUse:
    """How one matrix product, convolution or embedding lookup reads a weight."""

    layout: Layout | None  # None for an embedding's lookup
    groups: int | None = None  # None unless the operator is a convolution
    transposed: bool = False  # whether the operator is a transposed convolution


@dataclass(frozen=True)
class ProgramWeight:
    """A stored tensor of a program, with the products, convolutions and lookups that read it."""

    shape: tuple[int, ...]
    uses: list[OperatorUse]
    mask: str | None  # the name of the stored mask that the program multiplies the tensor by

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """The distinct layouts in which products and convolutions use the weight."""
        return tuple(dict.fromkeys(use.layout for use in self.uses if use.layout))

    @property
    def is_looked_up(self) -> bool:
        """Whether an embedding uses the weight as its table."""
        return any(use.layout is None for use in self.uses)

    def why_dense_by_default(self) -> str | None:
        """Return why `sparsify` would leave this weight dense unless forced, or None."""
        if self.is_looked_up:
            return TIED if self.layouts else LOOKED_UP
        convolutions = ((use.layout, use.groups) for use in self.uses if use.layout and use.groups)
        return next(filter(None, (why_convolution_dense(*pair) for pair in convolutions)), None)


def weights_of(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> dict[str, ProgramWeight]:
    """Find how a graph uses each of the stored tensors whose `shapes` are given by name.

    If the graph has its tensors, a weight is also followed through multiplication by its mask and
    through quantisers, and the masks are left out of the result.
    """
    graph, masks = _without_masking(graph)
    found, mask_names = {}, set(masks.values())
    for name, shape in shapes.items():
        if name not in mask_names:
            uses = _uses(graph, name, tuple(shape), tuple(range(len(shape))), {name})
            found[name] = ProgramWeight(tuple(shape), list(uses), masks.get(name))
    return found


def _uses(
    graph: Graph, key: Hashable, shape: tuple[int, ...], axes: tuple[int, ...], seen: set[Hashable]
) -> Iterator[OperatorUse]:
    """Yield the uses of the value `key`, which is a weight or a copy, and of its copies.

    `shape` is the weight's own shape, and `axes` is the order of the weight's axes in this value.
    """
    for slot, op in graph.readers(key):
        family = family_of(op)
        if family in (*_COPIES, Family.TRANSPOSE) and slot == "x":
            result, order = op.outputs[0].key, op.attributes.get("perm") or range(len(axes))
            # In the old IR a copy may write back to its source.
            if result not in seen and len(order) == len(axes):
                seen.add(result)
                yield from _uses(graph, result, shape, tuple(axes[i] for i in order), seen)
        elif family is Family.PRODUCT and len(shape) > 1:
            for is_right, (name, is_transposed) in enumerate(factors_of(op)):
                if slot == name:
                    axis = axes[-2 if bool(is_right) != is_transposed else -1]
                    yield OperatorUse(Layout.along(shape, axis))
        elif family is Family.CONVOLUTION and slot == "filter" and axes == tuple(sorted(axes)):
            groups, transposed = op.attributes["groups"], op.kind.endswith("_transpose")
            layout = Layout.convolution(shape, groups, transposed=transposed)
            yield OperatorUse(layout, groups, transposed)
        elif family is Family.LOOKUP:
            yield OperatorUse(None)


def _without_masking(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Replace each operator that masks, casts or quantises a weight by a plain copy.

    Returns:
        The new graph, and the name of each masked weight's mask.
    """
    tensors, copies, masks = graph.tensors, {}, dict[str, str]()
    if not tensors:
        return graph, masks
    sources: dict[Hashable, str] = {name: name for name in tensors}
    for op in graph.operators:
        x, y = (next(iter(op.inputs.get(slot, ())), None) for slot in ("x", "y"))
        factors = [sources.get(value.key) if value else None for value in (x, y)]
        quantises = op.kind.startswith("fake_") and "quantize" in op.kind
        weight = x if quantises or op.kind in _ZERO_PRESERVING or family_of(op) in _COPIES else None
        if op.kind == "multiply":
            for value, name, mask in zip((x, y), factors, reversed(factors)):
                if name and mask and _is_mask(tensors[mask], tensors[name]):
                    weight, masks[name] = value, mask
                    break
        if weight is not None:
            copies[op] = [Operator("assign", {"x": [weight]}, op.outputs, {})]
            if weight.key in sources:
                sources[op.outputs[0].key] = sources[weight.key]
    return graph.rewritten(operators=copies), masks


def _is_mask(mask: Array, weight: Array) -> bool:
    """Whether `mask` looks like a mask of `weight`: same shape, and all its non-zeros equal."""
    kept = mask[support_of(mask)] if mask.shape == weight.shape and is_weight(weight) else None
    return kept is not None and bool(np.all(kept == kept[:1]))
