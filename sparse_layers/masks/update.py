"""From weights and their scores to masks in stored order. Nothing here changes a weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable

from paddle import Tensor

from .. import _paddle
from .._utils.tensors import batches, count, exceeds, magnitude, nonzero
from .._utils.warnings import warn
from ..patterns import Pattern, ScoreSource
from ..patterns.layout import Layout


@dataclass(frozen=True)
class Candidate:
    """A weight to prune. Its values and scores are computed on demand, one weight at a time."""

    layout: Layout
    values: Callable[[], Tensor]
    scores: ScoreSource


@dataclass(frozen=True)
class CalibrationResult:
    """How calibration went for a weight."""

    error: float | None  # of its layer's outputs, relative to them
    note: str | None


@dataclass(frozen=True)
class MaskOrigin:
    """Where a weight's present mask came from. The fields are those of its `MaskUpdate`."""

    kept_magnitude: float | None
    is_external: bool
    calibration: CalibrationResult | None


@dataclass(frozen=True)
class MaskUpdate:
    """A weight's new mask."""

    layout: Layout
    pattern: Pattern  # this weight's part of the pattern that was asked for
    mask: Tensor
    kept_magnitude: float | None  # None if it was not measured
    values: Tensor | None = None  # new values for the weight, if it is adjusted too
    # Or a function that writes all of the weight, zeros included, which saves passes over it.
    fill: Callable[[Tensor], None] | None = None
    calibration: CalibrationResult | None = None
    is_external: bool = False  # from a file or a user, so `pattern` is only what is expected

    @property
    def origin(self) -> MaskOrigin:
        return MaskOrigin(self.kept_magnitude, self.is_external, self.calibration)


def compute_masks(pattern: Pattern, candidates: Sequence[Candidate]) -> list[MaskUpdate]:
    """Return masks for weights that are pruned together."""
    layouts = [candidate.layout for candidate in candidates]
    sources = [candidate.scores for candidate in candidates]
    with _paddle.computing_on(candidates[0].values()):
        if pattern.ranks_jointly:
            non_zeros = sum(count(nonzero(candidate.values())) for candidate in candidates)
            if pattern.fits_jointly(non_zeros, layouts):
                # They keep their non-zeros, whatever a method thinks of them.
                sources = [_support_of(candidate) for candidate in candidates]
        shares = pattern.allocate(layouts, sources)
    return [_compute_mask(share, candidate) for share, candidate in zip(shares, candidates)]


def warn_of_empty_mask(weight: str, pattern: Pattern) -> None:
    warn(
        f"{pattern} prunes all of {weight}, so no signal passes through it; "
        "exclude the layer or lower the sparsity"
    )


def _support_of(candidate: Candidate) -> ScoreSource:
    return lambda: nonzero(candidate.values()).astype("float32")


def _compute_mask(pattern: Pattern, candidate: Candidate) -> MaskUpdate:
    layout, values = candidate.layout, candidate.values()
    with _paddle.computing_on(values):
        mask = pattern.stored_mask(candidate.scores(), layout)
        support = nonzero(values)
        # A weight that fits the pattern keeps its non-zeros.
        if not bool(support.all()) and exceeds(support, mask):
            support = layout.to_matrices(support)
            if pattern.fits(support):
                mask = layout.to_stored(pattern.cover(support))
        return MaskUpdate(layout, pattern, mask, kept_magnitude(values, mask))


def kept_magnitude(values: Tensor, mask: Tensor) -> float:
    total = kept = 0.0
    for part, flags in zip(batches(values.reshape([-1])), batches(mask.reshape([-1]))):
        sizes = magnitude(part)
        total += float(sizes.sum())
        kept += float(sizes.multiply_(flags.astype(sizes.dtype)).sum())
    return kept / total if total else 1.0
