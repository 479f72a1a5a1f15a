"""Computing masks, in stored order, from weights and scores. Nothing here changes a weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import batches, count, exceeds, magnitude, nonzero
from ..patterns import Pattern, ScoreSource
from ..patterns.layout import Layout
from ..patterns.ranking import keep_highest


@dataclass(frozen=True)
class Candidate:
    """A weight to prune. Its values and scores are computed on demand, one weight at a time."""

    layout: Layout
    values: Callable[[], Tensor]
    scores: ScoreSource


@dataclass(frozen=True)
class CalibrationResult:
    """The output error that calibration left for one weight, and an optional note."""

    error: float | None  # the relative error of the layer's outputs
    note: str | None


@dataclass(frozen=True)
class MaskOrigin:
    """Where a weight's current mask came from. The fields are copied from its `MaskUpdate`."""

    kept_magnitude: float | None
    is_external: bool
    calibration: CalibrationResult | None


@dataclass(frozen=True)
class MaskUpdate:
    """A weight's new mask, with its pattern and any new values for the weight."""

    layout: Layout
    pattern: Pattern  # this weight's part of the pattern that was asked for
    mask: Tensor
    kept_magnitude: float | None  # None if it was not measured
    values: Tensor | None = None  # new values for the weight, if it is adjusted too
    # An alternative to `values`: writes the whole weight, zeros included, in fewer memory passes.
    fill: Callable[[Tensor], None] | None = None
    calibration: CalibrationResult | None = None
    is_external: bool = False  # from a file or a user, so `pattern` is only what is expected

    @property
    def origin(self) -> MaskOrigin:
        return MaskOrigin(self.kept_magnitude, self.is_external, self.calibration)


def compute_masks(pattern: Pattern, candidates: Sequence[Candidate]) -> list[MaskUpdate]:
    """Return one `MaskUpdate` for each of the weights that are pruned together to `pattern`."""
    layouts = [candidate.layout for candidate in candidates]
    sources = [candidate.scores for candidate in candidates]
    with _paddle.computing_on(candidates[0].values()):
        if pattern.ranks_jointly:
            non_zeros = sum(count(nonzero(candidate.values())) for candidate in candidates)
            if pattern.fits_jointly(non_zeros, layouts):
                # Weights that are already sparse enough keep their non-zeros, whatever the scores.
                sources = [_nonzero_scores(candidate) for candidate in candidates]
        shares = pattern.allocate(layouts, sources)
    return [_compute_mask(share, candidate) for share, candidate in zip(shares, candidates)]


def capped(mask: Tensor, scores: Tensor, limit: int) -> Tensor:
    """Return `mask` with only its `limit` highest-scoring positions."""
    ranked = paddle.where(mask, scores, paddle.full_like(scores, -math.inf))
    return mask & keep_highest(ranked.reshape([1, -1]), limit).reshape(mask.shape)


def _nonzero_scores(candidate: Candidate) -> ScoreSource:
    """Return a score source that gives 1 to the weight's non-zeros and 0 to its zeros."""
    return lambda: nonzero(candidate.values()).astype("float32")


def _compute_mask(pattern: Pattern, candidate: Candidate) -> MaskUpdate:
    """Return the `MaskUpdate` that prunes one weight to `pattern` by its scores."""
    layout, values = candidate.layout, _paddle.local_values(candidate.values())
    with _paddle.computing_on(values):
        mask = pattern.stored_mask(candidate.scores(), layout)
        support = nonzero(values)
        # A weight that already fits the pattern keeps its non-zeros, whatever the scores.
        if not bool(support.all()) and exceeds(support, mask):
            support = layout.to_matrices(support)
            if pattern.fits(support):
                mask = layout.to_stored(pattern.cover(support))
        return MaskUpdate(layout, pattern, mask, kept_magnitude(values, mask))


def kept_magnitude(values: Tensor, mask: Tensor) -> float:
    """Return the fraction of the sum of `abs(values)` that `mask` keeps; 1.0 if the sum is zero."""
    sums = []
    for part, flags in zip(batches(values.reshape([-1])), batches(mask.reshape([-1]))):
        magnitudes = magnitude(part)
        sums += [magnitudes.sum(), magnitudes.multiply_(flags.astype(magnitudes.dtype)).sum()]
    on_host = paddle.stack(sums).tolist()
    total, kept = sum(on_host[::2]), sum(on_host[1::2])
    return kept / total if total else 1.0
