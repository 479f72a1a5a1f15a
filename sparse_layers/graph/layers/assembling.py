"""Building a layer from a graph, with the constants and affine steps folded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from math import prod

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle.operators import Operator, Value
from ..._utils.tensors import array_dtype, to_array
from ...model.layer_types import WAS_TIED
from ...model.weights import LARGEST_CONSTANT_TABLE
from ..graph import Graph
from .affine import ARITHMETIC, Affine, affine_of, by_numbers
from .calls import divide_by_number, own_operator, read_tensor, scale_by_number
from .constants import Constant, Role, constants_of
from .loaded import LoadedProgram
from .members import add_layer, add_tensor, as_parameter
from .products import Product, add_recurrent, blank_layer, product_of


def as_layer(graph: Graph) -> LoadedProgram:
    """Return a layer that computes a graph from `load_graph`. `export` saves that layer.

    Raises:
        Unsupported: If an output depends on operators that nothing can run.
    """
    model, constants = LoadedProgram(), constants_of(graph)
    kept = {key for key, constant in constants.items() if constant.is_stored}
    graph = _without_copies(graph, constants).pruned(kept)
    graph = _LayerBuilder(model, graph, constants).rewritten().pruned(kept)
    model.set_graph(_with_tensors(model, graph, constants))
    return model


def _without_copies(graph: Graph, constants: dict[Hashable, Constant]) -> Graph:
    """Return the graph without the operators that change nothing, such as dropout."""
    sources: dict[Hashable, Value] = {}
    removed: dict[Operator, list[Operator]] = {}
    for op in graph.operators:
        if (affine := affine_of(op, constants)) and affine.is_identity:
            sources[op.outputs[0].key] = sources.get(affine.x.key, affine.x)
            removed[op] = []
    return graph.rewritten(operators=removed, values=sources)


def _with_tensors(model: LoadedProgram, graph: Graph, constants: dict[Hashable, Constant]) -> Graph:
    """Add each constant that is still read to `model`; return the graph that reads it there."""
    known: set[Hashable] = {spec.name for spec in graph.inputs}
    known.update(value.key for op in graph.operators for value in op.outputs)

    def reading(values: Iterable[Value]) -> Iterator[Operator]:
        for value in values:
            if value.key not in known:
                if value.key not in constants:
                    raise ValueError(f"it reads {value.key}, which has no value")
                known.add(value.key)
                name = add_tensor(model, constants[value.key])
                yield own_operator(read_tensor, [], [value], member=name)

    operators = [each for op in graph.operators for each in (*reading(op.operands()), op)]
    return replace(graph, operators=[*operators, *reading(graph.outputs)], stored={}, tensors={})


class _LayerBuilder:
    """Adds a layer to `model` for each product, and has the graph call that layer."""

    def __init__(
        self, model: LoadedProgram, graph: Graph, constants: dict[Hashable, Constant]
    ) -> None:
        self._model, self._graph, self._constants = model, graph, constants
        self._replaced: dict[Operator, list[Operator]] = {}
        self._products = {op: p for op in graph.operators if (p := product_of(op, constants))}
        self._uses = Counter((p.weight, p.is_transposed) for p in self._products.values())
        self._shared: dict[tuple[Hashable, bool], Tensor] = {}

    def rewritten(self) -> Graph:
        for op in self._graph.operators:
            if op in self._products:
                self._replaced[op] = [self._layer_call(op, self._products[op])]
            elif op not in self._replaced:
                call = add_recurrent(self._model, op, self._constants) or self._number_call(op)
                self._replaced[op] = [call or op]
        return self._graph.rewritten(operators=self._replaced)

    def _number_call(self, op: Operator) -> Operator | None:
        """Return the call for arithmetic with one float32 number, which the call itself holds.

        No two are merged: the last bit of a result decides what a `floor` or a comparison gives.
        """
        affine = affine_of(op, self._constants)
        if not (affine and affine.axis is None and op.kind in ARITHMETIC):
            return None
        (number,) = (self._constants[v.key].value for v in op.operands() if v != affine.x)
        if number.dtype != paddle.float32:
            return None
        if op.kind == "divide":
            return own_operator(divide_by_number, [affine.x], op.outputs, divisor=number.item())
        scale, shift = affine.scale.item(), affine.shift.item()
        return own_operator(scale_by_number, [affine.x], op.outputs, scale=scale, shift=shift)

    def _fold_after(
        self, op: Operator, affine: Affine, fits: Callable[[Affine], bool]
    ) -> tuple[Affine, Value]:
        """Extend `affine` by the steps that alone read the output of `op`; return their output."""
        while reader := self._graph.only_reader(op):
            after = affine_of(reader, self._constants)
            if not (after and after.x.key == op.outputs[0].key and fits(after)):
                break
            self._replaced[reader] = []
            affine, op = affine.then(after), reader
        return affine, op.outputs[0]

    def _layer_call(self, op: Operator, product: Product) -> Operator:
        weight, use = self._constants[product.weight], (product.weight, product.is_transposed)
        # Scaling would round a half-precision weight, and would part the layers that share one.
        may_scale = self._uses[use] == 1 and weight.value.dtype in (paddle.float32, paddle.float64)

        def fits(after: Affine) -> bool:
            is_by_channel = product.axis is not None and after.axis in (None, product.axis)
            return is_by_channel and (may_scale or bool((after.scale == 1).all()))

        start = product.own or by_numbers(product.x, 1, 0)
        affine, output = self._fold_after(op, start, fits)
        layer, values = blank_layer(product), weight.value.T if use[1] else weight.value
        if (affine.scale != 1).any():
            scale = product.spread(np.broadcast_to(affine.scale, product.outputs))
            layer.weight = as_parameter(_like(values, to_array(values) * scale), _trains(weight))
        else:
            if use not in self._shared:
                self._shared[use] = as_parameter(values, _trains(weight))
            layer.weight = self._shared[use]
        if _may_be_a_table(product, weight):
            layer.weight.stop_gradient = True
        tables = (self._constants[p.weight].name for p in self._products.values() if p.axis is None)
        if product.axis is not None and weight.name in tables:
            vars(layer)[WAS_TIED] = True
        if affine.shift.any() or affine.axis is not None:
            bias = _like(values, np.broadcast_to(affine.shift, product.outputs))
            layer.bias = as_parameter(bias, affine.role is Role.TRAINABLE)
        return product.call([product.x], [output], member=add_layer(self._model, weight, layer))


def _trains(weight: Constant) -> bool:
    return weight.role is Role.TRAINABLE


def _like(tensor: Tensor, values: np.ndarray) -> Tensor:
    """Return `values` as a tensor of the dtype of `tensor`."""
    return paddle.to_tensor(values.astype(array_dtype(tensor))).astype(tensor.dtype)


def _may_be_a_table(product: Product, weight: Constant) -> bool:
    """Whether a weight may be fixed numbers, like a detector's bin centres, and no file says."""
    is_small = product.outputs == 1 and prod(weight.value.shape) <= LARGEST_CONSTANT_TABLE
    return is_small and not weight.role_is_known
