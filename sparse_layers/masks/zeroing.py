"""Zeroing pruned values in place. This runs three times per weight in a training step.

Pruned values become +0.0, even from NaN. An accelerator uses `where`. On a CPU, Paddle's `where`
takes six times as long as a bitwise AND and lacks half precision. So there the tensor's bits are
ANDed with a widened mask: integers of the tensor's element size, each all ones or all zeros.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import nonzero

_INTEGERS = {2: paddle.int16, 4: paddle.int32, 8: paddle.int64}


def zero_pruned(tensor: Tensor, mask: Tensor) -> None:
    """Zero `tensor` in place wherever `mask` is false, without autograd recording the write."""
    if _can_use_bitwise_and(tensor):
        _paddle.and_into(
            _as_integers(_paddle.alias(tensor)), _widen_mask(mask, tensor.element_size())
        )
    elif _paddle.has_values(tensor):
        # Not a scalar zero, which Paddle 2.6 broadcasts through many full-size temporaries.
        target = _paddle.alias(tensor)
        paddle.where_(nonzero(mask), target, paddle.zeros_like(target))


class CachedZeroing:
    """Applies one mask repeatedly, like `zero_pruned`, and caches the widened mask on a CPU."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask
        # Each cache is one tuple, so that another thread never sees it half updated.
        self._widened: tuple[bytearray, dict[int, Tensor]] = (bytearray(), {})
        self._for_weight: tuple[int, tuple[Tensor, Tensor] | None] = (0, None)

    def refresh(self) -> None:
        """Clear the cache if the mask has changed.

        `assign`, `copy_` and DataParallel's broadcast leave no record of a write, so the mask's
        bytes are compared with a saved copy.
        """
        mask_bytes, by_size = self._widened
        if by_size and mask_bytes != _paddle.host_memory(self._mask):
            self.forget()

    def forget(self) -> None:
        """Clear the cached widened masks and the cached view of the weight."""
        self._widened, self._for_weight = (bytearray(), {}), (0, None)

    def zero_weight(self, weight: Tensor) -> None:
        """Zero the weight's pruned values in place, without autograd recording the write."""
        # The view keeps its memory alive, so a weight that was cast or moved has another address.
        address, operands = self._for_weight
        if operands is None or address != weight.data_ptr():
            if not _can_use_bitwise_and(weight):
                zero_pruned(weight, self._mask)
                return
            operands = _as_integers(_paddle.alias(weight)), self._widened_mask(weight)
            self._for_weight = (weight.data_ptr(), operands)
        _paddle.and_into(*operands)

    def zero_tensor(self, tensor: Tensor) -> None:
        """Zero the pruned values of a gradient or a master weight in place.

        The tensor must not be one that autograd has saved for a backward pass.
        """
        if _can_use_bitwise_and(tensor):
            _paddle.and_into(
                _as_integers(_paddle.local_values(tensor).detach()), self._widened_mask(tensor)
            )
        else:
            zero_pruned(tensor, self._mask)

    def masked_copy(self, tensor: Tensor, inverted: bool = False) -> Tensor:
        """Return a copy of `tensor` with pruned values zeroed, or kept values if `inverted`."""
        source = _paddle.alias(tensor)
        if not _can_use_bitwise_and(source):
            sides = (source, paddle.zeros_like(source))
            return paddle.where(nonzero(self._mask), *(sides[::-1] if inverted else sides))
        words = _as_integers(source) & self._widened_mask(source)
        if inverted:
            words.bitwise_xor_(_as_integers(source))
        return _paddle.alias(_paddle.as_words(words, tensor.dtype))

    def _widened_mask(self, like: Tensor) -> Tensor:
        """Return the mask widened to integers of the element size of `like`, and cache it."""
        size, (mask_bytes, by_size) = like.element_size(), self._widened
        if size not in by_size:
            by_size = {**by_size, size: _widen_mask(self._mask, size)}
            self._widened = (mask_bytes or bytearray(_paddle.host_memory(self._mask)), by_size)
        return by_size[size]


def _as_integers(tensor: Tensor) -> Tensor:
    """Return a view of the tensor's bits as integers of the same element size."""
    return _paddle.as_words(tensor, _INTEGERS[tensor.element_size()])


def _can_use_bitwise_and(tensor: Tensor) -> bool:
    """Whether a bitwise AND can zero `tensor`: it is contiguous, on a CPU, and Paddle has views."""
    return (
        _paddle.has_values(tensor)
        and _paddle.takes_cpu_paths(tensor)
        and _paddle.local_values(tensor).is_contiguous()
    )


def _widen_mask(mask: Tensor, size: int) -> Tensor:
    """Return the mask as integers of `size` bytes: all ones where kept, all zeros where pruned."""
    return -nonzero(mask).astype(_INTEGERS[size])
