"""Restoring the masks of a resumed run that has not called `prune_model`."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from paddle import Tensor, nn

from .. import _paddle
from .._utils.arrays import support_of
from .._utils.interrupts import uninterrupted
from .._utils.tensors import exceeds, magnitude, nonzero
from .._utils.warnings import warn
from ..masks import binding_of
from ..masks.update import MaskUpdate
from ..model.existing import why_not_sparse
from ..model.masking import apply_masks
from ..model.plan import Plan
from ..model.weights import Weight
from ..patterns import NM
from ..patterns.detection import pattern_of
from . import registry
from .dynamic import UNMASKED, live_models, supported_weights
from .registry import is_mask_key, mask_key

_DEFAULT_PATTERN = NM(2, 4)
_FROZEN_AT_START = 1000  # Python 3.12 freezes a few hundred objects of its own


def saved_masks(
    parameters: list[Tensor], models: list[nn.Layer], state: Mapping[str, Any]
) -> dict[Weight, MaskUpdate]:
    """Return validated updates for the masks that an optimizer state dict has for `parameters`.

    No weight or mask is changed.
    """
    keys = {key for key in state if is_mask_key(key)}
    if not keys:
        return {}
    models = [*models, *models_holding(parameters)]
    _refuse_hidden([p for p in parameters if mask_key(p.name) in keys], models)
    weights = _prunable_weights(parameters, models)
    missing = [w.tensor.name for w in weights if mask_key(w.tensor.name) not in keys]
    if missing and (unknown := keys - {mask_key(parameter.name) for parameter in parameters}):
        raise ValueError(
            f'the state has "{min(unknown)}", which fits no parameter of this optimizer, and no '
            f'mask for "{missing[0]}". Build the layers in the order of the run that saved it, '
            "since their generated names depend on that"
        )
    updates = {}
    # A scheduled weight gets its mask from the model. Applying a saved one would end the schedule.
    for weight in (w for w in weights if not (w.binding and w.binding.schedule_entry)):
        key, layout = mask_key(weight.tensor.name), weight.main_use.layout
        # Paddle's ASP saves ones for a weight that it has not pruned.
        if key not in keys or bool((mask := _validated_mask(key, state[key], weight.tensor)).all()):
            continue
        layout = layout or registry.assumed_layout(weight.tensor.shape)
        expected = weight.binding.pattern if weight.binding else _DEFAULT_PATTERN
        updates[weight] = MaskUpdate(layout, expected, mask, None, is_external=True)
    return _drop_conflicting_updates(updates)


def _validated_mask(key: str, mask: Any, weight: Tensor) -> Tensor:
    """Check a saved mask's type and shape, and return it as booleans on the weight's device."""
    shape = list(weight.shape)
    if not isinstance(mask, (Tensor, np.ndarray)) or list(mask.shape) != shape:
        got = list(mask.shape) if hasattr(mask, "shape") else type(mask).__name__
        raise ValueError(f'"{key}" must be a mask of shape {shape}, got {got}')
    return _paddle.copy_beside(
        nonzero(mask) if isinstance(mask, Tensor) else support_of(mask), weight
    )


def _drop_conflicting_updates(updates: dict[Weight, MaskUpdate]) -> dict[Weight, MaskUpdate]:
    """Drop, with a warning, each update that would prune non-zeros of a weight loaded sparse."""
    conflicts = [
        weight
        for weight, update in updates.items()
        if exceeds(nonzero(weight.tensor), update.mask) and _was_loaded_sparse(weight)
    ]
    if conflicts:
        warn(
            f'the saved masks do not fit the sparse weights, such as "{conflicts[0].tensor.name}"; '
            "those keep their own zeros. Are the two checkpoints from the same run?"
        )
    return {weight: update for weight, update in updates.items() if weight not in conflicts}


def _was_loaded_sparse(weight: Weight) -> bool:
    """Whether a weight was already sparse when it was loaded, rather than pruned in this run."""
    if weight.binding is None:
        return _detect_pattern(weight) is not None
    # None means that the mask was loaded, and 1.0 that it pruned only zeros.
    return weight.binding.origin.kept_magnitude in (None, 1.0)


def install(updates: dict[Weight, MaskUpdate]) -> None:
    """Apply restored masks to their weights. Interrupts wait until that is done."""
    if updates:
        with uninterrupted():
            apply_masks(Plan([(_DEFAULT_PATTERN, list(updates))]), updates)


def adopt_zeros(parameters: list[Tensor], models: list[nn.Layer]) -> None:
    """Mask, with a warning, the unmasked weights whose zeros already form an N:M pattern.

    Such weights usually come from a pruned checkpoint.
    """
    candidates = [p for p in parameters if _has_unmasked_zeros(p)]
    _refuse_hidden((p for p in candidates if not why_not_sparse(nonzero(p))), models)
    updates = {}
    for weight in _prunable_weights(candidates, models):
        if (layout := weight.main_use.layout) and (pattern := _detect_pattern(weight)):
            updates[weight] = MaskUpdate(
                layout, pattern, nonzero(weight.tensor), None, is_external=True
            )
    if updates:
        example = next(iter(updates)).tensor.name
        warn(
            f'found weights that are n:m sparse but have no mask, such as "{example}"; their zeros '
            "will be kept. Call asp.prune_model after loading weights to say so, or "
            "asp.set_excluded_layers to train them dense"
        )
    install(updates)


def _has_unmasked_zeros(parameter: Tensor) -> bool:
    """Whether a parameter of two or more axes contains zeros but has no mask.

    A parameter that was pruned with `with_mask=False` does not count.
    """
    if binding_of(parameter) or hasattr(parameter, UNMASKED) or not _paddle.has_values(parameter):
        return False
    return len(parameter.shape) > 1 and not bool(nonzero(parameter).all())


def _detect_pattern(weight: Weight) -> NM | None:
    """Return the N:M pattern of a weight's zeros if pruning likely caused them, else None."""
    layout = weight.main_use.layout
    if layout is None or weight.obstacle():
        return None
    with _paddle.computing_on(weight.tensor):
        magnitudes, support = magnitude(weight.tensor), layout.to_matrices(nonzero(weight.tensor))
        # Rule out initialisers that also fit N:M: equal values (an identity), or all-zero inputs.
        varied = bool(((magnitudes > 0) & (magnitudes < magnitudes.max())).any())
        scattered = layout.stack[1] == 1 or exceeds(support.any(axis=1), support.all(axis=1))
        pattern = pattern_of(support, _DEFAULT_PATTERN) if varied and scattered else None
    return pattern if isinstance(pattern, NM) and not pattern.obstacle(layout) else None


def models_holding(parameters: list[Tensor]) -> list[nn.Layer]:
    """Return the outermost layers that hold any of `parameters`.

    A Parameter has no reference to its layer, so this searches the heap.
    """
    ids = set(map(id, parameters))
    return [root for root in live_models() if not ids.isdisjoint(map(id, root.parameters()))]


def _refuse_hidden(sparse: Iterable[Tensor], models: list[nn.Layer]) -> None:
    """Raise RuntimeError if `gc.freeze()` may hide the model of one of these sparse weights."""
    if gc.get_freeze_count() <= _FROZEN_AT_START:
        return
    held = {id(parameter) for model in models for parameter in model.parameters()}
    if hidden := [weight.name for weight in sparse if id(weight) not in held]:
        raise RuntimeError(
            f'gc.freeze() hides the model of "{hidden[0]}" from its optimizer, so the mask cannot '
            "be restored; call asp.decorate before gc.freeze()"
        )


def _prunable_weights(parameters: list[Tensor], models: list[nn.Layer]) -> list[Weight]:
    """Return the weights among `parameters` that ASP would prune or that already have a mask."""
    if not parameters:
        return []
    weights = {
        id(weight.tensor): weight
        for found in map(supported_weights, models)
        for weight in found.weights
        if weight.binding or weight not in found.skipped
    }
    return [weights[id(parameter)] for parameter in parameters if id(parameter) in weights]
