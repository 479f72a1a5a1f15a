"""ASP's helpers for arrays. They take tensors too, and return NumPy arrays or plain values.

In the 1-D functions `n` counts the zeros in each group of `m`; in the 2-D ones it counts the
weights that stay. At 2:4 the two agree.
"""

from __future__ import annotations

from enum import Enum
from typing import Any, TypeVar

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray

from .. import _paddle
from .._utils.tensors import to_array
from ..patterns.layout import Layout
from .algorithms import MaskAlgo, kept_by, pattern_for

__all__ = [
    "CheckMethod",
    "MaskAlgo",
    "calculate_density",
    "check_mask_1d",
    "check_mask_2d",
    "check_sparsity",
    "create_mask",
    "get_mask_1d",
    "get_mask_2d_best",
    "get_mask_2d_greedy",
]

_Member = TypeVar("_Member", bound=Enum)


class CheckMethod(Enum):
    """The sparsity checks. Each value names the function that runs the check on a matrix."""

    CHECK_1D = "check_mask_1d"
    CHECK_2D = "check_mask_2d"

    @staticmethod
    def get_checking_method(mask_algo: MaskAlgo) -> CheckMethod:
        """Return the check that the masks of `mask_algo` pass."""
        is_1d = _enum_member(MaskAlgo, mask_algo, "mask_algo") is MaskAlgo.MASK_1D
        return CheckMethod.CHECK_1D if is_1d else CheckMethod.CHECK_2D


def calculate_density(x: ArrayLike) -> float:
    """Return the fraction of `x` that is not zero."""
    array = _as_array(x)
    return np.count_nonzero(array) / array.size


def get_mask_1d(mat: ArrayLike, n: int, m: int) -> NDArray[Any]:
    """Return a mask, in the dtype of `mat`, that drops the `n` smallest of every `m` in a row."""
    return create_mask(_as_matrix(mat), MaskAlgo.MASK_1D, n, m)


def get_mask_2d_greedy(mat: ArrayLike, n: int, m: int) -> NDArray[Any]:
    """Return a float64 mask that keeps `n` in each row and column of every `m` x `m` tile.

    The largest magnitudes are kept first. Any row with fewer than `n` is then filled up.
    """
    return create_mask(_as_matrix(mat), MaskAlgo.MASK_2D_GREEDY, n, m).astype(np.float64)


def get_mask_2d_best(mat: ArrayLike, n: int, m: int) -> NDArray[Any]:
    """Like `get_mask_2d_greedy`, but maximise the kept magnitude. Optimal for `m` up to 4."""
    return create_mask(_as_matrix(mat), MaskAlgo.MASK_2D_BEST, n, m).astype(np.float64)


def check_mask_1d(mat: ArrayLike, n: int, m: int) -> bool:
    """Whether every `m` values of a row, or of a vector, hold at least `n` zeros."""
    return check_sparsity(_as_matrix(np.atleast_2d(_as_array(mat))), CheckMethod.CHECK_1D, n, m)


def check_mask_2d(mat: ArrayLike, n: int, m: int) -> bool:
    """Whether each row and column of every `m` x `m` tile holds at most `n` non-zeros."""
    return check_sparsity(_as_matrix(mat), CheckMethod.CHECK_2D, n, m)


def create_mask(
    tensor: ArrayLike, func_name: MaskAlgo = MaskAlgo.MASK_1D, n: int = 2, m: int = 4
) -> NDArray[Any]:
    """Return a mask of ones and zeros, in the shape and dtype of `tensor`.

    Args:
        tensor: One to four axes. Groups run along the last, or along the third of four, so pass
            the transpose of a Linear's or a Conv2D's weight.
        func_name: The algorithm.
        n: Zeros in each group for `MASK_1D`; kept weights for the 2-D algorithms.
        m: Size of a group.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For a bad shape, `n` or `m`, or values that are not finite.
    """
    algorithm, array = _enum_member(MaskAlgo, func_name, "func_name"), _as_array(tensor)
    layout, kept = _layout_of(array), kept_by(algorithm, n, m)
    if not np.isfinite(array).all():
        raise ValueError("the values hold NaN or infinity, so they cannot be ranked")
    if kept in (0, m):
        return np.full_like(array, kept > 0)
    magnitudes = np.abs(array if array.dtype == np.float32 else array.astype(np.float64))
    with _paddle.eager_mode():
        mask = pattern_for(algorithm, n, m).mask(layout.to_matrices(paddle.to_tensor(magnitudes)))
        return layout.to_stored(mask).numpy().astype(array.dtype)


def check_sparsity(
    tensor: ArrayLike, func_name: CheckMethod = CheckMethod.CHECK_1D, n: int = 2, m: int = 4
) -> bool:
    """Whether `tensor` is n:m sparse. The arguments and errors are as for `create_mask`."""
    is_1d = _enum_member(CheckMethod, func_name, "func_name") is CheckMethod.CHECK_1D
    algorithm = MaskAlgo.MASK_1D if is_1d else MaskAlgo.MASK_2D_BEST
    support = _as_array(tensor) != 0
    layout, kept = _layout_of(support), kept_by(algorithm, n, m)
    if kept in (0, m):
        return bool(kept or not support.any())
    with _paddle.eager_mode():
        return pattern_for(algorithm, n, m).fits(layout.to_matrices(paddle.to_tensor(support)))


def _as_array(values: object) -> NDArray[Any]:
    """Convert a tensor or an array-like to a NumPy array. Raise if it is empty or not numeric."""
    array = to_array(values) if isinstance(values, paddle.Tensor) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected an array or a tensor of numbers, got {type(values).__name__}")
    if not array.size:
        raise ValueError(f"expected values, got an empty array of shape {list(array.shape)}")
    return array


def _as_matrix(values: object) -> NDArray[Any]:
    """Convert `values` to a numeric NumPy array. Raise unless it has two axes."""
    array = _as_array(values)
    if array.ndim != 2:
        raise ValueError(f"mat must be a matrix, got shape {list(array.shape)}")
    return array


def _layout_of(array: NDArray[Any]) -> Layout:
    """Return ASP's layout for an array: groups run along the last axis, or the third of four."""
    if not 1 <= array.ndim <= 4:
        raise ValueError(f"tensor must have one to four axes, got shape {list(array.shape)}")
    return Layout.along(array.shape, min(array.ndim - 1, 2))


def _enum_member(cls: type[_Member], value: object, argument: str) -> _Member:
    """Return the member of the enum `cls` that has the same value as the enum member `value`."""
    # Compare by value, so that members of Paddle's own enums are accepted too.
    for member in cls:
        if isinstance(value, Enum) and value.value == member.value:
            return member
    raise TypeError(f"{argument} must be a member of {cls.__name__}, got {value!r}")
