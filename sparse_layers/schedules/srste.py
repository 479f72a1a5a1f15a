"""SR-STE (Zhou et al., arXiv 2102.04010)."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.arguments import checked_number
from .._utils.tensors import widened
from ..masks import Binding, pruned_values
from ..masks.update import MaskUpdate, capped
from ..patterns import Pattern
from .base import Schedule, checked_steps
from .state import ScheduleState


@dataclass(frozen=True, init=False)
class SRSTE(Schedule):
    """Train sparse from scratch: keep dense weights, and recompute their masks after each update.

    Forward is masked. The gradient passes straight through the mask, and `decay * weight` is added
    to the gradient of each pruned weight, which lets the masks settle.

    Args:
        until: The update after which the masks are fixed and the pruned values are set to zero.
        decay: How hard pruned weights are pulled to zero.

    Raises:
        ValueError: Unless `until` is positive, and `decay` is finite and not negative.

    Example:
        >>> sparsify(model, "2:4", optimizer=optimizer, schedule=SRSTE(until=9000))
    """

    until: int
    decay: float

    def __init__(self, *, until: int, decay: float = 2e-4) -> None:
        decay = checked_number(decay, "decay")
        if not 0 <= decay < math.inf:
            raise ValueError(f"decay must be finite and not negative, got {decay}")
        vars(self).update(until=checked_steps(until, "until", 1), decay=decay)

    @property
    def last_step(self) -> int:
        return self.until

    @property
    def keeps_pruned_values(self) -> bool:
        return True

    @property
    def needs_dense_gradient(self) -> bool:
        return True

    def on_gradient(
        self, state: ScheduleState, binding: Binding, gradient: Tensor, is_total: bool
    ) -> Tensor:
        """Return the gradient plus `decay * weight` at the pruned positions."""
        # Unlike the PyLayer, this hook runs once however often the weight is read, also in traces.
        return self._add_decay(gradient, binding, self.decay) if self.decay else gradient

    def before_update(self, state: ScheduleState, optimizer: Any) -> None:
        """Add to the gradients the part of the decay that a GradScaler's unscaling has removed.

        The decay is added without the loss scale, but the scaler divides the whole gradient by it.
        """
        scale = _paddle.running_loss_scale()
        if scale is None:
            return
        for binding in state.bindings():
            missing = self.decay * state.backward_passes[id(binding)] * (1 - 1 / scale)
            for gradient in _paddle.gradients(binding.weight):
                paddle.assign(self._add_decay(gradient, binding, missing), _paddle.alias(gradient))

    def after_update(self, state: ScheduleState) -> None:
        """Recompute all masks."""
        limits = state.limits()
        for target in state.targets():
            _recompute_masks(state, target, limits)

    @staticmethod
    def _add_decay(gradient: Tensor, binding: Binding, decay: Tensor | float) -> Tensor:
        """Return `gradient` plus `decay` times the weight's pruned values, in the same dtype."""
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            total = widened(pruned_values.current(binding))
            total = total.scale_(decay) if isinstance(decay, float) else total * decay
            total = total.add_(
                gradient if gradient.dtype == total.dtype else gradient.astype(total.dtype)
            )
            return total if total.dtype == gradient.dtype else total.astype(gradient.dtype)


def _recompute_masks(state: ScheduleState, target: Pattern, limits: Mapping[Binding, int]) -> None:
    """Recompute the masks of the weights with this `target` from their current values.

    This avoids `compute_masks`, in which each measurement would force a device sync.
    """
    bindings = state.bindings(target)
    candidates = state.candidates(bindings)
    with _paddle.computing_on(bindings[0].weight):
        shares = target.allocate([c.layout for c in candidates], [c.scores for c in candidates])
        for binding, candidate, share in zip(bindings, candidates, shares):
            mask = share.stored_mask(candidate.scores(), candidate.layout)
            if binding in limits:
                mask = capped(mask, candidate.scores(), limits[binding])
            binding.remask(MaskUpdate(candidate.layout, share, mask, None))
