"""Opening a training checkpoint to evaluate or export it."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from paddle import nn

from .. import _paddle
from .._utils.tensors import count, nonzero
from .._utils.warnings import warn
from ..config import BLOCK, from_config
from ..masks.hooks import mask_name
from ..masks.zeroing import zero_pruned
from ..methods import as_method
from ..model.plan import make_plan
from ..model.weights import list_layers
from ..pruning import masks_for_plan
from .runs import ANY_LENGTH

_SLACK = 0.001  # of all values; a global ranking may round another way than in training


def prepare_inference(model: nn.Layer, state: Mapping[str, Any], block: Mapping[str, Any]) -> None:
    """Apply the masks in the checkpoint `state` to the plain model that it was loaded into.

    This warns if the model is then denser than the `Sparsity:` block asks for, and prunes no more.
    """
    for key, weight in model.state_dict(use_hook=False).items():
        mask = state.get(mask_name(key))
        if mask is not None and list(mask.shape) == weight.shape:
            zero_pruned(weight, _paddle.copy_beside(mask, weight))
    keywords = from_config(block, steps=ANY_LENGTH)
    pattern, include = keywords.get("pattern", "2:4"), keywords.get("include")
    exclude, force = keywords.get("exclude", ()), keywords.get("force", ())
    plan = make_plan(list_layers(model), pattern, include, exclude, force)
    targets = masks_for_plan(plan, as_method(None))
    excess = sum(count(nonzero(weight.tensor) & ~own.mask) for weight, own in targets.items())
    share = excess / sum(prod(weight.tensor.shape) for weight in targets)
    if share > _SLACK:
        warn(
            f"these weights are short of the target in the {BLOCK} block, which prunes another "
            f"{share:.1%} of them; they are used as they are. Take a checkpoint from after the "
            "schedule's end"
        )
