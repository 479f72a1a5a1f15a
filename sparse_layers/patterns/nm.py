"""N:M sparsity."""

from __future__ import annotations

import math
from dataclasses import dataclass

from paddle import Tensor

from .._utils.arguments import checked_flag, checked_int
from .base import Pattern
from .layout import Layout
from .ranking import PAIRWISE_LIMIT, keep_highest
from .tiles import from_tiles, to_tiles
from .transposable import balanced_masks


@dataclass(frozen=True, init=False)
class NM(Pattern):
    """Keep `n` of every `m` consecutive weights along the reduction axis.

    `"2:4"` is short for `NM(2, 4)`. A last, short group keeps at most `n`.

    Args:
        n: Weights kept in each group.
        m: Size of a group.
        transposable: Keep `n` in each row and each column of every `m` x `m` tile, so that the
            transposed weight is N:M too.

    Raises:
        ValueError: Unless `0 < n < m`.
    """

    n: int
    m: int
    transposable: bool

    def __init__(self, n: int, m: int, *, transposable: bool = False) -> None:
        n, m = checked_int(n, "n"), checked_int(m, "m")
        if not 0 < n < m:
            hint = f'; did you mean "{m}:{n}"?' if 0 < m < n else ""
            raise ValueError(
                f'pattern "{n}:{m}" must keep n of every m weights, with 0 < n < m{hint}'
            )
        vars(self).update(n=n, m=m, transposable=checked_flag(transposable, "transposable"))

    def __str__(self) -> str:
        return f"{self.n}:{self.m}" + (" transposable" if self.transposable else "")

    def obstacle(self, layout: Layout) -> str | None:
        inputs = layout.stack[2]
        if inputs < self.m:
            return f"reduction axis of {inputs} is too short for {self}"
        return None

    def mask(self, scores: Tensor) -> Tensor:
        if self.transposable:
            tiles = to_tiles(scores, self.m, self.m, fill=min(0.0, float(scores.min())))
            return from_tiles(balanced_masks(tiles, self.n), scores.shape)
        groups = to_tiles(scores, 1, self.m, fill=-math.inf)
        kept = keep_highest(groups.reshape([-1, self.m]), self.n)
        return from_tiles(kept.reshape(groups.shape), scores.shape)

    def stored_mask(self, scores: Tensor, layout: Layout) -> Tensor:
        inputs = layout.stack[2]
        if self.transposable or inputs % self.m or self.m > PAIRWISE_LIMIT:
            return super().stored_mask(scores, layout)
        # Complete groups can be ranked in the stored order, which saves two transpositions.
        after = math.prod(layout.split[layout.order[3] + 1 :])
        return keep_highest(scores.reshape([-1, self.m, after]), self.n).reshape(layout.shape)

    def eased(self, progress: float) -> Pattern | None:
        pruned = int((self.m - self.n) * progress)
        return NM(self.m - pruned, self.m, transposable=self.transposable) if pruned else None

    def fits(self, support: Tensor) -> bool:
        tiles = to_tiles(support, self.m if self.transposable else 1, self.m)
        axes = (1, 2) if self.transposable else (2,)
        return all(int(tiles.sum(axis=axis).max()) <= self.n for axis in axes)

    def cover(self, support: Tensor) -> Tensor:
        mask = super().cover(support)
        if not self.transposable:
            return mask
        # Filling every row up to n would drop a non-zero in some tiles. Leave such tiles unfilled.
        wanted, got = to_tiles(support, self.m, self.m), to_tiles(mask, self.m, self.m)
        intact = ~(wanted & ~got).any(axis=[1, 2], keepdim=True)
        return from_tiles(wanted | (got & intact), support.shape)
