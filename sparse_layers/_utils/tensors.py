"""Small tensor helpers that work for every weight dtype; a CPU has few half-precision kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .. import _paddle

FLOAT_DTYPES = (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64)


def widened(tensor: Tensor) -> Tensor:
    """Return `tensor` as float32, or as float64 where float32 could round it."""
    wide = tensor.dtype in (paddle.float64, paddle.int32, paddle.int64)
    dtype = paddle.float64 if wide else paddle.float32
    tensor = _paddle.local_values(tensor)
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def array_dtype(tensor: Tensor) -> str:
    """Return the NumPy dtype name for a weight; float32 for bfloat16, which NumPy lacks."""
    return {paddle.float16: "float16", paddle.float64: "float64"}.get(tensor.dtype, "float32")


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Copy `tensor` to a NumPy array. Bfloat16 becomes float32, since `.numpy()` gives raw bits."""
    return (widened(tensor) if tensor.dtype == paddle.bfloat16 else tensor).numpy()


def magnitude(weight: Tensor) -> Tensor:
    """Return the absolute values of `weight`, in float32 or float64."""
    return widened(weight).abs()


def nonzero(tensor: Tensor) -> Tensor:
    """Return a bool tensor that is true wherever `tensor` is not zero. NaN counts as non-zero."""
    return tensor if tensor.dtype == paddle.bool else widened(tensor).astype("bool")


def count(flags: Tensor) -> int:
    """Return the number of true values in a bool tensor."""
    return int(count_on_device(flags))


def count_on_device(flags: Tensor) -> Tensor:
    """Return the number of true values as a tensor, without a device sync."""
    # In batches, since Paddle sums bools by way of an int64 copy.
    counts = [part.sum() for part in batches(flags.reshape([-1]))] or [flags.sum()]
    return sum(counts[1:], counts[0])


def is_finite(tensor: Tensor) -> bool:
    return bool(widened(tensor).isfinite().all())


def batch_size(tensor: Tensor) -> int:
    """Return how many values of `tensor` to process at a time.

    On a CPU, small pieces keep their temporaries in the cache. An accelerator pays for each
    operator that is launched, so there the pieces only bound the working memory.
    """
    return 2**19 if _paddle.takes_cpu_paths(tensor) else 2**26


def batches(tensor: Tensor, values: int | None = None) -> list[Tensor]:
    """Split `tensor` along axis 0 into pieces of about `values` elements, or `batch_size`."""
    rows = max(1, (values or batch_size(tensor)) // prod(tensor.shape[1:]))
    return [tensor[start : start + rows] for start in range(0, tensor.shape[0], rows)]


def exceeds(flags: Tensor, allowed: Tensor) -> bool:
    """Whether `flags` is true anywhere that `allowed` is not."""
    return bool((flags & ~allowed).any())


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Overwrite `tensor` with `values` in place, outside autograd."""
    paddle.assign(values.detach(), _paddle.alias(tensor))


@contextmanager
def holding(changes: Iterable[tuple[Tensor | None, Tensor | None]]) -> Iterator[None]:
    """Inside the block, each tensor that is given holds other values."""
    with ExitStack() as stack:
        for tensor, values in changes:
            if tensor is not None and values is not None:
                stack.callback(overwrite, tensor, tensor.detach().clone())
                overwrite(tensor, values)
        yield
