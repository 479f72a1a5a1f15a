"""Going from a model in training, or its checkpoint, to a plain model that holds zeros."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

from paddle import nn

from .. import _paddle
from .._paddle import saved
from .._utils.tensors import count, nonzero
from .._utils.warnings import warn
from ..channels.planning import plan_channels
from ..config import BLOCK, final_keywords
from ..deploy.model_folders import shrink_in_place
from ..graph.files import find_program
from ..masks.hooks import mask_name
from ..masks.zeroing import zero_pruned
from ..methods import as_method
from ..model.copies import inference_copy, unwrapped
from ..model.masking import warn_before_saving
from ..model.plan import make_plan
from ..model.weights import list_layers, list_weights
from ..patterns import Channels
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


@contextmanager
def shrinking_exports(folder: str, block: Mapping[str, Any]) -> Iterator[None]:
    """Under `Channels`, shrink each program that the `with` block writes inside `folder`."""

    def stamps() -> set[tuple[Path, int]]:
        return {(file, file.stat().st_mtime_ns) for file in Path(folder).rglob(f"*{saved.PARAMS}")}

    given = final_keywords(block).get("pattern")
    patterns = given.values() if isinstance(given, Mapping) else [given]
    if not any(isinstance(pattern, Channels) for pattern in patterns):
        yield
        return
    before = stamps()
    yield
    for weights, _ in stamps() - before:
        shrink_in_place(find_program(weights))


def apply_stored_masks(model: nn.Layer, state: Mapping[str, Any]) -> None:
    """Zero what the masks of a checkpoint prune, in the plain model that it was loaded into."""
    for key, weight in model.state_dict(use_hook=False).items():
        mask = state.get(mask_name(key))
        if mask is not None and list(mask.shape) == weight.shape:
            zero_pruned(weight, _paddle.copy_beside(mask, weight))


def warn_if_short_of_target(model: nn.Layer, block: Mapping[str, Any], example: Any) -> None:
    """Warn if a plain model, which is about to be evaluated, is denser than the block asks for."""
    if shortfall := _shortfall(model, block, example):
        warn(f"{shortfall}; they are evaluated as they are")


def check_at_target(model: nn.Layer, block: Mapping[str, Any], example: Any) -> None:
    """Raise ValueError if a plain model, about to be exported, is denser than the block asks."""
    if shortfall := _shortfall(model, block, example):
        raise ValueError(
            f"{shortfall}; export a checkpoint from after the schedule's end, or set the block's "
            'pattern to "existing" to export this one as it is'
        )


def _shortfall(model: nn.Layer, block: Mapping[str, Any], example: Any) -> str | None:
    """Say how much denser a plain model is than the `Sparsity:` block asks for, if it is."""
    keywords = final_keywords(block)
    pattern, include = keywords.get("pattern", "2:4"), keywords.get("include")
    exclude, force = keywords.get("exclude", ()), keywords.get("force", ())
    plan = make_plan(list_layers(model), pattern, include, exclude, force)
    plan.spare_frozen()
    plan_channels(model, plan, keywords.get("example", example))
    targets = masks_for_plan(plan, as_method(None))
    excess = sum(count(nonzero(weight.tensor) & ~own.mask) for weight, own in targets.items())
    share = excess / sum(prod(weight.tensor.shape) for weight in targets)
    if share <= _SLACK:
        return None
    return (
        f"these weights are short of the target in the {BLOCK} block, which prunes another "
        f"{share:.1%} of them"
    )
