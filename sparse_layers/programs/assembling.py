"""Building a layer from a program's graph, with the constants and affine steps folded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import TypeVar

import numpy as np
import paddle
from paddle import Tensor

from .._paddle.graphs import Graph, Node
from .._utils.tensors import array_dtype, to_array
from ..model.layer_types import WAS_TIED
from ..model.weights import LARGEST_CONSTANT_TABLE
from .affine import ARITHMETIC, Affine, affine_of, by_numbers
from .constants import Constant, Role, fold_constants
from .loaded import LoadedProgram, StepList
from .members import add_layer, add_tensor, as_parameter
from .products import Product, blank_layer, product_of
from .recurrent import add_recurrent
from .steps import DivideStep, MemberStep, OperatorStep, ScaleStep, Step

Item = TypeVar("Item", Node, Step)


class CannotRun(ValueError):
    """Paddle has no function for some operators. The arguments are their kinds."""


def assemble(graph: Graph, constants: dict[Hashable, Constant], is_pir: bool) -> LoadedProgram:
    """Return the layer that computes `graph`. `constants` holds its stored tensors.

    Raises:
        CannotRun: If an output depends on an operator that nothing can run.
    """
    fold_constants(graph.nodes, constants)
    nodes, outputs = _without_copies(graph, constants)
    kept = {key for key, constant in constants.items() if constant.is_stored}
    builder = _Builder(_needed(nodes, outputs, kept), outputs, constants)
    steps = _needed(builder.steps(), outputs, kept)
    model, ordered = builder.model, list[Step]()
    known = {*(spec.name for spec in graph.inputs), *(k for step in steps for k in step.writes)}
    for reads, step in [*((step.reads, [step]) for step in steps), (outputs, [])]:
        for key in dict.fromkeys(key for key in reads if key not in known):
            if key not in constants:
                raise ValueError(f"it reads {key}, which has no value")
            known.add(key)
            ordered.append(MemberStep((), (key,), add_tensor(model, constants[key])))
        ordered += step
    model.set_steps(StepList(graph.inputs, ordered, outputs, is_pir))
    return model


def _without_copies(
    graph: Graph, constants: dict[Hashable, Constant]
) -> tuple[list[Node], list[Hashable]]:
    """Return the nodes and outputs without operators that change nothing, such as dropout."""
    source: dict[Hashable, Hashable] = {}
    nodes = []
    for node in graph.nodes:
        op = node.operator
        inputs = {
            slot: [replace(value, key=source.get(value.key, value.key)) for value in values]
            for slot, values in op.inputs.items()
        }
        reads = tuple(source.get(key, key) for key in node.reads)
        node = replace(node, operator=replace(op, inputs=inputs), reads=reads)
        if (affine := _affine_of(node, constants)) and affine.is_identity:
            source[node.writes[0]] = affine.x
        else:
            nodes.append(node)
    return nodes, [source.get(key, key) for key in graph.outputs]


def _affine_of(node: Node, constants: dict[Hashable, Constant]) -> Affine | None:
    """Return a node's affine step, if nothing but its main output is used."""
    is_plain = list(node.writes) == [value.key for value in node.operator.outputs[:1]]
    return affine_of(node.operator, constants) if is_plain and node.writes else None


def _needed(items: Sequence[Item], outputs: Iterable[Hashable], kept: set[Hashable]) -> list[Item]:
    """Return the items that the outputs depend on, given that the values in `kept` are at hand."""
    wanted, found = set(outputs), []
    for item in reversed(items):
        if any(key in wanted and key not in kept for key in item.writes):
            found.append(item)
            wanted.update(item.reads)
    return found[::-1]


class _Builder:
    """Turns nodes into steps, and adds the layers that those call to `model`."""

    def __init__(
        self, nodes: list[Node], outputs: list[Hashable], constants: dict[Hashable, Constant]
    ) -> None:
        self.model, self._nodes, self._constants = LoadedProgram(), nodes, constants
        self._readers = Counter([*outputs, *(key for node in nodes for key in node.reads)])
        self._reader = {key: node for node in nodes for key in node.reads}
        self._folded: set[Node] = set()
        self._products = {n: p for n in nodes if (p := product_of(n.operator, constants))}
        self._uses = Counter((p.weight, p.is_transposed) for p in self._products.values())
        self._shared: dict[tuple[Hashable, bool], Tensor] = {}

    def steps(self) -> list[Step]:
        steps, refused = [], []
        for node in self._nodes:
            if node not in self._folded:
                if step := self._step(node):
                    steps.append(step)
                else:
                    refused.append(node.operator.kind)
        if refused:
            raise CannotRun(*refused)
        return steps

    def _step(self, node: Node) -> Step | None:
        if node in self._products:
            return self._layer_step(node, self._products[node])
        if step := add_recurrent(self.model, node, self._constants):
            return step
        return self._number_step(node) or (
            node.run and OperatorStep(node.reads, node.writes, node.run)
        )

    def _number_step(self, node: Node) -> Step | None:
        """Return the step for arithmetic with one float32 number, which the step itself holds.

        No two are merged: the last bit of a result decides what a `floor` or a comparison gives.
        """
        affine = _affine_of(node, self._constants)
        if not (affine and affine.axis is None and node.operator.kind in ARITHMETIC):
            return None
        number = next(self._constants[key].value for key in node.reads if key in self._constants)
        if number.dtype != paddle.float32:
            return None
        if node.operator.kind == "divide":
            return DivideStep((affine.x,), node.writes, number.item())
        return ScaleStep((affine.x,), node.writes, affine.scale.item(), affine.shift.item())

    def _fold_after(
        self, node: Node, affine: Affine, fits: Callable[[Affine], bool]
    ) -> tuple[Affine, Hashable]:
        """Extend `affine` by the steps that alone read a node's output; return the last value."""
        output = node.operator.outputs[0].key
        while self._readers[output] == 1 and (reader := self._reader.get(output)):
            after = _affine_of(reader, self._constants)
            if not (after and after.x == output and fits(after)):
                break
            self._folded.add(reader)
            affine, output = affine.then(after), reader.writes[0]
        return affine, output

    def _layer_step(self, node: Node, product: Product) -> Step:
        weight, use = self._constants[product.weight], (product.weight, product.is_transposed)
        # Scaling would round a half-precision weight, and would part the layers that share one.
        may_scale = self._uses[use] == 1 and weight.value.dtype in (paddle.float32, paddle.float64)

        def fits(after: Affine) -> bool:
            is_by_channel = product.axis is not None and after.axis in (None, product.axis)
            return is_by_channel and (may_scale or bool((after.scale == 1).all()))

        start = product.own or by_numbers(product.x, 1, 0)
        affine, output = self._fold_after(node, start, fits)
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
        return product.step((product.x,), (output,), add_layer(self.model, weight, layer))


def _trains(weight: Constant) -> bool:
    return weight.role is Role.TRAINABLE


def _like(tensor: Tensor, values: np.ndarray) -> Tensor:
    """Return `values` as a tensor of the dtype of `tensor`."""
    return paddle.to_tensor(values.astype(array_dtype(tensor))).astype(tensor.dtype)


def _may_be_a_table(product: Product, weight: Constant) -> bool:
    """Whether a weight may be fixed numbers, like a detector's bin centres, and no file says."""
    is_small = product.outputs == 1 and prod(weight.value.shape) <= LARGEST_CONSTANT_TABLE
    return is_small and not weight.role_is_known
