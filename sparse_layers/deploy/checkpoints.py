"""`save` and `load`: a model's state dict as a packed checkpoint."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
from paddle import Tensor, nn

from .. import _paddle
from .._utils import bitmaps, files
from .._utils.arguments import checked_flag
from .._utils.arrays import FLOAT_TYPES, Array, cast_floats, dtype_of, support_of
from .._utils.extras import require
from .._utils.interrupts import uninterrupted
from .._utils.tables import listed
from .._utils.tensors import dtype_name, nonzero
from .._utils.warnings import warn
from ..masks import pruned_values
from ..masks.distributed import refuse_stage_3
from ..masks.update import MaskUpdate
from ..model.masking import attach_masks, forget_traces, remove_masks, warn_before_saving
from ..model.plan import Plan, check_room_for_mask
from ..model.weights import Weight, list_layers, list_weights
from ..optimizer.updates import copy_to_master_weights
from ..patterns import Pattern
from ..patterns.channels import KeptInputs
from ..patterns.detection import pattern_satisfied
from ..patterns.records import parent_pattern
from . import packed_format
from .packed_format import Checkpoint, PackedTensor

Model = TypeVar("Model", bound=nn.Layer)

# A lower share of zeros may be accidental, and a mask would keep those weights at zero.
_MIN_SPARSITY = 0.2


def save(model: nn.Layer, path: files.PathLike) -> None:
    """Write the state dict as a safetensors file in which sparse weights take less space.

    Values and masks are kept bit for bit. The write is atomic, and creates any missing folder.

    Args:
        model: A sparse model, with masks or finalized.
        path: The file to write, such as `"out/net.safetensors"`.

    Raises:
        TypeError: If `model` is not a layer, or `path` is not a path.
        ValueError: If a tensor holds no values.
        OSError: If the file cannot be written. An existing file is then unchanged.

    Example:
        >>> save(model, "out/net.safetensors")
    """
    weights = list_weights(list_layers(model))
    target = files.as_target(path)
    require("safetensors", "safetensors")
    warn_before_saving(weights)
    by_id = {id(weight.tensor): weight for weight in weights}
    finalized = not any(weight.binding for weight in weights)
    checkpoint, keys = Checkpoint(), dict[int, str]()
    for key, tensor in state_without_masks(model, weights).items():
        if keys.setdefault(id(tensor), key) != key:
            checkpoint.aliases[key] = keys[id(tensor)]
        elif id(tensor) in by_id:
            checkpoint.entries[key] = _weight_entry(by_id[id(tensor)], finalized)
        else:
            checkpoint.entries[key] = PackedTensor(tuple(tensor.shape), _paddle.host_array(tensor))
    if not any(entry.pattern for entry in checkpoint.entries.values()):
        warn("no weight of this model is sparse; call sparsify first")
    packed_format.write(checkpoint, target)


def state_without_masks(model: nn.Layer, weights: list[Weight]) -> dict[str, Tensor]:
    """Return the model's state dict without its masks.

    Raises ValueError if a tensor is uninitialised or distributed.
    """
    masks = {id(weight.binding.mask) for weight in weights if weight.binding}
    dense = [w.binding for w in weights if w.binding and w.binding.values_aside is None]
    state = {key: tensor for key, tensor in model.state_dict().items() if id(tensor) not in masks}
    for binding in dense:
        pruned_values.put_back(binding)  # so that the model is as it was
    for key, tensor in state.items():
        refuse_stage_3(tensor)
        if not _paddle.has_values(tensor) and 0 not in tensor.shape:
            raise ValueError(f'"{key}" is not initialised yet, or is a sharded distributed tensor')
    return state


def _weight_entry(weight: Weight, finalized: bool) -> PackedTensor:
    """Return the checkpoint entry for a weight, packed if it has a mask or packing saves space.

    `finalized` means that the model has no masks. The pattern is then detected from the zeros.
    """
    array, binding = _paddle.host_array(weight.tensor), weight.binding
    if binding:
        with _paddle.computing_on(binding.mask):
            mask = _paddle.host_array(nonzero(binding.mask))
        pattern = binding.current_pattern() or binding.pattern
        packed = bitmaps.pack(array, mask)
        return PackedTensor(
            array.shape, *packed, binding.layout, pattern, binding.origin.kept_magnitude
        )
    obstacle = weight.obstacle()
    layout = None if obstacle else weight.main_use.layout
    entry = PackedTensor(
        array.shape, array, layout=layout, spared=obstacle or weight.why_dense_by_default()
    )
    if array.dtype.kind not in "fiu":
        return entry
    kept = support_of(array)
    count = int(np.count_nonzero(kept))
    if bitmaps.packed_bytes(array.size, count, array.itemsize) >= array.nbytes:
        return entry
    values, bitmap = bitmaps.pack(array, kept)
    # In a model with masks, a weight without one was left dense on purpose.
    pruned = finalized and layout and count <= (1 - _MIN_SPARSITY) * array.size
    pattern_found = _detect_pattern(weight, kept) if pruned else None
    spared = None if pattern_found else entry.spared
    return replace(entry, values=values, bitmap=bitmap, pattern=pattern_found, spared=spared)


def _detect_pattern(weight: Weight, kept: Array) -> Pattern | None:
    """Detect the pattern of a weight from `kept`, the flags of its non-zeros."""
    layout = weight.main_use.layout
    assert layout is not None
    with _paddle.computing_on(weight.tensor):
        return pattern_satisfied(layout.to_matrices(_paddle.copy_beside(kept, weight.tensor)))


def load(model: Model, path: files.PathLike, *, cast: bool = False) -> Model:
    """Load the values, masks and patterns of a file from `save` into `model`, in place.

    Args:
        model: A model with the saved architecture and dtypes, dense or sparse. A mask that the
            file does not have is removed, with a warning.
        path: The file.
        cast: Whether to convert the file's values to the model's float types, where they differ.

    Returns:
        `model`.

    Raises:
        TypeError: If `model` is not a layer, or `path` is not a path.
        OSError: If the file cannot be read.
        ValueError: If the file is not from `save`, or is truncated, damaged, of a newer version, or
            for another model, or a value is too large for the type that it is cast to. The model
            is then unchanged.

    Example:
        >>> model = load(Net(), "out/net.safetensors")
    """
    weights = list_weights(list_layers(model))
    state = state_without_masks(model, weights)
    source = files.as_path(path)
    checkpoint = packed_format.read(source)
    entries = dict(checkpoint.entries)
    entries |= {alias: entries[key] for alias, key in checkpoint.aliases.items()}
    for key in _flops_counters(entries) ^ _flops_counters(state):
        entries.pop(key, None)
        state.pop(key, None)
    if checked_flag(cast, "cast"):
        entries |= {key: _cast(key, entries[key], state[key]) for key in state if key in entries}
    by_id = {id(weight.tensor): weight for weight in weights}
    if faults := _mismatches(entries, state, by_id):
        raise ValueError(f'"{source}" does not fit this model:{listed(faults)}')

    loaded = {id(tensor): (tensor, entries[key]) for key, tensor in state.items()}
    found = {weight: loaded[key][1] for key, weight in by_id.items() if key in loaded}
    updates = {
        weight: _mask_update(weight, entry) for weight, entry in found.items() if entry.pattern
    }
    unmasked = [weight for weight in found if weight.binding and weight not in updates]
    if unmasked:
        message = f'"{source}" has these weights dense, so they lose their masks:'
        warn(message + listed(map(str, unmasked)))
    schedule_entries = {
        w: w.binding.schedule_entry for w in updates if w.binding and w.binding.schedule_entry
    }
    plan = _plan(updates)
    with uninterrupted():
        remove_masks(unmasked)
        if newly_masked := [weight for weight in updates if not weight.binding]:
            forget_traces(newly_masked)
        attach_masks(plan, updates, schedule_entries)
        for tensor, entry in loaded.values():
            if not entry.pattern:
                _write_values(entry, tensor)
        copy_to_master_weights([tensor for tensor, _ in loaded.values()])
    return model


def _cast(key: str, entry: PackedTensor, tensor: Tensor) -> PackedTensor:
    """Return `entry` with its values in the type of `tensor`, if both types are floats."""
    if not _can_cast(entry, tensor):
        return entry
    try:
        return replace(entry, values=cast_floats(entry.values, dtype_name(tensor)))
    except OverflowError:
        raise ValueError(f'"{key}" holds values too large for {dtype_name(tensor)}') from None


def _can_cast(entry: PackedTensor, tensor: Tensor) -> bool:
    types = {dtype_of(entry.values), dtype_name(tensor)}
    return len(types) == 2 and types.issubset(FLOAT_TYPES)


def _flops_counters(keys: Collection[str]) -> set[str]:
    """Return the keys of the buffers that `paddle.flops` leaves on a model. They are no state."""
    layers = [key.removesuffix("total_ops") for key in keys if f".{key}".endswith(".total_ops")]
    names = ("total_ops", "total_params", "input_shape", "output_shape")
    return {layer + name for layer in layers for name in names if layer + name in keys}


def _mismatches(
    entries: dict[str, PackedTensor], state: dict[str, Tensor], weights: dict[int, Weight]
) -> list[str]:
    """Return a message for each way in which a file's entries do not fit the model's state."""
    faults = [f'the file lacks "{key}"' for key in state if key not in entries]
    faults += [f'the model lacks "{key}"' for key in entries if key not in state]
    first_keys: dict[int, str] = {}
    for key in (key for key in state if key in entries):
        entry, tensor = entries[key], state[key]
        first = first_keys.setdefault(id(tensor), key)
        in_file = f"{dtype_of(entry.values)}{list(entry.shape)}"
        in_model = f"{dtype_name(tensor)}{list(tensor.shape)}"
        if in_file != in_model:
            hint = "; cast=True converts floats" * _can_cast(entry, tensor)
            faults.append(f'"{key}" is {in_file} in the file and {in_model} in the model{hint}')
        elif not _are_equal(entry, entries[first]):
            faults.append(
                f'"{first}" and "{key}" are one tensor in the model, and differ in the file'
            )
        elif entry.pattern and (reason := _why_no_mask(weights.get(id(tensor)), entry)):
            faults.append(f'"{key}" cannot take its mask: {reason}')
    return faults


def _are_equal(one: PackedTensor, other: PackedTensor) -> bool:
    """Whether two entries have the same pattern and bit-identical values."""
    if one is other:
        return True
    return one.pattern == other.pattern and one.whole().tobytes() == other.whole().tobytes()


def _why_no_mask(weight: Weight | None, entry: PackedTensor) -> str | None:
    """Return why `weight` cannot take the mask of `entry`, or None if it can."""
    if weight is None:
        return "it is no weight of a known layer; register_layer can add it"
    if obstacle := weight.obstacle():
        return obstacle
    assert entry.pattern is not None
    if entry.pattern.follows_axes and weight.main_use.layout != entry.layout:
        return "the model's layer reduces over another axis, or has other groups"
    return None


def _mask_update(weight: Weight, entry: PackedTensor) -> MaskUpdate:
    """Return the update that gives `weight` the mask and values of `entry`."""
    check_room_for_mask(weight)
    # A binding's layout knows which other weights share its channels.
    layout = weight.binding.layout if weight.binding else weight.main_use.layout
    assert layout is not None
    assert entry.pattern is not None
    mask = _paddle.copy_beside(entry.flags().reshape(entry.shape), weight.tensor)
    # Marked as external, so that a running schedule notices a mask from a different step.
    external = entry.kept_magnitude is None or bool(
        weight.binding and weight.binding.schedule_entry
    )
    fill = partial(_write_values, entry)
    return MaskUpdate(
        layout, entry.pattern, mask, entry.kept_magnitude, fill=fill, is_external=external
    )


def _plan(updates: dict[Weight, MaskUpdate]) -> Plan:
    """Return a plan that groups the weights by the pattern that was originally requested."""
    groups: dict[Pattern, list[Weight]] = {}
    for weight, update in updates.items():
        # Without their groups, channels cannot be ranked again, so such a weight keeps its own.
        is_alone = isinstance(update.pattern, KeptInputs) and not update.layout.channels
        groups.setdefault(
            update.pattern if is_alone else parent_pattern(update.pattern), []
        ).append(weight)
    return Plan(list(groups.items()))


def _write_values(entry: PackedTensor, tensor: Tensor) -> None:
    """Write the values of `entry` into `tensor`, in place."""
    if 0 in entry.shape:
        return
    with _paddle.writing_to(tensor) as array:
        if entry.bitmap is None:
            array[...] = entry.values
        else:
            bitmaps.spread(entry.values, entry.flags(), array.reshape(-1))
