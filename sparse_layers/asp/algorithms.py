"""ASP's three mask algorithms, mapped to this library's N:M patterns."""

from __future__ import annotations

import math
from enum import Enum

from paddle import Tensor

from .._utils.arguments import checked_int
from ..patterns import NM
from ..patterns.tiles import from_tiles, to_tiles
from ..patterns.transposable import greedy_masks


class MaskAlgo(Enum):
    """The mask algorithms. Each value names the function that computes such a mask for a matrix."""

    MASK_1D = "get_mask_1d"
    MASK_2D_GREEDY = "get_mask_2d_greedy"
    MASK_2D_BEST = "get_mask_2d_best"


class _GreedyNM(NM):
    """A transposable N:M pattern that keeps weights greedily, from the highest score down."""

    def mask(self, scores: Tensor) -> Tensor:
        tiles = to_tiles(scores, self.m, self.m, fill=-math.inf)
        # Filling up a padded tile at the matrix's edge could keep padding instead of a weight.
        whole = tiles[:, -1, -1] > -math.inf
        return from_tiles(greedy_masks(tiles, self.n, whole), scores.shape)


def kept_by(algorithm: MaskAlgo, n: int, m: int) -> int:
    """Return how many weights are kept in each group of `m`, after validating `n` and `m`.

    ASP's `n` counts zeros for the 1-D algorithm, and kept weights for the 2-D algorithms.
    """
    n, m = checked_int(n, "n"), checked_int(m, "m")
    if m < 1 or not 0 <= n <= m:
        raise ValueError(f"n:m needs 0 <= n <= m and m > 0, got n={n}, m={m}")
    return m - n if algorithm is MaskAlgo.MASK_1D else n


def pattern_for(algorithm: MaskAlgo, n: int, m: int) -> NM:
    """Return the N:M pattern for ASP's arguments. Raise if it would prune nothing or everything."""
    kept = kept_by(algorithm, n, m)
    if kept in (0, m):
        raise ValueError(f"n={n}, m={m} would prune {'nothing' if kept else 'every weight'}")
    cls = _GreedyNM if algorithm is MaskAlgo.MASK_2D_GREEDY else NM
    return cls(kept, m, transposable=algorithm is not MaskAlgo.MASK_1D)
