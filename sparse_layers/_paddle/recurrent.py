"""Paddle's fused recurrent layers, whose kernel takes its weights from a private list."""

from __future__ import annotations

from functools import partial
from typing import Any

import paddle
from paddle import nn

from .layers import own_parameters

FUSED_RECURRENT = (nn.SimpleRNN, nn.LSTM, nn.GRU)


def read_weights_as_attributes(layer: nn.Layer) -> None:
    """Make a fused recurrent layer look its weights up by name in each call. Others do already."""
    if isinstance(layer, FUSED_RECURRENT) and layer.could_use_cudnn:
        names = {id(parameter): name for name, parameter in own_parameters(layer).items()}
        listed = [names[id(parameter)] for parameter in layer._all_weights]
        vars(layer)["_cudnn_impl"] = partial(_run_kernel, layer, listed)


def restore_weight_list(layer: nn.Layer) -> None:
    """Undo `read_weights_as_attributes`."""
    vars(layer).pop("_cudnn_impl", None)


@paddle.jit.not_to_static
def _run_kernel(layer: nn.Layer, names: list[str], *args: Any) -> Any:
    # A stand-in holds the list, so that neither another thread nor an exception finds it changed.
    stand_in = object.__new__(type(layer))
    vars(stand_in).update(vars(layer), _all_weights=[getattr(layer, name) for name in names])
    return type(layer)._cudnn_impl(stand_in, *args)
