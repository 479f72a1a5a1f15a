"""The weights of a program, live or saved, and how the program uses each."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._paddle.operators import Operator
from .._utils.arrays import Array, is_weight, support_of
from ..model.layer_types import LOOKED_UP, TIED, why_convolution_dense
from ..patterns.layout import Layout
from .uses import OperatorUse, UseIndex

# Operators that keep a weight's zeros in place. Conv1D unsqueezes a last axis onto its weight.
_ZERO_PRESERVING = ("cast", "assign", "unsqueeze", "quantize_linear", "dequantize_linear")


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


def weights_of(
    operators: Sequence[Operator],
    shapes: Mapping[str, Sequence[int]],
    values: Mapping[str, Array] | None = None,
) -> dict[str, ProgramWeight]:
    """Find how a program uses each of its stored tensors.

    Args:
        operators: The program's operators, in running order.
        shapes: The shape of each stored tensor, by name.
        values: The stored tensors. If given, a weight is also followed through multiplication by
            its mask and through quantisers, and the masks are left out of the result.
    """
    masks: dict[str, str] = {}
    if values is not None:
        operators, masks = _without_masking(operators, values)
    index, mask_names = UseIndex(operators), set(masks.values())
    return {
        name: ProgramWeight(tuple(shape), index.of(name, tuple(shape)), masks.get(name))
        for name, shape in shapes.items()
        if name not in mask_names
    }


def _without_masking(
    original: Sequence[Operator], tensors: Mapping[str, Array]
) -> tuple[list[Operator], dict[str, str]]:
    """Replace each operator that masks, casts or quantises a weight by a plain copy.

    Returns:
        The new operators, and the name of each masked weight's mask.
    """
    sources: dict[Hashable, str] = {name: name for name in tensors}
    operators, masks = [], dict[str, str]()
    for operator in original:
        x, y = (next(iter(operator.inputs.get(slot, ())), None) for slot in ("x", "y"))
        factors = [sources.get(value.key) if value else None for value in (x, y)]
        quantises = operator.kind.startswith("fake_") and "quantize" in operator.kind
        weight = x if quantises or operator.kind in _ZERO_PRESERVING else None
        if operator.kind == "multiply":
            for value, name, mask in zip((x, y), factors, reversed(factors)):
                if name and mask and _is_mask(tensors[mask], tensors[name]):
                    weight, masks[name] = value, mask
                    break
        if weight is None:
            operators.append(operator)
            continue
        operators.append(Operator("assign", {"x": [weight]}, operator.outputs, {}))
        if weight.key in sources:
            sources[operator.outputs[0].key] = sources[weight.key]
    return operators, masks


def _is_mask(mask: Array, weight: Array) -> bool:
    """Whether `mask` looks like a mask of `weight`: same shape, and all its non-zeros equal."""
    kept = mask[support_of(mask)] if mask.shape == weight.shape and is_weight(weight) else None
    return kept is not None and bool(np.all(kept == kept[:1]))
