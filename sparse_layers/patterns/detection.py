"""Naming the pattern of a mask that came from elsewhere."""

from __future__ import annotations

from math import prod

from paddle import Tensor

from ..tensors import count, exceeds
from .base import Pattern
from .nm import NM
from .tiles import to_tiles
from .unstructured import Unstructured

_GROUP_SIZES = (4, 8, 16, 32)


def pattern_of(mask: Tensor, expected: Pattern) -> Pattern | None:
    """Return a pattern that yields exactly `mask`: `expected`, else N:M, else unstructured.

    None means that the mask keeps everything or nothing, though `expected` would not.
    """
    if _yields(expected, mask):
        return expected
    for m in _GROUP_SIZES:
        n = int(to_tiles(mask, 1, m).sum(axis=2).max())
        if 0 < n < m <= mask.shape[2] and _yields(NM(n, m), mask):
            return NM(n, m)
    sparsity = 1 - count(mask) / prod(mask.shape)
    return Unstructured(sparsity) if 0 < sparsity < 1 else None


def _yields(pattern: Pattern, mask: Tensor) -> bool:
    return pattern.fits(mask) and not exceeds(pattern.cover(mask), mask)
