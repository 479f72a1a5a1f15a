"""Reading the weights of packed files and of state dicts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..._utils.arrays import Array, is_weight, support_of
from ..._utils.extras import imported
from ...masks.hooks import mask_name
from ...model.layer_types import why_convolution_dense
from ...patterns.layout import Layout
from .. import packed_format
from . import pickles
from .programs import kernel_weight
from .stored import StoredWeight

_GENERATED_NAMES = "StructuredToParameterName@@"
_PIECES = "UnpackBigParamInfor@@"
_SAFETENSORS_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1"}
_EMBEDDING = re.compile(r"(embed[^.]*|\bwte|\bwpe)\.(weight|w_\d+)(_deepcopy_\d+)*$", re.IGNORECASE)
_RECURRENT = re.compile(r"weight_[ih]h(_l\d+.*)?$|^(lstm|gru|simple_rnn)_cell_\d+\.w_")
_OPTIMIZER_STATE = re.compile(r"_(moment\d?(_max)?|velocity)_\d+$|(^|\.)master_weights\.")


def read_packed(path: Path) -> list[StoredWeight]:
    """Return the weights of a packed checkpoint from `save`."""
    checkpoint, found = packed_format.read(path), []
    for key, entry in checkpoint.entries.items():
        names = (key, *(alias for alias, main in checkpoint.aliases.items() if main == key))
        if entry.layout or entry.spared:
            dtype, size = packed_format.dtype_of(entry.values), entry.stored_bytes()
            support = lambda entry=entry: support_of(entry.whole())  # noqa: E731
            layouts = (entry.layout,) if entry.layout else ()
            found.append(
                StoredWeight(names, entry.shape, dtype, size, support, layouts, entry.spared)
            )
        elif packed := kernel_weight(names, entry.values):
            found.append(packed)
    return found


def read_safetensors(path: Path) -> list[StoredWeight]:
    """Return the weights of a plain safetensors state dict, as PaddleNLP writes them."""
    listed = imported("safetensors", "safetensors").deserialize(path.read_bytes())
    arrays = {
        key: np.frombuffer(item["data"], _SAFETENSORS_DTYPES[item["dtype"]]).reshape(item["shape"])
        for key, item in sorted(listed, key=lambda pair: pair[0])
        if item["dtype"] in _SAFETENSORS_DTYPES
    }
    return _weights_among(arrays, {})


def read_pickled(path: Path) -> list[StoredWeight]:
    """Return the weights of a pickled state dict from `paddle.save`."""
    arrays, generated = {}, {}
    for key, array, name in _arrays_in(pickles.read(path), "", set()):
        if array is not None:
            arrays[key], generated[key] = array, name
    return _weights_among(arrays, generated)


def _arrays_in(value: Any, key: str, seen: set[int]) -> Iterator[tuple[str, Array | None, str]]:
    """Yield (dotted key, array, Paddle's generated name) for each array in nested containers."""
    if isinstance(value, pickles.PickledArray):
        yield key or "(tensor)", value.array(), ""
    elif isinstance(value, tuple) and [type(item) for item in value] == [str, pickles.PickledArray]:
        yield key or value[0], value[1].array(), value[0]
    elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
        seen.add(id(value))
        items = value if isinstance(value, dict) else dict(enumerate(value))
        if items.get(_PIECES):
            raise ValueError("it holds weights in pieces; save it again with protocol=4")
        for name, item in items.items():
            for path, array, generated in _arrays_in(item, f"{key}.{name}".lstrip("."), seen):
                yield path, array, generated or str(items.get(_GENERATED_NAMES, {}).get(name, ""))


def _weights_among(arrays: dict[str, Array], generated: dict[str, str]) -> list[StoredWeight]:
    """Return the weights among a state dict's arrays, without masks or optimizer state.

    A shared weight is listed once. `generated` maps keys to the names that Paddle generated.
    """
    masks = {mask_name(key) for key in arrays}
    found: dict[tuple[str, int], StoredWeight] = {}
    for key, array in arrays.items():
        name = generated.get(key) or key
        if packed := kernel_weight((key,), array):
            found[key, 0] = packed
        elif is_weight(array) and key not in masks and not _OPTIMIZER_STATE.search(key):
            # A shared weight is stored under each of its keys, with one generated name.
            identity = (name, hash(array.tobytes()))
            if duplicate := found.get(identity):
                found[identity] = replace(duplicate, names=(*duplicate.names, key))
            else:
                found[identity] = StoredWeight.of(
                    (key, name), array, *_guess_use(name, array.shape)
                )
    return list(found.values())


def _guess_use(name: str, shape: tuple[int, ...]) -> tuple[tuple[Layout, ...], str | None]:
    """Guess a weight's layouts, and why it is dense by default, from its name and shape.

    A state dict does not record how a weight is used.
    """
    if _RECURRENT.search(name):
        return (), "recurrent weight, by its name"
    if len(shape) == 2 and _EMBEDDING.search(name):
        return (), "embedding table, by its name"
    if len(shape) == 2:
        return (Layout.along(shape, 0),), None
    layout = Layout.convolution(shape, 1, transposed="transpose" in name.lower())
    return (layout,), why_convolution_dense(layout, 1)
