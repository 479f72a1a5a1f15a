"""`report`: checking a model's stored weights. Nothing here changes or repairs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from heapq import merge
from math import prod
from operator import methodcaller
from typing import Any

from paddle import Tensor, nn

from .. import _paddle
from .._utils import bitmaps
from .._utils.tensors import count, dtype_name, is_finite, nonzero
from ..channels.shrinking import preview
from ..channels.signs import has_channel_masks, shows_dead_channels
from ..channels.sizes import Preview
from ..masks import Binding
from ..masks.averaging import has_fractions
from ..masks.hooks import bindings_of
from ..model.layer_types import TRANSPOSED, has_packed_layers
from ..model.weights import LayerUse, NamedLayer, Weight, list_layers, list_weights
from ..patterns import NM, Pattern
from ..patterns.channels import KeptInputs
from ..patterns.layout import Layout
from . import plots, tensor_cores
from .counting import LayerShapes
from .results import LayerReport, Report

_NOTHING_PRUNED = "the pattern prunes none of this layer"
_CHOICES = "_sparse_layers_kernels"
_ACCELERATION = "_sparse_layers_acceleration"


@dataclass(frozen=True)
class KernelChoice:
    """The kernel that `accelerate` chose for a weight.

    For a packed weight, `check` returns a description of any damage to the packed data, or None.
    """

    entry: LayerReport
    check: Callable[[nn.Layer], str | None] | None
    layout: Layout | None

    def leave_on(self, layer: nn.Layer) -> None:
        """Store this record on `layer`, where `report` will find it."""
        vars(layer).setdefault(_CHOICES, {})[self.entry.weight] = self

    @staticmethod
    def on(layer: nn.Layer) -> list[KernelChoice]:
        """Return the records that are stored on `layer`."""
        return list(vars(layer).get(_CHOICES, {}).values())


@dataclass(frozen=True)
class Acceleration:
    """What `accelerate` found out about a whole model. The fields are those of `Report`."""

    output_error: float | None = None
    onednn: bool | None = None
    serving: str | None = None

    def leave_on(self, model: nn.Layer) -> None:
        """Store this record on `model`, where `report` will find it."""
        vars(model)[_ACCELERATION] = self

    @staticmethod
    def remove_from(model: nn.Layer) -> None:
        """Delete the records of `model` and its parts, which were measured with other weights."""
        for layer in model.sublayers(include_self=True):
            vars(layer).pop(_ACCELERATION, None)


def report(model: nn.Layer, example: Any = None) -> Report:
    """Measure every weight of `model`, and check the stored values against masks and patterns.

    Args:
        model: Any `paddle.nn.Layer`, sparse or not.
        example: What the model is called with: a tensor or array, a tuple or list of arguments, or
            a dict of keywords. With it, a copy of the model is run to count multiply-adds,
            and traced if it has dead channels, to show what `shrink` would leave.

    Returns:
        A `Report`.

    Raises:
        TypeError: If `model` is not a layer.
        ValueError: If the model fails on the example.

    Example:
        >>> assert report(model).ok
    """
    named_layers = list_layers(model)
    order = {named: index for index, named in enumerate(named_layers)}
    calls = None if example is None else LayerShapes(model, example)
    found, stalled = [], cache(methodcaller("why_stalled"))
    shrinking, note = _shrinking(model, example)
    for weight in list_weights(named_layers):
        users = {use.owner.layer: use.layout for use in weight.uses}
        entry = _with_multiply_adds(
            _with_kernel_choice(weight, _examine(weight, stalled)), calls, users
        )
        if shrinking:
            shapes = filter(None, (shrinking.shapes.get(use.key) for use in weight.uses))
            entry = replace(entry, shrunk_shape=next(shapes, None))
        found.append((weight.main_use.owner, entry))
    # Packed weights are not parameters, so they are listed separately and merged in layer order.
    entries = merge(found, _packed_entries(named_layers, calls), key=lambda pair: order[pair[0]])
    record = vars(model).get(_ACCELERATION, Acceleration())
    layers = tuple(entry for _, entry in entries)
    return Report(layers, **vars(record), shrinking=shrinking, shrinking_note=note)


def _shrinking(model: nn.Layer, example: Any) -> tuple[Preview | None, str | None]:
    """Return what shrinking would leave of a model with dead channels, or why that is unknown."""
    if example is None:
        return None, "report(model, example) shows the size after shrinking" * has_channel_masks(
            model
        ) or None
    if has_packed_layers(model) or not shows_dead_channels(model):
        return None, None
    try:
        return preview(model, example), None
    except ValueError as error:
        return None, str(error).partition("\n")[0]


def _with_multiply_adds(
    entry: LayerReport, calls: LayerShapes | None, users: dict[nn.Layer, Layout | None]
) -> LayerReport:
    """Return `entry` with the multiply-adds of the layers that use the weight, if known."""
    if calls is None:
        return entry
    counts = [calls.tokens(layer, layout) for layer, layout in users.items() if layout]
    if all(tokens is None for tokens in counts):
        return entry
    size, tokens = prod(entry.shape), sum(tokens or 0 for tokens in counts)
    zeros = round(entry.sparsity * size)
    return replace(entry, multiply_adds=size * tokens, multiply_adds_saved=zeros * tokens)


def _with_kernel_choice(weight: Weight, entry: LayerReport) -> LayerReport:
    """Return `entry` with what `accelerate` recorded, if the weight has a record and no mask."""
    choice = vars(weight.main_use.owner.layer).get(_CHOICES, {}).get(entry.weight)
    if choice is None or weight.binding:
        return entry
    recorded = choice.entry
    return replace(
        entry,
        pattern=recorded.pattern,
        reason=recorded.reason,
        kernel=recorded.kernel,
        speedup=recorded.speedup,
        int8_error=recorded.int8_error,
    )


def _packed_entries(
    named_layers: list[NamedLayer], calls: LayerShapes | None
) -> Iterator[tuple[NamedLayer, LayerReport]]:
    """Yield each packed weight's layer and report entry, after checking the packed data."""
    seen = set()
    for named in named_layers:
        for choice in KernelChoice.on(named.layer):
            if choice.check and id(choice) not in seen:
                seen.add(id(choice))
                fault = choice.check(named.layer)
                entry = replace(choice.entry, name=named.name, valid=not fault, reason=fault)
                yield named, _with_multiply_adds(entry, calls, {named.layer: choice.layout})


def _examine(weight: Weight, why_stalled: Callable[[Any], str | None]) -> LayerReport:
    """Measure one weight, check it against its mask and pattern, and return its report entry."""
    use, tensor, binding = weight.main_use, weight.tensor, weight.binding
    size, sparsity = prod(tensor.shape), 0.0
    pattern = valid = None
    reason: str | None = weight.obstacle() or weight.recalled_reason() or "no mask"
    fields: dict[str, Any] = {}
    if size and _paddle.has_values(tensor):
        with _paddle.computing_on(tensor):
            support = nonzero(tensor)
            if binding and binding.keeps_pruned_values:
                support = support & nonzero(binding.mask)
            non_zeros = count(support)
            sparsity = (size - non_zeros) / size
            fields = _size_fields(weight, non_zeros)
            if use.layout and non_zeros < size:
                fields |= _structure_fields(
                    use, use.layout.to_matrices(support), dtype_name(tensor)
                )
            if binding:
                pattern = binding.current_pattern()
                fault = _why_invalid(binding, pattern) or _missing_mask_error(weight)
                valid, pattern = fault is None, pattern or binding.pattern
                if isinstance(pattern, KeptInputs):
                    fields["inputs_kept"] = int(pattern.flags.sum()), len(pattern.flags)
                reason = fault or (_NOTHING_PRUNED if bool(nonzero(binding.mask).all()) else None)
    if binding and binding.origin.calibration:
        fields.update(
            reconstruction_error=binding.origin.calibration.error,
            calibration_note=binding.origin.calibration.note,
        )
    if binding and binding.schedule_entry:
        runner, target = binding.schedule_entry.runner, binding.schedule_entry.sparsity
        if binding.schedule_entry.target.ranks_jointly and valid and not runner.is_running:
            target = sparsity  # training has settled each layer's share
        fields.update(target_sparsity=target, schedule=str(runner))
        if runner.is_running and valid:
            reason = why_stalled(runner)
            valid = reason is None
    others = [other.key for other in weight.uses if other is not use]
    return LayerReport(
        name=use.owner.name,
        weight=use.attribute,
        shape=tuple(tensor.shape),
        pattern=str(pattern) if pattern else None,
        sparsity=sparsity,
        kept_magnitude=binding.origin.kept_magnitude if binding else None,
        valid=valid,
        reason=reason,
        shared_with=tuple(others),
        **fields,
    )


def _size_fields(weight: Weight, non_zeros: int) -> dict[str, Any]:
    """Return the `LayerReport` fields for the weight's dense and packed size in bytes."""
    size, item = prod(weight.tensor.shape), weight.tensor.element_size()
    if weight.binding:
        packed = bitmaps.packed_bytes(size, count(nonzero(weight.binding.mask)), item)
    else:
        packed = min(size * item, bitmaps.packed_bytes(size, non_zeros, item))
    return {"dense_bytes": size * item, "packed_bytes": packed}


def _structure_fields(use: LayerUse, support: Tensor, dtype: str) -> dict[str, Any]:
    """Return the `LayerReport` fields for the plot's close-up and for sparse tensor cores."""
    found: dict[str, Any] = {"_corner": plots.corner_of(support)}
    layout = use.layout
    if layout is None or NM(2, 4).obstacle(layout) or not NM(2, 4).fits(support):
        return found
    if isinstance(use.owner.layer, TRANSPOSED):
        found.update(tensor_core_obstacle="transposed convolution")
    else:
        obstacle = tensor_cores.why_not(layout, dtype)
        found.update(fits_tensor_cores=obstacle is None, tensor_core_obstacle=obstacle)
        found.update(tensor_core_dtypes=tensor_cores.dtypes_for(layout))
    return found


def _why_invalid(binding: Binding, pattern: Pattern | None) -> str | None:
    """Return why a masked weight's values or mask are invalid, or None if they are valid."""
    if not is_finite(binding.weight):
        return "holds NaN or infinity"
    binding.warn_if_stale_average()
    if binding.has_stale_mask or has_fractions(binding.mask):
        return "an EMA has averaged its mask or left it behind; sparsify it again"
    mask = nonzero(binding.mask)
    leaked = 0 if binding.keeps_pruned_values else count(nonzero(binding.weight) & ~mask)
    if leaked:
        return f"non-zeros stored behind the mask: {leaked:,}"
    if pattern is None:
        return "the loaded mask keeps everything or nothing"
    # The non-zeros lie within the mask, so they fit the pattern if it does.
    if not pattern.fits(binding.layout.to_matrices(mask)):
        return f"the mask does not fit {pattern}"
    return None


def _missing_mask_error(weight: Weight) -> str | None:
    """Return an error message if a layer holds the weight without its mask, or None."""
    for use in weight.uses:
        if use.attribute not in bindings_of(use.owner.layer):
            return f"{use.owner} has the weight but not its mask; sparsify it again"
    return None
