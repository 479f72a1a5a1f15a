"""Pruning a static program's weights in place, in the current scope."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from paddle import Tensor

from .. import _paddle
from .._paddle import programs
from .._utils.interrupts import uninterrupted
from .._utils.tensors import is_finite, magnitude
from .._utils.warnings import warn
from ..masks.update import Candidate, MaskUpdate, compute_masks
from ..model.plan import nothing_to_prune
from . import registry
from .parameters import StaticParameter, excluded_in, has_updates, static_parameters
from .registry import mask_key
from .request import PruneRequest, returned_mask, write_pruned


def prune_program(
    program: Any, request: PruneRequest, exclusions: Mapping[str, set[str]]
) -> dict[str, NDArray[Any]]:
    """Prune a static program's weights in the current scope, and return the masks by name.

    `exclusions` maps each excluded name to the parameter names that it selects.
    """
    registry.refuse_unmatched(name for name, picked in exclusions.items() if not picked)
    pattern, weights = request.pattern, static_parameters(program)
    excluded = set().union(*exclusions.values())
    included = {name: weight for name, weight in weights.items() if name not in excluded}
    reasons = {name: weight.reason for name, weight in included.items() if weight.reason}
    updates, tensors = {}, {}
    with _paddle.eager_mode():
        for name, weight in included.items():
            if weight.layout is None:
                continue
            tensors[name] = _values_of(name)
            if not weight.function and (obstacle := pattern.obstacle(weight.layout)):
                reasons[name] = obstacle
            else:
                updates[name] = _compute_update(name, weight, tensors[name], request)
        masks = {name: returned_mask(tensor, updates.get(name)) for name, tensor in tensors.items()}
        if not updates:
            why = {name: reasons.get(name, "excluded, or an embedding") for name in weights}
            raise ValueError(nothing_to_prune(why))
        # A program cloned for testing has no masks itself, but shares the training program's scope.
        parameters = programs.parameters(program)
        with_masks = {
            n
            for n in updates
            if mask_key(n) in parameters or programs.stored(mask_key(n)) is not None
        }
        if request.with_mask:
            _check_masks(program, {name: weights[name] for name in updates}, with_masks)
        _check_not_excluded_elsewhere(program, updates.keys() - with_masks)
        if reasons:
            lines = [f"{name}: {reason}" for name, reason in reasons.items()]
            warn("\n  ".join(["these weights stay dense:", *lines]))
        with uninterrupted():
            for name, update in updates.items():
                for target in (tensors[name], *map(programs.stored, weights[name].masters)):
                    if target is not None:
                        write_pruned(target, update)
                if name in with_masks:
                    programs.store(mask_key(name), update.mask.astype(tensors[name].dtype))
    return masks


def _values_of(name: str) -> Tensor:
    """Return a parameter's tensor from the current scope. Raise if it is missing or not finite."""
    values = programs.stored(name)
    if values is None:
        raise RuntimeError(
            f'"{name}" has no values in the current scope; run the startup program, or load the '
            "weights, before prune_model"
        )
    if not is_finite(values):
        raise ValueError(f'"{name}" holds NaN or infinity, so its weights cannot be ranked')
    return values


def _check_masks(
    program: Any, weights: Mapping[str, StaticParameter], with_masks: set[str]
) -> None:
    """Raise if training could update one of `weights` without masking it afterwards."""
    if has_updates(program):
        unmasked = [name for name, weight in weights.items() if weight.escapes]
    else:
        unmasked = [
            n
            for n, w in weights.items()
            if programs.is_trainable(w.variable) and n not in with_masks
        ]
    if unmasked:
        raise RuntimeError(
            f'no mask follows the update of "{unmasked[0]}", so training would '
            "make it dense again. First call asp.decorate(optimizer).minimize(loss) on the "
            "outermost optimizer, with the same exclusions; or pass with_mask=False for inference"
        )


def _check_not_excluded_elsewhere(program: Any, names: set[str]) -> None:
    """Raise if another program excludes one of these weights, as the original of a clone may."""
    for other, excluded in registry.exclusions_elsewhere(program):
        if shared := names & set().union(*excluded_in(other, {}, excluded).values()):
            raise RuntimeError(
                f'another program excludes "{min(shared)}", and a clone does not inherit that; '
                "call asp.set_excluded_layers(names, program) for this program too, with no names "
                "to prune every weight"
            )


def _compute_update(
    name: str, weight: StaticParameter, values: Tensor, request: PruneRequest
) -> MaskUpdate:
    """Compute a weight's mask update, with the user's pruning function or else by magnitude."""
    assert weight.layout is not None
    if weight.function:
        return request.ask(weight.function, name, values, weight.layout)
    candidate = Candidate(weight.layout, lambda: values, lambda: magnitude(values))
    return compute_masks(request.pattern, [candidate])[0]
