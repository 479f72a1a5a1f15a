"""What `Channels` needs to know of a traced model: which inputs of which weights go together."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor

from .._utils.arrays import Array
from .._utils.tensors import widened


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Interchangeable units, such as a convolution's channels or an attention's heads.

    Attributes:
        size: The number of units.
        width: The number of channels in each.
        cost: The multiply-adds that each takes part in.
    """

    size: int
    width: int = 1
    cost: float = 1.0


class Scale:
    """A norm's scale or a producing layer's weight, whose size shows that of its channels.

    Args:
        axis: The tensor's axis that holds the channels.
        places: For each input of the reading weight, its place on that axis, or -1.
        shift: The norm's bias, if it has one.
        is_rectified: Whether a ReLU, or the like, follows.
    """

    def __init__(
        self,
        tensor: Tensor,
        axis: int,
        places: Array,
        shift: Tensor | None = None,
        is_rectified: bool = False,
    ) -> None:
        # Weak, since a cycle through a weight's gradient hook would never be freed.
        self._tensor, self._shift = (
            weakref.ref(tensor),
            None if shift is None else weakref.ref(shift),
        )
        self._axis, self._places, self._is_rectified = axis, places, is_rectified

    def __reduce__(self) -> tuple[Any, ...]:
        tensor, shift = self._tensor(), self._shift and self._shift()
        arguments = tensor, self._axis, self._places, shift, self._is_rectified
        return (type(None), ()) if tensor is None else (Scale, arguments)

    def mean_squares(self) -> Array:
        """Return the mean square that this gives each input of the reading weight."""
        if (tensor := self._tensor()) is None:
            return np.asarray(self._places >= 0, np.float64)
        squares = widened(tensor.detach()).square()
        others = [axis for axis in range(squares.ndim) if axis != self._axis]
        moments = (squares.sum(axis=others) if others else squares).numpy().astype(np.float64)
        if self._shift and (shift := self._shift()) is not None:
            mean = widened(shift.detach()).numpy().astype(np.float64)
            moments = _rectified(mean, moments) if self._is_rectified else moments + mean**2
        return np.where(self._places >= 0, np.nan_to_num(moments)[self._places], 0)


def _rectified(mean: Array, variance: Array) -> Array:
    """Return the mean square of a normal variable after a ReLU."""
    deviation = np.sqrt(variance) + 1e-30
    ratio = (mean / deviation).clip(-30, 30)
    share = np.vectorize(math.erfc)(-ratio / math.sqrt(2)) / 2
    density = np.exp(-(ratio**2) / 2) / math.sqrt(2 * math.pi)
    return np.asarray(((mean**2 + variance) * share + mean * deviation * density).clip(min=0))


@dataclass(frozen=True, eq=False)
class InputChannels:
    """The groups that one weight's inputs belong to.

    Attributes:
        columns: For each group, the inputs that each of its units has, as `[units, inputs]`.
        sources: For each path that leads to the inputs, the scales that multiply along it.
    """

    size: int
    columns: Mapping[ChannelGroup, Array]
    sources: Sequence[Sequence[Scale | None]] = ()

    @classmethod
    def alone(cls, size: int) -> InputChannels:
        """Return the channels of a weight whose inputs no other weight reads."""
        return cls(size, {ChannelGroup(size): np.arange(size)[:, None]})

    def mean_squares(self) -> Array:
        """Return an estimate of each input's mean square, from the weights alone. None is zero."""
        total = np.zeros(self.size)
        for path in self.sources:
            total += np.prod([scale.mean_squares() for scale in path if scale], axis=0)
        return total + 1e-12 * (total.mean() or 1)

    def flags(self, kept: Mapping[ChannelGroup, Array]) -> Array:
        """Return which inputs stay, given which units of each group do."""
        flags = np.ones(self.size, bool)
        for group, columns in self.columns.items():
            flags[columns[~kept[group]]] = False
        return flags
