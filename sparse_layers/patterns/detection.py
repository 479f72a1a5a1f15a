"""Naming the pattern of a mask or a weight that came from elsewhere."""

from __future__ import annotations

from math import prod

from paddle import Tensor

from .._utils.tensors import count
from .base import Pattern
from .block import Block
from .nm import NM
from .tiles import to_tiles
from .unstructured import Unstructured

_GROUP_SIZES = (4, 8, 16, 32)
_BLOCK_SIDES = (2, 4, 8, 16, 32, 64, 128)


def pattern_of(mask: Tensor, expected: Pattern) -> Pattern | None:
    """Return the pattern that describes `mask` best: `expected`, another N:M, or unstructured.

    None means that the mask keeps everything or nothing, though `expected` would not.
    """
    # A structured mask with a few groups short, as greedy tools leave them, is still structured.
    if _yields(expected, mask, share=0.9 if expected.follows_axes else 1):
        return expected
    return _nm_of(mask, share=1) or _unstructured(mask)


def pattern_satisfied(support: Tensor) -> Pattern | None:
    """The pattern that describes a weight's non-zeros best; None if all or none are zero."""
    plain = _unstructured(support)
    if plain is None:
        return None
    if exact := _nm_of(support, share=0.99):
        return exact
    # However many kept weights happen to be zero, this is what the hardware asks for.
    for n in (1, 2):
        if support.shape[2] >= 4 and NM(n, 4).fits(support):
            return NM(n, 4)
    return _blocks_of(support) or plain


def _nm_of(mask: Tensor, share: float) -> Pattern | None:
    for m in _GROUP_SIZES:
        n = int(to_tiles(mask, 1, m).sum(axis=2).max())
        if 0 < n < m <= mask.shape[2] and _yields(NM(n, m), mask, share):
            return NM(n, m)
    return None


def _blocks_of(support: Tensor) -> Pattern | None:
    """The largest blocks, with powers of two for sides, that are each empty or all but full."""
    everywhere = support | ~support

    def used(shape: list[int]) -> Tensor:
        return to_tiles(support, *shape).any(axis=[1, 2], keepdim=True)

    shape, non_zeros = [1, 1], count(support)
    for axis in (0, 1):
        for side in (side for side in _BLOCK_SIDES if side <= support.shape[1 + axis]):
            larger = [side, shape[1]] if axis == 0 else [shape[0], side]
            blocks = used(larger)
            covered = count(to_tiles(everywhere, *larger) & blocks)
            if bool(blocks.all()) or non_zeros < 0.99 * covered:
                break
            shape = larger
    blocks = used(shape)
    return None if shape == [1, 1] else Block(1 - count(blocks) / blocks.shape[0], shape)


def _unstructured(mask: Tensor) -> Pattern | None:
    sparsity = 1 - count(mask) / prod(mask.shape)
    return Unstructured(sparsity) if 0 < sparsity < 1 else None


def _yields(pattern: Pattern, mask: Tensor, share: float = 1) -> bool:
    """Whether `mask` fits `pattern` and keeps at least this share of what the pattern allows."""
    return pattern.fits(mask) and count(mask) >= share * count(pattern.cover(mask))
