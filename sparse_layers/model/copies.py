"""The one way in which reports, calibration and deployment copy a model and run the copy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import paddle
from paddle import nn

from .. import _paddle
from .._paddle import parallel
from .._utils.copying import deep_copy
from .masking import check_before_shipping, remove_masks
from .weights import WRAPPED, Weight, forget_reasons, list_layers, list_weights

_originals = ContextVar("originals", default=frozenset[int]())  # ids of the layers that are copied


def unwrapped(model: nn.Layer) -> nn.Layer:
    """Return the model inside any DataParallel or fleet wrappers."""
    while parallel.is_wrapper(model):
        model = getattr(model, WRAPPED)
    return model


@contextmanager
def inference_copy(model: nn.Layer, *, for_shipping: bool = False) -> Iterator[nn.Layer]:
    """Yield an independent, eager copy of `model` in eval mode, with its zeros but no masks.

    Run the copy inside the block. There the current device is the model's, and a call that reaches
    one of the original's layers raises.

    Args:
        model: The original, which is only read.
        for_shipping: Whether to refuse a schedule that has not reached its target.
    """
    model = unwrapped(model)
    if for_shipping:
        check_before_shipping(list_weights(list_layers(model)))
    plain = _paddle.untraced_copy(model, deep_copy)
    named_layers = list_layers(plain)
    remove_masks([weight for weight in list_weights(named_layers) if weight.binding])
    for named in named_layers:
        forget_reasons(named.layer)
    plain.eval()
    with ExitStack() as stack:
        for parameter in model.parameters()[:1]:
            if _paddle.has_values(parameter):
                stack.enter_context(_paddle.on_device_of(parameter))
        layers = model.sublayers(include_self=True)
        stack.callback(_originals.reset, _originals.set(_originals.get().union(map(id, layers))))
        for layer in layers:
            stack.callback(layer.register_forward_pre_hook(_refuse_call).remove)
        yield plain


def matching_weights(copy: nn.Layer, model: nn.Layer, weights: Iterable[Weight]) -> list[Weight]:
    """Return the weight of `copy` that stands for each of these weights of `model`."""
    copied = {id(own): id(other) for own, other in zip(model.parameters(), copy.parameters())}
    by_id = {id(weight.tensor): weight for weight in list_weights(list_layers(copy))}
    return [by_id[copied[id(weight.tensor)]] for weight in weights]


def namesakes(other: nn.Layer, weights: Iterable[Weight]) -> dict[Weight, Weight]:
    """Return the weight with the same key in a shrunk copy, for each of these that has one."""
    by_key = {use.key: weight for weight in list_weights(list_layers(other)) for use in weight.uses}
    pairs = ((weight, use.key) for weight in weights for use in weight.uses)
    return {weight: by_key[key] for weight, key in pairs if key in by_key}


@paddle.jit.not_to_static
def _refuse_call(layer: nn.Layer, inputs: object) -> None:
    """Raise if a copy has called this layer of the original. Other threads may still call it.

    A second copy of the same layers takes this hook along, and may run.
    """
    if id(layer) in _originals.get():
        raise RuntimeError(
            f"a copy of the model called the original's {type(layer).__name__}, through a global "
            "variable or another object that was not copied; reach the layer through self"
        )
