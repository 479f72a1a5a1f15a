"""Warnings for a plan that will not give the user the sparse model that they expect."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any

from paddle import nn

from .._utils.tables import listed
from .._utils.warnings import warn
from .layer_types import is_embedding
from .plan import Plan
from .weights import NamedLayer, Weight

# What PaddleClas, PaddleDetection, PaddleOCR and their like call a block's merging method.
_MERGING_METHODS = (
    "rep",
    "re_parameterize",
    "reparameterize",
    "convert_to_deploy",
    "switch_to_deploy",
)
_MERGED_FLAGS = ("is_repped", "deploy", "is_deploy", "inference_mode")


def warn_of_pitfalls(plan: Plan) -> None:
    """Warn of parallel branches, of frozen weights, and of a model that stays mostly dense."""
    planned = [weight for _, group in plan.groups for weight in group]
    _warn_of_branches(planned)
    _warn_of_frozen([w for w in planned if w not in plan.existing], plan)
    _warn_if_mostly_dense(planned, plan)


def _warn_of_branches(planned: list[Weight]) -> None:
    """Warn of blocks whose pruned branches an exporter will sum into one, denser, weight."""
    blocks: dict[nn.Layer, tuple[NamedLayer, str]] = {}
    for use in (use for weight in planned for use in weight.uses):
        # The innermost one, since a container's method only calls those of its blocks.
        for named in use.owner.ancestry():
            if method := _merging_method(named.layer):
                blocks.setdefault(named.layer, (named, method))
                break
    lines = [f"{named}: {method}()" for named, method in blocks.values() if _has_branches(named)]
    if lines:
        warn(
            "these blocks have parallel branches that are summed at export, which fills in their "
            "zeros; call each block's merging method first, and prune afterwards:" + listed(lines)
        )


def _merging_method(layer: nn.Layer) -> str | None:
    """Return the name of the method with which a block merges its branches, if it has one."""
    methods = ((name, getattr(type(layer), name, None)) for name in _MERGING_METHODS)
    return next((name for name, method in methods if _needs_only_self(method)), None)


def _needs_only_self(method: Any) -> bool:
    """Whether `method` can be called without arguments, unlike a VAE's `reparameterize`."""
    try:
        inspect.signature(method).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _has_branches(block: NamedLayer) -> bool:
    """Whether a block that can merge branches has not done so yet."""
    layer = block.layer
    children = [name for name, _ in layer.named_children()]
    if any(vars(layer).get(flag) for flag in _MERGED_FLAGS) or any(
        "reparam" in n for n in children
    ):
        return False
    # Parallel weights have the same numbers of inputs and outputs.
    sides = Counter(tuple(p.shape[:2]) for p in layer.parameters() if len(p.shape) > 1)
    return max(sides.values(), default=0) > 1 or any("identity" in name for name in children)


def _warn_of_frozen(pruned: list[Weight], plan: Plan) -> None:
    """Warn of frozen weights that are pruned among trainable ones, unless the user named them."""
    frozen = [w for w in pruned if w.tensor.stop_gradient and not (w in plan.named or w.binding)]
    if frozen and not all(weight.tensor.stop_gradient for weight in (*pruned, *plan.dense)):
        warn(
            "these frozen weights are pruned too, and cannot recover in training; exclude= spares "
            "a teacher or a table of constants, and force= says that you mean it:"
            + listed(map(str, frozen))
        )


def _warn_if_mostly_dense(planned: list[Weight], plan: Plan) -> None:
    """Warn if most of the values that the user asked to prune, embeddings aside, stay dense."""
    dense = [w for w in plan.unprunable if not w.binding and not _is_embedding_table(w)]
    dense_size = _size(dense)
    total = dense_size + _size(w for w in planned if not _is_embedding_table(w))
    if 2 * dense_size > total:
        dense.sort(key=lambda weight: -_size([weight]))
        warn(
            f"{dense_size / total:.0%} of the model's weights, embeddings aside, stay dense; if "
            "that is expected, name them in exclude=:"
            + listed((f"{weight}: {plan.dense[weight]}" for weight in dense), shown=4)
        )


def _is_embedding_table(weight: Weight) -> bool:
    return any(is_embedding(use.owner.layer) for use in weight.uses)


def _size(weights: Iterable[Weight]) -> int:
    return sum(prod(weight.tensor.shape) for weight in weights)
