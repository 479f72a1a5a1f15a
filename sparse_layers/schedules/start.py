"""Starting a schedule: its entries and its first masks."""

from __future__ import annotations

import copy
from dataclasses import replace
from math import prod

from .. import _paddle
from .._utils.tensors import count, exceeds, magnitude, nonzero
from ..masks import Binding, ScheduleEntry
from ..masks.update import MaskUpdate, capped
from ..model.existing import existing_pattern, existing_support, why_not_sparse
from ..model.plan import Plan
from ..model.weights import Weight
from ..patterns.dense import Dense
from .runner import ScheduleRunner


def start_schedule(
    plan: Plan, updates: dict[Weight, MaskUpdate], runner: ScheduleRunner
) -> dict[Weight, ScheduleEntry[Binding]]:
    """Return a schedule entry for each planned weight, and put the first masks in `updates`.

    No weight starts denser than it is. If the schedule prunes nothing at step 0, a weight starts
    with the zeros that it has.
    """
    entries: dict[Weight, ScheduleEntry[Binding]] = {}
    for pattern, weights in plan.groups:
        target = copy.copy(pattern)  # groups are told apart by identity, and may share a pattern
        starts_unpruned = runner.schedule.pattern_at(0, target) is None
        for weight in weights:
            with _paddle.computing_on(weight.tensor):
                start = _start_unpruned if starts_unpruned else _start_pruned
                updates[weight], kept_at_end = start(weight, updates[weight])
            sparsity = 1 - kept_at_end / prod(weight.tensor.shape)
            entries[weight] = ScheduleEntry(runner, len(entries), target, sparsity)
    return entries


def _start_unpruned(weight: Weight, final: MaskUpdate) -> tuple[MaskUpdate, int]:
    """Return a first mask at the weight's own zeros, and a forecast of the final mask's count."""
    support, binding = existing_support(weight), weight.binding
    if why_not_sparse(support) is None:
        pattern = existing_pattern(weight, support)
        if binding and not exceeds(nonzero(binding.mask), support):
            pattern = binding.current_pattern() or pattern
    elif binding:
        support, pattern = nonzero(binding.mask).clone(), binding.current_pattern() or Dense()
    else:
        support, pattern = Dense().mask(weight.tensor), Dense()
    return MaskUpdate(final.layout, pattern, support, 1.0), count(final.mask & support)


def _start_pruned(weight: Weight, update: MaskUpdate) -> tuple[MaskUpdate, int]:
    """Return the pattern's mask, cut down to the weight's non-zero count if that is lower."""
    support = existing_support(weight)
    kept, non_zeros = count(update.mask), count(support)
    if kept <= non_zeros or why_not_sparse(support):
        return update, kept
    mask = capped(update.mask, magnitude(weight.values()), non_zeros)
    return replace(update, mask=mask), non_zeros
