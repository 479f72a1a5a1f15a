"""Writing zeros behind a mask, in place. This runs three times per weight in a training step.

Pruned places become +0.0, even from NaN. On an accelerator that is a `where`. On a CPU,
Paddle's `where` takes six times as long as a bitwise AND and lacks half precision, so there a
tensor's bits are ANDed with the mask, widened to all-ones and all-zeros words of the same size.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import nonzero

_INTEGERS = {2: paddle.int16, 4: paddle.int32, 8: paddle.int64}


def zero_pruned(tensor: Tensor, mask: Tensor) -> None:
    """Zero `tensor` wherever `mask` is false, unseen by autograd."""
    if _can_use_bits(tensor):
        _paddle.and_into(_words_of(_paddle.alias(tensor)), _widen(mask, tensor.element_size()))
    elif _paddle.has_values(tensor):
        # Whole zeros, since Paddle 2.6 broadcasts a scalar through many full-size temporaries.
        target = _paddle.alias(tensor)
        paddle.where_(nonzero(mask), target, paddle.zeros_like(target))


class CachedZeroing:
    """`zero_pruned` for one mask, step after step: on a CPU it keeps what it can between calls."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask
        # Each is one tuple, so that a second thread never sees half of it.
        self._widened: tuple[bytearray, dict[int, Tensor]] = (bytearray(), {})
        self._for_weight: tuple[int, tuple[Tensor, Tensor] | None] = (0, None)

    def refresh(self) -> None:
        """Drop the widened mask if the mask has changed.

        `assign`, `copy_` and DataParallel's broadcast write to a tensor without leaving a trace,
        so only the bytes can tell.
        """
        seen, by_size = self._widened
        if by_size and seen != _paddle.host_memory(self._mask):
            self.forget()

    def forget(self) -> None:
        self._widened, self._for_weight = (bytearray(), {}), (0, None)

    def zero_weight(self, weight: Tensor) -> None:
        """Zero the weight, unseen by autograd."""
        # The view keeps its memory alive, so a weight that was cast or moved has another address.
        address, operands = self._for_weight
        if operands is None or address != weight.data_ptr():
            if not _can_use_bits(weight):
                zero_pruned(weight, self._mask)
                return
            operands = _words_of(_paddle.alias(weight)), self._mask_words(weight)
            self._for_weight = (weight.data_ptr(), operands)
        _paddle.and_into(*operands)

    def zero_tensor(self, tensor: Tensor) -> None:
        """Zero a gradient or a master weight, which no backward pass has saved."""
        if _can_use_bits(tensor):
            _paddle.and_into(_words_of(tensor.detach()), self._mask_words(tensor))
        else:
            zero_pruned(tensor, self._mask)

    def masked_copy(self, tensor: Tensor, inverted: bool = False) -> Tensor:
        """A new tensor with the kept values alone, or with the pruned ones alone."""
        source = _paddle.alias(tensor)
        if not _can_use_bits(source):
            sides = (source, paddle.zeros_like(source))
            return paddle.where(nonzero(self._mask), *(sides[::-1] if inverted else sides))
        words = _words_of(source) & self._mask_words(source)
        if inverted:
            words.bitwise_xor_(_words_of(source))
        return _paddle.alias(_paddle.as_words(words, tensor.dtype))

    def _mask_words(self, like: Tensor) -> Tensor:
        size, (seen, by_size) = like.element_size(), self._widened
        if size not in by_size:
            by_size = {**by_size, size: _widen(self._mask, size)}
            self._widened = (seen or bytearray(_paddle.host_memory(self._mask)), by_size)
        return by_size[size]


def _words_of(tensor: Tensor) -> Tensor:
    return _paddle.as_words(tensor, _INTEGERS[tensor.element_size()])


def _can_use_bits(tensor: Tensor) -> bool:
    return (
        _paddle.has_values(tensor)
        and tensor.place.is_cpu_place()
        and tensor.is_contiguous()
        and _paddle.has_views()
    )


def _widen(mask: Tensor, size: int) -> Tensor:
    return -nonzero(mask).astype(_INTEGERS[size])
