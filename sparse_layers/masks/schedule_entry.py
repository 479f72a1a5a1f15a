"""The interface through which bindings and optimizers call a running schedule."""

from __future__ import annotations

import zlib
from collections.abc import Container, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from paddle import Tensor

from ..patterns import Pattern

Member = TypeVar("Member")  # `Binding`, whose module imports this one


class Position(NamedTuple):
    """How far a schedule has run, as a checkpoint records it."""

    step: int
    fingerprint: int  # the CRC-32 of the schedule's `repr`
    skipped: int = 0  # the steps that a GradScaler has skipped

    @classmethod
    def of(cls, step: int, description: str) -> Position:
        """Return the position of the schedule with this `repr` after `step` updates."""
        return cls(step, zlib.crc32(description.encode()))


class ScheduleHooks(Protocol[Member]):
    """The methods of `schedules.ScheduleRunner` that bindings and decorated optimizers call."""

    is_claimed: bool

    @property
    def members(self) -> MutableMapping[int, Member]: ...
    @property
    def is_running(self) -> bool: ...
    @property
    def keeps_pruned_values(self) -> bool: ...
    @property
    def needs_dense_gradient(self) -> bool: ...
    def on_gradient(self, binding: Member, gradient: Tensor, is_total: bool) -> Tensor: ...
    def why_stalled(self) -> str | None: ...
    def why_short_of_target(self) -> str | None: ...
    def warn_if_unfinished(self) -> None: ...
    def before_update(self, optimizer: Any) -> None: ...
    def after_update(self, weights: Container[int], skipped: bool) -> None: ...
    def position(self) -> Position: ...
    def follow(self, position: Position) -> None: ...
    def tensors(self) -> dict[str, tuple[str, Tensor]]: ...
    def resume(self, saved: Position | None, tensors: Mapping[str, Any] | None = None) -> None: ...
    def resume_if_own(self, saved: Position, tensors: Mapping[str, Any]) -> bool: ...


@dataclass(frozen=True)
class ScheduleEntry(Generic[Member]):
    """One weight's membership in a running schedule, with that weight's target."""

    runner: ScheduleHooks[Member]
    number: int  # the weight's position in the model's order
    target: Pattern  # one object for all the weights that are pruned together
    sparsity: float  # this weight's final sparsity; an estimate under global allocation
