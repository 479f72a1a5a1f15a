"""Gradual pruning (Zhu and Gupta, arXiv 1710.01878)."""

from __future__ import annotations

from dataclasses import dataclass, replace

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import count, nonzero
from ..masks import Binding
from ..masks.update import Candidate, compute_masks
from ..patterns import Pattern
from .base import Schedule, checked_steps
from .state import ScheduleState


@dataclass(frozen=True, init=False)
class Gradual(Schedule):
    """Prune a little at a time: fast at first and slowly at the end, along a cubic curve.

    An N:M pattern tightens by one weight in each group at a time, as 4:4, 3:4, 2:4.

    Args:
        begin: The number of updates before pruning starts.
        end: The update after which the target is reached, and the masks are fixed.
        every: The number of updates between two prunings.

    Raises:
        ValueError: Unless `0 <= begin < end` and `every` is positive.

    Example:
        >>> sparsify(model, 0.9, optimizer=optimizer, schedule=Gradual(begin=0, end=800, every=50))
    """

    begin: int
    end: int
    every: int

    def __init__(self, *, begin: int, end: int, every: int) -> None:
        begin, every = checked_steps(begin, "begin", 0), checked_steps(every, "every", 1)
        vars(self).update(begin=begin, end=checked_steps(end, "end", begin + 1), every=every)

    @property
    def last_step(self) -> int:
        return self.end

    def pattern_at(self, step: int, target: Pattern) -> Pattern | None:
        if step >= self.end:
            return target
        done = max(0, step - self.begin) // self.every * self.every
        return target.eased(1 - (1 - done / (self.end - self.begin)) ** 3)

    def after_update(self, state: ScheduleState) -> None:
        for target in state.targets():
            pattern = self.pattern_at(state.step, target)
            due = state.step == self.end or pattern != self.pattern_at(state.step - 1, target)
            if pattern and due:
                _prune(state, state.bindings(target), pattern)


def _prune(state: ScheduleState, bindings: list[Binding], pattern: Pattern) -> None:
    """Prune the bindings' weights to `pattern`.

    No pruned weight comes back, so a model that began sparse may end sparser than `pattern`.
    """
    for binding in bindings:
        binding.zero_weight()  # the update may have moved pruned weights
    candidates = state.candidates(bindings)
    if callable(state.method):
        candidates = list(map(_with_pruned_ranked_last, candidates, bindings))
    for binding, update in zip(bindings, compute_masks(pattern, candidates)):
        with _paddle.computing_on(binding.mask):
            old = nonzero(binding.mask)
            mask, kept_before = update.mask & old, count(old)
            # A mask that is already sparser than `pattern`, and fits it, keeps its own pattern.
            if not count(mask) == kept_before < count(update.mask):
                binding.remask(replace(update, mask=mask))


def _with_pruned_ranked_last(candidate: Candidate, binding: Binding) -> Candidate:
    """Return `candidate` with the lowest score at pruned positions, whatever its method says."""

    def scores() -> Tensor:
        own = candidate.scores()
        return paddle.where(nonzero(binding.mask), own, own.min().clip(max=0).expand(own.shape))

    return replace(candidate, scores=scores)
