"""Pruning an eager model: ASP's rules select the weights, and the core library masks them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray
from paddle import Tensor, nn

from .. import _paddle
from .._paddle import parallel
from .._utils.interrupts import uninterrupted
from .._utils.tensors import widened
from .._utils.warnings import warn
from ..masks.distributed import Replicas
from ..masks.update import MaskUpdate
from ..methods import as_method
from ..model.layer_types import is_linear, registered_names
from ..model.masking import apply_masks
from ..model.pitfalls import check_branches, warn_if_mostly_dense
from ..model.plan import Plan, plan_for
from ..model.selectors import Selection, covers
from ..model.weights import NamedLayer, Weight, list_layers, list_weights
from ..patterns import Unstructured
from ..patterns.layout import Layout
from ..pruning import masks_for_plan
from . import registry
from .request import PruneRequest, returned_mask, write_pruned

# Set on a Parameter that was pruned with `with_mask=False`, whose zeros are free to change.
UNMASKED = "_sparse_layers_unmasked"
_UNSUPPORTED = "not a Linear or Conv2D; asp.add_supported_layer adds it"


@dataclass(frozen=True)
class SupportedWeights:
    """A model's weights, with the ones that ASP skips and the ones that a user function prunes."""

    weights: list[Weight]
    skipped: dict[Weight, str]
    functions: dict[Weight, registry.PruningFunction]
    unmatched: list[str]  # excluded names that match nothing


def supported_weights(model: nn.Layer) -> SupportedWeights:
    """List a model's weights, and apply ASP's excluded names and added layers to them."""
    named_layers = list_layers(model)
    weights = list_weights(named_layers, _fallback_layout)
    skipped, functions, unmatched = {}, {}, []
    for weight in weights:
        names = (registry.added_name(weight.tensor, use.owner.layer) for use in weight.uses)
        name = next(filter(None, names), None)
        if function := registry.pruning_function(name):
            functions[weight] = function
        elif not (name or _is_supported(weight)):
            skipped[weight] = _UNSUPPORTED
    selection = Selection(named_layers, weights)
    for name in registry.excluded_names():
        picked = _excluded_by(name, named_layers, weights, selection)
        if picked is None:
            unmatched.append(name)
        skipped |= dict.fromkeys(picked or (), "excluded")
    return SupportedWeights(weights, skipped, functions, unmatched)


def _fallback_layout(layer: nn.Layer, parameter: Tensor) -> Layout | None:
    """Return an assumed layout for a parameter that ASP supports in an otherwise unknown layer.

    Return None unless `add_supported_layer` covers the parameter, or a Linear or Conv2D created it.
    """
    known = registry.added_name(parameter, layer) or _created_by_linear_or_conv2d(parameter)
    return registry.assumed_layout(parameter.shape) if known else None


def _created_by_linear_or_conv2d(parameter: Tensor) -> bool:
    """Whether a parameter's generated name and rank show that a Linear or Conv2D created it.

    QAT or `weight_norm` may have moved the parameter out of that layer.
    """
    made_by = re.match(r"(linear|conv2d)_\d+\.w_", parameter.name)
    return made_by is not None and len(parameter.shape) == (2 if made_by[1] == "linear" else 4)


def _is_supported(weight: Weight) -> bool:
    """Whether a weight belongs to a Linear, a Conv2D or a layer type registered with the core."""
    return _created_by_linear_or_conv2d(weight.tensor) or any(
        is_linear(use.owner.layer)
        or isinstance(use.owner.layer, nn.Conv2D)
        or use.attribute in registered_names(use.owner.layer)
        for use in weight.uses
    )


def _excluded_by(
    name: str, named_layers: list[NamedLayer], weights: list[Weight], selection: Selection
) -> set[Weight] | None:
    """Return the weights that one excluded name selects, or None if the name matches nothing."""
    layers = [named.layer for named in named_layers if named.layer.full_name() == name]
    picks = [selection.picked_by(selector) for selector in (name, *layers)]
    if any(registry.names_parameter(name, p.name) for p in named_layers[0].layer.parameters()):
        picks.append({w for w in weights if registry.names_parameter(name, w.tensor.name)})
    found = [picked for picked in picks if picked is not None]
    return set().union(*found) if found else None


def live_models() -> list[nn.Layer]:
    """Return every layer of this process that is no other layer's child. This searches the heap."""
    layers = [layer for layer in _paddle.search_heap(nn.Layer) if _paddle.is_built(layer)]
    child_ids = {id(child) for layer in layers for _, child in _paddle.children(layer)}
    return [layer for layer in layers if id(layer) not in child_ids]


def _check_unmatched(names: list[str]) -> None:
    """Refuse excluded names that the model lacks, unless they belong to another model."""
    if not names:
        return
    models = live_models()
    registry.refuse_unmatched(n for n in names if not any(_has_name(m, n) for m in models))
    warn(f"the excluded names {sorted(set(names))} match another model, and nothing in this one")


def _has_name(model: nn.Layer, name: str) -> bool:
    """Whether `name` is a generated or structured name of a layer or parameter of `model`."""
    return any(layer.full_name() == name for layer in model.sublayers(include_self=True)) or any(
        covers(name, key) or registry.names_parameter(name, parameter.name)
        for key, parameter in model.named_parameters()
    )


def prune_layers(model: nn.Layer, request: PruneRequest) -> dict[str, NDArray[Any]]:
    """Prune an eager model in place, and return the masks by generated weight name."""
    pattern, found = request.pattern, supported_weights(model)
    _check_unmatched(found.unmatched)
    parallel.note_existing_wrappers(model)
    # A user's function may accept any shape, so plan its weights with an unstructured pattern.
    rules = [(set(found.functions), Unstructured(0.5)), (set(found.weights), pattern)]
    # ASP leaves a convolution dense only if it has fewer than m inputs.
    forced = {w for w in found.weights if isinstance(w.main_use.owner.layer, nn.Conv2D)}
    plan = plan_for(found.weights, rules, found.skipped, forced)
    plan.selections = [set(found.weights)]
    plan.spare_frozen()
    check_branches(plan)
    planned = set(plan.weights())
    by_magnitude = [w for w in found.weights if w in planned and w not in found.functions]
    updates = (
        masks_for_plan(Plan([(pattern, by_magnitude)]), as_method(None)) if by_magnitude else {}
    )
    updates |= _call_pruning_functions(
        {w: f for w, f in found.functions.items() if w in planned}, request
    )
    warn_if_mostly_dense(plan)

    masks = {
        weight.tensor.name: returned_mask(weight.tensor, updates.get(weight))
        for weight in found.weights
        if weight not in found.skipped and weight.main_use.layout
    }
    with uninterrupted():
        for weight, update in list(updates.items()):
            if not (weight.binding or (request.with_mask and not bool(update.mask.all()))):
                write_pruned(weight.tensor, updates.pop(weight))
                setattr(weight.tensor, UNMASKED, True)
                plan.dense[weight] = "pruned without a mask"
        apply_masks(Plan([(pattern, list(updates))], plan.dense), updates)
    return masks


def _call_pruning_functions(
    functions: dict[Weight, registry.PruningFunction], request: PruneRequest
) -> dict[Weight, MaskUpdate]:
    """Call each weight's user-supplied pruning function, and return the mask updates.

    In distributed training, every replica takes the first replica's result.
    """
    if not functions:
        return {}
    updates, replicas = {}, Replicas()
    for weight, function in functions.items():
        tensor, layout = weight.tensor, weight.main_use.layout
        assert layout is not None
        with _paddle.computing_on(tensor):
            update = request.ask(function, tensor.name, weight.values(), layout)
            updates[weight] = replace(
                update,
                mask=replicas.agreed(tensor, update.mask),
                values=replicas.agreed(tensor, widened(update.values)).astype(tensor.dtype),
            )
    return updates
