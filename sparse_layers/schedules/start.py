"""Where a schedule starts from."""

from __future__ import annotations

import copy
from math import prod

from .. import _paddle
from .._utils.tensors import count, nonzero
from ..masks import Enrolment
from ..masks.update import Choice
from ..model.plan import Plan
from ..model.weights import Weight
from ..patterns.dense import Dense
from .state import Course


def enrol(plan: Plan, choices: dict[Weight, Choice], course: Course) -> dict[Weight, Enrolment]:
    """Each weight's place in a course. `choices` become the masks that the course starts from."""
    found: dict[Weight, Enrolment] = {}
    for pattern, weights in plan.groups:
        target = copy.copy(pattern)  # two keys of a mapping may name one object
        for weight in weights:
            choice, binding = choices[weight], weight.binding
            sparsity = 1 - count(choice.mask) / prod(choice.layout.shape)
            found[weight] = Enrolment(course, len(found), target, sparsity, str(weight))
            if course.schedule.pattern_at(0, target) is None:
                with _paddle.computing_on(weight.tensor):
                    mask = nonzero(binding.mask).clone() if binding else Dense().mask(weight.tensor)
                present = binding and binding.present_pattern()
                choices[weight] = Choice(choice.layout, present or Dense(), mask, 1.0)
    return found
