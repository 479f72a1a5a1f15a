"""Pruning a copy of the dense model to a setting, and making that the model to ship."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from math import inf

import numpy as np
import paddle
from paddle import Tensor, nn

from .._paddle import threads
from .._utils.arrays import Array
from .._utils.copying import deep_copy
from .._utils.tensors import overwrite
from ..calibration.calibrating import calibrate
from ..channels.shrinking import shrunk_for_shipping
from ..channels.signs import has_channel_masks
from ..deploy.kernels.convert import convert
from ..deploy.kernels.plan import plan_kernels
from ..deploy.kernels.profile import profile
from ..masks.update import MaskUpdate, kept_magnitude
from ..methods import as_method
from ..methods.narrowed import Narrowed, refit_and_prune
from ..methods.problem import Solver
from ..model.copies import matching_weights, namesakes
from ..model.existing import existing_pattern
from ..model.masking import apply_masks
from ..model.plan import Plan, plan_for
from ..model.weights import Weight
from ..patterns import EXISTING, Pattern
from ..patterns.channels import KeptInputs
from ..pruning import masks_for_plan
from .measuring import Measurements, Scope
from .plan import Setting

_SOLVER = Solver(refit_and_prune, follows_dense_model=True)

Biases = Iterable[tuple[Tensor, Tensor]]


def calibrated(setting: Setting, found: Measurements) -> nn.Layer:
    """Return a copy with masks, in which each layer is fitted on the pruned model's inputs."""
    threads.release_memory()
    updates, traced = _by_magnitude(_patterns(setting, found)), found.traced
    with threads.using(found.threads):
        inputs = _SOLVER, found.batches, found.fishers, found.clock.tick, traced
        biases = calibrate(found.scope.profile.model, updates, *inputs) if updates else []
    threads.release_memory()
    return _copy_with(found.scope, updates, biases)


def from_statistics(setting: Setting, found: Measurements) -> nn.Layer:
    """Return a copy with masks at once, from what was measured. Its errors are twice as large.

    The setting must have no other sparsity than the lowest that was measured.
    """
    updates, biases = _by_magnitude(_patterns(setting, found)), []
    for weight, update in updates.items():
        own = found.statistics.get(weight)
        if own and (fit := found.fits.get(weight) or own.solve(update.pattern, refit_and_prune)):
            magnitude = kept_magnitude(weight.tensor, fit.mask)
            updates[weight] = replace(
                update, mask=fit.mask, values=fit.values, kept_magnitude=magnitude
            )
            biases += [] if own.bias is None else [(own.bias, fit.bias)]
    return _copy_with(found.scope, updates, biases)


def to_ship(sparse: nn.Layer, scope: Scope, float32: Collection[Weight]) -> nn.Layer:
    """Return a pruned copy shrunk, and on the kernels if they may be used.

    Args:
        float32: The dense model's weights that are not to be int8.
    """
    dense = scope.profile
    if scope.may_cut and has_channel_masks(sparse):
        sparse = shrunk_for_shipping(sparse, example=dense.example) or sparse
    if not scope.levels:
        return sparse
    costs = profile(sparse, dense.example, dense.is_int8)
    return convert(costs, plan_kernels(costs, inf, namesakes(costs.model, float32).values())).fast


def _patterns(setting: Setting, found: Measurements) -> dict[Weight, Pattern]:
    levels, traced = found.scope.levels, found.traced
    patterns = {
        weight: levels.pattern(way.sparsity)
        for weight, way in setting.ways.items()
        if levels and way.sparsity
    }
    if not (traced and setting.cuts_channels):
        return patterns
    stays = np.ones(traced.units.count + 1, bool)
    for group, count in setting.counts.items():
        stays[traced.members[group]] = found.rankings[group].flags(count)

    def flags(units: Array | None, size: int) -> Array:
        return np.ones(size, bool) if units is None else stays[units]

    # A reader that loses nothing still makes up for the layers before it.
    for weight in dict.fromkeys([*traced.readers, *patterns]):
        if (product := traced.products.get(weight)) and (layout := weight.main_use.layout):
            kept = flags(product.inputs, layout.stack[2]), flags(product.outputs, layout.stack[1])
            if weight in traced.readers or not kept[1].all():
                patterns[weight] = Narrowed(*kept, patterns.get(weight))
    return patterns


def _by_magnitude(patterns: Mapping[Weight, Pattern]) -> dict[Weight, MaskUpdate]:
    """Return the masks that calibration starts from, and falls back on."""
    updates = {}
    for weight, pattern in patterns.items():
        layout = weight.main_use.layout
        assert layout is not None
        mask = pattern.stored_mask(weight.tensor.detach().abs(), layout)
        updates[weight] = MaskUpdate(layout, pattern, mask, kept_magnitude(weight.tensor, mask))
    return updates


def _copy_with(scope: Scope, updates: Mapping[Weight, MaskUpdate], biases: Biases) -> nn.Layer:
    """Return a copy of the dense model with these changes, and with the masks that it had."""
    dense = scope.profile.model
    model = deep_copy(dense)
    copies = dict(zip(map(id, dense.parameters()), model.parameters()))
    for bias, values in biases:
        overwrite(copies[id(bias)], values)
    final = {}
    for weight, update in zip(matching_weights(model, dense, updates), updates.values()):
        if not bool(update.mask.all()):
            final[weight] = _as_stored(weight, update)
        elif update.values is not None:
            overwrite(weight.tensor, update.values)
    if kept := matching_weights(model, dense, [w for w in scope.masked if w not in updates]):
        final |= masks_for_plan(plan_for(kept, [(set(kept), EXISTING)], {}, set()), as_method(None))
    apply_masks(Plan([(update.pattern, [weight]) for weight, update in final.items()]), final)
    return model


def _as_stored(weight: Weight, update: MaskUpdate) -> MaskUpdate:
    """Mask the outputs that nothing reads too, and name the pattern as a checkpoint can."""
    if not isinstance(pattern := update.pattern, Narrowed):
        return update
    outputs = paddle.to_tensor(pattern.outputs).reshape([1, -1, 1])
    mask = update.layout.to_stored(update.layout.to_matrices(update.mask) & outputs)
    stored = (
        existing_pattern(weight, mask) if pattern.inputs.all() else KeptInputs.of(pattern.inputs)
    )
    return replace(update, pattern=stored, mask=mask)
