"""The layer that `load_program` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from inspect import Parameter, Signature
from keyword import iskeyword
from types import MethodType
from typing import Any

import paddle
from paddle import nn, static

from .. import _paddle
from .._paddle.graphs import Input
from .._paddle.operators import is_value
from ..model.layer_types import FROM_PROGRAM
from .steps import Step


class StepList:
    """A program's steps, inputs and outputs. It never changes, so copies share it.

    Attributes:
        is_pir: Whether it was read from a `.json` file, and so cannot be traced into the old IR.
    """

    def __init__(
        self, inputs: list[Input], steps: list[Step], outputs: list[Hashable], is_pir: bool
    ) -> None:
        self.inputs, self.steps, self.outputs, self.is_pir = inputs, steps, outputs, is_pir
        last_reader = {key: index for index, step in enumerate(steps) for key in step.reads}
        self._expiring: list[list[Hashable]] = [[] for _ in steps]
        for key in last_reader.keys() - set(outputs):
            self._expiring[last_reader[key]].append(key)

    def __deepcopy__(self, memo: dict[int, Any]) -> StepList:
        return self

    @paddle.jit.not_to_static
    @_paddle.hidden_from_sot
    def run(self, model: nn.Layer, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
        values = self._bind(given, named)
        for step, expiring in zip(self.steps, self._expiring):
            values.update(zip(step.writes, step(model, *(values[key] for key in step.reads))))
            for key in expiring:
                del values[key]
        outputs = [values[key] for key in self.outputs]
        return outputs if len(outputs) > 1 else outputs[0]

    def _bind(self, given: Sequence[Any], named: Mapping[str, Any]) -> dict[Hashable, Any]:
        """Return the arguments of a call by input name, and raise if they do not fit."""
        names = [spec.name for spec in self.inputs]
        values: dict[Any, Any] = {**dict(zip(names, given)), **named}
        if len(given) + len(named) != len(names) or values.keys() != set(names):
            keywords = f" and {list(named)}" if named else ""
            raise TypeError(f"the model takes {names}, got {len(given)} by position{keywords}")
        for name, shape, _ in self.inputs:
            value = values[name]
            if not (_paddle.is_eager(value) or is_value(value)):
                raise TypeError(f'the input "{name}" must be a tensor, got {type(value).__name__}')
            if len(value.shape) != len(shape):
                raise ValueError(
                    f'the input "{name}" must have the shape {list(shape)}, got {list(value.shape)}'
                )
        return values


class _Forward:
    """A `forward` method whose signature has each model's own inputs, as `jit.save` requires."""

    def __get__(self, model: LoadedProgram | None, cls: type) -> Any:
        if model is None:
            return _forward_taking(())
        return MethodType(_forward_taking(tuple(spec.name for spec in model._steps.inputs)), model)


@functools.cache
def _forward_taking(names: tuple[str, ...]) -> Callable[..., Any]:
    def forward(self: LoadedProgram, *inputs: Any, **named: Any) -> Any:
        return self._steps.run(self, inputs, named)

    if not all(name.isidentifier() and not iskeyword(name) and name != "self" for name in names):
        names = tuple(f"input_{position}" for position in range(len(names)))
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    vars(forward)["__signature__"] = Signature(parameters)
    return forward


class LoadedProgram(nn.Layer):
    """An inference program as a layer. Call it with its inputs, in order or by name."""

    forward = _Forward()

    def __init__(self) -> None:
        super().__init__()
        self._steps = StepList([], [], [], is_pir=False)
        setattr(self, FROM_PROGRAM, True)

    def set_steps(self, steps: StepList) -> None:
        self._steps = steps

    @property
    def inputs(self) -> list[Input]:
        return self._steps.inputs

    @property
    def input_spec(self) -> list[static.InputSpec]:
        """The name, shape and dtype of each input."""
        return [static.InputSpec(list(shape), dtype, name) for name, shape, dtype in self.inputs]

    def specs_for_export(self, given: Any, in_old_ir: bool) -> Any:
        """Return the specs to export with: `given` under the program's own names, or its own."""
        if in_old_ir and self._steps.is_pir:
            raise ValueError("a model that was loaded from a .json file cannot become a .pdmodel")
        if given is None:
            return self.input_spec
        specs = [given] if isinstance(given, static.InputSpec) or _paddle.is_eager(given) else given
        names = [spec.name for spec in self._steps.inputs]
        if not isinstance(specs, (list, tuple)) or len(specs) != len(names):
            return given
        is_named = all(isinstance(s, static.InputSpec) and s.name in names for s in specs)
        dtypes = [str(spec.dtype).rpartition(".")[2].lower() for spec in specs]
        renamed = zip((spec.shape for spec in specs), dtypes, names)
        return specs if is_named else [static.InputSpec(*parts) for parts in renamed]

    def extra_repr(self) -> str:
        return ", ".join(f"{n}: {dtype}{list(shape)}" for n, shape, dtype in self._steps.inputs)
