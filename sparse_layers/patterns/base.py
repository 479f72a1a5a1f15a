"""The base class of all patterns, and helpers for their arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Callable

from paddle import Tensor

from .._utils.arguments import parsed_number
from .layout import Layout

# Computes one weight's scores on demand, so the scores of all weights need not fit in memory.
ScoreSource = Callable[[], Tensor]


class Pattern(ABC):
    """A rule for which weights may stay.

    Tensors here are stacks of matrices, `[matrices, outputs, inputs]`. Scores are finite, in
    float32 or float64; the highest are kept, and the first of equal scores wins.
    """

    @abstractmethod
    def mask(self, scores: Tensor) -> Tensor:
        """Return a bool tensor that is true for the weights to keep."""

    @abstractmethod
    def fits(self, support: Tensor) -> bool:
        """Whether the pattern allows a weight that is non-zero where `support` is true."""

    def cover(self, support: Tensor) -> Tensor:
        """Return a mask that keeps every true entry of `support`, which must fit the pattern."""
        return self.mask(support.astype("float32"))

    def stored_mask(self, scores: Tensor, layout: Layout) -> Tensor:
        """Return the mask for scores in the weight's stored shape, in that same shape."""
        return layout.to_stored(self.mask(layout.to_matrices(scores)))

    def eased(self, progress: float) -> Pattern | None:
        """Return a milder pattern that prunes the fraction `progress` of what this one prunes.

        Return None if nothing is to be pruned yet.
        """
        return self if progress >= 1 else None

    def obstacle(self, layout: Layout) -> str | None:
        """Return why the pattern cannot be applied to a weight of this layout, or None."""
        return None

    def allocate(self, layouts: Sequence[Layout], scores: Sequence[ScoreSource]) -> list[Pattern]:
        """Return the pattern for each of several weights that are pruned together."""
        return [self] * len(layouts)

    def fits_jointly(self, non_zeros: int, layouts: Sequence[Layout]) -> bool:
        """Whether a global group of weights with this many non-zeros in total fits the pattern."""
        return False

    @property
    def follows_axes(self) -> bool:
        """Whether it matters which axis of a weight is the reduction axis."""
        return True

    @property
    def ranks_jointly(self) -> bool:
        """Whether several weights are ranked together, so that `allocate` needs their scores."""
        return False


def checked_sparsity(value: object) -> float:
    """Return `value` as a float, or raise unless it is a number above 0 and below 1."""
    sparsity = parsed_number(value)
    if sparsity is None:
        raise TypeError(f"sparsity must be a number between 0 and 1, got {value!r}")
    if not 0 < sparsity < 1:
        hint = f"; for {sparsity:g}% write {sparsity / 100:g}" if 1 < sparsity < 100 else ""
        raise ValueError(
            f"sparsity is the fraction to prune and must be above 0 and below 1, got {value}{hint}"
        )
    return sparsity


def kept_of(total: int, sparsity: float) -> int:
    """Return how many of `total` items are kept at this sparsity."""
    return total - round(total * sparsity)


def percent(fraction: float) -> str:
    return f"{fraction * 100:.5g}%"
