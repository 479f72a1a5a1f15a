"""The weights of a program, with the axes that its operators reduce over."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..._paddle import saved
from ..._paddle.operators import Operator
from ..._utils.bitmaps import Array
from ...model.layer_types import LOOKED_UP, TIED, why_convolution_dense
from ...patterns.layout import Layout
from ...programs.uses import OperatorUse, UseIndex
from ..kernels import packing
from . import pickles
from .stored import StoredWeight, is_weight, support_of

# These leave a weight's zeros where they are. Conv1D gives its weight a last axis of one.
_SAME_ZEROS = ("cast", "assign", "unsqueeze", "quantize_linear", "dequantize_linear")


def read_saved(path: Path) -> list[StoredWeight]:
    info = saved.with_suffix(saved.prefix_of(path), saved.INFO)
    # Only the old IR records the state dict's keys.
    records = pickles.read(info) if path.suffix == saved.OLD_IR and info.exists() else {}
    keys = {name: str(record.get("structured_name", name)) for name, record in records.items()}
    return weights_of(saved.read(path), keys)


def weights_of(program: saved.Program, keys: dict[str, str]) -> list[StoredWeight]:
    operators, masks = _without_masking(program)
    uses, found = UseIndex(operators), []
    read = (value.key for operator in program.operators for value in operator.operands())
    for name in dict.fromkeys([*(k for k in read if isinstance(k, str)), *program.tensors]):
        array, names = program.tensors.get(name), (keys.get(name, name), name)
        if array is None or name in masks.values():
            continue
        if packed := kernel_weight(names, array):
            found.append(packed)
        elif is_weight(array) and (own := uses.of(name, array.shape)):
            layouts = tuple(dict.fromkeys(use.layout for use in own if use.layout))
            weight = StoredWeight.of(names, array, layouts, _why_spared(own))
            found.append(_masked(weight, program.tensors[masks[name]]) if name in masks else weight)
        elif is_weight(array) and sum(size > 1 for size in array.shape) > 1:
            found.append(
                StoredWeight.of(names, array, (), "no product or convolution reads it directly")
            )
    return found


def kernel_weight(names: tuple[str, ...], array: Array) -> StoredWeight | None:
    """The weight in a tensor that `accelerate` has packed, if this is one."""
    if not packing.is_packed(array):
        return None
    matrices, groups = packing.unpack(array)
    support = matrices != 0
    stacked, outputs, inputs = support.shape
    shape = (groups * outputs, inputs, stacked // groups)
    layout = Layout(shape, (1, stacked, outputs, inputs), (0, 1, 2, 3), (stacked, outputs, inputs))
    note = "packed for the sparse CPU kernels"
    return StoredWeight(
        names, shape, "float32", array.nbytes, lambda: support, (layout,), None, note
    )


def _masked(weight: StoredWeight, mask: Array) -> StoredWeight:
    def support() -> Array:
        return weight.support() & support_of(mask)

    note = "masked at run time; export removes the mask"
    return replace(weight, bytes=weight.bytes + mask.nbytes, support=support, note=note)


def _without_masking(program: saved.Program) -> tuple[list[Operator], dict[str, str]]:
    """The operators, with each that hands a weight on as a copy; and each weight's mask."""
    sources: dict[Hashable, str] = {name: name for name in program.tensors}
    operators, masks = [], dict[str, str]()
    for operator in program.operators:
        x, y = (next(iter(operator.inputs.get(slot, ())), None) for slot in ("x", "y"))
        factors = [sources.get(value.key) if value else None for value in (x, y)]
        quantises = operator.kind.startswith("fake_") and "quantize" in operator.kind
        weight = x if quantises or operator.kind in _SAME_ZEROS else None
        if operator.kind == "multiply":
            for value, name, mask in zip((x, y), factors, reversed(factors)):
                if name and mask and _is_mask(program.tensors[mask], program.tensors[name]):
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
    kept = mask[support_of(mask)] if mask.shape == weight.shape and is_weight(weight) else None
    return kept is not None and bool(np.all(kept == kept[:1]))


def _why_spared(uses: list[OperatorUse]) -> str | None:
    if any(use.layout is None for use in uses):
        tied = any(use.layout for use in uses)
        return TIED if tied else LOOKED_UP
    reasons = (why_convolution_dense(u.layout, u.groups) for u in uses if u.layout and u.groups)
    return next(filter(None, reasons), None)
