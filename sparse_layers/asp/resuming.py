"""Putting masks back on the Parameters of a resumed run that has not called `prune_model`."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle import Tensor, nn

from .. import _paddle
from .._utils.interrupts import uninterrupted
from .._utils.tensors import exceeds, magnitude, nonzero
from .._utils.warnings import warn
from ..masks import binding_of
from ..masks.update import MaskUpdate
from ..model.masking import apply_masks
from ..model.plan import Plan
from ..model.weights import Weight
from ..patterns import NM
from ..patterns.detection import pattern_of
from . import registry
from .dynamic import UNMASKED, supported_weights
from .registry import is_mask_key, mask_key

_EXPECTED = NM(2, 4)


def saved_masks(parameters: list[Tensor], state: Mapping[str, Any]) -> dict[Weight, MaskUpdate]:
    """Read and check the masks that `state` has for these Parameters, changing nothing."""
    keys = {key for key in state if is_mask_key(key)}
    if not keys:
        return {}
    weights = _prunable(parameters)
    missing = [w.tensor.name for w in weights if mask_key(w.tensor.name) not in keys]
    if missing and (foreign := keys - {mask_key(parameter.name) for parameter in parameters}):
        raise ValueError(
            f'the state has "{min(foreign)}", which fits no parameter of this optimizer, and no '
            f'mask for "{missing[0]}". Build the layers in the order of the run that saved it, '
            "since their generated names depend on that"
        )
    updates = {}
    # Under a schedule the masks are the model's, and putting these on would end it.
    for weight in (w for w in weights if not (w.binding and w.binding.schedule_entry)):
        key, layout = mask_key(weight.tensor.name), weight.main_use.layout
        # Paddle's ASP saves ones for a weight that it has not pruned.
        if key not in keys or bool((mask := _checked(key, state[key], weight.tensor)).all()):
            continue
        layout = layout or registry.assumed_layout(weight.tensor.shape)
        expected = weight.binding.pattern if weight.binding else _EXPECTED
        updates[weight] = MaskUpdate(layout, expected, mask, None, is_external=True)
    return _sparing_loaded_weights(updates)


def _checked(key: str, mask: Any, weight: Tensor) -> Tensor:
    shape = list(weight.shape)
    if not isinstance(mask, (Tensor, np.ndarray)) or list(mask.shape) != shape:
        got = list(mask.shape) if hasattr(mask, "shape") else type(mask).__name__
        raise ValueError(f'"{key}" must be a mask of shape {shape}, got {got}')
    return _paddle.copy_beside(nonzero(mask) if isinstance(mask, Tensor) else mask != 0, weight)


def _sparing_loaded_weights(updates: dict[Weight, MaskUpdate]) -> dict[Weight, MaskUpdate]:
    """Leave out the masks that would cut into weights which were loaded sparse."""
    spared = [
        weight
        for weight, update in updates.items()
        if exceeds(nonzero(weight.tensor), update.mask) and _came_sparse(weight)
    ]
    if spared:
        warn(
            f'the saved masks do not fit the sparse weights, such as "{spared[0].tensor.name}"; '
            "those keep their own zeros. Are the two checkpoints from the same run?"
        )
    return {weight: update for weight, update in updates.items() if weight not in spared}


def _came_sparse(weight: Weight) -> bool:
    if weight.binding is None:
        return _own_pattern(weight) is not None
    # Its mask was loaded, or was made without losing anything.
    return weight.binding.origin.kept_magnitude in (None, 1.0)


def install(updates: dict[Weight, MaskUpdate]) -> None:
    if updates:
        with uninterrupted():
            apply_masks(Plan([(_EXPECTED, list(updates))]), updates)


def adopt_zeros(parameters: list[Tensor]) -> None:
    """Mask the weights that are N:M already, as those loaded from a pruned checkpoint are."""
    suspects = [p for p in parameters if _has_loose_zeros(p)]
    updates = {}
    for weight in _prunable(suspects):
        if (layout := weight.main_use.layout) and (pattern := _own_pattern(weight)):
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


def _has_loose_zeros(parameter: Tensor) -> bool:
    if binding_of(parameter) or hasattr(parameter, UNMASKED) or not _paddle.has_values(parameter):
        return False
    return len(parameter.shape) > 1 and not bool(nonzero(parameter).all())


def _own_pattern(weight: Weight) -> NM | None:
    """The N:M pattern of a weight's zeros, if pruning is their likely cause."""
    layout = weight.main_use.layout
    if layout is None or weight.obstacle():
        return None
    with _paddle.computing_on(weight.tensor):
        sizes, support = magnitude(weight.tensor), layout.to_matrices(nonzero(weight.tensor))
        # Initialisers give N:M too: equal values, as in an identity, or whole inputs of zeros.
        varied = bool(((sizes > 0) & (sizes < sizes.max())).any())
        scattered = layout.stack[1] == 1 or exceeds(support.any(axis=1), support.all(axis=1))
        pattern = pattern_of(support, _EXPECTED) if varied and scattered else None
    return pattern if isinstance(pattern, NM) and not pattern.obstacle(layout) else None


def _prunable(parameters: list[Tensor]) -> list[Weight]:
    """Those that ASP would prune or has masked. A Parameter has no link to its layer, so search."""
    if not parameters:
        return []
    ids = set(map(id, parameters))
    layers = [layer for layer in _paddle.live_instances(nn.Layer) if _paddle.is_built(layer)]
    inner = {id(child) for layer in layers for _, child in _paddle.children(layer)}
    held = {
        root: ids.intersection(map(id, root.parameters()))
        for root in layers
        if id(root) not in inner
    }
    if ids != set().union(*held.values()) and gc.get_freeze_count():
        warn(
            "gc.freeze() hides the model from its optimizer, so masks cannot be restored; call "
            "asp.prune_model after loading the weights"
        )
    models = [supported_weights(root) for root, own in held.items() if own]
    weights = {
        id(w.tensor): w for s in models for w in s.weights if w.binding or w not in s.skipped
    }
    return [weights[id(parameter)] for parameter in parameters if id(parameter) in weights]
