"""Checks for a plan that will not give the user the sparse model that they expect."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from paddle import nn

from .._utils.tables import listed
from .._utils.warnings import warn
from .branches import has_branches, merging_method
from .layer_types import is_embedding
from .plan import Plan
from .weights import NamedLayer, Weight


def check_branches(plan: Plan) -> None:
    """Raise ValueError for blocks whose pruned branches an exporter will sum into a denser one."""
    settled = plan.existing | plan.forced
    new = (weight for weight in plan.weights() if weight not in settled)
    blocks: dict[nn.Layer, tuple[NamedLayer, str]] = {}
    for use in (use for weight in new for use in weight.uses):
        # The innermost one, since a container's method only calls those of its blocks.
        for named in use.owner.ancestry():
            if method := merging_method(named.layer):
                blocks.setdefault(named.layer, (named, method))
                break
    lines = [
        f"{named}: {method}()" for named, method in blocks.values() if has_branches(named.layer)
    ]
    if lines:
        raise ValueError(
            "these blocks have parallel branches that are summed at export, which would fill in "
            "their zeros. Call each block's merging method first, before you make the optimizer; "
            "or, if they will stay unmerged, name them in sparsify's force=:" + listed(lines)
        )


def warn_if_mostly_dense(plan: Plan) -> None:
    """Warn if most of the values that the user asked to prune, embeddings aside, stay dense."""
    dense = [w for w in plan.unprunable if not w.binding and not _is_embedding_table(w)]
    dense_size = _size(dense)
    total = dense_size + _size(w for w in plan.weights() if not _is_embedding_table(w))
    if 2 * dense_size > total:
        dense.sort(key=lambda weight: -_size([weight]))
        warn(
            f"{dense_size / total:.0%} of the model's weights, embeddings aside, stay dense, for "
            "these reasons. If that is expected, name them in exclude=:"
            + listed((f"{weight}: {plan.dense[weight]}" for weight in dense), shown=4)
        )


def _is_embedding_table(weight: Weight) -> bool:
    return any(is_embedding(use.owner.layer) for use in weight.uses)


def _size(weights: Iterable[Weight]) -> int:
    return sum(prod(weight.tensor.shape) for weight in weights)
