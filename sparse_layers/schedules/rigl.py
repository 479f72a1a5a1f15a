"""RigL (Evci et al., arXiv 1911.11134)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from math import prod
from numbers import Real
from typing import Any

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import count, magnitude, nonzero, widened
from ..masks import Binding
from ..masks.distributed import Replicas
from ..masks.update import MaskUpdate
from ..masks.zeroing import zero_pruned
from ..optimizer import optimizers_of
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
        every: The updates between two changes.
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
        if isinstance(fraction, bool) or not isinstance(fraction, Real):
            raise TypeError(f"fraction must be a number, got {fraction!r}")
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must be above 0 and below 1, got {fraction}")
        every = checked_steps(every, "every", 1)
        until = checked_steps(until, "until", every + 1)
        vars(self).update(until=until, every=every, fraction=float(fraction))

    @property
    def last_step(self) -> int:
        return self.until

    @property
    def needs_dense_gradient(self) -> bool:
        return True

    def on_gradient(self, state: ScheduleState, binding: Binding, gradient: Tensor) -> Tensor:
        if self._is_due(state.step + 1):
            earlier, own = state.gradients.get(id(binding)), widened(gradient.detach())
            state.gradients[id(binding)] = own.clone() if earlier is None else earlier + own
        return gradient

    def after_update(self, state: ScheduleState) -> None:
        if not self._is_due(state.step):
            return
        share = self.fraction * (1 + math.cos(math.pi * state.step / self.until)) / 2
        replicas = Replicas()
        optimizers = optimizers_of([binding.weight for binding in state.bindings()])
        for binding in state.bindings():
            weight = binding.weight
            with _paddle.computing_on(weight):
                # Every replica takes part, even one whose batch did not reach this layer.
                gradient = state.gradients.get(id(binding))
                gradient = paddle.zeros_like(widened(weight)) if gradient is None else gradient
                wanted = replicas.summed(weight, gradient).abs()
                wanted = paddle.where(wanted < math.inf, wanted, paddle.zeros_like(wanted))
                if float(wanted.max()) > 0:
                    _rewire(binding, wanted / wanted.max(), share, optimizers)

    def _is_due(self, step: int) -> bool:
        return step % self.every == 0 and step < self.until


def _rewire(binding: Binding, wanted: Tensor, share: float, optimizers: list[Any]) -> None:
    """`wanted` is at most one, so any weight that stays outranks any that may grow."""
    assert binding.schedule_entry is not None
    layout, old, target = (
        binding.layout,
        nonzero(binding.mask).clone(),
        binding.schedule_entry.target,
    )
    size, active = prod(layout.shape), count(old)
    if active in (0, size):
        return
    sizes = paddle.where(old, magnitude(binding.weight), paddle.full_like(wanted, -1))
    staying = _thinned(target, active, share).mask(layout.to_matrices(sizes))
    pattern = TopK(active, target) if isinstance(target, Unstructured) else target
    scores = layout.to_matrices(wanted) + 2 * staying.astype(wanted.dtype)
    mask = layout.to_stored(pattern.mask(scores))
    # The update that has just been made may have moved pruned weights.
    zero_pruned(binding.weight, old)
    unchanged = old & mask
    binding.remask(MaskUpdate(layout, pattern, mask, None))
    for optimizer in optimizers:
        for tensor in _paddle.state_for(optimizer, binding.weight):
            zero_pruned(tensor, unchanged)


def _thinned(target: Pattern, active: int, share: float) -> Pattern:
    """The pattern of the weights that are not dropped."""
    if isinstance(target, Block):
        return Block(1 - (1 - target.sparsity) * (1 - share), target.shape)
    return TopK(active - round(share * active), Unstructured(share))
