"""ASP's three mask algorithms, as patterns of the core."""

from __future__ import annotations

import math
from enum import Enum

from paddle import Tensor

from ..patterns import NM
from ..patterns.base import checked_int
from ..patterns.tiles import from_tiles, to_tiles
from ..patterns.transposable import greedy_masks


class MaskAlgo(Enum):
    """The mask algorithms. Each value names the function that applies it to a matrix."""

    MASK_1D = "get_mask_1d"
    MASK_2D_GREEDY = "get_mask_2d_greedy"
    MASK_2D_BEST = "get_mask_2d_best"


class _GreedyNM(NM):
    """Transposable N:M, chosen from the highest score down."""

    def mask(self, scores: Tensor) -> Tensor:
        tiles = to_tiles(scores, self.m, self.m, fill=-math.inf)
        # Filling up a tile that an edge cuts could trade a real weight for padding.
        whole = tiles[:, -1, -1] > -math.inf
        return from_tiles(greedy_masks(tiles, self.n, whole), scores.shape)


def kept_by(algorithm: MaskAlgo, n: int, m: int) -> int:
    """How many of `m` weights stay: ASP's `n` counts zeros in 1-D, and kept weights in 2-D."""
    n, m = checked_int(n, "n"), checked_int(m, "m")
    if m < 1 or not 0 <= n <= m:
        raise ValueError(f"n:m needs 0 <= n <= m and m > 0, got n={n}, m={m}")
    return m - n if algorithm is MaskAlgo.MASK_1D else n


def pattern_for(algorithm: MaskAlgo, n: int, m: int) -> NM:
    kept = kept_by(algorithm, n, m)
    if kept in (0, m):
        raise ValueError(f"n={n}, m={m} would prune {'nothing' if kept else 'every weight'}")
    cls = _GreedyNM if algorithm is MaskAlgo.MASK_2D_GREEDY else NM
    return cls(kept, m, transposable=algorithm is not MaskAlgo.MASK_1D)
