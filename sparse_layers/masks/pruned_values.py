"""The values behind a mask, while a schedule keeps them.

They are in the weight during training, where the optimizer updates them. Before anything else
reads the weight whole, as a state dict does, they are set aside until the next update. The weight
is still its own Parameter then, so a loader may write into it.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import nonzero, overwrite, widened
from .binding import Binding
from .zeroing import zero_pruned


@_paddle.hidden_from_sot
def set_aside(binding: Binding) -> Tensor:
    """Leave zeros behind the mask, and return the tensor that holds the values meanwhile."""
    weight = binding.weight
    with _paddle.computing_on(weight):
        values = _paddle.alias(weight).clone()
        zero_pruned(values, ~nonzero(binding.mask))
        if binding.values_aside is None or bool(nonzero(values).any()):
            binding.values_aside = values
        zero_pruned(weight, binding.mask)
    return binding.values_aside


def load(binding: Binding, values: Any) -> None:
    """Take a checkpoint's values, which wait for its weight and mask if those come later."""
    set_aside(binding)
    binding.values_aside = _paddle.copy_beside(values, binding.weight)


def current(binding: Binding) -> Tensor:
    """Return a new tensor with the values at pruned positions, and zeros elsewhere."""
    stored = binding.pruned_values()
    if binding.values_aside is None:
        return stored
    with _paddle.computing_on(stored):
        own = widened(stored)
        aside = widened(_paddle.copy_beside(binding.values_aside, stored)).astype(own.dtype)
        # A load since then may have brought values of its own, or a mask that these do not fit.
        is_stale = nonzero(own).any() | (nonzero(aside) & nonzero(binding.mask)).any()
        return paddle.where(is_stale.expand(own.shape), own, aside).astype(stored.dtype)


def dense_weight(binding: Binding) -> Tensor:
    """Return the weight with its values at pruned positions, in a copy if they are set aside."""
    if binding.values_aside is None:
        return binding.weight
    with _paddle.computing_on(binding.weight):
        total = widened(binding.masked_values()) + widened(current(binding))
        return total.astype(binding.weight.dtype)


def put_back(binding: Binding) -> None:
    """Write any values that were set aside into the weight again."""
    if binding.values_aside is not None:
        overwrite(binding.weight, dense_weight(binding))
        binding.values_aside = None
