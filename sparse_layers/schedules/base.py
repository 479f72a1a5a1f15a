"""The base class of schedules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from paddle import Tensor

from .._utils.arguments import checked_int
from ..masks import Binding
from ..patterns import Pattern
from .state import ScheduleState


class Schedule(ABC):
    """An immutable rule for when and how masks change during training.

    The values that change during training are in a `ScheduleState`.
    """

    @property
    @abstractmethod
    def last_step(self) -> int:
        """The number of updates after which the masks are fixed."""

    @abstractmethod
    def after_update(self, state: ScheduleState) -> None:
        """Change the masks if a change is due after `state.step` optimizer updates."""

    def pattern_at(self, step: int, target: Pattern) -> Pattern | None:
        """Return the pattern after `step` updates, or None if nothing is pruned yet."""
        return target

    @property
    def keeps_pruned_values(self) -> bool:
        """Whether the stored weights keep their values at pruned positions until the last step."""
        return False

    @property
    def needs_dense_gradient(self) -> bool:
        """Whether the schedule needs the gradient at pruned positions too."""
        return False

    def on_gradient(
        self, state: ScheduleState, binding: Binding, gradient: Tensor, is_total: bool
    ) -> Tensor:
        """Receive a weight's gradient before it is masked, and return the gradient to use.

        With `is_total`, the gradient has already been added to those of earlier backward passes.
        """
        return gradient

    def before_update(self, state: ScheduleState, optimizer: Any) -> None:  # noqa: B027
        """Adjust the gradients just before the optimizer uses them."""


def checked_steps(value: object, name: str, least: int) -> int:
    """Return `value` as a number of updates; raise unless it is an integer of at least `least`."""
    steps = checked_int(value, name)
    if steps < least:
        raise ValueError(
            f"{name} counts optimizer updates and must be at least {least}, got {steps}"
        )
    return steps
