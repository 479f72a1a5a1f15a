"""Eager tensors' memory, devices and gradients."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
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

_CPU = paddle.CPUPlace()
_NUMPY_DTYPES = {
    paddle.bool: "bool",
    paddle.bfloat16: "uint16",
    paddle.float16: "float16",
    paddle.float32: "float32",
    paddle.float64: "float64",
}


def local_values(tensor: Tensor) -> Tensor:
    """Return this rank's values of a distributed tensor, without a copy; any other tensor as is.

    An operator that meets a distributed tensor makes its other inputs distributed too, in place.
    """
    return tensor._local_value() if _is_distributed(tensor) else tensor


def _is_distributed(tensor: object) -> bool:
    """Whether `tensor` is an eager tensor on an auto-parallel process mesh."""
    return isinstance(tensor, core.eager.Tensor) and tensor.is_dist()


def is_sharded(tensor: Tensor) -> bool:
    """Whether `tensor` is a distributed tensor of which each rank holds only a slice."""
    return _is_distributed(tensor) and any(part.is_shard() for part in tensor.placements)


def alias(tensor: Tensor) -> Tensor:
    """Return a tensor that shares memory with `tensor`, and whose writes autograd does not see.

    `detach()` shares the version counter, so a write through it would fail the backward pass of
    a layer that is called twice.
    """
    # Not `Tensor()`, which leaks a list at every call on Paddle 3.
    other = _C_ops.empty([0], paddle.float32, _CPU)
    replace_memory(other, local_values(tensor))
    return other


def copy_beside(values: Any, tensor: Tensor) -> Tensor:
    """Copy an array or a tensor to the device of `tensor`."""
    if isinstance(values, Tensor):
        return local_values(values).detach()._copy_to(tensor.place, True)
    return paddle.to_tensor(values, place=tensor.place)


def as_words(tensor: Tensor, dtype: Any) -> Tensor:
    """Return `tensor.view(dtype)`, bypassing Python overhead that would slow a training step."""
    return _C_ops.view_dtype(tensor, dtype)


def and_into(words: Tensor, others: Tensor) -> None:
    """Compute `words &= others` in place, bypassing the Python overhead of `bitwise_and_`."""
    _C_ops.bitwise_and_(words, others)


def host_memory(tensor: Tensor) -> Any:
    """Return a writable view of a contiguous CPU tensor's bytes, or `b""` on another device."""
    if not tensor.place.is_cpu_place():
        return b""
    size = prod(tensor.shape) * tensor.element_size()
    return (ctypes.c_char * size).from_address(tensor.data_ptr())


def host_array(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor as a NumPy array, with bfloat16 as raw bits.

    For a CPU tensor, the array may share the tensor's memory.
    """
    tensor, dtype = local_values(tensor), _NUMPY_DTYPES.get(tensor.dtype)
    if dtype and 0 not in tensor.shape and tensor.place.is_cpu_place() and tensor.is_contiguous():
        memory = host_memory(tensor)
        memory.owner = alias(tensor)
        return np.frombuffer(memory, dtype).reshape(tensor.shape)
    return np.array(tensor.numpy(), order="C")


@contextmanager
def writing_to(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """Yield a NumPy array of a tensor's values, and store any changes to it in the tensor.

    The write bypasses autograd and any mask.
    """
    array = host_array(tensor)
    yield array
    if array.flags.owndata:
        type(tensor).set_value(tensor, array)


def is_eager(variable: object) -> bool:
    """Whether `variable` is an eager tensor, not a program value. `paddle.Tensor` can be either."""
    return isinstance(variable, core.eager.Tensor)


def has_values(tensor: Tensor) -> bool:
    """Whether this rank holds `tensor` as one plain array: not lazy, freed, sparse or sharded."""
    local = local_values(tensor)
    return local._is_initialized() and local.is_dense() and not is_sharded(tensor)


def has_views() -> bool:
    """Whether `Tensor.view` works. `FLAGS_use_stride_kernel` can turn it off."""
    return core.globals()["FLAGS_use_stride_kernel"]


def takes_cpu_paths(tensor: Tensor) -> bool:
    """Whether to use the code that is tuned for a CPU, and not that for an accelerator.

    The CPU code needs views, so `FLAGS_use_stride_kernel=0` runs the other branch on a CPU.
    """
    return tensor.place.is_cpu_place() and has_views()


def as_buffer(values: Tensor, name: str) -> Tensor:
    """Wrap `values`, without a copy, in a frozen tensor that accepts Python attributes.

    Plain tensors in Paddle 2.6 do not accept attributes.
    """
    buffer = framework.EagerParamBase(
        values.shape, values.dtype, name=paddle.utils.unique_name.generate(name), trainable=False
    )
    replace_memory(buffer, values)
    return buffer


def local_copies(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """Return an ordinary copy of each replicated distributed tensor, by the original's id."""
    copies = {}
    for tensor in tensors:
        if _is_distributed(tensor) and has_values(tensor):
            copies[id(tensor)] = as_buffer(alias(tensor).clone(), tensor.name)
            copies[id(tensor)].stop_gradient = tensor.stop_gradient
    return copies


def replace_memory(tensor: Tensor, values: Tensor) -> None:
    """Make `tensor`, and every other handle to it, use the memory and strides of `values`."""
    tensor.get_tensor()._share_data_with(values.get_tensor())


def add_gradient_hook(weight: Tensor, hook: Callable[[Tensor], Tensor]) -> int:
    """Add a gradient hook to `weight`, and return the hook's id.

    Unlike `register_hook`, this also accepts a frozen weight.
    """
    frozen = weight.stop_gradient
    weight.stop_gradient = False
    try:
        return weight._register_grad_hook(hook)
    finally:
        weight.stop_gradient = frozen


def remove_gradient_hook(weight: Tensor, hook_id: int) -> None:
    weight._remove_grad_hook(hook_id)


def gradients(weight: Tensor) -> list[Tensor]:
    """Return a weight's accumulated gradient and its float32 `main_grad` copy, where they exist.

    The copy exists only in `master_grad` training.
    """
    found = (weight._grad_ivar(), getattr(weight, "main_grad", None))
    return [grad for grad in found if grad is not None]


@contextmanager
def computing_on(tensor: Tensor) -> Iterator[None]:
    """Run ops on the device of `tensor`, without autograd and without AMP's casts.

    Not for forward passes: the current device is process-wide, so threads would race on it.
    """
    with on_device_of(tensor), paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        yield


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which the device of `tensor` is the current one, for all threads."""
    is_current = tensor.place._equals(framework._current_expected_place())
    return nullcontext() if is_current else framework._dygraph_place_guard(tensor.place)


def adopt_current_device() -> None:
    """Move a new thread from device 0 to the current device, before its first operator."""
    paddle.in_dynamic_mode()  # on 2.6 this gives the thread the tracer, and with it the device


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make a GPU multiply in full float32. By default it may keep only 10 bits of mantissa."""
    with ExitStack() as restore:
        for library in ("cublas", "cudnn"):
            # Paddle 2.6 has a switch for each library, later versions a flag, and CPU builds none.
            with suppress(ImportError):
                switch = getattr(core, f"set_{library}_switch")
                restore.callback(switch, getattr(core, f"get_{library}_switch")())
                switch(False)
            with suppress(ValueError):
                flag = f"FLAGS_{library}_allow_tf32"
                restore.callback(paddle.set_flags, paddle.get_flags(flag))
                paddle.set_flags({flag: False})
        yield


def eager_mode() -> AbstractContextManager[Any]:
    """Return a context in which ops run eagerly, even after `paddle.enable_static()`."""
    return nullcontext() if paddle.in_dynamic_mode() else dygraph.guard()


def device_memory(tensor: Tensor) -> int | None:
    """Return the total memory in bytes of the GPU that holds `tensor`, or None if not on a GPU."""
    if not tensor.place.is_gpu_place():
        return None
    return paddle.device.cuda.get_device_properties(tensor.place.gpu_device_id()).total_memory
