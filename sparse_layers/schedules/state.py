"""A schedule as it runs on the weights of one `sparsify` call."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from collections.abc import Container
from typing import Any

import numpy as np
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import exceeds, nonzero
from ..masks import Binding, ScheduleEntry
from ..masks.update import Candidate, warn_of_empty_mask
from ..methods import MethodLike, as_method
from ..optimizer import optimizers_of
from ..patterns import Pattern
from .base import Schedule

_VERSION = 1


class ScheduleState:
    """Its bindings own it, and it refers back weakly.

    Attributes:
        step: The real updates so far, up to the schedule's last step.
        gradients: Dense gradients that the schedule has kept for this update, by binding id.
        backward_passes: How many gradients each has had for this update, likewise.
        is_claimed: Whether an optimizer has taken charge of the update or load that is running.
        scaler: The GradScaler, once the schedule has needed to find it.
    """

    def __init__(self, schedule: Schedule, method: MethodLike) -> None:
        self.schedule, self.method, self.step = schedule, method, 0
        self._restored = False
        self._reset()

    def _reset(self) -> None:
        self.members: weakref.WeakValueDictionary[int, Binding] = weakref.WeakValueDictionary()
        self.gradients: dict[int, Tensor] = {}
        self.is_claimed = self._checked_driver = False
        self.backward_passes: Counter[int] = Counter()
        self._updated: set[int] = set()
        self.scaler: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy starts empty, and the bindings that are copied with it join.
        return {name: vars(self)[name] for name in ("schedule", "method", "step", "_restored")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def __str__(self) -> str:
        return f"{self.schedule!r} at update {self.step} of {self.schedule.last_step}"

    # What a binding asks

    @property
    def is_running(self) -> bool:
        return self.step < self.schedule.last_step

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
        self.backward_passes[id(binding)] += 1
        return self.schedule.on_gradient(self, binding, gradient)

    def warn_if_no_optimizer(self) -> None:
        self._checked_driver = True
        if not optimizers_of([member.weight for member in self.bindings()]):
            warnings.warn(
                f"no decorated optimizer drives {self.schedule!r}, so the masks will never "
                "change; pass optimizer= to sparsify, or call decorate(optimizer)",
                stacklevel=2,
            )

    def warn_if_unfinished(self) -> None:
        """For a model that is about to be shipped. Its masks may have been loaded from any step."""
        if self._is_denser_than_target():
            way = "Train on with a decorated optimizer"
            if not self.is_running:
                way = "Its masks are from an earlier update. Load a later checkpoint"
            warnings.warn(
                f"the model has not reached its target sparsity: {self}. {way}, or call sparsify "
                "without a schedule to prune the rest at once",
                stacklevel=4,
            )
        elif not self.step and not any(binding.is_external for binding in self.bindings()):
            warnings.warn(
                f"no update has driven {self.schedule!r}, so the masks are still its first. Train "
                "with a decorated optimizer; for an EMA, copy the model before sparsify",
                stacklevel=4,
            )

    # What an optimizer asks

    def before_update(self, optimizer: Any) -> None:
        self.schedule.before_update(self, optimizer)
        self.backward_passes.clear()

    def after_update(self, weights: Container[int], skipped: bool) -> None:
        """`weights` has the ids of those that one optimizer has just updated."""
        try:
            if self._begins_step(weights) and not skipped:
                self._warn_if_restarted()
                self.step += 1
                self.schedule.after_update(self)
                self._settle()
        finally:
            self.gradients.clear()

    def position(self) -> dict[str, Any]:
        return {"version": _VERSION, "schedule": repr(self.schedule), "step": self.step}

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
            warnings.warn(message, stacklevel=4)

    def resume(self, saved: dict[str, Any] | None) -> None:
        self._restored = True
        if saved is None:
            warnings.warn(
                f"this checkpoint has no position for the schedule, so it goes on as {self}; to "
                "resume one, save the state dict of the decorated optimizer that drove it",
                stacklevel=3,
            )
            return
        self.step = max(0, min(saved["step"], self.schedule.last_step))
        self.gradients.clear()
        self._updated = set()
        for binding in self.bindings():
            now = self.schedule.pattern_at(self.step, self._enrolment(binding).target)
            if now and now.follows_axes:
                binding.pattern = now  # which the report tries first on a loaded mask
        if self.step and self.keeps_pruned_values and self._lacks_pruned_values():
            warnings.warn(
                f"{self} resumes without the values behind its masks, as after sparse_layers.load; "
                "to resume exactly, use a state dict from paddle.save",
                stacklevel=3,
            )
        self._settle()

    # What a schedule asks

    def bindings(self, target: Pattern | None = None) -> list[Binding]:
        """In the model's order, which is the same on every rank."""
        found = [(self._enrolment(b), b) for b in self.members.values()]
        found.sort(key=lambda pair: pair[0].number)
        return [b for own, b in found if target is None or own.target is target]

    def targets(self) -> list[Pattern]:
        """One for each group of weights that are pruned together."""
        found = (self._enrolment(binding).target for binding in self.bindings())
        return list({id(target): target for target in found}.values())

    def candidates(self, bindings: list[Binding]) -> list[Candidate]:
        method = as_method(self.method)

        def candidate(binding: Binding) -> Candidate:
            weight = binding.weight
            return Candidate(binding.layout, lambda: weight, lambda: method(weight, weight))

        return list(map(candidate, bindings))

    def warn_of_empty_mask(self, binding: Binding) -> None:
        schedule_entry = self._enrolment(binding)
        warn_of_empty_mask(schedule_entry.name, schedule_entry.target)

    def _is_denser_than_target(self) -> bool:
        # In NumPy, since this also runs while `jit.save` traces.
        masks = [binding.mask.numpy() for binding in self.bindings()]
        shares = [1 - self._enrolment(binding).sparsity for binding in self.bindings()]
        excess = sum(np.count_nonzero(m) - round(s * m.size) for m, s in zip(masks, shares))
        early = any(self.schedule.pattern_at(self.step, t) != t for t in self.targets())
        # Blocks at an edge are smaller, so a finished mask may keep more than was foreseen.
        return excess > (0 if early else 0.02 * sum(mask.size for mask in masks))

    def _lacks_pruned_values(self) -> bool:
        for binding in self.bindings():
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
            for binding in self.bindings():
                binding.before_forward()

    def _warn_if_restarted(self) -> None:
        if not self._restored and any(binding.is_external for binding in self.bindings()):
            warnings.warn(
                f"masks were loaded, but not the position of {self.schedule!r}, which goes on from "
                f"update {self.step}; load the optimizer's state dict too, after sparsify",
                stacklevel=5,
            )
        self._restored = True

    @staticmethod
    def _enrolment(binding: Binding) -> ScheduleEntry:
        assert binding.schedule_entry is not None
        return binding.schedule_entry
