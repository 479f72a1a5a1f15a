"""Attaching bindings to a layer, so that eager and traced forward passes use masked weights."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import paddle
from paddle import nn

from .. import _paddle
from .._paddle import parallel, recurrent
from . import loading, pruned_values, straight_through
from .binding import Binding


def mask_name(weight_name: str) -> str:
    """Return the name of the buffer that holds the mask of the weight `weight_name`."""
    return f"{weight_name}_mask"


class _GuardedTable(OrderedDict[str, Any]):
    """A layer's parameter or buffer table that refuses to replace or delete a masked entry."""

    def __init__(self, *args: Any) -> None:
        self.bindings: dict[str, Binding] = {}  # by the name of their entry in this table
        super().__init__(*args)

    def __setitem__(self, name: str, value: Any) -> None:
        if self.get(name, value) is not value:
            self._check_not_masked(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self._check_not_masked(name)
        super().__delitem__(name)

    def _check_not_masked(self, name: str) -> None:
        """Raise RuntimeError if the entry `name` is a masked weight or a mask."""
        if name in self.bindings:
            raise RuntimeError(
                f'replacing or removing "{name}" would lose its mask; write new values with '
                f"{name}.set_value(...), or call finalize(layer) first and sparsify it afterwards"
            )


class _MaskedParameters(_GuardedTable):
    """A sparse layer's parameter table, through which `layer.weight` is looked up.

    While Paddle traces, a masked weight reads as `weight * mask`. Swapping the attribute in a hook
    would miss `layer.forward(x)`, a parent that reads `child.weight` and the outermost layer under
    `to_static`, and an exception would leave the swap in place.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, binding in state["bindings"].items():
            self.hold(name, binding)

    def hold(self, name: str, binding: Binding) -> None:
        """Register `binding` for the parameter `name`, and install its `set_value` overrides."""
        self.bindings[name] = binding
        binding.holders[id(self)] = self
        loading.install(binding)  # a copied Parameter has lost its attributes

    def __getitem__(self, name: str) -> Any:
        """Return the parameter `name`, or its masked value where the stored one is not enough.

        That is during tracing, and in a forward pass while a schedule keeps the pruned values.
        """
        if _paddle.is_tracing() and name in self.bindings:
            return self.bindings[name].masked_in_graph()
        binding = self.bindings.get(name)
        if binding and binding.keeps_pruned_values:
            if straight_through.is_in_forward():
                return binding.masked_eagerly()
            if _is_read_to_compute(binding):
                pruned_values.set_aside(binding)
        # Not `super()`, which SOT calls with the wrong arguments on Python 3.12 and later.
        return OrderedDict.__getitem__(self, name)


def _is_read_to_compute(binding: Binding) -> bool:
    """Whether a layer's own method reads the weight for its outputs, and not to constrain it.

    A constraint, such as clipping, runs in train mode and must reach the pruned values too. It has
    gradients off, or else shows itself by its first `set_value`.
    """
    layer = straight_through.calling_layer()
    if layer is None or not layer.training:
        return layer is not None
    return paddle.is_grad_enabled() and not binding.is_constrained


class _MaskBuffers(_GuardedTable):
    """A sparse layer's buffer table, which gives each mask its weight's distribution flags.

    The flags are copied in `items`, which Paddle's parallel wrappers call just before they
    broadcast the buffers. `state_dict` calls it too, and gets weights with real zeros.
    """

    def items(self) -> Any:
        # A user may mark a weight as local to its rank at any time before the broadcast.
        for binding in self.bindings.values():
            parallel.copy_placement(binding.weight, binding.mask)
            if paddle.in_dynamic_mode():
                # A state dict is about to be made, to be saved or to be written to.
                binding.warn_if_stale_average(mask_may_follow=True)
                if binding.keeps_pruned_values and _paddle.is_making_state_dict():
                    pruned_values.set_aside(binding)
                elif binding.values_aside is not None and parallel.calling_wrappers():
                    pruned_values.put_back(binding)  # so that they are broadcast too
        parallel.note_calling_wrappers()
        return super().items()


def bindings_of(layer: nn.Layer) -> dict[str, Binding]:
    """Return the bindings of this layer's own weights (not its sublayers'), by weight name."""
    parameters = _paddle.own_parameters(layer)
    return parameters.bindings if isinstance(parameters, _MaskedParameters) else {}


@_paddle.hidden_from_sot
def _mask_before_forward(layer: nn.Layer, inputs: object) -> None:
    """Zero the pruned values of the layer's weights. This is the layer's forward pre-hook."""
    # Most writes to a weight cannot be detected, so every forward zeroes it. Zeroing in place
    # leaves nothing to undo after an exception, and two threads would write the same bytes.
    if _paddle.is_tracing():
        return
    for binding in bindings_of(layer).values():
        binding.before_forward()


def attach(layer: nn.Layer, name: str, binding: Binding) -> None:
    """Add the mask buffer of the weight `name`, and the forward pre-hook, to `layer`.

    Calling it again has no effect.
    """
    parameters, buffers = _paddle.own_parameters(layer), _paddle.own_buffers(layer)
    if not (isinstance(parameters, _MaskedParameters) and isinstance(buffers, _MaskBuffers)):
        parameters, buffers = _MaskedParameters(parameters), _MaskBuffers(buffers)
        _paddle.set_tables(layer, parameters, buffers)
        recurrent.read_weights_as_attributes(layer)
    parameters.hold(name, binding)
    buffers[mask_name(name)] = binding.mask
    buffers.bindings[mask_name(name)] = binding
    _paddle.set_pre_hook(layer, _mask_before_forward)


def detach(layer: nn.Layer) -> None:
    """Remove all mask buffers and the forward pre-hook from `layer`, and restore plain tables."""
    parameters = _paddle.own_parameters(layer)
    if not isinstance(parameters, _MaskedParameters):
        return
    buffers = OrderedDict(_paddle.own_buffers(layer))
    for name, binding in parameters.bindings.items():
        del buffers[mask_name(name)]
        binding.holders.pop(id(parameters), None)
    _paddle.set_tables(layer, OrderedDict(parameters), buffers)
    _paddle.remove_pre_hook(layer)
    recurrent.restore_weight_list(layer)
