"""The state of a weight between its `set_value` and its next use."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import nonzero, widened
from .update import MaskUpdate


@dataclass
class PendingLoad:
    """A `weight.set_value` that no forward pass, backward pass or update has followed yet.

    A checkpoint's own mask is loaded after its weight, so the weight is pruned provisionally.

    Attributes:
        values: A host copy of the loaded values, if a provisional mask has zeroed some of them.
        awaits_group: Whether the weight's `GlobalGroup` has yet to rank the loaded values.
        replaced: The mask from before the load, if a provisional one has taken its place.
    """

    values: Tensor | None = None
    awaits_group: bool = True
    replaced: MaskUpdate | None = None

    def restored(self, weight: Tensor, mask: Tensor) -> Tensor:
        """Return `weight` with the loaded values put back wherever `mask` has zeroed them."""
        if self.values is None:
            return weight
        with _paddle.computing_on(weight):
            loaded = widened(_paddle.copy_beside(self.values, weight))
            return paddle.where(nonzero(mask), widened(weight), loaded).astype(weight.dtype)
