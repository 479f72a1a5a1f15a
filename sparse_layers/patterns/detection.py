"""Naming the pattern of a mask that came from elsewhere."""

from __future__ import annotations

from math import prod

from paddle import Tensor

from ..tensors import count
from .base import Pattern
from .nm import NM
from .tiles import to_tiles
from .unstructured import Unstructured

_GROUP_SIZES = (4, 8, 16, 32)


def pattern_of(mask: Tensor, expected: Pattern) -> Pattern | None:
    """Return the pattern that describes `mask` best: `expected`, another N:M, or unstructured.

    None means that the mask keeps everything or nothing, though `expected` would not.
    """
    # A structured mask with a few groups short, as greedy tools leave them, is still structured.
    if _yields(expected, mask, share=0.9 if expected.follows_axes else 1):
        return expected
    for m in _GROUP_SIZES:
        n = int(to_tiles(mask, 1, m).sum(axis=2).max())
        if 0 < n < m <= mask.shape[2] and _yields(NM(n, m), mask):
            return NM(n, m)
    sparsity = 1 - count(mask) / prod(mask.shape)
    return Unstructured(sparsity) if 0 < sparsity < 1 else None


def _yields(pattern: Pattern, mask: Tensor, share: float = 1) -> bool:
    """Whether `mask` fits `pattern` and keeps at least this share of what the pattern allows."""
    return pattern.fits(mask) and count(mask) >= share * count(pattern.cover(mask))
