"""Which parameters of which layer types can be pruned, and along which axis."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Callable

from paddle import nn

from .. import _paddle
from .._paddle import parallel
from .._paddle.private import is_instance_of, paddle_class_name
from .._paddle.recurrent import FUSED_RECURRENT
from .._utils.arguments import checked_int
from ..patterns.layout import Layout

# Gives the layout of one weight, from its layer and its shape.
_LayoutRule = Callable[[nn.Layer, Sequence[int]], Layout]

CONVOLUTIONS = (nn.Conv1D, nn.Conv2D, nn.Conv3D)
TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
LINEARS: tuple[type[nn.Layer], ...] = (nn.Linear, *_paddle.torch_style_linears())
FUSED_LINEAR = "FusedLinear"
TIED = "tied to an embedding"
LOOKED_UP = "embedding table: looked up, not multiplied"
WAS_TIED = "_sparse_layers_was_tied"  # marks a loaded head that has a copy of an embedding
FROM_PROGRAM = "_sparse_layers_from_program"  # marks the result of `load_program`
REORDERINGS = "_sparse_layers_reorderings"  # how often `permute_channels` has changed a model
FROM_JIT_LOAD = "paddle.jit.load gives no layers to work on; open the files with load_program"
PACKED = "weight_packed"  # the buffer that `accelerate` puts in place of a weight
_FEWEST_CHANNELS = 4


def _axis_rule(axis: int) -> _LayoutRule:
    """Return a layout rule for a weight whose reduction axis is `axis`."""

    def rule(layer: nn.Layer, shape: Sequence[int]) -> Layout:
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"registered axis {axis} does not exist in shape {list(shape)}")
        return Layout.along(shape, axis % len(shape))

    return rule


def _convolution_layout(layer: nn.Layer, shape: Sequence[int]) -> Layout:
    """Return the layout of a convolution's weight, which may be grouped or transposed."""
    groups = _paddle.conv_groups(layer)
    return Layout.convolution(shape, groups, transposed=isinstance(layer, TRANSPOSED))


def _fused_linear_layout(layer: nn.Layer, shape: Sequence[int]) -> Layout:
    """Return the layout of a `FusedLinear` weight, which may be stored transposed."""
    return Layout.along(shape, 1 if layer.transpose_weight else 0)


def _recurrent_rules(layer: nn.Layer) -> dict[str, _LayoutRule]:
    """Return a rule for each weight that a fused recurrent layer shares with one of its cells."""
    cells = [_paddle.own_parameters(cell) for cell in layer.sublayers()]
    # By identity, since the layer's own names are out of step if it has projections.
    weights = {id(cell[name]) for cell in cells for name in ("weight_ih", "weight_hh") if cell}
    parameters = _paddle.own_parameters(layer).items()
    return {name: _axis_rule(1) for name, own in parameters if id(own) in weights}


# Keyed by class, or by class name for the classes that lie outside Paddle's stable API.
_BUILT_IN: dict[type | str, dict[str, _LayoutRule]] = {
    **{cls: {"weight": _axis_rule(0)} for cls in (nn.Linear, *parallel.LINEARS)},
    FUSED_LINEAR: {"weight": _fused_linear_layout},
    **{cls: {"weight": _axis_rule(1)} for cls in _paddle.torch_style_linears()},
    **{cls: {"weight": _convolution_layout} for cls in CONVOLUTIONS + TRANSPOSED},
}
_registered: weakref.WeakKeyDictionary[type, dict[str, _LayoutRule]] = weakref.WeakKeyDictionary()


def register_layer(cls: type[nn.Layer], weights: Mapping[str, int]) -> None:
    """Register the prunable weights of a layer type and of all its subclasses.

    Args:
        cls: A subclass of `paddle.nn.Layer`. Registering it again replaces its entry.
        weights: For each parameter to prune, its attribute name and its reduction axis: the axis
            that is summed over in forward. These add to, or override, those of a base class.

    Raises:
        TypeError: If `cls` is not a layer class, or `weights` does not map names to axes.
        ValueError: If `weights` is empty, or names a parameter of a sublayer.

    Example:
        >>> register_layer(paddle.nn.LSTMCell, weights={"weight_ih": 1, "weight_hh": 1})
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Layer)):
        raise TypeError(f"register_layer needs a subclass of paddle.nn.Layer, got {cls!r}")
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise TypeError(f'weights must map names to axes, such as {{"weight": 0}}, got {weights!r}')
    if not weights or any("." in name for name in weights):
        raise ValueError(f"weights must name parameters of {cls.__name__} itself, got {weights!r}")
    _registered[cls] = {
        name: _axis_rule(checked_int(axis, f'the axis of "{name}"'))
        for name, axis in weights.items()
    }


def is_linear(layer: nn.Layer) -> bool:
    """Whether `layer` is one of Paddle's Linear types: plain, fused or tensor-parallel."""
    return isinstance(layer, LINEARS) or is_instance_of(layer, FUSED_LINEAR, *parallel.LINEARS)


def is_lora_linear(layer: nn.Layer) -> bool:
    """Whether `layer` is the plain `LoRALinear` of PaddleNLP or PaddleFormers."""
    return isinstance(layer, nn.Linear) and type(layer).__name__ == "LoRALinear"


def is_embedding(layer: nn.Layer) -> bool:
    """Whether `layer` is an embedding, plain or tensor-parallel."""
    return isinstance(layer, nn.Embedding) or is_instance_of(layer, parallel.EMBEDDING)


def layouts_of(layer: nn.Layer) -> dict[str, Layout]:
    """Return the layout of each prunable parameter that `layer` itself holds, by name."""
    rules = _recurrent_rules(layer) if isinstance(layer, FUSED_RECURRENT) else {}
    for cls in reversed(type(layer).__mro__):
        rules |= _BUILT_IN.get(cls) or _BUILT_IN.get(paddle_class_name(cls) or cls, {})
        rules |= _registered.get(cls, {})
    return {
        name: rules[name](layer, weight.shape)
        for name, weight in _paddle.own_parameters(layer).items()
        if name in rules and weight is not None
    }


def registered_names(layer: nn.Layer) -> list[str]:
    """Return the weight names given to `register_layer` for this layer's class and base classes."""
    return [name for cls in type(layer).__mro__ for name in _registered.get(cls, ())]


def missing_weights(layer: nn.Layer) -> list[str]:
    """Return the registered weight names that are not parameters of `layer`, probably misspelt."""
    parameters = _paddle.own_parameters(layer)
    return [
        name
        for name in registered_names(layer)
        # An optional weight may be None.
        if name not in parameters
        and getattr(layer, name, True) is not None
        and not any(_reparametrised_name(layer, other) == name for other in parameters)
    ]


def why_unmaskable(layer: nn.Layer) -> str | None:
    """Return the reason why this layer's weights cannot be masked, even if registered, or None."""
    if _paddle.has_row_gradients(layer):
        return "an embedding with sparse=True has gradients that cannot be masked"
    return None


def why_unsupported(layer: nn.Layer, name: str) -> str:
    """Return the reason why the layer's weight `name`, which has no layout, is not pruned."""
    if _reparametrised_name(layer, name):
        return "reparametrised by weight_norm or spectral_norm; remove that first"
    if is_embedding(layer):
        return LOOKED_UP
    if isinstance(layer, nn.RNNCellBase):
        return "recurrent cell; register_layer can add its type"
    if _paddle.is_from_jit_load(layer):
        return FROM_JIT_LOAD
    return f"unknown weight of {type(layer).__name__}; register_layer can add it"


def why_dense_by_default(layer: nn.Layer, layout: Layout) -> str | None:
    """Return the reason why a prunable layer stays dense unless it is forced, or None."""
    if vars(layer).get(WAS_TIED):
        return TIED
    if isinstance(layer, FUSED_RECURRENT):
        return "recurrent layer"
    if not isinstance(layer, CONVOLUTIONS + TRANSPOSED):
        return None
    return why_convolution_dense(layout, _paddle.conv_groups(layer))


def has_packed_layers(model: nn.Layer) -> bool:
    """Whether any layer of `model` runs on the sparse CPU kernels."""
    return any(PACKED in _paddle.own_buffers(layer) for layer in model.sublayers(include_self=True))


def why_convolution_dense(layout: Layout, groups: int) -> str | None:
    """Return the reason why a convolution stays dense unless it is forced, or None."""
    inputs = layout.stack[2]
    if groups > 1 and inputs == 1:
        return "depthwise convolution"
    if groups * inputs < _FEWEST_CHANNELS:
        return f"fewer than {_FEWEST_CHANNELS} input channels"
    return None


def _reparametrised_name(layer: nn.Layer, name: str) -> str | None:
    """Return the attribute that `weight_norm` or `spectral_norm` computes from parameter `name`.

    For example, `weight_g` gives `weight`. Any other parameter gives None.
    """
    stem, _, suffix = name.rpartition("_")
    computed = stem not in _paddle.own_parameters(layer) and hasattr(layer, stem)
    return stem if suffix in ("g", "v", "orig") and computed else None
