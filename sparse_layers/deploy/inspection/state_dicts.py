"""Reading the weights of state dicts: pickled, safetensors or packed, whole or in shards."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ..._utils import pickles
from ..._utils.arrays import Array, dtype_of, float8, is_weight, mapped, support_of
from ..._utils.extras import imported
from ...masks.hooks import mask_name
from ...model.layer_types import why_convolution_dense
from ...patterns.layout import Layout
from .. import packed_format
from .programs import kernel_weight
from .stored import StoredWeight

_GENERATED_NAMES = "StructuredToParameterName@@"
_PIECES = "UnpackBigParamInfor@@"
_SAFETENSORS_DTYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (2, 4, 8)},
    **{"BF16": "<u2", "I8": "i1", "U8": "u1", "BOOL": "?"},
    **{"F8_E4M3": float8("e4m3fn"), "F8_E5M2": float8("e5m2")},
}
_EMBEDDING = re.compile(r"(embed[^.]*|\bwte|\bwpe)\.(weight|w_\d+)(_deepcopy_\d+)*$", re.IGNORECASE)
_RECURRENT = re.compile(r"weight_[ih]h(_l\d+.*)?$|^(lstm|gru|simple_rnn)_cell_\d+\.w_")
_WEIGHT = re.compile(r"weight(?!_shape|_g_idx)[^.]*$|(^|\.)w_\d+[^.]*$")
_OPTIMIZER_STATE = re.compile(r"_(moment\d?(_max)?|velocity)_\d+$|(^|\.)master_weights\.")


@dataclass
class StateDict:
    """The tensors of one or more files of a state dict.

    Attributes:
        arrays: The tensors that can be read, by key.
        generated: The names that Paddle generated for them, where a file records those.
        unreadable: The matrices and kernels whose type is unknown.
        outputs_first: Whether a file says that it stores Linear weights as `[out, in]`.
    """

    arrays: dict[str, Array] = field(default_factory=dict)
    generated: dict[str, str] = field(default_factory=dict)
    unreadable: list[StoredWeight] = field(default_factory=list)
    outputs_first: bool = False


def read_state_dict(paths: list[Path], outputs_first: bool | None) -> list[StoredWeight]:
    """Return the weights of a state dict in one file, or in several shards.

    `outputs_first` says whether Linear weights are `[out, in]`; None leaves that to the files.
    """
    state = StateDict()
    for path in paths:
        with path.open("rb") as file:
            is_safetensors = packed_format.is_safetensors(file.read(10))
        (_add_safetensors if is_safetensors else _add_pickled)(path, state)
    if outputs_first is not None:
        state.outputs_first = outputs_first
    return [*_weights_among(state), *state.unreadable]


def read_packed(path: Path) -> list[StoredWeight]:
    """Return the weights of a packed checkpoint from `save`."""
    checkpoint, found = packed_format.read(path), []
    for key, entry in checkpoint.entries.items():
        names = (key, *(alias for alias, main in checkpoint.aliases.items() if main == key))
        if entry.layout or entry.spared:
            dtype, size = dtype_of(entry.values), entry.stored_bytes()
            support = lambda entry=entry: support_of(entry.whole())  # noqa: E731
            layouts = (entry.layout,) if entry.layout else ()
            found.append(
                StoredWeight(names, entry.shape, dtype, size, support, layouts, entry.spared)
            )
        elif packed := kernel_weight(names, entry.values):
            found.append(packed)
    return found


def shards_in(index: Path) -> list[Path]:
    """Return the files that a sharded checkpoint's index names."""
    try:
        names = sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f'"{index}" is damaged, or is no index of shards: {error!r}') from None
    if outside := [name for name in names if Path(name).name != name]:
        raise ValueError(f'"{index}" names a shard outside its folder: "{outside[0]}"')
    if missing := [name for name in names if not index.with_name(name).is_file()]:
        raise FileNotFoundError(f'"{index}" names the shard "{missing[0]}", which does not exist')
    return [index.with_name(name) for name in names]


def _add_safetensors(path: Path, state: StateDict) -> None:
    """Add the tensors of a plain safetensors file to `state`, as views of the mapped file."""
    library = imported("safetensors", "safetensors")
    # The library checks the file, but it copies each tensor and has no bfloat16 for NumPy.
    try:
        with library.safe_open(path, framework="np") as file:
            state.outputs_first |= (file.metadata() or {}).get("format") == "pt"
    except library.SafetensorError as error:
        raise ValueError(f'"{path}" is truncated or damaged: {error}') from None
    data = mapped(path)
    start = 8 + int.from_bytes(data[:8], "little")
    for key, item in sorted(json.loads(data[8:start]).items()):
        if key == "__metadata__":
            continue
        (begin, end), shape, dtype = item["data_offsets"], tuple(item["shape"]), item["dtype"]
        if dtype in _SAFETENSORS_DTYPES:
            flat = np.frombuffer(data, _SAFETENSORS_DTYPES[dtype], prod(shape), start + begin)
            state.arrays[key] = flat.reshape(shape)
        elif len(shape) > 1:
            why = f"its type {dtype} cannot be read"
            state.unreadable.append(StoredWeight.unreadable((key,), shape, dtype, end - begin, why))


def _add_pickled(path: Path, state: StateDict) -> None:
    """Add the tensors of a file from `paddle.save` to `state`."""
    for key, array, name in _arrays_in(pickles.read(path), "", set()):
        if array is not None:
            state.arrays[key], state.generated[key] = array, name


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


def _weights_among(state: StateDict) -> list[StoredWeight]:
    """Return the weights among a state dict's arrays, without masks or optimizer state.

    A shared weight is listed once.
    """
    masks = {mask_name(key) for key in state.arrays}
    found: dict[tuple[str, int], StoredWeight] = {}
    for key, array in state.arrays.items():
        name = state.generated.get(key) or key
        if packed := kernel_weight((key,), array):
            found[key, 0] = packed
        elif key in masks or _OPTIMIZER_STATE.search(key):
            continue
        elif is_weight(array):
            # A shared weight is stored under each of its keys, with one generated name.
            identity = (name, hash(array.tobytes()) if name != key else 0)
            if duplicate := found.get(identity):
                found[identity] = replace(duplicate, names=(*duplicate.names, key))
            else:
                use = _guess_use(name, array.shape, state.outputs_first)
                found[identity] = StoredWeight.of((key, name), array.view, *use)
        elif array.ndim > 1 and array.dtype.kind in "iu" and _WEIGHT.search(key):
            why = "its integers may each pack several weights"
            sizes = array.shape, dtype_of(array), array.nbytes
            found[key, 0] = StoredWeight.unreadable((key, name), *sizes, why)
    return list(found.values())


def _guess_use(
    name: str, shape: tuple[int, ...], outputs_first: bool
) -> tuple[tuple[Layout, ...], str | None]:
    """Guess a weight's layouts, and why it is dense by default, from its name and shape.

    A state dict does not record how a weight is used.
    """
    if _RECURRENT.search(name):
        return (), "recurrent weight, by its name"
    if len(shape) == 2 and _EMBEDDING.search(name):
        return (), "embedding table, by its name"
    if len(shape) == 2:
        return (Layout.along(shape, int(outputs_first)),), None
    layout = Layout.convolution(shape, 1, transposed="transpose" in name.lower())
    return (layout,), why_convolution_dense(layout, 1)
