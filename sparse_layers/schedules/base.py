"""What every schedule provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from paddle import Tensor

from ..masks import Binding
from ..patterns import Pattern
from ..patterns.base import checked_int
from .state import ScheduleState


class Schedule(ABC):
    """A frozen value. What changes as training goes is in a `ScheduleState`."""

    @property
    @abstractmethod
    def last_step(self) -> int:
        """The number of updates after which the masks are fixed."""

    @abstractmethod
    def after_update(self, state: ScheduleState) -> None:
        """Change the masks, if that is due now that `state.step` updates are done."""

    def pattern_at(self, step: int, target: Pattern) -> Pattern | None:
        """The pattern after so many updates; None while nothing is pruned yet."""
        return target

    @property
    def keeps_pruned_values(self) -> bool:
        """Whether the stored weights stay dense behind their masks until the last step."""
        return False

    @property
    def needs_dense_gradient(self) -> bool:
        return False

    def on_gradient(self, state: ScheduleState, binding: Binding, gradient: Tensor) -> Tensor:
        """See, or replace, a weight's gradient before it is masked."""
        return gradient

    def before_update(self, state: ScheduleState, optimizer: Any) -> None:  # noqa: B027
        """Work on the gradients as the optimizer is about to get them."""


def checked_steps(value: object, name: str, least: int) -> int:
    steps = checked_int(value, name)
    if steps < least:
        raise ValueError(
            f"{name} counts optimizer updates and must be at least {least}, got {steps}"
        )
    return steps
