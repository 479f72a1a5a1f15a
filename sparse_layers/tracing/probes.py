"""Running a graph on one input, to learn the real shape of each of its values."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._paddle.operators import Operator, Unsupported, Value
from ..graph.graph import Graph, Input
from ..graph.layers.calls import function_for
from ..graph.layers.constants import Constant, constants_of
from ..graph.layers.products import add_recurrent
from ..graph.meanings import Family, family_of

Feed = Mapping[Hashable, Tensor]

# Tried in turn for the open sizes. Detectors need multiples of 32, and some encoders short inputs.
_SIZES = (64, 96, 224, 256, 32, 16, 640, 8, 4)
_LARGEST_INPUT = 2**22  # values
_RUN_ERRORS = (ValueError, RuntimeError, LookupError, TypeError, OSError, NotImplementedError)


class NoInput(ValueError):
    """A graph fails on every input that was made up for it."""


@dataclass(frozen=True, eq=False)
class Probe:
    """A graph with an input that it runs on.

    Attributes:
        graph: As it was given, with its open sizes.
        shapes: The shape that each value has on `feed`.
        integers: The values of each small integer tensor on `feed`, such as a reshape's sizes.
    """

    graph: Graph
    constants: Mapping[Hashable, Constant]
    feed: Feed
    shapes: Mapping[Hashable, tuple[int, ...]]
    integers: Mapping[Hashable, list[int]]

    @cached_property
    def operators(self) -> dict[Operator, Operator]:
        """Each operator that depends on the input, with a copy that has the real shapes."""
        sized = self.graph.rewritten(values={k: Value(k, s) for k, s in self.shapes.items()})
        pairs = zip(self.graph.operators, sized.operators)
        return {op: copy for op, copy in pairs if op.outputs[0].key not in self.constants}

    def run(self) -> Iterator[tuple[Hashable, Tensor]]:
        return run_graph(self.graph, self.constants, self.feed)


def probe_of(graph: Graph, feed: Feed | None = None) -> Probe:
    """Run `graph` on `feed`, or else on the first made-up input that it takes.

    Raises:
        ValueError: If it does not run.
    """
    graph = graph.pruned()
    constants, failure = constants_of(graph), None
    for candidate in made_up_feeds(graph) if feed is None else [feed]:
        shapes = {v.key: v.shape for op in graph.operators for v in (*op.operands(), *op.outputs)}
        integers = {}
        try:
            for key, tensor in run_graph(graph, constants, candidate):
                shapes[key] = tuple(tensor.shape)
                if tensor.dtype in (paddle.int32, paddle.int64) and prod(tensor.shape) <= 8:
                    integers[key] = tensor.numpy().ravel().tolist()
        except ValueError as error:
            failure = failure or error
        else:
            return Probe(graph, constants, candidate, shapes, integers)
    if feed is None and not isinstance(failure and failure.__cause__, Unsupported):
        raise NoInput(f"the model fails on made-up inputs. {failure}") from failure
    raise ValueError(f"the model's program does not run. {failure}") from failure


def run_graph(
    graph: Graph, constants: Mapping[Hashable, Constant], feed: Feed
) -> Iterator[tuple[Hashable, Tensor]]:
    """Yield each value of a graph by its key: the constants, the inputs, and then each result.

    Raises:
        ValueError: If an operator fails.
    """
    values = {key: constant.value for key, constant in constants.items()} | dict(feed)
    yield from values.items()
    last_reader = {value.key: op for op in graph.operators for value in op.operands()}
    for op in (op for op in graph.operators if op.outputs[0].key not in constants):
        keys = [value.key for value in op.operands()]
        try:
            with paddle.no_grad():
                results = _results(op, values, constants)
            if not all(map(_paddle.is_eager, results)):
                raise Unsupported("its result is a list")
        except _RUN_ERRORS as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f'The operator "{op.kind}" failed: {cause}') from error
        for key in {key for key in keys if last_reader[key] is op}:
            values.pop(key, None)
        for value, result in zip(op.outputs, results):
            values[value.key] = result
            yield value.key, result


def _results(op: Operator, values: Feed, constants: Mapping[Hashable, Constant]) -> list[Any]:
    """Run one operator. A recurrent one needs a layer, since its dropout state is not saved."""
    holder = nn.Layer() if family_of(op) is Family.RECURRENT else None
    if holder is None or not (call := add_recurrent(holder, op, constants)):
        return function_for(op)(*(values[value.key] for value in op.operands()))
    holder.eval()
    layer = dict(holder.named_sublayers())[call.attributes["member"]]
    return function_for(call)(layer, *(values[value.key] for value in call.operands()))


def made_up_feeds(graph: Graph) -> Iterator[Feed]:
    """Yield inputs for a graph, each with other numbers for its open sizes or in its integers."""
    seen = set()
    for integer in (1, 0):
        for turn, size in enumerate(_SIZES):
            batch = turn + 1 if turn < 3 else 1
            shapes = tuple(
                tuple(n if n >= 0 else size if axis else batch for axis, n in enumerate(spec.shape))
                for spec in graph.inputs
            )
            is_small = not turn or max(map(prod, shapes), default=0) <= _LARGEST_INPUT
            has_integers = any("int" in spec.dtype for spec in graph.inputs)
            if is_small and (case := (shapes, has_integers and integer)) not in seen:
                seen.add(case)
                pairs = zip(graph.inputs, shapes)
                yield {spec.name: _made_up(spec, shape, integer) for spec, shape in pairs}


def _made_up(spec: Input, shape: tuple[int, ...], integer: int) -> Tensor:
    """Return an input of positive numbers, which also serve as scales, sizes, ids and masks."""
    array: Any = np.full(shape, integer or spec.dtype == "bool", np.int64)
    if "float" in spec.dtype:
        array = np.random.default_rng(0).uniform(0.1, 2, shape).astype(np.float32)
    return paddle.to_tensor(array).astype(spec.dtype)


def with_outputs(graph: Graph, keys: list[Hashable]) -> Graph:
    """Return the part of a graph that computes these values."""
    return replace(graph, outputs=list(map(Value, keys))).pruned()
