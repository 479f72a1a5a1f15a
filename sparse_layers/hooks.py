"""The tie between a layer and the bindings of its weights: eager and traced forward passes."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from paddle import nn

from . import _paddle
from .binding import Binding


def mask_name(weight_name: str) -> str:
    return f"{weight_name}_mask"


class _MaskedParameters(OrderedDict[str, Any]):
    """A sparse layer's table of parameters, through which `layer.weight` is looked up.

    While Paddle traces, a masked weight reads as `weight * mask`. Swapping the attribute in a hook
    would miss `layer.forward(x)`, a parent that reads `child.weight` and the outermost layer under
    `to_static`, and an exception would leave the swap in place.
    """

    def __init__(self, *args: Any) -> None:
        self.bindings: dict[str, Binding] = {}
        super().__init__(*args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, binding in state["bindings"].items():
            self.hold(name, binding)

    def hold(self, name: str, binding: Binding) -> None:
        self.bindings[name] = binding
        binding.holders[id(self)] = self

    def __getitem__(self, name: str) -> Any:
        if _paddle.is_tracing() and name in self.bindings:
            return self.bindings[name].masked_in_graph()
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.bindings and value is not self.bindings[name].weight:
            raise _replaced(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if name in self.bindings:
            raise _replaced(name)
        super().__delitem__(name)


def _replaced(name: str) -> RuntimeError:
    return RuntimeError(
        f'replacing or removing "{name}" would lose its mask; write new values with '
        f"{name}.set_value(...), or call finalize(layer) first and sparsify it again afterwards"
    )


def bindings_of(layer: nn.Layer) -> dict[str, Binding]:
    """The bindings attached to this layer itself, by the name of their weight."""
    parameters = _paddle.own_parameters(layer)
    return parameters.bindings if isinstance(parameters, _MaskedParameters) else {}


@_paddle.hidden_from_sot
def _mask_before_forward(layer: nn.Layer, inputs: object) -> None:
    # Most writes to a weight leave no trace, so every forward zeroes it. Doing that in place leaves
    # nothing to undo after an exception, and two threads write the same bytes.
    if _paddle.is_tracing():
        return
    buffers = _paddle.own_buffers(layer)
    for name, binding in bindings_of(layer).items():
        assigned = buffers.get(mask_name(name))
        if assigned is not binding.mask:
            buffers[mask_name(name)] = binding.mask
            if assigned is not None:
                binding.load_mask(assigned)
        binding.before_forward()


def attach(layer: nn.Layer, name: str, binding: Binding) -> None:
    """Give `layer` the mask buffer and the hook for one of its weights. Twice is harmless."""
    parameters = _paddle.own_parameters(layer)
    if not isinstance(parameters, _MaskedParameters):
        parameters = _MaskedParameters(parameters)
        _paddle.set_own_parameters(layer, parameters)
    parameters.hold(name, binding)
    _paddle.own_buffers(layer)[mask_name(name)] = binding.mask
    _paddle.set_pre_hook(layer, _mask_before_forward)


def detach(layer: nn.Layer) -> None:
    """Undo every `attach` to this layer."""
    parameters = _paddle.own_parameters(layer)
    if not isinstance(parameters, _MaskedParameters):
        return
    for name, binding in parameters.bindings.items():
        _paddle.own_buffers(layer).pop(mask_name(name), None)
        binding.holders.pop(id(parameters), None)
    _paddle.set_own_parameters(layer, OrderedDict(parameters.items()))
    _paddle.remove_pre_hook(layer)
