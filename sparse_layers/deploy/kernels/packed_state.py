"""Keeping a packed weight whole when its model is cast, or loads a state dict."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ... import _paddle
from ..._utils.arrays import Array
from ..._utils.tables import listed
from ...model.layer_types import PACKED
from ...reporting import Acceleration, KernelChoice
from . import packing


class PackedBuffers(OrderedDict[str, Any]):
    """A converted layer's buffer table. A parent's casts and loads call nothing else of a child."""

    def items(self) -> Any:
        if _paddle.is_being_cast():
            return [(name, buffer) for name, buffer in super().items() if name != PACKED]
        if loading := _paddle.state_being_loaded():
            model, state, is_structured = loading
            tables = map(_paddle.own_buffers, model.sublayers(include_self=True))
            if self is next((table for table in tables if PACKED in table), None):
                _load_packed(model, state, is_structured)
        return super().items()


def _load_packed(model: nn.Layer, state: Mapping[str, Any], is_structured: bool) -> None:
    """Load the packed weights in `state`, whose lengths Paddle would take for a mismatch.

    Raises:
        ValueError: If any weight would be left out. Nothing has changed then.
    """
    arrays, faults = {}, []
    for name, layer in model.named_sublayers(include_self=True):
        dense_key, key = (f"{name}.{own}".removeprefix(".") for own in ("weight", PACKED))
        own = _paddle.own_buffers(layer).get(PACKED)
        if own is not None and not is_structured:
            key = own.name
        if own is None:
            faults += [f'"{key}" is packed, and the layer here is dense'] * (key in state)
        elif key in state:
            arrays[layer] = array = np.array(state[key])
            if not (packing.is_packed(array) and packing.is_intact(array)):
                faults.append(f'"{key}" is damaged')
            elif packing.sizes_of(array) != packing.sizes_of(own.numpy()):
                faults.append(f'"{key}" belongs to a layer of another shape')
        elif dense_key in state:
            faults.append(f'"{dense_key}" is dense, and the layer here is packed')
        elif not is_structured:
            faults.append(f'nothing has the generated name of the packed "{dense_key}"')
    if faults:
        raise ValueError(
            "this state does not fit the accelerated model, which was left as it is. Load the "
            "weights into the original model, and call accelerate again:" + listed(faults)
        )
    changed = [
        layer
        for layer in arrays
        if not np.array_equal(arrays[layer], getattr(layer, PACKED).numpy())
    ]
    if changed:
        Acceleration.remove_from(model)
    for layer in changed:
        _describe(layer, arrays[layer])
        _paddle.replace_memory(getattr(layer, PACKED), paddle.to_tensor(arrays[layer]))


def _describe(layer: nn.Layer, packed: Array) -> None:
    """Replace what the report says of the layer's earlier weight."""
    for choice in KernelChoice.on(layer):
        matrices, _ = packing.unpack(packed)
        entry = replace(
            choice.entry,
            sparsity=float(np.mean(matrices == 0)),
            precision="int8" if matrices.dtype == np.int8 else "float32",
            packed_bytes=len(packed),
            pattern=None,
            speedup=None,
            int8_error=None,
            kernel_note=None,
        )
        replace(choice, entry=entry).leave_on(layer)
