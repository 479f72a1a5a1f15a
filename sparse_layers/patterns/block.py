"""Block sparsity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import paddle
from paddle import Tensor

from .._utils.arguments import checked_int
from .._utils.tensors import count
from .base import Pattern, checked_sparsity, kept_of, percent
from .layout import Layout
from .ranking import keep_highest
from .tiles import from_tiles, tiles_along, to_tiles


@dataclass(frozen=True, init=False)
class Block(Pattern):
    """Prune whole blocks, those with the lowest mean score first.

    Args:
        sparsity: The fraction of each layer's blocks to prune.
        shape: A block's (outputs, inputs), whatever the order in which the layer stores them.
            Blocks at an edge may be smaller.

    Raises:
        ValueError: Unless `0 < sparsity < 1` and `shape` is two positive numbers.
    """

    sparsity: float
    shape: tuple[int, int]

    def __init__(self, sparsity: float, shape: Sequence[int]) -> None:
        problem = f"shape must be two positive numbers, (outputs, inputs), got {shape!r}"
        if not isinstance(shape, (tuple, list)):
            raise TypeError(problem)
        sides = tuple(checked_int(side, "each side of shape") for side in shape)
        if len(sides) != 2 or min(sides) < 1:
            raise ValueError(problem)
        vars(self).update(sparsity=checked_sparsity(sparsity), shape=sides)

    def __str__(self) -> str:
        return f"{percent(self.sparsity)} blocks of {self.shape[0]}x{self.shape[1]}"

    def eased(self, progress: float) -> Pattern | None:
        return Block(self.sparsity * progress, self.shape) if progress > 0 else None

    def obstacle(self, layout: Layout) -> str | None:
        stacked, outputs, inputs = layout.stack
        if stacked * tiles_along(outputs, self.shape[0]) * tiles_along(inputs, self.shape[1]) < 2:
            return f"{outputs} outputs by {inputs} inputs make a single block, too few for {self}"
        return None

    def mask(self, scores: Tensor) -> Tensor:
        means = self._block_sums(scores) / self._block_sums(paddle.ones_like(scores))
        blocks = means.shape[0]
        kept = keep_highest(means.reshape([1, blocks]), kept_of(blocks, self.sparsity))
        tiles = kept.reshape([blocks, 1, 1]).tile([1, *self._clipped_shape(scores)])
        return from_tiles(tiles, scores.shape)

    def fits(self, support: Tensor) -> bool:
        used = self._block_sums(support) > 0
        return count(used) <= kept_of(used.shape[0], self.sparsity)

    def _block_sums(self, matrices: Tensor) -> Tensor:
        """Return the sum of each block, as a flat tensor."""
        return to_tiles(matrices, *self._clipped_shape(matrices)).sum(axis=[1, 2])

    def _clipped_shape(self, matrices: Tensor) -> tuple[int, int]:
        """Return the block shape, clipped to the size of the matrices to avoid padding."""
        return min(self.shape[0], matrices.shape[1]), min(self.shape[1], matrices.shape[2])
