"""Putting masks back on the Parameters of a resumed run that has not called `prune_model`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle import Tensor, nn

from .. import _paddle
from ..binding import binding_of
from ..choosing import Choice
from ..patterns import NM
from ..patterns.detection import pattern_of
from ..planning import Plan
from ..pruning import put_masks_on, uninterrupted
from ..survey import Weight
from ..tensors import magnitude, nonzero
from . import registry
from .dynamic import UNMASKED, Survey, survey

_EXPECTED = NM(2, 4)


def mask_key(weight_name: str) -> str:
    """Where Paddle's ASP keeps a mask: in an optimizer's state dict, and in a program."""
    return f"{weight_name}.asp_mask"


def saved_masks(parameters: list[Tensor], state: Mapping[str, Any]) -> dict[Weight, Choice]:
    """Read and check the masks that `state` has for these Parameters, changing nothing."""
    flags = {}
    for parameter in parameters:
        if (mask := state.get(key := mask_key(parameter.name))) is None:
            continue
        if not isinstance(mask, (Tensor, np.ndarray)) or list(mask.shape) != parameter.shape:
            got = list(mask.shape) if hasattr(mask, "shape") else type(mask).__name__
            raise ValueError(f'"{key}" must be a mask of shape {list(parameter.shape)}, got {got}')
        kept = nonzero(mask) if isinstance(mask, Tensor) else mask != 0
        # Paddle's ASP saves ones for a weight that it has not pruned.
        if not bool(kept.all()):
            flags[id(parameter)] = _paddle.copy_beside(kept, parameter)
    pruned = [parameter for parameter in parameters if id(parameter) in flags]
    weights = {id(w.tensor): w for found in _surveys(pruned) for w in found.weights}
    choices = {}
    for parameter in pruned:
        weight = weights.get(id(parameter))
        if weight is None:
            raise ValueError(f'the state has a mask for "{parameter.name}", which no layer holds')
        layout = weight.main_use.layout or registry.assumed_layout(parameter.shape)
        expected = weight.binding.pattern if weight.binding else _EXPECTED
        choices[weight] = Choice(layout, expected, flags[id(parameter)], None)
    return choices


def install(choices: dict[Weight, Choice]) -> None:
    if choices:
        with uninterrupted():
            put_masks_on(Plan([(_EXPECTED, list(choices))]), choices)


def adopt_zeros(parameters: list[Tensor]) -> None:
    """Mask the weights that are N:M already, as those loaded from a pruned checkpoint are."""
    suspects = [p for p in parameters if _has_loose_zeros(p)]
    ids, choices = set(map(id, suspects)), {}
    for found in _surveys(suspects):
        for weight in found.weights:
            layout = weight.main_use.layout
            if id(weight.tensor) not in ids or weight in found.skipped or weight.obstacle():
                continue
            assert layout is not None
            with _paddle.computing_on(weight.tensor):
                support = nonzero(weight.tensor)
                pattern = pattern_of(layout.to_matrices(support), _EXPECTED)
            if isinstance(pattern, NM) and not pattern.obstacle(layout):
                choices[weight] = Choice(layout, pattern, support, None)
    if choices:
        example = next(iter(choices)).tensor.name
        warnings.warn(
            f'found weights that are n:m sparse but have no mask, such as "{example}"; their zeros '
            "will be kept. Call asp.prune_model after loading weights to say so, or "
            "asp.set_excluded_layers to train them dense",
            stacklevel=4,
        )
    install(choices)


def _has_loose_zeros(parameter: Tensor) -> bool:
    if binding_of(parameter) or hasattr(parameter, UNMASKED) or not _paddle.has_values(parameter):
        return False
    if len(parameter.shape) < 2 or bool(nonzero(parameter).all()):
        return False
    # An initialiser's identity matrix is N:M too, but its non-zeros are all alike.
    sizes = magnitude(parameter.detach())
    return bool(((sizes > 0) & (sizes < sizes.max())).any())


def _surveys(parameters: list[Tensor]) -> list[Survey]:
    """Survey the outermost models that hold these Parameters, which have no link to them."""
    if not parameters:
        return []
    ids = set(map(id, parameters))
    layers = [layer for layer in _paddle.live_instances(nn.Layer) if _paddle.is_built(layer)]
    inner = {id(child) for layer in layers for _, child in _paddle.children(layer)}
    roots = [layer for layer in layers if id(layer) not in inner]
    return [survey(root) for root in roots if not ids.isdisjoint(map(id, root.parameters()))]
