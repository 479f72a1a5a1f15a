"""A weight's place in a schedule, and what the modules below `schedules` know of one."""

from __future__ import annotations

from collections.abc import Container, Iterable, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from paddle import Tensor

from ..patterns import Pattern

if TYPE_CHECKING:
    from .binding import Binding


class ScheduleHooks(Protocol):
    """A `schedules.ScheduleState`, as its bindings and their optimizers drive it."""

    is_claimed: bool

    @property
    def members(self) -> MutableMapping[int, Binding]: ...
    @property
    def is_running(self) -> bool: ...
    @property
    def keeps_pruned_values(self) -> bool: ...
    @property
    def needs_dense_gradient(self) -> bool: ...
    def on_gradient(self, binding: Binding, gradient: Tensor) -> Tensor: ...
    def warn_if_unfinished(self) -> None: ...
    def before_update(self, optimizer: Any) -> None: ...
    def after_update(self, weights: Container[int], skipped: bool) -> None: ...
    def position(self) -> dict[str, Any]: ...
    def check_position(self, saved: Any) -> None: ...
    def resume(self, saved: dict[str, Any] | None) -> None: ...


class ScheduleEntry(NamedTuple):
    runner: ScheduleHooks
    number: int
    target: Pattern  # one object for all the weights that are pruned together
    sparsity: float  # that the target gives this weight; a forecast, if it ranks jointly
    name: str  # of the weight, for messages


def schedules_of(bindings: Iterable[Binding | None]) -> list[ScheduleHooks]:
    return list(dict.fromkeys(b.schedule_entry.runner for b in bindings if b and b.schedule_entry))
