"""`save`: a model's state dict as a packed checkpoint."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
from paddle import Tensor, nn

from .. import _paddle, bitmaps, files
from ..bitmaps import Array
from ..distributed import refuse_stage_3
from ..extras import require
from ..masking import warn_if_short
from ..patterns import Pattern
from ..patterns.detection import pattern_satisfied
from ..survey import Weight, places_in, weights_in
from ..tensors import nonzero
from . import packed_files
from .packed_files import Checkpoint, Entry

# Fewer zeros than this may be chance, and a mask would freeze them.
_LEAST_SPARSITY = 0.2


def save(model: nn.Layer, path: files.PathLike) -> None:
    """Write the state dict as a safetensors file in which sparse weights take less room.

    Values and masks are kept bit for bit. The write is atomic, and makes any missing folder.

    Args:
        model: A sparse model, with masks or finalized.
        path: The file to write, such as `"out/net.safetensors"`.

    Raises:
        TypeError: If `model` is not a layer, or `path` is not a path.
        ValueError: If a tensor holds no values.
        OSError: If the file cannot be written. An older one is then unchanged.

    Example:
        >>> save(model, "out/net.safetensors")
    """
    weights = weights_in(places_in(model))
    target = files.as_target(path)
    require("safetensors", "safetensors")
    warn_if_short(weights)
    by_id = {id(weight.tensor): weight for weight in weights}
    finalized = not any(weight.binding for weight in weights)
    checkpoint, keys = Checkpoint(), dict[int, str]()
    for key, tensor in state_without_masks(model, weights).items():
        if keys.setdefault(id(tensor), key) != key:
            checkpoint.aliases[key] = keys[id(tensor)]
        elif id(tensor) in by_id:
            checkpoint.entries[key] = _weight_entry(by_id[id(tensor)], finalized)
        else:
            checkpoint.entries[key] = Entry(tuple(tensor.shape), _paddle.host_array(tensor))
    if not any(entry.pattern for entry in checkpoint.entries.values()):
        warnings.warn("no weight of this model is sparse; call sparsify first", stacklevel=2)
    packed_files.write(checkpoint, target)


def state_without_masks(model: nn.Layer, weights: list[Weight]) -> dict[str, Tensor]:
    masks = {id(weight.binding.mask) for weight in weights if weight.binding}
    state = {key: tensor for key, tensor in model.state_dict().items() if id(tensor) not in masks}
    for key, tensor in state.items():
        refuse_stage_3(tensor)
        if not _paddle.has_values(tensor) and 0 not in tensor.shape:
            raise ValueError(f'"{key}" is not initialised yet, or is a distributed tensor')
    return state


def _weight_entry(weight: Weight, finalized: bool) -> Entry:
    array, binding = _paddle.host_array(weight.tensor), weight.binding
    if binding:
        with _paddle.computing_on(binding.mask):
            mask = _paddle.host_array(nonzero(binding.mask))
        pattern = binding.present_pattern() or binding.pattern
        packed = bitmaps.pack(array, mask)
        return Entry(array.shape, *packed, binding.layout, pattern, binding.kept_magnitude)
    obstacle = weight.obstacle()
    layout = None if obstacle else weight.main_use.layout
    entry = Entry(array.shape, array, layout=layout, spared=obstacle or weight.why_spared())
    if array.dtype.kind not in "fiu":
        return entry
    kept = array.view(f"u{array.itemsize}") != 0  # by bits, so that -0.0 comes back as it was
    count = int(np.count_nonzero(kept))
    if bitmaps.packed_bytes(array.size, count, array.itemsize) >= array.nbytes:
        return entry
    values, bitmap = bitmaps.pack(array, kept)
    # In a model with masks, a weight without one was left dense on purpose.
    pruned = finalized and layout and count <= (1 - _LEAST_SPARSITY) * array.size
    pattern_found = _pattern_of(weight, kept) if pruned else None
    spared = None if pattern_found else entry.spared
    return replace(entry, values=values, bitmap=bitmap, pattern=pattern_found, spared=spared)


def _pattern_of(weight: Weight, kept: Array) -> Pattern | None:
    layout = weight.main_use.layout
    assert layout is not None
    with _paddle.computing_on(weight.tensor):
        return pattern_satisfied(layout.to_matrices(_paddle.copy_beside(kept, weight.tensor)))
