"""The zeros that a weight already has, whoever made them."""

from __future__ import annotations

from math import prod

from paddle import Tensor

from .._utils.tensors import count, nonzero
from ..patterns import Pattern, Unstructured
from ..patterns.detection import pattern_of, pattern_satisfied
from .weights import Weight

_FEWEST_ZEROS = 0.01  # fewer may be chance, as after rounding to half precision


def existing_support(weight: Weight) -> Tensor:
    """Return a bool tensor that is true where the weight, as forward uses it, is not zero."""
    support, binding = nonzero(weight.values()), weight.binding
    # A mask that a load has just made says nothing about the loaded values.
    if binding and not (binding.pending_load and binding.pending_load.replaced):
        return support & nonzero(binding.mask)
    return support


def why_not_sparse(support: Tensor) -> str | None:
    """Return why a weight's zeros do not look like pruning, or None if they do."""
    non_zeros = count(support)
    if not non_zeros:
        return "all zeros, as from an initialiser, which a mask would freeze"
    if non_zeros > (1 - _FEWEST_ZEROS) * prod(support.shape):
        return f"under {_FEWEST_ZEROS:.0%} zeros"
    return None


def existing_pattern(weight: Weight, support: Tensor) -> Pattern:
    """Return the pattern that best describes a support which has both zeros and non-zeros."""
    unstructured = Unstructured(1 - count(support) / prod(support.shape))
    layout, *others = {use.layout for use in weight.uses if use.layout}
    matrices = layout.to_matrices(support)
    found = pattern_of(matrices, pattern_satisfied(matrices) or unstructured)
    return unstructured if found is None or others or found.obstacle(layout) else found
