"""Starting a schedule: its entries and its first masks."""

from __future__ import annotations

import copy
from math import prod

from .. import _paddle
from .._utils.tensors import count, nonzero
from ..masks import Binding, ScheduleEntry
from ..masks.update import MaskUpdate
from ..model.plan import Plan
from ..model.weights import Weight
from ..patterns.dense import Dense
from .runner import ScheduleRunner


def start_schedule(
    plan: Plan, updates: dict[Weight, MaskUpdate], runner: ScheduleRunner
) -> dict[Weight, ScheduleEntry[Binding]]:
    """Return a schedule entry for each planned weight, and put the first masks in `updates`.

    If the schedule prunes nothing at step 0, a weight starts with its current mask, or a dense one.
    """
    entries: dict[Weight, ScheduleEntry[Binding]] = {}
    for pattern, weights in plan.groups:
        target = copy.copy(pattern)  # groups are told apart by identity, and may share a pattern
        for weight in weights:
            update, binding = updates[weight], weight.binding
            sparsity = 1 - count(update.mask) / prod(update.layout.shape)
            entries[weight] = ScheduleEntry(runner, len(entries), target, sparsity, str(weight))
            if runner.schedule.pattern_at(0, target) is None:
                with _paddle.computing_on(weight.tensor):
                    mask = nonzero(binding.mask).clone() if binding else Dense().mask(weight.tensor)
                current = binding and binding.current_pattern()
                updates[weight] = MaskUpdate(update.layout, current or Dense(), mask, 1.0)
    return entries
