"""`Binding`, which keeps a mask applied to a Parameter during training and copying."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import exceeds, magnitude, nonzero
from .._utils.warnings import warn
from ..patterns import Pattern
from ..patterns.detection import pattern_of
from . import averaging, straight_through
from .distributed import refuse_slices
from .global_group import GlobalGroup
from .pending_load import PendingLoad
from .schedule_entry import ScheduleEntry, ScheduleHooks
from .update import MaskUpdate
from .zeroing import CachedZeroing, zero_pruned

LOST_WRITE = (
    "values that were written to a sparse weight do not fit its pattern, so they are pruned and "
    "the model will not compute what was written. To keep all of them, as a LoRA merge needs, call "
    "finalize(model) before the write; or multiply them by the mask yourself"
)


class Binding:
    """Keeps one mask applied to one Parameter.

    The Parameter owns its binding, and the binding has only a weak reference to the Parameter. The
    garbage collector cannot see into a gradient hook, so a cycle through one would never be freed.

    Attributes:
        mask: The buffer, in the weight's shape. Bool, unless `layer.to(dtype=...)` has cast it.
        pattern: The pattern that the library last applied.
        origin: Where the current mask came from.
        holders: The parameter tables that hold the weight, by id; several if layers share it.
        schedule_entry: The weight's entry in a schedule, if it has one.
        group: The global group in which the weight was ranked, under global allocation.
        pending_load: Set by `weight.set_value`, and dropped when the weight is next used.
        values_aside: The values at pruned positions, while `pruned_values` has set them aside.
        was_written: Whether the weight may differ from its master copies through a user's write.
        is_constrained: Whether a layer's own method has set the weight under such a schedule.
        is_in_use: Whether the weight has taken part in a forward or backward pass with its mask.
        has_stale_mask: Whether this is an EMA copy whose mask has not followed the original's.
    """

    def __init__(self, weight: Tensor, update: MaskUpdate) -> None:
        self.layout = update.layout
        self.mask = _paddle.as_buffer(update.mask, f"{weight.name}_mask")
        self.pattern, self.origin = update.pattern, update.origin
        self.schedule_entry: ScheduleEntry[Binding] | None = None
        self.group: GlobalGroup[Binding] | None = None
        self.pending_load: PendingLoad | None = None
        self.values_aside: Tensor | None = None
        self.was_written = self.is_constrained = False
        self.is_in_use = self.has_stale_mask = self._traced = self._refreshed = False
        self._copy_watch: averaging.CopyWatch | None = None
        self._stamp: object  # of the weight, when it was last known to hold its zeros
        self._link_to_weight(weight)

    @property
    def weight(self) -> Tensor:
        return self._weight()

    @property
    def keeps_pruned_values(self) -> bool:
        """Whether a schedule needs the stored weight to keep its values at pruned positions."""
        return self.schedule_entry is not None and self.schedule_entry.runner.keeps_pruned_values

    def join_schedule(self, schedule_entry: ScheduleEntry[Binding] | None) -> None:
        """Leave the current schedule, if any, and join the schedule of `schedule_entry`, if any."""
        if schedule_entry is not self.schedule_entry:
            self.values_aside = None
        if self.schedule_entry:
            self.schedule_entry.runner.members.pop(id(self), None)
        self.schedule_entry = schedule_entry
        if schedule_entry:
            schedule_entry.runner.members[id(self)] = self

    def before_forward(self) -> None:
        """Warn of any write that masking is about to undo, then zero the pruned values."""
        weight = self.weight
        refuse_slices(weight)
        if (stamp := _stamp_of(weight)) != self._stamp:
            self._stamp, self.was_written = stamp, True
            self.warn_if_written_behind_mask()
        self.warn_if_stale_average()
        self.is_in_use = True
        self.zero_weight()

    def note_write(self) -> None:
        """Have the next forward pass look for values that were written behind the mask."""
        self._stamp, self.was_written = None, True

    def note_loaded_mask(self) -> None:
        """Stop comparing this copy's mask with the original's, since the user looks after it."""
        self._copy_watch = None

    def warn_if_written_behind_mask(self) -> None:
        """Warn if the weight holds non-zeros at pruned positions, which masking will discard."""
        if self.keeps_pruned_values:
            return
        with _paddle.computing_on(self.mask):
            weight, kept = self.weight, nonzero(self.mask)
            if exceeds(nonzero(weight), kept) and (self.is_in_use or not _is_fresh(weight, kept)):
                warn(LOST_WRITE)

    def warn_if_stale_average(self, mask_may_follow: bool = False) -> None:
        """Warn, once, if this weight is an EMA copy whose mask has not followed the original's."""
        if self._copy_watch and self._copy_watch.finds_stale_mask(self, mask_may_follow):
            self._copy_watch, self.has_stale_mask = None, True
            warn(
                "this copy of a model was made while a schedule ran, and its weights have changed "
                f"since, but its masks have not followed the original's. {averaging.REMEDY}"
            )

    def zero_weight(self) -> None:
        """Zero the weight's pruned values, unless a schedule keeps them."""
        self.pending_load = None
        self._zeroing.refresh()
        # A traced program trains without this call, so its updates must check the cache again.
        self._refreshed = not self._traced
        if not self.keeps_pruned_values:
            self.values_aside = None
            self._zeroing.zero_weight(self.weight)

    def after_update(self, masters: Iterable[Tensor]) -> None:
        """Zero the pruned values of the weight and its master copies after an optimizer update.

        Nothing is zeroed while a schedule keeps the pruned values.
        """
        refuse_slices(self.weight)
        self.pending_load = self._copy_watch = None
        self._stamp = _stamp_of(self.weight)
        if self.keeps_pruned_values:
            return
        self._refresh_cache_once()
        self._refreshed = False
        self._zeroing.zero_weight(self.weight)
        for master in masters:
            # Sharding may keep a flat slice under the weight's name, at an offset of its own.
            if tuple(master.shape) == self.layout.shape:
                refuse_slices(master)
                self._zeroing.zero_tensor(master)

    def masked_in_graph(self) -> Any:
        """Return `weight * mask` as a value of the program that is being traced.

        The gradient passes straight through the mask if a schedule needs dense gradients. When the
        program is traced for saving, an unfinished schedule gives a warning instead.
        """
        self.is_in_use, self._traced, self._refreshed = True, True, False
        weight = _paddle.graph_value(self.weight)
        mask = _paddle.graph_value(self.mask)
        # A mask that was cast may hold fractions, which must not scale the weight.
        mask = (mask if self.mask.dtype == paddle.bool else mask.astype("bool")).astype(
            weight.dtype
        )
        runner = self.schedule_entry and self.schedule_entry.runner
        if runner and _paddle.is_saving():
            if _paddle.is_new_to_trace(runner):
                runner.warn_if_unfinished()
        elif runner and runner.needs_dense_gradient:
            return straight_through.traced(weight, mask)
        return weight * mask

    @_paddle.hidden_from_sot
    def masked_eagerly(self) -> Tensor:
        """Return a masked copy of the weight, whose gradient passes straight through the mask.

        An eager forward pass uses this copy while a schedule keeps the stored weight dense.
        """
        self._refresh_cache_once()
        weight = self.weight
        return straight_through.StraightThrough.apply(
            weight, lambda: self._zeroing.masked_copy(weight)
        )

    def masked_values(self) -> Tensor:
        """Return a new tensor with the weight's values at kept positions, and zeros elsewhere."""
        self._zeroing.refresh()
        return self._zeroing.masked_copy(self.weight)

    def pruned_values(self) -> Tensor:
        """Return a new tensor with the stored values at pruned positions, and zeros elsewhere."""
        self._refresh_cache_once()
        return self._zeroing.masked_copy(self.weight, inverted=True)

    def remask(self, update: MaskUpdate) -> None:
        """Replace the mask during training, and discard any pending load."""
        self.pending_load = None
        self.adopt(update)
        self._refreshed = False

    def follow(self, original: Binding) -> None:
        """Take the mask and the schedule's step of the binding that this one is a copy of."""
        self._copy_watch = None
        if self.schedule_entry and original.schedule_entry:
            self.schedule_entry.runner.follow(original.schedule_entry.runner.position())
        else:
            self.join_schedule(None)
        if self.origin is not original.origin:
            self.remask(MaskUpdate(self.layout, original.pattern, nonzero(original.mask), None))
            self.origin = original.origin
        self.zero_weight()

    def apply(self, update: MaskUpdate, group: GlobalGroup[Binding] | None) -> None:
        """Prune the weight with a new mask, and move the binding to the global group `group`.

        If `update` has new values for the weight, they are written first.
        """
        self.layout = update.layout
        self._join_group(group)
        if update.values is not None:
            self.pending_load = None
            paddle.assign(update.values, _paddle.alias(self.weight))
        self.adopt(update)
        self.pending_load = None

    def adopt(self, update: MaskUpdate) -> None:
        """Replace the mask in place, and zero the pruned values of the weight and its gradients.

        Values that a pending load has zeroed are restored first. Nothing is zeroed while a schedule
        keeps the pruned values.
        """
        weight = self.weight
        self.pattern, self.origin = update.pattern, update.origin
        self.has_stale_mask = False
        with _paddle.computing_on(weight):
            if (values := self.unpruned_values()) is not weight:
                paddle.assign(values, _paddle.alias(weight))
            # In place and in the same dtype, because traced programs refer to this tensor.
            if update.mask.data_ptr() != self.mask.data_ptr():
                paddle.assign(update.mask.astype(self.mask.dtype), self.mask)
            self._zeroing.forget()
            if update.fill:
                update.fill(weight)
            if self.keeps_pruned_values:
                return
            if not update.fill:
                zero_pruned(weight, self.mask)
            for gradient in _paddle.gradients(weight):
                zero_pruned(gradient, self.mask)

    def current_pattern(self) -> Pattern | None:
        """Return the pattern of the current mask.

        For an external mask the pattern is detected from the mask, and is None if none fits.
        """
        if not self.origin.is_external:
            return self.group.share_of(self) if self.group else self.pattern
        with _paddle.computing_on(self.mask):
            return pattern_of(self.layout.to_matrices(nonzero(self.mask)), self.pattern)

    def unpruned_values(self) -> Tensor:
        """Return the weight, with any values that a pending load has zeroed restored in a copy."""
        weight = self.weight
        return self.pending_load.restored(weight, self.mask) if self.pending_load else weight

    def release(self) -> None:
        """Zero the pruned values a last time, and drop the gradient hook, group and schedule."""
        weight = self.weight
        zero_pruned(weight, self.mask)
        self._join_group(None)
        self.join_schedule(None)
        _paddle.remove_gradient_hook(weight, self._gradient_hook)

    def __getstate__(self) -> dict[str, Any]:
        links = ("_weight", "_zeroing", "_gradient_hook", "holders")
        state = {k: v for k, v in vars(self).items() if k not in links}
        entry = self.schedule_entry
        is_watched = entry and entry.number == 0 and entry.runner.is_running
        watch = averaging.CopyWatch(self) if is_watched else None
        return state | {"weight": self.weight, "is_in_use": False, "_copy_watch": watch}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copied Parameter has lost its attributes and its gradient hooks.
        weight, group = state.pop("weight"), state.pop("group")
        vars(self).update(state, group=None)
        self._link_to_weight(weight)
        self._join_group(group)
        self.join_schedule(self.schedule_entry)

    def _link_to_weight(self, weight: Tensor) -> None:
        """Set up the state that a copy does not carry: weak references, cache and gradient hook."""
        self._weight = weakref.ref(weight)
        self._stamp = _stamp_of(weight)
        self.holders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._zeroing = CachedZeroing(self.mask)
        self._gradient_hook = _paddle.add_gradient_hook(weight, self._mask_gradient)

    def _join_group(self, group: GlobalGroup[Binding] | None) -> None:
        """Leave the current global group, if any, and join `group` unless it is None."""
        if group is self.group:
            return
        if self.group is not None:
            del self.group.members[id(self)]
        self.group = group
        if group is not None:
            group.members[id(self)] = self

    @_paddle.hidden_from_sot
    def _mask_gradient(self, gradient: Tensor | None) -> Tensor | None:
        """Mask a gradient on its way to the weight. This is the weight's gradient hook."""
        if self.weight is None:  # the model was deleted after its forward pass
            return gradient
        self.pending_load, self.is_in_use = None, True
        if gradient is not None and _paddle.has_values(gradient):
            masked = self._masked_gradient(gradient.contiguous(), is_total=False)
            if masked is gradient or not hasattr(self.weight, "main_grad"):
                return masked
            # Fleet's later hook frees the tensor that it is given, and Paddle would then
            # accumulate the first tensor, unless the two are one.
            _paddle.replace_memory(gradient, masked)
            return gradient
        # A fused kernel, or an earlier hook of fleet's, has added the gradient to its total itself.
        for total in filter(_paddle.has_values, _paddle.gradients(self.weight)):
            if (masked := self._masked_gradient(total, is_total=True)) is not total:
                paddle.assign(masked, _paddle.alias(total))
        return gradient

    def _masked_gradient(self, gradient: Tensor, is_total: bool) -> Tensor:
        """Pass a gradient to the schedule, if any, then zero the gradient's pruned positions.

        Nothing is zeroed while a schedule keeps the pruned values.
        """
        if self.schedule_entry:
            gradient = self.schedule_entry.runner.on_gradient(self, gradient, is_total)
        if not self.keeps_pruned_values:
            self._refresh_cache_once()
            self._zeroing.zero_tensor(gradient)
        return gradient

    def _refresh_cache_once(self) -> None:
        """Drop the zeroing cache if the mask changed, unless this step's forward pass checked."""
        if not self._refreshed:
            self._zeroing.refresh()


def _stamp_of(weight: Tensor) -> object:
    """Return a value that changes with operators such as `add_`, and when `weight.data` is set.

    It does not change with `paddle.assign` or an optimizer's update.
    """
    return weight.inplace_version, weight.data_ptr()


def _is_fresh(weight: Tensor, kept: Tensor) -> bool:
    """Whether the pruned values are about as large as the kept ones, as after an initializer."""
    sizes = magnitude(weight)
    flags = kept.astype(sizes.dtype)
    return bool((sizes * (1 - flags)).mean() > 0.5 * sizes.mean() * (1 - flags.mean()))


def schedules_of(bindings: Iterable[Binding | None]) -> list[ScheduleHooks[Binding]]:
    """Return the runners of the schedules that these bindings are in, without duplicates."""
    return list(dict.fromkeys(b.schedule_entry.runner for b in bindings if b and b.schedule_entry))
