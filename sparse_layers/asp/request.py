"""What a call of `prune_model` asks for, and the steps that eager and static pruning share."""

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
        """Return what `function` makes of a copy of `weight`, after checking it."""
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
    """A mask as `prune_model` returns it: ones for a weight that it could not prune."""
    dtype = array_dtype(weight)
    return update.mask.numpy().astype(dtype) if update else np.ones(weight.shape, dtype)


def write_pruned(tensor: Tensor, update: MaskUpdate) -> None:
    """Carry out a choice, in place, on a weight or a master copy that has no binding."""
    with _paddle.computing_on(tensor):
        if update.values is not None:
            paddle.assign(update.values.astype(tensor.dtype), _paddle.alias(tensor))
        zero_pruned(tensor, update.mask)
