"""Adding layers and tensors to a loaded model, under the names that its weights had.

Checkpoints of loaded models are keyed by these names, so the rules here must not change.
"""

from __future__ import annotations

import re
from itertools import count

import paddle
from paddle import Tensor, nn

from .constants import Constant, Role

_WEIGHT_ENDING = re.compile(r"\.(weight|w_0|weight_ih_l0|0\.cell(_fw)?\.weight_ih)$")


class Group(nn.Layer):
    """Holds the members whose names start alike. It is never called."""


def add_layer(model: nn.Layer, weight: Constant, layer: nn.Layer) -> str:
    """Add a layer under the name that its weight suggests, and return that name."""
    parent, path = _free_place(model, _WEIGHT_ENDING.sub("", weight.name))
    parent.add_sublayer(path[-1], layer)
    return ".".join(path)


def add_tensor(model: nn.Layer, constant: Constant) -> str:
    """Add a constant as a parameter if it was trainable, or else a buffer, and return its name."""
    parent, path = _free_place(model, constant.name)
    if constant.role is Role.TRAINABLE:
        parent.add_parameter(path[-1], as_parameter(constant.value, trainable=True))
    else:
        parent.register_buffer(path[-1], constant.value.clone().detach())
    return ".".join(path)


def as_parameter(values: Tensor, trainable: bool) -> Tensor:
    """Return a new parameter that holds `values`."""
    zeros = nn.initializer.Constant(0)
    parameter = paddle.create_parameter(values.shape, values.dtype, default_initializer=zeros)
    paddle.assign(values, parameter)
    parameter.stop_gradient, parameter.trainable = not trainable, trainable
    return parameter


def _free_place(model: nn.Layer, name: str) -> tuple[nn.Layer, list[str]]:
    """Return the parent for a new member, and its path: `name`, with a number if that is taken."""
    *groups, last = (re.sub(r"\W", "_", part) or "_" for part in name.split("."))
    parent, path = model, []
    for group in groups:
        path.append(_free_name(parent, group, may_be_layer=True))
        if not hasattr(parent, path[-1]):
            parent.add_sublayer(path[-1], Group())
        parent = getattr(parent, path[-1])
    return parent, [*path, _free_name(parent, last, may_be_layer=False)]


def _free_name(parent: nn.Layer, name: str, may_be_layer: bool) -> str:
    """Return `name`, or `name_1` and so on, that `parent` lacks or that may be a sublayer."""
    for candidate in (f"{name}_{number}" if number else name for number in count()):
        if not hasattr(parent, candidate):
            break
        if may_be_layer and isinstance(getattr(parent, candidate), nn.Layer):
            break
    return candidate
