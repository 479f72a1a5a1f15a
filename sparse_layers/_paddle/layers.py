"""Access to a layer's private parameter and buffer dicts, hooks and settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from .instances import paddle_frames
from .private import PrivateModule, is_instance_of

_layers_module = PrivateModule(
    "paddle.nn.layer.layers", "asp.add_supported_layer and asp.prune_model"
)

# Paddle numbers hooks from 0 in each process, so -1 never collides, even after unpickling.
_HOOK_KEY = -1


def own_parameters(layer: nn.Layer) -> dict[str, Any]:
    """Return the layer's own mutable dict of parameters, without those of its sublayers."""
    return layer._parameters


def own_buffers(layer: nn.Layer) -> dict[str, Any]:
    """Return the layer's own mutable dict of buffers.

    A buffer that is stored directly in the dict is persistent, and may be of any tensor class.
    """
    return layer._buffers


def set_tables(layer: nn.Layer, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
    """Replace the dicts in which a layer stores its parameters and buffers."""
    vars(layer).update(_parameters=parameters, _buffers=buffers)


def is_built(layer: nn.Layer) -> bool:
    """Whether `Layer.__init__` has run on this object."""
    return "_sub_layers" in vars(layer)


def generated_type_name(cls: type) -> str:
    """Return the prefix of the names that Paddle generates for a class, as `conv2d_transpose`."""
    return _layers_module._convert_camel_to_snake(cls.__name__)


def children(layer: nn.Layer) -> list[tuple[str, nn.Layer]]:
    """Return a layer's `(name, child)` pairs. Unlike `named_children`, keep repeated children."""
    return [(name, child) for name, child in layer._sub_layers.items() if child is not None]


def set_pre_hook(layer: nn.Layer, hook: Callable[..., None]) -> None:
    """Install this library's one forward pre-hook on a layer, replacing any earlier one."""
    layer._forward_pre_hooks[_HOOK_KEY] = hook


def remove_pre_hook(layer: nn.Layer) -> None:
    """Remove the forward pre-hook that `set_pre_hook` installed, if the layer has one."""
    layer._forward_pre_hooks.pop(_HOOK_KEY, None)


def conv_groups(conv: nn.Layer) -> int:
    return conv._groups


def is_channels_last(conv: nn.Layer) -> bool:
    return conv._data_format.endswith("C")


class ConvSettings(NamedTuple):
    """The stride, dilation, padding and data format of a Conv2D."""

    stride: list[int]
    dilation: list[int]
    padding: list[tuple[int, int]] | None  # zeros before and after each axis; None for "SAME"
    border: dict[str, Any] | None  # arguments of a `pad` before the conv; None for zero padding
    channels_last: bool


def conv_settings(conv: nn.Conv2D) -> ConvSettings:
    """Return the settings that Paddle's kernels really use for a Conv2D."""
    sides, dilation, border = conv._updated_padding, conv._dilation, None
    padding = [(n, n) for n in sides] if len(sides) == 2 else list(zip(sides[::2], sides[1::2]))
    same = conv._padding_algorithm == "SAME"
    if same:
        dilation = [1, 1]  # Paddle's kernels ignore dilation with "SAME" padding
    if conv._padding_mode != "zeros":
        pad, mode = conv._reversed_padding_repeated_twice, conv._padding_mode
        border = {"pad": pad, "mode": mode, "data_format": conv._data_format}
    last = is_channels_last(conv)
    return ConvSettings(conv._stride, dilation, None if same else padding, border, last)


def ungrouped_like(conv: nn.Layer, cls: type, weight: Tensor) -> nn.Layer:
    """Return a `cls` with the window of `conv`, but with one group, this weight and no bias."""
    layer: Any = object.__new__(cls)
    vars(layer).update(vars(conv), _groups=1)
    if "_op_type" in vars(layer):
        vars(layer)["_op_type"] = layer._op_type.removeprefix("depthwise_")
    set_tables(layer, {"weight": weight, "bias": None}, {})
    return layer


def post_hooks(layer: nn.Layer) -> dict[int, Any]:
    """Return a layer's live table of forward post-hooks."""
    return layer._forward_post_hooks


def set_post_hooks(layer: nn.Layer, hooks: dict[int, Any]) -> None:
    """Replace a layer's table of forward post-hooks."""
    vars(layer)["_forward_post_hooks"] = hooks


def has_row_gradients(layer: nn.Layer) -> bool:
    """Whether a layer is an Embedding with `sparse=True`, whose gradients hold only some rows."""
    return isinstance(layer, nn.Embedding) and bool(layer._sparse)


def torch_style_linears() -> list[type]:
    """Return Paddle's Linear classes that store `[out, in]` weights: none before Paddle 3.3."""
    linear = getattr(getattr(getattr(paddle, "compat", None), "nn", None), "Linear", None)
    return [linear] if linear else []


def tensors_of(model: nn.Layer) -> list[Tensor]:
    """Return all parameters and buffers of a model."""
    return [*model.parameters(), *model.buffers()]


def tensors_being_loaded() -> list[Tensor] | None:
    """Return the tensors that a running `Layer.set_state_dict` fills; None outside such a call."""
    for frame in paddle_frames():
        if "matched_param_state" in frame.f_code.co_varnames:
            return [tensor for tensor, _ in frame.f_locals.get("matched_param_state", ())]
    return None


def state_being_loaded() -> tuple[nn.Layer, dict[str, Any], bool] | None:
    """Return the arguments of a `Layer.set_state_dict` that has written nothing yet.

    They are the layer, the state, and whether its keys are structured names.
    """
    for frame in paddle_frames():
        found = frame.f_locals if frame.f_code.co_name == "set_state_dict" else {}
        if found.get("matched_param_state") == []:
            return found["self"], found["state_dict"], found["use_structured_name"]
    return None


def is_making_state_dict() -> bool:
    """Whether `Layer.state_dict` has led to this call, as for a checkpoint, not a load or trace."""
    listing = (f for f in paddle_frames() if f.f_code is nn.Layer._state_dict_impl.__code__)
    found = next((frame.f_locals for frame in listing), None)
    return bool(found and found["use_hook"] and not found["include_non_persistable_buffer"])


def is_being_cast() -> bool:
    """Whether a `Layer` method that casts or moves its tensors has led to this call."""
    codes = (nn.Layer._apply.__code__, nn.Layer.astype.__code__)
    return any(frame.f_code in codes for frame in paddle_frames())


def cast_dtype(layer: nn.Layer) -> Any:
    """Return the dtype that a layer was made in or cast to. A move to a device makes it None."""
    return layer._dtype


def is_from_jit_load(layer: object) -> bool:
    """Whether `paddle.jit.load` made this layer. The two IRs have unrelated classes for it."""
    return is_instance_of(layer, "TranslatedLayer", "PirTranslatedLayer")


def leave_out_of_state(layer: nn.Layer, buffers: Iterable[str]) -> None:
    """Keep these buffers of a layer out of its state dict."""
    layer._non_persistable_buffer_names_set.update(buffers)
