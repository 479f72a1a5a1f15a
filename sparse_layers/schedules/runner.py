"""Running a schedule: counting updates, saving and resuming its position, and its warnings."""

from __future__ import annotations

from collections.abc import Container, Mapping, MutableMapping
from typing import Any

from paddle import Tensor

from .. import _paddle
from .._utils.tensors import exceeds, nonzero
from .._utils.warnings import warn
from ..masks import Binding, pruned_values
from ..masks.schedule_entry import Position
from ..methods import MethodLike
from ..optimizer.decorating import decorate
from ..optimizer.positions import catch_up_all
from ..optimizer.updates import live_optimizers_of, optimizers_of
from .base import Schedule
from .state import ScheduleState, entry_of


class ScheduleRunner:
    """Runs a `Schedule` on the weights of one `sparsify` call: counts steps, saves and resumes.

    Attributes:
        is_claimed: Whether an optimizer is already handling this schedule in an update or a load.
    """

    def __init__(self, schedule: Schedule, method: MethodLike) -> None:
        self.schedule, self.state = schedule, ScheduleState(method)
        self.is_claimed = self._checked_driver = self._restored = False
        self._is_distributed = self._lacks_masks = False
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
        if not self._checked_driver and self.is_running:
            self.find_optimizer()
        if not self.state.backward_passes and self.is_running:
            catch_up_all()  # what a schedule does with a gradient depends on the step
        if not self.is_running:
            return gradient
        self.state.backward_passes[id(binding)] += 1
        if self.needs_dense_gradient and _paddle.local_values(gradient) is not gradient:
            self._is_distributed = True  # an error in a gradient hook would lose its type
            return gradient
        return self.schedule.on_gradient(self.state, binding, gradient, is_total)

    def why_stalled(self) -> str | None:
        """Return why the schedule will never advance, or None if nothing shows that."""
        bindings = self.state.bindings()
        was_loaded = any(binding.origin.is_external for binding in bindings)
        if self.state.step or (was_loaded and self.state.is_at_target()):
            return None
        if not optimizers_of([binding.weight for binding in bindings]):
            return "no decorated optimizer drives its schedule; call decorate(optimizer)"
        if max(self.state.backward_passes.values(), default=0) > 1 and not any(
            map(_has_gradient, bindings)
        ):
            return "its gradients were cleared without an update by the decorated optimizer"
        return None

    def find_optimizer(self) -> None:
        """Decorate the optimizers of the weights if none is, or warn that none exists."""
        self._checked_driver = True
        weights = [binding.weight for binding in self.state.bindings()]
        if not optimizers_of(weights) and not list(map(decorate, live_optimizers_of(weights))):
            warn(
                f"no optimizer drives {self.schedule!r}, so the masks will not change; pass "
                "optimizer= to sparsify, or call decorate(optimizer)"
            )

    def why_short_of_target(self) -> str | None:
        """Return a message with the remedy if the masks are denser than the target, or else None.

        The masks themselves are checked, because they may have been loaded from any step.
        """
        if self.state.is_at_target():
            return None
        fix = "Train on with a decorated optimizer"
        if not self.is_running:
            fix = "Its masks are from an earlier update. Load a later checkpoint"
        return (
            f"the model has not reached its target sparsity: {self}. {fix}, or call sparsify "
            'without a schedule: with the target to prune the rest at once, or with "existing" to '
            "keep the model as it is"
        )

    def warn_if_unfinished(self) -> None:
        """Warn if the masks are denser than the target, or no update has driven the schedule."""
        if message := self.why_short_of_target():
            warn(message)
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
        self._check_masks_loaded()
        for binding in self.state.bindings() if self.keeps_pruned_values else ():
            pruned_values.put_back(binding)
        self.schedule.before_update(self.state, optimizer)
        self.state.backward_passes.clear()

    def after_update(self, weights: Container[int], skipped: bool) -> None:
        """Advance the schedule by one step, if this optimizer update starts a new training step.

        `weights` holds the ids of the weights that one optimizer has just updated. A `skipped`
        update counts only towards the end, so that a schedule as long as the run ends with it.
        """
        state = self.state
        try:
            if not self._begins_step(weights):
                return
            self._warn_if_position_not_loaded()
            state.step, state.skipped = state.step + (not skipped), state.skipped + skipped
            if is_last := state.step + state.skipped >= self.schedule.last_step:
                state.step = self.schedule.last_step
            if is_last or not skipped:
                self.schedule.after_update(state)
                self._zero_pruned_if_finished()
        finally:
            self.state.gradients.clear()

    def position(self) -> Position:
        """Return the step count and the schedule's fingerprint, to be saved in a checkpoint."""
        return Position.of(self.state.step, repr(self.schedule))._replace(
            skipped=self.state.skipped
        )

    def tensors(self) -> dict[str, tuple[str, Tensor]]:
        """Return what the weights' zeros cannot tell, by field, each with the name of its weight.

        That is the values behind the masks, or else masks that keep regrown weights, still zero.
        """
        found = {}
        for binding in self.state.bindings() if self.needs_dense_gradient else ():
            if self.keeps_pruned_values:
                tensor = pruned_values.set_aside(binding)
            else:
                tensor = nonzero(binding.mask).clone()
            found[self._field_of(binding)] = binding.weight.name, tensor
        return found

    def follow(self, position: Position) -> None:
        """Take the step of the schedule that this one is a copy of. No optimizer drives a copy."""
        self.state.step = position.step

    def resume(self, saved: Position | None, tensors: Mapping[str, Any] | None = None) -> None:
        """Continue from a saved position and `tensors`. With no position, warn and go on."""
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
        self.state.skipped = saved.skipped
        self.state.gradients.clear()
        self._updated = set()
        for binding in self.state.bindings():
            pattern = self.schedule.pattern_at(self.state.step, entry_of(binding).target)
            if pattern and pattern.follows_axes and not pattern.ranks_jointly:
                binding.pattern = pattern  # the report tries this pattern first on a loaded mask
            if self.needs_dense_gradient and tensors is not None:
                self._restore(binding, tensors.get(self._field_of(binding)))
        self._zero_pruned_if_finished()

    def resume_if_own(self, saved: Position, tensors: Mapping[str, Any]) -> bool:
        """Resume a position that was loaded before `sparsify`, unless it is from an earlier run."""
        is_fresh = not (self._restored or self.state.step)
        if not is_fresh or saved.fingerprint != self.position().fingerprint:
            return False
        if saved.step >= self.schedule.last_step and not self.state.is_at_target():
            return False
        self.resume(saved, tensors)
        return True

    def _restore(self, binding: Binding, saved: Any) -> None:
        """Give a weight what `tensors` held for it. A checkpoint of an earlier release has None."""
        if saved is None:
            self._lacks_masks = not self.keeps_pruned_values
        elif self.keeps_pruned_values:
            pruned_values.load(binding, saved)
        else:
            with _paddle.computing_on(binding.weight):
                mask = nonzero(_paddle.copy_beside(saved, binding.weight))
                # If it does not fit, the weights have yet to be loaded, and bring their masks.
                if not exceeds(nonzero(binding.weight), mask):
                    binding.mask.set_value(mask)

    def _check_masks_loaded(self) -> None:
        """Raise RuntimeError if masks were made from zeros, which regrown weights may be too."""
        limited = self.state.limits() if self._lacks_masks else ()
        if not all(binding.origin.is_external for binding in limited):
            raise RuntimeError(
                f"{self.schedule!r} cannot resume this checkpoint from its zeros alone; load "
                "both of its state dicts after sparsify"
            )
        self._lacks_masks = False

    def _field_of(self, binding: Binding) -> str:
        kind = "pruned" if self.schedule.keeps_pruned_values else "mask"
        return f"{kind}{entry_of(binding).number}"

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
                f"update {self.state.step}; to resume a run, load its optimizer's state dict too"
            )
        self._restored = True


def _has_gradient(binding: Binding) -> bool:
    """Whether the weight holds a gradient that has not been cleared."""
    gradients = filter(_paddle.has_values, _paddle.gradients(binding.weight))
    return any(bool(nonzero(gradient).any()) for gradient in gradients)
