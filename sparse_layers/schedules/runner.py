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
from ..masks.schedule_entry import Position
from ..methods import MethodLike
from ..optimizer import optimizers_of
from ..optimizer.positions import resume_all_loaded_in_place
from .base import Schedule
from .state import ScheduleState, entry_of


class ScheduleRunner:
    """Runs a `Schedule` on the weights of one `sparsify` call: counts steps, saves and resumes.

    Attributes:
        is_claimed: Whether an optimizer is already handling this schedule in an update or a load.
    """

    def __init__(self, schedule: Schedule, method: MethodLike) -> None:
        self.schedule, self.state = schedule, ScheduleState(method)
        self.is_claimed = self._checked_driver = self._restored = self._is_distributed = False
        self._updated: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        # These fields describe the original's optimizers, which a copy does not have.
        return vars(self) | {"is_claimed": False, "_checked_driver": False, "_updated": set()}

    def __str__(self) -> str:
        return f"{self.schedule!r} at update {self.state.step} of {self.schedule.last_step}"

    # Called by bindings

    @property
    def members(self) -> MutableMapping[int, Binding]:
        """The bindings in this schedule, by id."""
        return self.state.members

    @property
    def is_running(self) -> bool:
        """Whether the schedule has not yet reached its last step."""
        return self.state.step < self.schedule.last_step

    @property
    def keeps_pruned_values(self) -> bool:
        return self.schedule.keeps_pruned_values and self.is_running

    @property
    def needs_dense_gradient(self) -> bool:
        return self.schedule.needs_dense_gradient and self.is_running

    def on_gradient(self, binding: Binding, gradient: Tensor, is_total: bool) -> Tensor:
        """Count a backward pass for `binding`, and pass the gradient through the schedule."""
        if not self.state.backward_passes and self.is_running:
            resume_all_loaded_in_place()  # what a schedule does with a gradient depends on the step
        if not self.is_running:
            return gradient
        if not self._checked_driver:
            self.warn_if_no_optimizer()
        self.state.backward_passes[id(binding)] += 1
        if self.needs_dense_gradient and _paddle.local_values(gradient) is not gradient:
            self._is_distributed = True  # an error in a gradient hook would lose its type
            return gradient
        return self.schedule.on_gradient(self.state, binding, gradient, is_total)

    def why_stalled(self) -> str | None:
        """Return why the schedule will never advance, or None if nothing shows that."""
        bindings = self.state.bindings()
        was_loaded = any(binding.origin.is_external for binding in bindings)
        if self.state.step or (was_loaded and not self._is_denser_than_target()):
            return None
        if not optimizers_of([binding.weight for binding in bindings]):
            return "no decorated optimizer drives its schedule; call decorate(optimizer)"
        if max(self.state.backward_passes.values(), default=0) > 1 and not any(
            map(_has_gradient, bindings)
        ):
            return "its gradients were cleared without an update by the decorated optimizer"
        return None

    def warn_if_no_optimizer(self) -> None:
        """Warn if no decorated optimizer updates the schedule's weights."""
        self._checked_driver = True
        if not optimizers_of([member.weight for member in self.state.bindings()]):
            warn(
                f"no decorated optimizer drives {self.schedule!r}, so the masks will never "
                "change; pass optimizer= to sparsify, or call decorate(optimizer)"
            )

    def warn_if_unfinished(self) -> None:
        """Warn if the masks are denser than the target, or no update has driven the schedule.

        This is for a model that is about to be finalized or exported. The masks themselves are
        checked, because they may have been loaded from any step.
        """
        if self._is_denser_than_target():
            fix = "Train on with a decorated optimizer"
            if not self.is_running:
                fix = "Its masks are from an earlier update. Load a later checkpoint"
            warn(
                f"the model has not reached its target sparsity: {self}. {fix}, or call sparsify "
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
        """Let the schedule adjust the gradients, then reset the counts of backward passes."""
        if self._is_distributed:
            raise RuntimeError(
                f"sparse weights cannot train under {self.schedule!r} as distributed tensors, "
                "whose gradients are partial sums; use Gradual, fixed masks or DataParallel"
            )
        self.schedule.before_update(self.state, optimizer)
        self.state.backward_passes.clear()

    def after_update(self, weights: Container[int], skipped: bool) -> None:
        """Advance the schedule by one step, if this optimizer update starts a new training step.

        `weights` holds the ids of the weights that one optimizer has just updated. A `skipped`
        update does not count.
        """
        try:
            if self._begins_step(weights) and not skipped:
                self._warn_if_position_not_loaded()
                self.state.step += 1
                self.schedule.after_update(self.state)
                self._zero_pruned_if_finished()
        finally:
            self.state.gradients.clear()

    def position(self) -> Position:
        """Return the step count and the schedule's fingerprint, to be saved in a checkpoint."""
        return Position.of(self.state.step, repr(self.schedule))

    def follow(self, position: Position) -> None:
        """Take the step of the schedule that this one is a copy of. No optimizer drives a copy."""
        self.state.step = position.step

    def resume(self, saved: Position | None) -> None:
        """Continue from a saved position. If `saved` is None, warn and keep the current step."""
        self._restored = True
        if saved is None:
            warn(
                f"this checkpoint has no position for the schedule, so it goes on as {self}; to "
                "resume one, save the state dict of the decorated optimizer that drove it"
            )
            return
        if saved.fingerprint != self.position().fingerprint:
            warn(f"the checkpoint is from another schedule, and {self.schedule!r} resumes it")
        self.state.step = max(0, min(saved.step, self.schedule.last_step))
        self.state.gradients.clear()
        self._updated = set()
        for binding in self.state.bindings():
            pattern = self.schedule.pattern_at(self.state.step, entry_of(binding).target)
            if pattern and pattern.follows_axes:
                binding.pattern = pattern  # the report tries this pattern first on a loaded mask
        if self.state.step and self.keeps_pruned_values and self._lacks_pruned_values():
            warn(
                f"{self} resumes without the values behind its masks, as after sparse_layers.load; "
                "to resume exactly, use a state dict from paddle.save"
            )
        self._zero_pruned_if_finished()

    def _is_denser_than_target(self) -> bool:
        """Whether the masks together keep more weights than the target sparsity allows."""
        # In NumPy, since this also runs while `jit.save` traces.
        masks = [binding.mask.numpy() for binding in self.state.bindings()]
        densities = [1 - entry_of(binding).sparsity for binding in self.state.bindings()]
        excess = sum(np.count_nonzero(m) - round(s * m.size) for m, s in zip(masks, densities))
        before_target = any(
            self.schedule.pattern_at(self.state.step, t) != t for t in self.state.targets()
        )
        # Blocks at an edge are smaller, so a finished mask may keep more than was estimated.
        return excess > (0 if before_target else 0.02 * sum(mask.size for mask in masks))

    def _lacks_pruned_values(self) -> bool:
        """Whether every weight in the schedule is zero at all of its pruned positions."""
        for binding in self.state.bindings():
            with _paddle.computing_on(binding.weight):
                if exceeds(nonzero(binding.weight), nonzero(binding.mask)):
                    return False
        return True

    def _begins_step(self, weights: Container[int]) -> bool:
        """Record which weights were updated, and return whether that starts a new training step.

        Several optimizers may each update some of the weights. Their updates count as one step.
        """
        own = {id(binding) for binding in self.members.values() if id(binding.weight) in weights}
        is_new = not self._updated or not own.isdisjoint(self._updated)
        self._updated = own if is_new else own | self._updated
        return is_new

    def _zero_pruned_if_finished(self) -> None:
        """Zero the pruned values of every weight if the schedule has finished."""
        if not self.is_running:
            for binding in self.state.bindings():
                binding.zero_weight()

    def _warn_if_position_not_loaded(self) -> None:
        """Warn, on the first update only, if masks were loaded without the schedule's position."""
        if not self._restored and any(
            binding.origin.is_external for binding in self.state.bindings()
        ):
            warn(
                f"masks were loaded, but not the position of {self.schedule!r}, which goes on from "
                f"update {self.state.step}; load the optimizer's state dict too, after sparsify"
            )
        self._restored = True


def _has_gradient(binding: Binding) -> bool:
    """Whether the weight holds a gradient that has not been cleared."""
    gradients = filter(_paddle.has_values, _paddle.gradients(binding.weight))
    return any(bool(nonzero(gradient).any()) for gradient in gradients)
