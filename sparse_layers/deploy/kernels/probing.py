"""Watching how a model uses its layers on an example."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from paddle import Tensor, nn

from ... import _paddle
from ...model.examples import call


@dataclass
class Usage:
    """How often a layer ran on each shape, and whether anything else read its weight."""

    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    read_outside: bool = False


def probe(model: nn.Layer, example: Any, layers: Iterable[nn.Layer]) -> dict[nn.Layer, Usage]:
    with ExitStack() as stack:
        usages = {layer: stack.enter_context(_watched(layer)) for layer in layers}
        call(model, example)
    return usages


@contextmanager
def _watched(layer: nn.Layer) -> Iterator[Usage]:
    usage, dense = Usage(), layer.forward

    class Parameters(OrderedDict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            usage.read_outside |= name == "weight"
            return super().__getitem__(name)

    # Not a hook, which `layer.forward(x)` would skip.
    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        before = usage.read_outside
        output = dense(*args, **kwargs)
        usage.read_outside = before
        usage.shapes.update(tuple(x.shape) for x in (*args, *kwargs.values()))
        return output

    parameters, buffers = _paddle.own_parameters(layer), _paddle.own_buffers(layer)
    _paddle.set_tables(layer, Parameters(parameters), buffers)
    vars(layer)["forward"] = forward
    try:
        yield usage
    finally:
        del vars(layer)["forward"]
        _paddle.set_tables(layer, parameters, buffers)
