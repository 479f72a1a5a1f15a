"""Reading the user's calibration `data` into a list of batches, in a single pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .._utils.tensors import FLOAT_DTYPES, widened
from ..model.examples import as_tensors, tensors_in


def read_batches(data: Any, model: nn.Layer) -> list[Any]:
    """Return a copy of each batch of `data` as tensors. Raise for a wrong type, NaN or no data."""
    kind = type(data).__name__
    if isinstance(data, (np.ndarray, paddle.Tensor, Mapping)):
        raise TypeError(f"data must be an iterable of batches, got one {kind}; write data=[batch]")
    if isinstance(data, paddle.io.Dataset) and not isinstance(data, paddle.io.IterableDataset):
        raise TypeError(f"data must yield batches, and a {kind} yields samples; use a DataLoader")
    if isinstance(data, (str, bytes)) or not any(
        hasattr(data, n) for n in ("__iter__", "__getitem__")
    ):
        raise TypeError(f"data must be an iterable of batches, got {kind}")
    batches = []
    for index, item in enumerate(data):
        # A copy, since a generator may fill the same buffer again.
        batches.append(as_tensors(item, model))
        # Infinity is allowed: attention masks hold it.
        floats = (tensor for tensor in tensors_in(batches[-1]) if tensor.dtype in FLOAT_DTYPES)
        if any(bool(widened(tensor).isnan().any()) for tensor in floats):
            raise ValueError(f"batch {index} of data holds NaN")
    if not batches:
        raise ValueError("data holds no batches; if it is a generator, it may have been used up")
    return batches
