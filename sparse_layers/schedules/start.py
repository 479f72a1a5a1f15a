"""Where a schedule starts from."""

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
    """Each weight's place in a course. `updates` become the masks that the course starts from."""
    found: dict[Weight, ScheduleEntry[Binding]] = {}
    for pattern, weights in plan.groups:
        target = copy.copy(pattern)  # two keys of a mapping may name one object
        for weight in weights:
            update, binding = updates[weight], weight.binding
            sparsity = 1 - count(update.mask) / prod(update.layout.shape)
            found[weight] = ScheduleEntry(runner, len(found), target, sparsity, str(weight))
            if runner.schedule.pattern_at(0, target) is None:
                with _paddle.computing_on(weight.tensor):
                    mask = nonzero(binding.mask).clone() if binding else Dense().mask(weight.tensor)
                present = binding and binding.current_pattern()
                updates[weight] = MaskUpdate(update.layout, present or Dense(), mask, 1.0)
    return found
