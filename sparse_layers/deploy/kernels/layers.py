"""Turning a Linear or a Conv2D into one that runs on its packed weight."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from ... import _paddle
from ..._paddle import custom
from ..._paddle.operators import is_value
from ...model.layer_types import layouts_of
from . import packing, product
from .building import load_kernels

_PACKED = "weight_packed"
_CONVERTIBLE: tuple[type[nn.Layer], ...] = (nn.Linear, nn.Conv2D, *_paddle.torch_style_linears())


class Kernel:
    """All that a sparse layer needs but its tensors. No dataclass: SOT cannot call its methods."""

    def __init__(self, attributes: dict[str, Any], border: dict[str, Any] | None) -> None:
        self.attributes = attributes
        self.border = border  # arguments of `pad`, for padding that is not zeros

    @paddle.jit.not_to_static
    @_paddle.hidden_from_sot
    def run(self, x: Any, packed: Any, bias: Any) -> Any:
        if not (_paddle.is_eager(x) or is_value(x)):
            raise TypeError(f"a sparse layer's input must be a tensor, got {type(x).__name__}")
        if self.border:
            x = nn.functional.pad(x, **self.border)
        if _paddle.is_eager(x) and bias is None and x.stop_gradient and paddle.is_grad_enabled():
            # Otherwise nothing would ask for a gradient, and `backward` would pass in silence.
            x = x.detach()
            x.stop_gradient = False
        values = {"x": x, "packed": packed, "bias": bias, **self.attributes, **product.UNFUSED}
        return custom.run(*product.arguments(values))


class Packed(nn.Layer):
    """The first base of a converted layer's class; the second is the class that it had."""

    def forward(self, x: Tensor | None = None, input: Tensor | None = None) -> Tensor:
        # Conv2D names its argument `x`, and Linear `input`.
        return self._sparse_kernel.run(input if x is None else x, self.weight_packed, self.bias)

    def extra_repr(self) -> str:
        sizes = self._sparse_kernel.attributes
        return f"{sizes['inputs']}, {sizes['outputs']}, bytes={self.weight_packed.shape[0]}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "accelerate has packed this layer's weight, since the example did not read it. Use "
                "the original model, or accelerate with an example that reads it."
            )
        return super().__getattr__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot find the class by its name.
        return _blank, (type(self).__bases__[1],), vars(self)


def _packed_class(dense: type[nn.Layer]) -> type[nn.Layer]:
    return type(f"Packed{dense.__name__}", (Packed, dense), {})


def _blank(dense: type[nn.Layer]) -> nn.Layer:
    load_kernels()
    return object.__new__(_packed_class(dense))


def why_unconvertible(layer: nn.Layer, attribute: str) -> str | None:
    """Say why no kernel can stand in for this layer, if none can."""
    base = next((cls for cls in _CONVERTIBLE if isinstance(layer, cls)), None)
    if base is None or attribute != "weight":
        return "only Linear and Conv2D have sparse kernels"
    if getattr(layer.forward, "__func__", None) is not base.forward:
        return "has a forward of its own"
    if layer.weight.dtype != paddle.float32:
        return "only float32 has sparse kernels"
    return None


def pack_weight(layer: nn.Layer) -> Tensor:
    matrices = layouts_of(layer)["weight"].to_matrices(layer.weight.detach()).numpy()
    return paddle.to_tensor(packing.pack(matrices, _groups(layer)))


def kernel_for(layer: nn.Layer) -> Kernel:
    _, rows, channels = layouts_of(layer)["weight"].stack
    sizes = {"inputs": _groups(layer) * channels, "outputs": _groups(layer) * rows}
    if not isinstance(layer, nn.Conv2D):
        return Kernel({**sizes, "window": [], "channels_last": True}, None)
    conv = _paddle.conv_settings(layer)
    padding = conv.padding or [(product.SAME_PADDING,) * 2] * 2
    axes = zip(layer.weight.shape[2:], conv.stride, conv.dilation, padding)
    window = [int(number) for *steps, sides in axes for number in (*steps, *sides)]
    return Kernel({**sizes, "window": window, "channels_last": conv.channels_last}, conv.border)


def convert(layer: nn.Layer, packed: Tensor) -> None:
    """In place, so that the layer keeps its hooks, its attributes and every reference to it."""
    layer._sparse_kernel = kernel_for(layer)
    del layer.weight
    layer.register_buffer(_PACKED, packed)
    layer.__class__ = _packed_class(type(layer))


def damage(layer: nn.Layer) -> str | None:
    """Say what is wrong with a converted layer's packed weight, if anything is."""
    packed = getattr(layer, _PACKED)
    intact = packed.dtype == paddle.uint8 and packing.is_intact(packed.numpy())
    return None if intact else "the packed weight is damaged"


def _groups(layer: nn.Layer) -> int:
    return _paddle.conv_groups(layer) if isinstance(layer, nn.Conv2D) else 1
