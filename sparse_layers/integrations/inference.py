"""Going from a model in training, or its checkpoint, to a plain model that holds zeros."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any

from paddle import nn

from .. import _paddle
from .._utils.tensors import count, nonzero
from .._utils.warnings import warn
from ..config import BLOCK, final_keywords
from ..masks.hooks import mask_name
from ..masks.zeroing import zero_pruned
from ..methods import as_method
from ..model.copies import inference_copy, unwrapped
from ..model.masking import warn_before_saving
from ..model.plan import make_plan
from ..model.weights import list_layers, list_weights
from ..pruning import masks_for_plan

_SLACK = 0.001  # of all values; a global ranking may round another way than in training


@contextmanager
def without_masks(owner: object, attribute: str) -> Iterator[None]:
    """Inside the block, the model in an attribute is replaced with a copy that has no masks."""
    model = getattr(owner, attribute)
    # No error short of the target, since a trainer may export after each epoch.
    warn_before_saving(list_weights(list_layers(unwrapped(model))))
    with inference_copy(model) as plain:
        setattr(owner, attribute, plain)
        try:
            yield
        finally:
            setattr(owner, attribute, model)


def apply_stored_masks(model: nn.Layer, state: Mapping[str, Any]) -> None:
    """Zero what the masks of a checkpoint prune, in the plain model that it was loaded into."""
    for key, weight in model.state_dict(use_hook=False).items():
        mask = state.get(mask_name(key))
        if mask is not None and list(mask.shape) == weight.shape:
            zero_pruned(weight, _paddle.copy_beside(mask, weight))


def warn_if_short_of_target(model: nn.Layer, block: Mapping[str, Any]) -> None:
    """Warn if a plain model, which is about to be evaluated, is denser than the block asks for."""
    if shortfall := _shortfall(model, block):
        warn(f"{shortfall}; they are evaluated as they are")


def check_at_target(model: nn.Layer, block: Mapping[str, Any]) -> None:
    """Raise ValueError if a plain model, about to be exported, is denser than the block asks."""
    if shortfall := _shortfall(model, block):
        raise ValueError(
            f"{shortfall}; export a checkpoint from after the schedule's end, or set the block's "
            'pattern to "existing" to export this one as it is'
        )


def _shortfall(model: nn.Layer, block: Mapping[str, Any]) -> str | None:
    """Say how much denser a plain model is than the `Sparsity:` block asks for, if it is."""
    keywords = final_keywords(block)
    pattern, include = keywords.get("pattern", "2:4"), keywords.get("include")
    exclude, force = keywords.get("exclude", ()), keywords.get("force", ())
    plan = make_plan(list_layers(model), pattern, include, exclude, force)
    plan.spare_frozen()
    targets = masks_for_plan(plan, as_method(None))
    excess = sum(count(nonzero(weight.tensor) & ~own.mask) for weight, own in targets.items())
    share = excess / sum(prod(weight.tensor.shape) for weight in targets)
    if share <= _SLACK:
        return None
    return (
        f"these weights are short of the target in the {BLOCK} block, which prunes another "
        f"{share:.1%} of them"
    )
