"""Detecting the pattern of an external mask, or of the zeros in a weight."""

from __future__ import annotations

from dataclasses import replace
from math import floor, lgamma, log, prod

from paddle import Tensor

from .._utils.tensors import count
from .base import Pattern
from .block import Block
from .channels import Channels, KeptInputs
from .nm import NM
from .tiles import to_tiles
from .unstructured import Unstructured

_GROUP_SIZES = (4, 8, 16, 32)
_BLOCK_SIDES = (2, 4, 8, 16, 32, 64, 128)
FEWEST_PRUNED = 0.04  # fewer zeros come from rounding or from dead channels
_FEWEST_ROWS = 4  # in fewer, zeros line up by chance
_LARGEST_CHANCE = 1e-3  # that zeros in random places would form the blocks


def pattern_of(mask: Tensor, expected: Pattern) -> Pattern | None:
    """Return the pattern that describes `mask` best: `expected`, another N:M, or unstructured.

    None means that the mask keeps everything or nothing, though `expected` would not.
    """
    # A structured mask still counts if a few groups keep too few weights, as with greedy tools.
    if _matches(expected, mask, min_fill=0.9 if expected.follows_axes else 1):
        return expected
    found = _detect_channels(mask) if isinstance(expected, KeptInputs) else None
    return found or _detect_nm(mask, min_fill=1) or _detect_unstructured(mask)


def pattern_satisfied(support: Tensor) -> Pattern | None:
    """Return the pattern that best describes a weight's non-zeros; None if all or none are zero."""
    unstructured = _detect_unstructured(support)
    if unstructured is None:
        return None
    exact = _detect_nm(support, min_fill=0.99)
    whole = _detect_channels(support) if prod(support.shape[:2]) >= _FEWEST_ROWS else None
    # Dead inputs can fit a long N:M group by chance.
    is_by_chance = exact and (2 * exact.n > exact.m or (whole and exact.m > 4))
    if exact and not (is_by_chance and _has_only_dead_inputs(support)):
        return exact
    if whole:
        return whole
    # Sparse hardware only needs at most n non-zeros in each group, so accept groups with fewer.
    for n in (1, 2):
        if support.shape[2] >= 4 and NM(n, 4).fits(support):
            return NM(n, 4)
    return _detect_blocks(support) or unstructured


def description_of(support: Tensor) -> str | None:
    """Return the pattern of a weight's non-zeros as short text; None if it does not look pruned.

    The sparsity is rounded to a tenth of a percent, in a direction in which the weight still fits.
    """
    pattern = pattern_satisfied(support)
    if isinstance(pattern, KeptInputs):
        pattern = pattern.parent
    if not isinstance(pattern, (Block, Channels, Unstructured)):
        return None if pattern is None else str(pattern)
    if pattern.sparsity < FEWEST_PRUNED:
        return None
    nearest = replace(pattern, sparsity=min(round(pattern.sparsity, 3), 0.999))
    lower = replace(pattern, sparsity=floor(1000 * pattern.sparsity) / 1000)
    return str(nearest if nearest.fits(support) else lower)


def _has_only_dead_inputs(support: Tensor) -> bool:
    """Whether every output has its zeros at the same inputs."""
    return count(support.any(axis=1)) * support.shape[1] == count(support)


def _detect_channels(support: Tensor) -> KeptInputs | None:
    """Return the inputs that are kept, if the outputs that are left have next to no other zeros."""
    inputs, outputs = support.any(axis=[0, 1]).numpy(), count(support.any(axis=2))
    is_full = count(support) >= 0.99 * inputs.sum() * outputs
    return KeptInputs.of(inputs) if is_full and 0 < inputs.sum() < len(inputs) else None


def _detect_nm(mask: Tensor, min_fill: float) -> NM | None:
    """Return the N:M pattern that `mask` fits and fills to at least `min_fill`, or None."""
    for m in _GROUP_SIZES:
        n = int(to_tiles(mask, 1, m).sum(axis=2).max())
        if 0 < n < m <= mask.shape[2] and _matches(NM(n, m), mask, min_fill):
            return NM(n, m)
    return None


def _detect_blocks(support: Tensor) -> Pattern | None:
    """Return the pattern with the largest blocks that describes `support`, or None.

    Block sides are powers of two. Together, the non-empty blocks must be at least 99% full, and
    the empty ones must hold at least 90% of the zeros.
    """
    everywhere = support | ~support

    def non_empty_blocks(shape: list[int]) -> Tensor:
        return to_tiles(support, *shape).any(axis=[1, 2], keepdim=True)

    shape, non_zeros, size = [1, 1], count(support), prod(support.shape)
    for axis in (0, 1):
        for side in (side for side in _BLOCK_SIDES if side <= support.shape[1 + axis]):
            larger = [side, shape[1]] if axis == 0 else [shape[0], side]
            blocks = non_empty_blocks(larger)
            covered = count(to_tiles(everywhere, *larger) & blocks)
            if non_zeros < 0.99 * covered or size - covered < 0.9 * (size - non_zeros):
                break
            shape = larger
    blocks = non_empty_blocks(shape)
    total, used = blocks.shape[0], count(blocks)
    log_chance = _log_choices(total, used) - _log_choices(size, non_zeros)
    if 1 - used / total < FEWEST_PRUNED or log_chance > log(_LARGEST_CHANCE):
        return None
    return Block(1 - used / total, shape)


def _log_choices(total: int, chosen: int) -> float:
    """Return the logarithm of the number of ways to choose `chosen` things from `total`."""
    return lgamma(total + 1) - lgamma(chosen + 1) - lgamma(total - chosen + 1)


def _detect_unstructured(mask: Tensor) -> Pattern | None:
    """Return the unstructured pattern with the mask's sparsity; None if that is 0 or 1."""
    sparsity = 1 - count(mask) / prod(mask.shape)
    return Unstructured(sparsity) if 0 < sparsity < 1 else None


def _matches(pattern: Pattern, mask: Tensor, min_fill: float = 1) -> bool:
    """Whether `mask` fits `pattern` and keeps at least `min_fill` of what the pattern allows."""
    return pattern.fits(mask) and count(mask) >= min_fill * count(pattern.cover(mask))
