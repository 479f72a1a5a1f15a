"""An example: whatever a model is called with, as the user gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .._utils.copying import deep_copy
from .._utils.tensors import FLOAT_DTYPES


def arguments_of(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split an example into the positional and keyword arguments of a model call."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if isinstance(example, (tuple, list)) else (example,), {}


def as_tensors(example: Any, model: nn.Layer) -> Any:
    """Return a copy of `example` with its arrays converted to tensors.

    The model may safely change the copy in place. Float64 arrays get the model's float dtype.
    """
    dtype = next((p.dtype for p in model.parameters() if p.dtype in FLOAT_DTYPES), None)
    return _as_tensors(example, dtype)


def is_tensor(value: object) -> bool:
    return isinstance(value, paddle.Tensor)


def is_tensor_or_array(value: object) -> bool:
    return isinstance(value, (paddle.Tensor, np.ndarray))


def tensors_in(value: Any, is_wanted: Callable[[Any], bool] = is_tensor) -> Iterator[Any]:
    """Yield every tensor in `value`, searching nested tuples, lists, mappings and dataclasses."""
    if is_wanted(value):
        yield value
    elif is_dataclass(value) and not isinstance(value, (type, Mapping)):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)], is_wanted)
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, is_wanted)


def _as_tensors(value: Any, dtype: Any) -> Any:
    """Copy a nested value, cloning tensors and converting arrays; float64 arrays get `dtype`."""
    if isinstance(value, paddle.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        tensor = paddle.to_tensor(value)
        # NumPy makes float64 unless it is told otherwise.
        return tensor.astype(dtype) if value.dtype == np.float64 and dtype is not None else tensor
    if isinstance(value, Mapping):
        items = {key: _as_tensors(item, dtype) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return items
        own_type = deep_copy(value)  # whose attributes and methods the model may use
        for key, item in items.items():
            own_type[key] = item
        return own_type
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_as_tensors(item, dtype) for item in value))
    if type(value) in (tuple, list):
        return type(value)(_as_tensors(item, dtype) for item in value)
    return deep_copy(value)  # such as a cache object, which the model appends to


def describe(value: Any) -> str:
    """Describe an example's structure, dtypes and shapes for an error message."""
    if isinstance(value, (np.ndarray, paddle.Tensor)):
        return f"{str(value.dtype).removeprefix('paddle.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (tuple, list)):
        return "(" + ", ".join(map(describe, value[:8])) + (", ...)" if value[8:] else ")")
    return "None" if value is None else type(value).__name__
