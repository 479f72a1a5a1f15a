"""Warnings for a plan that will not give the user the sparse model that they expect."""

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
            if method := merging_method(named.layer):
                blocks.setdefault(named.layer, (named, method))
                break
    lines = [
        f"{named}: {method}()" for named, method in blocks.values() if has_branches(named.layer)
    ]
    if lines:
        warn(
            "these blocks have parallel branches that are summed at export, which fills in their "
            "zeros; call each block's merging method first, and prune afterwards:" + listed(lines)
        )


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
