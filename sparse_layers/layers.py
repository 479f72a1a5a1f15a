"""Layers that are sparse from the start."""

from __future__ import annotations

from typing import Any

from paddle import nn

from .masks.hooks import bindings_of
from .model.plan import AlwaysSparse
from .patterns import PatternLike, as_pattern
from .pruning import sparsify_new


class _SparseLayer(AlwaysSparse, nn.Layer):
    """Base class that prunes a layer's weight by magnitude when the layer is constructed."""

    def __init__(self, *args: Any, pattern: PatternLike = "2:4", **kwargs: Any) -> None:
        checked = as_pattern(pattern)
        super().__init__(*args, **kwargs)
        sparsify_new(self, checked)

    def extra_repr(self) -> str:
        binding = bindings_of(self).get("weight")
        return super().extra_repr() + (f", pattern={binding.current_pattern()}" if binding else "")


class SparseLinear(_SparseLayer, nn.Linear):
    """A `paddle.nn.Linear` whose weight is pruned by magnitude and masked, as by `sparsify`.

    Args:
        *args, **kwargs: Those of `paddle.nn.Linear`.
        pattern: `"n:m"`, a sparsity, or an `NM`, `Unstructured` or `Block`.

    Raises:
        ValueError: If the weight's shape cannot take the pattern.

    Example:
        >>> layer = SparseLinear(128, 64, pattern="2:4")
    """


class SparseConv2D(_SparseLayer, nn.Conv2D):
    """A `paddle.nn.Conv2D` whose weight is pruned by magnitude and masked, as by `sparsify`.

    As with `force=`, a depthwise layer, or one with few input channels, is pruned too.

    Args:
        *args, **kwargs: Those of `paddle.nn.Conv2D`.
        pattern: `"n:m"`, a sparsity, or an `NM`, `Unstructured` or `Block`.

    Raises:
        ValueError: If the weight's shape cannot take the pattern.

    Example:
        >>> layer = SparseConv2D(16, 32, 3, padding=1, pattern=0.8)
    """
