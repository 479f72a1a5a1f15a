"""The arguments of a `prune_model` call, and the steps that eager and static pruning share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import array_dtype, to_array
from ..masks.update import MaskUpdate
from ..masks.zeroing import zero_pruned
from ..patterns import NM
from ..patterns.layout import Layout
from .algorithms import MaskAlgo, pattern_for
from .registry import PruningFunction


@dataclass(frozen=True)
class PruneRequest:
    """The pruning options of one `prune_model` call."""

    n: int
    m: int
    algorithm: MaskAlgo
    with_mask: bool

    @property
    def pattern(self) -> NM:
        return pattern_for(self.algorithm, self.n, self.m)

    def ask(
        self, function: PruningFunction, name: str, weight: Tensor, layout: Layout
    ) -> MaskUpdate:
        """Call a user's pruning function on a copy of `weight`, and return a checked update."""
        result = function(to_array(weight), self.m, self.n, self.algorithm, name)
        where = f'the pruning function for "{name}"'
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"{where} must return (weight, mask), got {type(result).__name__}")
        values, mask = (to_array(r) if isinstance(r, Tensor) else np.asarray(r) for r in result)
        for label, array in (("weight", values), ("mask", mask)):
            if array.shape != layout.shape:
                raise ValueError(
                    f"{where} returned a {label} of shape {list(array.shape)}, "
                    f"not {list(layout.shape)}"
                )
            if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
                raise ValueError(f"{where} returned a {label} that is not all finite numbers")
        adjusted = _paddle.copy_beside(values.astype(np.float64), weight).astype(weight.dtype)
        kept = _paddle.copy_beside(mask != 0, weight)
        return MaskUpdate(layout, self.pattern, kept, None, adjusted, is_external=True)


def returned_mask(weight: Tensor, update: MaskUpdate | None) -> NDArray[Any]:
    """Return a weight's mask as a NumPy array, or all ones if the weight has no update."""
    dtype = array_dtype(weight)
    return update.mask.numpy().astype(dtype) if update else np.ones(weight.shape, dtype)


def write_pruned(tensor: Tensor, update: MaskUpdate) -> None:
    """Write an update's values and zeros into a weight or master copy, without binding a mask."""
    with _paddle.computing_on(tensor):
        if update.values is not None:
            paddle.assign(update.values.astype(tensor.dtype), _paddle.alias(tensor))
        zero_pruned(tensor, update.mask)
