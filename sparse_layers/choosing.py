"""From weights and their scores to masks in stored order. Nothing here changes a weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable

from paddle import Tensor

from . import _paddle
from .layout import Layout
from .patterns import Pattern, ScoreSource
from .tensors import exceeds, magnitude, nonzero


@dataclass(frozen=True)
class Candidate:
    """A weight to prune. Its values and scores are computed on demand, one weight at a time."""

    layout: Layout
    values: Callable[[], Tensor]
    scores: ScoreSource


@dataclass(frozen=True)
class Choice:
    """A weight's new mask."""

    layout: Layout
    pattern: Pattern  # this weight's part of the pattern that was asked for
    mask: Tensor
    kept_magnitude: float


def choose(pattern: Pattern, candidates: Sequence[Candidate]) -> list[Choice]:
    """Return masks for weights that are pruned together."""
    layouts = [candidate.layout for candidate in candidates]
    with _paddle.computing_on(candidates[0].values()):
        shares = pattern.allocate(layouts, [candidate.scores for candidate in candidates])
        if pattern.ranks_jointly:
            # Weights that fit as a whole keep their non-zeros, whatever a method thinks of them.
            shares = _covering_shares(pattern, candidates) or shares
    return [_choose_one(share, candidate) for share, candidate in zip(shares, candidates)]


def _covering_shares(pattern: Pattern, candidates: Sequence[Candidate]) -> list[Pattern] | None:
    if all(bool(nonzero(c.values()).all()) for c in candidates):
        return None

    def support_of(candidate: Candidate) -> ScoreSource:
        return lambda: nonzero(candidate.values()).astype("float32")

    shares = pattern.allocate([c.layout for c in candidates], [support_of(c) for c in candidates])
    fit = all(s.fits(c.layout.to_matrices(nonzero(c.values()))) for s, c in zip(shares, candidates))
    return shares if fit else None


def _choose_one(pattern: Pattern, candidate: Candidate) -> Choice:
    layout, values = candidate.layout, candidate.values()
    with _paddle.computing_on(values):
        mask = layout.to_stored(pattern.mask(layout.to_matrices(candidate.scores())))
        support = nonzero(values)
        if not bool(support.all()) and exceeds(support, mask):
            support = layout.to_matrices(support)
            if pattern.fits(support):
                mask = layout.to_stored(pattern.cover(support))
        sizes = magnitude(values)
        total = float(sizes.sum())
        kept = float(sizes.multiply_(mask.astype(sizes.dtype)).sum())
    return Choice(layout, pattern, mask, kept / total if total else 1.0)
