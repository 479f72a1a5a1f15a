"""Unstructured sparsity, and the ways of sharing it among layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, prod
from operator import ge

from paddle import Tensor

from .._utils.arguments import as_keyword
from .._utils.tensors import count, nonzero
from .base import Pattern, ScoreSource, checked_sparsity, kept_of, percent
from .layout import Layout
from .ranking import apportion, keep_highest, split_highest

_ALLOCATIONS = ("uniform", "global", "erk")
_LEAST_SHARE = 0.1  # of the overall density, for each weight under global allocation


@dataclass(frozen=True, init=False)
class Unstructured(Pattern):
    """Prune the lowest-scoring weights, wherever they are. `0.9` is short for `Unstructured(0.9)`.

    Args:
        sparsity: The fraction to prune.
        allocation: `"uniform"` prunes that fraction of each layer. `"global"` ranks all layers'
            weights together, but leaves each layer a tenth of the overall density. `"erk"`
            (Erdős-Rényi-Kernel) gives each layer a density in proportion to the sum of its
            dimensions over their product, so small layers keep more.

    Raises:
        ValueError: Unless `0 < sparsity < 1`, or for an unknown allocation.
    """

    sparsity: float
    allocation: str

    def __init__(self, sparsity: float, *, allocation: str = "uniform") -> None:
        if as_keyword(allocation) not in _ALLOCATIONS:
            raise ValueError(f'allocation must be "uniform", "global" or "erk", got {allocation!r}')
        vars(self).update(sparsity=checked_sparsity(sparsity), allocation=as_keyword(allocation))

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
        return self._as_top_k(scores).mask(scores)

    def fits(self, support: Tensor) -> bool:
        return self._as_top_k(support).fits(support)

    def eased(self, progress: float) -> Pattern | None:
        sparsity = self.sparsity * progress
        return Unstructured(sparsity, allocation=self.allocation) if sparsity > 0 else None

    def allocate(self, layouts: Sequence[Layout], scores: Sequence[ScoreSource]) -> list[Pattern]:
        if self.allocation == "uniform":
            return super().allocate(layouts, scores)
        shapes = [layout.shape for layout in layouts]
        keep = self._budget(layouts)
        counts = (
            _split_global(scores, shapes, keep) if self.ranks_jointly else _split_erk(shapes, keep)
        )
        return [TopK(kept, self) for kept in counts]

    def fits_jointly(self, non_zeros: int, layouts: Sequence[Layout]) -> bool:
        return non_zeros <= self._budget(layouts)

    def _budget(self, layouts: Sequence[Layout]) -> int:
        """Return how many values these weights may keep in total."""
        return kept_of(sum(prod(layout.shape) for layout in layouts), self.sparsity)

    def _as_top_k(self, weight: Tensor) -> TopK:
        """Return the `TopK` pattern for this weight when it is pruned on its own."""
        return TopK(kept_of(prod(weight.shape), self.sparsity), self)


@dataclass(frozen=True)
class TopK(Pattern):
    """Keep the `keep` highest scores: one weight's share of an unstructured pattern."""

    keep: int
    parent: Unstructured

    def __str__(self) -> str:
        return str(self.parent)

    def mask(self, scores: Tensor) -> Tensor:
        return keep_highest(scores.reshape([1, -1]), self.keep).reshape(scores.shape)

    def fits(self, support: Tensor) -> bool:
        return count(support) <= self.keep


def _split_global(
    scores: Sequence[ScoreSource], shapes: Sequence[Sequence[int]], keep: int
) -> list[int]:
    """Return how many values each weight keeps under one threshold, `keep` in total.

    Layers differ in scale, so that threshold could cut one off. Such a weight keeps a least share
    instead, and the others share the rest.
    """
    sizes, counts = [prod(shape) for shape in shapes], split_highest(scores, keep)
    floors = [ceil(_LEAST_SHARE * keep * size / sum(sizes)) for size in sizes]
    if all(map(ge, counts, floors)) or sum(floors) > keep:
        return counts
    non_zeros = [count(nonzero(source())) for source in scores]
    if sum(non_zeros) <= keep:
        return counts  # which keep every non-zero already
    floors = [min(floor, own or floor) for floor, own in zip(floors, non_zeros)]
    fixed: dict[int, int] = {}
    while low := {i: floor for i, floor in enumerate(floors) if counts[i] < floor}:
        fixed |= low
        free = [i for i in range(len(sizes)) if i not in fixed]
        shared = split_highest([scores[i] for i in free], keep - sum(fixed.values()))
        counts = [kept for _, kept in sorted([*fixed.items(), *zip(free, shared)])]
    return counts


def _split_erk(shapes: Sequence[Sequence[int]], keep: int) -> list[int]:
    """Return how many values each weight keeps under ERK allocation, `keep` in total.

    Counts are in proportion to the sum of a weight's dimensions. A weight whose count would exceed
    its size stays dense, and the others share the rest.
    """
    sizes, shares = [prod(shape) for shape in shapes], [sum(shape) for shape in shapes]
    stays_dense = [False] * len(shapes)
    while True:
        sparse_shares = [0 if dense else share for dense, share in zip(stays_dense, shares)]
        left = keep - sum(size for dense, size in zip(stays_dense, sizes) if dense)
        share_sum = sum(sparse_shares)
        overflows = [left * share > size * share_sum for share, size in zip(sparse_shares, sizes)]
        if not any(overflows):
            parts = apportion(left, sparse_shares)
            return [size if dense else part for dense, size, part in zip(stays_dense, sizes, parts)]
        stays_dense = [dense or overflow for dense, overflow in zip(stays_dense, overflows)]
