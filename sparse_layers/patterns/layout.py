"""How a stored weight maps to the `[outputs, inputs]` matrices that patterns work on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from paddle import Tensor

from .channel_groups import InputChannels


@dataclass(frozen=True)
class Layout:
    """A reversible view of a weight as a stack of matrices, with the reduction axis last.

    A Linear is one matrix. A convolution has one for each group and kernel position.
    """

    shape: tuple[int, ...]  # as stored
    split: tuple[int, ...]  # the stored shape, reshaped to four axes
    order: tuple[int, ...]  # the transposition from `split` to the order of `stack`
    stack: tuple[int, int, int]  # (matrices, outputs, inputs)
    # Under `Channels`, which other weights must lose the same inputs.
    channels: InputChannels | None = field(default=None, compare=False, repr=False)

    @property
    def reduction_axis(self) -> int:
        """The index of the reduction axis in the stored shape.

        The index is meaningful only if that axis is longer than one.
        """
        stride = prod(self.split[self.order[3] + 1 :])
        axes = range(len(self.shape))
        return next(axis for axis in axes if prod(self.shape[axis + 1 :]) <= stride)

    @classmethod
    def along(cls, shape: Sequence[int], axis: int) -> Layout:
        """Return the layout of one matrix with `axis` as inputs and all other axes as outputs."""
        before, inputs, after = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
        stack = (1, before * after, inputs)
        return cls(tuple(shape), (1, before, inputs, after), (0, 1, 3, 2), stack)

    @classmethod
    def convolution(cls, shape: Sequence[int], groups: int, *, transposed: bool) -> Layout:
        """Return the layout of a convolution's weight.

        `shape` is `[out, in / groups, *kernel]`, or `[in, out / groups, *kernel]` if transposed.
        """
        first, second, kernel = shape[0] // groups, shape[1], prod(shape[2:])
        split = (groups, first, second, kernel)
        if transposed:
            return cls(tuple(shape), split, (0, 3, 2, 1), (groups * kernel, second, first))
        return cls(tuple(shape), split, (0, 3, 1, 2), (groups * kernel, first, second))

    def to_matrices(self, stored: Tensor) -> Tensor:
        """Convert a tensor from the weight's stored shape to `[matrices, outputs, inputs]`."""
        return stored.reshape(self.split).transpose(self.order).reshape(self.stack)

    def to_stored(self, matrices: Tensor) -> Tensor:
        """Convert `[matrices, outputs, inputs]` back to the weight's stored shape."""
        transposed = matrices.reshape([self.split[axis] for axis in self.order])
        restored = transposed.transpose([self.order.index(axis) for axis in range(4)])
        return restored.reshape(self.shape).contiguous()
