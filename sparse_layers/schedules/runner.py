"""Running a schedule: counting updates, saving and resuming its position, and its warnings."""

from __future__ import annotations

from collections.abc import Container, MutableMapping
from typing import Any

import numpy as np
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import exceeds, nonzero
from .._utils.warnings import warn
from ..masks import Binding
from ..methods import MethodLike
from ..optimizer import optimizers_of
from .base import Schedule
from .state import ScheduleState, entry_of

_VERSION = 1


class ScheduleRunner:
    """Runs a `Schedule` on the weights of one `sparsify` call: counts steps, saves and resumes.

    Attributes:
        is_claimed: Whether an optimizer has taken charge of the update or load that is running.
    """

    def __init__(self, schedule: Schedule, method: MethodLike) -> None:
        self.schedule, self.state = schedule, ScheduleState(method)
        self.is_claimed = self._checked_driver = self._restored = False
        self._updated: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        # These fields describe the original's optimizers, which a copy does not have.
        return vars(self) | {"is_claimed": False, "_checked_driver": False, "_updated": set()}

    def __str__(self) -> str:
        return f"{self.schedule!r} at update {self.state.step} of {self.schedule.last_step}"

    # Called by bindings

    @property
    def members(self) -> MutableMapping[int, Binding]:
        return self.state.members

    @property
    def is_running(self) -> bool:
        return self.state.step < self.schedule.last_step

    @property
    def keeps_pruned_values(self) -> bool:
        return self.schedule.keeps_pruned_values and self.is_running

    @property
    def needs_dense_gradient(self) -> bool:
        return self.schedule.needs_dense_gradient and self.is_running

    def on_gradient(self, binding: Binding, gradient: Tensor) -> Tensor:
        if not self.is_running:
            return gradient
        if not self._checked_driver:
            self.warn_if_no_optimizer()
        self.state.backward_passes[id(binding)] += 1
        return self.schedule.on_gradient(self.state, binding, gradient)

    def warn_if_no_optimizer(self) -> None:
        self._checked_driver = True
        if not optimizers_of([member.weight for member in self.state.bindings()]):
            warn(
                f"no decorated optimizer drives {self.schedule!r}, so the masks will never "
                "change; pass optimizer= to sparsify, or call decorate(optimizer)"
            )

    def warn_if_unfinished(self) -> None:
        """For a model that is about to be shipped. Its masks may have been loaded from any step."""
        if self._is_denser_than_target():
            way = "Train on with a decorated optimizer"
            if not self.is_running:
                way = "Its masks are from an earlier update. Load a later checkpoint"
            warn(
                f"the model has not reached its target sparsity: {self}. {way}, or call sparsify "
                "without a schedule to prune the rest at once"
            )
        elif not self.state.step and not any(
            binding.origin.is_external for binding in self.state.bindings()
        ):
            warn(
                f"no update has driven {self.schedule!r}, so the masks are still its first. Train "
                "with a decorated optimizer; for an EMA, copy the model before sparsify"
            )

    # Called by decorated optimizers

    def before_update(self, optimizer: Any) -> None:
        self.schedule.before_update(self.state, optimizer)
        self.state.backward_passes.clear()

    def after_update(self, weights: Container[int], skipped: bool) -> None:
        """`weights` has the ids of those that one optimizer has just updated."""
        try:
            if self._begins_step(weights) and not skipped:
                self._warn_if_restarted()
                self.state.step += 1
                self.schedule.after_update(self.state)
                self._settle()
        finally:
            self.state.gradients.clear()

    def position(self) -> dict[str, Any]:
        return {"version": _VERSION, "schedule": repr(self.schedule), "step": self.state.step}

    def check_position(self, saved: Any) -> None:
        if not isinstance(saved, dict) or not all(
            isinstance(saved.get(k), int) for k in ("version", "step")
        ):
            raise ValueError(f"the optimizer's state holds a damaged schedule position: {saved!r}")
        if saved["version"] > _VERSION:
            raise ValueError(
                f"the schedule's position has version {saved['version']}; upgrade sparse_layers"
            )
        if saved.get("schedule") != repr(self.schedule):
            message = (
                f"the checkpoint is from {saved.get('schedule')}, and {self.schedule!r} resumes it"
            )
            warn(message)

    def resume(self, saved: dict[str, Any] | None) -> None:
        self._restored = True
        if saved is None:
            warn(
                f"this checkpoint has no position for the schedule, so it goes on as {self}; to "
                "resume one, save the state dict of the decorated optimizer that drove it"
            )
            return
        self.state.step = max(0, min(saved["step"], self.schedule.last_step))
        self.state.gradients.clear()
        self._updated = set()
        for binding in self.state.bindings():
            now = self.schedule.pattern_at(self.state.step, entry_of(binding).target)
            if now and now.follows_axes:
                binding.pattern = now  # which the report tries first on a loaded mask
        if self.state.step and self.keeps_pruned_values and self._lacks_pruned_values():
            warn(
                f"{self} resumes without the values behind its masks, as after sparse_layers.load; "
                "to resume exactly, use a state dict from paddle.save"
            )
        self._settle()

    def _is_denser_than_target(self) -> bool:
        # In NumPy, since this also runs while `jit.save` traces.
        masks = [binding.mask.numpy() for binding in self.state.bindings()]
        shares = [1 - entry_of(binding).sparsity for binding in self.state.bindings()]
        excess = sum(np.count_nonzero(m) - round(s * m.size) for m, s in zip(masks, shares))
        early = any(self.schedule.pattern_at(self.state.step, t) != t for t in self.state.targets())
        # Blocks at an edge are smaller, so a finished mask may keep more than was foreseen.
        return excess > (0 if early else 0.02 * sum(mask.size for mask in masks))

    def _lacks_pruned_values(self) -> bool:
        for binding in self.state.bindings():
            with _paddle.computing_on(binding.weight):
                if exceeds(nonzero(binding.weight), nonzero(binding.mask)):
                    return False
        return True

    def _begins_step(self, weights: Container[int]) -> bool:
        """Several optimizers may share the weights out, and then make one step together."""
        own = {id(binding) for binding in self.members.values() if id(binding.weight) in weights}
        is_new = not self._updated or not own.isdisjoint(self._updated)
        self._updated = own if is_new else own | self._updated
        return is_new

    def _settle(self) -> None:
        if not self.is_running:
            for binding in self.state.bindings():
                binding.before_forward()

    def _warn_if_restarted(self) -> None:
        if not self._restored and any(
            binding.origin.is_external for binding in self.state.bindings()
        ):
            warn(
                f"masks were loaded, but not the position of {self.schedule!r}, which goes on from "
                f"update {self.state.step}; load the optimizer's state dict too, after sparsify"
            )
        self._restored = True
