"""The tie between a Parameter and its mask: through forward, gradients, updates and copying."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import nonzero
from ..patterns import Pattern
from ..patterns.detection import pattern_of
from . import straight_through
from .distributed import refuse_stage_3
from .global_group import GlobalGroup
from .pending_load import PendingLoad
from .schedule_entry import ScheduleEntry, ScheduleHooks
from .update import MaskUpdate
from .zeroing import CachedZeroing, zero_pruned


class Binding:
    """Keeps one mask on one Parameter.

    The Parameter owns its binding, and the binding refers back weakly: the collector cannot see
    into a gradient hook, so a cycle through one would never be freed.

    Attributes:
        mask: The buffer, in the weight's shape. Bool, unless `layer.to(dtype=...)` has cast it.
        pattern: The pattern that the library last applied.
        origin: Where the present mask came from.
        holders: The layers' parameter tables that show this mask, by id; several if it is shared.
        schedule_entry: The weight's entry in a schedule, if it has one.
        group: The weights that this one was ranked against under global allocation, if any.
        pending_load: Set by `weight.set_value`, and dropped when the weight is next used.
    """

    def __init__(self, weight: Tensor, update: MaskUpdate) -> None:
        self.layout = update.layout
        self.mask = _paddle.as_buffer(update.mask, f"{weight.name}_mask")
        self.pattern, self.origin = update.pattern, update.origin
        self.schedule_entry: ScheduleEntry[Binding] | None = None
        self.group: GlobalGroup[Binding] | None = None
        self.pending_load: PendingLoad | None = None
        self._traced = self._refreshed = False
        self._link(weight)

    @property
    def weight(self) -> Tensor:
        return self._weight()

    @property
    def keeps_pruned_values(self) -> bool:
        """Whether a schedule needs the stored weight dense behind the mask."""
        return self.schedule_entry is not None and self.schedule_entry.runner.keeps_pruned_values

    def join_schedule(self, schedule_entry: ScheduleEntry[Binding] | None) -> None:
        if self.schedule_entry:
            self.schedule_entry.runner.members.pop(id(self), None)
        self.schedule_entry = schedule_entry
        if schedule_entry:
            schedule_entry.runner.members[id(self)] = self

    def before_forward(self) -> None:
        """Zero the pruned places of the weight."""
        refuse_stage_3(self.weight)
        self.pending_load = None
        self._zeroing.refresh()
        # A traced program trains without this call, so it cannot vouch for the next update.
        self._refreshed = not self._traced
        if not self.keeps_pruned_values:
            self._zeroing.zero_weight(self.weight)

    def after_update(self, masters: Iterable[Tensor]) -> None:
        """Zero the pruned places of the weight and of its master copies."""
        self.pending_load = None
        if self.keeps_pruned_values:
            return
        self._refresh_once()
        self._refreshed = False
        self._zeroing.zero_weight(self.weight)
        for master in masters:
            # Sharding may keep a flat slice under the weight's name, at an offset of its own.
            if tuple(master.shape) == self.layout.shape:
                self._zeroing.zero_tensor(master)

    def masked_in_graph(self) -> Any:
        """Record `weight * mask` in the program that is being traced."""
        self._traced, self._refreshed = True, False
        weight = _paddle.graph_value(self.weight)
        mask = _paddle.graph_value(self.mask).astype(weight.dtype)
        runner = self.schedule_entry and self.schedule_entry.runner
        if runner and _paddle.is_saving():
            if _paddle.is_new_to_trace(runner):
                runner.warn_if_unfinished()
        elif runner and runner.needs_dense_gradient:
            return straight_through.traced(weight, mask)
        return weight * mask

    @_paddle.hidden_from_sot
    def masked_eagerly(self) -> Tensor:
        """What forward uses while the stored weight is dense."""
        self._refresh_once()
        weight = self.weight
        return straight_through.StraightThrough.apply(
            weight, lambda: self._zeroing.masked_copy(weight)
        )

    def pruned_values(self) -> Tensor:
        """A new tensor with what lies behind the mask, and zeros elsewhere."""
        self._refresh_once()
        return self._zeroing.masked_copy(self.weight, inverted=True)

    def remask(self, update: MaskUpdate) -> None:
        """Change the mask in the course of training."""
        self.pending_load = None
        self.adopt(update)
        self._refreshed = False

    def apply(self, update: MaskUpdate, group: GlobalGroup[Binding] | None) -> None:
        """Prune the weight with a newly chosen mask."""
        self.layout = update.layout
        self._join(group)
        if update.values is not None:
            self.pending_load = None
            paddle.assign(update.values, _paddle.alias(self.weight))
        self.adopt(update)
        self.pending_load = None

    def adopt(self, update: MaskUpdate) -> None:
        """Replace the mask, starting from any values that a load has only just zeroed."""
        weight = self.weight
        self.pattern, self.origin = update.pattern, update.origin
        with _paddle.computing_on(weight):
            if (values := self.unpruned_values()) is not weight:
                paddle.assign(values, _paddle.alias(weight))
            # In place and in the same dtype, since traced programs hold this very tensor.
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
        """`pattern`, or what a foreign mask turns out to have; None if that is no pattern."""
        if not self.origin.is_external:
            return self.group.share_of(self) if self.group else self.pattern
        with _paddle.computing_on(self.mask):
            return pattern_of(self.layout.to_matrices(nonzero(self.mask)), self.pattern)

    def unpruned_values(self) -> Tensor:
        """The weight, with any values put back that a load has only just zeroed."""
        weight = self.weight
        return self.pending_load.restored(weight, self.mask) if self.pending_load else weight

    def release(self) -> None:
        """Leave the Parameter as an ordinary one that holds zeros."""
        weight = self.weight
        zero_pruned(weight, self.mask)
        self._join(None)
        self.join_schedule(None)
        _paddle.remove_gradient_hook(weight, self._gradient_hook)

    def __getstate__(self) -> dict[str, Any]:
        links = ("_weight", "_zeroing", "_gradient_hook", "holders")
        return {k: v for k, v in vars(self).items() if k not in links} | {"weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copied Parameter has lost its attributes and its gradient hooks.
        weight, group = state.pop("weight"), state.pop("group")
        vars(self).update(state, group=None)
        self._link(weight)
        self._join(group)
        self.join_schedule(self.schedule_entry)

    def _link(self, weight: Tensor) -> None:
        self._weight = weakref.ref(weight)
        self.holders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._zeroing = CachedZeroing(self.mask)
        self._gradient_hook = _paddle.add_gradient_hook(weight, self._mask_gradient)

    def _join(self, group: GlobalGroup[Binding] | None) -> None:
        if group is self.group:
            return
        if self.group is not None:
            del self.group.members[id(self)]
        self.group = group
        if group is not None:
            group.members[id(self)] = self

    @_paddle.hidden_from_sot
    def _mask_gradient(self, gradient: Tensor) -> Tensor:
        self.pending_load = None
        if _paddle.has_values(gradient):
            gradient = gradient.contiguous()
            if self.schedule_entry:
                gradient = self.schedule_entry.runner.on_gradient(self, gradient)
            if not self.keeps_pruned_values:
                self._refresh_once()
                self._zeroing.zero_tensor(gradient)
        return gradient

    def _refresh_once(self) -> None:
        """Check the eraser's cache, unless this step's forward pass has."""
        if not self._refreshed:
            self._zeroing.refresh()


def schedules_of(bindings: Iterable[Binding | None]) -> list[ScheduleHooks[Binding]]:
    """Return the schedules that these bindings are in, each once."""
    return list(dict.fromkeys(b.schedule_entry.runner for b in bindings if b and b.schedule_entry))
