"""The steps that a loaded model's forward pass is made of."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import paddle
from paddle import nn

from .. import _paddle


@dataclass(frozen=True)
class Step:
    """Computes the values `writes` from the values `reads`. It holds no tensor and no layer."""

    reads: tuple[Hashable, ...]
    writes: tuple[Hashable, ...]

    def __call__(self, model: nn.Layer, *values: Any) -> list[Any]:
        raise NotImplementedError


@dataclass(frozen=True)
class OperatorStep(Step):
    """Runs one of Paddle's operators as the program had it."""

    run: Callable[..., list[Any]]

    def __call__(self, model: nn.Layer, *values: Any) -> list[Any]:
        return self.run(*values)


@dataclass(frozen=True)
class ScaleStep(Step):
    """Multiplies by a number or adds one, several times as fast as Paddle's broadcasting."""

    scale: float
    shift: float

    def __call__(self, model: nn.Layer, *values: Any) -> list[Any]:
        return [paddle.scale(values[0], self.scale, self.shift)]


@dataclass(frozen=True)
class DivideStep(Step):
    """Divides by a number. A product with the reciprocal would round differently."""

    divisor: float

    def __call__(self, model: nn.Layer, *values: Any) -> list[Any]:
        return [values[0] / paddle.full([], self.divisor, values[0].dtype)]


@dataclass(frozen=True)
class MemberStep(Step):
    """Gives the parameter or buffer `name`. Its subclasses call the layer of that name."""

    name: str

    def member(self, model: nn.Layer) -> Any:
        return reduce(getattr, self.name.split("."), model)

    def __call__(self, model: nn.Layer, *values: Any) -> list[Any]:
        return [self.member(model)]


@dataclass(frozen=True)
class LayerStep(MemberStep):
    """Calls a Linear or an Embedding, after merging the axes from `flatten_from` on."""

    flatten_from: int | None = None

    def __call__(self, model: nn.Layer, *values: Any) -> list[Any]:
        x = values[0] if self.flatten_from is None else values[0].flatten(self.flatten_from)
        return [self.member(model)(x)]


@dataclass(frozen=True)
class ConvolutionStep(MemberStep):
    """Calls a convolution whose input has `channels` along `axis`."""

    axis: int
    channels: int
    output_size: tuple[int, ...]

    def __call__(self, model: nn.Layer, *values: Any) -> list[Any]:
        if not paddle.in_dynamic_mode():
            _paddle.declare_size(values[0], self.axis, self.channels)
        options = {"output_size": list(self.output_size)} if self.output_size else {}
        return [self.member(model)(values[0], **options)]


@dataclass(frozen=True)
class RecurrentStep(MemberStep):
    """Calls a recurrent layer on an input, its `states` initial states and perhaps the lengths."""

    states: int

    def __call__(self, model: nn.Layer, *values: Any) -> list[Any]:
        initial, lengths = list(values[1 : 1 + self.states]), values[1 + self.states :]
        output, final = self.member(model)(values[0], initial, *lengths)
        return [output, *paddle.utils.flatten(final)][: len(self.writes)]
