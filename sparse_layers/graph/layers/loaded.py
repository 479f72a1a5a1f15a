"""The layer that `load_program` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from itertools import count
from keyword import iskeyword
from types import MethodType
from typing import Any, NamedTuple

import paddle
from paddle import nn, static

from ... import _paddle
from ..._paddle.operators import Unsupported, is_value
from ...model.layer_types import FROM_PROGRAM
from ..graph import Graph, Input
from .calls import function_for

_OUTPUT_FORM = "_sparse_layers_output_form"


@dataclass(frozen=True)
class _Output:
    """The place of one of a graph's outputs in what a model returns."""

    index: int


class Source(NamedTuple):
    """How the class that a copy was traced from is called.

    Attributes:
        arguments: Its `forward`'s arguments in order, if the graph's inputs are among them.
        unused: Those that the trace was given, and that no output depends on.
    """

    arguments: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


class _Interpreter:
    """Runs a graph's operators in order. It holds no tensor and no layer, so copies share it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._functions, refused = graph, [], list[str]()
        for op in graph.operators:
            try:
                self._functions.append(function_for(op))
            except Unsupported:
                refused.append(op.kind)
        if refused:
            raise Unsupported(*refused)
        self._reads = [[value.key for value in op.operands()] for op in graph.operators]
        last_reader = {key: index for index, keys in enumerate(self._reads) for key in keys}
        self._expiring: list[list[Hashable]] = [[] for _ in graph.operators]
        for key in last_reader.keys() - {value.key for value in graph.outputs}:
            self._expiring[last_reader[key]].append(key)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Interpreter:
        return self

    @paddle.jit.not_to_static
    @_paddle.hidden_from_sot
    def run(self, model: LoadedProgram, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
        values = self._bind(given, named, model.source)
        steps = zip(self.graph.operators, self._functions, self._reads, self._expiring)
        for op, function, reads, expiring in steps:
            operands = [values[key] for key in reads]
            if member := op.attributes.get("member"):
                operands.insert(0, functools.reduce(getattr, member.split("."), model))
            values.update(zip((value.key for value in op.outputs), function(*operands)))
            for key in expiring:
                del values[key]
        outputs = [values[value.key] for value in self.graph.outputs]
        if (form := vars(model).get(_OUTPUT_FORM)) is not None:
            return paddle.utils.map_structure(
                lambda o: outputs[o.index] if isinstance(o, _Output) else o, form
            )
        return outputs if len(outputs) > 1 else outputs[0]

    def _bind(
        self, given: Sequence[Any], named: Mapping[str, Any], source: Source | None
    ) -> dict[Hashable, Any]:
        """Return the arguments of a call by input name, and raise if they do not fit."""
        names = [spec.name for spec in self.graph.inputs]
        arguments, unused = source or Source()
        values: dict[Any, Any] = {**dict(zip(arguments or names, given)), **named}
        is_each_once = len(values) == len(given) + len(named)
        values = {
            k: v for k, v in values.items() if k in names or (v is not None and k not in unused)
        }
        if not is_each_once or values.keys() != set(names):
            keywords = f" and {list(named)}" if named else ""
            raise TypeError(f"the model takes {names}, got {len(given)} by position{keywords}")
        for name, shape, _ in self.graph.inputs:
            value = values[name]
            if not (_paddle.is_eager(value) or is_value(value)):
                raise TypeError(f'the input "{name}" must be a tensor, got {type(value).__name__}')
            if len(value.shape) != len(shape):
                raise ValueError(
                    f'the input "{name}" must have the shape {list(shape)}, got {list(value.shape)}'
                )
            if source and any(size not in (-1, got) for size, got in zip(shape, value.shape)):
                raise ValueError(
                    f'the input "{name}" was traced with the shape {list(shape)}, and got '
                    f"{list(value.shape)}; give shrink an input_spec that leaves that size open"
                )
        return values


class _Forward:
    """A `forward` method whose signature has each model's own inputs, as `jit.save` requires."""

    def __get__(self, model: LoadedProgram | None, cls: type) -> Any:
        if model is None:
            return _forward_taking((), False)
        arguments = model.source.arguments if model.source else ()
        names = arguments or tuple(spec.name for spec in model.inputs)
        return MethodType(_forward_taking(names, bool(arguments)), model)


@functools.cache
def _forward_taking(names: tuple[str, ...], may_be_none: bool) -> Callable[..., Any]:
    def forward(self: LoadedProgram, *inputs: Any, **named: Any) -> Any:
        return self._interpreter.run(self, inputs, named)

    if not all(name.isidentifier() and not iskeyword(name) and name != "self" for name in names):
        names = tuple(f"input_{position}" for position in range(len(names)))
    kind, default = Parameter.POSITIONAL_OR_KEYWORD, None if may_be_none else Parameter.empty
    parameters = [Parameter("self", kind), *(Parameter(n, kind, default=default) for n in names)]
    vars(forward)["__signature__"] = Signature(parameters)
    return forward


class LoadedProgram(nn.Layer):
    """An inference program as a layer. Call it with its inputs, in order or by name.

    Attributes:
        source: None for a model from files, whose inputs keep their names under any `input_spec`.
    """

    forward = _Forward()
    source: Source | None = None

    def __init__(self) -> None:
        super().__init__()
        self.set_graph(Graph([]))
        setattr(self, FROM_PROGRAM, True)

    def set_graph(self, graph: Graph) -> None:
        """Have `forward` run `graph`, whose operators name this layer's members."""
        self._interpreter = _Interpreter(graph)

    def return_like(self, outputs: Any) -> None:
        """Have `forward` nest its results as the traced model nested these `outputs`."""
        leaves, numbers = paddle.utils.flatten(outputs), count()
        form = [_Output(next(numbers)) if _paddle.is_eager(leaf) else leaf for leaf in leaves]
        if next(numbers) != len(self.graph.outputs):
            raise ValueError("the model's outputs must be tensors in tuples, lists or dicts")
        self.__dict__[_OUTPUT_FORM] = paddle.utils.pack_sequence_as(outputs, form)

    @property
    def graph(self) -> Graph:
        return self._interpreter.graph

    @property
    def inputs(self) -> list[Input]:
        return list(self.graph.inputs)

    @property
    def input_spec(self) -> list[static.InputSpec]:
        """The name, shape and dtype of each input."""
        return [static.InputSpec(list(shape), dtype, name) for name, shape, dtype in self.inputs]

    def specs_for_export(self, given: Any, in_old_ir: bool) -> Any:
        """Return the specs to export with: `given` under the program's own names, or its own."""
        if in_old_ir and self.graph.is_pir:
            raise ValueError("a model that was loaded from a .json file cannot become a .pdmodel")
        if given is None:
            return self.input_spec
        specs = [given] if isinstance(given, static.InputSpec) or _paddle.is_eager(given) else given
        names = [spec.name for spec in self.inputs]
        is_one_each = isinstance(specs, (list, tuple)) and len(specs) == len(names)
        if self.source or not is_one_each:
            return given
        is_named = all(isinstance(s, static.InputSpec) and s.name in names for s in specs)
        dtypes = [str(spec.dtype).rpartition(".")[2].lower() for spec in specs]
        renamed = zip((spec.shape for spec in specs), dtypes, names)
        return specs if is_named else [static.InputSpec(*parts) for parts in renamed]

    def extra_repr(self) -> str:
        return ", ".join(f"{n}: {dtype}{list(shape)}" for n, shape, dtype in self.inputs)
