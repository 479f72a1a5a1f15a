"""Running the fusion pass whenever `paddle.jit.save` saves a model that has packed layers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import MutableMapping
from typing import Any

import paddle
from paddle import nn

from ... import _paddle
from ..._paddle import rewriting
from ...model.copies import unwrapped
from ...model.layer_types import has_packed_layers
from .fusion import fuse


def fuse_when_saved() -> None:
    """From now on, fuse the program of any model with packed layers as it is saved."""
    rewriting.before_each_save(_before_save)


def _before_save(model: object, input_spec: object, keywords: MutableMapping[str, Any]) -> None:
    """Arrange for the pass to run at the end of the trace that `paddle.jit.save` is starting."""
    if not isinstance(model, nn.Layer) or not has_packed_layers(model):
        return
    model = unwrapped(model)
    for hook in _paddle.post_hooks(model).values():
        if isinstance(hook, _FuseOnce):
            hook.withdraw(model)
    rewriting.allow_hook(keywords)
    _FuseOnce(model)


class _FuseOnce:
    """The outermost layer's last post-hook, for one call. It sees the program and its outputs.

    It goes into a stand-in for the layer's table of hooks, as a table cannot change while it runs.
    """

    def __init__(self, model: nn.Layer) -> None:
        self.own_hooks = _paddle.post_hooks(model)
        _paddle.set_post_hooks(model, OrderedDict({**self.own_hooks, -1: self}))

    def withdraw(self, model: nn.Layer) -> None:
        _paddle.set_post_hooks(model, self.own_hooks)

    @paddle.jit.not_to_static
    @_paddle.hidden_from_sot
    def __call__(self, model: nn.Layer, inputs: object, outputs: Any) -> Any:
        self.withdraw(model)
        # A save that failed, or that used a cached program, leaves the hook to an eager call.
        return fuse(outputs) if _paddle.is_tracing() else None
