"""The part of a schedule that changes during training."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from paddle import Tensor

from .. import _paddle
from .._utils.tensors import count, nonzero
from ..masks import Binding, ScheduleEntry
from ..masks.update import Candidate
from ..methods import MethodLike, as_method
from ..patterns import Pattern


class ScheduleState:
    """The step count and the masked weights of one running schedule.

    Attributes:
        method: The `method` that `sparsify` was given.
        step: The number of optimizer updates so far, up to the schedule's last step.
        skipped: The number of steps that a GradScaler has skipped.
        members: The bindings, by id. They own the schedule, so these references are weak.
        gradients: Dense gradients that the schedule has kept for this update, by binding id.
        backward_passes: The number of gradients that each binding has had for this update.
    """

    def __init__(self, method: MethodLike = None) -> None:
        self.method, self.step, self.skipped = method, 0, 0
        self.members: weakref.WeakValueDictionary[int, Binding] = weakref.WeakValueDictionary()
        self.gradients: dict[int, Tensor] = {}
        self.backward_passes: Counter[int] = Counter()
        self._limits: weakref.WeakKeyDictionary[Binding, int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts empty, and the bindings that are copied with it join the copy.
        return (
            ScheduleState,
            (),
            {"method": self.method, "step": self.step, "skipped": self.skipped},
        )

    def bindings(self, target: Pattern | None = None) -> list[Binding]:
        """Return all bindings, or those with this `target`, in the same order on every rank."""
        members = sorted(self.members.values(), key=lambda binding: entry_of(binding).number)
        return [b for b in members if target is None or entry_of(b).target is target]

    def targets(self) -> list[Pattern]:
        """Return the target pattern of each group of weights that are pruned together."""
        found = (entry_of(binding).target for binding in self.bindings())
        return list({id(target): target for target in found}.values())

    def limits(self) -> Mapping[Binding, int]:
        """Return the number of kept values of each weight that is sparser than its target.

        A schedule must not make those weights denser. The masks are counted only when the schedule
        starts, and after a load.
        """
        if self._limits is None or any(b.origin.is_external for b in self.members.values()):
            self._limits = weakref.WeakKeyDictionary()
            for target in self.targets():
                self._limits.update(_sparser_than(target, self.bindings(target)))
        return self._limits

    def is_at_target(self) -> bool:
        """Whether every mask fits its target. This may be asked while `jit.save` traces."""
        with _paddle.eager_mode():
            return all(_fit(target, self.bindings(target)) for target in self.targets())

    def candidates(self, bindings: list[Binding]) -> list[Candidate]:
        """Return each binding's weight as a `Candidate` that the schedule's method scores."""
        method = as_method(self.method)

        def candidate(binding: Binding) -> Candidate:
            weight = binding.weight
            return Candidate(binding.layout, lambda: weight, lambda: method(weight, weight))

        return list(map(candidate, bindings))


def _fit(target: Pattern, bindings: list[Binding]) -> bool:
    with _paddle.computing_on(bindings[0].mask):
        if target.ranks_jointly and not target.follows_axes:
            kept = sum(count(nonzero(binding.mask)) for binding in bindings)
            return target.fits_jointly(kept, [binding.layout for binding in bindings])
        shares = zip(bindings, _shares(target, bindings))
        return all(share.fits(b.layout.to_matrices(nonzero(b.mask))) for b, share in shares)


def _sparser_than(target: Pattern, bindings: list[Binding]) -> Iterator[tuple[Binding, int]]:
    """Yield each binding whose mask keeps fewer values than `target` allows, with its count."""
    with _paddle.computing_on(bindings[0].mask):
        for binding, share in zip(bindings, _shares(target, bindings)):
            kept = count(nonzero(binding.mask))
            if kept < count(share.stored_mask(_mask_as_scores(binding), binding.layout)):
                yield binding, kept


def _shares(target: Pattern, bindings: list[Binding]) -> list[Pattern]:
    """Return each binding's part of `target`, going by the masks."""
    sources = [partial(_mask_as_scores, binding) for binding in bindings]
    return target.allocate([binding.layout for binding in bindings], sources)


def _mask_as_scores(binding: Binding) -> Tensor:
    return nonzero(binding.mask).astype("float32")


def entry_of(binding: Binding) -> ScheduleEntry[Binding]:
    """Return the schedule entry of a binding that is known to be in a schedule."""
    assert binding.schedule_entry is not None
    return binding.schedule_entry
