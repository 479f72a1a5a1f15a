"""Eager tensors' memory, devices and gradients."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import prod
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .private import PrivateModule

_C_ops = PrivateModule("paddle._C_ops", "masking weights")
core = PrivateModule("paddle.base.core", "masking weights")
framework = PrivateModule("paddle.base.framework", "masking weights")
dygraph = PrivateModule("paddle.base.dygraph.base", "pruning static programs")

_NUMPY_DTYPES = {
    paddle.bool: "bool",
    paddle.bfloat16: "uint16",
    paddle.float16: "float16",
    paddle.float32: "float32",
    paddle.float64: "float64",
}


def alias(tensor: Tensor) -> Tensor:
    """Return a tensor on the same memory whose in-place writes autograd does not see.

    `detach()` shares the version counter, so a write through it would fail the backward pass of
    a layer that is called twice.
    """
    other = Tensor()
    other.get_tensor()._share_data_with(tensor.get_tensor())
    return other


def copy_beside(values: Any, tensor: Tensor) -> Tensor:
    """Copy an array or a tensor to the device of `tensor`."""
    if isinstance(values, Tensor):
        return values.detach()._copy_to(tensor.place, True)
    return paddle.to_tensor(values, place=tensor.place)


def as_words(tensor: Tensor, dtype: Any) -> Tensor:
    """`tensor.view(dtype)`, less the Python around it, which shows in a training step."""
    return _C_ops.view_dtype(tensor, dtype)


def and_into(words: Tensor, others: Tensor) -> None:
    """`words.bitwise_and_(others)`, likewise."""
    _C_ops.bitwise_and_(words, others)


def host_memory(tensor: Tensor) -> Any:
    """The bytes of a contiguous CPU tensor, without a copy; none for a tensor on another device."""
    if not tensor.place.is_cpu_place():
        return b""
    size = prod(tensor.shape) * tensor.element_size()
    return (ctypes.c_char * size).from_address(tensor.data_ptr())


def host_array(tensor: Tensor) -> NDArray[Any]:
    """`tensor.numpy()`, with bfloat16 as its bits; on a CPU it may be the tensor's own memory."""
    dtype = _NUMPY_DTYPES.get(tensor.dtype)
    if dtype and 0 not in tensor.shape and tensor.place.is_cpu_place() and tensor.is_contiguous():
        memory = host_memory(tensor)
        memory.owner = alias(tensor)
        return np.frombuffer(memory, dtype).reshape(tensor.shape)
    return np.array(tensor.numpy(), order="C")


@contextmanager
def writing_to(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """An array whose contents the tensor takes on, unseen by autograd and by any mask."""
    array = host_array(tensor)
    yield array
    if array.flags.owndata:
        type(tensor).set_value(tensor, array)


def is_eager(variable: object) -> bool:
    """Whether this is a tensor, not a value in a program; `paddle.Tensor` may mean either."""
    return isinstance(variable, core.eager.Tensor)


def has_values(tensor: Tensor) -> bool:
    """Whether `tensor` holds one plain array: not lazy, released, sparse or distributed."""
    return tensor._is_initialized() and tensor.is_dense()


def has_views() -> bool:
    """Whether `Tensor.view` works; a flag can turn it off."""
    return core.globals()["FLAGS_use_stride_kernel"]


def as_buffer(values: Tensor, name: str) -> Tensor:
    """Wrap `values` in a frozen tensor that accepts attributes, as 2.6's plain ones do not."""
    buffer = framework.EagerParamBase(
        values.shape, values.dtype, name=paddle.utils.unique_name.generate(name), trainable=False
    )
    buffer.get_tensor()._share_data_with(values.get_tensor())
    return buffer


def add_gradient_hook(weight: Tensor, hook: Callable[[Tensor], Tensor]) -> int:
    """Hook the gradient of `weight`, even a frozen one, which `register_hook` refuses."""
    frozen = weight.stop_gradient
    weight.stop_gradient = False
    try:
        return weight._register_grad_hook(hook)
    finally:
        weight.stop_gradient = frozen


def remove_gradient_hook(weight: Tensor, hook_id: int) -> None:
    weight._remove_grad_hook(hook_id)


def gradients(weight: Tensor) -> list[Tensor]:
    """The gradient accumulated so far, and its float32 twin under `master_grad` training."""
    found = (weight._grad_ivar(), getattr(weight, "main_grad", None))
    return [grad for grad in found if grad is not None]


@contextmanager
def computing_on(tensor: Tensor) -> Iterator[None]:
    """Run ops on the device of `tensor`, without autograd and without AMP's casts.

    Not for forward passes: the current device is process-wide, and threads would mix it up.
    """
    elsewhere = not tensor.place._equals(framework._current_expected_place())
    device = framework._dygraph_place_guard(tensor.place) if elsewhere else nullcontext()
    with device, paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        yield


def eager_mode() -> AbstractContextManager[Any]:
    """Run ops at once, even after `paddle.enable_static()`."""
    return nullcontext() if paddle.in_dynamic_mode() else dygraph.guard()


def device_memory(tensor: Tensor) -> int | None:
    """The bytes of the GPU that holds `tensor`; None on any other device."""
    if not tensor.place.is_gpu_place():
        return None
    return paddle.device.cuda.get_device_properties(tensor.place.gpu_device_id()).total_memory
