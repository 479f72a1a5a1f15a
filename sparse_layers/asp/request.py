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
from ..masks.update import Choice
from ..masks.zeroing import erase
from ..patterns import NM
from ..patterns.layout import Layout
from .algorithms import MaskAlgo, pattern_for
from .registry import PruningFunction


@dataclass(frozen=True)
class Request:
    n: int
    m: int
    algorithm: MaskAlgo
    with_mask: bool

    @property
    def pattern(self) -> NM:
        return pattern_for(self.algorithm, self.n, self.m)

    def ask(self, function: PruningFunction, name: str, weight: Tensor, layout: Layout) -> Choice:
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
        return Choice(layout, self.pattern, kept, None, adjusted, is_foreign=True)


def returned_mask(weight: Tensor, choice: Choice | None) -> NDArray[Any]:
    """A mask as `prune_model` returns it: ones for a weight that it could not prune."""
    dtype = array_dtype(weight)
    return choice.mask.numpy().astype(dtype) if choice else np.ones(weight.shape, dtype)


def write_pruned(tensor: Tensor, choice: Choice) -> None:
    """Carry out a choice, in place, on a weight or a master copy that has no binding."""
    with _paddle.computing_on(tensor):
        if choice.values is not None:
            paddle.assign(choice.values.astype(tensor.dtype), _paddle.alias(tensor))
        erase(tensor, choice.mask)
