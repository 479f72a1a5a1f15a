"""SparseGPT (Frantar and Alistarh, arXiv 2301.00774).

Columns are pruned from first to last, and the later columns compensate for each pruning error.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from ..patterns import NM
from .problem import Problem, Solution, damped, inverse_factor, masked

_DAMPING = 0.01  # of the mean energy of an input
_CHUNK = 128  # columns pruned before all the remaining columns are updated
_KEPT_SCORE = 1e30  # the score of a weight that an earlier chunk has kept


def sparsegpt(problem: Problem) -> Solution:
    """Return the mask and the updated weight that SparseGPT finds for one layer."""
    return _Sweep(problem).run()


class _Sweep:
    """The state of one SparseGPT pass over a weight's columns.

    Tensors here are `[groups, columns, outputs]`, so that a column is contiguous.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.nm = problem.pattern if isinstance(problem.pattern, NM) else None
        mean_energy = problem.energies().mean(axis=2, keepdim=True).clip(min=1e-30)
        hessian = damped(problem.second_moment / mean_energy, _DAMPING)
        # The upper Cholesky factor of the inverse Hessian. Row j is used to prune column j.
        factor = inverse_factor(hessian.flip([1, 2])).flip([1, 2])
        pivots = paddle.diagonal(factor, axis1=1, axis2=2).unsqueeze(2)
        self.cost = mean_energy / pivots.square()
        self.compensation = _transposed(factor / pivots)  # [groups, later, pruned column]
        self.support = None if problem.support is None else _transposed(problem.support)
        self.masks: list[Tensor] = []
        self.kept: list[Tensor] = []

    def run(self) -> Solution:
        """Prune all columns, one chunk at a time, and return the mask and the new weight."""
        rest, start = _transposed(masked(self.problem.weight, self.problem.energies() > 0)), 0
        columns = rest.shape[1]
        inputs = columns // self.problem.taps
        while start < columns:
            # N:M groups start again at each kernel position.
            nm_length = self.nm and min(
                _round_to_groups(_CHUNK, self.nm.m), inputs - start % inputs
            )
            length = nm_length or min(_CHUNK, columns - start)
            mask = (
                None if self.nm else self._mask_whole_layer(rest, start)[:, start : start + length]
            )
            removed = self._prune(rest[:, :length], start, mask)
            if start + length < columns:
                rest = self._compensate(rest[:, length:], removed, start)
            start += length
        return Solution(
            *(_transposed(paddle.concat(part, axis=1)) for part in (self.masks, self.kept))
        )

    def _scores(self, block: Tensor, start: int) -> Tensor:
        """Return the output error that pruning each weight of `block` would cause.

        `start` is the index of the block's first column.
        """
        return (
            self._on_support(block, start).square() * self.cost[:, start : start + block.shape[1]]
        )

    def _on_support(self, block: Tensor, start: int) -> Tensor:
        """Return `block` without what compensation has added where the weight must stay zero."""
        if self.support is None:
            return block
        return masked(block, self.support[:, start : start + block.shape[1]])

    def _mask_whole_layer(self, rest: Tensor, start: int) -> Tensor:
        """Return a mask for the whole layer, and record its part for the chunk at `start`.

        Earlier chunks keep their masks. Ranking the whole layer makes the number kept exact.
        """
        decided = [(2 * mask.astype(rest.dtype) - 1) * _KEPT_SCORE for mask in self.masks]
        scores = paddle.concat([*decided, self._scores(rest, start)], axis=1)
        mask = _transposed(self.problem.mask(_transposed(scores)))
        self.masks.append(mask[:, start : start + _CHUNK].contiguous())
        return mask

    def _prune(self, block: Tensor, start: int, mask: Tensor | None) -> Tensor:
        """Prune a block of columns recursively, and return the values removed from each column.

        The kept values are appended to `self.kept`. Without `mask`, each N:M group's mask is
        computed when the group is reached, and appended to `self.masks`.
        """
        length = block.shape[1]
        if mask is None and self.nm and length <= self.nm.m:
            mask = _transposed(self.nm.mask(_transposed(self._scores(block, start))))
            self.masks.append(mask)
        if length == 1:
            self.kept.append(masked(self._on_support(block, start), mask))
            return block - self.kept[-1]
        half = _round_to_groups(length // 2, self.nm.m) if mask is None and self.nm else length // 2
        masks = (None, None) if mask is None else (mask[:, :half], mask[:, half:])
        first = self._prune(block[:, :half], start, masks[0])
        second = self._prune(
            self._compensate(block[:, half:], first, start), start + half, masks[1]
        )
        return paddle.concat([first, second], axis=1)

    def _compensate(self, later: Tensor, removed: Tensor, start: int) -> Tensor:
        """Return the `later` columns, updated to compensate for the values just `removed`.

        `start` is the index of the first column of `removed`.
        """
        end = start + removed.shape[1]
        return later - self.compensation[:, end : end + later.shape[1], start:end] @ removed


def _transposed(matrices: Tensor) -> Tensor:
    """Return each matrix transposed, in contiguous memory."""
    return matrices.transpose([0, 2, 1]).contiguous()


def _round_to_groups(length: int, group: int) -> int:
    """Round `length` down to a multiple of `group`, but to no less than one group."""
    return max(1, length // group) * group
