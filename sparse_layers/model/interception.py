"""Temporarily routing layers' `forward` calls through an interceptor function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from paddle import nn

# Takes the layer, its arguments by position and by keyword, and a function that runs its forward.
Interceptor = Callable[[nn.Layer, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


@contextmanager
def intercepting(layers: Iterable[nn.Layer], interceptor: Interceptor) -> Iterator[None]:
    """Inside the block, call `interceptor` in place of each layer's `forward`.

    This replaces the method on the instance, because `layer.forward(x)` would skip a hook.
    """

    def forward(layer: nn.Layer, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return interceptor(layer, args, kwargs, partial(original, *args, **kwargs))

    saved_forwards = {layer: vars(layer).get("forward") for layer in layers}
    try:
        for layer in saved_forwards:
            vars(layer)["forward"] = partial(forward, layer, layer.forward)
        yield
    finally:
        for layer, saved in saved_forwards.items():
            vars(layer).pop("forward", None)
            if saved is not None:
                vars(layer)["forward"] = saved
