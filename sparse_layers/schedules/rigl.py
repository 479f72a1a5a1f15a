"""RigL (Evci et al., arXiv 1911.11134)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from math import prod
from typing import Any

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.arguments import checked_number
from .._utils.tensors import count, magnitude, nonzero, widened
from ..masks import Binding
from ..masks.distributed import Replicas
from ..masks.update import MaskUpdate, capped
from ..masks.zeroing import zero_pruned
from ..optimizer.updates import optimizers_of
from ..patterns import Block, Pattern, Unstructured
from ..patterns.unstructured import TopK
from .base import Schedule, checked_steps
from .state import ScheduleState


@dataclass(frozen=True, init=False)
class RigL(Schedule):
    """Train at constant sparsity: drop the smallest weights, regrow where gradients are largest.

    A regrown weight starts at zero, and so does the optimizer's state for it.

    Args:
        until: The update from which the masks are fixed.
        every: The number of updates between two mask changes.
        fraction: The share of each layer's weights that is dropped at first. It falls to zero at
            `until`, along a cosine.

    Raises:
        ValueError: Unless `0 < every < until` and `0 < fraction < 1`.

    Example:
        >>> sparsify(model, 0.9, optimizer=optimizer, schedule=RigL(until=7500, every=100))
    """

    until: int
    every: int
    fraction: float

    def __init__(self, *, until: int, every: int, fraction: float = 0.3) -> None:
        fraction = checked_number(fraction, "fraction")
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must be above 0 and below 1, got {fraction}")
        every = checked_steps(every, "every", 1)
        until = checked_steps(until, "until", every + 1)
        vars(self).update(until=until, every=every, fraction=fraction)

    @property
    def last_step(self) -> int:
        return self.until

    @property
    def needs_dense_gradient(self) -> bool:
        return True

    def on_gradient(
        self, state: ScheduleState, binding: Binding, gradient: Tensor, is_total: bool
    ) -> Tensor:
        """Accumulate the dense gradient if the next update changes the masks, and return it."""
        if self._is_due(state.step + 1):
            earlier, own = state.gradients.get(id(binding)), widened(gradient.detach())
            if earlier is not None and is_total:  # which has the earlier gradients where kept
                zero_pruned(earlier, ~nonzero(binding.mask))
            state.gradients[id(binding)] = own.clone() if earlier is None else earlier + own
        return gradient

    def after_update(self, state: ScheduleState) -> None:
        """Drop the smallest weights and regrow by gradient magnitude, if a mask change is due."""
        if not self._is_due(state.step):
            return
        fraction = self.fraction * (1 + math.cos(math.pi * state.step / self.until)) / 2
        replicas, limits = Replicas(), state.limits()
        optimizers = optimizers_of([binding.weight for binding in state.bindings()])
        for binding in state.bindings():
            weight = binding.weight
            with _paddle.computing_on(weight):
                # Every replica takes part, even one whose batch did not reach this layer.
                gradient = state.gradients.get(id(binding))
                gradient = paddle.zeros_like(widened(weight)) if gradient is None else gradient
                growth = replicas.summed(weight, gradient).abs()
                growth = paddle.where(growth < math.inf, growth, paddle.zeros_like(growth))
                if float(growth.max()) > 0:
                    _drop_and_regrow(
                        binding, growth / growth.max(), fraction, optimizers, binding in limits
                    )

    def _is_due(self, step: int) -> bool:
        """Whether the masks change after update number `step`."""
        return step % self.every == 0 and step < self.until


def _drop_and_regrow(
    binding: Binding, growth: Tensor, fraction: float, optimizers: list[Any], is_capped: bool
) -> None:
    """Drop the smallest `fraction` of the active weights; regrow the same number by `growth`.

    The optimizers' state is zeroed except where a weight stays active. `growth` holds the scores
    for regrowth. They must be at most 1, so that a weight that is not dropped outranks all others.
    With `is_capped`, the weight is sparser than its pattern, and stays so.
    """
    assert binding.schedule_entry is not None
    layout, old_mask, target = (
        binding.layout,
        nonzero(binding.mask).clone(),
        binding.schedule_entry.target,
    )
    size, active = prod(layout.shape), count(old_mask)
    if active in (0, size):
        return
    magnitudes = paddle.where(old_mask, magnitude(binding.weight), paddle.full_like(growth, -1))
    staying = _pattern_after_drop(target, active, fraction).mask(layout.to_matrices(magnitudes))
    pattern = TopK(active, target) if isinstance(target, Unstructured) else target
    scores = layout.to_matrices(growth) + 2 * staying.astype(growth.dtype)
    mask = layout.to_stored(pattern.mask(scores))
    if is_capped:
        mask = capped(
            mask, growth + 2 * (layout.to_stored(staying) & old_mask).astype(growth.dtype), active
        )
    # The update that has just been made may have moved pruned weights.
    zero_pruned(binding.weight, old_mask)
    unchanged = old_mask & mask
    binding.remask(MaskUpdate(layout, pattern, mask, None))
    for optimizer in optimizers:
        for tensor in _paddle.state_for(optimizer, binding.weight):
            zero_pruned(tensor, unchanged)


def _pattern_after_drop(target: Pattern, active: int, fraction: float) -> Pattern:
    """Return the pattern of the weights that remain after `fraction` of them is dropped."""
    if isinstance(target, Block):
        return Block(1 - (1 - target.sparsity) * (1 - fraction), target.shape)
    return TopK(active - round(fraction * active), Unstructured(fraction))
