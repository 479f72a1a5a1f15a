"""Copying a model for deployment and calibration."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from paddle import nn

from .. import _paddle
from .._paddle import parallel
from .masking import finalize
from .weights import WRAPPED


def inference_copy(model: nn.Layer) -> nn.Layer:
    """Return an independent, eager copy of `model` in eval mode, with its zeros but no masks."""
    while parallel.is_wrapper(model):
        model = getattr(model, WRAPPED)
    plain = finalize(_paddle.untraced_copy(model))
    plain.eval()
    return plain


@contextmanager
def forbid_calls(model: nn.Layer) -> Iterator[None]:
    """Make any call to a sublayer of `model` raise RuntimeError inside the block.

    Use this while a copy runs: a closure in the copy may still call the original model's layers.
    """

    def refuse(layer: nn.Layer, inputs: object) -> None:
        raise RuntimeError(
            f"a copy of the model called the original's {type(layer).__name__}, as it does through "
            "a lambda that uses self; make that a method"
        )

    hooks = [layer.register_forward_pre_hook(refuse) for layer in model.sublayers()]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
