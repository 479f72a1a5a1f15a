"""Turning a Linear or a Conv2D into one that runs on its packed weight."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from ... import _paddle
from ..._paddle import custom
from ..._paddle.operators import Value, is_float32, is_value, value_of
from ..._utils.arrays import Array
from ...calibration.samples import groups_of
from ...model.layer_types import PACKED, is_lora_linear, layouts_of
from . import operators, packing
from .building import load_kernels
from .packed_state import PackedBuffers
from .saving import fuse_when_saved

_CONVERTIBLE: tuple[type[nn.Layer], ...] = (nn.Linear, nn.Conv2D, *_paddle.torch_style_linears())


class Kernel:
    """The settings of a sparse layer's operator: everything except its tensors.

    This is not a dataclass, because Paddle's SOT tracer cannot call the methods of one.
    """

    def __init__(self, attributes: dict[str, Any], border: dict[str, Any] | None) -> None:
        self.attributes = attributes
        self.border = border  # arguments of `pad`, for padding that is not zeros

    @paddle.jit.not_to_static
    @_paddle.hidden_from_sot
    def run(self, x: Any, packed: Any, bias: Any) -> Any:
        """Run the sparse operator on `x` with a packed weight and an optional bias."""
        if not (_paddle.is_eager(x) or is_value(x)):
            raise TypeError(f"a sparse layer's input must be a tensor, got {type(x).__name__}")
        if not _paddle.is_eager(x):
            self._check_traced(value_of(x))
        if self.border:
            x = nn.functional.pad(x, **self.border)
        if _paddle.is_eager(x) and x.stop_gradient and paddle.is_grad_enabled():
            # Make the input need a gradient, so that `backward` raises instead of doing nothing.
            x = x.detach()
            x.stop_gradient = False
        operands, steps = ([packed], []) if bias is None else ([packed, bias], ["add"])
        return custom.run(*operators.layer(x, operands, self.attributes, steps))

    @paddle.jit.not_to_static
    @_paddle.hidden_from_sot
    def run_as(self, layer: nn.Layer, x: Any, packed: Any, bias: Any) -> Any:
        """Run the operator for a converted layer, in float32 even if the layer has been cast."""
        name = str(_paddle.cast_dtype(layer) or getattr(x, "dtype", None)).lower()
        if not name.endswith(("16", "float64", "fp64")):
            return self.run(x, packed, bias)
        bias = None if bias is None else bias.astype("float32")
        return self.run(x.astype("float32"), packed, bias).astype(x.dtype)

    def _check_traced(self, x: Value) -> None:
        """Raise ValueError for an input that the operator would refuse only once it is served."""
        inputs, axis = self.attributes["inputs"], -1 if self.attributes["channels_last"] else 1
        has_axes = len(x.shape) == 4 if self.attributes["window"] else len(x.shape) > 0
        if not (is_float32(x) and has_axes and x.shape[axis] in (inputs, -1)):
            raise ValueError(
                f"this sparse layer needs float32 with {inputs} inputs along axis {axis}, got "
                f"{x.live.dtype} of shape {list(x.shape)}"
            )


class Packed(nn.Layer):
    """A layer that runs on a packed weight.

    A converted layer's class has two bases: this class first, and then the layer's original class.
    """

    def forward(self, x: Tensor | None = None, input: Tensor | None = None) -> Tensor:
        # Conv2D names its argument `x`, and Linear `input`.
        x = input if x is None else x
        return self._sparse_kernel.run_as(self, x, self.weight_packed, self.bias)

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
        # The class is created at run time, so pickle cannot find it by name.
        return _blank, (type(self).__bases__[1],), vars(self)


def _packed_class(dense: type[nn.Layer]) -> type[nn.Layer]:
    """Create the class of a converted layer, from `Packed` and the original class `dense`."""
    return type(f"Packed{dense.__name__}", (Packed, dense), {})


def _blank(dense: type[nn.Layer]) -> nn.Layer:
    """Load the kernels, and return an empty packed layer for unpickling. Pickles name this."""
    load_kernels()
    fuse_when_saved()
    return object.__new__(_packed_class(dense))


def why_unconvertible(layer: nn.Layer, attribute: str) -> str | None:
    """Return why no sparse kernel can replace this layer, or None if one can."""
    base = next((cls for cls in _CONVERTIBLE if isinstance(layer, cls)), None)
    if base is None or attribute != "weight":
        return "only Linear and Conv2D have sparse kernels"
    if is_lora_linear(layer):
        if not layer.merged:
            return "has a LoRA adapter; merge() it first"
    elif getattr(layer.forward, "__func__", None) is not base.forward:
        return "has a forward of its own"
    if layer.weight.dtype != paddle.float32:
        return "only float32 has sparse kernels"
    return None


def matrices_of(layer: nn.Layer) -> Array:
    """Return a layer's weight as the matrices that `packing` takes."""
    return layouts_of(layer)["weight"].to_matrices(layer.weight.detach()).numpy()


def is_depthwise(layer: nn.Layer) -> bool:
    """Whether a layer is a convolution that the depthwise kernel can run."""
    is_grouped = groups_of(layer) > 1 and not _paddle.is_channels_last(layer)
    return is_grouped and layer.weight.shape[1] == 1


def pack_weight(layer: nn.Layer) -> Tensor:
    """Return a layer's weight packed for a float32 kernel, as a `uint8` tensor."""
    pack = packing.pack_depthwise if is_depthwise(layer) else packing.pack
    return paddle.to_tensor(pack(matrices_of(layer), groups_of(layer)))


def pack_int8(layer: nn.Layer, moments: Array | None = None) -> Tensor:
    """Return a layer's weight packed for the int8 kernel, or raise ValueError with the obstacle."""
    packed = packing.pack_int8(matrices_of(layer), groups_of(layer), moments)
    return paddle.to_tensor(packed)


def kernel_for(layer: nn.Layer) -> Kernel:
    """Return a `Kernel` with the sizes and convolution settings of a dense layer."""
    _, rows, channels = layouts_of(layer)["weight"].stack
    sizes = {"inputs": groups_of(layer) * channels, "outputs": groups_of(layer) * rows}
    if not isinstance(layer, nn.Conv2D):
        return Kernel({**sizes, "window": [], "channels_last": True}, None)
    conv = _paddle.conv_settings(layer)
    padding = conv.padding or [(operators.SAME_PADDING,) * 2] * 2
    axes = zip(layer.weight.shape[2:], conv.stride, conv.dilation, padding)
    window = [int(number) for *steps, sides in axes for number in (*steps, *sides)]
    return Kernel({**sizes, "window": window, "channels_last": conv.channels_last}, conv.border)


def convert(layer: nn.Layer, packed: Tensor) -> None:
    """Convert a dense layer to one that runs on the weight `packed`.

    The change is in place, so the layer keeps its hooks, its attributes and every reference to it.
    """
    fuse_when_saved()
    layer._sparse_kernel = kernel_for(layer)
    vars(layer).pop("forward", None)  # from `mask_adapters`
    del layer.weight
    layer.register_buffer(PACKED, packed)
    buffers = PackedBuffers(_paddle.own_buffers(layer))
    _paddle.set_tables(layer, _paddle.own_parameters(layer), buffers)
    layer.__class__ = _packed_class(type(layer))


def damage(layer: nn.Layer) -> str | None:
    """Return a message if a converted layer's packed weight is damaged, and otherwise None."""
    packed = getattr(layer, PACKED)
    intact = packed.dtype == paddle.uint8 and packing.is_intact(packed.numpy())
    return None if intact else "the packed weight is damaged"
