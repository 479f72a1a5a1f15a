"""Reordering a stored tensor together with its gradient and its optimizers' state."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from .. import _paddle
from .._utils.arrays import Array
from ..masks.distributed import Sharding
from ..optimizer.updates import live_optimizers_of


def optimizers_to_reorder(tensors: list[Tensor]) -> list[Any]:
    """Return the optimizers of these tensors. Raise ValueError if one's state cannot follow."""
    optimizers = live_optimizers_of(tensors)
    for optimizer in optimizers:
        if _paddle.has_opaque_state(optimizer) or Sharding(optimizer).is_active():
            raise ValueError(
                f"the state of the model's {type(optimizer).__name__} cannot be reordered with the "
                "weights; delete that optimizer, and make a new one after permute_channels"
            )
    return optimizers


def reorder_with_state(tensor: Tensor, order: Array, axis: int, optimizers: list[Any]) -> None:
    """Reorder one axis of `tensor` in place, and of all that training keeps for its values."""
    # Generated names repeat between models, so only the tensor's own optimizers may be asked.
    own = [o for o in optimizers if any(p is tensor for p in _paddle.optimizer_parameters(o))]
    # First, since a loaded state may be another optimizer's own tensors.
    for optimizer in own:
        _paddle.reorder_pending_state(optimizer, tensor, lambda array: array.take(order, axis))
    state = [s for optimizer in own for s in _paddle.state_for(optimizer, tensor, with_rates=True)]
    gradients = filter(_paddle.has_values, _paddle.gradients(tensor))
    # One optimizer may wrap another, and `grad` may be `main_grad`.
    for each in {t.data_ptr(): t for t in (tensor, *gradients, *state)}.values():
        # On the host, which has a gather for every dtype.
        with _paddle.writing_to(each) as array:
            array[...] = array.take(order, axis)
