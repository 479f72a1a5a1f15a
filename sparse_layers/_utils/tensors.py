"""Small tensor helpers that work for every weight dtype; a CPU has few half-precision kernels."""

from __future__ import annotations

from math import prod
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor

FLOAT_DTYPES = (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64)


def widened(tensor: Tensor) -> Tensor:
    """Return `tensor` as float32, or as float64 where float32 could round it."""
    wide = tensor.dtype in (paddle.float64, paddle.int32, paddle.int64)
    dtype = paddle.float64 if wide else paddle.float32
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def array_dtype(tensor: Tensor) -> str:
    """The NumPy type for a weight's values; float32 stands in for bfloat16, which NumPy lacks."""
    return {paddle.float16: "float16", paddle.float64: "float64"}.get(tensor.dtype, "float32")


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Copy to the host. `.numpy()` of bfloat16 would give raw bits."""
    return (widened(tensor) if tensor.dtype == paddle.bfloat16 else tensor).numpy()


def magnitude(weight: Tensor) -> Tensor:
    return widened(weight).abs()


def nonzero(tensor: Tensor) -> Tensor:
    """Return a bool tensor that is true wherever `tensor` is not zero; NaN counts."""
    return tensor if tensor.dtype == paddle.bool else widened(tensor).astype("bool")


def count(flags: Tensor) -> int:
    # In batches, since Paddle sums bools by way of an int64 copy.
    return sum(int(part.sum()) for part in batches(flags.reshape([-1])))


def is_finite(tensor: Tensor) -> bool:
    return bool(widened(tensor).isfinite().all())


def batches(tensor: Tensor, values: int = 2**19) -> list[Tensor]:
    """Cut along axis 0 into pieces of about so many values, whose temporaries stay in the cache."""
    rows = max(1, values // prod(tensor.shape[1:]))
    return [tensor[start : start + rows] for start in range(0, tensor.shape[0], rows)]


def exceeds(flags: Tensor, allowed: Tensor) -> bool:
    """Whether `flags` is true anywhere that `allowed` is not."""
    return bool((flags & ~allowed).any())
