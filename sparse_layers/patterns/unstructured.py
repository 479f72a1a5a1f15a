"""Unstructured sparsity, and the ways of sharing it among layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from paddle import Tensor

from .._utils.tensors import count
from .base import Pattern, ScoreSource, checked_sparsity, kept_of, percent
from .layout import Layout
from .ranking import apportion, keep_highest, split_highest

_ALLOCATIONS = ("uniform", "global", "erk")


@dataclass(frozen=True, init=False)
class Unstructured(Pattern):
    """Prune the lowest-scoring weights, wherever they are. `0.9` is short for `Unstructured(0.9)`.

    Args:
        sparsity: The fraction to prune.
        allocation: `"uniform"` prunes that fraction of each layer. `"global"` ranks all layers'
            weights together. `"erk"` (Erdős-Rényi-Kernel) gives each layer a density in
            proportion to the sum of its dimensions over their product, so small layers keep more.

    Raises:
        ValueError: Unless `0 < sparsity < 1`, or for an unknown allocation.
    """

    sparsity: float
    allocation: str

    def __init__(self, sparsity: float, *, allocation: str = "uniform") -> None:
        if allocation not in _ALLOCATIONS:
            raise ValueError(f'allocation must be "uniform", "global" or "erk", got {allocation!r}')
        vars(self).update(sparsity=checked_sparsity(sparsity), allocation=allocation)

    def __str__(self) -> str:
        kind = "unstructured" if self.allocation == "uniform" else self.allocation
        return f"{percent(self.sparsity)} {kind}"

    @property
    def follows_axes(self) -> bool:
        return False

    @property
    def ranks_jointly(self) -> bool:
        return self.allocation == "global"

    def mask(self, scores: Tensor) -> Tensor:
        return self._alone(scores).mask(scores)

    def fits(self, support: Tensor) -> bool:
        return self._alone(support).fits(support)

    def eased(self, progress: float) -> Pattern | None:
        sparsity = self.sparsity * progress
        return Unstructured(sparsity, allocation=self.allocation) if sparsity > 0 else None

    def allocate(self, layouts: Sequence[Layout], scores: Sequence[ScoreSource]) -> list[Pattern]:
        if self.allocation == "uniform":
            return super().allocate(layouts, scores)
        shapes = [layout.shape for layout in layouts]
        keep = self._budget(layouts)
        counts = split_highest(scores, keep) if self.ranks_jointly else _split_erk(shapes, keep)
        return [TopK(kept, self) for kept in counts]

    def fits_jointly(self, non_zeros: int, layouts: Sequence[Layout]) -> bool:
        return non_zeros <= self._budget(layouts)

    def _budget(self, layouts: Sequence[Layout]) -> int:
        return kept_of(sum(prod(layout.shape) for layout in layouts), self.sparsity)

    def _alone(self, weight: Tensor) -> TopK:
        return TopK(kept_of(prod(weight.shape), self.sparsity), self)


@dataclass(frozen=True)
class TopK(Pattern):
    """One layer's share of an unstructured pattern."""

    keep: int
    parent: Unstructured

    def __str__(self) -> str:
        return str(self.parent)

    def mask(self, scores: Tensor) -> Tensor:
        return keep_highest(scores.reshape([1, -1]), self.keep).reshape(scores.shape)

    def fits(self, support: Tensor) -> bool:
        return count(support) <= self.keep


def parent_pattern(pattern: Pattern) -> Pattern:
    """The pattern that was asked for, given one weight's share of it."""
    return pattern.parent if isinstance(pattern, TopK) else pattern


def _split_erk(shapes: Sequence[Sequence[int]], keep: int) -> list[int]:
    """Share `keep` by the sums of dimensions; a layer that would overflow stays whole."""
    sizes, shares = [prod(shape) for shape in shapes], [sum(shape) for shape in shapes]
    whole = [False] * len(shapes)
    while True:
        open_shares = [0 if full else share for full, share in zip(whole, shares)]
        left = keep - sum(size for full, size in zip(whole, sizes) if full)
        scale = sum(open_shares)
        over = [left * share > size * scale for share, size in zip(open_shares, sizes)]
        if not any(over):
            parts = apportion(left, open_shares)
            return [size if full else part for full, size, part in zip(whole, sizes, parts)]
        whole = [full or spills for full, spills in zip(whole, over)]
