"""The tie between a layer and the bindings of its weights: eager and traced forward passes."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from paddle import nn

from .. import _paddle
from .._paddle import parallel
from . import loading, straight_through
from .binding import Binding


def mask_name(weight_name: str) -> str:
    return f"{weight_name}_mask"


class _Guarded(OrderedDict[str, Any]):
    """A sparse layer's table of parameters or of buffers, where masked entries stay in place."""

    def __init__(self, *args: Any) -> None:
        self.bindings: dict[str, Binding] = {}  # by the name of their entry in this table
        super().__init__(*args)

    def __setitem__(self, name: str, value: Any) -> None:
        if self.get(name, value) is not value:
            self._check_free(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self._check_free(name)
        super().__delitem__(name)

    def _check_free(self, name: str) -> None:
        if name in self.bindings:
            raise RuntimeError(
                f'replacing or removing "{name}" would lose its mask; write new values with '
                f"{name}.set_value(...), or call finalize(layer) first and sparsify it afterwards"
            )


class _MaskedParameters(_Guarded):
    """The table through which `layer.weight` is looked up.

    While Paddle traces, a masked weight reads as `weight * mask`. Swapping the attribute in a hook
    would miss `layer.forward(x)`, a parent that reads `child.weight` and the outermost layer under
    `to_static`, and an exception would leave the swap in place.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, binding in state["bindings"].items():
            self.hold(name, binding)

    def hold(self, name: str, binding: Binding) -> None:
        self.bindings[name] = binding
        binding.holders[id(self)] = self
        loading.install(binding)  # a copied Parameter has lost its attributes

    def __getitem__(self, name: str) -> Any:
        if _paddle.is_tracing() and name in self.bindings:
            return self.bindings[name].masked_in_graph()
        binding = self.bindings.get(name)
        if binding and binding.keeps_pruned_values and straight_through.is_in_forward():
            return binding.masked_eagerly()
        return super().__getitem__(name)


class _MaskBuffers(_Guarded):
    """The table of buffers, which Paddle's wrappers list just before they broadcast them."""

    def items(self) -> Any:
        # A user may mark a weight as local to its rank at any time up to then.
        for binding in self.bindings.values():
            parallel.copy_placement(binding.weight, binding.mask)
        return super().items()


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
    for binding in bindings_of(layer).values():
        binding.before_forward()


def attach(layer: nn.Layer, name: str, binding: Binding) -> None:
    """Give `layer` the mask buffer and the hook for one of its weights. Twice is harmless."""
    parameters, buffers = _paddle.own_parameters(layer), _paddle.own_buffers(layer)
    if not (isinstance(parameters, _MaskedParameters) and isinstance(buffers, _MaskBuffers)):
        parameters, buffers = _MaskedParameters(parameters), _MaskBuffers(buffers)
        _paddle.set_tables(layer, parameters, buffers)
    parameters.hold(name, binding)
    buffers[mask_name(name)] = binding.mask
    buffers.bindings[mask_name(name)] = binding
    _paddle.set_pre_hook(layer, _mask_before_forward)


def detach(layer: nn.Layer) -> None:
    """Undo every `attach` to this layer."""
    parameters = _paddle.own_parameters(layer)
    if not isinstance(parameters, _MaskedParameters):
        return
    buffers = OrderedDict(_paddle.own_buffers(layer))
    for name, binding in parameters.bindings.items():
        del buffers[mask_name(name)]
        binding.holders.pop(id(parameters), None)
    _paddle.set_tables(layer, OrderedDict(parameters), buffers)
    _paddle.remove_pre_hook(layer)
